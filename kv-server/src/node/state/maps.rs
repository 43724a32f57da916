//! The latest map of the node's cluster.

use std::{collections::BTreeMap, time::Duration};

use layouts::ClientId;

#[derive(Debug, Default)]
pub struct Maps {
    /// None until it has been told. An earlier node of its store may have known a later one than
    /// any client that comes.
    pub latest: Option<u64>,
    /// Whether sessions of earlier maps may remain.
    pub is_changing: bool,
    /// When to fence them.
    pub grace_ends: Option<Duration>,
    /// The sessions that wait to enter a map, and that map.
    pub entering: BTreeMap<ClientId, u64>,
}
