//! The blocks that the node has lent a session, and that no value has taken yet.
//!
//! Like segments, they are asked for ahead of need and in bulk, so that the node stays off the data path.

use std::collections::VecDeque;

use layouts::{
    Geometry, Run,
    control::{BlockFate, BlockRequest, BlockSource, ToNode},
    record::Division,
};

use super::allocator::Answer;

/// Adds some blocks to a list of messages, as part of the last if that says the same of its own.
pub fn report_blocks<'a>(
    runs: impl IntoIterator<Item = &'a Run>,
    fate: BlockFate,
    out: &mut Vec<ToNode>,
) {
    for run in runs {
        match out.last_mut() {
            Some(ToNode::Blocks(all, last)) if *last == fate => run.append_to(all),
            _ => out.push(ToNode::Blocks(vec![*run], fate)),
        }
    }
}

/// Blocks in the order in which they were lent.
#[derive(Debug, Default)]
pub struct BlockList {
    runs: VecDeque<Run>,
    count: u32,
}

impl From<Vec<Run>> for BlockList {
    fn from(runs: Vec<Run>) -> Self {
        Self { count: Run::total(&runs), runs: runs.into() }
    }
}

impl BlockList {
    pub fn count(&self) -> u32 {
        self.count
    }

    pub fn runs(&self) -> impl Iterator<Item = &Run> {
        self.runs.iter()
    }

    pub fn append(&mut self, mut other: Self) {
        self.count = self.count.saturating_add(other.count);
        self.runs.append(&mut other.runs);
    }

    /// Takes the first blocks, if there are enough for a value and its head can list them.
    pub fn take(&mut self, Division { blocks, most_runs, .. }: Division) -> Option<Vec<Run>> {
        if Run::total(self.runs.iter().take(most_runs.min(blocks) as usize)) < blocks {
            return None;
        }
        let (mut runs, mut left) = (Vec::new(), blocks);
        while let Some(first) = self.runs.front_mut().filter(|_| left > 0) {
            let run = first.take(left);
            run.append_to(&mut runs);
            left -= run.count;
            self.runs.pop_front_if(|it| it.count == 0);
        }
        self.count -= blocks;
        Some(runs)
    }
}

#[derive(Debug)]
pub struct BlockPool {
    spares: BlockList,
    /// The requests that lanes wait for, by number.
    requests: Vec<(u64, Answer<Vec<Run>>)>,
    /// The request for spares that is on its way.
    coming: Option<u64>,
    last_number: u64,
    /// How many it has used since the last recall. It asks for no more spares than that.
    used: u64,
    most_spares: u32,
    /// What `used` was at the last ping.
    used_before: u64,
}

impl BlockPool {
    pub fn new(geometry: &Geometry) -> Self {
        // In a store that evicts, every block in hand has cost some keys.
        let share = if geometry.shape().evicts { 96 } else { 32 };
        let blocks =
            u64::from(geometry.segments()) * u64::from(geometry.blocks_per_segment()) / share;
        let most_spares = blocks.min((64 << 20) / u64::from(geometry.block_bytes())) as u32;
        let (spares, requests, coming, used, used_before) = Default::default();
        // Apart from the numbers of the requests for segments.
        let last_number = 1 << 48;
        Self { spares, requests, coming, last_number, used, most_spares, used_before }
    }

    pub fn spares(&self) -> u32 {
        self.spares.count()
    }

    /// Takes the blocks of a value, if it has them. Also says whether it has asked for more.
    pub fn take(
        &mut self,
        division: Division,
        outbox: &mut Vec<ToNode>,
    ) -> (Option<Vec<Run>>, bool) {
        let Some(runs) = self.spares.take(division) else { return (None, false) };
        self.used += u64::from(division.blocks);
        (Some(runs), self.request_spares(division.blocks, outbox))
    }

    fn request_spares(&mut self, least: u32, outbox: &mut Vec<ToNode>) -> bool {
        let most = self.used.min(self.most_spares.into()) as u32;
        let is_due = self.coming.is_none() && least <= most && self.spares() < least.max(most / 4);
        if is_due {
            self.coming = Some(self.send((least, most), BlockSource::Spare, outbox));
        }
        is_due
    }

    /// Asks for blocks that a lane will wait for. Returns the number by which to find the answer.
    pub fn request(
        &mut self,
        counts: (u32, u32),
        source: BlockSource,
        outbox: &mut Vec<ToNode>,
    ) -> u64 {
        let number = self.send(counts, source, outbox);
        self.requests.push((number, Answer::NotYet));
        if source == BlockSource::Any {
            self.request_spares(counts.0, outbox);
            self.used += u64::from(counts.1);
        }
        number
    }

    fn send(
        &mut self,
        (least, most): (u32, u32),
        source: BlockSource,
        outbox: &mut Vec<ToNode>,
    ) -> u64 {
        self.last_number += 1;
        outbox.push(ToNode::RequestBlocks(BlockRequest {
            number: self.last_number,
            least,
            most,
            source,
        }));
        self.last_number
    }

    /// Takes the node's answer. Blocks that no lane waits for become spares.
    pub fn receive(&mut self, number: u64, runs: Vec<Run>) {
        self.coming.take_if(|it| *it == number);
        match self.requests.iter_mut().find(|it| it.0 == number && it.1 == Answer::NotYet) {
            Some((_, answer)) if runs.is_empty() => *answer = Answer::Refused,
            Some((_, answer)) => *answer = Answer::Granted(runs),
            None => self.keep(runs.into()),
        }
    }

    pub fn keep(&mut self, blocks: BlockList) {
        self.spares.append(blocks);
    }

    pub fn is_awaited(&self) -> bool {
        !self.requests.is_empty()
    }

    pub fn has_answer(&self, number: u64) -> bool {
        !self.requests.iter().any(|it| it.0 == number && it.1 == Answer::NotYet)
    }

    /// Ends the wait for a request.
    pub fn collect(&mut self, number: u64) -> Answer<Vec<Run>> {
        let index = self.requests.iter().position(|it| it.0 == number);
        index.map_or(Answer::NotYet, |index| self.requests.remove(index).1)
    }

    /// At each ping: gives the spares back if it has used none since the last.
    pub fn return_if_idle(&mut self, outbox: &mut Vec<ToNode>) {
        if std::mem::replace(&mut self.used_before, self.used) == self.used {
            self.return_spares(outbox);
        }
    }

    pub fn return_spares(&mut self, outbox: &mut Vec<ToNode>) {
        (self.used, self.used_before) = (0, 0);
        report_blocks(std::mem::take(&mut self.spares).runs(), BlockFate::Unused, outbox);
    }

    /// After a suspension: forgets the requests that the node will not answer.
    pub fn forget_requests(&mut self) {
        self.coming = None;
        self.requests.retain(|it| it.1 != Answer::NotYet);
    }
}
