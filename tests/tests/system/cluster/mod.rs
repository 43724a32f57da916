//! Clusters, with a real etcd. `scripts/test outside` provides that.

mod calls;
mod copies;
mod draining;
mod etcd;
mod expiry;
mod failures;
mod leases;
mod maps;
mod setup;
mod watches;

use std::time::Duration;

use anyhow::Result;
use farkv_tests::harness::{Cluster, Etcd, PATIENCE};
use kv_client::Transport;
use membership::{Credentials, Location, Registry};

use crate::scaled;

/// Nodes that a busy machine cannot get declared down.
fn steady(transport: Transport, replicas: u8, nodes: usize) -> Result<Cluster> {
    Cluster::create(Etcd::start()?, transport, replicas, PATIENCE / 15)?.grown(nodes)
}

/// The lease of nodes that are to be found out.
fn short_lease(transport: Transport) -> Duration {
    Duration::from_secs(scaled(transport, 2, 8))
}

/// The records of the harness's cluster.
fn registry(endpoints: &str) -> Result<Registry> {
    Ok(Registry::new(&Location::new(endpoints, "pool")?, &Credentials::default(), PATIENCE)?)
}
