//! Blocks, the equal parts of a segment in which format 2 keeps large values.
//!
//! ```text
//! | owner table | block 1 | block 2 | ... |
//! ```
//!
//! A segment's first block is its **owner table**. For each other block, that has the hash of the key
//! that was last written there. So whoever must know whether a block is in use can look that key up.

use std::ops::{BitAnd, BitOr, Range, Sub};

use serde::{Deserialize, Serialize};

use crate::{Address, Format, Geometry, SegmentId};

/// Neighbouring blocks of one segment. Blocks are numbered through the whole log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Run {
    pub first: u32,
    pub count: u32,
}

impl Run {
    /// The numbers of its blocks.
    pub fn blocks(self) -> Range<u32> {
        self.first..self.first + self.count
    }

    /// Takes up to `count` blocks off its front.
    pub fn take(&mut self, count: u32) -> Self {
        let front = Self { first: self.first, count: count.min(self.count) };
        *self = Self { first: self.first + front.count, count: self.count - front.count };
        front
    }

    /// Adds it to a list, as part of the last run if it follows that. No run reaches across an owner
    /// table, so the result is within one segment too.
    pub fn append_to(self, runs: &mut Vec<Self>) {
        match runs.last_mut() {
            Some(last) if last.blocks().end == self.first => last.count += self.count,
            _ => runs.push(self),
        }
    }

    /// How many blocks some runs have.
    pub fn total<'a>(runs: impl IntoIterator<Item = &'a Self>) -> u32 {
        runs.into_iter().fold(0, |sum, it| it.count.saturating_add(sum))
    }
}

/// Some of the blocks of one segment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BlockSet([u64; 8]);

impl BlockSet {
    /// No block.
    pub const NONE: Self = Self([0; _]);

    fn of(places: Range<u32>) -> Self {
        let below =
            |end: u32, word: usize| !u64::MAX.unbounded_shl(end.saturating_sub(64 * word as u32));
        Self(std::array::from_fn(|word| below(places.end, word) & !below(places.start, word)))
    }

    fn combine(self, other: Self, each: impl Fn(u64, u64) -> u64) -> Self {
        Self(std::array::from_fn(|word| each(self.0[word], other.0[word])))
    }

    /// The lowest place in the segment that it has.
    fn first(self) -> Option<u32> {
        (0..).zip(self.0).find(|it| it.1 != 0).map(|(word, bits)| 64 * word + bits.trailing_zeros())
    }

    /// Whether it has none.
    pub fn is_empty(self) -> bool {
        self == Self::NONE
    }

    /// How many it has.
    pub fn count(self) -> u32 {
        self.0.iter().map(|it| it.count_ones()).sum()
    }
}

impl BitOr for BlockSet {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        self.combine(other, |a, b| a | b)
    }
}

impl BitAnd for BlockSet {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        self.combine(other, |a, b| a & b)
    }
}

impl Sub for BlockSet {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.combine(other, |a, b| a & !b)
    }
}

impl Geometry {
    /// Whether large values are kept in blocks, and not in whole segments.
    #[inline]
    pub fn has_blocks(&self) -> bool {
        self.shape().format >= Format::V2
    }

    /// The size of a block: the least at which the owner table fits in one. It is 8 KiB at most.
    pub fn block_bytes(&self) -> u32 {
        1 << (self.segment_bytes().ilog2() / 2 + 2)
    }

    /// How many blocks a segment has beside its owner table. It is 511 at most.
    pub fn blocks_per_segment(&self) -> u32 {
        self.places() - 1
    }

    fn places(&self) -> u32 {
        self.segment_bytes() >> self.block_bytes().ilog2()
    }

    /// All the blocks of a segment.
    pub fn all_blocks(&self, segment: SegmentId) -> Run {
        Run { first: segment.0 * self.places() + 1, count: self.blocks_per_segment() }
    }

    /// Whether a run has blocks, and they are all in one segment of the region.
    pub fn is_possible_run(&self, Run { first, count }: Run) -> bool {
        let place = first % self.places();
        first / self.places() < self.segments()
            && place > 0
            && (1..=self.places() - place).contains(&count)
    }

    /// The segment of a possible run, and its blocks there.
    pub fn locate(&self, Run { first, count }: Run) -> (SegmentId, BlockSet) {
        let place = first % self.places();
        (SegmentId(first / self.places()), BlockSet::of(place..place + count))
    }

    /// The runs of some blocks of a segment, in order.
    pub fn runs(&self, segment: SegmentId, mut set: BlockSet) -> impl Iterator<Item = Run> + use<> {
        let places = self.places();
        std::iter::from_fn(move || {
            let start = set.first()?;
            let end = (BlockSet::of(start..places) - set).first().unwrap_or(places);
            set = set - BlockSet::of(start..end);
            Some(Run { first: segment.0 * places + start, count: end - start })
        })
    }

    /// Where a run's blocks are, and their length.
    pub fn extent_of(&self, Run { first, count }: Run) -> (Address, u32) {
        let offset = u64::from(first) * u64::from(self.block_bytes());
        (Address(self.segment_start(SegmentId(0)).0 + offset), count * self.block_bytes())
    }

    /// Where a run's words of the owner table are, and their length.
    pub fn owners_of(&self, Run { first, count }: Run) -> (Address, u32) {
        let table = self.segment_start(SegmentId(first / self.places()));
        (table + first % self.places() * 8, count * 8)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Shape;

    #[test]
    fn any_set_of_blocks_comes_back_from_its_runs_at_any_segment_size() {
        let mut rng = fastrand::Rng::with_seed(1);
        for segment_bytes in (7..=22).map(|bits| 1 << bits) {
            let shape = Shape::new(u64::from(segment_bytes) * 64 + (1 << 20), 1);
            let shape = Shape { segment_bytes, buckets: 2, bucket_slots: 2, ..shape };
            let (geometry, segment) = (Geometry::new(shape).unwrap(), SegmentId(3));
            let all = geometry.all_blocks(segment);
            let [(table, table_bytes), (start, bytes)] =
                [geometry.owners_of(all), geometry.extent_of(all)];
            assert!(table + table_bytes <= start);
            assert_eq!(start + bytes, geometry.segment_start(SegmentId(4)));
            for wrong in [(all.first - 1, 1), (all.first, all.count + 1), (all.first, 0)] {
                assert!(!geometry.is_possible_run(Run { first: wrong.0, count: wrong.1 }));
            }
            for one_in in 1..50 {
                let (mut runs, mut set) = (Vec::new(), BlockSet::NONE);
                for first in all.blocks().filter(|_| rng.u32(..one_in) != 1) {
                    Run { first, count: 1 }.append_to(&mut runs);
                    set = set | geometry.locate(Run { first, count: 1 }).1;
                }
                assert_eq!(Vec::from_iter(geometry.runs(segment, set)), runs);
                assert_eq!(set.count(), Run::total(&runs));
            }
        }
    }
}
