//! The client of a cluster: it follows the map in etcd, and holds the routes of the latest.

use std::{
    sync::{
        Arc, Mutex, OnceLock, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread::{self, Thread},
    time::Duration,
};

use fabric::Deadline;
use membership::{Location, Map, Registry, Revision};

use super::routes::{Routes, now};
use crate::{
    Error,
    cluster::protocol::{Doubts, find_unchanged},
    runtime::{Dialler, NodeClient},
    state::{lock, random},
};

/// However many calls are stalled, etcd is asked no more often than this.
const LEAST_POLL_PAUSE: Duration = Duration::from_millis(40);
/// How long an endpoint is given before the next is tried.
const POLL_LIMIT: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct ClusterClient {
    /// What the diallers of all its nodes share.
    pub dialler: Dialler,
    /// That of the first node that it reached.
    transport: OnceLock<fabric::Transport>,
    current: Mutex<Arc<Routes>>,
    watcher: OnceLock<Thread>,
    /// Why etcd could not be read, if it last could not.
    trouble: Mutex<Option<Error>>,
    /// Versions count up from a random one.
    pub(super) next_version: AtomicU64,
    pub(super) doubts: Doubts,
    pub(super) is_interrupted: AtomicBool,
}

impl ClusterClient {
    /// Reads the map, and connects to one node. The others are connected to as calls need them.
    pub fn connect(location: &Location, dialler: Dialler) -> Result<Arc<Self>, Error> {
        let options = dialler.options.clone();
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
            dialler: Dialler { address: location.to_string(), ..dialler },
            transport: OnceLock::new(),
            current: Routes::new(map.clone()).into(),
            watcher: OnceLock::new(),
            trouble: Mutex::default(),
            next_version: random().into(),
            doubts: Doubts::default(),
            is_interrupted: AtomicBool::new(false),
        });
        this.adopt(&map, asked);
        let own = Arc::downgrade(&this);
        let watcher =
            crate::runtime::spawn("farkv-map", move || watch(&own, registry, revision, map));
        _ = this.watcher.set(watcher.map_err(Error::not_applied)?);
        let transport = this.with_any(deadline, |it| Ok(it.transport()))?;
        this.transport.get_or_init(|| transport);
        Ok(this)
    }

    /// Has the map read again soon.
    pub(super) fn hurry(&self) {
        self.watcher.get().inspect(|it| it.unpark());
    }

    pub(super) fn routes(&self) -> Arc<Routes> {
        lock(&self.current).clone()
    }

    pub fn map(&self) -> Arc<Map> {
        self.routes().map.clone()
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
        let routes = self.routes();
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

    /// Takes the map that etcd had at some moment since `asked`.
    fn adopt(&self, map: &Map, asked: u64) {
        let old = self.routes();
        let routes =
            if map.number == old.map.number { old.clone() } else { old.successor(map.clone()) };
        map.lease().inspect(|it| routes.leased_until.store(asked + it.as_nanos() as u64, Relaxed));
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
            while Arc::strong_count(&old) > 1 {
                thread::sleep(Duration::from_millis(1));
            }
        });
    }
}

impl Drop for ClusterClient {
    fn drop(&mut self) {
        self.hurry();
    }
}

/// Reads the map three times a lease, and sooner when a call is stalled.
fn watch(
    cluster: &Weak<ClusterClient>,
    mut registry: Registry,
    mut revision: Revision,
    mut map: Map,
) {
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
