//! Runs the cluster's protocol for real: follows the map in etcd, and keeps a client for each node.

mod client;
mod replica;
mod routes;
mod transport;

pub use client::ClusterClient;
