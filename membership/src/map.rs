//! The map from keys to partitions, and from those to nodes.

use std::{fmt, time::Duration};

use arrayvec::ArrayVec;
use layouts::xxh3;
use serde::{Deserialize, Serialize};

/// The most copies that a cluster keeps of a key.
pub const MOST_REPLICAS: u8 = 3;
/// The most nodes that a partition has while it moves.
pub const MOST_HOLDERS: usize = 2 * MOST_REPLICAS as usize;

/// The identity of a node, which is new at each start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct NodeId(pub u64);

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// A node, as a map has it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeInfo {
    /// Its identity.
    pub id: NodeId,
    /// Where clients reach it.
    pub address: String,
    /// Its size, which is its weight.
    pub bytes: u64,
    /// One that is down stays in the map while it has the last copy of something.
    pub is_up: bool,
    /// It is to hold nothing.
    pub is_draining: bool,
    /// It is gone for good, and so are the keys that only it has.
    pub is_discarded: bool,
}

/// How far a partition has come since its nodes last changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    /// Its nodes may differ in any key. Writes reach its joiners, and reads pass them by.
    #[default]
    Changed,
    /// Its joiners have had every key once, and reads consult them too.
    Copied,
    /// It has no joiner, and a backup differs from the head only by being behind.
    Settled,
}

/// The nodes of one partition.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    /// Indices of the map's nodes: the head, the other members, and then the joiners.
    pub holders: ArrayVec<u16, MOST_HOLDERS>,
    /// How many have every acknowledged write. With none, its nodes are still being emptied for it.
    pub members: u8,
    /// What may be relied on.
    pub stage: Stage,
}

impl Placement {
    /// Those that have every acknowledged write, the head first.
    pub fn members(&self) -> &[u16] {
        &self.holders[..self.members.into()]
    }

    /// Those that are being given it.
    pub fn joiners(&self) -> &[u16] {
        &self.holders[self.members.into()..]
    }
}

/// All that clients and nodes must agree on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Map {
    /// One more whenever a placement changes, or a node comes or goes.
    pub number: u64,
    /// How many copies it aims at.
    pub replicas: u8,
    /// For the hashes of keys and nodes.
    pub seed: u64,
    /// How long a client that has read it may rely on it, in microseconds.
    pub lease_micros: u64,
    /// It is about to be replaced, and reading it gives no lease.
    pub has_notice: bool,
    /// Whether its nodes evict. The first to join decides.
    pub evicts: Option<bool>,
    /// A node had no room for a copy, so nothing is moved for now.
    pub is_crowded: bool,
    /// Its nodes.
    pub nodes: Vec<NodeInfo>,
    /// For each partition.
    pub placements: Vec<Placement>,
    /// A key that has a `{tag}` is placed by that alone. The format of the map's record says so.
    #[serde(skip)]
    pub has_hash_tags: bool,
}

/// What lies between a key's first `{` and the next `}`, unless that is nothing. Redis Cluster has the same rule.
fn hash_tag(key: &[u8]) -> Option<&[u8]> {
    let rest = &key[key.iter().position(|&it| it == b'{')? + 1..];
    Some(&rest[..rest.iter().position(|&it| it == b'}')?]).filter(|it| !it.is_empty())
}

impl Map {
    /// With this many, the fullest of 8 equal nodes has about 4% more than the mean.
    pub const PARTITIONS: usize = 8192;
    /// The lease of a new cluster. A failover waits for this long.
    pub const LEASE: Duration = Duration::from_millis(750);

    /// A map with no nodes.
    pub fn new(number: u64, replicas: u8, partitions: usize, seed: u64, lease: Duration) -> Self {
        Self {
            number,
            replicas,
            seed,
            lease_micros: lease.as_micros() as u64,
            has_notice: false,
            evicts: None,
            is_crowded: false,
            nodes: Vec::new(),
            placements: vec![Placement::default(); partitions],
            has_hash_tags: false,
        }
    }

    /// The partition of a key.
    pub fn partition(&self, key: &[u8]) -> usize {
        let tag = self.has_hash_tags.then(|| hash_tag(key)).flatten();
        let hash = u128::from(xxh3::hash_key(tag.unwrap_or(key), self.seed));
        ((hash * self.placements.len() as u128) >> 64) as usize
    }

    /// One of a placement's holders.
    pub fn node(&self, holder: u16) -> &NodeInfo {
        &self.nodes[usize::from(holder)]
    }

    /// The index of a node.
    pub fn find(&self, id: NodeId) -> Option<u16> {
        self.nodes.iter().position(|it| it.id == id).map(|it| it as u16)
    }

    /// Whether all that have a partition's keys are down.
    pub fn is_lost(&self, placement: &Placement) -> bool {
        placement.members().first().is_some_and(|&head| !self.node(head).is_up)
    }

    /// Whether every partition is where it will stay, with its copies in step.
    pub fn is_settled(&self) -> bool {
        self.placements.iter().all(|it| it.stage == Stage::Settled)
    }

    /// Whether a read of a partition may pass its head by.
    pub fn reads_backups(&self, placement: &Placement) -> bool {
        placement.stage == Stage::Settled && !self.evicts()
    }

    /// Whether a key may vanish, so that losing every copy of it is no error.
    pub fn evicts(&self) -> bool {
        self.evicts == Some(true)
    }

    /// How long a client may rely on it, from the moment at which etcd was asked for it.
    pub fn lease(&self) -> Option<Duration> {
        (!self.has_notice).then(|| self.term())
    }

    /// The length of a lease, whether or not it grants any now.
    pub fn term(&self) -> Duration {
        Duration::from_micros(self.lease_micros)
    }

    /// How often a lease is renewed.
    pub fn renewal_pause(&self) -> Duration {
        self.term() / 3
    }

    /// Whether some partition has only nodes that are down.
    pub fn has_loss(&self) -> bool {
        self.nodes.iter().any(|it| !it.is_up) && self.placements.iter().any(|it| self.is_lost(it))
    }

    /// Whether a map that was read can be used without a panic.
    pub(crate) fn is_sound(&self) -> bool {
        let is_sound = |it: &Placement| {
            it.members <= self.replicas
                && it
                    .holders
                    .len()
                    .checked_sub(it.members.into())
                    .is_some_and(|it| it <= self.replicas.into())
                && it.holders.iter().enumerate().all(|(at, node)| {
                    usize::from(*node) < self.nodes.len() && !it.holders[..at].contains(node)
                })
        };
        (1..=MOST_REPLICAS).contains(&self.replicas)
            && !self.placements.is_empty()
            && self.placements.iter().all(is_sound)
    }
}
