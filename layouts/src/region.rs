//! The fixed parts at the start of a region, and the bytes of an empty store.

use crate::{
    Address, Epoch, Geometry, SegmentId,
    index::{Link, Node, page},
};

/// The first bytes of every region.
pub const MAGIC: [u8; 8] = *b"FarKVreg";
/// The version of everything stored in a region.
pub const FORMAT_VERSION: u32 = 1;
/// The room for the header: magic, format version, shape.
pub const HEADER_BYTES: u64 = 4096;
/// A word of the header that holds [`PROBE_VALUE`] for ever. A lane runs a failing CAS on it to
/// learn whether its card's atomics work, and in which byte order.
pub const PROBE_ADDRESS: Address = Address(2048);
/// See [`PROBE_ADDRESS`].
pub const PROBE_VALUE: u64 = 0x0102_0304_0506_0708;
/// The room in which one `shm` lane publishes the segments that its batch touches. It is small
/// so that a lane which is stopped midway keeps few out of use.
pub const LANE_MARK_BYTES: u64 = 128;
/// In a new store, this segment starts with the only page.
pub const FIRST_PAGE_SEGMENT: SegmentId = SegmentId(0);

/// What to write where, to make zeroed memory an empty store.
pub fn format(geometry: &Geometry) -> [(Address, Vec<u8>); 4] {
    let shape = geometry.shape();
    let header = [
        &MAGIC[..],
        &FORMAT_VERSION.to_le_bytes(),
        &[shape.buckets, shape.bucket_slots, shape.fingerprint_bits, shape.depth_cap],
        &shape.region_bytes.to_le_bytes(),
        &shape.seed.to_le_bytes(),
        &shape.segment_bytes.to_le_bytes(),
        &shape.lanes.to_le_bytes(),
        &[shape.evicts.into()],
    ];
    let root = geometry.segment_start(FIRST_PAGE_SEGMENT);
    [
        (Address(0), header.concat()),
        (PROBE_ADDRESS, PROBE_VALUE.to_le_bytes().to_vec()),
        (root, page::header(Node::ROOT, geometry.stamp(root, Epoch(0))).to_vec()),
        (geometry.node_address(Node::ROOT), Link::Page(root).to_word().to_le_bytes().to_vec()),
    ]
}
