//! What users call.

mod asynchronous;
mod client;
#[cfg(feature = "cluster")]
mod cluster;
mod cursor;
mod deletion;
mod dispatch;
mod inspect;
mod metering;
mod node;
mod queue;
mod readiness;
mod replies;
mod results;
mod stats;
mod store;

pub use asynchronous::{AsyncClient, AsyncScan};
pub use client::Client;
pub(crate) use cursor::Cursor;
pub use deletion::Deletion;
pub use inspect::{CheckReport, Scan};
pub use replies::{Replies, Reply};
pub use results::{Conditional, Entry};
pub use stats::{Policy, Stats};
