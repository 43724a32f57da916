//! Publishes the next map when one is due.
//!
//! Any node may, and a watch shows a change to all of them at once. So that they do not all compute
//! the same map and send it to etcd, each first waits by its place among the registrations.

use std::time::{Duration, Instant};

use membership::{Error, Map, NodeId, Registration, Registry, Revision};

/// How long each node leaves to the one before it, and how many such turns there are.
const TURN: Duration = Duration::from_millis(100);
const MOST_TURNS: usize = 4;

/// A map, and when the node first saw that revision of it.
pub struct Sighting {
    pub revision: Revision,
    pub map: Map,
    pub since: Instant,
}

pub struct Publisher {
    /// The nodes that were up, at some moment after the map had this revision.
    pub registrations: Vec<Registration>,
    pub revision: Revision,
    /// When it first saw both as they are.
    since: Instant,
    /// The map's age when it last found no new map to be due.
    at_rest: Option<Duration>,
}

impl Publisher {
    pub fn new() -> Self {
        let (registrations, revision) = Default::default();
        Self { registrations, revision, since: Instant::now(), at_rest: None }
    }

    /// Takes the registrations that were read after a revision of the map.
    pub fn note(&mut self, revision: Revision, registrations: Vec<Registration>) {
        if (self.revision, &self.registrations) != (revision, &registrations) {
            *self = Self { registrations, revision, since: Instant::now(), at_rest: None };
        }
    }

    /// Says whether it tried to.
    pub fn publish(
        &mut self,
        registry: &mut Registry,
        Sighting { revision, map, since }: &Sighting,
        own: NodeId,
    ) -> Result<bool, Error> {
        let place = self.registrations.iter().position(|it| it.id == own).unwrap_or(0);
        let wait = TURN * place.min(MOST_TURNS) as u32;
        let age = since.elapsed().saturating_sub(wait);
        if self.since.elapsed() < wait || self.at_rest.is_some_and(|it| !map.ripens(it..=age)) {
            return Ok(false);
        }
        let Some(next) = map.next(&self.registrations, age) else {
            self.at_rest = Some(age);
            return Ok(false);
        };
        if registry.publish(*revision, &next)? && next.number != map.number {
            let nodes = next.nodes.iter().filter(|it| it.is_up).count();
            let settled = next.is_settled();
            tracing::info!(map = next.number, nodes, settled, "published a new map");
        }
        Ok(true)
    }
}
