//! The blocks that jobs look up, evict or evacuate.
//!
//! The hazard: a job finds a block unnamed that has died meanwhile, and has been lent and written again. So a
//! block leaves every job when it dies, and a verdict counts only for those that are left.

use std::time::Duration;

use fabric::hooks::{Mistake, planted, reached};
use layouts::{BlockSet, ClientId, Run, SegmentId};

use super::{Blocks, Lot};
use crate::node::state::{
    age::{Age, Claim, Order, WriteClock},
    segments::Segments,
};

/// No more segments than this are looked at for one to evacuate.
const SAMPLE: usize = 4096;

#[derive(Debug)]
pub(super) struct Judged {
    segment: SegmentId,
    set: BlockSet,
    /// How many that had at first.
    blocks: u32,
    /// If they were taken out of their cohort to be evicted.
    age: Option<Age>,
}

impl Blocks {
    /// Adds used blocks to a client's job, and returns their runs.
    fn give(
        &mut self,
        client: ClientId,
        (segment, set): Lot,
        age: Option<Age>,
        segments: &mut Segments,
    ) -> Vec<Run> {
        self.change(segment, segments, |it| it.doubted = it.doubted - set);
        self.jobs.entry(client).or_default().push(Judged {
            segment,
            set,
            blocks: set.count(),
            age,
        });
        self.geometry.runs(segment, set).collect()
    }

    pub(super) fn withdraw_from_jobs(&mut self, (id, dead): Lot) {
        for it in self.jobs.values_mut().flatten().filter(|it| it.segment == id) {
            it.set = it.set - dead;
        }
    }

    pub fn has_suspects(&self) -> bool {
        !self.suspect.is_empty()
    }

    /// Gives a client the doubted blocks of one segment, if any has some.
    pub fn give_suspects(&mut self, client: ClientId, segments: &mut Segments) -> Option<Vec<Run>> {
        let id = *self.suspect.first()?;
        Some(self.give(client, (id, self.all[&id].suspects()), None, segments))
    }

    /// The cohort that is next to be evicted, with its claim to that.
    pub fn oldest(&self, clock: &WriteClock, order: Order) -> Option<(Claim, (SegmentId, Age))> {
        let first = |was_kept: bool| {
            let &(sealed_at, id) = self.by_age[usize::from(was_kept)].first()?;
            let age = Age { sealed_at, was_kept };
            Some((age.claim(clock, order), (id, age)))
        };
        [false, true].into_iter().filter_map(first).reduce(|a, b| if b.0 > a.0 { b } else { a })
    }

    /// Gives a client that cohort.
    pub fn give_cohort(
        &mut self,
        client: ClientId,
        (id, age): (SegmentId, Age),
        segments: &mut Segments,
    ) -> Vec<Run> {
        let set = self.change(id, segments, |it| {
            let is_it =
                |it: &(Age, _)| (it.0.sealed_at, it.0.was_kept) == (age.sealed_at, age.was_kept);
            it.cohorts.remove(it.cohorts.iter().position(is_it).expect("it is filed")).1
        });
        self.give(client, (id, set), Some(age), segments)
    }

    /// How many blocks jobs are evicting.
    pub fn being_evicted(&self) -> u64 {
        self.jobs
            .values()
            .flatten()
            .filter(|it| it.age.is_some())
            .map(|it| u64::from(it.set.count()))
            .sum()
    }

    /// How many segments evacuations are about to free.
    pub fn being_drained(&self) -> usize {
        self.draining.len()
    }

    /// The segment with the fewest used blocks, if it has at most so many and the other holes take them.
    pub fn sparsest(
        &self,
        most_used: u32,
        segments: &Segments,
        now: Duration,
    ) -> Option<SegmentId> {
        (self.holes >= self.geometry.blocks_per_segment().into()).then_some(())?;
        let is_judged = |id| self.jobs.values().flatten().any(|it| it.segment == id);
        let all = self.with_holes.iter().take(SAMPLE).map(|id| (*id, &self.all[id]));
        let movable = all.filter(|&(id, it)| {
            (1..=most_used).contains(&it.used.count())
                && it.lent.is_empty()
                && it.rests_until <= now
                && segments[id].pins == 0
                && !is_judged(id)
        });
        movable.min_by_key(|it| it.1.used.count()).map(|it| it.0)
    }

    /// Gives a client all that is used of a segment, and lends none of its blocks from now on. Also returns
    /// the age that the copies get.
    pub fn give_to_evacuate(
        &mut self,
        client: ClientId,
        id: SegmentId,
        segments: &mut Segments,
    ) -> (Vec<Run>, Age) {
        let (used, age) = self.change(id, segments, |it| {
            it.is_draining = true;
            (it.used, it.cohorts.iter().map(|it| it.0).max_by_key(|it| it.sealed_at))
        });
        (self.give(client, (id, used), None, segments), age.unwrap_or_default())
    }

    /// Takes a job's word that no slot names some blocks. Says whether that has freed any.
    pub fn note_unnamed(
        &mut self,
        client: ClientId,
        (id, set): Lot,
        segments: &mut Segments,
    ) -> bool {
        let own = self.jobs.get(&client).into_iter().flatten().filter(|it| it.segment == id);
        let mut dead = own.fold(BlockSet::NONE, |all, it| all | it.set) & set;
        if planted(Mistake::TrustOutdatedVerdict) {
            dead = set;
        }
        if !dead.is_empty() {
            reached("blocks were found unnamed");
            self.note_dead((id, dead), segments);
        }
        !dead.is_empty()
    }

    /// Takes back what is left of a job. With a verdict, what it was to evict counts as kept. An evacuation
    /// that has left any is not tried again before `rest`. Returns how many segments' worth of blocks it had.
    pub fn end_job(
        &mut self,
        client: ClientId,
        has_verdict: bool,
        rest: Duration,
        segments: &mut Segments,
    ) -> usize {
        let all = self.jobs.remove(&client).unwrap_or_default();
        for &Judged { segment, set, age, .. } in all.iter().filter(|it| !it.set.is_empty()) {
            let anew = Age { sealed_at: segments.clock.advance(0), was_kept: true };
            let (age, clock) = (age.map(|it| if has_verdict { anew } else { it }), segments.clock);
            self.change(segment, segments, |it| {
                age.into_iter().for_each(|age| it.add_to_cohort(set, age, &clock));
                if !has_verdict {
                    it.doubted = it.doubted | set;
                }
                if std::mem::take(&mut it.is_draining) {
                    it.rests_until = rest;
                }
            });
        }
        let blocks: u32 = all.iter().map(|it| it.blocks).sum();
        blocks.div_ceil(self.geometry.blocks_per_segment()) as usize
    }
}
