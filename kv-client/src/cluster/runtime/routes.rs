//! A client's routes under one map: the map, the lease on it, and a client of each of its nodes.

use std::sync::{Arc, OnceLock, atomic::AtomicU64};

use membership::Map;

use super::replica::Replica;
use crate::{cluster::protocol::find_unchanged, runtime::NodeClient};

/// Nanoseconds on the clock of leases.
pub fn now() -> u64 {
    membership::now().as_nanos() as u64
}

/// What calls under one number of the map use.
#[derive(Debug)]
pub struct Routes {
    pub map: Arc<Map>,
    pub replicas: Vec<OnceLock<Arc<Replica>>>,
    pub leased_until: AtomicU64,
}

impl Routes {
    pub fn new(map: Map) -> Arc<Self> {
        let replicas = map.nodes.iter().map(|_| OnceLock::new()).collect();
        Arc::new(Self { map: map.into(), replicas, leased_until: AtomicU64::new(0) })
    }

    /// The routes of a later map, which share the replicas that can follow it.
    pub fn successor(&self, map: Map) -> Arc<Self> {
        let next = Self::new(map);
        for (node, replica) in self.map.nodes.iter().zip(&self.replicas) {
            if let (Some(index), Some(replica)) = (find_unchanged(node, &next.map), replica.get())
                && replica.follow(&next.map)
            {
                _ = next.replicas[index].set(replica.clone());
            }
        }
        next
    }

    pub fn client(&self, node: usize) -> Option<&NodeClient> {
        self.replicas[node].get()?.client()
    }
}
