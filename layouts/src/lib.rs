//! Every byte that FarKV stores or sends. No other crate knows an offset or a bit width.
//!
//! Stored integers are little-endian. Whatever is parsed here is input: no bytes cause a panic.

#![forbid(unsafe_code)]

mod blocks;
pub mod control;
mod expiry;
mod format;
mod geometry;
pub mod index;
pub mod lane;
pub mod metrics;
pub mod rdma;
pub mod record;
pub mod references;
pub mod region;
mod shape;
pub mod snapshot;
mod stamp;
pub mod tcp;
mod transport;
mod units;
pub mod xxh3;

pub use blocks::{BlockSet, Run};
pub use expiry::{Expiries, Moment};
pub use format::{Format, UnknownFormat};
pub use geometry::{Geometry, GeometryError};
pub use shape::Shape;
pub use stamp::Stamp;
pub use transport::{Transport, UnknownTransport};
pub use units::{Address, ClientId, Epoch, SegmentId, Version};

#[cfg(target_endian = "big")]
compile_error!("FarKV's atomics act on little-endian words");
