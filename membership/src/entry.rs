//! How a node that has just started enters its cluster (R6).
//!
//! Each start has a new identity. A store takes the place of its last node only while the map still
//! has that node, and renames the node in doing so. So of a store and all its copies, one at most
//! takes the place, and the others join as new nodes do: nothing that they hold is believed.

use std::collections::BTreeSet;

use fabric::hooks::{Mistake, planted, reached};
use layouts::region::{Lineage, Partitions};

use crate::{Map, NodeId, NodeInfo, Placement, Registration, Stage};

const _: () = assert!(Map::PARTITIONS <= Partitions::CAPACITY);

/// A node that has yet to enter.
#[derive(Clone, Copy, Debug)]
pub struct Candidate<'a> {
    /// What it will register.
    pub own: &'a Registration,
    /// What its store records.
    pub lineage: &'a Lineage,
    /// The partitions of its store's keys, once it has [listed](Self::needs_keys) those.
    pub listed: Option<&'a Partitions>,
    /// The identity of a store whose out-of-date keys the operator has chosen to serve.
    pub accepted: Option<NodeId>,
}

/// The steps of entering, in order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// What to record in the store first. It names both the old identity and the new one, since the
    /// node may die without learning whether the next step was taken.
    pub pending: Lineage,
    /// What to publish, in one transaction with the registration, if the map must change.
    pub map: Option<Map>,
    /// What to record once that has succeeded.
    pub entered: Lineage,
}

/// Why a node stays out, with its store untouched.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Obstacle {
    /// The store's keys are another cluster's.
    #[error(
        "its store belongs to another cluster of this name, in another etcd or from before this \
         one was made; check --etcd. To wipe the store and join empty, start the node without \
         its region's file (on devdax, zero the first 4 KiB)"
    )]
    OtherCluster,
    /// The store's last node is registered at this other address.
    #[error("its store's last node is still registered, at {0:?}; stop that node if it runs")]
    StillRegistered(String),
    /// The store may be a copy, and so leaves to the other replicas whatever they have.
    #[error("its store may be an old copy, so the other replicas take over first")]
    Unproven,
    /// The store names a successor that the map lacks. That node's transaction may still land, and
    /// then only this name leads to the store's place. To publish the unchanged map makes the
    /// transaction fail, after which the node forgets the successor.
    #[error("an earlier start on its store may still enter the cluster")]
    Undecided,
    /// Joining would delete keys that no node which is up has.
    #[error(
        "its store is out of date, but has keys of {partitions} partitions whose up-to-date \
         copies are all down, at {addresses:?}. Start those nodes on their own regions. If those \
         are gone, either restart this node with `--accept-stale {store}`, which serves its older \
         values and undoes any later write, or give the keys up with `kv cluster drain NODE --discard`"
    )]
    OnlyCopy {
        /// The identity by which the operator accepts the store.
        store: NodeId,
        /// How many partitions are at stake.
        partitions: usize,
        /// Where their members were.
        addresses: Vec<String>,
    },
}

impl Map {
    /// Fails if a store belongs to another cluster.
    pub fn check_store(&self, lineage: &Lineage) -> Result<(), Obstacle> {
        let is_own = match lineage.cluster_seed {
            // Only a release that records no seed can have moved the store to this cluster.
            _ if !lineage.is_proven && self.find(NodeId(lineage.identity)).is_some() => true,
            Some(seed) => seed == self.seed,
            // The store is empty.
            None if lineage.is_proven => true,
            // The store is from that release, and the map may have dropped it. It cannot have been in
            // a cluster that no node has joined, or that was made after the store was last served. A
            // map's number counts up from the millisecond at which its cluster was made.
            None => self.evicts.is_some() && self.number <= lineage.last_served.0 / 1000,
        };
        is_own.then_some(()).ok_or(Obstacle::OtherCluster)
    }

    /// The partitions that a node is a member of.
    pub fn partitions_of(&self, id: NodeId) -> Partitions {
        let node = self.find(id);
        let is_member = |it: &Placement| node.is_some_and(|node| it.members().contains(&node));
        (0..self.placements.len()).filter(|&it| is_member(&self.placements[it])).collect()
    }
}

