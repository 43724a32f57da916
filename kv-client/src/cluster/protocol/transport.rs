//! What the protocol needs of its runtime: the cluster's map, and a lane to each node.

use std::sync::Arc;

use layouts::Version;
use membership::{Map, NodeInfo};

use super::doubts::Doubts;
use crate::{
    Error,
    protocol::{
        engine::{SessionLane, Stop, Worker},
        op::Operation,
    },
};

/// The nodes of one map, for the time of one call.
pub trait ReplicaTransport {
    /// What reaches one of them.
    type Lane: SessionLane;

    /// The map. Only [`Self::pause`] changes it.
    fn map(&self) -> Arc<Map>;

    /// Whether a lease on that map runs now.
    fn is_leased(&self) -> bool;

    /// The error of a call that needs a lease and has none. The call waits if that is
    /// [`Error::NotApplied`], and ends otherwise.
    fn without_lease(&self, why: Error) -> Error {
        why
    }

    /// Whether a request to a node is likely to wait. It is only a hint.
    fn is_lagging(&self, _node: u16) -> bool {
        false
    }

    /// The keys on which this client has left a write in doubt.
    fn doubts(&self) -> &Doubts;

    /// A version that no other write has.
    fn new_version(&self) -> Version;

    /// Lends a lane of the session with a node, whatever map that session is under, with the memory that it
    /// keeps for operations. Unless that is hopeless, the error is [`Error::NotApplied`].
    fn with_lane<T>(
        &self,
        node: u16,
        work: impl AsyncFnOnce(&mut Worker<Self::Lane>, &mut Vec<Operation>) -> Result<T, Stop>,
    ) -> impl Future<Output = Result<T, Error>>;

    /// Does some work once on such a lane, if the node serves the session under this very map.
    fn with_worker<T>(
        &self,
        node: u16,
        work: impl AsyncFnOnce(&mut Worker<Self::Lane>) -> Result<T, Stop>,
    ) -> impl Future<Output = Result<T, Error>> {
        let map = self.map().number;
        self.with_lane(node, async move |it, _| it.under_map(map, &mut None, work).await)
    }

    /// Whether the deadline has passed.
    fn is_late(&self) -> bool;

    /// Allows the whole time again.
    fn renew_deadline(&mut self);

    /// Waits a little for things to mend, and takes up the latest map.
    fn pause(&mut self) -> impl Future<Output = ()>;
}

/// Where a later map has a node, if it has the same process at the same address, and up. Only then
/// can a session with the node go on under that map.
pub fn find_unchanged(node: &NodeInfo, later: &Map) -> Option<usize> {
    later.nodes.iter().position(|it| it.is_up && (it.id, &it.address) == (node.id, &node.address))
}
