//! A node's part in its cluster, as in `kv_server`'s `cluster`.

use std::{cell::RefCell, rc::Rc, time::Duration};

use kv_client::simulation::reconcile;
use kv_server::Ending;
use layouts::{Moment, control::Access, region::Lineage};
use membership::{Candidate, Map, NodeId, Obstacle, Outage, Progress, Registration};

use super::{Cluster, Etcd, Machine, chaos, member::Member, store::Image};
use crate::{
    executor::{NEVER, Time},
    plan::{ClientPlan, MOST_CLIENTS, Odds},
};

/// Gives a node its agent. Once the node has crashed and its host starts another, that one is made a
/// machine of its own, so that no client reaches it by the old identity.
pub async fn supervise(cluster: Rc<Cluster>, machine: Rc<Machine>) {
    let (world, store) = (&machine.world, &machine.store);
    let (executor, host) = (&world.executor, &world.host);
    executor.wait_for(&host.started, NEVER, || host.running.get().is_some()).await;
    let first = host.running.get();
    first.inspect(|&it| executor.spawn(it, run(cluster.clone(), machine.clone())));
    executor.wait_for(&host.started, NEVER, || host.running.get() != first).await;
    if host.is_gone.get() {
        return;
    }
    machine.end();
    let image = Image::of(&machine, Ending::Final);
    if world.rng().u32(..4) == 0 {
        // Every simulated store was served after its cluster was made.
        let lineage = Lineage { last_served: Moment::NEVER, ..image.lineage.clone() };
        store.lineage.replace(Ending::Unknown.apply(lineage, 0));
    }
    cluster.launch_on(store.clone(), &machine, &image);
    let may_copy = cluster.plan.events[chaos::COPY] > 0 && cluster.has_room();
    if may_copy && world.strikes(Odds::one_in(4)) {
        fabric::hooks::reached("a store and its copy started together");
        cluster.add_copy(None, &machine, &image);
    }
    store.backup.replace(Some(image));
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
            let progress = reconcile(&mut member.transport(0).await, id, map).await;
            if let Progress::Stuck(_) = progress {
                fabric::hooks::reached("a member had no room for an unfinished write");
            }
            result.replace(Some(progress));
            member.close().await;
        });
        this
    }
}

impl Machine {
    /// Until when it cannot reach etcd, for any reason.
    fn out_of_reach_until(&self) -> Time {
        self.astray_until.get().max(self.world.cut_until.get())
    }

    fn answers(&self) -> bool {
        let host = &self.world.host;
        host.running.get() == Some(host.process.get())
            && self.world.cut_until.get() <= self.world.now()
    }

    /// Waits for the next turn, which comes sooner if a client waits for a lease.
    async fn pause(&self) {
        let (world, lease) = (&self.world, self.world.plan.lease);
        let turn = world.now() + lease / 16 + world.delay(lease / 8, Default::default());
        world.executor.sleep(lease / 32).await;
        let due = || turn.min(self.followers.next_reading());
        while world.now() < due() {
            world.executor.wait(&self.followers.wanted, due()).await;
        }
    }
}

/// The map that a node last read.
#[derive(Default)]
struct Sighting {
    revision: u64,
    /// When the node first saw it.
    since: Time,
}

impl Sighting {
    /// Says whether the revision is new.
    fn note(&mut self, revision: u64, now: Time) -> bool {
        let is_new = self.revision != revision;
        if is_new {
            *self = Self { revision, since: now };
        }
        is_new
    }

    async fn publish_next(&self, etcd: &Etcd, machine: &Machine, map: &Map) -> Option<()> {
        let all = etcd.ask(machine.out_of_reach_until(), Etcd::registrations).await?;
        let next = map.next(&all, Duration::from_nanos(machine.world.now() - self.since))?;
        etcd.ask(machine.out_of_reach_until(), |it| it.publish(self.revision, next)).await.map(drop)
    }
}

/// One attempt to enter the cluster.
async fn enter(
    cluster: &Cluster,
    machine: &Machine,
    own: &Registration,
    seen: &mut Sighting,
) -> Option<()> {
    let (etcd, astray_until) = (&cluster.etcd, || machine.out_of_reach_until());
    let lineage = &machine.store.lineage.borrow().clone();
    // Every simulated store records its partitions.
    let candidate = Candidate { own, lineage, listed: Some(&lineage.partitions), accepted: None };
    let read = |it: &Etcd| {
        it.unregister_if(|it| candidate.displaces(it));
        (it.map().1, it.registrations())
    };
    let (map, peers) = etcd.ask(astray_until(), read).await?;
    let peers = peers.iter().map(|it| it.id).filter(|_| candidate.needs_witnesses(&map));
    let witnesses: Vec<NodeId> = peers.filter(|&it| cluster.machine(it).answers()).collect();
    let (revision, map) = etcd.ask(astray_until(), Etcd::map).await?;
    seen.note(revision, machine.world.now());
    let all = etcd.ask(astray_until(), Etcd::registrations).await?;
    let entry = candidate.entry(&map, &all, &witnesses);
    entry
        .as_ref()
        .err()
        .inspect(|it| machine.world.trace(format_args!("{} stays out: {it:?}", own.id)));
    let is_only_copy = matches!(entry, Err(Obstacle::OnlyCopy { .. }));
    machine.waits_under.set(is_only_copy.then_some(revision));
    if entry == Err(Obstacle::Undecided) {
        etcd.ask(astray_until(), |it| it.publish(revision, Map::clone(&map)))
            .await?
            .then_some(())?;
        machine.store.lineage.borrow_mut().successor = None;
        return None;
    }
    let Ok(entry) = entry else {
        seen.publish_next(etcd, machine, &map).await;
        return None;
    };
    machine.store.lineage.replace(entry.pending);
    etcd.ask(astray_until(), |it| it.enter(revision, entry.map, own)).await?.then_some(())?;
    machine.store.lineage.replace(entry.entered);
    Some(())
}

async fn run(cluster: Rc<Cluster>, machine: Rc<Machine>) {
    let (world, etcd, shape) = (&machine.world, &cluster.etcd, machine.world.geometry.shape());
    let (id, address, bytes, evicts) =
        (machine.id, machine.store.address.clone(), shape.region_bytes, shape.evicts);
    let (mut own, mut pass) =
        (Registration { id, address, bytes, evicts, progress: None }, None::<Pass>);
    let mut seen = Sighting::default();
    while enter(&cluster, &machine, &own, &mut seen).await.is_none() {
        machine.pause().await;
    }
    seen = Sighting::default();
    loop {
        machine.pause().await;
        let read = |it: &Etcd| {
            it.register(&own);
            it.map()
        };
        let (began, followers) = (world.now(), &machine.followers);
        let Some((revision, map)) = etcd.ask(machine.out_of_reach_until(), read).await else {
            followers.set_outage(&machine, Some(Outage::NoEtcd));
            continue;
        };
        followers.set_outage(&machine, None);
        let is_new = seen.note(revision, world.now());
        // The other turns stand for a quiet watch, which gives no lease.
        if is_new || followers.next_reading() <= began {
            followers.confirm(&machine, &map, cluster.plan.settings, began);
        }
        if is_new {
            machine.store.lineage.borrow_mut().partitions = map.partitions_of(id);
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

        seen.publish_next(etcd, &machine, &map).await;
    }
}
