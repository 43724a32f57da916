//! A value that is kept apart from its record's checksum, so that it can be moved on its own.
//!
//! ```text
//! size  | value length u32 | whole segments u32 |
//! body  | padding | front's xxh3 | rest's xxh3 | a u32 for each segment | padding | front |
//! ```
//!
//! The value's **front** is in the record, and the rest fills whole segments, so a large value
//! wastes no room. The part of the body before the front is the **manifest**.
//!
//! That is format 1. In format 2 the count of segments is all ones, and the body is a [head](super::Head).

use super::{Division, HEADER_BYTES, OPTIONAL_BYTES};
use crate::{Address, Geometry, SegmentId};

/// The longest value of any store.
pub const MAX_VALUE_BYTES: usize = 512 << 20;
/// In format 2, every value of this size or more is kept in blocks.
pub const LEAST_BLOCKS_BYTES: usize = 64 << 10;
const SUMS_BYTES: usize = 16;

/// How a bulk value is divided.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    /// Its length.
    pub value_bytes: u32,
    /// How many whole segments it has, unless it [is in blocks](Self::is_in_blocks).
    pub segments: u32,
}

impl Size {
    const IN_BLOCKS: u32 = u32::MAX;

    /// None if the value goes in a plain record. It must be within [`Self::limit`].
    #[inline]
    pub fn of(key_bytes: usize, value_bytes: usize, geometry: &Geometry) -> Option<Self> {
        // Every record leaves room for an expiry, which it may be given later.
        if HEADER_BYTES + 8 + key_bytes + value_bytes <= geometry.plain_bytes() as usize
            && (value_bytes < LEAST_BLOCKS_BYTES || !geometry.has_blocks())
        {
            return None;
        }
        let value_bytes = value_bytes as u32;
        if geometry.has_blocks() {
            return Some(Self { value_bytes, segments: Self::IN_BLOCKS });
        }
        let fewest = Self { value_bytes, segments: value_bytes / geometry.segment_bytes() };
        let record =
            HEADER_BYTES + OPTIONAL_BYTES + key_bytes + fewest.body_bytes(key_bytes, geometry);
        let overflows = record > geometry.segment_bytes() as usize;
        Some(Self { value_bytes, segments: fewest.segments + u32::from(overflows) })
    }

    /// The longest value that a store takes with such a key: 512 MiB, or three quarters of it.
    pub fn limit(key_bytes: usize, geometry: &Geometry) -> usize {
        let segment_bytes = geometry.segment_bytes() as usize;
        let most = geometry.most_whole_segments() as usize * segment_bytes;
        if geometry.has_blocks() {
            return most.min(Division::limit(key_bytes, geometry));
        }
        let before_list =
            (HEADER_BYTES + OPTIONAL_BYTES + key_bytes).next_multiple_of(8) + SUMS_BYTES;
        let listed = segment_bytes.saturating_sub(before_list) / 4;
        most.min(listed * segment_bytes)
    }

    /// Whether the value is in blocks, and its record is a head.
    #[inline]
    pub fn is_in_blocks(self) -> bool {
        self.segments == Self::IN_BLOCKS
    }

    /// Whether the value has memory outside its record: blocks, or whole segments.
    #[inline]
    pub fn is_large(self) -> bool {
        self.segments > 0
    }

    /// How many bytes of a bulk record with such a key always hold its manifest: whole words.
    pub fn most_covered_bytes(key_bytes: usize, geometry: &Geometry) -> u32 {
        if geometry.has_blocks() {
            return geometry.segment_bytes();
        }
        let most = Self { value_bytes: 0, segments: geometry.most_whole_segments() };
        (HEADER_BYTES + OPTIONAL_BYTES + key_bytes + most.manifest_bytes(key_bytes)) as u32
    }

    /// The length of the front.
    pub fn front_bytes(self, geometry: &Geometry) -> u32 {
        self.value_bytes.saturating_sub(self.segments.saturating_mul(geometry.segment_bytes()))
    }

    /// Where in the region each whole segment's share of the value is, and its length.
    pub fn shares(
        self,
        segments: &[SegmentId],
        geometry: Geometry,
    ) -> impl Iterator<Item = (Address, u32)> {
        let starts = (self.front_bytes(&geometry)..).step_by(geometry.segment_bytes() as usize);
        segments.iter().zip(starts).map(move |(&segment, start)| {
            (
                geometry.segment_start(segment),
                geometry.segment_bytes().min(self.value_bytes - start),
            )
        })
    }

