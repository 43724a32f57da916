//! The gateway's threads.
//!
//! ```text
//! listeners ──> event loops ──> rounds: one batch for many connections
//!                    │  ^
//!                    v  │
//!                    pools: large values, many keys, and walks through the store
//! ```

mod connection;
mod event_loop;
mod listeners;
mod pool;
mod probes;
mod round;
mod socket;

use std::{
    io,
    sync::Arc,
    thread::{self, JoinHandle},
};

use anyhow::{Context, Result};

pub use self::listeners::Listeners;
use self::{
    event_loop::{Event, EventLoop, Inbox},
    listeners::SocketFile,
    pool::Pools,
};
use crate::gateway::Gateway;

/// Luau's compiler needs some tens of MiB for the longest chain of operators that a script can have.
const STACK_BYTES: usize = 128 << 20;

fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    thread::Builder::new().name(name.to_owned()).stack_size(STACK_BYTES).spawn(work)
}

/// Only the event loops have anything to finish. The other threads end with the process.
pub struct Threads {
    loops: Vec<(Inbox, JoinHandle<io::Result<()>>)>,
    _socket: Option<SocketFile>,
}

impl Threads {
    pub fn start(gateway: &Arc<Gateway>, listeners: Listeners) -> Result<Self> {
        let (pools, mut loops) = (Pools::start()?, Vec::new());
        for number in 0..gateway.counters.len() {
            let it = EventLoop::new(gateway.clone(), number, pools.clone())?;
            loops.push((it.inbox(), spawn("event loop", || it.run())?));
        }
        let _socket = listeners.serve(gateway, loops.iter().map(|it| it.0.clone()).collect())?;
        Ok(Self { loops, _socket })
    }

    pub fn are_running(&self) -> bool {
        !self.loops.iter().any(|it| it.1.is_finished())
    }

    /// Lets the commands that are under way end, and sends their replies.
    pub fn stop(self) -> Result<()> {
        self.loops.iter().for_each(|it| it.0.send(Event::Stop));
        self.loops
            .into_iter()
            .try_for_each(|it| Ok(it.1.join().ok().context("an event loop panicked")??))
    }
}
