//! A snapshot: keys, values and expiries, which a store of any layout can load.
//!
//! ```text
//! file   | "FarKVsnp" | version u32 | blocks | a block with no payload |
//! block  | payload bytes u32 | xxh3 u64 | payload |
//! entry  | key bytes u16 | value bytes u32 | expiry u64 | key | value |
//! ```
//!
//! The payloads together are the entries, one after another. Each block's checksum is seeded with
//! the one before, so that none can be left out or moved.
//!
//! A node's own snapshot starts with its store's [`Packing`], in entries that expired at time zero.
//! A reader that does not know them skips them like any other expired key.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    Moment,
    record::{MAX_KEY_BYTES, MAX_VALUE_BYTES},
};

/// The first bytes of every snapshot.
pub const MAGIC: [u8; 8] = *b"FarKVsnp";
/// The version of the format.
pub const FORMAT_VERSION: u32 = 1;
/// The size of the file's header, and of a block's.
pub const HEADER_BYTES: usize = 12;
/// The longest payload.
pub const MAX_BLOCK_BYTES: usize = 1 << 20;

/// The file's header.
pub fn header() -> Vec<u8> {
    [&MAGIC[..], &FORMAT_VERSION.to_le_bytes()].concat()
}

/// The format version in a file's header, if it is a snapshot's.
pub fn version(header: &[u8]) -> Option<u32> {
    header.strip_prefix(&MAGIC)?.first_chunk().copied().map(u32::from_le_bytes)
}

/// The checksum of the blocks so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Chain(u64);

impl Chain {
    /// The header of the next block, which has this payload.
    pub fn link(&mut self, payload: &[u8]) -> [u8; HEADER_BYTES] {
        self.0 = crate::xxh3::hash_with_seed(payload, self.0);
        let mut header = [0; HEADER_BYTES];
        header[..4].copy_from_slice(&(payload.len() as u32).to_le_bytes());
        header[4..].copy_from_slice(&self.0.to_le_bytes());
        header
    }

    /// The length of the payload after a block's header, if that is possible.
    pub fn payload_bytes(&[a, b, c, d, ..]: &[u8; HEADER_BYTES]) -> Option<usize> {
        Some(u32::from_le_bytes([a, b, c, d]) as usize).filter(|&it| it <= MAX_BLOCK_BYTES)
    }
}

/// What comes before an entry's key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EntryHead {
    /// The length of the key.
    pub key_bytes: usize,
    /// The length of the value.
    pub value_bytes: usize,
    /// When the key ends.
    pub expiry: Moment,
}

impl EntryHead {
    /// Its size.
    pub const BYTES: usize = 14;

    /// Its bytes.
    pub fn encode(self) -> [u8; Self::BYTES] {
        let all = self.key_bytes as u128
            | (self.value_bytes as u128) << 16
            | u128::from(self.expiry.0) << 48;
        *all.to_le_bytes().first_chunk().expect("it has 16 bytes")
    }

    /// Reads one, if a store could hold such an entry.
    pub fn parse(&[k0, k1, v0, v1, v2, v3, expiry @ ..]: &[u8; Self::BYTES]) -> Option<Self> {
        let key_bytes = u16::from_le_bytes([k0, k1]).into();
        let value_bytes = u32::from_le_bytes([v0, v1, v2, v3]) as usize;
        let is_possible =
            (1..=MAX_KEY_BYTES).contains(&key_bytes) && value_bytes <= MAX_VALUE_BYTES;
        is_possible.then_some(Self {
            key_bytes,
            value_bytes,
            expiry: Moment(u64::from_le_bytes(expiry)),
        })
    }
}

/// How many records of each size one segment holds.
pub type Bin = BTreeMap<u32, u32>;

/// How the keys of a snapshot lay in the store that saved it. It is only a hint: it proves that
/// they fit a store of that size, where finding a way anew would be bin packing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Packing {
    /// The seed of the key hash, which decides how many pages the index needs.
    pub seed: u64,
    /// The size of the store.
    pub region_bytes: u64,
    /// Each segment that held a live record.
    pub bins: Vec<Bin>,
}

impl Packing {
    /// The key of each entry that holds a part of it.
    pub const KEY: &[u8] = b"\0FarKV packing 1";
    /// The expiry of those entries, which no key of a dump has.
    pub const EXPIRY: Moment = Moment(0);

    /// The values of those entries, one after another.
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("it has an encoding")
    }

    /// Reads them, if they are one.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }
}
