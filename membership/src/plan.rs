//! From a map and the nodes that are up, the next map.
//!
//! A node becomes a member only after every holder has gone through its own keys under a map in
//! which all calls consult that node. A member leaves only if another stays.

use std::{ops::RangeInclusive, time::Duration};

use fabric::hooks::{Mistake, planted, reached};
use serde::{Deserialize, Serialize};

use crate::{Error, Map, NodeId, NodeInfo, Placement, Stage, rendezvous::Ranking};

/// After this long, a crowded cluster tries again.
const CROWDED_PAUSE: Duration = Duration::from_secs(600);

/// What a node that is up says of itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Registration {
    /// Its identity.
    pub id: NodeId,
    /// Where clients reach it.
    pub address: String,
    /// Its size.
    pub bytes: u64,
    /// Whether it evicts.
    pub evicts: bool,
    /// The map under which it last went through its keys, and how that ended.
    pub progress: Option<(u64, Progress)>,
}

/// How a node's pass through its keys ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Progress {
    /// Each is equal on all its holders, and it has none that it should not.
    Done,
    /// The same, but for these partitions, in order: a member has no room for a write that the head has.
    Stuck(Vec<u32>),
    /// A joiner had no room.
    Crowded,
    /// It will try again.
    Failed(String),
}

impl Registration {
    /// Whether its pass under a map ended so.
    pub fn reports(&self, map: u64, progress: &Progress) -> bool {
        self.progress.as_ref().is_some_and(|it| it.0 == map && it.1 == *progress)
    }

    /// If it has finished a pass under a map, the partitions that it could not bring in step.
    fn left_over(&self, map: u64) -> Option<&[u32]> {
        match self.progress.as_ref().filter(|it| it.0 == map)? {
            (_, Progress::Done) => Some(&[]),
            (_, Progress::Stuck(partitions)) => Some(partitions),
            _ => None,
        }
    }

    /// Whether it is sure to have nothing to do in a pass under this map.
    pub fn may_skip_pass(&self, map: &Map) -> bool {
        map.is_settled() && self.reports(map.number - 1, &Progress::Done)
    }
}

impl Map {
    /// What to publish in place of this map, which the caller first saw `age` ago.
    pub fn next(&self, registrations: &[Registration], age: Duration) -> Option<Self> {
        let (next, ends_leases) = self.successor(registrations, age);
        if next == (Self { has_notice: false, ..self.clone() }) {
            return self.has_notice.then_some(next);
        }
        if ends_leases && !planted(Mistake::SkipNotice) {
            if !self.has_notice {
                return Some(Self { has_notice: true, ..self.clone() });
            }
            (age >= self.notice()).then_some(())?;
        }
        Some(Self { number: self.number + 1, ..next })
    }

    /// How long a notice lasts. The margin is for clocks that run at different rates.
    fn notice(&self) -> Duration {
        self.term() + self.term() / 16
    }

    /// Whether [`Self::next`] may differ between two ages, with the same registrations.
    pub fn ripens(&self, ages: RangeInclusive<Duration>) -> bool {
        self.has_notice && ages.contains(&self.notice())
            || self.is_crowded && ages.contains(&CROWDED_PAUSE)
    }

    /// The node with this address or identity. One that came back empty is in the map twice, and
    /// `rank` then chooses.
    fn named<K: Ord>(&self, name: &str, rank: impl Fn(&NodeInfo) -> K) -> Result<u16, Error> {
        let is_named = |it: &NodeInfo| it.address == name || it.id.to_string() == name;
        let named = (0..).zip(&self.nodes).filter(|(_, it)| is_named(it));
        let best = named.max_by_key(|(_, it)| rank(it)).map(|it| it.0);
        best.ok_or_else(|| Error::Refused(format!("the cluster has no node {name:?}")))
    }

    /// Undoes [`Self::drain`], so that the node takes its share again. Keys that were already given
    /// up stay gone.
    pub fn undrain(&mut self, name: &str) -> Result<NodeId, Error> {
        let index = self.named(name, |it| (it.is_draining, it.is_up))?;
        let node = &mut self.nodes[usize::from(index)];
        // The node's room comes back, as if it had just been added.
        self.is_crowded &= !node.is_draining;
        (node.is_draining, node.is_discarded) = (false, false);
        Ok(node.id)
    }

