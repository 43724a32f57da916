//! A client process of the cluster, as in `kv_client`'s `cluster/runtime`.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    sync::Arc,
};

use kv_client::{
    Call, Error, Version,
    simulation::{
        self, CallResult, Doubts, Hurry, Listing, ReplicaTransport, Sink, Stop, find_unchanged,
    },
};
use membership::{Map, NodeId};

use super::{Cluster, leases};
use crate::{
    calls::{Reactor, Store},
    client::Client,
    executor::{MICROSECOND, NEVER, Process, Signal, Time},
    history::Caller,
    lane::{LaneWorker, SimulatedLane},
    plan::{ClientPlan, MOST_LANES},
    record,
    world::Stage,
};

struct View {
    map: Arc<Map>,
    clients: Vec<Rc<Client>>,
    leased_until: Cell<Time>,
}

pub struct Member {
    pub cluster: Rc<Cluster>,
    pub process: Process,
    pub plan: ClientPlan,
    place: usize,
    view: RefCell<Option<Rc<View>>>,
    has_view: Signal,
    /// When a call last took the view, and what tells the task that follows the map.
    last_used: Cell<Time>,
    pub used: Signal,
    doubts: Doubts,
    reactor: Reactor,
}

impl Member {
    pub fn start(cluster: &Rc<Cluster>, place: usize, plan: ClientPlan) -> Rc<Self> {
        let (process, (view, has_view, doubts)) =
            (cluster.stage.executor.new_process(), Default::default());
        let this = Rc::new(Self {
            cluster: cluster.clone(),
            process,
            plan,
            place,
            view,
            has_view,
            last_used: cluster.stage.now().into(),
            used: Signal::default(),
            doubts,
            reactor: Reactor::default(),
        });
        cluster.stage.executor.spawn(process, leases::follow(this.clone()));
        this
    }

    pub fn astray_until(&self) -> Time {
        self.cluster.strays.get(self.place).map_or(0, |it| it.get().0)
    }

    /// Whether it cannot ask a node about the map just now.
    pub fn is_cut_from(&self, node: NodeId) -> bool {
        let stray = self.cluster.strays.get(self.place).map(Cell::get);
        stray
            .is_some_and(|(until, companion)| until > self.cluster.stage.now() && node != companion)
    }

    pub fn map(&self) -> Option<Arc<Map>> {
        self.view.borrow().as_ref().map(|it| it.map.clone())
    }

    /// Only the plan's clients rest, and as soon as the plan says, even in a call.
    pub fn is_idle(&self) -> bool {
        let cluster = &self.cluster;
        self.place < cluster.strays.len()
            && cluster.stage.now() - self.last_used.get() > cluster.plan.idle_after
    }

    /// Takes a map and the end of a lease on it, unless it has a later map.
    pub fn adopt(&self, map: Arc<Map>, leased_until: Option<Time>) {
        if self.map().is_some_and(|it| it.number > map.number) {
            return;
        }
        let (executor, old) = (&self.cluster.stage.executor, self.view.take());
        let view = old.clone().filter(|it| it.map.number == map.number).unwrap_or_else(|| {
            let client = |it: &membership::NodeInfo| {
                let world = &self.cluster.machine(it.id).world;
                Client::under(Some(map.number), world, self.place, self.plan, self.process)
            };
            let mut clients: Vec<_> = map.nodes.iter().map(client).collect();
            for (node, client) in old.iter().flat_map(|it| it.map.nodes.iter().zip(&it.clients)) {
                if let Some(index) = find_unchanged(node, &map)
                    && !self.plan.is_old
                    && !client.world.host.is_old.get()
                {
                    client.map.set(Some(map.number));
                    clients[index] = client.clone();
                }
            }
            Rc::new(View { map: map.clone(), clients, leased_until: Cell::new(0) })
        });
        view.leased_until.update(|it| it.max(leased_until.unwrap_or(0)));
        self.view.replace(Some(view));
        executor.notify(&self.has_view);
        let Some(old) = old.filter(|it| it.map.number != map.number) else { return };
        for (node, client) in old.map.nodes.iter().zip(&old.clients) {
            if find_unchanged(node, &map).is_none() {
                client.abort();
            }
        }
        let (stage, process) = (self.cluster.stage.clone(), self.process);
        let mut left = old.clients.clone();
        left.retain(|it| it.map.get() != Some(map.number));
        executor.spawn(process, async move {
            while Rc::strong_count(&old) > 1 {
                stage.executor.sleep(stage.plan.lease / 16).await;
            }
            for client in left {
                stage.executor.spawn(process, async move { client.close().await });
            }
        });
    }

