//! A real lane with its session's connection, which is what the protocol runs on.

use std::{
    cell::{Cell, OnceCell},
    future::poll_fn,
    mem::{replace, take},
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    task::Poll,
    time::{Duration, Instant},
};

use fabric::{
    AnyLane, Batch, Copying, Deadline, Direct, Fitness, HazardPointers, Lane, LaneError, Transport,
    Watcher,
};
use layouts::control::least_patience;

use super::{
    connection::Connection,
    lag::{Lag, Silence},
    replacement::Replacement,
    router::Retry,
    threads::block_on,
};
use crate::{Error, protocol::engine::SessionLane, state::Session};

/// How long a lane that shares its thread waits before the others get their turn.
const SLICE: Duration = Duration::from_millis(2);

/// The same for a copy, which stalls once its socket's buffer is full.
const COPY_TURN: Duration = Duration::from_micros(100);

/// How often a call looks whether another lane's timed-out write has completed.
const TENDING_PAUSE: Duration = Duration::from_millis(1);

/// A call with less time than this does not open a lane itself. If it ran out of time, that would say
/// nothing of the node, and must not end the session.
const OPENING_TIME: Duration = Duration::from_secs(2);

/// The lanes of a client that no thread is using.
pub trait IdleLanes: Send + Sync {
    /// Has each idle lane of a session do what the node, or another lane, may be waiting for.
    fn tend(&self, session: &Arc<Session>);
}

#[derive(Debug)]
pub struct ConnectedLane {
    lane: AnyLane,
    pub transport: Transport,
    /// The router's revision that it has followed.
    revision: u32,
    replacement: Option<Replacement>,
    /// Whether it has posted anything since this was last cleared.
    pub was_used: Cell<bool>,
    as_card: bool,
    pub connection: Arc<Connection>,
    others: Weak<dyn IdleLanes>,
    /// In a call that is being timed, how long it has waited for verbs.
    pub on_wire: Cell<Option<Duration>>,
    /// Whether it shares its thread with lanes to other nodes, and so suspends where it would wait.
    shares_thread: Cell<bool>,
    /// Where it then says whether its node lags, and how long it has had no answer.
    lag: OnceCell<Arc<Lag>>,
    silence: Silence,
}

impl ConnectedLane {
    pub fn new(lane: AnyLane, connection: Arc<Connection>, others: Weak<dyn IdleLanes>) -> Self {
        Self {
            transport: lane.transport(),
            lane,
            revision: 0,
            replacement: None,
            was_used: Cell::new(true),
            as_card: connection.as_card,
            connection,
            others,
            on_wire: Cell::new(None),
            shares_thread: Cell::new(false),
            lag: OnceCell::new(),
            silence: Silence::default(),
        }
    }

    /// From now on it suspends where it would wait, so that lanes to other nodes get their turn.
    #[cfg(feature = "cluster")]
    pub fn share_thread(&self, lag: &Arc<Lag>) {
        self.lag.get_or_init(|| lag.clone());
        self.shares_thread.set(true);
    }

    /// A client that may use `tcp` copies memory that it cannot pin, as it would there.
    pub fn register(&self, bytes: &[u8]) -> Result<(), Error> {
        let router = &self.connection.router;
        match router.connector()?.pin_areas(Some(bytes)) {
            Err(why) if router.card.has_fallback => {
                tracing::warn!("this memory will be copied: {why}")
            }
            result => result.map_err(Error::not_applied)?,
        }
        Ok(())
    }

    pub fn holds_removed_device(&self) -> bool {
        self.lane.holds_removed_device()
            || self.replacement.as_ref().is_some_and(Replacement::holds_removed_device)
    }

    /// Does some work on the transport, times it if that is asked for, and notes a lost path.
    #[inline(always)]
    fn watch<T>(
        &mut self,
        work: impl FnOnce(&mut AnyLane) -> T,
        is_failure: impl FnOnce(&T) -> bool,
    ) -> T {
        let began = self.on_wire.get().map(|_| Instant::now());
        let result = work(&mut self.lane);
        self.note_use(began, is_failure(&result));
        result
    }

