//! One call's hold on a cluster: the routes that it runs under, its deadline, and its pauses.

use std::{
    cell::Cell,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use fabric::{Deadline, interrupt};
use layouts::Version;
use membership::Map;

use super::{
    client::ClusterClient,
    replica::Replica,
    routes::{Routes, now},
};
use crate::{
    Call, Error,
    cluster::protocol::{Doubts, ReplicaTransport, run_replicated},
    protocol::{
        engine::{Stop, Worker},
        op::{CallResult, Holdup, Hurry, Operation, Sink},
    },
    runtime::{Backoff, ConnectedLane, Dialler, GRACE, NodeClient, PooledLane, block_on},
};

const STALL_PAUSES: Backoff = Backoff::new(Duration::from_micros(200), Duration::from_millis(20));
const LONGEST_PAUSE: Duration = Duration::from_millis(200);
/// Moving a bulk value starts a call's time again, but a call that keeps starting over must end.
const MOST_RENEWALS: u32 = 8;
/// While connecting, one more node is tried this often.
const STAGGER: Duration = Duration::from_millis(100);

impl ClusterClient {
    /// The cluster for one call.
    pub fn for_call(&self, timeout: Duration) -> ClusterTransport<'_> {
        let mut deadline = Deadline::after(timeout);
        deadline.start();
        ClusterTransport {
            cluster: self,
            routes: self.routes(),
            deadline: deadline.into(),
            renewals: Cell::new(0),
            pauses: STALL_PAUSES,
        }
    }

    /// Carries out a window of calls within one deadline. If any is put off, it returns what is left of that.
    #[inline(never)]
    pub fn run_window(
        &self,
        timeout: Duration,
        calls: &[Call<'_>],
        results: &mut [CallResult],
        sink: Sink<'_, '_>,
        hurry: Option<Hurry<'_>>,
    ) -> Result<Option<Deadline>, Error> {
        let transport = &mut self.for_call(timeout);
        if transport.is_late() {
            return Err(Error::not_applied("the deadline passed before the call could begin"));
        }
        block_on(run_replicated(transport, calls, results, sink, hurry))
            .map_err(|it| self.explain(it))?;
        Ok(results.iter().any(|it| it.outcome.holdup().is_some()).then(|| transport.deadline.get()))
    }

    /// A node that lags and holds one of these keys. It is `first` if that is such a node.
    pub fn laggard(&self, keys: &[Vec<u8>], first: Option<Holdup>) -> Option<Holdup> {
        let routes = self.routes();
        let Routes { map, replicas, .. } = &*routes;
        let holders = keys.iter().flat_map(|it| &map.placements[map.partition(it)].holders);
        holders
            .filter(|&&it| replicas[usize::from(it)].get().is_some_and(|it| it.is_lagging()))
            .map(|&it| Holdup::Node(map.node(it).id.0))
            .min_by_key(|&it| Some(it) != first)
    }

    /// Does something with the client of any node, and waits for one that answers.
    pub fn with_any<T>(
        &self,
        mut deadline: Deadline,
        work: impl FnOnce(&NodeClient) -> Result<T, Error>,
    ) -> Result<T, Error> {
        deadline.start();
        let (mut transport, began) = (
            ClusterTransport { deadline: deadline.into(), ..self.for_call(Duration::ZERO) },
            now(),
        );
        loop {
            let (routes, count) =
                (transport.routes.clone(), 1 + (now() - began) / STAGGER.as_nanos() as u64);
            let mut failure =
                Error::not_applied(format_args!("{} has no node that is up", self.dialler.address));
            let mut nodes =
                Vec::from_iter((0..).zip(&routes.map.nodes).filter(|it| it.1.is_up).map(|it| it.0));
            nodes.sort_by_key(|&it| routes.client(usize::from(it)).is_none());
            let (mut tries, mut is_hopeless) = (count, self.dialler.options.fails_fast());
            for node in nodes {
                let replica = transport.replica(node);
                match (replica.check_out(deadline).map(drop), replica.client()) {
                    (Ok(()), Some(client)) => return work(client),
                    (Err(error @ Error::Unavailable(_)), _) => failure = error,
                    (Err(error @ Error::NotApplied(_)), _) => {
                        (failure, tries, is_hopeless) = (error, tries - 1, false)
                    }
                    (result, _) => result?,
                }
                if tries == 0 {
                    break;
                }
            }
            if is_hopeless || transport.is_late() {
                return Err(failure);
            }
            transport.sleep();
        }
    }

    /// Does some work on each of its nodes, and again if one fails it and the map then changes in time.
    pub fn across_maps<T>(
        &self,
        timeout: Duration,
        work: impl Fn() -> Result<T, Error>,
    ) -> Result<T, Error> {
        loop {
            let (number, result) = (self.map().number, work());
            let mut transport = self.for_call(timeout);
            while matches!(result, Err(Error::NotApplied(_)))
                && transport.routes.map.number == number
                && !transport.is_late()
            {
                transport.sleep();
            }
            if !matches!(result, Err(Error::NotApplied(_))) || transport.routes.map.number == number
            {
                return result;
            }
        }
    }
}

pub struct ClusterTransport<'a> {
    cluster: &'a ClusterClient,
    routes: Arc<Routes>,
    deadline: Cell<Deadline>,
    renewals: Cell<u32>,
    pauses: Backoff,
}

