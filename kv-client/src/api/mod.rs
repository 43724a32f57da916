//! What users call. [`Client`] has the calls on keys, and `route` sends each to a node or a cluster.

mod asynchronous;
mod client;
#[cfg(feature = "cluster")]
mod cluster;
mod contention;
mod cursor;
mod deletion;
mod draft;
mod inspect;
mod measure;
mod node;
mod paging;
mod readiness;
mod replies;
mod results;
mod route;
mod stats;
mod update;

pub use asynchronous::{AsyncClient, AsyncScan};
pub use client::Client;
pub(crate) use cursor::Cursor;
pub use deletion::Deletion;
pub use draft::Draft;
pub use inspect::{CheckReport, Scan};
pub use paging::ScanPage;
pub use replies::{Replies, Reply};
pub use results::{Conditional, Entry};
pub use stats::Stats;
pub use update::Update;
