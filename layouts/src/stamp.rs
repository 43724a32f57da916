//! Ties stored bytes to the place and the time for which they were written.

use crate::{Address, Epoch, record::Mark};

/// A hash of the store's seed, an address and its segment's generation.
///
/// It is folded into every checksum, so bytes left by an earlier use of a segment, and values
/// that look like records, never pass for one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    pub(crate) bits: u64,
    /// The bits of a record's first word that hold its mark, and so none of its checksum.
    pub(crate) mark: u64,
}

impl Stamp {
    #[inline]
    pub(crate) fn new(seed: u64, address: Address, generation: Epoch, has_marks: bool) -> Self {
        let mark = if has_marks { Mark::BITS } else { 0 };
        Self { bits: mix(address.0 ^ seed, generation.0), mark }
    }
}

/// Hashes two words to one. Changing either word alone always changes the result.
#[inline]
pub(crate) fn mix(first: u64, second: u64) -> u64 {
    let mut x = first.wrapping_add(second.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    x = (x ^ (x >> 32)).wrapping_mul(0xd6e8_feb8_6659_fd93);
    x = (x ^ (x >> 32)).wrapping_mul(0xd6e8_feb8_6659_fd93);
    x ^ (x >> 32)
}
