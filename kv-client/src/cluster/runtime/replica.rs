//! The way to one node under one map. It connects in the background, so that a node which does not
//! answer holds up no call beyond the map that names it.

use std::{
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::Duration,
};

use crate::{
    Error,
    runtime::{Checkout, Dialler, NodeClient, PooledLane},
    state::lock,
};

/// How long to leave a node alone that could not be reached.
const RETRY_PAUSE: Duration = Duration::from_millis(20);

#[derive(Debug)]
pub struct Replica {
    dialler: Dialler,
    client: OnceLock<NodeClient>,
    is_connecting: AtomicBool,
    failure: Mutex<Option<Error>>,
}

impl Replica {
    pub fn new(dialler: Dialler) -> Arc<Self> {
        let (client, is_connecting, failure) = Default::default();
        Arc::new(Self { dialler, client, is_connecting, failure })
    }

    pub fn client(&self) -> Option<&NodeClient> {
        self.client.get()
    }

    pub fn too_late(&self) -> Error {
        Error::not_applied(format_args!(
            "the node at {} did not answer in time",
            self.dialler.address
        ))
    }

    /// A lane of a live session, or else why there is none yet.
    pub fn check_out(self: &Arc<Self>) -> Result<Checkout<'_, PooledLane>, Error> {
        match self.client().map(NodeClient::check_out_briefly) {
            Some(None) => return Err(self.too_late()),
            Some(Some(lane)) if lane.as_ref().is_some_and(PooledLane::is_live) => {
                return Ok(lane);
            }
            _ => self.connect(),
        }
        Err(lock(&self.failure).clone().unwrap_or_else(|| self.too_late()))
    }

    fn connect(self: &Arc<Self>) {
        if self.is_connecting.swap(true, Ordering::Acquire) {
            return;
        }
        let this = self.clone();
        let connect = move || {
            let result = match this.client() {
                Some(client) => client.refill(),
                None => NodeClient::start(this.dialler.clone()).map(|it| _ = this.client.set(it)),
            };
            lock(&this.failure).clone_from(&result.as_ref().err().cloned());
            if result.is_err() {
                thread::sleep(RETRY_PAUSE);
            }
            this.is_connecting.store(false, Ordering::Release);
        };
        if crate::runtime::spawn("farkv-dialler", connect).is_err() {
            self.is_connecting.store(false, Ordering::Release);
        }
    }
}
