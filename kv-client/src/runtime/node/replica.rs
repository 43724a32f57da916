//! What a cluster asks of the client of one node. Its calls go to several nodes, and so must never
//! wait long for one.

use fabric::Deadline;
use layouts::control::ToNode;

use super::{NodeClient, POLL_PAUSE};
use crate::runtime::{Checkout, PooledLane};

impl NodeClient {
    /// A call that comes back keeps its place in the line for lanes, by the age of its deadline.
    pub fn check_out_briefly(&self, mut call: Deadline) -> Option<Checkout<'_, PooledLane>> {
        let wait = || {
            let deadline = &mut Deadline::after(POLL_PAUSE);
            self.pool.await_idle(deadline, call.spent(), &|| self.add_lanes(1), &|| false)
        };
        self.pool.take_idle().or_else(wait)
    }

    /// Whether the node lets a session go from one map to the next.
    pub fn can_change_maps(&self) -> bool {
        self.connection().stream.version().has(&ToNode::LeftMap)
    }

    /// The latest map that its session began under, or has asked to enter.
    pub fn requested_map(&self) -> Option<u64> {
        self.connection().session.control().map.requested()
    }

    /// Has its session's caches use no more than this.
    pub fn resize_cache(&self, bytes: usize) {
        self.connection().session.caches.as_ref().inspect(|it| it.resize(bytes));
    }

    /// Ends the session, and so every wait on its lanes.
    pub fn abort(&self, reason: &str) {
        self.connection().abort(reason);
    }
}
