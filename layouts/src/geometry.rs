//! Where things are in a region: header, hazard pointers, directory, reference bytes, segments, then
//! their table.

use crate::{
    Address, Epoch, Format, SegmentId, Shape, Stamp,
    control::Contents,
    index::{MAX_BUCKET_SLOTS, Slot, TrieNode},
    record::{MAX_KEY_BYTES, MAX_VALUE_BYTES, SizeClass},
    references::BYTES_PER_REFERENCE,
    region::{Entry, HAZARD_BYTES, HEADER_BYTES},
};

/// A shape that no region can have.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the region's layout is impossible: {0}")]
pub struct GeometryError(&'static str);

/// A checked [`Shape`], and the addresses that follow from it.
#[derive(Clone, Copy, Debug)]
pub struct Geometry {
    shape: Shape,
    directory: Address,
    reference_bits: Address,
    log: Address,
    segments: u32,
    segment_shift: u32,
}

impl Geometry {
    /// Cleaning needs a few segments to work with.
    const MIN_SEGMENTS: u64 = 12;

    /// Checks a shape, which may have come from a peer.
    pub fn new(shape: Shape) -> Result<Self, GeometryError> {
        let require = |holds: bool, why| holds.then_some(()).ok_or(GeometryError(why));
        let slots = usize::from(shape.bucket_slots);
        require(shape.region_bytes <= Address::LIMIT, "it is larger than 16 TiB")?;
        require((2..=MAX_BUCKET_SLOTS).contains(&slots) && slots % 2 == 0, "bad bucket size")?;
        require(shape.buckets >= 2, "a page needs two buckets")?;
        require((1..=Slot::FINGERPRINT_BITS).contains(&shape.fingerprint_bits), "bad fingerprint")?;
        require(shape.depth_cap <= TrieNode::MAX_DEPTH, "the directory is too deep")?;
        require(shape.segment_bytes.is_power_of_two(), "a segment is not a power of two")?;
        require(shape.segment_bytes <= SizeClass::MAX_BYTES, "a segment is larger than 4 MiB")?;

        let directory = HEADER_BYTES + u64::from(shape.lanes) * HAZARD_BYTES;
        let reference_bits = directory + (16 << shape.depth_cap);
        let bit_bytes = shape.region_bytes / u64::from(BYTES_PER_REFERENCE) + 8;
        let log =
            (reference_bits + if shape.evicts { bit_bytes } else { 0 }).next_multiple_of(4096);
        let each = u64::from(shape.segment_bytes) + Entry::BYTES as u64;
        let segments = shape.region_bytes.saturating_sub(log) / each;
        require(segments >= Self::MIN_SEGMENTS, "it has too few segments")?;
        require(segments <= 1 << 22, "it has too many segments")?;
        let geometry = Self {
            shape,
            directory: Address(directory),
            reference_bits: Address(reference_bits),
            log: Address(log),
            segments: segments as u32,
            segment_shift: shape.segment_bytes.ilog2(),
        };
        require(2 * geometry.page_bytes() <= shape.segment_bytes, "a segment needs two pages")?;
        Ok(geometry)
    }

    /// The shape that this was made from.
    #[inline]
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// How many segments there are.
    #[inline]
    pub fn segments(&self) -> u32 {
        self.segments
    }

    /// The size of each segment.
    #[inline]
    pub fn segment_bytes(&self) -> u32 {
        self.shape.segment_bytes
    }

    /// The longest key. Only the segments of tests are small enough to lower it.
    #[inline]
    pub fn max_key_bytes(&self) -> usize {
        MAX_KEY_BYTES.min((self.segment_bytes() as usize).saturating_sub(72))
    }

    /// The most room that a record takes unless it is bulk.
    #[inline]
    pub fn plain_bytes(&self) -> u32 {
        self.segment_bytes().min(128 << 10)
    }

    /// From this size on, a value of registered memory goes to its card with no copy. Only the segments of
    /// tests are small enough to lower it.
    #[inline]
    pub fn least_direct_bytes(&self) -> u32 {
        (self.segment_bytes() / 4).min(4096)
    }

    /// The most whole segments that one value has.
    pub fn most_whole_segments(&self) -> u32 {
        (self.segments / 4 * 3).min((MAX_VALUE_BYTES >> self.segment_shift) as u32)
    }

    /// In a store that evicts: the reference byte of an address in the log.
    #[inline]
    pub fn reference_address(&self, address: Address) -> Address {
        let number = address.0.saturating_sub(self.log.0) / u64::from(BYTES_PER_REFERENCE);
        Address(self.reference_bits.0 + number)
    }

    /// The first byte of a segment.
    #[inline]
    pub fn segment_start(&self, segment: SegmentId) -> Address {
        Address(self.log.0 + (u64::from(segment.0) << self.segment_shift))
    }

    /// A segment's entry in the table.
    pub fn entry_address(&self, segment: SegmentId) -> Address {
        self.segment_start(SegmentId(self.segments)) + segment.0 * Entry::BYTES as u32
    }

    /// The segment that holds an address, if any does.
    #[inline]
    pub fn segment_of(&self, address: Address) -> Option<SegmentId> {
        let number = address.0.wrapping_sub(self.log.0) >> self.segment_shift;
        (number < u64::from(self.segments)).then_some(SegmentId(number as u32))
    }

    /// The segment that holds all of a range, if one does.
    #[inline]
    pub fn segment_holding(&self, address: Address, bytes: u32) -> Option<SegmentId> {
        let size = u64::from(self.shape.segment_bytes);
        let offset = address.0.wrapping_sub(self.log.0) & (size - 1);
        self.segment_of(address).filter(|_| offset + u64::from(bytes) <= size)
    }

    /// The stamp of whatever is stored at an address in one generation of its segment.
    #[inline]
    pub fn stamp(&self, address: Address, generation: Epoch) -> Stamp {
        Stamp::new(self.shape.seed, address, generation, self.has_marks())
    }

    /// Whether a record is [marked](crate::record::Mark) before its slot is swapped.
    #[inline]
    pub fn has_marks(&self) -> bool {
        self.shape.format >= Format::V2
    }

    /// Whether a key's second bucket follows its first, so that one READ gets both.
    #[inline]
    pub fn has_adjacent_buckets(&self) -> bool {
        self.shape.format >= Format::V2
    }

    /// The size of a bucket.
    #[inline]
    pub fn bucket_bytes(&self) -> u32 {
        u32::from(self.shape.bucket_slots) * 8
    }

    /// The size of a page. Its header takes the room of one bucket.
    #[inline]
    pub fn page_bytes(&self) -> u32 {
        (u32::from(self.shape.buckets) + 1) * self.bucket_bytes()
    }

    /// How many slots a page has.
    #[inline]
    pub fn page_slots(&self) -> u32 {
        u32::from(self.shape.buckets) * u32::from(self.shape.bucket_slots)
    }

    /// The address of a page's slot, counting through its buckets in order.
    #[inline]
    pub fn slot_address(&self, page: Address, position: u32) -> Address {
        page + (self.bucket_bytes() + position * 8)
    }

    /// The address of a page's bucket.
    #[inline]
    pub fn bucket_address(&self, page: Address, bucket: u8) -> Address {
        page + (u32::from(bucket) + 1) * self.bucket_bytes()
    }

    /// The address of a node's word in the directory.
    #[inline]
    pub fn node_address(&self, node: TrieNode) -> Address {
        Address(self.directory.0 + node.number() * 8)
    }

    /// The address of an `shm` lane's hazard pointers.
    #[inline]
    pub fn hazard_pointers(&self, lane: u32) -> Option<Address> {
        (lane < self.shape.lanes).then(|| Address(HEADER_BYTES + u64::from(lane) * HAZARD_BYTES))
    }

    /// Whether so much of a segment can have been filled with these contents.
    pub fn is_possible_length(&self, contents: Contents, used: u32) -> bool {
        let unit = if contents.is_pages() { self.page_bytes() } else { Address::ALIGN };
        used <= self.segment_bytes() && used.is_multiple_of(unit)
    }

    /// The address of each word of the directory.
    pub fn directory_words(&self) -> impl Iterator<Item = Address> + use<> {
        let directory = self.directory;
        (1..2u64 << self.shape.depth_cap).map(move |node| Address(directory.0 + 8 * node))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_supported_size_gives_most_of_its_bytes_to_segments() {
        for bytes in [Shape::MIN_REGION_BYTES, 100_000_000, 256 << 20, 4 << 30, Address::LIMIT] {
            let geometry = Geometry::new(Shape::new(bytes, 1)).unwrap();
            let end = geometry.segment_start(SegmentId(geometry.segments()));
            assert!(geometry.entry_address(SegmentId(geometry.segments())).0 <= bytes);
            assert!(end.0 - geometry.log.0 >= bytes / 100 * 95, "{bytes}");
            assert_eq!(geometry.page_bytes(), 8192);
        }
    }

    #[test]
    fn a_range_outside_one_segment_has_no_segment() {
        let geometry = Geometry::new(Shape::new(256 << 20, 1)).unwrap();
        let start = geometry.segment_start(SegmentId(3));
        assert_eq!(geometry.segment_holding(start, 1 << 20), Some(SegmentId(3)));
        assert_eq!(geometry.segment_holding(start + 16, 1 << 20), None);
        assert_eq!(geometry.segment_of(Address(0)), None);
        assert_eq!(geometry.segment_of(Address(256 << 20)), None);
    }

    #[test]
    fn no_shape_causes_a_panic() {
        let mut rng = fastrand::Rng::with_seed(1);
        let accepted = (0..200_000)
            .map(|_| Shape {
                region_bytes: rng.u64(..) >> rng.u32(..64),
                seed: 0,
                segment_bytes: (1 << rng.u32(..32)) - rng.u32(..2),
                lanes: rng.u32(..) >> rng.u32(..32),
                buckets: rng.u8(..),
                bucket_slots: rng.u8(..20),
                fingerprint_bits: rng.u8(..15),
                depth_cap: rng.u8(..70),
                evicts: rng.bool(),
                format: Format::V1,
            })
            .filter(|shape| Geometry::new(*shape).is_ok())
            .count();
        assert!((1..20_000).contains(&accepted), "{accepted}");
    }
}
