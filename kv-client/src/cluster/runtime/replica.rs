//! The way to one node, for as long as the maps have that node. It connects in the background, so
//! that a node which does not answer holds up no call beyond the map that names it.

use std::{
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::Duration,
};

use fabric::Deadline;
use layouts::control::Membership;
use membership::{Map, NodeInfo};

use crate::{
    Error,
    runtime::{Backoff, Checkout, Dialler, GRACE, Lag, NodeClient, PooledLane},
    state::lock,
};

/// How long to leave a node alone that could not be reached.
const RETRY_PAUSES: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(250));

#[derive(Debug)]
pub struct Replica {
    dialler: Dialler,
    /// What the dialler names to the node.
    membership: Arc<Mutex<Membership>>,
    /// The size of all the client's address caches, and this node's share of that.
    total_cache_bytes: usize,
    cache_bytes: Mutex<usize>,
    client: OnceLock<NodeClient>,
    is_connecting: AtomicBool,
    failure: Mutex<Option<Error>>,
    pauses: Mutex<Backoff>,
    pub lag: Arc<Lag>,
}

impl Replica {
    /// `dialler` is the whole cluster's.
    pub fn new(mut dialler: Dialler, node: &NodeInfo, map: &Map) -> Arc<Self> {
        let membership = Arc::new(Mutex::new(Membership { node: node.id.0, map: map.number }));
        let total_cache_bytes = dialler.options.cache_bytes;
        dialler.address.clone_from(&node.address);
        dialler.membership = Some(membership.clone());
        dialler.health = Arc::default();
        dialler.options.cache_bytes /= map.nodes.len();
        let cache_bytes = dialler.options.cache_bytes.into();
        let (client, is_connecting, failure, lag) = Default::default();
        Arc::new(Self {
            dialler,
            membership,
            total_cache_bytes,
            cache_bytes,
            client,
            is_connecting,
            failure,
            pauses: RETRY_PAUSES.into(),
            lag,
        })
    }

    /// Takes it on to a later map, unless its node needs a new session for each. The session itself
    /// enters that map when a call first needs it to.
    pub fn follow(&self, map: &Map) -> bool {
        if self.client().is_some_and(|it| !it.can_change_maps()) {
            return false;
        }
        lock(&self.membership).map = map.number;
        *lock(&self.pauses) = RETRY_PAUSES;
        *lock(&self.cache_bytes) = self.total_cache_bytes / map.nodes.len();
        self.fit_cache();
        true
    }

    fn fit_cache(&self) {
        let bytes = lock(&self.cache_bytes);
        self.client().inspect(|it| it.resize_cache(*bytes));
    }

    fn start_client(&self) -> Result<(), Error> {
        let client = NodeClient::start(self.dialler.clone())?;
        // If the map changed meanwhile, a node of wire 1 would wait for this session and fence it.
        if client.can_change_maps() || client.requested_map() == Some(lock(&self.membership).map) {
            _ = self.client.set(client);
        }
        Ok(())
    }

    pub fn client(&self) -> Option<&NodeClient> {
        self.client.get()
    }

    /// Whether a call would wait for it. None waits for a node that is known to be down.
    pub fn is_lagging(&self) -> bool {
        let is_connected = self.client().is_some() && !self.is_connecting.load(Ordering::Relaxed);
        (self.lag.is_lagging() || !is_connected || self.dialler.health.is_troubled())
            && self.dialler.health.outage().is_none()
    }

    pub fn too_late(&self) -> Error {
        Error::not_applied(format_args!(
            "the node at {} did not answer in time",
            self.dialler.address
        ))
    }

    /// A lane of a live session, or else why there is none yet.
    pub fn check_out(self: &Arc<Self>, call: Deadline) -> Result<Checkout<'_, PooledLane>, Error> {
        if self.dialler.health.is_troubled() {
            return Err(self.dialler.health.outage().unwrap_or_else(|| self.too_late()));
        }
        match self.client().map(|it| it.check_out_briefly(call)) {
            Some(None) => return Err(self.too_late()),
            Some(Some(lane)) if lane.as_ref().is_some_and(PooledLane::is_live) => {
                return Ok(lane);
            }
            _ => self.connect(),
        }
        Err(lock(&self.failure).clone().unwrap_or_else(|| self.too_late()))
    }

    /// Has a client that fails fast find out whether the node is down.
    pub fn suspect(self: &Arc<Self>) {
        if !self.dialler.options.fails_fast() {
            return;
        }
        // A first session takes longer to open than a lane does.
        let grace = if self.client().is_some() { GRACE } else { 10 * GRACE };
        let mend = |this: &Self| {
            let result = this.client().map_or_else(|| this.start_client(), NodeClient::mend);
            this.fit_cache();
            result
        };
        self.dialler.health.suspect_and_mend(self.too_late(), grace, Arc::downgrade(self), mend);
    }

    fn connect(self: &Arc<Self>) {
        if self.dialler.options.fails_fast() {
            return self.suspect();
        }
        if self.is_connecting.swap(true, Ordering::Acquire) {
            return;
        }
        let this = self.clone();
        let connect = move || {
            let result = match this.client() {
                Some(client) => client.refill(),
                None => this.start_client(),
            };
            this.fit_cache();
            lock(&this.failure).clone_from(&result.as_ref().err().cloned());
            match result {
                Ok(()) => *lock(&this.pauses) = RETRY_PAUSES,
                Err(_) => {
                    let pause = lock(&this.pauses).next();
                    thread::sleep(pause);
                }
            }
            this.is_connecting.store(false, Ordering::Release);
        };
        if crate::runtime::spawn("farkv-dialler", connect).is_err() {
            self.is_connecting.store(false, Ordering::Release);
        }
    }
}
