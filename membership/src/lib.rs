//! Which nodes a cluster has, and which keys each holds.
//!
//! The [`Map`] and what follows from it need no I/O. A [`Registry`] keeps it in etcd, beside the
//! [`Registration`] of each node that is up. Any node may publish the next map; etcd lets one win.
//! A node's [`Lessor`] passes the map, and leases on it, to each client's [`Follower`].

mod clock;
mod credentials;
mod entry;
mod etcd;
mod follower;
mod gateway;
mod lessor;
mod location;
mod map;
mod plan;
mod record;
mod registry;
mod rendezvous;
mod socket;
mod watch;

pub use clock::now;
pub use credentials::Credentials;
pub use entry::{Candidate, Entry, Obstacle};
pub use follower::{Follower, Miss, Update};
pub use lessor::{Asker, Lessor, Outage};
pub use location::Location;
pub use map::{MOST_HOLDERS, MOST_REPLICAS, Map, NodeId, NodeInfo, Placement, Stage};
pub use plan::{Progress, Registration};
pub use registry::{Lease, Registry, Revision, Settings};
pub use watch::Watch;

/// Why a cluster's records could not be read or changed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An address, a name or a file cannot be used.
    #[error("{0}")]
    Setting(String),
    /// No endpoint gave an answer.
    #[error("cannot reach etcd: {0}")]
    Unreachable(String),
    /// The password was not taken, or does not allow that.
    #[error("etcd refuses: {0}")]
    Denied(String),
    /// What etcd holds is not what this build keeps there.
    #[error("{0}")]
    Incompatible(String),
    /// The cluster is not in a state for that.
    #[error("{0}")]
    Refused(String),
}