    /// Marks the node with this address or identity as one to empty. If it is down and has the last
    /// copy of some keys, they must be given up with `discard`.
    pub fn drain(&mut self, name: &str, discard: bool) -> Result<NodeId, Error> {
        let index = self.named(name, |it| (it.is_up != discard, !it.is_draining))?;
        let node = self.node(index);
        let others = self.nodes.iter().filter(|it| it.is_up && !it.is_draining && it.id != node.id);
        let (others, replicas) = (others.count(), self.replicas);
        let why = if node.is_up && discard {
            "it is up, so drain it without --discard".to_owned()
        } else if node.is_up && others < replicas.into() {
            format!(
                "that would leave fewer nodes ({others}) than replicas ({replicas}); add a node first"
            )
        } else if !node.is_up
            && !discard
            && self.placements.iter().any(|it| it.holders.contains(&index))
        {
            "it is down, and has the last copy of some keys; start it again, or give them up with --discard".to_owned()
        } else {
            let node = &mut self.nodes[usize::from(index)];
            (node.is_draining, node.is_discarded) = (true, discard);
            return Ok(node.id);
        };
        Err(Error::Refused(format!("cannot drain {}: {why}", node.address)))
    }

    /// The map as it should be now, and whether a lease on this one would contradict it.
    fn successor(&self, registrations: &[Registration], age: Duration) -> (Self, bool) {
        let evicts = self.evicts.or(registrations.first().map(|it| it.evicts));
        let live: Vec<_> = registrations.iter().filter(|it| Some(it.evicts) == evicts).collect();
        let mut next =
            Self { evicts, has_notice: false, nodes: self.nodes_among(&live), ..self.clone() };
        let has_newcomer = next.nodes.len() > self.nodes.len();
        next.is_crowded &= !has_newcomer && age < CROWDED_PAUSE;
        next.is_crowded |= live.iter().any(|it| it.reports(self.number, &Progress::Crowded));
        let passes = live
            .iter()
            .filter(|it| self.was_up(self.find(it.id)))
            .map(|it| it.left_over(self.number));
        let left_over: Option<Vec<_>> = passes.collect();

        let (ranking, mut ends_leases) = (Ranking::new(&next), false);
        for (partition, old) in self.placements.iter().enumerate() {
            let is_clear = |stuck: &&[u32]| stuck.binary_search(&(partition as u32)).is_err();
            let is_reconciled = left_over.as_ref().is_some_and(|all| all.iter().all(is_clear));
            let (new, is_vacated) = self.place(old, &next, &ranking.of(partition), is_reconciled);
            let was_read_alone = !self.evicts() && old.stage == Stage::Settled && old.members > 1;
            ends_leases |= is_vacated || was_read_alone && new != *old;
            next.placements[partition] = new;
        }
        next.forget_idle_nodes(has_newcomer);
        (next, ends_leases)
    }

    fn was_up(&self, index: Option<u16>) -> bool {
        index.and_then(|it| self.nodes.get(usize::from(it))).is_some_and(|it| it.is_up)
    }

    /// Its nodes at the same indices, and then the new ones.
    fn nodes_among(&self, live: &[&Registration]) -> Vec<NodeInfo> {
        let mut nodes: Vec<_> =
            self.nodes.iter().map(|it| NodeInfo { is_up: false, ..it.clone() }).collect();
        for &&Registration { id, ref address, bytes, .. } in live {
            let (is_up, is_draining, is_discarded) = (true, false, false);
            let new =
                NodeInfo { id, address: address.clone(), bytes, is_up, is_draining, is_discarded };
            match nodes.iter_mut().find(|it| it.id == id) {
                Some(old) => *old = NodeInfo { is_draining: old.is_draining, ..new },
                None => nodes.push(new),
            }
        }
        nodes
    }

