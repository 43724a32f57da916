//! How much to keep free, when to clean, and which segments.

use std::time::Duration;

use layouts::{Geometry, SegmentId, control::Keep};

use super::{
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
/// What eviction has kept lives this much longer than what is fresh. More suits skewed keys, and
/// less suits prefix caches that have room for most of a conversation's pauses.
const KEPT_LIFE: f32 = 1.5;
/// After this many evictions in a row that freed little, a writer that waits has victims taken at
/// random: the oldest segments may all be hot.
const POOR_YIELDS_BEFORE_RANDOM: u32 = 4;
/// After this many, no more is evicted until a writer waits.
const POOR_YIELDS_BEFORE_PAUSE: u32 = 32;
/// When this many victims that were taken at random have freed little, everything is hot.
const DRAWS_BEFORE_KEEPING_NOTHING: u32 = 32;

/// How the next victims of eviction are found, and what is kept of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Eviction {
    Oldest(Keep),
    /// With a random number. What has been read is kept.
    Random(u64),
}

impl Eviction {
    pub fn keep(self) -> Keep {
        if let Self::Oldest(keep) = self { keep } else { Keep::Read }
    }
}

/// Whether a write is blocked until eviction frees memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    Background,
    WriterWaits,
}

/// Whether an eviction freed much, or mostly copied what it had to keep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Yield {
    Fair,
    Poor,
}

fn scramble(number: u64) -> u64 {
    number.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40
}

/// How long some data has been waiting for eviction.
#[derive(Clone, Copy, Debug, Default)]
pub struct Age {
    pub sealed_at: u64,
    pub was_kept: bool,
}

impl Age {
    /// The greatest claim is evicted first.
    pub fn claim(self, seals: u64) -> f32 {
        (seals - self.sealed_at + 1) as f32 / if self.was_kept { KEPT_LIFE } else { 1.0 }
    }

    /// What was kept a moment ago looks unread, however hot it is.
    pub fn may_be_drawn(self, segments: &Segments) -> bool {
        !self.was_kept || segments.seals - self.sealed_at > segments.all().len() as u64 / 2
    }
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
    /// How many evictions in a row have freed little.
    poor_yields: u32,
    /// How many of those were taken at random.
    draws: u32,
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
            poor_yields: 0,
            draws: 0,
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
            (it.interrupted || gain >= least).then(|| merit(it, gain, segments.seals))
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

    /// None if evicting more must wait until a writer does, since it has only been copying.
    pub fn next_eviction(&self, urgency: Urgency, seals: u64) -> Option<Eviction> {
        if urgency == Urgency::Background || self.poor_yields < POOR_YIELDS_BEFORE_RANDOM {
            (self.poor_yields < POOR_YIELDS_BEFORE_PAUSE).then_some(Eviction::Oldest(Keep::Read))
        } else if self.draws < DRAWS_BEFORE_KEEPING_NOTHING {
            Some(Eviction::Random(scramble(seals + u64::from(self.draws))))
        } else {
            Some(Eviction::Oldest(Keep::Nothing))
        }
    }

    /// The segments to evict from, with their claims to that.
    pub fn choose_to_evict(
        &mut self,
        segments: &Segments,
        count: usize,
        eviction: Eviction,
        urgency: Urgency,
        now: Duration,
    ) -> Vec<(f32, SegmentId)> {
        let all = segments.all();
        let sample =
            if urgency == Urgency::WriterWaits { all.len() } else { all.len().min(SAMPLE) };
        self.best(all, sample, count, now, |_, id, it| {
            let age = Age { sealed_at: it.sealed_at, was_kept: it.contents.is_moved() };
            (!it.contents.is_pages()).then(|| match eviction {
                Eviction::Random(random) if age.may_be_drawn(segments) => {
                    (all.len() as u64 + scramble(random + u64::from(id.0))) as f32
                }
                _ => age.claim(segments.seals),
            })
        })
    }

    /// Notes that this many victims were taken at random.
    pub fn note_draws(&mut self, count: usize) {
        self.draws += count as u32;
    }

    /// Notes whether an eviction freed much.
    pub fn note_yield(&mut self, freed: Yield) {
        (self.poor_yields, self.draws) = if freed == Yield::Fair {
            (0, 0)
        } else {
            (self.poor_yields.saturating_add(1), self.draws)
        };
    }

    /// The `count` of a sample that score highest, in order.
    fn best(
        &mut self,
        all: &[Segment],
        sample: usize,
        count: usize,
        now: Duration,
        score: impl Fn(&Self, SegmentId, &Segment) -> Option<f32>,
    ) -> Vec<(f32, SegmentId)> {
        let (before, after) = all.split_at(self.cursor);
        let mut candidates: Vec<_> = ((self.cursor..).zip(after).chain((0..).zip(before)))
            .take(sample)
            .filter(|(_, it)| it.may_be_cleaned(now))
            .map(|(id, it)| (SegmentId(id as u32), it))
            .filter_map(|(id, it)| Some((score(self, id, it)?, id)))
            .collect();
        self.cursor = (self.cursor + sample) % all.len();
        let better = |a: &(f32, _), b: &(f32, _)| b.0.total_cmp(&a.0);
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
fn merit(segment: &Segment, gain: u32, seals: u64) -> f32 {
    if segment.interrupted {
        return f32::INFINITY;
    }
    let live = segment.used - segment.garbage();
    let age = (seals - segment.sealed_at + 1) as f32;
    gain as f32 * age.sqrt() / (segment.used + live) as f32
}
