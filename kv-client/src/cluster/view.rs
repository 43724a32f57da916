//! A client's view of its cluster: the latest map, the lease on it, and a link to each node.

use std::{
    cell::Cell,
    hash::{BuildHasher, RandomState},
    sync::{
        Arc, Mutex, OnceLock, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread::{self, Thread},
    time::Duration,
};

use fabric::Deadline;
use layouts::{Version, control::Membership};
use membership::{Location, Map, Registry, Revision};
use rustix::time::{ClockId, clock_gettime};

use super::{Fleet, link::Link};
use crate::{
    Error, Options,
    protocol::{Stop, Worker},
    runtime::{Backoff, Dialler, Runtime, Wired},
    state::lock,
};

/// However many calls are stalled, etcd is asked no more often than this.
const LEAST_POLL_PAUSE: Duration = Duration::from_millis(40);
/// How long an endpoint is given before the next is tried.
const POLL_LIMIT: Duration = Duration::from_secs(1);
const STALL_PAUSES: Backoff = Backoff::new(Duration::from_micros(200), Duration::from_millis(20));
/// For this long after a write in doubt, reads consult the head, and so settle what became of it.
const DOUBT_TIME: Duration = Duration::from_secs(60);
/// Moving a bulk value starts a call's time again, but a call that keeps starting over must end.
const MOST_RENEWALS: u32 = 8;
/// While connecting, one more node is tried this often.
const STAGGER: Duration = Duration::from_millis(100);

/// Nanoseconds on a clock that goes on while the host is suspended.
fn now() -> u64 {
    #[cfg(target_os = "linux")]
    let time = clock_gettime(ClockId::Boottime);
    #[cfg(not(target_os = "linux"))]
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// All that lasts as long as one number of the map.
#[derive(Debug)]
struct View {
    map: Arc<Map>,
    links: Vec<OnceLock<Arc<Link>>>,
    leased_until: AtomicU64,
}

impl View {
    fn new(map: Map) -> Arc<Self> {
        let links = map.nodes.iter().map(|_| OnceLock::new()).collect();
        Arc::new(Self { map: map.into(), links, leased_until: AtomicU64::new(0) })
    }

    fn runtime(&self, node: usize) -> Option<&Runtime> {
        self.links[node].get()?.runtime()
    }
}

#[derive(Debug)]
pub struct Cluster {
    /// What the diallers of all its nodes share.
    pub dialler: Dialler,
    /// That of the first node that it reached.
    transport: OnceLock<fabric::Transport>,
    current: Mutex<Arc<View>>,
    watcher: OnceLock<Thread>,
    /// Why etcd could not be read, if it last could not.
    trouble: Mutex<Option<Error>>,
    /// Versions count up from a random one.
    next_version: AtomicU64,
    doubts_until: AtomicU64,
    is_interrupted: AtomicBool,
}

impl From<membership::Error> for Error {
    fn from(error: membership::Error) -> Self {
        let why = error.to_string().into();
        match error {
            membership::Error::Setting(_) => Self::Setting(why),
            membership::Error::Denied(_) => Self::Denied(why),
            membership::Error::Incompatible(_) => Self::Incompatible(why),
            _ => Self::NotApplied(why),
        }
    }
}

impl Cluster {
    /// Reads the map, and connects to one node. The others are connected to as calls need them.
    pub fn connect(location: &Location, options: Options) -> Result<Arc<Self>, Error> {
        if options.transport == Some(fabric::Transport::Shm) {
            return Err(Error::Setting("a cluster is reached over rdma or tcp, not shm".into()));
        }
        let mut deadline = Deadline::after(options.timeout);
        deadline.start();
        let share = options.timeout / location.endpoints() as u32;
        let mut registry = Registry::new(location, &options.etcd, share)?;
        let (asked, (revision, map)) = (now(), registry.map()?);
        registry.set_timeout(POLL_LIMIT);
        let this = Arc::new(Self {
            dialler: Dialler::new(&location.to_string(), options),
            transport: OnceLock::new(),
            current: View::new(map.clone()).into(),
            watcher: OnceLock::new(),
            trouble: Mutex::default(),
            next_version: RandomState::new().hash_one(asked).into(),
            doubts_until: AtomicU64::new(0),
            is_interrupted: AtomicBool::new(false),
        });
        this.adopt(&map, asked);
        let own = Arc::downgrade(&this);
        let watcher = thread::Builder::new().name("farkv-map".into());
        let watcher = watcher.spawn(move || watch(&own, registry, revision, map));
        _ = this.watcher.set(watcher.map_err(Error::not_applied)?.thread().clone());
        let transport = this.with_any(deadline, |it| Ok(it.choice().transport))?;
        this.transport.get_or_init(|| transport);
        Ok(this)
    }

    fn view(&self) -> Arc<View> {
        lock(&self.current).clone()
    }

    pub fn map(&self) -> Arc<Map> {
        self.view().map.clone()
    }

    pub fn transport(&self) -> fabric::Transport {
        let current = self.with_connected(|it| it.choice().transport);
        current.or(self.transport.get().copied()).unwrap_or(fabric::Transport::Tcp)
    }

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

    /// Ends every call that has yet to finish, and every later one.
    pub fn interrupt(&self) {
        self.is_interrupted.store(true, Relaxed);
        let view = self.view();
        (0..view.links.len())
            .filter_map(|it| view.runtime(it))
            .for_each(|it| it.abort("the client was closed"));
    }

    /// Does something with the client of any node that is connected.
    pub fn with_connected<T>(&self, work: impl FnOnce(&Runtime) -> T) -> Option<T> {
        let view = self.view();
        (0..view.links.len()).find_map(|it| view.runtime(it)).map(work)
    }

    /// Likewise, but it waits for one that answers.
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

    /// Adds etcd's trouble, if it has any, to the reason for which a call gave up.
    pub fn explain(&self, error: Error) -> Error {
        match (error, &*lock(&self.trouble)) {
            (
                Error::NotApplied(why),
                Some(Error::NotApplied(more) | Error::Denied(more) | Error::Incompatible(more)),
            ) => Error::not_applied(format_args!("{why}; {more}")),
            (error, _) => error,
        }
    }

    /// Takes the map that etcd had at some moment since `asked`.
    fn adopt(&self, map: &Map, asked: u64) {
        let old = self.view();
        let view = if map.number == old.map.number { old.clone() } else { View::new(map.clone()) };
        map.lease().inspect(|it| view.leased_until.store(asked + it.as_nanos() as u64, Relaxed));
        if Arc::ptr_eq(&view, &old) {
            return;
        }
        *lock(&self.current) = view;
        for (index, node) in old.map.nodes.iter().enumerate() {
            if !map
                .nodes
                .iter()
                .any(|it| it.is_up && (it.id, &it.address) == (node.id, &node.address))
            {
                old.runtime(index).inspect(|it| it.abort("its node has left the cluster"));
            }
        }
        // Closing sessions takes a while, which neither a call nor the lease should wait for.
        _ = thread::Builder::new().name("farkv-closer".into()).spawn(move || {
            while Arc::strong_count(&old) > 1 {
                thread::sleep(Duration::from_millis(1));
            }
        });
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.watcher.get().inspect(|it| it.unpark());
    }
}

/// Reads the map three times a lease, and sooner when a call is stalled.
fn watch(cluster: &Weak<Cluster>, mut registry: Registry, mut revision: Revision, mut map: Map) {
    loop {
        thread::sleep(LEAST_POLL_PAUSE);
        thread::park_timeout(
            (Duration::from_micros(map.lease_micros) / 3).saturating_sub(LEAST_POLL_PAUSE),
        );
        if cluster.strong_count() == 0 {
            return;
        }
        let (asked, result) = (now(), registry.map_since(revision));
        let Some(cluster) = cluster.upgrade() else { return };
        let result = result.map(|news| {
            if let Some(news) = news {
                (revision, map) = news;
            }
            cluster.adopt(&map, asked);
        });
        let mut trouble = lock(&cluster.trouble);
        if let (Err(error), None) = (&result, &*trouble) {
            tracing::warn!("the cluster's map cannot be read for now: {error}");
        }
        *trouble = result.err().map(Error::from);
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
            let (node, mut dialler) = (map.node(node), self.cluster.dialler.anew());
            dialler.address.clone_from(&node.address);
            dialler.membership = Some(Membership { node: node.id.0, map: map.number });
            dialler.options.cache_bytes /= map.nodes.len();
            Link::new(dialler)
        })
    }

    fn sleep(&mut self) {
        self.cluster.watcher.get().inspect(|it| it.unpark());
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

    fn has_doubts(&self) -> bool {
        let until = self.cluster.doubts_until.load(Relaxed);
        until != 0 && now() < until
    }

    fn note_doubt(&self) {
        self.cluster.doubts_until.store(now() + DOUBT_TIME.as_nanos() as u64, Relaxed);
    }

    fn new_version(&self) -> Version {
        self.cluster.next_version.fetch_add(1, Relaxed).max(1).into()
    }

    #[expect(clippy::await_holding_lock, reason = "nobody waits on a seat: they try for it")]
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
            self.cluster.watcher.get().inspect(|it| it.unpark());
        }
        result.map_err(|stop| match (stop, worker.session().ending()) {
            (Stop::Failed(error), _) => error,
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
