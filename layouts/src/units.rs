//! Numbers that must not be mistaken for one another.

use std::{fmt, num::ParseIntError, ops::Add, str::FromStr};

use serde::{Deserialize, Serialize};

/// A byte offset into the region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Address(pub u64);

impl Address {
    /// Records and pages start at multiples of this.
    pub const ALIGN: u32 = 16;
    const BITS: u32 = 40;
    /// One past the highest address that a word can name: 16 TiB.
    pub const LIMIT: u64 = (Self::ALIGN as u64) << Self::BITS;

    /// The address that a slot or a directory word names. Both keep it in the same bits.
    #[inline]
    pub fn in_word(word: u64) -> Self {
        Self((word & ((1 << Self::BITS) - 1)) * u64::from(Self::ALIGN))
    }

    /// The inverse of [`Address::in_word`].
    #[inline]
    pub fn to_word(self) -> u64 {
        self.0 / u64::from(Self::ALIGN)
    }
}

impl Add<u32> for Address {
    type Output = Self;

    #[inline]
    fn add(self, bytes: u32) -> Self {
        Self(self.0 + u64::from(bytes))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// The number of a segment of the log.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct SegmentId(pub u32);

impl SegmentId {
    /// This segment's place in a table of all segments.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// The number of a retirement. A segment's *generation* is the epoch that last retired it.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Epoch(pub u64);

/// One session of a client with a node. A node never uses a number twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ClientId(pub u64);

impl ClientId {
    /// Stands for all the clients of a region's earlier nodes.
    pub const EARLIER: Self = Self(0);
}

/// Names one write. No other write has the same version; versions have no order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Version(u64);

impl Version {
    /// No write has this.
    #[doc(hidden)]
    pub const NONE: Self = Self(0);
}

impl From<u64> for Version {
    #[inline]
    fn from(number: u64) -> Self {
        Self(number)
    }
}

impl From<Version> for u64 {
    #[inline]
    fn from(version: Version) -> Self {
        version.0
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for Version {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(Self)
    }
}
