//! What happens to whole nodes, and to etcd.

use std::rc::Rc;

use fabric::hooks::reached;
use kv_server::Ending;

use super::{Cluster, Machine, store::Image};
use crate::{
    executor::{MICROSECOND, Process},
    restart,
    world::Phase,
};

/// How many kinds of event there are.
pub const EVENTS: usize = 11;
/// The one that copies a region.
pub const COPY: usize = 9;

pub async fn strike(cluster: Rc<Cluster>) {
    let (stage, plan) = (&cluster.stage, &cluster.plan);
    let kinds: Vec<_> =
        (0..EVENTS).flat_map(|kind| (0..plan.events[kind]).map(move |_| kind)).collect();
    stage.until(|| stage.phase() >= Phase::Storm).await;
    while !kinds.is_empty() {
        stage.executor.sleep(stage.delay(plan.calm, Default::default())).await;
        if stage.phase() != Phase::Storm {
            return;
        }
        let (machines, has_room) = (cluster.present(), cluster.has_room());
        let machine = stage.rng().choice(&machines).expect("a node is left").clone();
        let (world, lease) = (&machine.world, stage.plan.lease);
        let (kind, until) = (stage.rng().choice(&kinds).copied(), || {
            stage.now() + stage.outage(lease / 2, 6 * lease)
        });
        stage.trace(format_args!("event {kind:?} at {}", machine.store.address));
        match kind {
            Some(0) if has_room && machines.len() > 1 => {
                reached("a node lost its store");
                machine.store.is_destroyed.set(true);
                machine.end();
                let (own, downtime) = (cluster.clone(), stage.outage(MICROSECOND, 4 * lease));
                stage.executor.spawn(Process::OUTSIDE, async move {
                    own.stage.executor.sleep(downtime).await;
                    own.add(Some(machine.store.address.clone()));
                });
            }
            Some(1) => {
                restart::kill(world);
                restart::revive(world, 8 * lease);
            }
            Some(2) => stage.executor.stop(world.host.process.get(), until()),
            Some(3) => world.cut_until.set(until()),
            Some(4) => machine.astray_until.set(until()),
            Some(5) => cluster.etcd.down_until.update(|it| it.max(until())),
            Some(6) if has_room => cluster.add(None),
            Some(7) => {
                let (revision, map) = cluster.etcd.map();
                let mut map = (*map).clone();
                if map.drain(&machine.store.address, false).is_ok() {
                    reached("a node was drained");
                    cluster.etcd.publish(revision, map);
                }
            }
            // A client loses etcd, and the news of the other nodes, at about the time at which a node
            // that it still reaches is missed.
            Some(8) => {
                let (until, place) = (until() + lease, stage.rng().usize(..cluster.strays.len()));
                stage.faults_end.set(stage.faults_end.get().max(until));
                let freezes = stage.rng().bool();
                if freezes {
                    stage.executor.stop(world.host.process.get(), until)
                } else {
                    machine.astray_until.set(until)
                }
                stage.executor.sleep(lease / 2 + stage.delay(lease / 2, Default::default())).await;
                cluster.strays[place].set((until, machine.id));
            }
            Some(COPY) if has_room => {
                stage.executor.spawn(Process::OUTSIDE, restore(cluster.clone(), machine.clone()));
            }
            Some(10) => {
                let (revision, map) = cluster.etcd.map();
                let mut next = (*map).clone();
                let draining = map.nodes.iter().find(|it| it.is_draining);
                if draining.is_some_and(|it| next.undrain(&it.address).is_ok()) {
                    reached("a drain was undone");
                    cluster.etcd.publish(revision, next);
                }
            }
            _ => {}
        }
    }
}

/// Copies a node's region, and later starts a node on the copy: in place of the original, at another
/// address in its stead, or beside it.
async fn restore(cluster: Rc<Cluster>, origin: Rc<Machine>) {
    let (stage, store) = (&cluster.stage, &origin.store);
    let backup = store.backup.borrow().clone().filter(|_| stage.rng().u32(..4) != 0);
    let image = backup.unwrap_or_else(|| Image::of(&origin, Ending::Incomplete));
    stage.executor.sleep(stage.delay(2 * stage.plan.lease, Default::default())).await;
    let current = cluster.present().into_iter().find(|it| Rc::ptr_eq(&it.store, store));
    let Some(current) = current.filter(|_| stage.phase() == Phase::Storm) else { return };
    match image.ending {
        Ending::Final => reached("a node started on a copy of a stopped one"),
        _ => reached("a node started on a copy of a running one"),
    }
    let [is_beside, is_moved] = [(); 2].map(|()| stage.rng().u32(..4) == 0);
    if !is_beside {
        store.is_destroyed.set(true);
        current.end();
    }
    cluster.add_copy((!is_beside && !is_moved).then(|| store.address.clone()), &origin, &image);
}
