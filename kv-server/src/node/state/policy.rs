//! How much to keep free, when to clean, and which segments.

use std::{cmp::Ordering, time::Duration};

use layouts::{Geometry, SegmentId, control::Keep};

use super::{
    age::{Age, Claim, Order},
    pace::Pace,
    segments::{Segment, Segments},
};

/// The node keeps free what is written in this time. That outlasts a job, its retirement, and the
/// wait for a client that is late.
const FORESIGHT: Duration = Duration::from_millis(100);
/// The most victims of one job that evicts nothing.
const MOST_VICTIMS: usize = 64;
/// Outside a shortage, one choice looks at no more segments than this, in rotation.
const SAMPLE: usize = 4096;
/// Each job wakes the node several times, so one with few victims waits this long after the last.
const SMALL_JOB_PAUSE: Duration = Duration::from_millis(50);
/// After so many segments in a row have been spared, eviction changes its [`Order`].
const SPARED_PER_ORDER: u64 = 64;
/// After so many changes, a waiting writer matters more than the second chance of what was just spared.
const PATIENT_ROUNDS: u64 = 16;

/// How the next victims of eviction are found, and what is kept of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Eviction {
    pub order: Order,
    pub keep: Keep,
}

/// Whether a write is blocked until eviction frees memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    Background,
    WriterWaits,
}

/// What eviction has made of one segment. The number is the effort that it has wasted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Yield {
    Fair = 0,
    /// Its blocks are the ends of values that another job decides on.
    Undecided = 1,
    /// It was in use, and stays where it is.
    Spared = 16,
    /// It was in use, and has been copied.
    Copied = 128,
}

/// How hard to look for victims.
#[derive(Clone, Copy, Debug)]
pub enum Need {
    /// This many segments beyond the reserve are free or soon will be.
    Spare(usize),
    /// A write of this many bytes is otherwise refused.
    LastResort(u32),
}

#[derive(Debug)]
pub struct Policy {
    /// Free segments that serve cleaning and never growth.
    pub reserve: usize,
    /// How many more the node tries to keep free by cleaning.
    pub headroom: usize,
    /// How many of those it keeps free by evicting. None in a store that refuses.
    pub least_spare: Option<usize>,
    /// How many segments may be open, unless [plenty](Self::plenty) are free.
    pub open_limit: usize,
    /// How many segments have been written within the foresight.
    pub recent_segments: usize,
    pub pace: Pace,
    segments: usize,
    /// The effort that eviction has wasted since it last freed much.
    wasted: u64,
    size: u32,
    cursor: usize,
    next_small_job: Duration,
}

impl Policy {
    pub fn new(geometry: &Geometry, lease: Duration) -> Self {
        let segments = geometry.segments() as usize;
        let mut policy = Self {
            reserve: (segments / 64).clamp(4, 32),
            headroom: 0,
            least_spare: geometry.shape().evicts.then_some(0),
            open_limit: (segments / 8).max(4),
            recent_segments: 0,
            pace: Pace::new(FORESIGHT.min(lease / 16)),
            segments,
            wasted: 0,
            size: geometry.segment_bytes(),
            cursor: 0,
            next_small_job: Duration::ZERO,
        };
        policy.follow_pace(Duration::ZERO);
        policy
    }

    /// Sets how much to keep free. What eviction frees costs keys, so it has the lower bounds.
    pub fn follow_pace(&mut self, now: Duration) {
        let (all, recent) = (self.segments, (self.pace.bytes(now) / u64::from(self.size)) as usize);
        let least_spare = recent.min(all / 32).max(all / 512).max(2);
        self.recent_segments = recent;
        self.least_spare = self.least_spare.and(Some(least_spare));
        self.headroom = (2 * recent).max(128).min(all / 20).max(least_spare);
    }

    /// While more segments than this are free, opening one causes no eviction and no dear cleaning.
    pub fn plenty(&self) -> usize {
        self.reserve + (self.headroom / 2).max(self.least_spare.unwrap_or(0))
    }

    fn victims_per_job(&self) -> usize {
        MOST_VICTIMS.min(self.headroom / 2)
    }

    /// The victims for one job, best first.
    pub fn choose(&mut self, segments: &Segments, need: Need, now: Duration) -> Vec<SegmentId> {
        let all = segments.all();
        let (sample, count) = match need {
            Need::Spare(0) => (all.len(), self.victims_per_job()),
            Need::Spare(_) => (all.len().min(SAMPLE), self.victims_per_job()),
            Need::LastResort(_) => (all.len(), 1),
        };
        let least = self.least_gain(need);
        let best = self.best(all, sample, count, now, |policy, id, it| {
            let gain = policy.gain(segments, id, need);
            (it.interrupted || gain >= least).then(|| merit(it, gain, segments.clock.now))
        });
        best.into_iter().map(|(_, id)| id).collect()
    }

