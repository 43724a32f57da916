//! The map of its cluster that a session works under, and the session's way to the next (R3).
//!
//! The hazard: a verb of a call under one map lands after the node has let a call under the next map
//! through. The remedy: all work under a map has a [`MapHold`], which lasts until its last batch has
//! completed. The session tells the node that it has left the map only when no hold remains, and
//! gives holds on the next map only when the node has answered that every session has left.
//!
//! ```text
//! Serving ── Outdated ──> Draining ── last hold ends: LeftMap ──> Between ── EnteredMap ──> Serving
//! ```

use std::sync::Arc;

use fabric::hooks::reached;
#[cfg(feature = "cluster")]
use layouts::control::ToNode;

/// Keeps one session under the map with this number.
#[derive(Clone, Debug)]
pub struct MapHold(Arc<u64>);

#[derive(Debug)]
enum Phase {
    /// Any work under the map gets a hold.
    Serving(MapHold),
    /// The node has a newer map. Only a caller that has a hold gets another, to finish its write.
    Draining(MapHold),
    /// Under no map. A session with a node that is no part of a cluster stays so.
    Between,
}

#[derive(Debug)]
pub struct MapGate {
    phase: Phase,
    /// The latest map that the session began under, or has asked to enter.
    requested: Option<u64>,
}

impl MapGate {
    pub fn new(map: Option<u64>) -> Self {
        let phase = map.map_or(Phase::Between, |it| Phase::Serving(MapHold(it.into())));
        Self { phase, requested: map }
    }

    /// A hold on a map, if work under that map may run now. `earlier` is one that the caller has.
    #[cfg(feature = "cluster")]
    pub fn hold(&self, map: u64, earlier: Option<&MapHold>) -> Option<MapHold> {
        let hold = match &self.phase {
            Phase::Serving(hold) => hold,
            Phase::Draining(hold) if earlier.is_some_and(|it| Arc::ptr_eq(&it.0, &hold.0)) => {
                reached("a write went on under an outdated map");
                hold
            }
            _ => return None,
        };
        let is_right =
            *hold.0 == map || fabric::hooks::planted(fabric::hooks::Mistake::WorkUnderAnotherMap);
        is_right.then(|| hold.clone())
    }

    /// The request to enter a map, unless that map or a later one has been requested.
    #[cfg(feature = "cluster")]
    pub fn request(&mut self, map: u64) -> Option<ToNode> {
        (self.requested < Some(map)).then(|| ToNode::EnterMap(*self.requested.insert(map)))
    }

    #[cfg(feature = "cluster")]
    pub fn requested(&self) -> Option<u64> {
        self.requested
    }

    /// The node has a newer map.
    pub fn begin_draining(&mut self) {
        if let Phase::Serving(hold) = &self.phase {
            self.phase = Phase::Draining(hold.clone());
        }
    }

    pub fn is_draining(&self) -> bool {
        matches!(self.phase, Phase::Draining(_))
    }

    /// Leaves an outdated map if no hold on it remains. Says whether the node must now be told.
    pub fn try_leave(&mut self) -> bool {
        let Phase::Draining(hold) = &mut self.phase else { return false };
        // `get_mut` synchronizes with the drop of each hold, so the caller then sees the end of a
        // session that a lane ended before it dropped its hold.
        if Arc::get_mut(&mut hold.0).is_none() {
            reached("a call kept its session under an outdated map");
            return false;
        }
        self.phase = Phase::Between;
        true
    }

    /// Takes the node's answer. Says whether a correct node could have sent it.
    pub fn enter(&mut self, map: u64) -> bool {
        let is_due = matches!(self.phase, Phase::Between) && Some(map) <= self.requested;
        if is_due {
            reached("a session went on under another map");
            self.phase = Phase::Serving(MapHold(map.into()));
        }
        is_due
    }
}

#[cfg(all(test, feature = "cluster"))]
mod tests {
    use super::*;

    #[test]
    fn an_outdated_map_serves_only_those_who_hold_it_and_is_left_with_the_last() {
        let mut gate = MapGate::new(Some(1));
        let (hold, foreign) = (gate.hold(1, None), MapGate::new(Some(1)).hold(1, None));
        gate.begin_draining();
        assert!(gate.hold(1, None).is_none() && gate.hold(1, foreign.as_ref()).is_none());
        assert!(gate.hold(1, hold.as_ref()).is_some() && !gate.try_leave());
        assert_eq!((gate.request(2), gate.request(2)), (Some(ToNode::EnterMap(2)), None));
        assert!(!gate.enter(2));
        drop(hold);
        assert!(gate.try_leave() && !gate.try_leave());
        assert!(!gate.enter(3) && gate.enter(2));
        assert!(gate.hold(1, None).is_none() && gate.hold(2, None).is_some());
    }
}
