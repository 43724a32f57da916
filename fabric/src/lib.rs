//! Batches of one-sided READ, WRITE and compare-and-swap, at both ends. It knows nothing of keys.
//!
//! A node puts its [`Region`] behind a [`Host`]. A client opens each [`Lane`] with a [`Connector`].

#![allow(unsafe_code)]

mod areas;
mod batch;
mod connector;
pub mod control;
mod cpu;
mod deadline;
pub mod hooks;
mod host;
mod lane;
mod marks;
mod memory;
#[cfg(all(feature = "rdma", target_os = "linux"))]
mod rdma;
#[cfg(target_os = "linux")]
mod shm;
mod tcp;
mod tickets;
mod transport;
mod wait;

pub use areas::{Areas, Registered};
pub use batch::{Batch, Cost, Span, Touch, Verb};
pub use connector::{AnyLane, ConnectError, Connector};
pub use deadline::Deadline;
pub use host::{FenceEvent, Host, HostError};
pub use lane::{Direct, Lane, LaneError};
pub use marks::Marks;
#[cfg(target_os = "linux")]
pub use memory::{Medium, RegionFile};
pub use memory::{OutOfRange, Region, prefetch};
pub use transport::{Transport, UnknownTransport};
