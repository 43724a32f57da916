//! The segment table: all that a new node needs, so that it need not read the log.
//!
//! ```text
//! word 0  use, contents, interrupted, used    4  version of its large value
//!      1  generation                          5  hash of that value's key
//!      2  age                             6..12  times at which records expire
//!      3  dead and expired bytes         12..15  how many bytes at each
//! ```
//!
//! A node may die between any two words. Only words 0, 1, 4 and 5 are more than hints.

use crate::{
    Address, Epoch, Expiries, Geometry, Moment, Version, control::Contents, index::KeyHash,
};

const TIMERS: usize = 6;
/// No store gets through this many retirements.
const GENERATION_LIMIT: u64 = 1 << 62;

/// The large value that a segment belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner {
    /// Its version.
    pub version: Version,
    /// The hash of its key.
    pub hash: KeyHash,
    /// Whether its write is known to have ended.
    pub is_settled: bool,
}

/// What a segment is used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    /// Nothing.
    Free,
    /// A client may have written beyond `used`.
    Open,
    /// All that the index names in it lies before `used`.
    Sealed,
    /// Nothing names it, but a client may hold an address in it.
    Retired,
    /// It holds part of a large value.
    Whole(Owner),
    /// It is divided into blocks. Only its owner table and the index can tell which are in use.
    Blocks {
        /// Whether every write to them is known to have ended.
        is_settled: bool,
    },
}

/// One segment's entry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// What it is used for.
    pub usage: Use,
    /// The retirement that last freed it.
    pub generation: Epoch,
    /// What it is filled with.
    pub contents: Contents,
    /// How many bytes are known to be written.
    pub used: u32,
    /// Whether a cleaner has begun on it.
    pub is_interrupted: bool,
    /// The store's age when it was last written to.
    pub sealed_at: u64,
    /// How many bytes are known to be dead.
    pub dead: u32,
    /// How many have expired.
    pub expired: u32,
    /// When others will. Few are stored, so a sixth of the bytes may be counted late.
    pub expiries: Expiries,
}

impl Entry {
    /// Its size.
    pub const BYTES: usize = 128;

    /// The entry of a free segment.
    pub fn free(generation: Epoch) -> Self {
        Self {
            usage: Use::Free,
            generation,
            contents: Contents::Records,
            used: 0,
            is_interrupted: false,
            sealed_at: 0,
            dead: 0,
            expired: 0,
            expiries: Expiries::default(),
        }
    }

    /// Stores it by a few writes, in such an order that any may be the last.
    pub fn write(&self, address: Address, write: &mut impl FnMut(Address, &[u8])) {
        let mut words = [0; Self::BYTES / 8];
        let usage = match self.usage {
            Use::Free => 0,
            Use::Open => 1,
            Use::Sealed => 2,
            Use::Retired => 3,
            Use::Whole(Owner { version, hash, is_settled }) => {
                (words[4], words[5]) = (version.into(), hash.0);
                4 + u8::from(is_settled)
            }
            Use::Blocks { is_settled } => 6 + u8::from(is_settled),
        };
        let flags = u32::from_le_bytes([usage, self.contents as u8, self.is_interrupted.into(), 0]);
        let join = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
        words[..4].copy_from_slice(&[
            join(flags, self.used),
            self.generation.0,
            self.sealed_at,
            join(self.dead, self.expired),
        ]);
        for (index, (at, bytes)) in self.expiries.merged(TIMERS).into_iter().enumerate() {
            words[6 + index] = at.0;
            words[6 + TIMERS + index / 2] |= u64::from(bytes) << (index % 2 * 32);
        }
        let bytes = words.map(u64::to_le_bytes);
        // A segment gives up its use before the words that it needed, and takes one after them.
        // Until it has its new generation it is not free.
        if matches!(self.usage, Use::Free | Use::Retired) {
            write(address, &(words[0] & !0xff | 3).to_le_bytes());
        }
        write(address + 8, bytes[1..].as_flattened());
        write(address, &bytes[0]);
    }

    /// The generation in an entry, whatever the rest of it is.
    pub fn generation(bytes: &[u8; Self::BYTES]) -> Option<Epoch> {
        Some(Epoch(u64::from_le_bytes(bytes.as_chunks().0[1]))).filter(|it| it.0 < GENERATION_LIMIT)
    }

    /// Reads one, unless no node could have written it.
    pub fn parse(bytes: &[u8; Self::BYTES], geometry: &Geometry) -> Option<Self> {
        let word = |index: usize| u64::from_le_bytes(bytes.as_chunks().0[index]);
        let half = |index: usize| u32::from_le_bytes(bytes.as_chunks().0[index]);
        let owner =
            |is_settled| Owner { version: word(4).into(), hash: KeyHash(word(5)), is_settled };
        let usage = match bytes[0] {
            0 => Use::Free,
            1 => Use::Open,
            2 => Use::Sealed,
            3 => Use::Retired,
            4 | 5 => Use::Whole(owner(bytes[0] == 5)),
            6 | 7 if geometry.has_blocks() => Use::Blocks { is_settled: bytes[0] == 7 },
            _ => return None,
        };
        let (contents, used) = (*Contents::ALL.get(usize::from(bytes[1]))?, half(1));
        geometry.is_possible_length(contents, used).then_some(())?;
        let timers = (0..TIMERS).map(|it| (Moment(word(6 + it)), half(2 * (6 + TIMERS) + it)));
        Some(Self {
            usage,
            generation: Self::generation(bytes)?,
            contents,
            used,
            is_interrupted: bytes[2] != 0,
            sealed_at: word(2).min(GENERATION_LIMIT),
            dead: half(6),
            expired: half(7),
            expiries: Expiries(timers.filter(|it| it.1 > 0).collect()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Format, Shape};

    #[test]
    fn every_use_comes_back() {
        let geometry =
            Geometry::new(Shape { format: Format::V2, ..Shape::new(1 << 30, 1) }).unwrap();
        let owner = |is_settled| Owner { version: 7.into(), hash: KeyHash(8), is_settled };
        for usage in [
            Use::Free,
            Use::Open,
            Use::Sealed,
            Use::Retired,
            Use::Whole(owner(false)),
            Use::Whole(owner(true)),
            Use::Blocks { is_settled: false },
            Use::Blocks { is_settled: true },
        ] {
            let entry = Entry {
                usage,
                generation: Epoch(1 << 50),
                contents: Contents::MovedPages,
                used: 4 << 20,
                is_interrupted: true,
                sealed_at: 3,
                dead: 4,
                expired: 5,
                expiries: Expiries((1..=6).map(|it| (Moment(it), it as u32)).collect()),
            };
            let mut bytes = [0xff; Entry::BYTES];
            entry.write(Address(0), &mut |at, it| {
                bytes[at.0 as usize..][..it.len()].copy_from_slice(it);
                assert!(bytes[0] != 0 || Entry::generation(&bytes) == Some(entry.generation));
            });
            assert_eq!(Entry::parse(&bytes, &geometry), Some(entry));
        }
    }
}
