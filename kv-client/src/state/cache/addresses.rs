//! The address cache: for a key, its slot and the word last seen there, in 32 bytes.
//!
//! It stores no keys. A cached PUT trusts an entry without reading the record, so a key is known
//! by 87 bits of a hash under a secret that nobody who chooses keys has.
//!
//! It takes no lock. An entry's first word is mixed with the other three, so an entry that two
//! threads tear belongs to no key. It grows and shrinks by linear hashing, a few sets at a time.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use layouts::{Address, Epoch, index::Slot};
use siphasher::sip128::SipHasher13;

use super::arena::Arena;

const WAYS: usize = 8;
const WORDS: usize = 4;
const SET_WORDS: usize = WAYS * WORDS;
const SET_BYTES: usize = 8 * SET_WORDS;
/// The bits of an entry's second word that hold the slot's address, in words.
const ADDRESS_BITS: u64 = Address::LIMIT / 8 - 1;
/// It grows by a small page when it has this many entries for each. About one entry in a hundred is then
/// pushed out before it has its full size.
const SETS_PER_STEP: usize = 16;
const ENTRIES_PER_STEP: usize = 40;

type Entry = [AtomicU64; WORDS];

/// What the cache knows a key by.
#[derive(Clone, Copy, Debug, Default)]
pub struct KeyId {
    /// Its low bits pick the set.
    check: u64,
    /// Only the bits beyond [`ADDRESS_BITS`] count.
    tag: u64,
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
    words: Arena,
    /// How many sets are in use.
    sets: AtomicUsize,
    /// How many more entries it takes before it should grow.
    room: AtomicUsize,
    hasher: SipHasher13,
}

impl AddressCache {
    /// A cache that can grow to `bytes`, if that is room for any entry and can be had.
    pub fn new(bytes: usize, [low, high]: [u64; 2]) -> Option<Self> {
        let most = Some(bytes / SET_BYTES).filter(|&it| it > 0)?;
        Some(Self {
            words: Arena::new(most * SET_WORDS)?,
            sets: most.min(SETS_PER_STEP).into(),
            room: ENTRIES_PER_STEP.into(),
            hasher: SipHasher13::new_with_keys(low, high),
        })
    }

    /// The memory that it uses.
    pub fn bytes(&self) -> usize {
        self.sets.load(Relaxed) * SET_BYTES
    }

    /// Whether it has enough entries to grow, and may within `limit` bytes.
    #[inline]
    pub fn should_grow(&self, limit: usize) -> bool {
        self.room.load(Relaxed) == 0 && self.bytes() + SET_BYTES <= limit.min(8 * self.words.len())
    }

    /// Adds a few sets, each with its share of an older one's entries. Only one thread at a time may
    /// change the size. A lookup that races with that can miss.
    pub fn grow(&self, limit: usize) {
        let first = self.sets.load(Relaxed);
        let most = (limit / SET_BYTES).min(self.words.len() / SET_WORDS);
        for new in first..most.min(first + SETS_PER_STEP) {
            self.sets.store(new + 1, Relaxed);
            for (from, to) in self.set_at(new - (1 << new.ilog2())).iter().zip(self.set_at(new)) {
                let words @ [check, rest @ ..] = from.each_ref().map(|word| word.load(Relaxed));
                let moves = rest[0] != 0 && set_of(check ^ seal(rest), new + 1) == new;
                to.iter()
                    .zip(words)
                    .for_each(|(to, it)| to.store(if moves { it } else { 0 }, Relaxed));
                if moves {
                    from[1].store(0, Relaxed);
                }
            }
        }
        self.room.store(ENTRIES_PER_STEP, Relaxed);
    }

    /// Gives up the sets beyond `limit` bytes, but for the first. As for [`Self::grow`].
    pub fn shrink(&self, limit: usize) {
        let (old, new) = (self.sets.load(Relaxed), (limit / SET_BYTES).max(1));
        if new < old {
            self.sets.store(new, Relaxed);
            // What earlier steps left of a page goes too.
            let end = self.words.len().min((old + 256) * SET_WORDS);
            fabric::release_heap(&self.words[new * SET_WORDS..end]);
        }
    }

