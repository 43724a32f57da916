//! What users call.

mod batch;
mod client;
mod error;
mod inspect;
mod options;

pub(crate) use batch::Kind;
pub use batch::{Call, Replies, Reply};
pub use client::{Client, Conditional, Entry};
pub use error::Error;
pub use inspect::{CheckReport, Scan, Stats};
pub use options::Options;
