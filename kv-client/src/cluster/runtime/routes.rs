//! A client's routes under one map: the map, the lease on it, and a client of each of its nodes.

use std::sync::{Arc, OnceLock, atomic::AtomicU64};

use membership::Map;
use rustix::time::{ClockId, clock_gettime};

use super::replica::Replica;
use crate::runtime::NodeClient;

/// Nanoseconds on a clock that goes on while the host is suspended. On one that stopped, a lease would
/// seem to last past a change of map (R4).
pub fn now() -> u64 {
    #[cfg(target_os = "linux")]
    let time = clock_gettime(ClockId::Boottime);
    #[cfg(not(target_os = "linux"))]
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// All that lasts as long as one number of the map.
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

    pub fn client(&self, node: usize) -> Option<&NodeClient> {
        self.replicas[node].get()?.client()
    }
}
