//! The address cache: for a key, its slot and the word last seen there, in 32 bytes.
//!
//! It stores no keys. A cached PUT trusts an entry without reading the record, so a key is known
//! by 87 bits, and its set by more, of a hash under a secret that nobody who chooses keys has.
//!
//! It takes no lock. An entry's first word is mixed with the other three, so an entry that two
//! threads tear belongs to no key.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use layouts::{Address, Epoch, index::Slot};
use siphasher::sip128::SipHasher13;
use zerocopy::FromZeros;

use super::sync::random;

const WAYS: usize = 8;
const WORDS: usize = 4;
const SET_WORDS: usize = WAYS * WORDS;
/// The bits of an entry's second word that hold the slot's address, in words.
const ADDRESS_BITS: u64 = Address::LIMIT / 8 - 1;
const SMALL_PAGE_BYTES: usize = 4096;
/// A smaller cache may not cover one huge page.
const LEAST_GATHERED_BYTES: usize = 4 << 20;

/// What the cache knows a key by.
#[derive(Clone, Copy, Debug, Default)]
pub struct KeyId {
    check: u64,
    /// Its high bits are the entry's tag, and its low bits pick the set.
    rest: u64,
}

/// A slot of the index, and a word that it was seen to hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SeenSlot {
    pub address: Address,
    pub word: Slot,
    /// The epoch of the pinned section that saw the word, or an earlier one.
    pub epoch: Epoch,
}

#[derive(Debug)]
pub struct AddressCache {
    /// Zeroed by the system as it is touched, so a large cache costs a short-lived client nothing.
    words: Box<[AtomicU64]>,
    /// The first word that starts a cache line.
    first: usize,
    /// How many sets are in use. There may be room for more.
    sets: AtomicU64,
    hasher: SipHasher13,
    /// How many more entries must be made before most of its pages have been touched.
    until_busy: AtomicUsize,
}

impl AddressCache {
    /// A cache of at most `bytes`, if that is room for any and can be had.
    pub fn new(bytes: usize) -> Option<Self> {
        Self::with_secret(bytes, [random(), random()])
    }

    pub fn with_secret(bytes: usize, [low, high]: [u64; 2]) -> Option<Self> {
        let sets = (bytes / 8 / SET_WORDS).min(u32::MAX as usize);
        let words = <[AtomicU64]>::new_box_zeroed_with_elems(sets * SET_WORDS + 8).ok()?;
        let first = words.as_ptr().align_offset(64).min(8);
        let hasher = SipHasher13::new_with_keys(low, high);
        let until_busy = (bytes / SMALL_PAGE_BYTES).into();
        (sets > 0).then_some(Self { words, first, sets: (sets as u64).into(), hasher, until_busy })
    }

    /// Uses at most `bytes` from now on, or one set, and gives the rest back to the system. Most
    /// entries are then in the wrong set, where they are not found and are overwritten in time.
    #[cfg(feature = "cluster")]
    pub fn resize(&self, bytes: usize) {
        let sets = (bytes / 8).min(self.words.len() - 8).max(SET_WORDS) / SET_WORDS;
        if self.sets.swap(sets as u64, Relaxed) > sets as u64 {
            fabric::release_heap(&self.words[self.in_use().len()..]);
        }
    }

    fn in_use(&self) -> &[AtomicU64] {
        &self.words[..self.first + self.sets.load(Relaxed) as usize * SET_WORDS]
    }

    /// Whether huge pages would now save TLB misses, and cost little more memory.
    pub fn is_worth_gathering(&self) -> bool {
        size_of_val(self.in_use()) >= LEAST_GATHERED_BYTES && self.until_busy.load(Relaxed) == 0
    }

    /// Moves it to huge pages while it is in use. Returns the bytes that are on them.
    pub fn gather(&self) -> usize {
        fabric::gather_heap(self.in_use())
    }

    #[inline]
    pub fn identify(&self, key: &[u8]) -> KeyId {
        let (check, rest) = self.hasher.hash(key).as_u64();
        KeyId { check, rest }
    }

    /// Starts to load a key's set, so that the misses of a batch overlap.
    #[inline]
    pub fn prefetch(&self, id: KeyId) {
        self.set(id).iter().step_by(2).for_each(fabric::prefetch);
    }

    #[inline]
    pub fn get(&self, id: KeyId) -> Option<SeenSlot> {
        self.set(id).iter().find_map(|way| read(way, id))
    }

    pub fn insert(&self, id: KeyId, entry: SeenSlot) {
        let set = self.set(id);
        let way = (set.iter().find(|way| has_tag(way, id)))
            .or_else(|| self.take_empty(set))
            .unwrap_or(&set[scramble(id.check, entry.word.0) as usize % WAYS]);
        let rest = [(id.rest & !ADDRESS_BITS) | (entry.address.0 / 8), entry.word.0, entry.epoch.0];
        way[0].store(id.check ^ seal(rest), Relaxed);
        way[1..].iter().zip(rest).for_each(|(word, value)| word.store(value, Relaxed));
    }

