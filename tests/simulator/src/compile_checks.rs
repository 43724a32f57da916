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
