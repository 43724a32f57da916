//! Runs the cluster's protocol for real: follows the map, and keeps a client for each node.

mod client;
mod etcd;
mod following;
mod replica;
mod routes;
mod transport;

pub use client::{ClusterClient, ClusterHandle};
