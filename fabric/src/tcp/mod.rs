//! Lanes for clients with no card: the node carries out each batch, on a thread for each lane.

mod host;
mod lane;
mod request;
mod responder;
mod splice;
mod streaming;

pub(crate) use host::TcpHost;
pub(crate) use lane::TcpLane;
pub use request::Plan;
pub(crate) use streaming::Streaming;
