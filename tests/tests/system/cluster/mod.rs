//! Clusters, with a real etcd. `scripts/test outside` provides that.

mod calls;
mod copies;
mod etcd;
mod expiry;
mod failures;
mod maps;
mod setup;

use std::time::Duration;

use anyhow::Result;
use farkv_tests::harness::{Cluster, Etcd, PATIENCE};
use kv_client::Transport;

use crate::scaled;

/// Nodes that a busy machine cannot get declared down.
fn steady(transport: Transport, replicas: u8, nodes: usize) -> Result<Cluster> {
    Cluster::create(Etcd::start()?, transport, replicas, PATIENCE / 15)?.grown(nodes)
}

/// The lease of nodes that are to be found out.
fn short_lease(transport: Transport) -> Duration {
    Duration::from_secs(scaled(transport, 2, 8))
}
