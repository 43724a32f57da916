//! The segments that are divided into blocks, in the orders in which the node needs them.
//!
//! The node knows nothing of single values. It has a few sets of blocks for each segment, so its work and
//! its memory grow with the segments.

mod divided;
mod jobs;
mod loans;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use fabric::invariant;
use layouts::{BlockSet, ClientId, Geometry, Moment, SegmentId};

use self::{divided::Divided, jobs::Judged};
use super::{
    age::Age,
    segments::{Segments, State},
};

/// Some blocks of one segment.
pub type Lot = (SegmentId, BlockSet);

#[derive(Debug)]
pub struct Blocks {
    geometry: Geometry,
    all: BTreeMap<SegmentId, Divided>,
    loans: BTreeMap<ClientId, BTreeMap<SegmentId, BlockSet>>,
    /// The blocks on which each job's verdict counts.
    jobs: BTreeMap<ClientId, Vec<Judged>>,
    /// Blocks that have died, and that the next retirement takes.
    pub dead: Vec<Lot>,
    /// How many blocks may be lent without taking a free segment, are lent, and are used.
    pub holes: u64,
    pub lent: u64,
    pub used: u64,
    with_holes: BTreeSet<SegmentId>,
    draining: BTreeSet<SegmentId>,
    suspect: BTreeSet<SegmentId>,
    /// By the oldest cohort that is fresh, and by the oldest that eviction has kept.
    by_age: [BTreeSet<(u64, SegmentId)>; 2],
    by_timer: BTreeSet<(Moment, SegmentId)>,
    /// How many losses of hints have been made up for by doubting every block, and when that may be done again.
    pub losses_counted: u64,
    pub next_recount: Duration,
    /// After a client could not finish a job, when to give another.
    pub rests_until: Duration,
    /// How many segments have been opened for records since blocks were last lent.
    pub openings_since_loan: u32,
}

/// Puts a segment in another place of an order, or in none.
fn refile<T: Ord>(order: &mut BTreeSet<T>, before: Option<T>, after: Option<T>) {
    if before != after {
        before.map(|it| order.remove(&it));
        order.extend(after);
    }
}

impl Blocks {
    pub fn new(geometry: Geometry) -> Self {
        let (all, loans, jobs, dead, holes, lent, used) = Default::default();
        let (with_holes, draining, suspect, by_age, by_timer) = Default::default();
        let (losses_counted, next_recount, rests_until, openings_since_loan) = Default::default();
        Self {
            geometry,
            all,
            loans,
            jobs,
            dead,
            holes,
            lent,
            used,
            with_holes,
            draining,
            suspect,
            by_age,
            by_timer,
            losses_counted,
            next_recount,
            rests_until,
            openings_since_loan,
        }
    }

    /// Every change to a segment goes through here, which keeps the orders and the segment table true.
    /// A segment whose blocks are then all free becomes free itself.
    fn change<T>(
        &mut self,
        id: SegmentId,
        segments: &mut Segments,
        work: impl FnOnce(&mut Divided) -> T,
    ) -> T {
        let filing = |it: &Divided| {
            let counts = [it.holes(), it.lent, it.used].map(|it| u64::from(it.count()));
            let listed = [counts[0] > 0, it.is_draining, !it.suspects().is_empty()]
                .map(|it| it.then_some(id));
            let ages = [false, true].map(|was_kept| it.oldest(was_kept).map(|it| (it, id)));
            (counts, listed, ages, it.timer().map(|it| (it, id)))
        };
        let it = self.all.entry(id).or_default();
        let (before, output) = (filing(it), work(it));
        invariant!(
            (it.free & (it.lent | it.used) | it.lent & it.used).is_empty(),
            "{id:?} has a block twice"
        );
        let (state, newest) = (State::Blocks { is_settled: it.lent.is_empty() }, it.cohorts.last());
        let sealed_at = newest.map_or(segments.all()[id.index()].sealed_at, |it| it.0.sealed_at);
        if (segments.all()[id.index()].state, segments.all()[id.index()].sealed_at)
            != (state, sealed_at)
        {
            segments.set_state(id, state);
            segments[id].sealed_at = sealed_at;
        }
        let mut after = filing(it);
        if it.free.count() == self.geometry.blocks_per_segment() {
            after = Default::default();
            self.all.remove(&id);
            segments.release(id);
        }
        for (number, count) in
            [&mut self.holes, &mut self.lent, &mut self.used].into_iter().enumerate()
        {
            *count = *count + after.0[number] - before.0[number];
        }
        for (number, list) in
            [&mut self.with_holes, &mut self.draining, &mut self.suspect].into_iter().enumerate()
        {
            refile(list, before.1[number], after.1[number]);
        }
        (0..2).for_each(|it| refile(&mut self.by_age[it], before.2[it], after.2[it]));
        refile(&mut self.by_timer, before.3, after.3);
        output
    }

