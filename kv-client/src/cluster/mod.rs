//! Sharding and replication, as a layer above the client of one node. Each node stays a plain store.
//!
//! [`protocol`] has no socket, clock or thread, and the simulator drives it. `runtime` runs it for real.
//! `docs/replication.md` has the design, and the invariants R1 to R6.

pub mod protocol;
mod runtime;

pub use runtime::{ClusterClient, ClusterHandle};
