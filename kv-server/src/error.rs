//! Why a node does not start, or stops.

use std::io;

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
    /// A transport cannot be served.
    #[error("{0}")]
    Transport(String),
    /// The system failed the node's event loop.
    #[error("the node's event loop failed: {0}")]
    System(#[from] io::Error),
}
