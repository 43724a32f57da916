//! Runs the shipped client and node on one thread, in virtual time, on a fabric that does the worst
//! that a lane may. One seed decides a whole run. Without the `simulation` feature this is empty.
//!
//! One invariant needs no run, because the compiler checks it. A worker may wait for memory after a
//! pinned section:
//!
//! ```
//! # use kv_client::simulation::*;
//! async fn wait(worker: &mut Worker<impl SessionLane>, memory: Shortage) -> Result<(), Stop> {
//!     worker.pinned(async |_| Ok(())).await?;
//!     worker.await_memory(memory).await
//! }
//! ```
//!
//! but not inside one (I4):
//!
//! ```compile_fail
//! # use kv_client::simulation::*;
//! async fn wait(worker: &mut Worker<impl SessionLane>, memory: Shortage) -> Result<(), Stop> {
//!     worker.pinned(async |_| worker.await_memory(memory).await).await
//! }
//! ```

#![cfg(feature = "simulation")]

mod audit;
mod client;
mod cluster;
mod connection;
mod executor;
mod flight;
mod history;
mod host;
mod lane;
mod link;
mod model;
mod plan;
mod power;
mod record;
mod restart;
mod run;
mod workload;
mod world;

pub use fabric::hooks::Mistake;
pub use run::{CLUSTER_MISTAKES, Failure, MISTAKES, Report, Run};
