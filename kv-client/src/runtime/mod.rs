//! Runs the protocol for blocking callers: lanes, the control thread, and reconnection.

mod connection;
mod control;
mod dial;
mod pool;

use std::{
    pin::pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Waker},
    thread,
    time::Duration,
};

use fabric::{Areas, Deadline, Lane};
use layouts::control::{NodeStats, Opening};

pub use self::connection::LaneWorker;
use self::{
    connection::Connection,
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
    pub areas: Areas,
    pool: Arc<Pool>,
    /// The latest session, which may have ended.
    current: Mutex<(Arc<Connection>, Choice)>,
    /// Held by the one thread that is reconnecting.
    dialling: Mutex<()>,
    /// Whether the latest session is over `shm`.
    is_mapped: AtomicBool,
}

impl Runtime {
    pub fn connect(address: &str, options: Options) -> Result<Self, Error> {
        let pool = Arc::new(Pool::new(options.lanes));
        let (areas, mut deadline) = (Areas::default(), Deadline::after(options.timeout));
        let (connection, choice, first) =
            dial::dial(address, &options, &areas, &pool, &mut deadline)?;
        let is_mapped = first.conduit().mapping().is_some().into();
        pool.add(first);
        let current = Mutex::new((connection.clone(), choice));
        let this = Self {
            address: address.to_owned(),
            options,
            areas,
            pool,
            current,
            dialling: Mutex::new(()),
            is_mapped,
        };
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

    /// How many lanes were asked for.
    pub fn lanes(&self) -> usize {
        self.options.lanes
    }

    pub fn node_stats(&self, timeout: Duration) -> Result<NodeStats, Error> {
        let mut deadline = Deadline::after(timeout);
        Ok(dial::open(&self.address, &Opening::Stats, &mut deadline)?.2)
    }

    /// Does some work on a lane within one deadline, and again in a new session if its own ends.
    #[inline]
    pub fn run<T>(
        &self,
        timeout: Duration,
        mut work: impl FnMut(&mut LaneWorker) -> Result<T, Stop>,
    ) -> Result<T, Error> {
        if timeout.is_zero() {
            return Err(Error::not_applied("the deadline passed before the call could begin"));
        }
        let mut deadline = Deadline::after(timeout);
        let contended = || self.pool.grow(self.connection(), self.options.timeout);
        let Some(mut seat) = self.pool.take(&mut deadline, contended) else {
            return Err(self.too_late(timeout));
        };
        loop {
            if let Some(worker) = &mut *seat {
                worker.deadline = deadline;
                match work(worker) {
                    Ok(output) => return Ok(output),
                    Err(Stop::Failed(error)) => return Err(error),
                    Err(Stop::Disconnected) => deadline = worker.deadline,
                    Err(Stop::TimedOut | Stop::Starved(..)) => return Err(self.too_late(timeout)),
                }
            }
            *seat = None;
            *seat = Some(self.reopen(&mut deadline)?);
        }
    }

    /// Does some work with no time to wait, if a lane is idle and its verbs complete at once.
    pub fn without_waiting(&self, work: impl FnOnce(&mut LaneWorker)) {
        if self.is_mapped.load(Ordering::Relaxed)
            && let Some(mut seat) = self.pool.take_idle()
            && let Some(worker) = seat.as_mut().filter(|it| it.conduit().mapping().is_some())
        {
            worker.deadline = Deadline::after(Duration::ZERO);
            work(worker);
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
    pub fn too_late(&self, timeout: Duration) -> Error {
        let address = &self.address;
        Error::not_applied(format_args!("the node at {address} did not answer within {timeout:?}"))
    }

    /// A lane of a live session. It keeps trying, so that calls ride out a restart of the node.
    #[cold]
    fn reopen(&self, deadline: &mut Deadline) -> Result<LaneWorker, Error> {
        let (mut pause, mut error) = (Duration::from_millis(1), self.too_late(deadline.limit()));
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
        let (new, choice, worker) =
            dial::dial(&self.address, &self.options, &self.areas, &self.pool, deadline)?;
        tracing::info!(
            "connected to {} again over {}, after: {why}",
            self.address,
            choice.transport
        );
        *lock(&self.current) = (new, choice);
        self.is_mapped.store(worker.conduit().mapping().is_some(), Ordering::Relaxed);
        Ok(Some(worker))
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        self.pool.dismiss(|_| true);
        self.connection().close(self.options.timeout);
    }
}