    /// Leaves in good order, and ends its process. No lane may be in a call.
    pub async fn close(&self) {
        let (stage, view) = (&self.cluster.stage, self.view.borrow().clone());
        for client in view.iter().flat_map(|it| &it.clients) {
            client.close().await;
        }
        stage.executor.kill(self.process);
        stage.executor.notify(&stage.changed);
    }

    fn view(&self) -> Rc<View> {
        self.last_used.set(self.cluster.stage.now());
        self.cluster.stage.executor.notify(&self.used);
        self.view.borrow().clone().expect("a map has been read")
    }

    pub async fn transport(&self, lane: usize) -> Nodes<'_> {
        let stage = &self.cluster.stage;
        stage.executor.wait_for(&self.has_view, NEVER, || self.view.borrow().is_some()).await;
        let mut transport = Nodes { member: self, lane, view: self.view(), due: 0 };
        transport.renew_deadline();
        transport
    }

    pub async fn scan(&self, lane: usize) -> Result<(), Error> {
        record::scan(&self.cluster.stage, b"", async |found| {
            let mut listing = Listing::default();
            while !listing.has_ended() {
                listing.step(&mut self.transport(lane).await, b"", found).await?;
            }
            Ok(())
        })
        .await
    }
}

impl Store for Member {
    fn stage(&self) -> &Stage {
        &self.cluster.stage
    }

    fn plan(&self) -> &ClientPlan {
        &self.plan
    }

    fn caller(&self, lane: usize) -> Caller {
        Caller { process: self.process, lane: self.place * MOST_LANES + lane }
    }

    fn reactor(&self) -> &Reactor {
        &self.reactor
    }

    async fn run_window(
        self: &Rc<Self>,
        (lane, due): (usize, Time),
        calls: &[Call<'_>],
        results: &mut [CallResult],
        values: &mut Vec<u8>,
        hurry: Option<Hurry<'_>>,
    ) -> Result<(), Error> {
        let mut nodes = self.transport(lane).await;
        nodes.due = nodes.due.min(due);
        simulation::run_replicated(&mut nodes, calls, results, Sink::new(values), hurry).await
    }
}

pub struct Nodes<'a> {
    member: &'a Member,
    lane: usize,
    view: Rc<View>,
    due: Time,
}

impl Nodes<'_> {
    fn now(&self) -> Time {
        self.member.cluster.stage.now()
    }
}

impl ReplicaTransport for Nodes<'_> {
    type Lane = SimulatedLane;

    fn map(&self) -> Arc<Map> {
        self.view.map.clone()
    }

    fn is_leased(&self) -> bool {
        let (cluster, number) = (&self.member.cluster, self.view.map.number);
        let is_leased = self.now() < self.view.leased_until.get();
        if is_leased && number <= cluster.etcd.contradicted.get() {
            cluster.stage.fail(format_args!("a lease on map {number} has outlasted that map (R4)"));
        }
        is_leased
    }

    /// It is only a hint, so any answer must be safe.
    fn is_lagging(&self, _: u16) -> bool {
        self.member.cluster.stage.rng().u32(..8) == 0
    }

    fn doubts(&self) -> &Doubts {
        &self.member.doubts
    }

    fn new_version(&self) -> Version {
        let last = &self.member.cluster.last_version;
        last.set(last.get() + 1);
        last.get().into()
    }

    async fn with_lane<T>(
        &self,
        node: u16,
        work: impl AsyncFnOnce(
            &mut LaneWorker,
            &mut Vec<kv_client::simulation::Operation>,
        ) -> Result<T, Stop>,
    ) -> Result<T, Error> {
        let work = async |worker: &mut LaneWorker| {
            worker.lane().map.set(Some(self.view.map.number));
            work(worker, &mut Vec::new()).await
        };
        self.view.clients[usize::from(node)].attempt(self.lane, self.due, work).await.map_err(
            |stop| match stop {
                Stop::Failed(error) => error,
                other => Error::NotApplied(format!("{other:?}").into()),
            },
        )
    }

    fn is_late(&self) -> bool {
        self.now() >= self.due
    }

    fn renew_deadline(&mut self) {
        let stage = &self.member.cluster.stage;
        self.due = stage.due(self.member.plan.timeout).min(self.now() + 30 * stage.plan.lease);
    }

    async fn pause(&mut self) {
        let stage = &self.member.cluster.stage;
        stage.executor.sleep(stage.delay(40 * MICROSECOND, Default::default())).await;
        self.view = self.member.view();
    }
}
