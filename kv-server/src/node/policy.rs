//! When to clean, and which segments.

use std::time::Duration;

use layouts::{Geometry, SegmentId};

use super::segments::{Segment, Segments, State};

/// Outside a shortage, one choice looks at no more segments than this, in rotation.
const SAMPLE: usize = 4096;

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
    /// How many more the node tries to keep free.
    pub headroom: usize,
    size: u32,
    cursor: usize,
}

impl Policy {
    pub fn new(geometry: &Geometry) -> Self {
        let segments = geometry.segments() as usize;
        Self {
            reserve: (segments / 64).clamp(4, 32),
            headroom: (segments / 20).clamp(2, 128),
            size: geometry.segment_bytes(),
            cursor: 0,
        }
    }

    /// The victims for one job, best first.
    pub fn choose(&mut self, segments: &Segments, need: Need, now: Duration) -> Vec<SegmentId> {
        let all = segments.all();
        let (sample, count) = match need {
            Need::Spare(0) => (all.len(), self.headroom / 2),
            Need::Spare(_) => (all.len().min(SAMPLE), self.headroom / 2),
            Need::LastResort(_) => (all.len(), 1),
        };
        let least = self.least_gain(need);
        let (before, after) = all.split_at(self.cursor);
        let mut candidates: Vec<_> = ((self.cursor..).zip(after).chain((0..).zip(before)))
            .take(sample)
            .filter(|(_, it)| it.state == State::Sealed && it.pins == 0 && it.rests_until <= now)
            .map(|(id, it)| (SegmentId(id as u32), it))
            .map(|(id, it)| (id, it, self.gain(segments, id, need)))
            .filter(|&(_, it, gain)| it.interrupted || gain >= least)
            .map(|(id, it, gain)| (merit(it, gain, segments.seals), id))
            .collect();
        self.cursor = (self.cursor + sample) % all.len();
        let better = |a: &(f32, _), b: &(f32, _)| b.0.total_cmp(&a.0);
        if candidates.len() > count {
            candidates.select_nth_unstable_by(count, better);
            candidates.truncate(count);
        }
        candidates.sort_by(better);
        candidates.into_iter().map(|(_, id)| id).collect()
    }

    /// Waiting lets more die, so the fewer segments are spare, the less a victim must yield.
    fn least_gain(&self, need: Need) -> u32 {
        match need {
            Need::Spare(spare) if spare >= self.headroom => self.size / 8 * 7,
            Need::Spare(spare) => {
                let share = self.size as usize / 2 * spare / self.headroom;
                (self.size / 32).max(share as u32)
            }
            Need::LastResort(bytes) => (self.size / 128).min(bytes).max(1),
        }
    }

    /// Unwritten room is no gain as a rule, for moving the records would only move it. But the
    /// sparse segments that many writers left can be merged, once, as that makes them long-lived.
    fn gain(&self, segments: &Segments, id: SegmentId, need: Need) -> u32 {
        let segment = &segments[id];
        let merges = matches!(need, Need::LastResort(_))
            && !segment.contents.is_moved()
            && segment.used <= self.size / 2
            && segments.fits_elsewhere(id);
        segment.dead.min(segment.used) + if merges { self.size - segment.used } else { 0 }
    }
}

/// Benefit over cost: the room gained and how long it is likely to last, over the bytes read and
/// written.
fn merit(segment: &Segment, gain: u32, seals: u64) -> f32 {
    if segment.interrupted {
        return f32::INFINITY;
    }
    let live = segment.used.saturating_sub(segment.dead);
    let age = (seals - segment.sealed_at + 1) as f32;
    gain as f32 * age.sqrt() / (segment.used + live) as f32
}