    fn whole(&self, id: SegmentId) -> BlockSet {
        self.geometry.locate(self.geometry.all_blocks(id)).1
    }

    /// Takes a segment from the table. Any of its blocks may be in use, or lent unless it is settled.
    pub fn recover(&mut self, id: SegmentId, is_settled: bool, segments: &mut Segments) {
        let (all, clock) = (self.whole(id), segments.clock);
        let age = Age { sealed_at: segments[id].sealed_at, was_kept: false };
        if !is_settled {
            self.loans.entry(ClientId::EARLIER).or_default().insert(id, all);
        }
        self.change(id, segments, |it| match is_settled {
            true => {
                (it.used, it.doubted) = (all, all);
                it.add_to_cohort(all, age, &clock);
            }
            false => it.lent = all,
        });
    }

    /// Takes the word of whoever swapped their value away. Blocks that are already out of use are none of its concern.
    pub fn note_dead(&mut self, (id, set): Lot, segments: &mut Segments) {
        if !self.all.contains_key(&id) {
            return;
        }
        let dead = self.change(id, segments, |it| {
            let dead = set & it.used;
            it.died_early = it.died_early | set & it.lent;
            it.remove(dead);
            dead
        });
        if !dead.is_empty() {
            self.withdraw_from_jobs((id, dead));
            self.dead.push((id, dead));
        }
    }

    /// Frees blocks whose retirement is over.
    pub fn release(&mut self, (id, set): Lot, segments: &mut Segments) {
        self.change(id, segments, |it| it.free = it.free | set);
    }

    pub fn note_expiry(&mut self, id: SegmentId, expiry: Moment, segments: &mut Segments) {
        if self.all.contains_key(&id) {
            self.change(id, segments, |it| it.note_expiry(expiry));
        }
    }

    pub fn next_expiry(&self) -> Moment {
        self.by_timer.first().map_or(Moment::NEVER, |it| it.0)
    }

    /// Doubts the segments in which a value has expired. Each is then left alone for a `pause`, since its
    /// values may expire one by one.
    pub fn pass_time(&mut self, now: Moment, pause: Duration, segments: &mut Segments) {
        while let Some(&(_, id)) = self.by_timer.first().filter(|it| it.0 <= now) {
            self.change(id, segments, |it| {
                (it.doubted, it.expiry) = (it.doubted | it.used, None);
                it.quiet_until = now.after(pause.as_micros() as u64);
            });
        }
    }

    /// Ends that pause for each segment in which a value has expired.
    pub fn doubt_expired(&mut self, now: Moment, segments: &mut Segments) {
        let expired = self.all.iter().filter(|it| it.1.expiry.is_some_and(|it| it <= now));
        for id in Vec::from_iter(expired.map(|it| *it.0)) {
            self.change(id, segments, |it| it.quiet_until = now);
        }
        self.pass_time(now, Duration::ZERO, segments);
    }

    pub fn doubt_all(&mut self, segments: &mut Segments) {
        for id in Vec::from_iter(self.all.keys().copied()) {
            self.change(id, segments, |it| it.doubted = it.used | it.lent);
        }
    }

    /// Doubts blocks of which a report could not be believed.
    pub fn doubt(&mut self, (id, set): Lot, segments: &mut Segments) {
        if self.all.contains_key(&id) {
            self.change(id, segments, |it| it.doubted = it.doubted | set & (it.used | it.lent));
        }
    }

    /// How many segments are divided.
    pub fn segments(&self) -> usize {
        self.all.len()
    }

    /// The segments each of whose blocks is on one of its lists, or among `retired`.
    pub fn accounted_for<'a>(&'a self, retired: impl Iterator<Item = &'a Lot>) -> usize {
        let mut listed =
            BTreeMap::from_iter(self.all.iter().map(|(&id, it)| (id, it.free | it.used)));
        let lent = self.loans.values().flatten().map(|(&id, &set)| (id, set));
        for (id, set) in lent.chain(retired.chain(&self.dead).copied()) {
            listed.entry(id).and_modify(|it| *it = *it | set);
        }
        listed.into_iter().filter(|&(id, set)| set == self.whole(id)).count()
    }
}
