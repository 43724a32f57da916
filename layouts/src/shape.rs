//! The choices that a region is made with.

use serde::{Deserialize, Serialize};

use crate::{Format, UnknownFormat, record::SizeClass};

/// The choices from which a region's layout follows. Only tests need more than [`Shape::new`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "Sent", try_from = "Sent")]
pub struct Shape {
    /// The size of the whole region.
    pub region_bytes: u64,
    /// Seeds the key hash and the stamps.
    pub seed: u64,
    /// A power of two.
    pub segment_bytes: u32,
    /// How many `shm` lanes have room for their hazard pointers.
    pub lanes: u32,
    /// Buckets in a page.
    pub buckets: u8,
    /// Slots in a bucket: an even number.
    pub bucket_slots: u8,
    /// How many bits of a slot's fingerprint are used.
    pub fingerprint_bits: u8,
    /// The depth of the directory.
    pub depth_cap: u8,
    /// Whether keys are evicted to make room, and so the region has reference bytes.
    pub evicts: bool,
    /// The region's format.
    pub format: Format,
}

impl Shape {
    /// The smallest region that [`Shape::new`] is meant for.
    pub const MIN_REGION_BYTES: u64 = 4 << 20;

    /// The shape of a store of this size.
    pub fn new(region_bytes: u64, seed: u64) -> Self {
        // At least 256 segments where possible, so that those held open or in reserve cost little.
        let segment_bytes = (region_bytes / 256).clamp(64 << 10, SizeClass::MAX_BYTES.into());
        Self {
            region_bytes,
            seed,
            segment_bytes: 1 << segment_bytes.ilog2(),
            lanes: (region_bytes >> 15).clamp(512, 32768) as u32,
            buckets: 63,
            bucket_slots: 16,
            fingerprint_bits: 12,
            // Deep enough for a region of nothing but pages, three times what records allow.
            depth_cap: (region_bytes >> 13).max(2).next_power_of_two().ilog2() as u8,
            evicts: false,
            format: Format::default(),
        }
    }
}

/// A shape on the wire. The lowest bit of its last byte says whether the store evicts, and the
/// others count the formats after the first. So wire protocol 1 reads that byte as a `bool`.
#[derive(Serialize, Deserialize)]
struct Sent(u64, u64, u32, u32, [u8; 5]);

impl From<Shape> for Sent {
    fn from(it: Shape) -> Self {
        let last = u8::from(it.evicts) | (it.format as u8 - 1) << 1;
        let bytes = [it.buckets, it.bucket_slots, it.fingerprint_bits, it.depth_cap, last];
        Self(it.region_bytes, it.seed, it.segment_bytes, it.lanes, bytes)
    }
}

impl TryFrom<Sent> for Shape {
    type Error = UnknownFormat;

    fn try_from(sent: Sent) -> Result<Self, UnknownFormat> {
        let Sent(region_bytes, seed, segment_bytes, lanes, bytes) = sent;
        let [buckets, bucket_slots, fingerprint_bits, depth_cap, last] = bytes;
        Ok(Self {
            region_bytes,
            seed,
            segment_bytes,
            lanes,
            buckets,
            bucket_slots,
            fingerprint_bits,
            depth_cap,
            evicts: last & 1 != 0,
            format: Format::from_number(u32::from(last >> 1) + 1).ok_or(UnknownFormat)?,
        })
    }
}
