//! Runs work on a lane. It knows nothing of keys.
//!
//! A [`Worker`] owns a lane, and can wait for the node. To post verbs it must enter a **pinned
//! section**, where the work gets a [`Pinned`], which can post and cannot wait for memory. A
//! **window** is up to 64 state machines that share each round trip.

mod lane;
#[cfg(feature = "cluster")]
mod map;
mod mapped;
mod mask;
mod memory;
mod persistence;
mod pinned;
mod stop;
mod window;
mod worker;

pub use lane::SessionLane;
pub use mapped::{AfterBuckets, FastPath};
pub use mask::{WINDOW, first, indices};
pub use pinned::Pinned;
pub use stop::{Abort, Shortage, Stop};
pub use window::{Machines, Overcome, Posted, run_window};
pub use worker::Worker;
