//! A node's part in its cluster, as in `kv_server`'s `cluster`.

use std::{cell::RefCell, rc::Rc, time::Duration};

use kv_client::simulation::reconcile;
use layouts::control::Access;
use membership::{Progress, Registration};

use super::{Cluster, Machine, member::Member};
use crate::{
    executor::NEVER,
    plan::{ClientPlan, MOST_CLIENTS},
};

/// Gives each node that starts on a machine its agent.
pub async fn supervise(cluster: Rc<Cluster>, machine: Rc<Machine>) {
    let (world, mut last) = (&machine.world, None);
    loop {
        world
            .executor
            .wait_for(&world.host.started, NEVER, || world.host.running.get() != last)
            .await;
        last = world.host.running.get();
        last.inspect(|&it| world.executor.spawn(it, run(cluster.clone(), machine.clone())));
    }
}

/// A pass has a process of its own, so that it can crash, or go on while its node is frozen.
struct Pass {
    member: Rc<Member>,
    map: u64,
    result: Rc<RefCell<Option<Progress>>>,
}

impl Drop for Pass {
    fn drop(&mut self) {
        self.member.cluster.stage.executor.kill(self.member.process);
    }
}

impl Pass {
    fn start(cluster: &Rc<Cluster>, machine: &Machine, map: u64) -> Self {
        let (stage, id) = (&cluster.stage, machine.id);
        let (timeout, access) = (4 * stage.plan.lease, Access::Write);
        let plan =
            ClientPlan { access, lanes: 1, cache_bytes: 0, timeout, ..stage.plan.clients[0] };
        let this =
            Self { member: Member::start(cluster, MOST_CLIENTS, plan), map, result: Rc::default() };
        let (member, result) = (this.member.clone(), this.result.clone());
        stage.executor.spawn(member.process, async move {
            let progress = reconcile(&mut member.fleet(0).await, id, map).await;
            if let Progress::Stuck(_) = progress {
                fabric::hooks::reached("a member had no room for an unfinished write");
            }
            result.replace(Some(progress));
            member.close().await;
        });
        this
    }
}

async fn run(cluster: Rc<Cluster>, machine: Rc<Machine>) {
    let (world, etcd, shape) = (&machine.world, &cluster.etcd, machine.world.geometry.shape());
    let (id, address, bytes, evicts) =
        (machine.id, machine.address.clone(), shape.region_bytes, shape.evicts);
    let (mut own, mut pass) =
        (Registration { id, address, bytes, evicts, progress: None }, None::<Pass>);
    let (mut known, mut since) = (0, 0);
    loop {
        world
            .executor
            .sleep(world.plan.lease / 16 + world.delay(world.plan.lease / 8, Default::default()))
            .await;
        let astray_until = || machine.astray_until.get().max(world.cut_until.get());
        let read = |it: &super::Etcd| {
            it.register(&own);
            it.map()
        };
        let Some((revision, map)) = etcd.ask(astray_until(), read).await else { continue };
        if std::mem::replace(&mut known, revision) != revision {
            since = world.now();
            world.host.node().learn_map(map.number);
            world.executor.notify(&world.host.arrived);
        }

        if let Some(ended) =
            pass.take_if(|it| it.map != map.number || world.executor.is_dead(it.member.process))
        {
            own.progress = ended.result.take().map(|it| (ended.map, it)).or(own.progress);
        } else if pass.is_none()
            && !own.reports(map.number, &Progress::Done)
            && map.find(id).is_some_and(|it| map.node(it).is_up)
        {
            match own.may_skip_pass(&map) {
                true => own.progress = Some((map.number, Progress::Done)),
                false => pass = Some(Pass::start(&cluster, &machine, map.number)),
            }
        }

        let Some(all) = etcd.ask(astray_until(), super::Etcd::registrations).await else {
            continue;
        };
        if let Some(next) = map.next(&all, Duration::from_nanos(world.now() - since)) {
            etcd.ask(astray_until(), |it| it.publish(revision, next)).await;
        }
    }
}
