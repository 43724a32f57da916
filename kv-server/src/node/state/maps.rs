//! The latest map of the node's cluster.

use std::time::Duration;

#[derive(Debug, Default)]
pub struct Maps {
    /// None until it has been told. An earlier node of its store may have known a later one than
    /// any client that comes.
    pub latest: Option<u64>,
    /// When to fence the sessions of earlier maps.
    pub grace_ends: Option<Duration>,
}