    #[inline]
    pub fn identify(&self, key: &[u8]) -> KeyId {
        let (check, tag) = self.hasher.hash(key).as_u64();
        KeyId { check, tag }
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
        let rest = [(id.tag & !ADDRESS_BITS) | (entry.address.0 / 8), entry.word.0, entry.epoch.0];
        way[0].store(id.check ^ seal(rest), Relaxed);
        way[1..].iter().zip(rest).for_each(|(word, value)| word.store(value, Relaxed));
    }

    fn take_empty<'a>(&self, set: &'a [Entry]) -> Option<&'a Entry> {
        _ = self.room.fetch_update(Relaxed, Relaxed, |it| it.checked_sub(1));
        set.iter().find(|way| way[1].load(Relaxed) == 0)
    }

    pub fn remove(&self, id: KeyId) {
        self.set(id).iter().filter(|way| has_tag(way, id)).for_each(|way| way[1].store(0, Relaxed));
    }

    #[inline]
    fn set(&self, id: KeyId) -> &[Entry] {
        self.set_at(set_of(id.check, self.sets.load(Relaxed)))
    }

    #[inline]
    fn set_at(&self, number: usize) -> &[Entry] {
        self.words[number * SET_WORDS..][..SET_WORDS].as_chunks().0
    }
}

/// With one set more, only the keys of one other set move.
#[inline]
fn set_of(check: u64, sets: usize) -> usize {
    let mask = sets.next_power_of_two() - 1;
    let set = check as usize & mask;
    if set < sets { set } else { set & mask >> 1 }
}

#[inline]
fn has_tag(way: &Entry, id: KeyId) -> bool {
    (way[1].load(Relaxed) ^ id.tag) & !ADDRESS_BITS == 0
}

#[inline]
fn read(way: &Entry, id: KeyId) -> Option<SeenSlot> {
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

    fn id(cache: &AddressCache, number: u64) -> KeyId {
        cache.identify(&number.to_le_bytes())
    }

    fn filled(bytes: usize, keys: u64) -> AddressCache {
        let cache = AddressCache::new(bytes, [1, 2]).unwrap();
        for number in 0..keys {
            cache.insert(id(&cache, number), entry(number));
            if cache.should_grow(usize::MAX) {
                cache.grow(usize::MAX);
            }
        }
        cache
    }

    /// How many of the first keys it has. Each must have its own entry.
    fn found(cache: &AddressCache, keys: u64) -> usize {
        let found = (0..keys).filter_map(|number| Some((number, cache.get(id(cache, number))?)));
        found.inspect(|&(number, found)| assert_eq!(found, entry(number))).count()
    }

    #[test]
    fn a_cache_grows_with_its_keys_keeps_nearly_all_and_confuses_none() {
        let cache = filled(64 << 20, 50_000);
        assert!((49_000..=50_000).contains(&found(&cache, 100_000)), "{}", found(&cache, 100_000));
        assert!(cache.bytes() < 50_000 * 110, "{}", cache.bytes());
        cache.remove(id(&cache, 49_999));
        assert_eq!(cache.get(id(&cache, 49_999)), None);
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn a_cache_that_is_made_smaller_gives_the_rest_back_and_keeps_the_front() {
        let cache = filled(1 << 20, 100_000);
        let used_bytes = || 8 * cache.words.iter().filter(|it| it.load(Relaxed) != 0).count();
        assert!(cache.bytes() == 1 << 20 && used_bytes() > 1000 << 10);
        cache.shrink(256 << 10);
        // The pages at the two ends of the rest may be shared, and may be of 64 KiB.
        assert!((250 << 10..=384 << 10).contains(&used_bytes()), "{}", used_bytes());
        assert!(found(&cache, 100_000) > (250 << 10) / 32);
    }

    #[test]
    fn racing_writers_never_yield_a_mixed_entry() {
        let cache = AddressCache::new(256, [1, 2]).unwrap();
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
