//! Primary-backup replication, carried out by clients with one-sided verbs.
//!
//! A write takes its place in a key's order on the partition's **head**, and is **committed** once
//! it or a later write is on every other holder too. No call answers from what is not committed.
//!
//! [`run_replicated`] steps a `task` for each call. A step of a task is a request to each of some
//! holders, and `batch` carries out one node's requests as a window of the single-node protocol.
//! A window whose calls need one node each takes the `shortcut` first.

mod batch;
mod doubts;
mod flights;
mod listing;
mod pass;
mod replica;
mod shortcut;
mod task;
mod transport;
mod window;

pub use doubts::Doubts;
pub use listing::Listing;
pub use pass::{Role, compare, insist, reconcile};
pub use transport::{ReplicaTransport, find_unchanged};
pub use window::run_replicated;
