//! What single calls return, and how each is made from an outcome.

use layouts::Version;

use crate::{Metadata, protocol::op::Outcome};

/// A value, and the version of the write that stored it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// The bytes.
    pub value: Vec<u8>,
    /// No other write has it.
    pub version: Version,
}

/// What a conditional write came to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Conditional<T = Version> {
    /// The condition held. A stored value has this version.
    Applied(T),
    /// It did not, and nothing changed.
    Rejected {
        /// The key's version, or none if it is absent.
        current: Option<Version>,
    },
}

impl<T> Conditional<T> {
    /// Whether the condition held.
    pub fn is_applied(&self) -> bool {
        matches!(self, Self::Applied(_))
    }

    /// What the write came to, if the condition held.
    pub fn applied(self) -> Option<T> {
        if let Self::Applied(it) = self { Some(it) } else { None }
    }
}

impl Outcome {
    #[inline]
    pub(super) fn is_found(&self) -> bool {
        !matches!(self, Self::Missing)
    }

    #[inline]
    pub(super) fn read(self) -> Option<Version> {
        if let Self::Value(_, version, _) = self { Some(version) } else { None }
    }

    pub(super) fn filled(self) -> Option<(usize, Version)> {
        if let Self::Filled(bytes, version) = self { Some((bytes, version)) } else { None }
    }

    pub(super) fn metadata(self) -> Option<Metadata> {
        if let Self::Described(metadata) = self { Some(metadata) } else { None }
    }

    #[inline]
    pub(super) fn written(self) -> Version {
        let Self::Written(version) = self else { unreachable!("a write came to {self:?}") };
        version
    }

    pub(super) fn counted(self) -> i64 {
        let Self::Counted(sum, _) = self else { unreachable!("an increment came to {self:?}") };
        sum
    }

    pub(super) fn conditional<T>(self, applied: impl FnOnce(Self) -> T) -> Conditional<T> {
        match self {
            Self::Rejected(current) => Conditional::Rejected { current },
            other => Conditional::Applied(applied(other)),
        }
    }
}
