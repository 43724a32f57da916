//! Snapshots: a store's keys, values and expiries in a stream that any other store can load.
//!
//! ```
//! # let start = || kv_server::Server::start(kv_server::Config::new(16 << 20).listen("127.0.0.1:0"));
//! # let (first, second) = (start()?, start()?);
//! # let old = kv_client::Client::connect(first.address())?;
//! # let new = kv_client::Client::connect(second.address())?;
//! use std::{io::Cursor, ops::ControlFlow};
//!
//! old.put("greeting", "hello")?;
//! let mut bytes = Vec::new();
//! old.dump(&mut bytes, |_| ControlFlow::Continue(()))?;
//! assert_eq!(new.restore(Cursor::new(bytes))?.keys, 1);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod blocks;
mod dump;
mod entries;
mod replacement;
mod restore;

use std::io;

use layouts::snapshot::FORMAT_VERSION;

#[doc(hidden)]
pub use self::entries::Entries;
pub use self::{entries::verify, replacement::Replacement};

/// What a snapshot holds, or what was done with one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// The keys written, checked or loaded.
    pub keys: u64,
    /// The length of the snapshot.
    pub bytes: u64,
    /// Keys that a dump left out because they are corrupt.
    pub corrupt_keys: u64,
    /// Keys that a restore left out because their time has passed.
    pub expired_keys: u64,
}

/// Why a snapshot was not written or loaded.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file or stream failed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// It does not start as a snapshot does.
    #[error("it is not a FarKV snapshot")]
    NotASnapshot,
    /// It was written by a later release.
    #[error("it has format {0}, and this build knows format {FORMAT_VERSION}; use a newer one")]
    Newer(u32),
    /// It fails its checks.
    #[error("it is damaged at offset {offset}: {why}")]
    Damaged {
        /// Where the first bad block starts.
        offset: u64,
        /// What is wrong there.
        why: &'static str,
    },
    /// The store failed a call.
    #[error(transparent)]
    Store(#[from] crate::Error),
    /// The caller ended it.
    #[error("it was cancelled")]
    Cancelled,
    /// A restore stopped after it had begun to write.
    #[error("{cause}; {keys} keys were loaded before that")]
    Partial {
        /// How many keys it loaded.
        keys: u64,
        /// What stopped it.
        cause: Box<Error>,
    },
}