    /// Whether these victims can wait for more to join them. If not, they are taken to be a job.
    pub fn defers(&mut self, victims: &[SegmentId], need: Need, now: Duration) -> bool {
        let defers = matches!(need, Need::Spare(spare) if spare > self.headroom / 4)
            && victims.len() < self.victims_per_job()
            && now < self.next_small_job;
        if !defers {
            self.next_small_job = now + SMALL_JOB_PAUSE;
        }
        defers
    }

    /// The effort of two rounds through the whole store. If they free nothing, everything is hot.
    fn most_wasted(&self) -> u64 {
        2 * self.segments as u64 * Yield::Spared as u64
    }

    /// None if evicting more must wait until a writer does, since it has freed nothing for long.
    pub fn next_eviction(&self, urgency: Urgency) -> Option<Eviction> {
        let round = self.wasted / (SPARED_PER_ORDER * Yield::Spared as u64);
        let is_all_hot = self.wasted >= self.most_wasted();
        let order = match round {
            _ if round.is_multiple_of(2) || is_all_hot => Order::OldFirst,
            ..PATIENT_ROUNDS => Order::KeptFirst,
            _ => Order::KeptAtOnce,
        };
        let keep = if is_all_hot { Keep::Nothing } else { Keep::Read };
        (urgency == Urgency::WriterWaits || round < 2 && !is_all_hot)
            .then_some(Eviction { order, keep })
    }

    /// The segments to evict from, with their claims to that.
    pub fn choose_to_evict(
        &mut self,
        segments: &Segments,
        count: usize,
        (order, urgency): (Order, Urgency),
        now: Duration,
    ) -> Vec<(Claim, SegmentId)> {
        let all = segments.all();
        let sample =
            if urgency == Urgency::WriterWaits { all.len() } else { all.len().min(SAMPLE) };
        self.best(all, sample, count, now, |_, _, it| {
            let age = Age { sealed_at: it.sealed_at, was_kept: it.contents.is_moved() };
            (!it.contents.is_pages()).then(|| age.claim(&segments.clock, order))
        })
    }

    /// Notes what an eviction has made of a segment.
    pub fn note_yield(&mut self, freed: Yield, keep: Keep) {
        self.wasted = match (freed, keep) {
            // The store is likely to be all hot still, and two more rounds would take long to show it.
            (Yield::Fair, Keep::Nothing) => {
                self.most_wasted().saturating_sub(SPARED_PER_ORDER * Yield::Spared as u64)
            }
            (Yield::Fair, _) => 0,
            _ => self.wasted + freed as u64,
        };
    }

    /// The `count` of a sample that score highest, in order.
    fn best<S: PartialOrd>(
        &mut self,
        all: &[Segment],
        sample: usize,
        count: usize,
        now: Duration,
        score: impl Fn(&Self, SegmentId, &Segment) -> Option<S>,
    ) -> Vec<(S, SegmentId)> {
        let (before, after) = all.split_at(self.cursor);
        let mut candidates: Vec<_> = ((self.cursor..).zip(after).chain((0..).zip(before)))
            .take(sample)
            .filter(|(_, it)| it.may_be_cleaned(now))
            .map(|(id, it)| (SegmentId(id as u32), it))
            .filter_map(|(id, it)| Some((score(self, id, it)?, id)))
            .collect();
        self.cursor = (self.cursor + sample) % all.len();
        let better = |a: &(S, _), b: &(S, _)| b.0.partial_cmp(&a.0).unwrap_or(Ordering::Equal);
        if candidates.len() > count {
            candidates.select_nth_unstable_by(count, better);
            candidates.truncate(count);
        }
        candidates.sort_by(better);
        candidates
    }

    /// Waiting lets more die, so the fewer segments are spare, the less a victim must yield.
    fn least_gain(&self, need: Need) -> u32 {
        match need {
            Need::Spare(spare) if spare >= self.headroom => self.size / 8 * 7,
            Need::Spare(spare) => {
                let share = self.size as usize / 2 * spare / self.headroom;
                // Rather than copy over three bytes for each that it frees, a cache evicts.
                (self.size / if self.least_spare.is_some() { 4 } else { 32 }).max(share as u32)
            }
            Need::LastResort(bytes) => (self.size / 128).min(bytes).max(1),
        }
    }

    /// Unwritten room is no gain as a rule, for moving the records would only move it. But the
    /// sparse segments that many writers left can be merged.
    fn gain(&self, segments: &Segments, id: SegmentId, need: Need) -> u32 {
        let segment = &segments[id];
        let merges = matches!(need, Need::LastResort(_))
            && segment.used <= self.size / 2
            && segments.fits_elsewhere(id);
        segment.garbage() + if merges { self.size - segment.used } else { 0 }
    }
}

/// Benefit over cost: the room gained and how long it is likely to last, over the bytes read and
/// written.
fn merit(segment: &Segment, gain: u32, now: u64) -> f32 {
    if segment.interrupted {
        return f32::INFINITY;
    }
    let live = segment.used - segment.garbage();
    let age = (now - segment.sealed_at + 1) as f32;
    gain as f32 * age.sqrt() / (segment.used + live) as f32
}
