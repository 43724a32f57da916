//! Sharding and replication, above the client of one node. Each node stays a plain store.
//!
//! A write takes its place in a key's order on the partition's **head**, and is **committed** once
//! it or a later one is on every other holder too. No call answers from what is not committed.
//!
//! `view`, `nodes` and `link` run it for real. The other modules have no socket, clock or thread, and
//! the simulator drives them.

mod doubts;
mod fleet;
mod link;
mod listing;
mod nodes;
mod order;
mod pass;
mod task;
mod view;
mod window;

pub use doubts::Doubts;
pub use fleet::Fleet;
pub use listing::Listing;
pub use pass::{compare, reconcile};
pub use view::Cluster;
pub use window::perform;
