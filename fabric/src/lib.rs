//! Batches of one-sided READ, WRITE and compare-and-swap, at both ends. It knows nothing of keys.

#![allow(unsafe_code)]

mod batch;
pub mod control;
mod deadline;
pub mod hooks;
mod lane;

pub use batch::{Batch, Cost, Span, Verb};
pub use deadline::Deadline;
pub use lane::{Lane, LaneError};
