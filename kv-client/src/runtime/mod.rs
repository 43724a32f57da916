//! Runs the protocol for blocking callers: lanes, the control thread, and reconnection.

mod connection;
mod control;
mod dial;
mod pool;

use std::{
    pin::pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, Waker},
    thread,
    time::Duration,
};

use fabric::Deadline;
use layouts::control::{NodeStats, Opening};

use self::{
    connection::{Connection, LaneWorker},
    dial::Choice,
    pool::{Pool, try_lock},
};
use crate::{Error, Options, protocol::Stop, state::lock};

/// The pauses between attempts to reconnect grow up to this.
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// The result of a future that never suspends. The real lanes wait inside their calls.
#[inline(always)]
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => unreachable!("a blocking lane suspended"),
    }
}

#[derive(Debug)]
pub struct Runtime {
    address: String,
    options: Options,
    pool: Arc<Pool>,
    /// The latest session, which may have ended.
    current: Mutex<(Arc<Connection>, Choice)>,
    /// Held by the one thread that is reconnecting.
    dialling: Mutex<()>,
}

impl Runtime {
    pub fn connect(address: &str, options: Options) -> Result<Self, Error> {
        let pool = Arc::new(Pool::new(options.lanes));
        let mut deadline = Deadline::after(options.timeout);
        let (connection, choice, first) = dial::dial(address, &options, &pool, &mut deadline)?;
        pool.add(first);
        let current = Mutex::new((connection.clone(), choice));
        let this =
            Self { address: address.to_owned(), options, pool, current, dialling: Mutex::new(()) };
        for _ in 1..this.options.lanes {
            this.pool.add(connection.open_worker(&mut Deadline::after(this.options.timeout))?);
        }
        Ok(this)
    }

    pub fn choice(&self) -> Choice {
        lock(&self.current).1.clone()
    }

    fn connection(&self) -> Arc<Connection> {
        lock(&self.current).0.clone()
    }

    pub fn node_stats(&self) -> Result<NodeStats, Error> {
        let mut deadline = Deadline::after(self.options.timeout);
        Ok(dial::open(&self.address, &Opening::Stats, &mut deadline)?.2)
    }

    /// Does some work on a lane within one deadline, and again in a new session if its own ends.
    #[inline]
    pub fn run<T>(
        &self,
        mut work: impl FnMut(&mut LaneWorker) -> Result<T, Stop>,
    ) -> Result<T, Error> {
        let mut deadline = Deadline::after(self.options.timeout);
        let contended = || self.pool.grow(self.connection(), self.options.timeout);
        let Some(mut seat) = self.pool.take(&mut deadline, contended) else {
            return Err(self.too_late());
        };
        loop {
            if let Some(worker) = &mut *seat {
                worker.deadline = deadline;
                match work(worker) {
                    Ok(output) => return Ok(output),
                    Err(Stop::Failed(error)) => return Err(error),
                    Err(Stop::Disconnected) => deadline = worker.deadline,
                    Err(Stop::TimedOut | Stop::Starved(..)) => return Err(self.too_late()),
                }
            }
            *seat = None;
            *seat = Some(self.reopen(&mut deadline)?);
        }
    }

    /// A store in which this client cannot clean only seems full.
    #[cold]
    pub fn explain_full(&self) -> Error {
        match &*lock(&self.connection().cleaners_failure) {
            Some(why) => Error::not_applied(format_args!("memory needs cleaning first: {why}")),
            None => Error::Full,
        }
    }

    #[cold]
    fn too_late(&self) -> Error {
        let (address, timeout) = (&self.address, self.options.timeout);
        Error::not_applied(format_args!("the node at {address} did not answer within {timeout:?}"))
    }

    /// A lane of a live session. It keeps trying, so that calls ride out a restart of the node.
    #[cold]
    fn reopen(&self, deadline: &mut Deadline) -> Result<LaneWorker, Error> {
        let (mut pause, mut error) = (Duration::from_millis(1), self.too_late());
        while deadline.remaining().is_some() {
            match self.try_reopen(deadline) {
                Ok(Some(worker)) => return Ok(worker),
                Ok(None) => {}
                Err(fatal @ Error::Incompatible(_)) => return Err(fatal),
                Err(other) => (error, pause) = (other, LONGEST_PAUSE.min(pause * 2)),
            }
            thread::sleep(pause.min(deadline.remaining().unwrap_or_default()));
        }
        Err(error)
    }

    /// None if another thread is reconnecting.
    fn try_reopen(&self, deadline: &mut Deadline) -> Result<Option<LaneWorker>, Error> {
        let Some(dialling) = try_lock(&self.dialling) else { return Ok(None) };
        let old = self.connection();
        let Some(why) = old.session.ending() else {
            drop(dialling);
            return old.open_worker(deadline).map(Some);
        };
        let (new, choice, worker) = dial::dial(&self.address, &self.options, &self.pool, deadline)?;
        tracing::info!(
            "connected to {} again over {}, after: {why}",
            self.address,
            choice.transport
        );
        *lock(&self.current) = (new, choice);
        Ok(Some(worker))
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.pool.dismiss(|_| true);
        self.connection().close(self.options.timeout);
    }
}