    fn take_empty<'a>(&self, set: &'a [[AtomicU64; WORDS]]) -> Option<&'a [AtomicU64; WORDS]> {
        _ = self.until_busy.fetch_update(Relaxed, Relaxed, |it| it.checked_sub(1));
        set.iter().find(|way| way[1].load(Relaxed) == 0)
    }

    pub fn remove(&self, id: KeyId) {
        self.set(id).iter().filter(|way| has_tag(way, id)).for_each(|way| way[1].store(0, Relaxed));
    }

    #[inline]
    fn set(&self, id: KeyId) -> &[[AtomicU64; WORDS]] {
        let set = (u64::from(id.rest as u32) * self.sets.load(Relaxed)) >> 32;
        self.words[self.first + set as usize * SET_WORDS..][..SET_WORDS].as_chunks().0
    }
}

#[inline]
fn has_tag(way: &[AtomicU64; WORDS], id: KeyId) -> bool {
    (way[1].load(Relaxed) ^ id.rest) & !ADDRESS_BITS == 0
}

#[inline]
fn read(way: &[AtomicU64; WORDS], id: KeyId) -> Option<SeenSlot> {
    if !has_tag(way, id) {
        return None;
    }
    let [check, address, word, epoch] = way.each_ref().map(|word| word.load(Relaxed));
    let is_ours = check ^ seal([address, word, epoch]) == id.check;
    is_ours.then_some(SeenSlot {
        address: Address((address & ADDRESS_BITS) * 8),
        word: Slot(word),
        epoch: Epoch(epoch),
    })
}

#[inline]
fn seal([address, word, epoch]: [u64; 3]) -> u64 {
    scramble(scramble(address, word), epoch)
}

/// Changing either word alone always changes the result.
#[inline]
fn scramble(first: u64, second: u64) -> u64 {
    let round = |x: u64| (x ^ (x >> 32)).wrapping_mul(0xd6e8_feb8_6659_fd93);
    round(round(first) ^ second).rotate_left(29)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(number: u64) -> SeenSlot {
        SeenSlot { address: Address(8 + number * 8), word: Slot(!number), epoch: Epoch(number * 3) }
    }

    #[test]
    fn a_half_full_cache_keeps_nearly_every_key_and_confuses_none() {
        let cache = AddressCache::with_secret(64 * 10_000, [1, 2]).unwrap();
        let id = |number: u64| cache.identify(&number.to_le_bytes());
        (0..10_000).for_each(|number| cache.insert(id(number), entry(number)));
        let found: Vec<_> = (0..20_000).filter_map(|n| Some((n, cache.get(id(n))?))).collect();
        assert!(found.iter().all(|&(number, found)| number < 10_000 && found == entry(number)));
        assert!(found.len() > 9_850, "{}", found.len());
        cache.remove(id(found[0].0));
        assert_eq!(cache.get(id(found[0].0)), None);
    }

    #[test]
    fn only_a_large_cache_with_many_keys_is_gathered_and_it_keeps_them() {
        for (bytes, is_large) in [(8 << 20, true), (1 << 20, false)] {
            let cache = AddressCache::with_secret(bytes, [1, 2]).unwrap();
            let id = |number: u64| cache.identify(&number.to_le_bytes());
            (0..10_000).for_each(|number| cache.insert(id(number % 100), entry(number)));
            assert!(!cache.is_worth_gathering());
            (0..2_048).for_each(|number| cache.insert(id(number), entry(number)));
            assert_eq!(cache.is_worth_gathering(), is_large);
            assert!(cache.gather() <= bytes);
            assert!((0..2_048).all(|number| cache.get(id(number)) == Some(entry(number))));
        }
    }

    #[test]
    #[cfg(all(feature = "cluster", target_os = "linux"))]
    fn a_cache_that_is_made_smaller_gives_the_rest_back_and_leaves_it_alone() {
        let cache = AddressCache::with_secret(1 << 20, [1, 2]).unwrap();
        let id = |number: u64| cache.identify(&number.to_le_bytes());
        let fill = || (0..50_000).for_each(|number| cache.insert(id(number), entry(number)));
        let used_bytes = || 8 * cache.words.iter().filter(|it| it.load(Relaxed) != 0).count();
        fill();
        assert!(used_bytes() > 900 << 10);
        cache.resize(256 << 10);
        fill();
        // The pages at the two ends of the rest may be shared, and may be of 64 KiB.
        assert!((250 << 10..=384 << 10).contains(&used_bytes()), "{}", used_bytes());
        assert!((0..50_000).all(|it| cache.get(id(it)).is_none_or(|found| found == entry(it))));
        cache.resize(usize::MAX);
        fill();
        assert!(used_bytes() > 900 << 10);
    }

    #[test]
    fn racing_writers_never_yield_a_mixed_entry() {
        let cache = AddressCache::new(256).unwrap();
        std::thread::scope(|scope| {
            for thread in 0..3 {
                let cache = &cache;
                scope.spawn(move || {
                    let id = cache.identify(b"one key");
                    for number in (thread..600_000).step_by(3) {
                        cache.insert(id, entry(number));
                        assert!(cache.get(id).is_none_or(|it| it == entry(!it.word.0)));
                    }
                });
            }
        });
    }
}
