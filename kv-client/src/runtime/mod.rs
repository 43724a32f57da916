//! Runs the protocol for blocking callers: lanes, the control thread, and reconnection.

mod address;
mod backoff;
mod connection;
mod control;
mod dial;
mod meters;
mod pool;
mod wired;

use std::{
    io,
    pin::pin,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Waker},
    thread::{self, Thread},
    time::Duration,
};

use fabric::{
    Deadline, Lane, Transport,
    fork::{self, Process},
};

#[cfg(feature = "cluster")]
pub use self::wired::Wired;
pub use self::{
    address::reach, backoff::Backoff, connection::Choice, dial::Dialler, pool::Taken,
    wired::LaneWorker,
};
use self::{
    connection::Connection,
    pool::{Pool, try_lock},
};
use crate::{Error, Options, protocol::Stop, state::lock};

const RECONNECTION_PAUSES: Backoff =
    Backoff::new(Duration::from_millis(2), Duration::from_millis(250));
/// How soon to look whether another thread has reconnected.
const GLANCE: Duration = Duration::from_millis(1);

/// The result of a future whose lanes wait inside their calls. A cluster's suspend now and then, but
/// need no waking.
#[inline(always)]
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return output;
        }
    }
}

/// Starts a thread that is never joined.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<Thread> {
    fork::spawn(thread::Builder::new().name(name.into()), work).map(|it| it.thread().clone())
}

#[derive(Debug)]
pub struct Runtime {
    pub dialler: Dialler,
    pool: Arc<Pool>,
    /// The latest session, which may have ended.
    current: Mutex<Arc<Connection>>,
    /// Held by the one thread that is reconnecting.
    dialling: Mutex<()>,
    /// Whether the latest session is over `shm`.
    is_mapped: AtomicBool,
    process: Process,
}

impl Runtime {
    pub fn start(dialler: Dialler) -> Result<Self, Error> {
        let Options { lanes, timeout, .. } = dialler.options;
        // The collector is made once, and a child that was forked meanwhile would wait for that.
        fork::postponed(crossbeam_epoch::default_collector);
        let pool = Arc::new(Pool::new(lanes));
        let (connection, first) = dialler.dial(&pool, None, &mut Deadline::after(timeout))?;
        let is_mapped = first.conduit().mapping().is_some().into();
        pool.add(first);
        let this = Self {
            dialler,
            pool,
            current: connection.clone().into(),
            dialling: Mutex::new(()),
            is_mapped,
            process: Process::current(),
        };
        for _ in 1..lanes {
            this.pool.add(connection.open_worker(&mut Deadline::after(timeout))?);
        }
        Ok(this)
    }

    pub fn choice(&self) -> Choice {
        lock(&self.connection().choice).clone()
    }

    pub fn transport(&self) -> Transport {
        Transport::ALL[usize::from(lock(&self.current).route.load(Ordering::Relaxed))]
    }

    pub fn served(&self) -> Vec<Transport> {
        self.connection().served.clone()
    }

    fn connection(&self) -> Arc<Connection> {
        lock(&self.current).clone()
    }

    #[inline(always)]
    pub fn options(&self) -> &Options {
        &self.dialler.options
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
        let (mut seat, mut deadline) = match self.pool.take_idle() {
            Some(seat) => (seat, Deadline::after(timeout)),
            None => self.await_seat(timeout).ok_or_else(|| self.dialler.too_late(timeout))?,
        };
        loop {
            if let Some(worker) = &mut *seat {
                worker.deadline = deadline;
                match work(worker) {
                    Ok(output) => return Ok(output),
                    Err(Stop::Failed(error)) => return Err(error),
                    Err(Stop::Disconnected) => deadline = worker.deadline,
                    Err(Stop::NoMemoryInTime) => return Err(Error::no_memory_in_time()),
                    Err(Stop::TimedOut | Stop::Starved(..)) => {
                        return Err(self.dialler.too_late(timeout));
                    }
                }
            }
            *seat = None;
            deadline = seat.insert(self.reopen(deadline)?).deadline;
        }
    }

