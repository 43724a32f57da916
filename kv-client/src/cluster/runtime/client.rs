//! The client of a cluster: it holds the routes of the latest map, which `following` brings it.

use std::{
    mem::replace,
    ops::Deref,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread::{self, Thread},
    time::Duration,
};

use fabric::{Deadline, fork::Process};
use membership::{Location, Map, Registry};

use super::{
    etcd::EtcdReader,
    following,
    routes::{Routes, now},
};
use crate::{
    Error,
    cluster::protocol::{Doubts, find_unchanged},
    runtime::{Backoff, Dialler, NodeClient},
    state::{lock, random},
};

/// Where a map came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Source {
    Node,
    /// Only etcd can say that the cluster has been made anew.
    Etcd,
}

#[derive(Debug)]
pub struct ClusterClient {
    /// What the diallers of all its nodes share.
    pub dialler: Dialler,
    /// That of the first node that it reached.
    transport: OnceLock<fabric::Transport>,
    current: Mutex<Arc<Routes>>,
    /// Held while the routes are replaced.
    adopting: Mutex<()>,
    follower: OnceLock<Thread>,
    /// Whether a call has taken the routes, and whether one has stalled, since the follower looked.
    pub(super) is_used: AtomicBool,
    pub(super) is_hurried: AtomicBool,
    /// When a node or etcd last confirmed the map, or etcd failed to.
    attempted: AtomicU64,
    /// Why etcd could not be read, if it last could not and no node has helped since.
    trouble: Mutex<Option<Error>>,
    /// Versions count up from a random one.
    pub(super) next_version: AtomicU64,
    pub(super) doubts: Doubts,
    pub(super) is_interrupted: AtomicBool,
}

fn no_routes() -> Arc<Routes> {
    Routes::new(Map::new(0, 1, 1, 0, Map::LEASE))
}

impl ClusterClient {
    /// Reads the map, and connects to one node. The others are connected to as calls need them.
    pub fn connect(location: &Location, dialler: Dialler) -> Result<ClusterHandle, Error> {
        let options = &dialler.options;
        if options.transport == Some(fabric::Transport::Shm) {
            return Err(Error::Setting("a cluster is reached over rdma or tcp, not shm".into()));
        }
        let mut deadline = Deadline::after(options.timeout);
        deadline.start();
        let share = options.timeout / location.endpoints() as u32;
        let mut etcd = EtcdReader::new(Registry::new(location, &options.etcd, share)?);
        let this = Arc::new(Self {
            dialler: Dialler { address: location.to_string(), sessions: Arc::default(), ..dialler },
            transport: OnceLock::new(),
            current: no_routes().into(),
            adopting: Mutex::default(),
            follower: OnceLock::new(),
            is_used: AtomicBool::new(true),
            is_hurried: AtomicBool::new(false),
            attempted: AtomicU64::new(0),
            trouble: Mutex::default(),
            next_version: random().into(),
            doubts: Doubts::default(),
            is_interrupted: AtomicBool::new(false),
        });
        let handle = ClusterHandle(this.clone(), Process::current());
        etcd.read(&Arc::downgrade(&this))?;
        _ = this.follower.set(following::start(&this, etcd).map_err(Error::not_applied)?);
        let transport = this.with_any(deadline, |it| Ok(it.transport()))?;
        this.transport.get_or_init(|| transport);
        Ok(handle)
    }

    /// Says that a call is stalled, and may need a newer map or a lease.
    pub(super) fn hurry(&self) {
        self.is_hurried.store(true, Relaxed);
        self.wake_follower();
    }

    #[cold]
    fn wake_follower(&self) {
        self.is_used.store(true, Relaxed);
        self.follower.get().inspect(|it| it.unpark());
    }

    /// The routes for a call. If the client has been idle, they may be out of date and have no lease.
    pub(super) fn routes(&self) -> Arc<Routes> {
        if !self.is_used.load(Relaxed) {
            self.wake_follower();
        }
        self.last_routes()
    }

    /// The same, without counting as a use.
    pub(super) fn last_routes(&self) -> Arc<Routes> {
        lock(&self.current).clone()
    }