    #[inline(always)]
    fn note_use(&mut self, began: Option<Instant>, has_failed: bool) {
        self.was_used.set(true);
        if let (Some(sum), Some(began)) = (self.on_wire.get(), began) {
            self.on_wire.set(Some(sum + began.elapsed()));
        }
        if has_failed {
            self.note_failure();
        }
    }

    #[cold]
    fn note_failure(&mut self) {
        if self.lane.has_lost_path() {
            self.connection.router.note_lost_path();
        }
        // A queue pair that has been refused is finished, and the next section needs another.
        if self.lane.is_dead() {
            self.revision = 0;
        }
    }

    /// Waits for one slice of time. The end of the session ends the wait, though not the batch.
    fn wait_briefly(
        &mut self,
        deadline: &mut Deadline,
        error_at_end: impl FnOnce(&str) -> LaneError,
        wait: impl FnOnce(&mut AnyLane, &mut Deadline) -> Result<(), LaneError>,
    ) -> Poll<Result<(), LaneError>> {
        let left = deadline.remaining();
        let slice = &mut Deadline::after(left.unwrap_or_default().min(SLICE));
        let result = self.watch(|lane| wait(lane, slice), Result::is_err);
        let poll = match (result, self.connection.session.end_reason()) {
            (Err(LaneError::TimedOut), Some(why)) => Poll::Ready(Err(error_at_end(why))),
            (Err(LaneError::TimedOut), None) if left.is_some() => Poll::Pending,
            (result, _) => Poll::Ready(result),
        };
        match (self.lag.get(), &poll) {
            (Some(lag), Poll::Pending) => self.silence.extend(lag),
            (Some(lag), Poll::Ready(result)) => self.silence.end(lag, result.is_ok()),
            (None, _) => {}
        }
        poll
    }

    /// `posted` is whether the batch changes the region, once it is in flight.
    #[inline(never)]
    fn advance(
        &mut self,
        batch: &mut Batch,
        deadline: &mut Deadline,
        posted: &mut Option<bool>,
    ) -> Poll<Result<(), LaneError>> {
        match *posted {
            Some(changes) => {
                let error_at_end = |why: &str| LaneError::midway(changes, why);
                self.wait_briefly(deadline, error_at_end, |lane, slice| lane.resume(batch, slice))
            }
            None => {
                *posted = Some(batch.changes_region());
                let result =
                    self.watch(|lane| lane.post(batch), |it| matches!(it, Poll::Ready(Err(_))));
                match result {
                    Poll::Ready(Err(LaneError::Declined(why))) => {
                        Poll::Ready(self.run_on_tcp(why, batch, deadline))
                    }
                    result => result,
                }
            }
        }
    }

    /// A card declines a batch that it cannot pin. If it may, the session then moves to `tcp`.
    #[cold]
    fn run_on_tcp(
        &mut self,
        why: Box<str>,
        batch: &mut Batch,
        deadline: &mut Deadline,
    ) -> Result<(), LaneError> {
        if self.transport == Transport::Rdma && self.connection.router.card.has_fallback {
            self.connection.router.leave_rdma(&why, Retry::Seldom);
            self.change_over(deadline);
            if self.transport == Transport::Tcp {
                return block_on(self.lane.run(batch, deadline));
            }
        }
        Err(LaneError::Declined(why))
    }

    #[inline(always)]
    fn is_behind(&self) -> bool {
        self.revision != self.connection.router.revision.load(Relaxed)
    }

