//! The formats that a region can have.

use std::{fmt, str::FromStr};

use crate::control::WireVersion;

/// How a store is laid out in its region. A region keeps the format that it was made with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Format {
    /// That of release 0.1, whose clients can use no other.
    #[default]
    V1 = 1,
    /// A GET takes one READ, because a record is marked before it is replaced. Large values are in blocks.
    V2 = 2,
}

impl Format {
    /// The newest that this build knows.
    pub(crate) const NEWEST: Self = Self::V2;

    /// The format with this number.
    pub(crate) fn from_number(number: u32) -> Option<Self> {
        [Self::V1, Self::V2].into_iter().find(|&it| it as u32 == number)
    }

    /// The oldest wire protocol whose clients can use it.
    #[doc(hidden)]
    pub fn least_wire(self) -> WireVersion {
        match self {
            Self::V1 => WireVersion::V1,
            Self::V2 => WireVersion::V2,
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (*self as u32).fmt(f)
    }
}

/// Text that is the number of no format.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a region's format is 1 or 2")]
#[non_exhaustive]
pub struct UnknownFormat;

impl FromStr for Format {
    type Err = UnknownFormat;

    fn from_str(text: &str) -> Result<Self, UnknownFormat> {
        text.trim().parse().ok().and_then(Self::from_number).ok_or(UnknownFormat)
    }
}
