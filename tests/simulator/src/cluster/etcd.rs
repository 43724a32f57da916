//! A linearizable store for the map and the registrations, which can be slow, down or out of reach.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use membership::{Map, Registration};

use super::ClusterPlan;
use crate::{
    executor::{MICROSECOND, Time},
    world::Stage,
};

pub struct Etcd {
    stage: Rc<Stage>,
    /// With its revision.
    map: RefCell<(u64, Arc<Map>)>,
    /// By address, with the ends of their leases.
    registrations: RefCell<BTreeMap<String, (Registration, Time)>>,
    pub down_until: Cell<Time>,
    /// The number of the last map whose successor has holders that a leased read could miss.
    pub contradicted: Cell<u64>,
}

impl Etcd {
    pub fn new(stage: &Rc<Stage>, plan: &ClusterPlan) -> Self {
        let lease = Duration::from_nanos(stage.plan.lease / stage.rng().u64(1..=2));
        let map = Map::new(1, plan.replicas, plan.partitions, stage.rng().u64(..), lease);
        Self {
            stage: stage.clone(),
            map: (1, map.into()).into(),
            registrations: RefCell::default(),
            down_until: Cell::new(0),
            contradicted: Cell::new(0),
        }
    }

    /// One request, of a caller that cannot reach it until some time.
    pub async fn ask<T>(&self, astray_until: Time, request: impl FnOnce(&Self) -> T) -> Option<T> {
        let stage = &self.stage;
        let travel =
            || stage.executor.sleep(stage.delay(5 * MICROSECOND, stage.plan.faults.stall_message));
        travel().await;
        let answer =
            (stage.now() >= astray_until.max(self.down_until.get())).then(|| request(self));
        travel().await;
        answer
    }

    pub fn map(&self) -> (u64, Arc<Map>) {
        self.map.borrow().clone()
    }

    pub fn registrations(&self) -> Vec<Registration> {
        let all = self.registrations.borrow();
        all.values().filter(|it| it.1 > self.stage.now()).map(|it| it.0.clone()).collect()
    }

    pub fn register(&self, node: &Registration) {
        let entry = (node.clone(), self.stage.now() + self.stage.plan.lease);
        self.registrations.borrow_mut().insert(node.address.clone(), entry);
    }

    pub fn unregister_if(&self, is_displaced: impl Fn(&Registration) -> bool) {
        self.registrations.borrow_mut().retain(|_, it| !is_displaced(&it.0));
    }

    /// Registers a node, with a new map if it has one, unless the map has changed.
    pub fn enter(&self, revision: u64, map: Option<Map>, node: &Registration) -> bool {
        let is_current = self.map().0 == revision;
        if is_current {
            // A node that is only renamed has given nothing up.
            map.into_iter().for_each(|it| self.replace_map(it));
            self.register(node);
        }
        is_current
    }

    /// Says whether the map was still at the revision.
    pub fn publish(&self, revision: u64, map: Map) -> bool {
        let (current, old) = self.map();
        if current != revision {
            return false;
        }
        let ids = |map: &Map, of: &[u16]| Vec::from_iter(of.iter().map(|&it| map.node(it).id));
        for (before, after) in old.placements.iter().zip(&map.placements) {
            let (had, has) = (ids(&old, before.members()), ids(&map, &after.holders));
            let is_down = |id| map.find(id).is_none_or(|it| !map.node(it).is_up);
            if map.evicts()
                && !had.is_empty()
                && had.iter().all(|it| !has.contains(it) && is_down(*it))
            {
                fabric::hooks::reached("a cache gave a partition up");
                self.stage.note_eviction();
                self.contradicted.set(old.number);
            } else if old.reads_backups(before) && had.len() > 1 && had != has {
                self.contradicted.set(old.number);
            }
        }
        self.replace_map(map);
        true
    }

    fn replace_map(&self, map: Map) {
        self.stage.trace(format_args!("etcd: {map:?}"));
        self.map.replace((self.map().0 + 1, map.into()));
    }
}
