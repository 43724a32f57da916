//! The handle, and the calls on keys.

use std::{slice, sync::Arc};

use fabric::Transport;
use layouts::{Version, control::NodeStats};

use crate::{
    Call, Error, Options, Replies,
    protocol::{Ending, Outcome, WINDOW},
    runtime::{Runtime, block_on},
};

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
}

/// A connection to one node. Clones share it, and any number of threads may use them.
///
/// Every call is linearizable, and ends by its [deadline](Options::timeout). A key is any 1 to
/// 4,096 bytes. A value is any bytes that, with its key and 21 more, fit in one segment: 4 MiB on a
/// node of 1 GiB or more.
///
/// The round trips given are without contention, with the key's slot cached and not. A client
/// that loses its connection, or is fenced, connects again by itself. Dropping the last clone
/// finishes the segment that the client is cleaning, and gives back those that it holds.
#[derive(Clone, Debug)]
pub struct Client {
    pub(super) runtime: Arc<Runtime>,
}

impl Client {
    /// Connects to the node at `HOST:PORT`, over the best transport that works.
    pub fn connect(address: &str) -> Result<Self, Error> {
        Self::connect_with(address, Options::default())
    }

    /// Connects with settings.
    pub fn connect_with(address: &str, options: Options) -> Result<Self, Error> {
        Ok(Self { runtime: Arc::new(Runtime::connect(address, options)?) })
    }

    /// The transport in use.
    pub fn transport(&self) -> Transport {
        self.runtime.choice().transport
    }

    /// Why that transport, and no better one.
    pub fn transport_reason(&self) -> String {
        self.runtime.choice().reason
    }

    /// What the node knows without reading the index. This is quick, unlike [`Client::stats`].
    pub fn node_stats(&self) -> Result<NodeStats, Error> {
        self.runtime.node_stats()
    }

    /// A key's value, if it is present. Round trips: 1 or 2, and 1 for an absent key.
    ///
    /// A record that fails its checksum gives [`Error::Corrupt`].
    pub fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Entry>, Error> {
        let mut value = Vec::new();
        Ok(self.get_into(key, &mut value)?.map(|version| Entry { value, version }))
    }

    /// Like [`Client::get`], but the value replaces the contents of `value`, which is left empty
    /// if there is none. It allocates nothing if `value` has room.
    #[inline]
    pub fn get_into(
        &self,
        key: impl AsRef<[u8]>,
        value: &mut Vec<u8>,
    ) -> Result<Option<Version>, Error> {
        value.clear();
        Ok(match self.single(Call::get(key.as_ref()), value)? {
            Outcome::Value(_, version) => Some(version),
            _ => None,
        })
    }

    /// Whether a key is present. It reads no value. Round trips: 1 or 2.
    pub fn contains(&self, key: impl AsRef<[u8]>) -> Result<bool, Error> {
        Ok(self.plain(Call::contains(key.as_ref()))? != Outcome::Missing)
    }