impl Candidate<'_> {
    /// Whether a registration was left at its address by a node whose place it cannot simply take.
    /// It removes such a one before it answers any client, or others would take that node as alive.
    pub fn displaces(&self, other: &Registration) -> bool {
        other.address == self.own.address
            && !(self.lineage.is_proven && self.identities().any(|it| it == other.id))
    }

    /// Whether [`Self::entry`] depends on which of the other nodes answer.
    pub fn needs_witnesses(&self, map: &Map) -> bool {
        self.predecessor(map).is_none() && self.unwitnessed(map, &[]).next().is_some()
    }

    /// Whether it must list its keys to learn if it has any of a lost partition. Release 0.1 records
    /// no partitions, so until then an unproven store is taken to have keys of all.
    pub fn needs_keys(&self, map: &Map) -> bool {
        self.is_unlisted()
            && self.predecessor(map).is_none()
            && self.unwitnessed(map, &[]).any(|it| map.is_lost(&map.placements[it]))
    }

    fn is_unlisted(&self) -> bool {
        !self.lineage.is_proven && self.listed.is_none()
    }

    /// How to enter under a map. `witnesses` are the other nodes that have answered since this one
    /// started, and were still registered afterwards. A registration alone may be that of a node
    /// which was killed within its lease.
    pub fn entry(
        &self,
        map: &Map,
        registrations: &[Registration],
        witnesses: &[NodeId],
    ) -> Result<Entry, Obstacle> {
        map.check_store(self.lineage)?;
        let (identity, next) = match self.predecessor(map) {
            // An earlier attempt succeeded, but its answer was lost.
            _ if map.find(self.own.id).is_some() => (self.lineage.identity, None),
            Some(index) => (map.node(index).id.0, Some(self.succeed(map, index, registrations)?)),
            None => (self.lineage.identity, self.join(map, witnesses)?),
        };
        let (own, cluster_seed) = (self.own.id.0, Some(map.seed));
        if self.lineage.successor.is_some_and(|it| it != own && map.find(NodeId(it)).is_none()) {
            return Err(Obstacle::Undecided);
        }
        let pending =
            Lineage { identity, successor: Some(own), cluster_seed, ..self.lineage.clone() };
        let entered =
            Lineage { identity: own, successor: None, is_proven: true, ..pending.clone() };
        Ok(Entry { pending, map: next, entered })
    }

    fn identities(&self) -> impl Iterator<Item = NodeId> {
        self.lineage.successor.into_iter().chain([self.lineage.identity]).map(NodeId)
    }

    /// The store's last node, if the map still has it.
    fn predecessor(&self, map: &Map) -> Option<u16> {
        if planted(Mistake::SucceedByAddress) && self.lineage.cluster_seed.is_some() {
            return (0..)
                .zip(&map.nodes)
                .find(|it| it.1.address == self.own.address)
                .map(|it| it.0);
        }
        self.identities().find_map(|it| map.find(it))
    }

    /// The map with this node in place of its predecessor. No placement changes, so a lease on the
    /// old map stays true, and no notice is needed.
    fn succeed(
        &self,
        map: &Map,
        index: u16,
        registrations: &[Registration],
    ) -> Result<Map, Obstacle> {
        let id = map.node(index).id;
        if let Some(it) =
            registrations.iter().find(|it| it.id == id && it.address != self.own.address)
        {
            reached("a store's last node was registered elsewhere");
            return Err(Obstacle::StillRegistered(it.address.clone()));
        }
        // A member that is registered may be up, whether or not it has answered a probe.
        let others = Vec::from_iter(registrations.iter().map(|it| it.id).filter(|&it| it != id));
        let is_shared =
            |it: &Placement| it.members().contains(&index) && has_member(map, it, &others);
        if !self.lineage.is_proven && map.placements.iter().any(is_shared) {
            reached("an unproven store gave way to the other replicas");
            return Err(Obstacle::Unproven);
        }
        reached("a store took the place of its last node");
        let mut next = Map { number: map.number + 1, ..map.clone() };
        next.nodes[usize::from(index)].id = self.own.id;
        Ok(next)
    }

    /// A new node deletes the keys that it does not hold, so it first makes sure that others have
    /// them. Returns a map only if the operator has accepted this store's keys in their place.
    fn join(&self, map: &Map, witnesses: &[NodeId]) -> Result<Option<Map>, Obstacle> {
        let at_stake = Vec::from_iter(self.unwitnessed(map, witnesses));
        let (store, placements) =
            (NodeId(self.lineage.identity), at_stake.iter().map(|&it| &map.placements[it]));
        if at_stake.is_empty() {
            return Ok(None);
        } else if self.accepted != Some(store)
            || self.is_unlisted()
            || !placements.clone().all(|it| map.is_lost(it))
        {
            reached("an old store had the only copy of a partition");
            let members = placements.flat_map(Placement::members);
            let addresses = BTreeSet::from_iter(members.map(|&it| map.node(it).address.clone()));
            let (partitions, addresses) = (at_stake.len(), addresses.into_iter().collect());
            return Err(Obstacle::OnlyCopy { store, partitions, addresses });
        }
        let mut next = Map { number: map.number + 1, ..map.clone() };
        let holders = [next.nodes.len() as u16].into_iter().collect();
        let placement = Placement { holders, members: 1, stage: Stage::Changed };
        at_stake.into_iter().for_each(|it| next.placements[it] = placement.clone());
        // It enters as the partitions' lost member, which the next map then brings back.
        next.nodes.push(NodeInfo {
            id: self.own.id,
            address: self.own.address.clone(),
            bytes: self.own.bytes,
            is_up: false,
            is_draining: false,
            is_discarded: false,
        });
        Ok(Some(next))
    }

    /// The partitions that the store has keys of, and that are neither with a witness nor given up.
    fn unwitnessed(&self, map: &Map, witnesses: &[NodeId]) -> impl Iterator<Item = usize> {
        (0..map.placements.len()).filter(move |&partition| {
            let placement = &map.placements[partition];
            let members = || placement.members().iter().map(|&it| map.node(it));
            let may_have_held = || {
                self.listed.is_none_or(|it| it.contains(partition))
                    || members().any(|it| it.address == self.own.address)
            };
            let has_keys = self.lineage.partitions.contains(partition)
                || !self.lineage.is_proven && may_have_held();
            has_keys
                && !map.evicts()
                && !members().all(|it| it.is_discarded)
                && !has_member(map, placement, witnesses)
        })
    }
}

