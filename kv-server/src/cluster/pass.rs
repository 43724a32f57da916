//! The thread that goes through the node's keys under one map.

use std::{
    sync::{Arc, Mutex, PoisonError},
    thread::{self, JoinHandle},
    time::Instant,
};

use kv_client::Client;
use membership::{NodeId, Progress};

use super::Joining;

/// Dropping it ends the pass, without waiting.
pub struct Pass {
    pub map: u64,
    pub began: Instant,
    /// Its client while it has one, and whether it is to end.
    state: Arc<Mutex<(Option<Client>, bool)>>,
    thread: Option<JoinHandle<Progress>>,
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
        Some(Self { map, began: Instant::now(), state, thread: Some(thread) })
    }

    pub fn has_ended(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// Its map and its result, if it has one.
    pub fn finish(mut self) -> Option<(u64, Progress)> {
        let result = self.thread.take_if(|it| it.is_finished())?.join();
        Some((self.map, result.unwrap_or_else(|_| Progress::Failed("its thread panicked".into()))))
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        state.1 = true;
        state.0.as_ref().inspect(|it| it.interrupt());
    }
}