    /// The length of the manifest, which ends on a whole word of the record.
    pub fn manifest_bytes(self, key_bytes: usize) -> usize {
        padding(key_bytes) + SUMS_BYTES + (4 * self.segments as usize).next_multiple_of(8)
    }

    /// The length of the record's body.
    pub fn body_bytes(self, key_bytes: usize, geometry: &Geometry) -> usize {
        self.manifest_bytes(key_bytes) + self.front_bytes(geometry) as usize
    }

    pub(super) fn to_word(self) -> u64 {
        u64::from(self.value_bytes) | u64::from(self.segments) << 32
    }

    pub(super) fn from_word(word: u64) -> Self {
        Self { value_bytes: word as u32, segments: (word >> 32) as u32 }
    }
}

fn padding(key_bytes: usize) -> usize {
    (HEADER_BYTES + key_bytes).wrapping_neg() % 8
}

/// Where the rest of a bulk value is, and what its bytes must come to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Manifest {
    /// The [`Sum`](super::Sum) of the front.
    pub front_sum: u64,
    /// The [`Sum`](super::Sum) of the rest.
    pub rest_sum: u64,
    /// The segments of the rest, in order. The last may not be full.
    pub segments: Vec<SegmentId>,
}

impl Manifest {
    /// Its bytes, in a record with such a key.
    pub fn encode(&self, key_bytes: usize) -> Vec<u8> {
        let mut out = vec![0; padding(key_bytes)];
        out.extend([self.front_sum, self.rest_sum].into_iter().flat_map(u64::to_le_bytes));
        out.extend(self.segments.iter().flat_map(|segment| segment.0.to_le_bytes()));
        out.resize(out.len() + self.segments.len() % 2 * 4, 0);
        out
    }

    /// Reads one, if it names segments that a value of this size could have.
    pub fn parse(body: &[u8], key_bytes: usize, size: Size, geometry: &Geometry) -> Option<Self> {
        let (front_sum, rest) = body.get(padding(key_bytes)..)?.split_first_chunk()?;
        let (rest_sum, list) = rest.split_first_chunk()?;
        let list = list.as_chunks().0.get(..size.segments as usize)?;
        let segments: Vec<_> = list.iter().map(|it| SegmentId(u32::from_le_bytes(*it))).collect();
        let value_bytes = size.value_bytes as usize;
        let is_possible = !size.is_in_blocks()
            && value_bytes <= Size::limit(key_bytes, geometry)
            && Size::of(key_bytes, value_bytes, geometry) == Some(size)
            && segments.iter().all(|segment| segment.0 < geometry.segments());
        let (front_sum, rest_sum) = (u64::from_le_bytes(*front_sum), u64::from_le_bytes(*rest_sum));
        is_possible.then_some(Self { front_sum, rest_sum, segments })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        Moment, Shape,
        record::{Header, Record, tests::stamp},
    };

    #[test]
    fn every_size_up_to_the_limit_has_a_record_that_fits_a_segment_and_comes_back() {
        let shape =
            Shape { segment_bytes: 256, buckets: 2, bucket_slots: 2, ..Shape::new(1 << 20, 1) };
        let geometry = Geometry::new(shape).unwrap();
        for key in (1..=geometry.max_key_bytes()).map(|bytes| vec![7; bytes]) {
            for value_bytes in 0..=Size::limit(key.len(), &geometry) {
                let Some(size) = Size::of(key.len(), value_bytes, &geometry) else { continue };
                let body_bytes = size.body_bytes(key.len(), &geometry);
                let header = Header::new(key.len(), body_bytes, Moment(1), Some(size));
                assert!(header.class().unwrap().bytes() <= 256, "{} {value_bytes}", key.len());
                if value_bytes % 61 != 0 {
                    continue;
                }
                let segments = (0..size.segments).map(SegmentId).collect();
                let manifest = Manifest { front_sum: 1, rest_sum: 2, segments };
                let mut out = vec![0; header.covered_end()];
                header.encode(&mut out, &key, &manifest.encode(key.len()), 9.into(), stamp(0, 0));
                let read = Record::parse(&out, stamp(0, 0)).unwrap();
                assert_eq!(read.header.value_bytes(), value_bytes);
                assert_eq!(Manifest::parse(read.body, key.len(), size, &geometry), Some(manifest));
            }
        }
    }

    #[test]
    fn a_gibibyte_node_takes_the_longest_value_with_the_longest_key() {
        let geometry = Geometry::new(Shape::new(1 << 30, 1)).unwrap();
        assert_eq!(Size::limit(4096, &geometry), MAX_VALUE_BYTES);
    }
}
