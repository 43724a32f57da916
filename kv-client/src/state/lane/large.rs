//! How a lane comes by the memory of large values, and tells the node of their end.

use fabric::hooks::{Mistake, planted};
use layouts::{
    Run, Stamp,
    control::{BlockFate, BlockSource, Fate, ToNode},
    index::KeyHash,
    record::{Division, Header, Record},
};

use super::Context;
use crate::state::{
    blocks::{BlockList, report_blocks},
    session::Control,
};

impl Context {
    /// Asks for the whole segments of a large value. Returns the request's number.
    pub fn request_whole_segments(&mut self, hash: KeyHash, count: u32) -> u64 {
        self.reports.send_garbage(&mut self.session.control().outbox);
        self.segments.request_whole(hash, count)
    }

    /// Likewise for blocks.
    pub fn request_blocks(&mut self, counts: (u32, u32), source: BlockSource) -> u64 {
        let Control { allocator, outbox, .. } = &mut *self.session.control();
        self.reports.send_garbage(outbox);
        self.reports.hurry();
        allocator.blocks.request(counts, source, outbox)
    }

    /// The blocks of a value, if the session has them in hand.
    pub fn take_blocks(&mut self, division: Division) -> Option<Vec<Run>> {
        let Control { allocator, outbox, .. } = &mut *self.session.control();
        let (runs, has_asked) = allocator.blocks.take(division, outbox);
        if has_asked {
            self.reports.hurry();
        }
        runs
    }

    pub fn keep_blocks(&mut self, blocks: BlockList) {
        self.session.control().allocator.blocks.keep(blocks);
    }

    /// Reports a large value whose slot this lane has swapped away. Its record starts with these bytes,
    /// and has this stamp unless its segment has been retired.
    pub fn report_dead_value(&mut self, bytes: &[u8], stamp: Option<Stamp>) {
        let reported = stamp.and_then(|stamp| {
            if self.geometry.has_blocks() {
                let Record { header, body, .. } = Record::parse(bytes, stamp)?;
                return header
                    .head(body, &self.geometry)
                    .map(|it| self.report_dead_blocks(&it.runs));
            }
            let header = Header::read(bytes).filter(|it| it.is_sound(stamp));
            header.map(|it| self.reports.add_fate(it.owner(), Fate::Dead))
        });
        if reported.is_none() {
            self.reports.add_uncounted_garbage();
        }
    }

    /// The hazard: a cleaner finds the same blocks unnamed, and they are reused before this report arrives.
    /// So it joins the session's messages while the lane is pinned. It then precedes the acknowledgement
    /// that their reuse waits for.
    pub fn report_dead_blocks(&mut self, runs: &[Run]) {
        if planted(Mistake::ReportDeadBlocksLate) {
            return self.reports.add_to_cleaned(ToNode::Blocks(runs.to_vec(), BlockFate::Dead));
        }
        report_blocks(runs, BlockFate::Dead, &mut self.session.control().outbox);
    }
}
