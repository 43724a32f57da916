//! All that a node knows of its cluster: the number of the latest map.
//!
//! It never serves the sessions of two maps at once. So a call that has been through a node under
//! one map knows that no call has been through it under a later one (R3). A session gets from one
//! map to the next by leaving the first, and is let into the second when all have left or are fenced.

use std::time::Duration;

use fabric::hooks::{Mistake, planted, reached};
use layouts::{
    ClientId,
    control::{Access, ToClient},
};

use super::machine::{Action, Node};

impl Node {
    /// Tells it of a map. Sessions of earlier ones get a moment to finish their writes and leave.
    pub fn learn_map(&mut self, map: u64) {
        if self.maps.latest >= Some(map) {
            return;
        }
        // The last change may have ended since the last step, and its grace must not cut this one short.
        if self.outdated().is_empty() {
            self.maps.grace_ends = None;
        }
        (self.maps.latest, self.maps.is_changing) = (Some(map), true);
        for client in self.outdated() {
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

    /// Takes a session's request to go on under a map. As in [`Self::check_map`], only a client that
    /// may write is believed that the map exists.
    pub(super) fn request_map(&mut self, client: ClientId, map: u64, may_write: bool) {
        if may_write {
            self.learn_map(map);
        }
        self.maps.entering.insert(client, map);
    }

    fn outdated(&self) -> Vec<ClientId> {
        let is_outdated = |map: Option<u64>| map.is_some() && map < self.maps.latest;
        self.members.iter().filter(|(_, it)| is_outdated(it.map)).map(|(&id, _)| id).collect()
    }

    /// Returns how soon to come back.
    pub(super) fn enforce_map(&mut self) -> Duration {
        if self.maps.is_changing {
            self.fence_late_sessions();
        }
        if !self.maps.entering.is_empty()
            && (!self.maps.is_changing || planted(Mistake::EnterBeforeOthersLeave))
        {
            self.answer_entering();
        }
        // A stop of the node can pass for one sleep, so sleeps are short during the grace.
        let left = self.maps.grace_ends.filter(|&it| it > self.now).map(|it| it - self.now);
        left.map_or(Duration::MAX, |it| it.min(self.lease / 32))
    }

    /// The grace begins here, in a step. Between steps `now` is as old as the node's last sleep was
    /// long, so a grace that began in [`Self::learn_map`] could be over before any client was told.
    fn fence_late_sessions(&mut self) {
        let outdated = self.outdated();
        if outdated.is_empty() {
            (self.maps.is_changing, self.maps.grace_ends) = (false, None);
        } else if *self.maps.grace_ends.get_or_insert(self.now + self.lease / 8) <= self.now {
            reached("a session was too late to leave its map");
            outdated.into_iter().for_each(|client| self.dismiss_late(client, "leave its map"));
        }
    }

    /// Lets sessions into the latest map. A request for an earlier one gets no answer: its client
    /// asks again when it has the latest map. A request for a later one waits until the node has that map.
    fn answer_entering(&mut self) {
        self.maps.entering.retain(|&client, &mut map| {
            let Some(member) = self.members.get_mut(&client).filter(|it| !it.is_leaving) else {
                return false;
            };
            if Some(map) == self.maps.latest && member.map.is_none() {
                member.map = Some(map);
                self.actions.push(Action::Send(client, ToClient::EnteredMap(map)));
            }
            Some(map) >= self.maps.latest && member.map != Some(map)
        });
    }
}
