//! What a client and a node say of their cluster's map, after [`Opening::Maps`](super::Opening::Maps).
//!
//! The client sends one [`MapQuery`] at a time. The node holds it until there is news, and then
//! answers with one [`MapNews`].

use serde::{Deserialize, Serialize};

/// Asks for a lease on the map, and for the map itself if the client's is out of date.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MapQuery {
    /// The seed of the client's map, which tells its cluster from any other.
    pub seed: u64,
    /// The number of that map.
    pub number: u64,
}

/// What a node knows of the map. The default is the answer of a node that cannot help.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MapNews {
    /// Whether etcd has just confirmed the node's map, and that is no older than the client's.
    pub is_confirmed: bool,
    /// The node's map as etcd stores it, if it is newer than the client's.
    #[serde(with = "serde_bytes")]
    pub record: Option<Vec<u8>>,
    /// A lease on that map, or else on the client's: how long it lasts from when the query was sent.
    pub lease_micros: Option<u64>,
}
