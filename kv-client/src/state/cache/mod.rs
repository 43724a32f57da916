//! What a session remembers of the index, to save round trips: copies of whole pages, and an address
//! cache of single keys. The two share one budget.
//!
//! A copy serves every key of its page, at 8 bytes a slot. An entry of the address cache takes 32 bytes,
//! but lets a PUT skip the check of its key, and spends nothing on keys that are not used. So the
//! copies come first while the index fits, and give way as it outgrows the budget.

mod addresses;
mod arena;
mod copied_word;
mod frames;
mod pages;
mod placement;

use std::sync::{
    Mutex,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use layouts::{Epoch, Geometry, index::Leaf};

pub use self::addresses::{KeyId, SeenSlot};
use self::{addresses::AddressCache, pages::PageCopies};
use super::sync::lock;

/// The address cache keeps at least one part in this many of the budget.
const LEAST_PART: usize = 128;

#[derive(Debug)]
pub struct Caches {
    pub addresses: AddressCache,
    pub pages: PageCopies,
    budget: AtomicUsize,
    /// What the copies have or are expected to take. The address cache does not grow into that.
    reserved: AtomicUsize,
    /// Held while the address cache changes its size.
    resizing: Mutex<()>,
}

impl Caches {
    /// Caches of at most `bytes` together, if that is room for any and can be had. `secret` seeds the
    /// address cache.
    pub fn new(geometry: Geometry, bytes: usize, secret: [u64; 2]) -> Option<Self> {
        Some(Self {
            addresses: AddressCache::new(bytes, secret)?,
            pages: PageCopies::new(geometry, bytes - bytes / LEAST_PART)?,
            budget: bytes.into(),
            reserved: 0.into(),
            resizing: Mutex::default(),
        })
    }

    /// The memory that the copies use, and that the address cache does.
    pub fn bytes(&self) -> [usize; 2] {
        [self.pages.placement.bytes(), self.addresses.bytes()]
    }

    /// Uses at most `bytes` from now on, and no more than it began with.
    #[cfg(feature = "cluster")]
    pub fn resize(&self, bytes: usize) {
        self.budget.store(bytes, Relaxed);
        self.pages.shrink(self.most_copies());
        self.fit_addresses(0);
    }

    /// How many copies the budget has room for.
    pub fn most_copies(&self) -> usize {
        let budget = self.budget.load(Relaxed);
        self.pages.placement.frames_in(budget - budget / LEAST_PART)
    }

    /// How many copies are kept of an index with so many pages: all that fit while those are nearly
    /// all, and beyond that the fewer the larger it is.
    pub fn share_of_copies(&self, pages: usize) -> usize {
        let most = self.most_copies();
        most.min(most.saturating_mul(most + most / 8).div_ceil(pages.max(1)))
    }

    /// Keeps a copy of a page of such an index, which a section pinned at `seen` has read.
    pub fn keep_copy(&self, leaf: Leaf, bytes: &[u8], seen: Epoch, pages: usize) {
        let share = self.share_of_copies(pages);
        self.pages.shrink(share);
        self.pages.insert(leaf, bytes, seen, share);
        self.fit_addresses(share.min(pages));
    }

    #[inline]
    pub fn keep_address(&self, id: KeyId, entry: SeenSlot) {
        self.addresses.insert(id, entry);
        if self.addresses.should_grow(self.address_limit())
            && let Ok(_resizing) = self.resizing.try_lock()
        {
            self.addresses.grow(self.address_limit());
        }
    }

    #[inline]
    fn address_limit(&self) -> usize {
        self.budget.load(Relaxed).saturating_sub(self.reserved.load(Relaxed))
    }

    /// Shrinks the address cache to leave room for the copies that there are, and for at least so many.
    fn fit_addresses(&self, copies: usize) {
        let (_resizing, placement) = (lock(&self.resizing), &self.pages.placement);
        self.reserved.store(placement.bytes().max(placement.bytes_of(copies)), Relaxed);
        self.addresses.shrink(self.address_limit());
    }
}