    /// Stores a value. Round trips: 1 or 3, and 2 for a new key.
    #[inline]
    pub fn put(&self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<Version, Error> {
        match self.plain(Call::put(key.as_ref(), value.as_ref()))? {
            Outcome::Written(version) => Ok(version),
            other => unreachable!("a put came to {other:?}"),
        }
    }

    /// Stores a value if the key is absent. Round trips: 2 for a new key, and 1 or 2 to be rejected.
    pub fn put_if_absent(
        &self,
        key: impl AsRef<[u8]>,
        value: impl AsRef<[u8]>,
    ) -> Result<Conditional, Error> {
        self.conditional(Call::put_if_absent(key.as_ref(), value.as_ref()))
    }

    /// Stores a value if the key has this version. Round trips: 2 or 3.
    pub fn compare_and_swap(
        &self,
        key: impl AsRef<[u8]>,
        version: Version,
        value: impl AsRef<[u8]>,
    ) -> Result<Conditional, Error> {
        self.conditional(Call::compare_and_swap(key.as_ref(), version, value.as_ref()))
    }

    /// Deletes a key, and says whether it was present. It works in a full store. Round trips: 1 or 3.
    pub fn delete(&self, key: impl AsRef<[u8]>) -> Result<bool, Error> {
        Ok(self.plain(Call::delete(key.as_ref()))? == Outcome::Deleted)
    }

    /// Deletes a key if it has this version. Round trips: 2 or 3.
    pub fn delete_version(
        &self,
        key: impl AsRef<[u8]>,
        version: Version,
    ) -> Result<Conditional<()>, Error> {
        Ok(match self.plain(Call::delete_version(key.as_ref(), version))? {
            Outcome::Rejected(current) => Conditional::Rejected { current },
            _ => Conditional::Applied(()),
        })
    }

    /// Adds to a value that is decimal text, and returns the sum. An absent key counts as 0. Round
    /// trips: 2 or 3.
    ///
    /// Other text gives [`Error::NotANumber`], and a sum beyond `i64` [`Error::Overflow`].
    pub fn increment(&self, key: impl AsRef<[u8]>, by: i64) -> Result<i64, Error> {
        match self.plain(Call::increment(key.as_ref(), by))? {
            Outcome::Counted(sum, _) => Ok(sum),
            other => unreachable!("an increment came to {other:?}"),
        }
    }

    /// Carries out many calls in about the round trips of one, 64 at a time.
    ///
    /// Each call is linearizable and has a result of its own; the batch as a whole is not atomic.
    /// Calls on one key take effect in order. Once the node cannot be reached within a deadline,
    /// the remaining calls fail with [`Error::NotApplied`].
    pub fn batch(&self, calls: &[Call<'_>], replies: &mut Replies) {
        let Replies { endings, values } = replies;
        values.clear();
        endings.clear();
        endings.resize_with(calls.len(), || Ending::PENDING);
        let mut windows = calls.chunks(WINDOW).zip(endings.chunks_mut(WINDOW));
        let result = windows.try_for_each(|(calls, out)| self.perform(calls, out, values));
        for Ending { outcome, .. } in endings {
            match (&*outcome, &result) {
                (Outcome::Pending, Err(error)) => *outcome = Outcome::Failed(error.clone()),
                (Outcome::Failed(Error::Full), _) => {
                    *outcome = Outcome::Failed(self.runtime.explain_full())
                }
                _ => {}
            }
        }
    }

    fn conditional(&self, call: Call<'_>) -> Result<Conditional, Error> {
        match self.plain(call)? {
            Outcome::Written(version) => Ok(Conditional::Applied(version)),
            Outcome::Rejected(current) => Ok(Conditional::Rejected { current }),
            other => unreachable!("a conditional write came to {other:?}"),
        }
    }

    /// A call that returns no value.
    #[inline]
    fn plain(&self, call: Call<'_>) -> Result<Outcome, Error> {
        self.single(call, &mut Vec::new())
    }

    #[inline]
    fn single(&self, call: Call<'_>, values: &mut Vec<u8>) -> Result<Outcome, Error> {
        let mut ending = Ending::PENDING;
        let result = self.perform(&[call], slice::from_mut(&mut ending), values);
        match ending.outcome {
            Outcome::Failed(Error::Full) => Err(self.runtime.explain_full()),
            Outcome::Failed(error) => Err(error),
            outcome => result.map(|()| outcome),
        }
    }

    fn perform(
        &self,
        calls: &[Call<'_>],
        endings: &mut [Ending],
        values: &mut Vec<u8>,
    ) -> Result<(), Error> {
        self.runtime.run(|worker| {
            let result = block_on(worker.perform(calls, endings, values));
            // With nothing left to do, a new session can wait for the next call.
            result.or_else(|stop| match endings.iter().any(|it| it.outcome.is_pending()) {
                true => Err(stop),
                false => Ok(()),
            })
        })
    }
}
