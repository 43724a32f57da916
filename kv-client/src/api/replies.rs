//! What the calls of a batch come to.

use fabric::Cost;
use layouts::Version;

use crate::{
    Error, Metadata,
    protocol::op::{CallResult, Outcome},
    runtime::Answer,
};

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
    /// The key's value is in the call's own buffers.
    Filled {
        /// Its length.
        bytes: usize,
        /// The version of the write that stored it.
        version: Version,
    },
    /// The key is present, and this is what is known of it.
    Described(Metadata),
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

/// The replies to a batch. Use one again and again, and batches on one node allocate nothing.
#[derive(Clone, Debug, Default)]
pub struct Replies {
    pub(super) results: Vec<CallResult>,
    pub(super) values: Vec<u8>,
}

impl Replies {
    /// How many calls the batch had.
    pub fn len(&self) -> usize {
        self.results.len()
    }

    /// Whether it had none.
    pub fn is_empty(&self) -> bool {
        self.results.is_empty()
    }

    /// The result of the call at `index`. Panics if the batch had no such call.
    #[inline]
    pub fn get(&self, index: usize) -> Result<Reply<'_>, &Error> {
        Ok(match self.results[index].outcome {
            Outcome::Value(ref range, version, _) => {
                Reply::Value { value: &self.values[range.clone()], version }
            }
            Outcome::Filled(bytes, version) => Reply::Filled { bytes, version },
            Outcome::Described(metadata) => Reply::Described(metadata),
            Outcome::Present(version) => Reply::Present(version),
            Outcome::Missing => Reply::Missing,
            Outcome::Written(version) => Reply::Written(version),
            Outcome::Deleted => Reply::Deleted,
            Outcome::Rejected(current) => Reply::Rejected { current },
            Outcome::Counted(value, version) => Reply::Counted { value, version },
            Outcome::Failed(ref error) => return Err(error),
            Outcome::Pending | Outcome::PutOff(_) => unreachable!("a batch leaves no call pending"),
        })
    }

    pub(crate) fn outcomes(&self) -> impl Iterator<Item = &Outcome> + Clone {
        self.results.iter().map(|it| &it.outcome)
    }

    pub(crate) fn answer(&self, index: usize) -> Answer {
        self.results[index].outcome.to_answer(&self.values)
    }

    /// The results in the order of their calls.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Result<Reply<'_>, &Error>> {
        (0..self.len()).map(|index| self.get(index))
    }

    /// What the call at `index` posted, with any page that it had to rebuild. Its round trips are
    /// shared with the rest of the batch.
    #[inline]
    pub fn cost(&self, index: usize) -> Cost {
        self.results[index].cost
    }
}
