//! What users call.

mod asynchronous;
mod call;
mod client;
#[cfg(feature = "cluster")]
mod cluster;
mod cursor;
mod dispatch;
mod error;
mod inspect;
mod metering;
mod node;
mod options;
mod queue;
mod replies;
mod results;
mod store;

pub use asynchronous::{AsyncClient, AsyncScan};
pub use call::Call;
pub(crate) use call::{Buffers, Kind, Value};
pub use client::Client;
pub(crate) use cursor::Cursor;
pub use error::Error;
pub use inspect::{CheckReport, Scan, Stats};
pub use options::Options;
pub use replies::{Replies, Reply};
pub use results::{Conditional, Entry, Metadata};
