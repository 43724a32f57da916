//! The calls of a batch, and their replies.

use fabric::Cost;
use layouts::Version;

use crate::{
    Error,
    protocol::{Ending, Outcome},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Get,
    Contains,
    Put,
    PutIfAbsent,
    CompareAndSwap(Version),
    Delete,
    DeleteVersion(Version),
    Increment(i64),
}

impl Kind {
    #[inline]
    pub(crate) fn writes_value(self) -> bool {
        matches!(self, Self::Put | Self::PutIfAbsent | Self::CompareAndSwap(_) | Self::Increment(_))
    }
}

/// One call for [`Client::batch`](crate::Client::batch). Each does what the client's method of the
/// same name does.
#[derive(Clone, Copy, Debug)]
pub struct Call<'a> {
    pub(crate) kind: Kind,
    pub(crate) key: &'a [u8],
    pub(crate) value: &'a [u8],
}

impl<'a> Call<'a> {
    /// Replies [`Reply::Value`] or [`Reply::Missing`].
    #[inline]
    pub fn get(key: &'a [u8]) -> Self {
        Self { kind: Kind::Get, key, value: &[] }
    }

    /// Replies [`Reply::Present`] or [`Reply::Missing`].
    #[inline]
    pub fn contains(key: &'a [u8]) -> Self {
        Self { kind: Kind::Contains, key, value: &[] }
    }

    /// Replies [`Reply::Written`].
    #[inline]
    pub fn put(key: &'a [u8], value: &'a [u8]) -> Self {
        Self { kind: Kind::Put, key, value }
    }

    /// Replies [`Reply::Written`] or [`Reply::Rejected`].
    #[inline]
    pub fn put_if_absent(key: &'a [u8], value: &'a [u8]) -> Self {
        Self { kind: Kind::PutIfAbsent, key, value }
    }

    /// Replies [`Reply::Written`] or [`Reply::Rejected`].
    #[inline]
    pub fn compare_and_swap(key: &'a [u8], version: Version, value: &'a [u8]) -> Self {
        Self { kind: Kind::CompareAndSwap(version), key, value }
    }

    /// Replies [`Reply::Deleted`] or [`Reply::Missing`].
    #[inline]
    pub fn delete(key: &'a [u8]) -> Self {
        Self { kind: Kind::Delete, key, value: &[] }
    }

    /// Replies [`Reply::Deleted`] or [`Reply::Rejected`].
    #[inline]
    pub fn delete_version(key: &'a [u8], version: Version) -> Self {
        Self { kind: Kind::DeleteVersion(version), key, value: &[] }
    }

    /// Replies [`Reply::Counted`].
    #[inline]
    pub fn increment(key: &'a [u8], by: i64) -> Self {
        Self { kind: Kind::Increment(by), key, value: &[] }
    }
}

/// What one call of a batch came to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reply<'a> {
    /// The key has this value.
    Value {
        /// Its bytes.
        value: &'a [u8],
        /// The version of the write that stored it.
        version: Version,
    },
    /// The key is present, with this version.
    Present(Version),
    /// The key is absent.
    Missing,
    /// The value was stored, with this version.
    Written(Version),
    /// The key was present, and was deleted.
    Deleted,
    /// The condition did not hold, and nothing changed.
    Rejected {
        /// The key's version, or none if it is absent.
        current: Option<Version>,
    },
    /// The increment was stored.
    Counted {
        /// The new number.
        value: i64,
        /// Its version.
        version: Version,
    },
}

/// The replies to a batch. Use one again and again, and batches allocate nothing.
#[derive(Clone, Debug, Default)]
pub struct Replies {
    pub(super) endings: Vec<Ending>,
    pub(super) values: Vec<u8>,
}

impl Replies {
    /// How many calls the batch had.
    pub fn len(&self) -> usize {
        self.endings.len()
    }

    /// Whether it had none.
    pub fn is_empty(&self) -> bool {
        self.endings.is_empty()
    }

    /// The result of the call at `index`. Panics if the batch had no such call.
    #[inline]
    pub fn get(&self, index: usize) -> Result<Reply<'_>, &Error> {
        Ok(match self.endings[index].outcome {
            Outcome::Value(ref range, version) => {
                Reply::Value { value: &self.values[range.clone()], version }
            }
            Outcome::Present(version) => Reply::Present(version),
            Outcome::Missing => Reply::Missing,
            Outcome::Written(version) => Reply::Written(version),
            Outcome::Deleted => Reply::Deleted,
            Outcome::Rejected(current) => Reply::Rejected { current },
            Outcome::Counted(value, version) => Reply::Counted { value, version },
            Outcome::Failed(ref error) => return Err(error),
            Outcome::Pending => unreachable!("a batch leaves no call pending"),
        })
    }

    /// The results in the order of their calls.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Result<Reply<'_>, &Error>> {
        (0..self.len()).map(|index| self.get(index))
    }

    /// What the call at `index` posted, with any page that it had to rebuild. Its round trips are
    /// shared with the rest of the batch.
    #[inline]
    pub fn cost(&self, index: usize) -> Cost {
        self.endings[index].cost
    }
}