fn has_member(map: &Map, placement: &Placement, among: &[NodeId]) -> bool {
    placement.members().iter().any(|&it| among.contains(&map.node(it).id))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::tests::{new, nodes, settle};

    /// A cluster of three, the store of node 0, and a new start at that node's address.
    fn cluster(replicas: u8) -> (Map, Vec<Registration>, Lineage, Registration) {
        let mut all = nodes(&[1 << 30; 3]);
        let map = settle(new(replicas, 7), &mut all);
        let partitions = map.partitions_of(NodeId(0));
        let lineage = Lineage { cluster_seed: Some(7), partitions, ..Lineage::new(0) };
        let own = Registration { id: NodeId(10), ..all[0].clone() };
        (map, all, lineage, own)
    }

    const OTHERS: [NodeId; 2] = [NodeId(1), NodeId(2)];

    #[test]
    fn of_two_copies_one_takes_the_place_even_if_it_dies_before_it_records_that() {
        let (map, all, lineage, own) = cluster(2);
        let first = Candidate { own: &own, lineage: &lineage, listed: None, accepted: None };
        let Entry { pending, map: renamed, .. } = first.entry(&map, &all, &[]).unwrap();
        let renamed = renamed.unwrap();
        assert_eq!(renamed.partitions_of(own.id), lineage.partitions);

        let own = &Registration { id: NodeId(11), ..own.clone() };
        assert_eq!(Candidate { own, ..first }.entry(&renamed, &all, &OTHERS).unwrap().map, None);
        let again = Candidate { own, lineage: &pending, ..first }.entry(&renamed, &all, &[]);
        assert_eq!(again.unwrap().map.unwrap().partitions_of(own.id), lineage.partitions);
    }

    #[test]
    fn a_store_keeps_the_name_of_a_successor_whose_transaction_may_still_land() {
        let (map, all, lineage, own) = cluster(1);
        let first = Candidate { own: &own, lineage: &lineage, listed: None, accepted: None };
        let entry = first.entry(&map, &all, &[]).unwrap();
        let retry = Candidate { lineage: &entry.pending, ..first };
        assert_eq!(retry.entry(&map, &all, &[]).as_ref(), Ok(&entry));
        let own = &Registration { id: NodeId(11), ..own.clone() };
        assert_eq!(Candidate { own, ..retry }.entry(&map, &all, &[]), Err(Obstacle::Undecided));
    }

    #[test]
    fn a_released_store_that_the_map_has_dropped_keeps_the_keys_of_lost_partitions() {
        let (map, mut all, Lineage { partitions: held, .. }, own) = cluster(2);
        let lineage = &Lineage {
            is_proven: false,
            last_served: layouts::Moment(u64::MAX),
            ..Lineage::new(0)
        };
        let unlisted = Candidate { own: &own, lineage, listed: None, accepted: Some(NodeId(0)) };
        let dropped = settle(map, &mut all[1..]);
        assert!(!unlisted.needs_keys(&dropped));
        assert_eq!(unlisted.entry(&dropped, &all[1..], &OTHERS).unwrap().map, None);

        let lost = settle(dropped, &mut []);
        assert!(unlisted.needs_keys(&lost));
        assert!(matches!(unlisted.entry(&lost, &[], &[]), Err(Obstacle::OnlyCopy { .. })));
        let listed = Candidate { listed: Some(&held), ..unlisted };
        assert_eq!(listed.entry(&lost, &[], &[]).unwrap().map.unwrap().partitions_of(own.id), held);
    }

    #[test]
    fn an_unproven_store_keeps_only_what_no_living_replica_has() {
        let (map, mut all, lineage, own) = cluster(2);
        let lineage = &Lineage { is_proven: false, ..lineage };
        let candidate = Candidate { own: &own, lineage, listed: None, accepted: None };
        // The others are registered, and none has answered a probe.
        assert_eq!(candidate.entry(&map, &all, &[]), Err(Obstacle::Unproven));
        let map = settle(map, &mut all[1..2]);
        let next = candidate.entry(&map, &all[1..2], &OTHERS[..1]).unwrap().map.unwrap();
        assert_eq!(next.partitions_of(own.id), map.partitions_of(NodeId(0)));
    }

    #[test]
    fn the_only_copy_waits_until_it_is_accepted_by_name_or_its_keys_are_given_up() {
        let (whole, mut all, lineage, own) = cluster(1);
        let lineage = &Lineage { identity: 99, ..lineage };
        let mut lost = settle(whole.clone(), &mut all[1..]);
        let entry = |map: &Map, accepted: Option<u64>| {
            let accepted = accepted.map(NodeId);
            Candidate { own: &own, lineage, listed: None, accepted }.entry(map, &[], &OTHERS)
        };
        for (map, accepted) in [(&lost, None), (&lost, Some(98)), (&whole, Some(99))] {
            assert!(matches!(entry(map, accepted), Err(Obstacle::OnlyCopy { .. })));
        }
        let next = entry(&lost, Some(99)).unwrap().map.unwrap();
        assert!(next.is_sound() && next.partitions_of(own.id) == lineage.partitions);
        lost.drain(&own.address, true).unwrap();
        assert_eq!(entry(&lost, None).unwrap().map, None);
    }

    #[test]
    fn a_store_is_refused_by_a_cluster_with_another_seed_or_one_that_it_cannot_have_been_in() {
        let (map, _, lineage, _) = cluster(2);
        let released =
            Lineage { is_proven: false, last_served: layouts::Moment(500_000), ..Lineage::new(99) };
        for (map, lineage, is_own) in [
            (&map, &lineage, true),
            (&Map { seed: 8, ..map.clone() }, &lineage, false),
            (&map, &released, true),
            (&new(2, 8), &released, false),
            (&Map { number: 501, ..map.clone() }, &released, false),
            (&new(2, 8), &Lineage::new(99), true),
        ] {
            assert_eq!(map.check_store(lineage).is_ok(), is_own);
        }
    }
}
