//! What a cluster asks of the client of one node. Its calls go to several nodes, and so must never
//! wait long for one.

use fabric::Deadline;
use layouts::control::ToNode;

use super::{NodeClient, POLL_PAUSE};
use crate::{
    Error,
    runtime::{Checkout, PooledLane},
};

impl NodeClient {
    pub fn check_out_briefly(&self) -> Option<Checkout<'_, PooledLane>> {
        self.pool.take_idle().or_else(|| Some(self.await_lane(POLL_PAUSE)?.0))
    }

    /// Gives a lane of a live session to each idle entry that has none.
    pub fn refill(&self) -> Result<(), Error> {
        let vacant = || {
            let is_vacant =
                |it: &Checkout<'_, PooledLane>| it.as_ref().is_none_or(|it| !it.is_live());
            self.pool.idle().find(is_vacant)
        };
        while vacant().map(|mut entry| entry.take()).is_some() {
            let Some(lane) = self.try_reopen(&mut Deadline::after(self.options().timeout))? else {
                std::thread::sleep(POLL_PAUSE);
                continue;
            };
            // Calls take a vacant entry only for as long as it takes to see that it is.
            if let Some(mut entry) = (0..100).find_map(|_| {
                vacant().or_else(|| {
                    std::thread::sleep(POLL_PAUSE / 10);
                    None
                })
            }) {
                *entry = Some(lane);
            }
        }
        Ok(())
    }

    /// Whether the node lets a session go from one map to the next.
    pub fn can_change_maps(&self) -> bool {
        self.connection().stream.version().has(&ToNode::LeftMap)
    }

    /// The latest map that its session began under, or has asked to enter.
    pub fn requested_map(&self) -> Option<u64> {
        self.connection().session.control().map.requested()
    }

    /// Has its session's address cache use no more than this.
    pub fn resize_cache(&self, bytes: usize) {
        self.connection().session.addresses.as_ref().inspect(|it| it.resize(bytes));
    }

    /// Ends the session, and so every wait on its lanes.
    pub fn abort(&self, reason: &str) {
        self.connection().abort(reason);
    }
}
