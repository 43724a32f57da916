//! The thread that goes through the node's keys under one map.

use std::{
    sync::{Arc, Mutex, PoisonError},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use fabric::Deadline;
use kv_client::Client;
use membership::{NodeId, Progress};

use super::Joining;

pub struct Pass {
    pub map: u64,
    pub began: Instant,
    /// Its client while it has one, and whether it is to end.
    state: Arc<Mutex<(Option<Client>, bool)>>,
    thread: JoinHandle<Progress>,
}

impl Pass {
    pub fn start(joining: &Joining, id: NodeId, map: u64) -> Option<Self> {
        let (address, options) = (joining.location.to_string(), joining.options.clone());
        let state = Arc::new(Mutex::new((None, false)));
        let own = state.clone();
        let work = move || {
            let state = || own.lock().unwrap_or_else(PoisonError::into_inner);
            let client = match Client::connect_with(&address, options) {
                Ok(client) => client,
                Err(error) => return Progress::Failed(error.to_string()),
            };
            state().0 = Some(client.clone());
            if state().1 {
                client.interrupt();
            }
            let progress = client.reconcile(id, map);
            state().0 = None;
            progress
        };
        let thread =
            fabric::fork::spawn(thread::Builder::new().name("farkv-pass".into()), work).ok()?;
        Some(Self { map, began: Instant::now(), state, thread })
    }

    pub fn has_ended(&self) -> bool {
        self.thread.is_finished()
    }

    /// Its map and its result. Call it once it has ended.
    pub fn finish(self) -> (u64, Progress) {
        let result = self.thread.join();
        (self.map, result.unwrap_or_else(|_| Progress::Failed("its thread panicked".into())))
    }

    /// Has it end soon.
    fn interrupt(&self) {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        state.1 = true;
        state.0.as_ref().inspect(|it| it.interrupt());
    }
}

/// The passes that were interrupted, and are still closing their sessions.
#[derive(Default)]
pub struct Abandoned(Vec<Pass>);

impl Abandoned {
    pub fn add(&mut self, pass: Option<Pass>) {
        self.0.retain(|it| !it.has_ended());
        self.0.extend(pass.inspect(Pass::interrupt));
    }

    /// Waits for them, so that the other nodes get their goodbyes before this process exits.
    pub fn wait(&self, limit: Duration) {
        let mut deadline = Deadline::after(limit);
        while !self.0.iter().all(Pass::has_ended) && deadline.remaining().is_some() {
            deadline.sleep(Duration::from_millis(1));
        }
    }
}
