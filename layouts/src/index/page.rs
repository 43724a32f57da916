//! A page: a header in the room of one bucket, then the buckets.
//!
//! The header is a check word and the page's [`TrieNode`]. It lets a cleaner find the directory word
//! of a page that it meets in a segment.

use super::{KeyHash, Slot, TrieNode};
use crate::{Geometry, Stamp, stamp::mix};

/// The size of the header.
pub const HEADER_BYTES: u32 = 16;

/// The header of a page for `node`.
pub fn header(node: TrieNode, stamp: Stamp) -> [u8; HEADER_BYTES as usize] {
    (u128::from(mix(stamp.bits, node.number())) | u128::from(node.number()) << 64).to_le_bytes()
}

/// The node of the page at the start of `bytes`, if one was written there for this stamp.
pub fn node(bytes: &[u8], stamp: Stamp, geometry: &Geometry) -> Option<TrieNode> {
    let stored = bytes.first_chunk()?;
    let node = TrieNode::from_number((u128::from_le_bytes(*stored) >> 64) as u64)?;
    (header(node, stamp) == *stored && node.depth() <= geometry.shape().depth_cap).then_some(node)
}

/// The slots of a whole page, bucket by bucket.
pub fn slots<'a>(page: &'a [u8], geometry: &Geometry) -> impl Iterator<Item = Slot> + use<'a> {
    let buckets = page.get(geometry.bucket_bytes() as usize..).unwrap_or_default();
    buckets.as_chunks().0.iter().map(|word| Slot(u64::from_le_bytes(*word)))
}

/// The bucket of the slot at a position in [`slots`].
pub fn bucket_of(position: usize, geometry: &Geometry) -> u8 {
    (position / usize::from(geometry.shape().bucket_slots)) as u8
}

/// Whether a key with this hash could own a slot. If its record's key could not, it is damaged.
pub fn could_own(
    hash: KeyHash,
    node: TrieNode,
    bucket: u8,
    slot: Slot,
    geometry: &Geometry,
) -> bool {
    hash.fingerprint(geometry) == slot.fingerprint()
        && hash.buckets(geometry).contains(&bucket)
        && node.covers(hash)
}

/// Fills `out` with a page. Each slot comes with its position in the page that this replaces, in
/// order, and moves to the front of the same bucket.
pub fn encode(
    out: &mut [u8],
    node: TrieNode,
    stamp: Stamp,
    slots: impl Iterator<Item = (usize, Slot)>,
    geometry: &Geometry,
) {
    out.fill(0);
    out[..HEADER_BYTES as usize].copy_from_slice(&header(node, stamp));
    let mut offset = 0;
    for (position, slot) in slots {
        let bucket = usize::from(bucket_of(position, geometry));
        offset = offset.max((bucket + 1) * geometry.bucket_bytes() as usize);
        out[offset..offset + 8].copy_from_slice(&slot.0.to_le_bytes());
        offset += 8;
    }
}

/// Where the last page of a whole segment ends. `stamp` is given an offset.
pub fn end_of_last(segment: &[u8], stamp: impl Fn(u32) -> Stamp, geometry: &Geometry) -> u32 {
    let size = geometry.page_bytes();
    let is_page = |&at: &u32| node(&segment[at as usize..], stamp(at), geometry).is_some();
    (0..segment.len() as u32 / size)
        .map(|page| page * size)
        .rfind(is_page)
        .map_or(0, |at| at + size)
}
