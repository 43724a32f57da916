//! Runs the protocol of one node for real, with sockets, clocks and threads.
//!
//! A [`NodeClient`] has a `pool` of lanes, and one `connection` for each session, which `dial` starts
//! and a `control` thread looks after. Its `router` opens the lanes, and `steering` keeps them on the
//! best transport and cards. The [`Reactor`] gathers async calls into windows, and `hot_keys` the contended
//! increments of threads. A client that fails fast keeps the [`Health`] of each node.

mod address;
mod backoff;
mod connection;
mod control;
mod dial;
mod figures;
mod health;
mod hot_keys;
mod lag;
mod lane;
mod line;
mod metering;
mod meters;
mod node;
mod pool;
mod pooled_lane;
mod reactor;
mod replacement;
mod router;
mod sessions;
mod steering;
mod threads;

pub use self::{
    address::reach,
    backoff::Loss,
    dial::Dialler,
    figures::Figures,
    health::Health,
    metering::Stopwatch,
    node::NodeClient,
    pooled_lane::LaneWorker,
    reactor::{Answer, Backend, Needs, Reactor, Window},
    threads::{block_on, spawn},
};
#[cfg(feature = "cluster")]
pub use self::{
    backoff::Backoff, health::GRACE, lag::Lag, lane::ConnectedLane, pool::Checkout,
    pooled_lane::PooledLane,
};
#[cfg(feature = "simulation")]
pub use self::{backoff::Contention, reactor::Queue};
