//! A slot's word as a page's copy holds it, with the epoch up to which its address can be trusted.
//!
//! The hazard: a record's segment is retired and reused, and the same key is written at the same
//! address by a write that then loses its CAS. That record is sound and unmarked, and was never the
//! key's value (I4). So each word has an **age**: its segment's generation is at most the copy's epoch
//! plus that. The age is kept in the bits of the address that the region is too small to use.

use fabric::hooks::{Mistake, planted};
use layouts::{Address, Epoch, Geometry, index::Slot};

use crate::state::epoch::Epochs;

#[derive(Debug)]
pub struct WordCodec {
    geometry: Geometry,
    age_shift: u32,
    age_bits: u64,
    greatest_age: u64,
}

impl WordCodec {
    pub fn new(geometry: Geometry) -> Self {
        let unit = Address(geometry.shape().region_bytes.next_power_of_two()).to_word();
        let age_bits = Address(Address::LIMIT - 1).to_word() & !(unit - 1);
        // The second bound has a store of any size run out of ages, so that tests meet that too.
        let greatest_age = (age_bits / unit).min(geometry.segments().into());
        Self { geometry, age_shift: unit.ilog2(), age_bits, greatest_age }
    }

    /// The form of a word that names a record, which keeps its slot taken and is of no other use. A
    /// copy has no frozen word, so that flag is free to say so.
    #[inline]
    fn outdated(word: Slot) -> u64 {
        word.frozen().0
    }

    /// For a copy whose epoch is that of the section which read the word.
    #[inline]
    pub fn encode_fresh(&self, word: Slot) -> u64 {
        if word.names_record() && word.0 & self.age_bits != 0 {
            Self::outdated(word)
        } else {
            word.0
        }
    }

    /// For a word that was seen in a section pinned at `seen`. None if the copy's epoch is too early.
    #[inline]
    pub fn encode(&self, word: Slot, seen: Epoch, copy: Epoch, epochs: &Epochs) -> Option<u64> {
        if !word.names_record() {
            return Some(word.0);
        }
        let Some(generation) = self.generation(word, epochs).filter(|&it| it <= seen) else {
            return Some(Self::outdated(word));
        };
        let age = generation.0.saturating_sub(copy.0);
        (age <= self.greatest_age).then(|| word.0 | age << self.age_shift)
    }

    /// The word, less its age. It says nothing of whether that has run out.
    #[inline]
    pub fn word(&self, copied: u64) -> Slot {
        Slot(copied & !self.age_bits)
    }

    /// A word that names a record, if that record is still the one that its slot was seen to name.
    #[inline]
    pub fn decode(&self, copied: u64, copy: Epoch, epochs: &Epochs) -> Option<Slot> {
        let (word, age) = (self.word(copied), (copied & self.age_bits) >> self.age_shift);
        let generation = self.generation(word, epochs).filter(|_| !word.is_frozen())?;
        (generation.0 <= copy.0 + age || planted(Mistake::TrustCopyPastRetirement)).then_some(word)
    }

    /// The same word for a copy whose epoch moves on to that of the section in hand.
    pub fn renew(&self, copied: u64, from: Epoch, to: Epoch, epochs: &Epochs) -> u64 {
        let word = Slot(copied);
        match self.decode(copied, from, epochs) {
            _ if !word.names_record() => copied,
            Some(word) => self.encode(word, to, to, epochs).unwrap_or(Self::outdated(word)),
            None => Self::outdated(word),
        }
    }

    #[inline]
    fn generation(&self, word: Slot, epochs: &Epochs) -> Option<Epoch> {
        let segment = self.geometry.segment_holding(word.address(), word.class().bytes())?;
        Some(epochs.generation(segment))
    }
}
