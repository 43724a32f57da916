//! The fixed parts of a region, and the bytes of an empty store.

mod header;
mod lineage;
mod table;

pub use self::{
    header::{Header, HeaderError, Status},
    lineage::{Lineage, Partitions},
    table::{Entry, Owner, Use},
};
use crate::{
    Address, Epoch, Geometry, SegmentId,
    control::Contents,
    index::{DirectoryWord, TrieNode, page},
};

/// The room for the header.
pub const HEADER_BYTES: u64 = 4096;
/// A word of the header: no write has had a version from this up. Zero until a node has served.
pub const NEXT_VERSION_ADDRESS: Address = Address(128);
/// A word of the header: the latest time that a node has told its clients.
pub const TIME_ADDRESS: Address = Address(136);
/// A word of the header that holds [`PROBE_VALUE`] for ever. A lane runs a failing CAS on it to
/// learn whether its card's atomics work, and in which byte order.
pub const PROBE_ADDRESS: Address = Address(2048);
/// See [`PROBE_ADDRESS`].
pub const PROBE_VALUE: u64 = 0x0102_0304_0506_0708;
/// The room in which one `shm` lane publishes the segments that its batch touches. It is small
/// so that a lane which is stopped midway keeps few out of use.
pub const HAZARD_BYTES: u64 = 128;
/// In a new store, this segment starts with the only page.
pub const FIRST_PAGE_SEGMENT: SegmentId = SegmentId(0);

/// What to write where, in order, to make zeroed memory an empty store. The last is the magic number.
pub fn format(geometry: &Geometry) -> Vec<(Address, Vec<u8>)> {
    let root = geometry.segment_start(FIRST_PAGE_SEGMENT);
    let (contents, used) = (Contents::Pages, geometry.page_bytes());
    let entry = Entry { usage: Use::Sealed, contents, used, ..Entry::free(Epoch(0)) };
    let mut writes = vec![
        (PROBE_ADDRESS, PROBE_VALUE.to_le_bytes().to_vec()),
        (root, page::header(TrieNode::ROOT, geometry.stamp(root, Epoch(0))).to_vec()),
        (
            geometry.node_address(TrieNode::ROOT),
            DirectoryWord::Page(root).to_word().to_le_bytes().to_vec(),
        ),
    ];
    let mut add = |address, bytes: &[u8]| writes.push((address, bytes.to_vec()));
    entry.write(geometry.entry_address(FIRST_PAGE_SEGMENT), &mut add);
    header::write(geometry.shape(), &mut add);
    writes
}

/// The ranges that must be zero for [`format()`], apart from the first word. The log need not be.
pub fn ranges_to_zero(geometry: &Geometry) -> [std::ops::Range<u64>; 2] {
    let root = geometry.segment_start(FIRST_PAGE_SEGMENT) + geometry.page_bytes();
    let table = [0, geometry.segments()].map(|it| geometry.entry_address(SegmentId(it)).0);
    [8..root.0, table[0]..table[1]]
}
