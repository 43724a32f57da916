//! The place of a scan, as it fits in a number.

use layouts::index::{KeyHash, TrieNode};

/// What a cursor stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Bookmark {
    /// Stands for the store's seed or the cluster's map, under which alone the rest has a meaning.
    tag: u64,
    /// In a cluster, how many nodes have been listed. No more have keys than there are partitions.
    pub nodes: u16,
    pub hash: KeyHash,
}

const HASH_BITS: u8 = TrieNode::MAX_DEPTH;
const NODE_BITS: u8 = 13;
const TAGS: u64 = (1 << (53 - HASH_BITS - NODE_BITS)) - 1;

impl Bookmark {
    pub fn of(cursor: u64) -> Self {
        let (hash, rest) = (cursor << (64 - HASH_BITS), cursor >> HASH_BITS);
        Self {
            tag: rest >> NODE_BITS,
            nodes: (rest % (1 << NODE_BITS)) as u16,
            hash: KeyHash(hash),
        }
    }

    pub fn cursor(self) -> u64 {
        (self.tag << NODE_BITS | u64::from(self.nodes)) << HASH_BITS
            | self.hash.0 >> (64 - HASH_BITS)
    }

    /// Itself if it was made under this seed or number of a map, and otherwise the start under that.
    pub fn under(self, order: u64) -> Self {
        let tag = order % TAGS + 1;
        if tag == self.tag { self } else { Self { tag, nodes: 0, hash: KeyHash(0) } }
    }

    pub fn at(self, nodes: u16, hash: KeyHash) -> Self {
        Self { nodes, hash, ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cursor_keeps_its_place_under_one_order_and_is_never_zero() {
        for order in [0, TAGS - 1, u64::MAX] {
            let start = Bookmark::of(0).under(order);
            let last = start.at(8191, KeyHash(u64::MAX << (64 - HASH_BITS)));
            assert!(start.cursor() > 0 && last.cursor() < 1 << 53);
            assert_eq!(Bookmark::of(last.cursor()).under(order), last);
            assert_eq!(last.under(order ^ 1).hash, KeyHash(0));
        }
    }
}
