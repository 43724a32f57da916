//! A real lane with its session's connection, which is what the protocol runs on.

use std::{
    cell::Cell,
    future::poll_fn,
    mem::take,
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    task::Poll,
    time::{Duration, Instant},
};

use fabric::{AnyLane, Batch, Deadline, Direct, HazardPointers, Lane, LaneError, Transport};
use layouts::Address;

use super::{connection::Connection, threads::block_on};
use crate::{Error, protocol::engine::SessionLane, state::Session};

/// How long a lane that could not change its transport waits to try again.
const CHANGE_PAUSE: Duration = Duration::from_secs(5);

/// How long a lane that shares its thread waits before the others get their turn.
const SLICE: Duration = Duration::from_millis(2);

/// How often a call looks whether another lane's timed-out write has completed.
const TENDING_PAUSE: Duration = Duration::from_millis(1);

/// The lanes of a client that no thread is using.
pub trait IdleLanes: Send + Sync {
    /// Has each idle lane of a session do what the node, or another lane, may be waiting for.
    fn tend(&self, session: &Arc<Session>);
}

#[derive(Debug)]
pub struct ConnectedLane {
    lane: AnyLane,
    pub transport: Transport,
    /// When it last failed to follow its session to another transport.
    missed_change: Option<Instant>,
    as_card: bool,
    pub connection: Arc<Connection>,
    others: Weak<dyn IdleLanes>,
    /// In a call that is being timed, how long it has waited for verbs.
    pub on_wire: Cell<Option<Duration>>,
    /// Whether it shares its thread with lanes to other nodes, and so suspends where it would wait.
    shares_thread: Cell<bool>,
}

impl ConnectedLane {
    pub fn new(
        (lane, transport): (AnyLane, Transport),
        connection: Arc<Connection>,
        others: Weak<dyn IdleLanes>,
    ) -> Self {
        Self {
            lane,
            transport,
            missed_change: None,
            as_card: connection.as_card,
            connection,
            others,
            on_wire: Cell::new(None),
            shares_thread: Cell::new(false),
        }
    }

    /// From now on it suspends where it would wait, so that lanes to other nodes get their turn.
    #[cfg(feature = "cluster")]
    pub fn share_thread(&self) {
        self.shares_thread.set(true);
    }

    pub fn register(&self, bytes: &[u8]) -> Result<(), Error> {
        self.lane.register(bytes).map_err(Error::not_applied)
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
        if let (Some(sum), Some(began)) = (self.on_wire.get(), began) {
            self.on_wire.set(Some(sum + began.elapsed()));
        }
        if is_failure(&result) && self.lane.has_lost_path() {
            self.connection.has_lost_path.store(true, Relaxed);
        }
        result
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
        match (
            self.watch(|lane| wait(lane, slice), Result::is_err),
            self.connection.session.end_reason(),
        ) {
            (Err(LaneError::TimedOut), Some(why)) => Poll::Ready(Err(error_at_end(why))),
            (Err(LaneError::TimedOut), None) if left.is_some() => Poll::Pending,
            (result, _) => Poll::Ready(result),
        }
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
                self.watch(
                    |lane| lane.post(batch, deadline),
                    |it| matches!(it, Poll::Ready(Err(_))),
                )
            }
        }
    }

    /// If the new way fails already, the old one still works.
    #[cold]
    fn change_over(&mut self, deadline: &mut Deadline) {
        if self.missed_change.is_some_and(|it| it.elapsed() < CHANGE_PAUSE) {
            return;
        }
        let mut share = Deadline::after(deadline.remaining().unwrap_or_default() / 2);
        match self.connection.open_lane(&mut share) {
            Ok(new) => (self.lane, self.transport) = new,
            Err(error) => {
                tracing::debug!("a lane stays on {} for now: {error}", self.transport);
                self.missed_change = Some(Instant::now());
            }
        }
    }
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
            false => {
                Poll::Ready(self.watch(|lane| block_on(lane.run(batch, deadline)), Result::is_err))
            }
            true => self.advance(batch, deadline, &mut posted),
        })
    }

    fn run_direct(
        &mut self,
        address: Address,
        direct: Direct<'_, '_>,
        meanwhile: &mut dyn FnMut(),
        deadline: &mut Deadline,
    ) -> Option<Result<(), LaneError>> {
        self.watch(
            |lane| lane.run_direct(address, direct, meanwhile, deadline),
            |it| matches!(it, Some(Err(_))),
        )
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
    fn follow_transport(&mut self, deadline: &mut Deadline) {
        if self.transport as u8 != self.connection.route.load(Relaxed) {
            self.change_over(deadline);
        }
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
        if !self.shares_thread.get() {
            return self.connection.wait(|_| is_ready(), deadline);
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
