//! All that a node knows of its cluster: the number of the latest map.
//!
//! It never serves the sessions of two maps at once. So a call that has been through a node under
//! one map knows that no call has been through it under a later one.

use std::time::Duration;

use fabric::hooks::{Mistake, planted, reached};
use layouts::control::{Access, ToClient};

use super::machine::{Action, Node};

impl Node {
    /// Tells it of a map. Sessions of earlier ones get a moment to finish their writes and leave.
    pub fn learn_map(&mut self, map: u64) {
        if self.maps.latest >= Some(map) {
            return;
        }
        self.maps.latest = Some(map);
        for client in self.outdated() {
            self.maps.grace_ends.get_or_insert(self.now + self.lease / 8);
            self.actions.push(Action::Send(client, ToClient::Outdated));
        }
    }

    /// Says why a client with this map cannot have a session now, unless it can.
    pub fn check_map(&mut self, map: u64, access: Access) -> Result<(), &'static str> {
        self.maps.latest.ok_or("it has not yet read the cluster's map from etcd")?;
        // Whoever may write could do worse than name a map that there is not.
        if access == Access::Write {
            self.learn_map(map);
        }
        if self.maps.latest > Some(map) {
            reached("a node turned an old map away");
            return Err("it knows a newer map of the cluster than this client does");
        }
        let is_clear = self.outdated().is_empty() || planted(Mistake::AdmitBeforeFence);
        (self.maps.latest == Some(map) && is_clear).then_some(()).ok_or("it is changing maps")
    }

    fn outdated(&self) -> Vec<layouts::ClientId> {
        let is_outdated = |map: Option<u64>| map.is_some() && map < self.maps.latest;
        self.members.iter().filter(|(_, it)| is_outdated(it.map)).map(|(&id, _)| id).collect()
    }

    /// Returns how soon to come back.
    pub(super) fn enforce_map(&mut self) -> Duration {
        if self.maps.grace_ends.take_if(|it| *it <= self.now).is_some() {
            self.outdated().into_iter().for_each(|client| self.dismiss(client));
        }
        self.maps.grace_ends.map_or(Duration::MAX, |it| it - self.now)
    }
}