    /// The map, for work that goes to each node directly, where no node would turn an old map away.
    /// If the client has been idle, this waits a moment for a current one.
    pub fn map(&self) -> Arc<Map> {
        let term = self.routes().map.term();
        let oldest = now().saturating_sub(term.as_nanos() as u64);
        let mut deadline = Deadline::after(self.dialler.options.timeout.min(3 * term));
        while self.attempted.load(Relaxed) < oldest
            && !self.lacks_source()
            && deadline.remaining().is_some()
        {
            deadline.sleep(Duration::from_millis(1));
        }
        self.routes().map.clone()
    }

    /// Whether the last attempt to confirm the map got help from neither a node nor etcd.
    fn lacks_source(&self) -> bool {
        lock(&self.trouble).is_some()
    }

    /// Forgets how the last attempt ended, which says nothing of the time after a rest.
    pub(super) fn note_idle(&self) {
        *lock(&self.trouble) = None;
    }

    /// Notes that a node or etcd has confirmed the map, or why etcd has not.
    pub(super) fn note_attempt(&self, trouble: Option<Error>) {
        self.attempted.store(now(), Relaxed);
        let mut last = lock(&self.trouble);
        if let (Some(error), None) = (&trouble, &*last) {
            tracing::warn!("the cluster's map cannot be read for now: {error}");
        }
        *last = trouble;
    }

    pub fn transport(&self) -> fabric::Transport {
        let current = self.with_connected(NodeClient::transport);
        current.or(self.transport.get().copied()).unwrap_or(fabric::Transport::Tcp)
    }

    /// Ends every call at its next step, and every later one. The sessions go on, so that they end
    /// with a goodbye and no node counts them as fenced.
    pub fn interrupt(&self) {
        self.is_interrupted.store(true, Relaxed);
    }

    /// Does something with the client of any node that is connected.
    pub fn with_connected<T>(&self, work: impl FnOnce(&NodeClient) -> T) -> Option<T> {
        let routes = self.last_routes();
        (0..routes.replicas.len()).find_map(|it| routes.client(it)).map(work)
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

    /// Takes a map, and a lease on it, unless the other source has brought a later map meanwhile.
    pub(super) fn adopt(&self, map: &Map, leased_until: Option<Duration>, source: Source) {
        let (_turn, old) = (lock(&self.adopting), self.last_routes());
        let routes = match map.seed == old.map.seed {
            true if map.number == old.map.number => old.clone(),
            true if map.number < old.map.number => return,
            false if source == Source::Node => return,
            _ => old.successor(map.clone()),
        };
        leased_until.map(|it| routes.leased_until.fetch_max(it.as_nanos() as u64, Relaxed));
        // A client that seldom calls would otherwise meet the last outage with each call.
        if self.dialler.health.is_troubled() && now() < routes.leased_until.load(Relaxed) {
            self.dialler.health.recover();
        }
        if Arc::ptr_eq(&routes, &old) {
            return;
        }
        *lock(&self.current) = routes;
        for (index, node) in old.map.nodes.iter().enumerate() {
            if find_unchanged(node, map).is_none() {
                old.client(index).inspect(|it| it.abort("its node has left the cluster"));
            }
        }
        // Closing sessions takes a while, which neither a call nor the lease should wait for.
        _ = crate::runtime::spawn("farkv-closer", move || {
            let mut pauses = Backoff::new(Duration::from_millis(1), Duration::from_millis(50));
            while Arc::strong_count(&old) > 1 {
                thread::sleep(pauses.next());
            }
        });
    }
}

/// The user's hold on it. Background threads hold it too for moments, and so cannot be left to close it.
#[derive(Debug)]
pub struct ClusterHandle(Arc<ClusterClient>, Process);

impl Deref for ClusterHandle {
    type Target = ClusterClient;

    fn deref(&self) -> &ClusterClient {
        &self.0
    }
}

impl Drop for ClusterHandle {
    fn drop(&mut self) {
        if self.1.is_current() {
            // The clients of its nodes come first, as they give back their segments.
            let routes = replace(&mut *lock(&self.current), no_routes());
            drop(routes);
            self.dialler.sessions.close();
        }
    }
}

impl Drop for ClusterClient {
    fn drop(&mut self) {
        self.wake_follower();
    }
}
