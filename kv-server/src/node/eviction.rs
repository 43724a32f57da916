//! Chooses what a cache evicts: segments of records, cohorts of blocks, or values with whole segments.
//!
//! All three have an [age](super::state::Age) on one clock, so no size of value outlives another.

use fabric::hooks::{Mistake, planted};
use layouts::{
    ClientId, SegmentId,
    control::{Keep, ToClient},
};

use super::{
    cleaning::MOST_EVICTED,
    machine::{Action, Node, Violation},
    state::{Assignment, Urgency, Yield},
};

impl Node {
    /// Has a client evict so many segments' worth of what is oldest.
    pub(super) fn assign_eviction(
        &mut self,
        client: ClientId,
        count: usize,
        urgency: Urgency,
    ) -> bool {
        let Some(least_spare) = self.policy.least_spare else { return false };
        if !planted(Mistake::EvictBeforeRecall) {
            self.recall_idle(usize::MAX);
        }
        let Some(eviction) = self.policy.next_eviction(urgency) else { return false };
        let (clock, order) = (self.segments.clock, eviction.order);
        let mut victims = self.policy.choose_to_evict(
            &self.segments,
            count.min(MOST_EVICTED),
            (order, urgency),
            self.now,
        );
        let of_records = victims.first().map(|it| it.0).unwrap_or_default();
        let of_blocks = self.blocks.oldest(&clock, order).map(|it| it.0);
        let of_large =
            of_blocks.or(self.large.oldest(&clock, order).map(|it| it.0)).unwrap_or_default();
        // Each job wakes the node several times, so blocks are evicted in few and large ones.
        if of_blocks > Some(of_records)
            && urgency == Urgency::Background
            && count < least_spare.min(MOST_EVICTED) / 2
        {
            return false;
        }
        let rival = of_records.max(of_large.floor());
        if self.assign_block_eviction(client, count, rival, eviction)
            || self.assign_large_eviction(client, count, rival, eviction)
        {
            return true;
        }
        // A large value whose job has failed rests, and records must go in its place.
        let rival =
            if of_large > of_records { of_records } else { of_large.max(of_records.floor()) };
        victims.retain(|it| it.0 >= rival);
        // A reader of wire protocol 1 sets a record's reference byte only once, and would not notice its clearing.
        let may_spare = || self.members.values().all(|it| it.may_be_suspended || it.only_reads);
        let keep = if eviction.keep == Keep::Read && may_spare() {
            Keep::ReadInPlace
        } else {
            eviction.keep
        };
        self.assign_clean(client, victims.iter().map(|it| it.1).collect(), keep)
    }

    pub(super) fn note_spared(
        &mut self,
        client: ClientId,
        segment: SegmentId,
    ) -> Result<(), Violation> {
        let may_spare =
            matches!(self.job_of(client), Some(Assignment::Clean(_, Keep::ReadInPlace)));
        may_spare.then_some(()).ok_or("it spared a segment that it was to empty")?;
        let keep = self.finish_victim(client, segment)?;
        self.segments.spare(segment);
        self.policy.note_yield(Yield::Spared, keep);
        Ok(())
    }

    /// Tells the clients of a cache when its time has moved on.
    pub(super) fn announce_tick(&mut self) {
        let tick = self.segments.clock.tick();
        if self.geometry.shape().evicts && std::mem::replace(&mut self.tick, tick) != tick {
            let writers = self.members.iter().filter(|(_, it)| !it.only_reads && !it.is_leaving);
            self.actions
                .extend(writers.map(|(&client, _)| Action::Send(client, ToClient::Tick(tick))));
        }
    }
}
