//! What a check can find.

use std::fmt;

/// One fault in a store.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Damage {
    /// A slot names a record that fails its checksum, or whose key does not belong there.
    Record {
        /// Where the record is in the region.
        address: u64,
        /// Its key, unless that is damaged beyond recovery.
        key: Option<Vec<u8>>,
    },
    /// Two slots hold this key.
    DuplicateKey(Vec<u8>),
    /// The header of the index page at this address is wrong.
    Page(u64),
    /// The node cannot account for this many segments.
    LostSegments(u64),
    /// The node of a cluster at this address has this fault.
    OnNode(String, Box<Damage>),
    /// This key's replicas are not equal, and cannot be made so.
    Replicas(Vec<u8>),
    /// This many of a cluster's partitions have no node that is up.
    LostPartitions(u64),
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Record { address, key: None } => {
                write!(f, "the record at {address:#x} is corrupt")
            }
            Self::Record { address, key: Some(key) } => {
                write!(f, "the record of \"{}\" at {address:#x} is corrupt", key.escape_ascii())
            }
            Self::DuplicateKey(key) => write!(f, "\"{}\" has two slots", key.escape_ascii()),
            Self::Page(address) => write!(f, "the index page at {address:#x} has a bad header"),
            Self::LostSegments(count) => write!(f, "{count} segments are lost"),
            Self::OnNode(address, damage) => write!(f, "on {address}, {damage}"),
            Self::Replicas(key) => write!(f, "the replicas of \"{}\" differ", key.escape_ascii()),
            Self::LostPartitions(count) => write!(f, "{count} partitions have no node that is up"),
        }
    }
}
