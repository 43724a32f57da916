//! What happens to whole nodes, and to etcd.

use std::rc::Rc;

use fabric::hooks::reached;

use super::Cluster;
use crate::{
    executor::{MICROSECOND, Process},
    restart,
    world::Phase,
};

/// How many kinds of event there are.
pub const EVENTS: usize = 9;
const MOST_MACHINES: usize = 8;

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
        let mut machines = cluster.machines.borrow().clone();
        let has_room = machines.len() < MOST_MACHINES;
        machines.retain(|it| !it.world.host.is_gone.get());
        let machine = stage.rng().choice(&machines).expect("a node is left").clone();
        let (world, lease) = (&machine.world, stage.plan.lease);
        let (kind, until) = (stage.rng().choice(&kinds).copied(), || {
            stage.now() + stage.outage(lease / 2, 6 * lease)
        });
        stage.trace(format_args!("event {kind:?} at {}", machine.address));
        match kind {
            Some(0) if has_room && machines.len() > 1 => {
                reached("a node lost its store");
                world.host.is_gone.set(true);
                restart::kill(world);
                let (own, downtime) = (cluster.clone(), stage.outage(MICROSECOND, 4 * lease));
                stage.executor.spawn(Process::OUTSIDE, async move {
                    own.stage.executor.sleep(downtime).await;
                    own.add(Some(machine.address.clone()));
                });
            }
            Some(1) => {
                restart::kill(world);
                restart::revive(world, 8 * lease);
            }
            Some(2) => stage.executor.stop(world.host.process.get(), until()),
            Some(3) => world.cut_until.set(until()),
            Some(4) => machine.astray_until.set(until()),
            Some(5) => cluster.etcd.down_until.set(until()),
            Some(6) if has_room => cluster.add(None),
            Some(7) => {
                let (revision, map) = cluster.etcd.map();
                let mut map = (*map).clone();
                if map.drain(&machine.address, false).is_ok() {
                    reached("a node was drained");
                    cluster.etcd.publish(revision, map);
                }
            }
            // A client loses etcd at about the time at which a node that it still reaches is missed.
            Some(8) => {
                let (until, place) =
                    (until() + lease, stage.rng().usize(..cluster.astray_until.len()));
                stage.faults_end.set(stage.faults_end.get().max(until));
                let freezes = stage.rng().bool();
                if freezes {
                    stage.executor.stop(world.host.process.get(), until)
                } else {
                    machine.astray_until.set(until)
                }
                stage.executor.sleep(lease / 2 + stage.delay(lease / 2, Default::default())).await;
                cluster.astray_until[place].set(until);
            }
            _ => {}
        }
    }
}
