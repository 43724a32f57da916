//! What the driver needs of a store, and the stores that it has.
//!
//! To add one, implement [`Store`] and [`Session`] in a module here, and give it a variant of
//! `Db` and an arm in `open`. The measuring loop is compiled once for each store.

pub(crate) mod farkv;
pub(crate) mod null;
#[cfg(feature = "peers")]
pub(crate) mod peers;

use std::{fmt::Display, ops::AddAssign, time::Duration};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::config::Options;

/// A store that all the driver's threads use.
pub trait Store: Sync {
    /// The store's name in the JSON report.
    const NAME: &str;

    /// Opens one thread's connection. It is called on that thread, before any clock starts.
    fn session(&self) -> Result<impl Session>;

    /// How calls reach the store, for the report.
    fn transport(&self) -> String {
        "none".into()
    }

    /// Whether the store began empty and ends with this process, so that `run` must load it.
    fn is_private(&self) -> bool {
        true
    }

    /// What the store's client has spent so far on cleaning in the background, if it does any.
    fn cleaning_cost(&self) -> Option<Cost> {
        None
    }

    /// The processor time that the store's server has used so far, if it has one.
    fn server_cpu(&self) -> Result<Option<Duration>> {
        Ok(None)
    }
}

/// One thread's connection to a [`Store`].
pub trait Session {
    /// Carries out from 1 to `--pipeline` calls, in any order, and keeps their replies.
    fn execute<'a>(&mut self, calls: impl ExactSizeIterator<Item = Call<'a>> + Clone);

    /// The reply to a call of the last [`execute`](Self::execute).
    fn reply(&self, index: usize) -> Reply<'_>;

    /// What that call sent. A store that never counts any gets no such lines in the report.
    fn cost(&self, _index: usize) -> Cost {
        Cost::default()
    }
}

/// A request to a store.
#[derive(Clone, Copy, Debug)]
pub enum Call<'a> {
    /// Reads a key.
    Get(&'a [u8]),
    /// Gives a key a value.
    Put(&'a [u8], &'a [u8]),
    /// Gives a key a value if it still has this version. Only an update of one field among several
    /// sends it, so a store without versions may answer [`Reply::Failed`].
    CompareAndSwap(&'a [u8], u64, &'a [u8]),
}

/// A store's answer to a [`Call`].
#[derive(Clone, Copy)]
pub enum Reply<'a> {
    /// The key's value and version.
    Value(&'a [u8], u64),
    /// The key has no value.
    Missing,
    /// The value was stored.
    Written,
    /// The key no longer has that version.
    Rejected,
    /// The call failed, for this reason.
    Failed(&'a dyn Display),
}

/// Work counted at the transport.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cost {
    /// Waits for the store.
    pub round_trips: u64,
    /// READs, WRITEs and compare-and-swaps.
    pub verbs: u64,
    /// Bytes that those moved.
    pub bytes: u64,
}

impl AddAssign for Cost {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.round_trips = self.round_trips.wrapping_add(other.round_trips);
        self.verbs = self.verbs.wrapping_add(other.verbs);
        self.bytes = self.bytes.wrapping_add(other.bytes);
    }
}