    /// A partition's next placement, and whether that gives its keys up.
    fn place(
        &self,
        old: &Placement,
        next: &Self,
        ranking: &[u16],
        is_reconciled: bool,
    ) -> (Placement, bool) {
        let up =
            |all: &[u16]| Vec::from_iter(all.iter().copied().filter(|&it| next.node(it).is_up));
        let (mut members, joiners) = (up(old.members()), up(old.joiners()));
        let is_vacated = members.is_empty() && old.members > 0;
        if is_vacated
            && !next.evicts()
            && !old.members().iter().all(|&it| next.node(it).is_discarded)
        {
            reached("a partition lost every member");
            let holders = old.members().iter().copied().collect();
            return (Placement { holders, members: old.members, stage: Stage::Changed }, false);
        }
        let may_hold = |it: &u16| !next.node(*it).is_draining || members.contains(it);
        let wanted: Vec<_> =
            ranking.iter().copied().filter(may_hold).take(self.replicas.into()).collect();
        let has_passed = is_reconciled && !is_vacated && !self.is_lost(old);
        if is_vacated && is_reconciled {
            // A node that has finished its pass has no key of a partition that it does not hold.
            let is_clean = |it: &u16| self.was_up(Some(*it)) && !old.holders.contains(it);
            members.extend(wanted.iter().copied().filter(is_clean));
        } else if has_passed && (old.members == 0 || old.stage == Stage::Copied) {
            members.extend(&joiners);
        }

        let mut holders: Vec<_> =
            ranking.iter().copied().filter(|it| members.contains(it)).collect();
        holders.truncate(self.replicas.into());
        let members = holders.len();
        if !next.is_crowded || members == 0 {
            holders.extend(wanted.iter().filter(|it| !holders.contains(it)).collect::<Vec<_>>());
        }
        let stage = match &holders[members..] {
            _ if members == 0 || is_vacated => Stage::Changed,
            [] if *old.holders == holders
                && (has_passed || old.stage == Stage::Settled)
                && old.joiners().is_empty() =>
            {
                Stage::Settled
            }
            [] => Stage::Changed,
            new if (has_passed || old.stage == Stage::Copied)
                && new.iter().all(|it| joiners.contains(it)) =>
            {
                Stage::Copied
            }
            _ => Stage::Changed,
        };
        (
            Placement { holders: holders.into_iter().collect(), members: members as u8, stage },
            is_vacated,
        )
    }

