//! A session's caches, as a lane uses them inside a pinned section.

use fabric::{
    hooks::{Mistake, planted, reached},
    invariant,
};
use layouts::{
    Address,
    index::{KeyHash, Leaf, Slot, SlotSet},
};

use super::Context;
use crate::state::cache::{Caches, KeyId, SeenSlot};

/// A page is fetched at this many misses, so a client that makes few calls fetches none.
const MISSES_TO_FETCH: u8 = 3;
/// It is fetched again when retirements have voided this many words that were wanted. Their buckets
/// have then cost as many bytes as the page does.
const MISSES_TO_REFRESH: u8 = 32;
/// Where the index is over twice the budget, a lane fetches one page in this many of its misses. That
/// adds at most a sixth to their bytes.
const MISSES_PER_FETCH: u32 = 128;
/// One copy is about as good as another there, so a lane replaces one only in this many.
const MISSES_PER_REPLACEMENT: u32 = 1024;

/// What the copy of a key's page suggests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guess {
    /// This slot has had the key's fingerprint, and has held this word. It may be another key's.
    Word(SlotSet, Slot),
    /// Likewise, but other slots have had the fingerprint too.
    OneOfSeveral(SlotSet, Slot),
    /// No slot has had the fingerprint. Whoever has inserted the key since has taken this slot, or found
    /// it taken (I1).
    Vacancy(SlotSet),
    /// The buckets are full.
    Full,
    /// The word with the fingerprint names a segment that has been retired.
    Outdated,
    NoCopy,
}

/// A key's slot, and the latest word that it is known to have held.
#[derive(Clone, Copy, Debug)]
pub struct CachedSlot {
    pub address: Address,
    pub word: Slot,
    /// Whether the word is from the copy of its page, so that the entry needs no later one.
    pub is_copied: bool,
}

impl Context {
    /// None on a mapping, where the index is as near as any cache.
    #[inline(always)]
    fn caches(&self) -> Option<&Caches> {
        invariant!(self.view.is_pinned(), "I4: an address is trusted only under a pin");
        self.session.caches.as_ref().filter(|_| self.uses_caches)
    }

    /// Starts to load what [`Self::guess`] reads. False if there is no copy.
    #[inline(always)]
    pub fn prefetch_guess(&self, hash: KeyHash) -> bool {
        let (Some(caches), Some(leaf)) = (self.caches(), self.view.known_leaf(hash)) else {
            return false;
        };
        caches.pages.prefetch(leaf, hash.buckets(&self.geometry))
    }

    /// `others` are slots that are known to be other keys'.
    #[inline(always)]
    pub fn guess(&self, leaf: Leaf, hash: KeyHash, others: SlotSet) -> Guess {
        let (epochs, buckets) = (&self.session.epochs, hash.buckets(&self.geometry));
        let Some(copy) = self.caches().and_then(|it| it.pages.buckets(leaf, buckets, epochs))
        else {
            return Guess::NoCopy;
        };
        let scan = copy.scan(hash.fingerprint(&self.geometry));
        let matching = scan.matching.without(others);
        let (slot, word) = (matching.any(), || copy.word(matching.any(), epochs));
        let is_passed_over =
            planted(Mistake::InsertPastDeletedWord) && word().is_some_and(|it| !it.is_live());
        if matching.is_empty() || is_passed_over {
            let vacancy = scan.empty.first_in_probe_order();
            return if vacancy.is_empty() { Guess::Full } else { Guess::Vacancy(vacancy) };
        }
        match word() {
            Some(word) if slot == matching => Guess::Word(slot, word),
            Some(word) => Guess::OneOfSeveral(slot, word),
            None => Guess::Outdated,
        }
    }