    /// A seat that nobody is using, and the deadline that the wait for it has begun.
    #[cold]
    fn await_seat(&self, timeout: Duration) -> Option<(Taken<'_>, Deadline)> {
        let mut deadline = Deadline::after(timeout);
        let contended = || self.pool.grow(self.connection(), self.options().timeout);
        Some((self.pool.await_idle(&mut deadline, &contended)?, deadline))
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

    /// A lane of a live session, with this deadline. It keeps trying, so that calls ride out a restart of the node.
    #[cold]
    fn reopen(&self, mut deadline: Deadline) -> Result<LaneWorker, Error> {
        let (mut pauses, mut error) =
            (RECONNECTION_PAUSES, self.dialler.too_late(deadline.limit()));
        while deadline.remaining().is_some() {
            let pause = match self.try_reopen(&mut deadline) {
                Ok(Some(mut worker)) => {
                    worker.deadline = deadline;
                    return Ok(worker);
                }
                Ok(None) => GLANCE,
                Err(other @ Error::NotApplied(_)) => {
                    error = other;
                    pauses.next()
                }
                Err(fatal) => return Err(fatal),
            };
            deadline.sleep(pause);
        }
        Err(error)
    }

    /// None if another thread is reconnecting.
    fn try_reopen(&self, deadline: &mut Deadline) -> Result<Option<LaneWorker>, Error> {
        let Some(dialling) = try_lock(&self.dialling) else { return Ok(None) };
        let old = self.connection();
        let Some(why) = old.session.ending() else {
            drop(dialling);
            // A lane that cannot be opened over `rdma` has lost its path as surely as one that fails.
            return old.open_worker(deadline).map(Some).inspect_err(|error| {
                if self.options().transport.is_none() && old.has_lost_path.load(Ordering::Relaxed) {
                    old.abort(&error.to_string());
                }
            });
        };
        let (new, worker) = self.dialler.dial(&self.pool, Some(&old), deadline)?;
        let choice = lock(&new.choice).clone();
        tracing::info!(
            "connected to {} again over {}, after: {why}",
            self.dialler.address,
            choice.transport
        );
        self.dialler.meters.note_reconnection();
        self.dialler.meters.note_switch(lock(&old.choice).transport, &choice);
        *lock(&self.current) = new;
        self.is_mapped.store(worker.conduit().mapping().is_some(), Ordering::Relaxed);
        Ok(Some(worker))
    }
}

/// A cluster's calls go to several nodes, and so must never wait long for one.
#[cfg(feature = "cluster")]
impl Runtime {
    pub fn take_briefly(&self) -> Option<Taken<'_>> {
        self.pool.take_idle().or_else(|| Some(self.await_seat(GLANCE)?.0))
    }

    /// Gives a lane of a live session to each idle seat that has none.
    pub fn refill(&self) -> Result<(), Error> {
        let vacant = || {
            let is_vacant = |it: &Taken<'_>| it.as_ref().is_none_or(|it| it.session().has_ended());
            self.pool.idle().find(is_vacant)
        };
        while vacant().map(|mut seat| seat.take()).is_some() {
            let Some(worker) = self.try_reopen(&mut Deadline::after(self.options().timeout))?
            else {
                thread::sleep(GLANCE);
                continue;
            };
            // Calls take a vacant seat only for as long as it takes to see that it is.
            if let Some(mut seat) = (0..100).find_map(|_| {
                vacant().or_else(|| {
                    thread::sleep(GLANCE / 10);
                    None
                })
            }) {
                *seat = Some(worker);
            }
        }
        Ok(())
    }

    /// Ends the session, and so every wait on its lanes.
    pub fn abort(&self, reason: &str) {
        self.connection().abort(reason);
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        if !self.process.is_current() {
            // The session is the parent's, its locks may be held, and its memory is not mapped here.
            let current = self.current.get_mut().unwrap_or_else(PoisonError::into_inner);
            return std::mem::forget((self.pool.clone(), current.clone()));
        }
        self.pool.dismiss(|_| true);
        self.connection().close(self.options().timeout);
    }
}
