//! The body of a **head**, the record of a value that is kept in [blocks](crate::Run).
//!
//! ```text
//! | run count u32 | first u32 and count u32 for each run | xxh3 for each chunk | remainder | padding |
//! ```
//!
//! The blocks hold the value from its start. The **remainder** is what would not fill another block, so
//! a value wastes no room. The record's own checksum covers all of the body.

use super::{HEADER_BYTES, MAX_VALUE_BYTES, Spread};
use crate::{Geometry, Run, references::TOUCHABLE_BYTES};

/// The size of a head without its key, runs, checksums and remainder. It may have an expiry.
const FIXED_BYTES: usize = HEADER_BYTES + 8 + 8 + 4;

/// How much of a value one checksum covers.
fn chunk_bytes(geometry: &Geometry) -> usize {
    geometry.segment_bytes().min(64 << 10) as usize
}

/// The blocks that a value takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Division {
    /// How many.
    pub blocks: u32,
    /// The most runs that its head has room for. Empty segments always give few enough.
    pub most_runs: u32,
    /// How much of the value they hold.
    pub stored_bytes: usize,
}

impl Division {
    /// Of a value that is within the store's limit.
    pub fn of(key_bytes: usize, value_bytes: usize, geometry: &Geometry) -> Self {
        let block_bytes = geometry.block_bytes() as usize;
        let with = |blocks: usize| {
            let stored_bytes = value_bytes.min(blocks * block_bytes);
            let sums = 8 * stored_bytes.div_ceil(chunk_bytes(geometry));
            let taken = FIXED_BYTES + key_bytes + sums + value_bytes - stored_bytes;
            let most_runs = (geometry.segment_bytes() as usize).saturating_sub(taken) / 8;
            Self { blocks: blocks as u32, most_runs: most_runs as u32, stored_bytes }
        };
        Some(with(value_bytes / block_bytes))
            .filter(|it| it.blocks > 0 && it.fits_anywhere())
            .unwrap_or_else(|| with(value_bytes.div_ceil(block_bytes)))
    }

    /// Whether any blocks will do, however scattered they are.
    pub fn fits_anywhere(self) -> bool {
        self.blocks <= self.most_runs
    }

    /// The longest value whose head fits in a segment with such a key.
    pub(super) fn limit(key_bytes: usize, geometry: &Geometry) -> usize {
        let segment = geometry.segment_bytes() as usize;
        // Rounding up can add a run and a chunk.
        let words = (segment.saturating_sub(FIXED_BYTES + key_bytes) / 8).saturating_sub(2) as u64;
        let run = u64::from(geometry.blocks_per_segment() * geometry.block_bytes());
        let chunk = chunk_bytes(geometry) as u64;
        segment.max((words * run * chunk / (run + chunk)).min(MAX_VALUE_BYTES as u64) as usize)
    }

    /// Where its bytes go in these runs.
    pub fn spread(self, runs: &[Run], geometry: &Geometry) -> Spread {
        let ends = (1..=self.stored_bytes.div_ceil(chunk_bytes(geometry)))
            .map(|chunk| self.stored_bytes.min(chunk * chunk_bytes(geometry)));
        Spread::new(runs.iter().map(|&it| geometry.extent_of(it)), ends)
    }
}

/// What a head says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Head<'a> {
    /// The value's blocks, in order.
    pub runs: Vec<Run>,
    /// The [`Sum`](super::Sum) of each chunk.
    pub sums: Vec<u64>,
    /// The end of the value.
    pub remainder: &'a [u8],
}

impl<'a> Head<'a> {
    /// Its bytes. They are padded so that its record has reference bytes to itself.
    pub fn encode(&self, geometry: &Geometry) -> Vec<u8> {
        let mut out = Vec::with_capacity(TOUCHABLE_BYTES as usize + self.remainder.len());
        out.extend((self.runs.len() as u32).to_le_bytes());
        out.extend(self.runs.iter().flat_map(|it| [it.first, it.count]).flat_map(u32::to_le_bytes));
        out.extend(self.sums.iter().flat_map(|it| it.to_le_bytes()));
        out.extend(self.remainder);
        let least = TOUCHABLE_BYTES.min(geometry.segment_bytes() / 4) as usize - HEADER_BYTES - 8;
        out.resize(out.len().max(least), 0);
        out
    }

    /// Reads one, if it names blocks that a value with this division could have.
    pub fn parse(
        body: &'a [u8],
        division: Division,
        value_bytes: usize,
        geometry: &Geometry,
    ) -> Option<Self> {
        let (count, rest) = body.split_first_chunk()?;
        let mut words = rest.as_chunks().0.iter().map(|it| u64::from_le_bytes(*it));
        let run = |word: u64| Run { first: word as u32, count: (word >> 32) as u32 };
        let runs =
            Vec::from_iter(words.by_ref().take(u32::from_le_bytes(*count) as usize).map(run));
        let chunks = division.stored_bytes.div_ceil(chunk_bytes(geometry));
        let sums = Vec::from_iter(words.take(chunks));
        let remainder = rest.get(8 * (runs.len() + chunks)..)?;
        let remainder = remainder.get(..value_bytes - division.stored_bytes)?;
        (Run::total(&runs) == division.blocks
            && runs.iter().all(|&it| geometry.is_possible_run(it)))
        .then_some(Self { runs, sums, remainder })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        Format, Moment, SegmentId, Shape,
        record::{Header, Size},
    };

    #[test]
    fn every_size_up_to_the_limit_has_a_head_that_fits_a_segment_and_comes_back() {
        let shape = Shape { format: Format::V2, ..Shape::new(1 << 20, 1) };
        for segment_bytes in [128, 256] {
            let shape = Shape { segment_bytes, buckets: 2, bucket_slots: 2, ..shape };
            let geometry = Geometry::new(shape).unwrap();
            for key_bytes in 1..=geometry.max_key_bytes() {
                for value_bytes in 0..=Size::limit(key_bytes, &geometry) {
                    let Some(size) = Size::of(key_bytes, value_bytes, &geometry) else { continue };
                    let division = Division::of(key_bytes, value_bytes, &geometry);
                    let (mut runs, mut left) = (Vec::new(), division.blocks);
                    while left > 0 {
                        let count = if division.fits_anywhere() { 1 } else { left };
                        runs.push(geometry.all_blocks(SegmentId(runs.len() as u32)).take(count));
                        left = division.blocks - Run::total(&runs);
                    }
                    let sums = vec![7; division.spread(&runs, &geometry).checks()];
                    let remainder = &vec![9; value_bytes - division.stored_bytes];
                    let head = Head { runs, sums, remainder };
                    let body = head.encode(&geometry);
                    let header = Header::new(key_bytes, body.len(), Moment(1), Some(size));
                    assert!(header.end() <= segment_bytes as usize, "{key_bytes} {value_bytes}");
                    assert_eq!(Head::parse(&body, division, value_bytes, &geometry), Some(head));
                }
            }
        }
    }
}
