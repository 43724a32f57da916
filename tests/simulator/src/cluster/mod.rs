//! Several nodes, an etcd, and clients that drive the shipped cluster layer.

mod agent;
mod audit;
mod chaos;
mod etcd;
mod leases;
mod member;
mod plan;
mod store;

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
};

use kv_client::Error;
use layouts::{Address, control::Access, region::Lineage};
use membership::NodeId;

pub use self::plan::ClusterPlan;
use self::{
    etcd::Etcd,
    leases::Followers,
    member::Member,
    store::{Image, Store},
};
use crate::{
    executor::{Process, Time},
    plan::{spread, with_segments},
    restart, workload,
    world::{Phase, Stage, World},
};

const MOST_STORES: u64 = 8;

/// One node, from its start until it is gone. The next on its store has another identity.
pub struct Machine {
    pub id: NodeId,
    pub store: Rc<Store>,
    pub world: Rc<World>,
    /// The revision of the map under which it last found that it has the only copy of something.
    pub waits_under: Cell<Option<u64>>,
    /// Until then it cannot reach etcd, though clients may reach it.
    pub astray_until: Cell<Time>,
    pub followers: Followers,
}

pub struct Cluster {
    pub stage: Rc<Stage>,
    pub plan: ClusterPlan,
    pub etcd: Etcd,
    /// By their identities.
    pub machines: RefCell<Vec<Rc<Machine>>>,
    /// For each of the plan's clients, until when it can ask only one node about the map, and not etcd.
    pub strays: Vec<Cell<(Time, NodeId)>>,
    pub last_version: Cell<u64>,
    /// How many stores there have been.
    stores: Cell<u64>,
}

impl Machine {
    /// Kills the node for good.
    pub fn end(&self) {
        self.world.host.is_gone.set(true);
        restart::kill(&self.world);
    }
}

impl Cluster {
    pub fn machine(&self, id: NodeId) -> Rc<Machine> {
        self.machines.borrow()[id.0 as usize].clone()
    }

    /// Whether the run may have another store.
    pub fn has_room(&self) -> bool {
        self.stores.get() < MOST_STORES
    }

    /// The nodes that run, or will again.
    pub fn present(&self) -> Vec<Rc<Machine>> {
        self.machines.borrow().iter().filter(|it| !it.world.host.is_gone.get()).cloned().collect()
    }

    /// A store at a new address unless one is given. `lineage` gets an identity that no node has.
    fn new_store(
        &self,
        address: Option<String>,
        lineage: impl FnOnce(u64) -> Lineage,
    ) -> Rc<Store> {
        let number = self.stores.replace(self.stores.get() + 1);
        Store::new(address.unwrap_or_else(|| format!("node-{number}")), lineage(u64::MAX - number))
    }

    /// Starts a node with an empty store.
    pub fn add(self: &Rc<Self>, address: Option<String>) {
        let stage = &self.stage;
        let [seed, skew] = [u64::MAX, self.plan.skew].map(|most| stage.rng().u64(..=most));
        let segments =
            spread(&mut stage.rng(), self.plan.segments.into(), 2 * u64::from(self.plan.segments));
        let shape = layouts::Shape { seed, format: stage.pick_format(), ..stage.plan.shape };
        let shape = with_segments(shape, segments as u32);
        self.launch(self.new_store(address, Lineage::new), World::new(stage, shape, skew));
    }

    /// Starts a node on a copy of another's region.
    pub fn add_copy(self: &Rc<Self>, address: Option<String>, origin: &Machine, image: &Image) {
        let store = self.new_store(address, |it| image.ending.apply(image.lineage.clone(), it));
        self.launch_on(store, origin, image);
    }

    fn launch_on(self: &Rc<Self>, store: Rc<Store>, origin: &Machine, image: &Image) {
        let world = World::new(&self.stage, *origin.world.geometry.shape(), origin.world.skew);
        world.region.write(Address(0), &image.bytes).expect("the shapes are the same");
        self.launch(store, world);
    }

    fn launch(self: &Rc<Self>, store: Rc<Store>, world: Rc<World>) {
        let (stage, id) = (&self.stage, NodeId(self.machines.borrow().len() as u64));
        stage.trace(format_args!(
            "{id} starts at {}, after {:x}",
            store.address,
            store.lineage.borrow().identity
        ));
        world.host.is_old.set(self.plan.old.hit(&mut stage.rng()));
        let (waits_under, astray_until, followers) = Default::default();
        let machine = Rc::new(Machine {
            id,
            store,
            world: world.clone(),
            waits_under,
            astray_until,
            followers,
        });
        self.machines.borrow_mut().push(machine.clone());
        stage.executor.spawn(world.host.process.get(), restart::start(world));
        stage.executor.spawn(Process::OUTSIDE, agent::supervise(self.clone(), machine));
    }
}

pub fn begin(stage: &Rc<Stage>) {
    let plan = stage.plan.cluster.expect("the plan is for a cluster");
    let cluster = Rc::new(Cluster {
        stage: stage.clone(),
        plan,
        etcd: Etcd::new(stage, &plan),
        machines: RefCell::default(),
        strays: stage.plan.clients.iter().map(|_| Cell::new((0, NodeId(0)))).collect(),
        last_version: Cell::new(1 << 40),
        stores: Cell::new(0),
    });
    (0..plan.nodes).for_each(|_| cluster.add(None));
    stage.executor.spawn(Process::OUTSIDE, audit::conduct(cluster.clone()));
    stage.executor.spawn(Process::OUTSIDE, chaos::strike(cluster.clone()));
    for place in 0..stage.plan.clients.len() {
        stage.executor.spawn(Process::OUTSIDE, supervise(cluster.clone(), place));
    }
}

/// Keeps one of the plan's clients running, in a new process whenever the last has ended.
async fn supervise(cluster: Rc<Cluster>, place: usize) {
    let stage = &cluster.stage;
    stage.until(|| stage.phase() >= Phase::Storm).await;
    while stage.phase() == Phase::Storm {
        let member = Member::start(&cluster, place, stage.plan.clients[place]);
        let process = member.process;
        stage.executor.spawn(process, live(member));
        stage.until(|| stage.executor.is_dead(process)).await;
    }
    stage.finished.set(stage.finished.get() + 1);
    stage.executor.notify(&stage.changed);
}

async fn live(member: Rc<Member>) {
    let lanes = (0..member.plan.lanes).map(|lane| storm(member.clone(), lane));
    workload::in_threads(&member.cluster.stage, member.process, lanes).await;
    crate::calls::await_windows(&*member).await;
    member.close().await;
}

async fn storm(member: Rc<Member>, lane: usize) {
    let stage = &member.cluster.stage;
    for _ in 0..member.plan.lifetime.unwrap_or(u32::MAX) {
        if !workload::think(stage, &member.plan).await {
            return;
        }
        if !stage.strikes(stage.plan.load.scan) {
            // A write with an old map would only wait, where a read might see something stale.
            let only_reads = member.astray_until() > stage.now() && stage.rng().u32(..8) != 0;
            let access = if only_reads { Access::Read } else { member.plan.access };
            workload::make_calls(&member, lane, access).await;
        } else if let Err(error) = member.scan(lane).await
            && !matches!(error, Error::NotApplied(_) | Error::Unavailable(_))
        {
            stage.fail(format_args!("a scan failed: {error}"));
        }
    }
}