    /// Counts a lookup that a guess did not serve. Says whether its page has now earned a fetch.
    pub fn earns_fetch(&mut self, leaf: Leaf, guess: Guess) -> bool {
        let needed = if guess == Guess::NoCopy { MISSES_TO_FETCH } else { MISSES_TO_REFRESH };
        let Some(caches) = self.session.caches.as_ref().filter(|_| self.uses_caches) else {
            return false;
        };
        let (placement, pages) = (&caches.pages.placement, self.session.directory.pages());
        self.misses = self.misses.saturating_add(1);
        if placement.note_miss(leaf.node) < needed || caches.most_copies() == 0 {
            return false;
        }
        let price = match placement.has_room(leaf.node, caches.share_of_copies(pages)) {
            true if pages <= 2 * caches.most_copies() => 0,
            true => MISSES_PER_FETCH,
            false => MISSES_PER_REPLACEMENT,
        };
        // The prices are for real pages. Those of tests are smaller, and cheaper.
        let is_earned = self.misses >= price * self.geometry.page_slots() / 1008;
        if is_earned {
            self.misses = 0;
            placement.note_fetching(leaf.node);
        }
        is_earned
    }

    /// Keeps a copy of a page that has been read in this section.
    pub fn keep_copy(&self, leaf: Leaf, bytes: &[u8]) {
        reached("a page was copied");
        let (seen, pages) = (self.view.epoch(), self.session.directory.pages());
        self.caches().inspect(|it| it.keep_copy(leaf, bytes, seen, pages));
    }

    /// Patches the copy of a page with a bucket that has been read in this section.
    #[inline]
    pub fn note_bucket(&self, leaf: Leaf, address: Address, bytes: &[u8]) {
        let Some(caches) = self.caches() else { return };
        let words = bytes.as_chunks().0.iter().map(|it| Slot(u64::from_le_bytes(*it)));
        caches.pages.patch(leaf, address, words, self.view.epoch(), &self.session.epochs);
    }

    /// Patches the copy of a hash's page with a word that has been seen in this section.
    #[inline(always)]
    pub fn note_word(&self, hash: KeyHash, slot: Address, word: Slot) {
        if let Some(caches) = self.caches()
            && let Some(leaf) = self.view.known_leaf(hash)
        {
            let (seen, epochs) = (self.view.epoch(), &self.session.epochs);
            caches.pages.patch(leaf, slot, [word].into_iter(), seen, epochs);
        }
    }

    /// What the address cache, if it is used, knows a key by. Its entry starts to load.
    #[inline(always)]
    pub fn identify(&self, key: &[u8]) -> Option<KeyId> {
        self.uses_caches.then(|| self.session.identify(key))?
    }

    /// What the address cache has for a key, unless that is void or in a page that has been replaced.
    #[inline(always)]
    pub fn cached_slot(&self, id: KeyId, hash: KeyHash) -> Option<CachedSlot> {
        let (caches, leaf) = (self.caches()?, self.view.known_leaf(hash));
        let SeenSlot { address, word, epoch } = caches.addresses.get(id)?;
        // The copy also learns of the cleaner's moves, and by I1 any word of the key's slot is the key's.
        let copied = leaf.and_then(|it| caches.pages.word_at(it, address, &self.session.epochs));
        let own =
            SeenSlot { address, word: if copied.is_some() { Slot::EMPTY } else { word }, epoch };
        let is_elsewhere =
            |leaf: Leaf| address.0.wrapping_sub(leaf.page.0) >= self.geometry.page_bytes().into();
        if !self.session.is_unretired(own) || leaf.is_some_and(is_elsewhere) {
            reached("a cache entry was void");
            return None;
        }
        Some(CachedSlot { address, word: copied.unwrap_or(word), is_copied: copied.is_some() })
    }

    /// Puts a key's slot and its word in the address cache, or removes the entry if the word shows
    /// that the slot is of no more use.
    pub fn cache_slot(&self, id: KeyId, address: Address, word: Slot) {
        let Some(caches) = self.caches() else { return };
        // The word may have been read before a retirement that the session has heard of since. With
        // the later epoch, the entry would pass for newer than that retirement.
        let is_late = planted(Mistake::TagAtCallEnd);
        let epoch = if is_late { self.session.epochs.current() } else { self.view.epoch() };
        if word.names_record() && !word.is_frozen() && self.view.can_follow(word) {
            caches.keep_address(id, SeenSlot { address, word, epoch });
        } else {
            caches.addresses.remove(id);
        }
    }
}