    /// Takes a new lane if the router would now give a better one. Nothing may be in flight.
    #[cold]
    fn change_over(&mut self, deadline: &mut Deadline) {
        let connection = self.connection.clone();
        let router = &connection.router;
        self.revision = router.revision.load(Relaxed);
        let opened = self.replacement.take_if(|it| !it.is_pending()).map(Replacement::take);
        // After a failure, the next try waits for the next revision.
        let may_improve = !matches!(opened, Some(None));
        opened.flatten().into_iter().for_each(|lane| self.set_lane(lane));
        let fitness = match router.connector() {
            Ok(connector) => connector.adopt(&mut self.lane),
            Err(_) if self.lane.is_dead() => Fitness::Unfit,
            Err(_) => Fitness::Best,
        };
        match fitness {
            Fitness::Inferior if may_improve && self.replacement.is_none() => {
                self.replacement = Replacement::start(connection.clone());
            }
            Fitness::Best | Fitness::Inferior => {}
            Fitness::Unfit
                if self.lane.is_dead()
                    && may_improve
                    && deadline.remaining() < Some(OPENING_TIME) =>
            {
                if self.await_replacement(deadline) {
                    return self.change_over(deadline);
                }
            }
            Fitness::Unfit => {
                let mut share = Deadline::after(deadline.remaining().unwrap_or_default() / 2);
                let resumptions = connection.session.resumptions();
                match router.open_lane(&mut share) {
                    Ok(lane) => self.set_lane(lane),
                    // The suspension cannot end until this lane's worker has gone on to wait for that.
                    Err(_)
                        if self.lane.is_dead() && connection.was_suspended_since(resumptions) =>
                    {
                        self.revision = 0;
                    }
                    // A write that was posted on it would be left in doubt.
                    Err(error) if self.lane.is_dead() => connection.abort(&error.to_string()),
                    Err(error) => router.note_straggler(format!("a lane stays on rdma: {error}")),
                }
            }
        }
        if self.replacement.is_some() {
            // Each call comes back here until it is open.
            self.revision = 0;
        }
    }

    /// Has a lane opened in the background. Says whether that has ended by the deadline.
    fn await_replacement(&mut self, deadline: &mut Deadline) -> bool {
        let start = || Replacement::start(self.connection.clone());
        self.replacement = self.replacement.take().or_else(start);
        let Some(replacement) = &self.replacement else { return false };
        while replacement.is_pending() && deadline.remaining().is_some() {
            deadline.sleep(TENDING_PAUSE);
        }
        !replacement.is_pending()
    }

    fn set_lane(&mut self, lane: AnyLane) {
        (self.transport, self.lane) = (lane.transport(), lane);
    }
}

/// Goes on with a copy in turns, so that the copies to other nodes go on too.
async fn share_copy(
    copying: &mut Copying<'_, '_, '_>,
    watcher: &mut Watcher<'_>,
    deadline: &mut Deadline,
    (session, lag, silence): (&Session, &Lag, &mut Silence),
) -> Result<(), LaneError> {
    // The first turn only posts.
    let (mut turn, mut quiet_since) = (Duration::ZERO, Instant::now());
    poll_fn(|_| {
        let (left, mut has_moved) = (deadline.remaining(), false);
        let watcher = &mut |bytes: &[u8]| {
            has_moved = true;
            watcher(bytes);
        };
        let result = copying.advance(watcher, &mut Deadline::after(replace(&mut turn, COPY_TURN)));
        if result != Err(LaneError::TimedOut) || left.is_none() || session.has_ended() {
            silence.end(lag, result.is_ok());
            return Poll::Ready(result);
        } else if has_moved {
            silence.end(lag, true);
            quiet_since = Instant::now();
        } else if quiet_since.elapsed() >= SLICE {
            silence.extend(lag);
            quiet_since = Instant::now();
        }
        Poll::Pending
    })
    .await
}

impl Lane for ConnectedLane {
    #[inline(always)]
    fn mapping(&self) -> Option<&HazardPointers> {
        self.lane.mapping().filter(|_| !self.as_card)
    }

