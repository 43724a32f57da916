//! Why a node does not start, or stops.

use std::{
    fmt::Display,
    io,
    path::{Path, PathBuf},
};

use kv_client::snapshot;

/// Why a node could not start, or could not go on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is out of range.
    #[error("{0}")]
    Setting(String),
    /// The address cannot be listened at.
    #[error("cannot listen at {address:?}: {cause}")]
    Listen {
        /// The address as it was given.
        address: String,
        /// What the system said.
        cause: io::Error,
    },
    /// The region's memory cannot be had.
    #[error("cannot make the region: {0}")]
    Memory(io::Error),
    /// The region's file cannot be opened or saved.
    #[error("cannot use the region {path:?}: {why}")]
    Region {
        /// The file.
        path: PathBuf,
        /// What is wrong, and what to do.
        why: String,
    },
    /// The snapshot cannot be loaded or saved.
    #[error("cannot use the snapshot {path:?}: {cause}")]
    Snapshot {
        /// The file.
        path: PathBuf,
        /// What is wrong.
        cause: snapshot::Error,
    },
    /// A transport cannot be served.
    #[error("{0}")]
    Transport(String),
    /// The system failed the node's event loop.
    #[error("the node's event loop failed: {0}")]
    System(#[from] io::Error),
}

impl Error {
    pub(crate) fn region(path: &Path, why: impl Display) -> Self {
        Self::Region { path: path.to_owned(), why: why.to_string() }
    }

    pub(crate) fn snapshot(path: &Path, cause: impl Into<snapshot::Error>) -> Self {
        Self::Snapshot { path: path.to_owned(), cause: cause.into() }
    }
}
