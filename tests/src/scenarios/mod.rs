//! Each scenario starts its own node, prints its figures, and fails if it misses its target. The
//! defaults of its flags are the full size.

mod calls;
mod capacity;
mod cards;
mod cpu;
mod crowd;
mod etcd;
mod eviction;
mod failover;
mod fallback;
mod gateways;
mod growth;
mod restarts;
mod signals;
mod stragglers;
mod verbs;
mod workloads;
mod writers;

pub use calls::{FrozenNode, HotKey, StoreDown};
pub use capacity::{Churn, Overwrite, Refill};
pub use cards::{CardFaults, Memlock, SlowSetup, TwoCards};
pub use cpu::{IdleCpu, NodeShare, ServerCpu};
pub use crowd::Crowd;
pub use etcd::EtcdLoad;
pub use eviction::{Flood, HitRate};
pub use failover::{Event, Failover};
pub use fallback::{Fallback, NarrowPath};
pub use gateways::Gateways;
pub use growth::Grow;
pub use restarts::{PowerCut, Reopen, Restarts};
pub use signals::{Signals, judge_round};
pub use stragglers::{Fleet, SlowClient, StoppedReader, Store};
pub use verbs::Verbs;
pub use workloads::{Guests, Workloads};
pub use writers::{BusyWriters, LargeInTurn, LightWriters};

/// A share, as a percentage.
fn percent(part: f64, whole: f64) -> f64 {
    100.0 * part / whole
}
