//! The directory: a complete binary trie of hash prefixes, one word a node, laid out as a heap.
//!
//! No node ever moves, and one word decides which page serves a prefix. A split puts both new
//! pages side by side and names them in the parent's word, which then never changes, so it is
//! published by one CAS and nobody writes the children's words beforehand.

use super::KeyHash;
use crate::{Address, Geometry};

const SPLIT: u64 = 1 << 63;

/// A node of the trie, which is a hash prefix. The root is 1, and the children of `n` are `2n` and
/// `2n + 1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TrieNode(u32);

impl TrieNode {
    /// The empty prefix.
    pub const ROOT: Self = Self(1);
    /// The longest prefix.
    pub const MAX_DEPTH: u8 = 31;

    /// The node at `depth` on the path of a hash.
    #[inline]
    pub fn on_path(hash: KeyHash, depth: u8) -> Self {
        Self(1 << depth | hash.prefix(depth) as u32)
    }

    /// The node at a place in the heap.
    pub fn from_number(number: u64) -> Option<Self> {
        u32::try_from(number).ok().filter(|&number| number != 0).map(Self)
    }

    /// Its place in the heap.
    #[inline]
    pub fn number(self) -> u64 {
        self.0.into()
    }

    /// The length of the prefix.
    #[inline]
    pub fn depth(self) -> u8 {
        self.0.ilog2() as u8
    }

    /// The prefix that is one bit shorter.
    pub fn parent(self) -> Option<Self> {
        Self::from_number(self.number() / 2)
    }

    /// The prefixes that are one bit longer.
    pub fn children(self) -> [Self; 2] {
        [Self(self.0 << 1), Self(self.0 << 1 | 1)]
    }

    /// Whether a hash has this prefix.
    #[inline]
    pub fn covers(self, hash: KeyHash) -> bool {
        Self::on_path(hash, self.depth()) == self
    }

    /// The lowest hash with this prefix.
    pub fn first_hash(self) -> KeyHash {
        KeyHash((self.number() << (63 - self.depth())) << 1)
    }

    /// The lowest hash above all those with this prefix.
    pub fn next_hash(self) -> Option<KeyHash> {
        (self.first_hash().0 | u64::MAX >> self.depth()).checked_add(1).map(KeyHash)
    }
}

/// What a trie node's word says. It goes from `Inherited` through any number of `Page`s to `Split`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DirectoryWord {
    /// If the parent is split, this node's page is its half of the parent's pair.
    Inherited,
    /// This node's page.
    Page(Address),
    /// The children serve this prefix. Their first pages lie side by side at this address.
    Split(Address),
}

impl DirectoryWord {
    /// Reads a word.
    pub fn from_word(word: u64) -> Self {
        match word {
            0 => Self::Inherited,
            _ if word & SPLIT == 0 => Self::Page(Address::in_word(word)),
            _ => Self::Split(Address::in_word(word)),
        }
    }

    /// The word that says this.
    pub fn to_word(self) -> u64 {
        match self {
            Self::Inherited => 0,
            Self::Page(page) => page.to_word(),
            Self::Split(pair) => pair.to_word() | SPLIT,
        }
    }

    /// The page of `node`, whose word this is, given its parent's. None if it has no page.
    pub fn page(
        self,
        node: TrieNode,
        parent: DirectoryWord,
        geometry: &Geometry,
    ) -> Option<Address> {
        let page = match (self, parent) {
            (Self::Page(page), _) => page,
            (Self::Inherited, Self::Split(pair)) => pair + node.0 % 2 * geometry.page_bytes(),
            _ => return None,
        };
        geometry.segment_holding(page, geometry.page_bytes()).map(|_| page)
    }
}

/// A page, and the prefix that it serves or once served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Leaf {
    /// The prefix.
    pub node: TrieNode,
    /// The page.
    pub page: Address,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nodes_of_one_depth_tile_the_hashes() {
        assert_eq!((TrieNode::ROOT.first_hash(), TrieNode::ROOT.next_hash()), (KeyHash(0), None));
        let mut next = Some(KeyHash(0));
        for number in 8..16 {
            let node = TrieNode::on_path(next.unwrap(), 3);
            assert_eq!((node.number(), Some(node.first_hash())), (number, next));
            next = node.next_hash();
        }
        assert_eq!(next, None);
        assert_eq!(TrieNode::on_path(KeyHash(u64::MAX), TrieNode::MAX_DEPTH).next_hash(), None);
    }
}
