//! A client's half of passing leases on: which node it asks, and what it makes of the answer.
//!
//! It stays with one node for as long as that confirms the map. After a **miss** it asks the next.
//! When a whole **round** of nodes has missed, the client reads etcd itself.

use std::{collections::BTreeSet, time::Duration};

use fabric::hooks::reached;
use layouts::{
    control::{MapNews, MapQuery},
    xxh3,
};

use crate::{Map, NodeId, NodeInfo, record::Record};

/// The most nodes in a round. If all that a client knows are gone, each may cost it a timeout.
const ROUND: usize = 3;

/// A client's choice among the nodes. It has no clock or socket.
#[derive(Debug)]
pub struct Follower {
    /// Gives each client its own order of the nodes, which spreads the clients over them.
    salt: u64,
    /// Where it is in that order.
    cursor: u64,
    /// In this round.
    misses: usize,
    /// The nodes that speak only wire protocol 1.
    old: BTreeSet<NodeId>,
}

/// Why a node was of no help.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Miss {
    /// It did not answer, or could not confirm the map.
    ForNow,
    /// It speaks only wire protocol 1.
    TooOld,
}

/// What a client learns from an answer.
#[derive(Debug)]
pub struct Update {
    /// A map that is newer than the one that it asked about.
    pub map: Option<Map>,
    /// The end of a lease on that map, or else on the one that it asked about.
    pub leased_until: Option<Duration>,
}

impl Map {
    /// What a client with this map asks a node.
    pub fn query(&self) -> MapQuery {
        MapQuery { seed: self.seed, number: self.number }
    }

    /// How long it waits for the answer. That is longer than a node holds a query, and leaves time to
    /// ask another node before the last lease ends.
    pub fn patience(&self) -> Duration {
        2 * self.renewal_pause()
    }

    /// Reads the answer to a query that was sent no earlier than `asked`. None if its map is unusable.
    pub fn update(&self, news: &MapNews, asked: Duration) -> Option<Update> {
        let is_later = |it: &Self| it.is_sound() && it.seed == self.seed && it.number > self.number;
        let map = match &news.record {
            Some(record) => Some(Map::from_record(record).filter(is_later)?),
            None => None,
        };
        map.as_ref().inspect(|_| reached("a client learned a map from a node"));
        let lease = news.lease_micros.map(|it| Duration::from_micros(it).min(2 * self.term()));
        Some(Update { map, leased_until: lease.map(|it| asked + it) })
    }
}

impl Follower {
    /// `salt` is random.
    pub fn new(salt: u64) -> Self {
        Self { salt, cursor: 0, misses: 0, old: BTreeSet::new() }
    }

    fn place(&self, node: NodeId) -> u64 {
        xxh3::hash_key(&node.0.to_le_bytes(), self.salt)
    }

    fn candidates<'a>(&self, map: &'a Map) -> impl Iterator<Item = &'a NodeInfo> {
        map.nodes.iter().filter(|it| it.is_up && !self.old.contains(&it.id))
    }

    /// Whether the map has a node that might help.
    pub fn has_candidates(&self, map: &Map) -> bool {
        self.candidates(map).next().is_some()
    }

    /// Whether some node speaks only wire protocol 1.
    pub fn knows_old_node(&self) -> bool {
        !self.old.is_empty()
    }

    /// The node to ask now. None at the end of a round: the client reads etcd, and pauses.
    pub fn next<'a>(&mut self, map: &'a Map) -> Option<&'a NodeInfo> {
        self.old.retain(|&it| map.find(it).is_some());
        if self.misses >= self.candidates(map).take(ROUND).count() {
            reached("no node could confirm the map for a client");
            self.misses = 0;
            return None;
        }
        self.candidates(map).min_by_key(|it| self.place(it.id).wrapping_sub(self.cursor))
    }

    /// Notes whether a node confirmed the map.
    pub fn note(&mut self, node: NodeId, result: Result<(), Miss>) {
        let Err(miss) = result else { return self.misses = 0 };
        self.misses += 1;
        self.cursor = self.place(node).wrapping_add(1);
        self.old.extend((miss == Miss::TooOld).then_some(node));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::tests::{nodes, settle};

    fn map(count: usize) -> Map {
        settle(Map::new(1, 1, 8, 7, Map::LEASE), &mut nodes(&vec![1 << 30; count]))
    }

    #[test]
    fn clients_spread_over_the_nodes_and_over_the_rest_when_one_misses() {
        let (map, mut counts) = (map(4), [0usize; 4]);
        for mut follower in (0..3000).map(Follower::new) {
            let first = follower.next(&map).unwrap().id;
            follower.note(first, if first == NodeId(0) { Err(Miss::ForNow) } else { Ok(()) });
            counts[follower.next(&map).unwrap().id.0 as usize] += 1;
        }
        assert!(counts[0] == 0 && counts[1..].iter().all(|it| it.abs_diff(1000) < 150));
    }

    #[test]
    fn rounds_reach_every_node_and_an_old_one_only_once() {
        let (map, mut follower, mut asked) = (map(7), Follower::new(1), Vec::new());
        for _ in 0..20 {
            let node = follower.next(&map).map(|it| it.id);
            node.inspect(|&it| follower.note(it, Err(Miss::TooOld)));
            asked.push(node);
        }
        assert_eq!(asked.iter().position(Option::is_none), Some(ROUND));
        assert!(asked.iter().flatten().count() == 7 && !follower.has_candidates(&map));
    }
}
