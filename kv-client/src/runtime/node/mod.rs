//! The client of one node: lends its lanes to calls, and connects again when a session ends.

mod mending;
#[cfg(feature = "cluster")]
mod replica;

use std::{
    sync::{
        Arc, Mutex, PoisonError, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use fabric::{
    Deadline, Lane, Transport,
    fork::{self, Process},
};

use super::{
    backoff::Backoff,
    connection::Connection,
    dial::Dialler,
    health::GRACE,
    pool::{Checkout, try_lock},
    pooled_lane::{LanePool, PooledLane},
    router::Choice,
};
use crate::{Error, Options, protocol::engine::Stop, state::lock};

const RECONNECTION_PAUSES: Backoff =
    Backoff::new(Duration::from_millis(2), Duration::from_millis(250));
/// How soon to look whether another thread has reconnected.
const POLL_PAUSE: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub struct NodeClient {
    pub dialler: Dialler,
    pool: Arc<LanePool>,
    /// The latest session, which may have ended.
    current: Mutex<Arc<Connection>>,
    /// Held by the one thread that is reconnecting.
    dialling: Mutex<()>,
    /// Whether the latest session is over `shm`.
    is_mapped: AtomicBool,
    /// Itself, if it fails fast and is no part of a cluster's client. It then opens lanes only in the background.
    mended: Option<Weak<Self>>,
    process: Process,
}

impl NodeClient {
    pub fn start(dialler: Dialler) -> Result<Self, Error> {
        let Options { lanes, timeout, .. } = dialler.options;
        // The collector is made once, and a child that was forked meanwhile would wait for that.
        fork::postponed(crossbeam_epoch::default_collector);
        let pool = Arc::new(LanePool::new(lanes));
        let (connection, first) = dialler.dial(&pool, None, &mut Deadline::after(timeout))?;
        let is_mapped = first.worker.lane().mapping().is_some().into();
        pool.add(first);
        let this = Self {
            dialler,
            pool,
            current: connection.clone().into(),
            dialling: Mutex::new(()),
            is_mapped,
            mended: None,
            process: Process::current(),
        };
        if this.dialler.membership.is_some() {
            // Every write to a node that has just joined waits for this, so one lane must do.
            this.add_lanes(lanes - 1);
            return Ok(this);
        }
        for _ in 1..lanes {
            this.pool.add(PooledLane::open(
                &connection,
                &this.pool,
                &mut Deadline::after(timeout),
            )?);
        }
        Ok(this)
    }

    /// Makes it the whole of a user's client.
    pub fn into_shared(mut self) -> Arc<Self> {
        Arc::new_cyclic(|own| {
            self.mended = self.options().fails_fast().then(|| own.clone());
            self
        })
    }

    pub fn choice(&self) -> Choice {
        self.connection().router.choice()
    }

    pub fn transport(&self) -> Transport {
        self.connection().router.transport()
    }

    pub fn served(&self) -> Vec<Transport> {
        self.connection().router.served()
    }

    pub fn session(&self) -> Arc<crate::state::Session> {
        self.connection().session.clone()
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
    pub fn with_lane<T>(
        &self,
        timeout: Duration,
        mut work: impl FnMut(&mut PooledLane) -> Result<T, Stop>,
    ) -> Result<T, Error> {
        if timeout.is_zero() {
            return Err(Error::not_applied("the deadline passed before the call could begin"));
        }
        let idle = if self.dialler.health.is_troubled() { None } else { self.pool.take_idle() };
        let (mut entry, mut deadline) = match idle {
            Some(entry) => (entry, Deadline::after(timeout)),
            None => self.await_lane(Deadline::after(timeout))?,
        };
        loop {
            if let Some(lane) = &mut *entry {
                *lane.worker.deadline() = deadline;
                match work(lane) {
                    Ok(output) => return Ok(output),
                    Err(Stop::Failed(error)) => return Err(error),
                    Err(Stop::Disconnected) => deadline = *lane.worker.deadline(),
                    Err(Stop::NoMemoryInTime) => return Err(Error::no_memory_in_time()),
                    Err(Stop::BehindOtherLane) => return Err(Error::behind_other_lane()),
                    Err(Stop::TimedOut | Stop::Suspended) => return Err(self.time_out(timeout)),
                }
            }
            *entry = None;
            if self.mended.is_some() {
                drop(entry);
                (entry, deadline) = self.await_mending(deadline)?;
            } else {
                deadline = *entry.insert(self.reopen(deadline)?).worker.deadline();
            }
        }
    }

    /// An entry of the pool that nobody is using, and the deadline that the wait for it has begun.
    #[cold]
    fn await_lane(
        &self,
        mut deadline: Deadline,
    ) -> Result<(Checkout<'_, PooledLane>, Deadline), Error> {
        loop {
            self.dialler.health.await_verdict(&mut deadline)?;
            let is_troubled = || self.dialler.health.is_troubled();
            match self.pool.await_idle(
                &mut deadline,
                Duration::ZERO,
                &|| self.add_lanes(1),
                &is_troubled,
            ) {
                Some(entry) => return Ok((entry, deadline)),
                None if deadline.remaining().is_some() => {}
                None => return Err(self.time_out(deadline.limit())),
            }
        }
    }

    /// Opens more lanes in the background. That needs the node's CPU, which a call must not wait for.
    fn add_lanes(&self, count: usize) {
        if count == 0 {
            return;
        }
        let (connection, timeout) = (self.connection(), self.options().timeout);
        self.pool.grow(move |pool| {
            for _ in 0..count {
                pool.add(PooledLane::open(&connection, pool, &mut Deadline::after(timeout))?);
                // The control thread drops the lanes of a session that ends, and may have missed this one.
                if connection.session.has_ended() {
                    pool.dismiss(|it| !it.is_live());
                }
            }
            Ok(())
        });
    }

    /// Does some work with no time to wait, if a lane is idle and its verbs complete at once.
    pub fn with_mapped_lane(&self, work: impl FnOnce(&mut PooledLane)) {
        if self.is_mapped.load(Ordering::Relaxed)
            && !self.dialler.health.is_troubled()
            && let Some(mut entry) = self.pool.take_idle()
            && let Some(lane) = entry.as_mut().filter(|it| it.worker.lane().mapping().is_some())
        {
            *lane.worker.deadline() = Deadline::after(Duration::ZERO);
            work(lane);
        }
    }

    /// The error for a call that was refused memory. If this client cannot clean, the store only seems full.
    #[cold]
    pub fn explain_full(&self) -> Error {
        match &*lock(&self.connection().cleaners_failure) {
            Some(why) => Error::not_applied(format_args!("memory needs cleaning first: {why}")),
            None => Error::Full,
        }
    }

    /// A lane of a live session, with this deadline. It keeps trying, so that calls ride out a restart of the node.
    #[cold]
    fn reopen(&self, mut deadline: Deadline) -> Result<PooledLane, Error> {
        let (mut pauses, mut error) =
            (RECONNECTION_PAUSES, self.dialler.too_late(deadline.limit()));
        while deadline.remaining().is_some() {
            let pause = match self.try_reopen(&mut deadline) {
                Ok(Some(mut lane)) => {
                    *lane.worker.deadline() = deadline;
                    return Ok(lane);
                }
                Ok(None) => POLL_PAUSE,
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
    fn try_reopen(&self, deadline: &mut Deadline) -> Result<Option<PooledLane>, Error> {
        let Some(dialling) = try_lock(&self.dialling) else { return Ok(None) };
        let old = self.connection();
        let Some(why) = old.session.end_reason() else {
            drop(dialling);
            return PooledLane::open(&old, &self.pool, deadline).map(Some);
        };
        let (new, lane) = self.dialler.dial(&self.pool, Some(old.clone()), deadline)?;
        let choice = new.router.choice();
        tracing::info!(
            "connected to {} again over {}, after: {why}",
            self.dialler.address,
            choice.transport
        );
        self.dialler.meters.note_reconnection();
        self.dialler.meters.note_switch(old.router.transport(), &choice);
        *lock(&self.current) = new;
        self.is_mapped.store(lane.worker.lane().mapping().is_some(), Ordering::Relaxed);
        Ok(Some(lane))
    }
}

impl Drop for NodeClient {
    fn drop(&mut self) {
        if !self.process.is_current() {
            // The session is the parent's, its locks may be held, and its memory is not mapped here.
            let current = self.current.get_mut().unwrap_or_else(PoisonError::into_inner);
            return std::mem::forget((self.pool.clone(), current.clone()));
        }
        self.pool.dismiss(|_| true);
        let is_troubled = self.dialler.health.is_troubled();
        self.connection().close(if is_troubled { GRACE } else { self.options().timeout });
    }
}
