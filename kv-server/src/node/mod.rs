//! The node's decisions: events and the time go in, actions come out. No socket, clock or thread.
//!
//! The node admits clients, hands out segments and cleaning jobs, and fences clients that stop
//! answering. It reads the region only for its segment table, and to measure what a crashed client
//! left open.
//!
//! `state` has the data, and `machine` joins it into a [`Node`]. Each other module adds the methods
//! of one job. `events` is the place to start reading.

mod allocator;
mod blocks;
mod census;
mod cleaning;
mod events;
mod eviction;
mod large;
mod machine;
mod maps;
mod members;
mod recalls;
mod retirements;
mod shortage;
mod state;
mod stats;
mod suspensions;
pub mod table;
#[cfg(test)]
mod tests;

pub use self::{
    machine::{Action, Node},
    state::{Penalty, SEGMENTS_PER_CLEANER, Stragglers},
};