    /// One that was drained is remembered for a while, so that it stays so if it comes back.
    fn forget_idle_nodes(&mut self, drained_too: bool) {
        let mut is_kept: Vec<_> = self
            .nodes
            .iter()
            .map(|it| it.is_up || it.is_draining && !it.is_discarded && !drained_too)
            .collect();
        self.placements
            .iter()
            .flat_map(|it| &it.holders)
            .for_each(|&it| is_kept[usize::from(it)] = true);
        let indices: Vec<_> = (0..is_kept.len())
            .map(|at| is_kept[..at].iter().filter(|it| **it).count() as u16)
            .collect();
        self.placements
            .iter_mut()
            .flat_map(|it| &mut it.holders)
            .for_each(|it| *it = indices[usize::from(*it)]);
        let mut is_kept = is_kept.into_iter();
        self.nodes.retain(|_| is_kept.next() == Some(true));
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub fn nodes(sizes: &[u64]) -> Vec<Registration> {
        let node = |(id, &bytes)| Registration {
            id: NodeId(id),
            address: format!("10.0.0.{id}:7420"),
            bytes,
            evicts: false,
            progress: None,
        };
        (0..).zip(sizes).map(node).collect()
    }

    /// The last map, once every node has done all that is asked of it.
    pub fn settle(mut map: Map, nodes: &mut [Registration]) -> Map {
        for _ in 0..20 {
            nodes.iter_mut().for_each(|it| it.progress = Some((map.number, Progress::Done)));
            let Some(next) = map.next(nodes, Duration::from_secs(1)) else { return map };
            assert!(next.is_sound());
            map = next;
        }
        panic!("the map never comes to rest");
    }

    pub fn new(replicas: u8, seed: u64) -> Map {
        Map::new(1, replicas, Map::PARTITIONS, seed, Map::LEASE)
    }

    fn held(map: &Map, id: u64) -> Vec<usize> {
        let holds = |it: &Placement| it.holders.iter().any(|&it| map.node(it).id == NodeId(id));
        (0..map.placements.len()).filter(|&it| holds(&map.placements[it])).collect()
    }

    #[test]
    fn of_eight_equal_nodes_the_fullest_is_within_15_percent_and_a_double_one_gets_double() {
        for (replicas, seed) in (1..=3).cycle().zip(0..12) {
            let map = settle(new(replicas, seed), &mut nodes(&[1 << 30; 8]));
            let fullest = (0..8).map(|id| held(&map, id).len()).max().unwrap();
            assert!(map.is_settled() && fullest * 100 <= 1024 * usize::from(replicas) * 115);
        }
        let map = settle(new(1, 0), &mut nodes(&[1 << 30, 1 << 30, 2 << 30]));
        assert!(held(&map, 2).len().abs_diff(4096) < 200);
    }

    #[test]
    fn adding_a_node_moves_only_its_share_and_draining_it_moves_that_back() {
        let mut all = nodes(&[1 << 30; 5]);
        let before = settle(new(2, 7), &mut all[..4]);
        let mut after = settle(before.clone(), &mut all);
        for id in 0..4 {
            let old = held(&before, id);
            assert!(held(&after, id).iter().all(|it| old.binary_search(it).is_ok()));
        }
        assert!(held(&after, 4).len().abs_diff(2 * 8192 / 5) < 200);
        after.drain("10.0.0.4:7420", false).unwrap();
        assert_eq!(settle(after, &mut all).placements, before.placements);
    }

    #[test]
    fn a_drain_is_undone_at_any_stage_and_the_room_that_comes_back_ends_crowding() {
        let mut all = nodes(&[1 << 30; 3]);
        let before = settle(Map::new(1, 2, 64, 7, Map::LEASE), &mut all);
        for (steps, progress) in
            (0..8).flat_map(|it| [(it, Progress::Done), (it, Progress::Crowded)])
        {
            let mut map = before.clone();
            map.drain("10.0.0.2:7420", false).unwrap();
            for _ in 0..steps {
                all.iter_mut().for_each(|it| it.progress = Some((map.number, Progress::Done)));
                if !map.is_settled() {
                    all[0].progress = Some((map.number, progress.clone()));
                }
                map = map.next(&all, Duration::from_secs(1)).unwrap_or(map);
            }
            assert_eq!(map.undrain("10.0.0.2:7420"), Ok(NodeId(2)));
            assert_eq!(settle(map, &mut all).placements, before.placements);
        }
    }

    #[test]
    fn a_failover_waits_for_the_leases_and_is_called_off_if_the_node_comes_back() {
        let mut all = nodes(&[1 << 30; 3]);
        let map = settle(new(2, 7), &mut all);
        let notice = map.next(&all[..2], Duration::MAX).unwrap();
        assert_eq!((notice.number, notice.lease()), (map.number, None));
        assert_eq!(notice.next(&all[..2], Map::LEASE), None);
        assert_eq!(notice.next(&all, Map::LEASE).as_ref(), Some(&map));
        assert_eq!(notice.next(&all[..2], 2 * Map::LEASE).unwrap().nodes.len(), 2);
    }

    #[test]
    fn last_copies_wait_for_their_node_until_they_are_discarded() {
        let mut all = nodes(&[1 << 30; 2]);
        let whole = settle(new(1, 7), &mut all);
        let mut map = settle(whole.clone(), &mut all[..1]);
        assert_eq!(
            map.placements.iter().filter(|it| map.is_lost(it)).count(),
            held(&whole, 1).len()
        );
        assert_eq!(settle(map.clone(), &mut all).placements, whole.placements);
        for (name, discard, words) in [
            ("10.0.0.1:7420", false, "--discard"),
            ("10.0.0.0:7420", false, "add a node"),
            ("x", true, "no node"),
        ] {
            assert!(map.drain(name, discard).unwrap_err().to_string().contains(words));
        }
        map.drain("10.0.0.1:7420", true).unwrap();
        assert_eq!(held(&settle(map, &mut all[..1]), 0).len(), Map::PARTITIONS);
    }

    #[test]
    fn a_partition_that_is_stuck_holds_up_no_other() {
        let (mut all, mut map) = (nodes(&[1 << 30; 2]), new(2, 7));
        for _ in 0..5 {
            all.iter_mut()
                .for_each(|it| it.progress = Some((map.number, Progress::Stuck(vec![3]))));
            map = map.next(&all, Duration::ZERO).unwrap_or(map);
        }
        assert!(
            (0..).zip(&map.placements).all(|(at, it)| (it.stage == Stage::Settled) == (at != 3))
        );
    }

    #[test]
    fn a_crowded_cluster_makes_no_copies_until_a_node_is_added() {
        let mut all = nodes(&[1 << 30; 4]);
        let mut map = settle(new(2, 7), &mut all[..3]);
        for _ in 0..3 {
            all[0].progress = Some((map.number, Progress::Crowded));
            map = map.next(&all[..2], Duration::from_secs(1)).unwrap_or(map);
        }
        let map = settle(map, &mut all[..2]);
        assert!(map.is_settled() && map.placements.iter().any(|it| it.members == 1));
        all.remove(2);
        assert!(settle(map, &mut all).placements.iter().all(|it| it.members == 2));
    }
}