impl ClusterTransport<'_> {
    fn replica(&self, node: u16) -> &Arc<Replica> {
        let map = &self.routes.map;
        self.routes.replicas[usize::from(node)]
            .get_or_init(|| Replica::new(self.cluster.dialler.clone(), map.node(node), map))
    }

    fn sleep(&mut self) {
        self.cluster.hurry();
        // A failover takes seconds, and a thousand calls that looked often would slow it.
        let mut deadline = self.deadline.get();
        let pause = self.pauses.next().max(LONGEST_PAUSE.min(deadline.spent() / 8));
        deadline.sleep(pause);
        self.routes = self.cluster.routes();
    }
}

impl ReplicaTransport for ClusterTransport<'_> {
    type Lane = ConnectedLane;

    fn map(&self) -> Arc<Map> {
        self.routes.map.clone()
    }

    fn is_leased(&self) -> bool {
        let is_leased = now() < self.routes.leased_until.load(Relaxed);
        if is_leased && self.cluster.dialler.health.is_troubled() {
            self.cluster.dialler.health.recover();
        }
        is_leased
    }

    fn without_lease(&self, why: Error) -> Error {
        let Dialler { options, health, .. } = &self.cluster.dialler;
        if options.fails_fast() {
            health.suspect(why.clone(), GRACE);
            self.cluster.hurry();
        }
        health.outage().unwrap_or(why)
    }

    fn is_lagging(&self, node: u16) -> bool {
        self.replica(node).is_lagging()
    }

    fn doubts(&self) -> &Doubts {
        &self.cluster.doubts
    }

    fn new_version(&self) -> Version {
        self.cluster.next_version.fetch_add(1, Relaxed).max(1).into()
    }

    #[expect(
        clippy::await_holding_lock,
        reason = "no call waits on a lane of the pool: they try for it"
    )]
    async fn with_lane<T>(
        &self,
        node: u16,
        work: impl AsyncFnOnce(&mut Worker<ConnectedLane>, &mut Vec<Operation>) -> Result<T, Stop>,
    ) -> Result<T, Error> {
        if self.cluster.is_interrupted.load(Relaxed) {
            return Err(Error::not_applied("the client was closed"));
        }
        let replica = self.replica(node);
        let suspect_if_late = || {
            if self.is_late() && !interrupt::has_happened() {
                replica.suspect();
            }
        };
        let mut lane = replica.check_out(self.deadline.get()).inspect_err(|_| suspect_if_late())?;
        let PooledLane { worker, operations, .. } = lane.as_mut().expect("the lane is live");
        *worker.deadline() = self.deadline.get();
        worker.lane().share_thread(&replica.lag);
        let result = work(worker, operations).await;
        worker.deadline().start();
        if worker.deadline().outlasts(&self.deadline.get()) && self.renewals.get() < MOST_RENEWALS {
            self.renewals.set(self.renewals.get() + 1);
            self.deadline.set(*worker.deadline());
        }
        if worker.session().is_outdated.load(Relaxed) {
            self.cluster.hurry();
        }
        let result = result.inspect_err(|_| suspect_if_late());
        result.map_err(|stop| match (stop, worker.session().end_reason()) {
            (Stop::Failed(error), _) => error,
            (Stop::NoMemoryInTime, _) => Error::no_memory_in_time(),
            (Stop::BehindOtherLane, _) => Error::behind_other_lane(),
            (_, Some(why)) => {
                Error::not_applied(format_args!("at {}, {why}", self.routes.map.node(node).address))
            }
            (_, None) => replica.too_late(),
        })
    }

    fn is_late(&self) -> bool {
        self.deadline.get().remaining().is_none() || self.cluster.is_interrupted.load(Relaxed)
    }

    fn renew_deadline(&mut self) {
        self.renewals.set(0);
        self.deadline.get_mut().renew();
        self.deadline.get_mut().start();
    }

    async fn pause(&mut self) {
        self.sleep();
    }
}
