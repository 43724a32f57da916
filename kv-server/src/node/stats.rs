//! The node's figures, and its audit of its segment table.

use layouts::{SegmentId, control::NodeStats};

use super::{
    machine::Node,
    state::{Assignment, State},
};

impl Node {
    /// All of the node's figures but its CPU time.
    pub fn stats(&self) -> NodeStats {
        let mut stats = self.totals.clone();
        stats.region_bytes = self.geometry.shape().region_bytes;
        stats.segment_bytes = self.geometry.segment_bytes().into();
        stats.segments = self.geometry.segments().into();
        stats.clients = self.members.values().filter(|member| !member.is_leaving).count() as u64;
        stats.free_segments = self.segments.free_count() as u64;

        // Each count comes from the list that will bring the segment back, not from its state.
        let has = |id: SegmentId, state| u64::from(self.segments[id].state == state);
        for (&client, member) in &self.members {
            stats.open_segments +=
                member.open.iter().map(|&id| has(id, State::Open(client))).sum::<u64>();
            if let Some(Assignment::Clean(victims, _)) = &member.job {
                stats.cleaning_segments +=
                    victims.iter().map(|&id| has(id, State::Cleaning(client))).sum::<u64>();
            }
        }
        for (&client, stalled) in &self.stalled {
            stats.open_segments +=
                stalled.open.iter().map(|&id| has(id, State::Open(client))).sum::<u64>();
        }
        stats.retired_segments =
            self.retirements.segments().map(|id| has(id, State::Retired)).sum();

        let all = self.segments.all().iter();
        let sealed = all.clone().filter(|it| it.state == State::Sealed).count() as u64;
        stats.used_bytes =
            all.filter(|it| it.state != State::Retired).map(|it| u64::from(it.used)).sum();
        let is_whole = |&id: &SegmentId| matches!(self.segments[id].state, State::Whole(_));
        let whole = self.large.segments().filter(is_whole).count() as u64;
        let block_bytes =
            (self.blocks.lent + self.blocks.used) * u64::from(self.geometry.block_bytes());
        stats.large_bytes = whole * stats.segment_bytes + block_bytes;
        stats.used_bytes += block_bytes;
        let retired_blocks =
            self.retirements.announced_blocks.iter().chain(&self.retirements.pinned_blocks);
        let large = whole + self.blocks.accounted_for(retired_blocks) as u64;
        let busy = large + stats.open_segments + stats.cleaning_segments + stats.retired_segments;
        stats.lost_segments = stats.segments.abs_diff(stats.free_segments + sealed + busy);
        stats
    }
}
