//! The bytes by which readers tell a store that evicts which records are in use.
//!
//! The log has one **reference byte** for each 64 bytes. A record's first says whether it has been
//! read. Its second, if it is long enough to have one, says when it was last touched. Both depend on the
//! segment's generation, so nothing need clear them when a segment is reused.

use serde::{Deserialize, Serialize};

use crate::{Address, Epoch, Geometry};

/// How much of the log one reference byte stands for.
pub const BYTES_PER_REFERENCE: u32 = 64;
/// A record that takes this much room has a second reference byte.
pub const TOUCHABLE_BYTES: u32 = 2 * BYTES_PER_REFERENCE;

/// A store's time, counted in writes. It starts again after [`Tick::CYCLE`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tick(pub u8);

impl Tick {
    /// So many pass while as much is written as the store holds.
    pub const PER_STORE: u64 = 32;
    /// How many there are. A byte has two more values: zero, and the one for "read".
    pub const CYCLE: u8 = 254;
    /// A touch protects its record for the rest of its tick and so many more: an eighth of the store.
    const PROTECTED: u8 = 4;

    /// Whether a touch at this tick still protects its record.
    pub fn is_recent(self, now: Self) -> bool {
        let cycle = u16::from(Self::CYCLE);
        (u16::from(now.0) + cycle - u16::from(self.0)) % cycle <= Self::PROTECTED.into()
    }
}

/// The reference bytes of one record, in a store that evicts.
#[derive(Clone, Copy, Debug)]
pub struct Reference {
    /// Of the first.
    pub address: Address,
    /// What the first holds once the record has been read.
    pub read: u8,
}

impl Reference {
    /// Of the record at an address, in one generation of its segment.
    #[inline]
    pub fn of(record: Address, generation: Epoch, geometry: &Geometry) -> Self {
        Self { address: geometry.reference_address(record), read: (generation.0 % 255) as u8 + 1 }
    }

    /// The byte that says that it has been read, and its place.
    #[inline]
    pub fn as_read(self) -> (Address, u8) {
        (self.address, self.read)
    }

    /// Likewise the byte that says when it was touched. That never equals [`Self::read`].
    pub fn as_touched(self, tick: Tick) -> (Address, u8) {
        (self.address + 1, ((u16::from(self.read) + u16::from(tick.0)) % 255) as u8 + 1)
    }

    /// The tick that a second byte stands for.
    pub fn tick_of(self, byte: u8) -> Option<Tick> {
        let tick = (u16::from(byte.checked_sub(1)?) + 255 - u16::from(self.read)) % 255;
        (tick < Tick::CYCLE.into()).then_some(Tick(tick as u8))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_tick_comes_back_and_none_passes_for_a_read() {
        for reference in (1..=255).map(|read| Reference { address: Address(0), read }) {
            for tick in (0..Tick::CYCLE).map(Tick) {
                assert_eq!(reference.tick_of(reference.as_touched(tick).1), Some(tick));
            }
            assert_eq!([0, reference.read].map(|it| reference.tick_of(it)), [None; 2]);
        }
        let is_recent = |now| Tick(252).is_recent(Tick(now));
        assert_eq!([251, 252, 2, 3].map(is_recent), [false, true, true, false]);
    }
}
