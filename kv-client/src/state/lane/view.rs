//! The addresses that a lane may trust while it is pinned at an epoch (I4).
//!
//! The pin keeps a segment that is retired *after* it from being reused. An address that was learned
//! before the pin, and kept in a cache, has no such protection. So each is checked here against the
//! generation of its segment before a verb goes to it.

use std::sync::Arc;

use fabric::invariant;
use layouts::{
    Address, Epoch, Stamp,
    index::{KeyHash, Leaf, Slot, TrieNode},
};

use crate::state::{directory::Table, epoch::EpochSlot, session::Session};

#[derive(Debug)]
pub struct View {
    session: Arc<Session>,
    slot: Arc<EpochSlot>,
    /// The epoch at which the lane was last pinned.
    epoch: Epoch,
    /// The cached directory, from which the pages retired up to that epoch have been purged.
    table: Arc<Table>,
}

impl View {
    pub(super) fn new(session: Arc<Session>, slot: Arc<EpochSlot>) -> Self {
        Self { epoch: session.epochs.current(), table: session.directory.table(), session, slot }
    }

    /// No segment that is retired from now on is reused until [`Self::unpin`].
    #[inline]
    pub fn pin(&mut self) {
        loop {
            self.slot.pin(self.epoch);
            let epoch = self.session.epochs.current();
            if epoch == self.epoch {
                return;
            }
            (self.epoch, self.table) = (epoch, self.session.directory.table());
        }
    }

    #[inline]
    pub fn unpin(&mut self) {
        self.slot.unpin();
    }

    pub fn is_pinned(&self) -> bool {
        self.slot.pinned_at().is_some()
    }

    #[inline]
    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    /// Whether the node has retired segments since the pin, and so waits for this lane.
    pub fn is_behind(&self) -> bool {
        self.session.epochs.current() != self.epoch
    }

    /// The stamp of the record or page that the index named at an address during this section. None
    /// if its segment has been retired since the pin: the index then names it no longer.
    #[inline(always)]
    pub fn stamp(&self, address: Address) -> Option<Stamp> {
        invariant!(self.is_pinned(), "I4: an address is trusted only under a pin");
        let generation = self.session.generation_at(address).filter(|&it| it <= self.epoch)?;
        Some(self.session.geometry.stamp(address, generation))
    }

    /// Whether a slot's word names a range that a record could take. A damaged word may not.
    #[inline]
    pub fn can_follow(&self, word: Slot) -> bool {
        self.session.geometry.segment_holding(word.address(), word.class().bytes()).is_some()
    }

    /// The cached leaf for a hash, or else the depth of the deepest trie node known on its path.
    #[inline(always)]
    pub fn leaf(&mut self, hash: KeyHash) -> Result<Leaf, u8> {
        invariant!(self.is_pinned(), "I4: an address is trusted only under a pin");
        self.table.find(hash).or_else(|_| self.leaf_from_current_table(hash))
    }

    /// Like [`Self::leaf`], but it may lag behind what other lanes have learned.
    #[inline(always)]
    pub fn known_leaf(&self, hash: KeyHash) -> Option<Leaf> {
        self.table.find(hash).ok()
    }

    #[cold]
    fn leaf_from_current_table(&mut self, hash: KeyHash) -> Result<Leaf, u8> {
        self.table = self.session.directory.table();
        self.table.find(hash)
    }

    /// Adds what was read of the directory to its cache. A page that has been retired since the pin
    /// is left out, because the purge that would remove it has already run.
    pub fn learn_directory(&mut self, nodes: &[(TrieNode, Option<Address>)]) {
        self.session.directory.learn(nodes, |page| self.stamp(page).is_none());
        self.table = self.session.directory.table();
    }
}
