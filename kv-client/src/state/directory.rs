//! The cached directory: a flat table from a hash prefix to its page, read with one load.
//!
//! An entry may name a page that has been replaced, which its frozen slots give away. It never
//! names one in a segment whose retirement the session has published.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use layouts::{
    Address,
    index::{KeyHash, Leaf, TrieNode},
};

use super::{cell::EpochCell, sync::lock};

const DEPTH_SHIFT: u32 = 56;
/// One leaf, which the entries that it covers share.
const WHOLE: u64 = 1 << TrieNode::MAX_DEPTH;

/// One size of the table. An entry is a node's depth, and its page if that is known.
#[derive(Debug)]
pub struct Table {
    depth: u8,
    entries: Box<[AtomicU64]>,
}

impl Table {
    /// The leaf for a hash, or else the depth of the deepest node known on its path.
    #[inline]
    pub fn find(&self, hash: KeyHash) -> Result<Leaf, u8> {
        let entry = self.entries[hash.prefix(self.depth) as usize].load(Relaxed);
        let depth = (entry >> DEPTH_SHIFT) as u8;
        match Address::in_word(entry) {
            Address(0) => Err(depth),
            page => Ok(Leaf { node: TrieNode::on_path(hash, depth), page }),
        }
    }

    fn deepened(&self, depth: u8) -> Self {
        let entry = |index: usize| self.entries[index >> (depth - self.depth)].load(Relaxed);
        Self { depth, entries: (0..1 << depth).map(entry).map(AtomicU64::new).collect() }
    }
}

#[derive(Debug)]
pub struct Directory {
    table: EpochCell<Table>,
    /// Orders what is learned against a purge.
    writing: Mutex<()>,
    /// How many nodes it knows that it does not know to be split, times [`WHOLE`].
    leaves: AtomicU64,
}

impl Directory {
    pub fn new() -> Self {
        let table = Table { depth: 0, entries: Box::new([AtomicU64::new(0)]) };
        Self { table: EpochCell::new(table), writing: Mutex::new(()), leaves: WHOLE.into() }
    }

    /// The fewest pages that the index can have.
    pub fn pages(&self) -> usize {
        (self.leaves.load(Relaxed) / WHOLE) as usize
    }

    /// The current table. Only that one is purged, so take it again whenever the epoch moves.
    pub fn table(&self) -> Arc<Table> {
        self.table.load()
    }

    /// Notes nodes and their pages, but no page that `is_retired` turns down.
    pub fn learn(
        &self,
        nodes: &[(TrieNode, Option<Address>)],
        is_retired: impl Fn(Address) -> bool,
    ) {
        let _writing = lock(&self.writing);
        let mut table = self.table();
        let deepest = nodes.iter().map(|(node, _)| node.depth()).max().unwrap_or(0);
        if deepest > table.depth {
            table = Arc::new(table.deepened(deepest));
            self.table.store(table.clone());
        }
        let mut more = 0;
        for &(node, page) in nodes {
            let page = page.filter(|&page| !is_retired(page)).unwrap_or_default();
            let depth = u64::from(node.depth());
            let first = node.first_hash().prefix(table.depth) as usize;
            for entry in &table.entries[first..][..1 << (table.depth - node.depth())] {
                let known = entry.load(Relaxed) >> DEPTH_SHIFT;
                if known <= depth {
                    entry.store(page.to_word() | depth << DEPTH_SHIFT, Relaxed);
                    more += (WHOLE >> table.depth) * ((1 << depth) - (1 << known));
                }
            }
        }
        self.leaves.fetch_add(more, Relaxed);
    }

    /// Forgets the pages in retired segments.
    pub fn purge(&self, is_retired: impl Fn(Address) -> bool) {
        let _writing = lock(&self.writing);
        for entry in &self.table().entries {
            let word = entry.load(Relaxed);
            if is_retired(Address::in_word(word)) {
                entry.store(word >> DEPTH_SHIFT << DEPTH_SHIFT, Relaxed);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_parent_does_not_hide_its_children_and_a_purge_keeps_the_depth() {
        let directory = Directory::new();
        let [low, high] = TrieNode::ROOT.children();
        directory.learn(&[(low, Some(Address(64))), (high, Some(Address(128)))], |_| false);
        directory.learn(&[(TrieNode::ROOT, Some(Address(32)))], |_| false);
        directory.purge(|page| page == Address(128));
        let table = directory.table();
        assert_eq!(table.find(KeyHash(0)), Ok(Leaf { node: low, page: Address(64) }));
        assert_eq!(table.find(KeyHash(u64::MAX)), Err(1));
    }
}
