//! Runs work under one map of a cluster (R3).

use fabric::hooks::{Mistake, planted, reached};

use super::{lane::SessionLane, stop::Stop, worker::Worker};
use crate::{Error, state::MapHold};

impl<L: SessionLane> Worker<L> {
    /// Runs `work` if the session is under this map, and leaves a hold on the map in `hold`. With that
    /// hold, later work runs even after the node has called the map outdated.
    ///
    /// Otherwise it asks the node for the map, and fails without waiting for the answer. The caller
    /// may have holds at other nodes, whose changes of map would wait as long as the caller did.
    pub(crate) async fn under_map<T>(
        &mut self,
        map: u64,
        hold: &mut Option<MapHold>,
        work: impl AsyncFnOnce(&mut Self) -> Result<T, Stop>,
    ) -> Result<T, Stop> {
        let Some(granted) = self.session().control().map.hold(map, hold.as_ref()) else {
            return Err(self.request_map(map));
        };
        self.map_hold = Some(hold.insert(granted).clone());
        let result = work(self).await;
        // A batch that has timed out may still land, so its hold stays until the lane is tended.
        if self.inner.is_settled() || planted(Mistake::LeaveMapInFlight) {
            self.map_hold = None;
        }
        result
    }

    #[cold]
    fn request_map(&mut self, map: u64) -> Stop {
        reached("a call waited for its session to change maps");
        let request = self.session().control().map.request(map);
        if let Some(request) = request {
            self.session().send(request);
            self.lane().send_messages();
        }
        Error::not_applied("the cluster is changing its map").into()
    }
}
