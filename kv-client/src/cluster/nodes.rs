//! One call's hold on a cluster: the view that it runs under, its deadline, and its pauses.

use std::{
    cell::Cell,
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
    time::Duration,
};

use fabric::Deadline;
use layouts::{Version, control::Membership};
use membership::Map;

use super::{
    Cluster, Doubts, Fleet,
    link::Link,
    view::{View, now},
};
use crate::{
    Error,
    protocol::{Stop, Worker},
    runtime::{Backoff, Runtime, Wired},
};

const STALL_PAUSES: Backoff = Backoff::new(Duration::from_micros(200), Duration::from_millis(20));
/// Moving a bulk value starts a call's time again, but a call that keeps starting over must end.
const MOST_RENEWALS: u32 = 8;
/// While connecting, one more node is tried this often.
const STAGGER: Duration = Duration::from_millis(100);

impl Cluster {
    /// The cluster for one call.
    pub fn fleet(&self, timeout: Duration) -> Nodes<'_> {
        let mut deadline = Deadline::after(timeout);
        deadline.start();
        Nodes {
            cluster: self,
            view: self.view(),
            deadline: deadline.into(),
            renewals: Cell::new(0),
            pauses: STALL_PAUSES,
        }
    }

    /// Does something with the client of any node, and waits for one that answers.
    pub fn with_any<T>(
        &self,
        mut deadline: Deadline,
        work: impl FnOnce(&Runtime) -> Result<T, Error>,
    ) -> Result<T, Error> {
        deadline.start();
        let (mut fleet, began) =
            (Nodes { deadline: deadline.into(), ..self.fleet(Duration::ZERO) }, now());
        loop {
            let (view, count) =
                (fleet.view.clone(), 1 + (now() - began) / STAGGER.as_nanos() as u64);
            let mut failure =
                Error::not_applied(format_args!("{} has no node that is up", self.dialler.address));
            let mut nodes =
                Vec::from_iter((0..).zip(&view.map.nodes).filter(|it| it.1.is_up).map(|it| it.0));
            nodes.sort_by_key(|&it| view.runtime(usize::from(it)).is_none());
            for node in nodes.into_iter().take(count as usize) {
                let link = fleet.link(node);
                match (link.seat().map(drop), link.runtime()) {
                    (Ok(()), Some(runtime)) => return work(runtime),
                    (Err(error @ Error::NotApplied(_)), _) => failure = error,
                    (result, _) => result?,
                }
            }
            if fleet.is_late() {
                return Err(failure);
            }
            fleet.sleep();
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
            let mut fleet = self.fleet(timeout);
            while matches!(result, Err(Error::NotApplied(_)))
                && fleet.view.map.number == number
                && !fleet.is_late()
            {
                fleet.sleep();
            }
            if !matches!(result, Err(Error::NotApplied(_))) || fleet.view.map.number == number {
                return result;
            }
        }
    }
}

pub struct Nodes<'a> {
    cluster: &'a Cluster,
    view: Arc<View>,
    deadline: Cell<Deadline>,
    renewals: Cell<u32>,
    pauses: Backoff,
}

impl Nodes<'_> {
    fn link(&self, node: u16) -> &Arc<Link> {
        let map = &self.view.map;
        self.view.links[usize::from(node)].get_or_init(|| {
            let (node, mut dialler) = (map.node(node), self.cluster.dialler.clone());
            dialler.address.clone_from(&node.address);
            dialler.membership = Some(Membership { node: node.id.0, map: map.number });
            dialler.options.cache_bytes /= map.nodes.len();
            Link::new(dialler)
        })
    }

    fn sleep(&mut self) {
        self.cluster.hurry();
        thread::sleep(self.pauses.next().min(self.deadline.get().remaining().unwrap_or_default()));
        self.view = self.cluster.view();
    }
}

impl Fleet for Nodes<'_> {
    type Lane = Wired;

    fn map(&self) -> Arc<Map> {
        self.view.map.clone()
    }

    fn is_leased(&self) -> bool {
        now() < self.view.leased_until.load(Relaxed)
    }

    fn doubts(&self) -> &Doubts {
        &self.cluster.doubts
    }

    fn new_version(&self) -> Version {
        self.cluster.next_version.fetch_add(1, Relaxed).max(1).into()
    }

    #[expect(clippy::await_holding_lock, reason = "no call waits on a seat: they try for it")]
    async fn on<T>(
        &self,
        node: u16,
        work: impl AsyncFnOnce(&mut Worker<Wired>) -> Result<T, Stop>,
    ) -> Result<T, Error> {
        let link = self.link(node);
        let mut seat = link.seat()?;
        let worker = seat.as_mut().expect("the seat was checked");
        (worker.deadline, worker.conduit_mut().overlaps) = (self.deadline.get(), true);
        let result = work(worker).await;
        worker.deadline.start();
        if worker.deadline.outlasts(&self.deadline.get()) && self.renewals.get() < MOST_RENEWALS {
            self.renewals.set(self.renewals.get() + 1);
            self.deadline.set(worker.deadline);
        }
        if worker.session().is_outdated.load(Relaxed) {
            self.cluster.hurry();
        }
        result.map_err(|stop| match (stop, worker.session().ending()) {
            (Stop::Failed(error), _) => error,
            (Stop::NoMemoryInTime, _) => Error::no_memory_in_time(),
            (_, Some(why)) => {
                Error::not_applied(format_args!("at {}, {why}", self.view.map.node(node).address))
            }
            (_, None) => link.too_late(),
        })
    }

    fn is_late(&self) -> bool {
        self.deadline.get().remaining().is_none() || self.cluster.is_interrupted.load(Relaxed)
    }

    fn renew(&mut self) {
        self.renewals.set(0);
        self.deadline.get_mut().renew();
        self.deadline.get_mut().start();
    }

    async fn pause(&mut self) {
        self.sleep();
    }
}