    #[inline(always)]
    fn run(
        &mut self,
        batch: &mut Batch,
        deadline: &mut Deadline,
    ) -> impl Future<Output = Result<(), LaneError>> {
        let mut posted = None;
        poll_fn(move |_| match cfg!(feature = "cluster") && self.shares_thread.get() {
            false => Poll::Ready(
                match self.watch(|lane| block_on(lane.run(batch, deadline)), Result::is_err) {
                    Err(LaneError::Declined(why)) => self.run_on_tcp(why, batch, deadline),
                    result => result,
                },
            ),
            true => self.advance(batch, deadline, &mut posted),
        })
    }

    #[inline(always)]
    fn has_registered_memory(&self) -> bool {
        self.lane.has_registered_memory()
    }

    fn is_registered(&self, buffer: &[u8]) -> bool {
        self.lane.is_registered(buffer)
    }

    async fn run_direct(
        &mut self,
        direct: &mut Direct<'_, '_>,
        watcher: &mut Watcher<'_>,
        deadline: &mut Deadline,
    ) -> Option<Result<(), LaneError>> {
        let began = self.on_wire.get().map(|_| Instant::now());
        let mut copying = self.lane.begin_copy(direct, deadline)?;
        let result = match self.lag.get().filter(|_| self.shares_thread.get()) {
            None => copying.advance(watcher, deadline),
            Some(lag) => {
                let waiting = (&*self.connection.session, &**lag, &mut self.silence);
                share_copy(&mut copying, watcher, deadline, waiting).await
            }
        };
        let result = match result {
            Err(LaneError::TimedOut) => Err(copying.give_up()),
            result => {
                drop(copying);
                result
            }
        };
        self.note_use(began, result.is_err());
        Some(result)
    }

    async fn settle(&mut self, deadline: &mut Deadline) -> Result<(), LaneError> {
        if self.shares_thread.get() {
            return poll_fn(|_| {
                self.wait_briefly(
                    deadline,
                    |why| LaneError::Broken(why.into()),
                    |lane, slice| block_on(lane.settle(slice)),
                )
            })
            .await;
        }
        self.watch(|lane| block_on(lane.settle(deadline)), Result::is_err)
    }
}

impl SessionLane for ConnectedLane {
    fn send_messages(&self) {
        self.connection.send_messages();
    }

    #[inline(always)]
    fn follow_transport(&mut self, deadline: &mut Deadline) -> bool {
        if self.is_behind() && !self.connection.session.is_halted() {
            self.change_over(deadline);
            return !self.lane.is_dead() || self.replacement.is_none();
        }
        true
    }

    fn is_slow(&self, deadline: &mut Deadline) -> bool {
        let patience = least_patience(self.connection.session.lease_micros);
        deadline.spent() >= Duration::from_micros(patience)
    }

    async fn tend_other_lanes(&mut self, deadline: &mut Deadline) -> bool {
        self.others.upgrade().inspect(|it| it.tend(&self.connection.session));
        let Some(left) = deadline.remaining() else { return false };
        self.connection.await_end(left.min(TENDING_PAUSE));
        // The lanes to other nodes that share this thread get their turn.
        let mut suspends = self.shares_thread.get();
        poll_fn(|_| if take(&mut suspends) { Poll::Pending } else { Poll::Ready(true) }).await
    }

    async fn wait_until(
        &mut self,
        mut is_ready: impl FnMut() -> bool,
        deadline: &mut Deadline,
    ) -> bool {
        while !self.shares_thread.get() {
            // A cleaner waits here for as long as it has no job, and must not keep a removed device.
            if !self.connection.wait(|_| is_ready() || self.holds_removed_device(), deadline) {
                return false;
            } else if is_ready() {
                return true;
            }
            self.change_over(deadline);
        }
        poll_fn(|_| {
            let left = deadline.remaining();
            let slice = &mut Deadline::after(left.unwrap_or_default().min(SLICE));
            let has_come = self.connection.wait(|_| is_ready(), slice);
            if has_come || left.is_none() { Poll::Ready(has_come) } else { Poll::Pending }
        })
        .await
    }
}
