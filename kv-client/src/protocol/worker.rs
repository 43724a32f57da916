//! A lane, and the frame of every call on it.
//!
//! A call lasts until all that it posted has completed, even if it timed out. Nobody waits for
//! memory inside one, since freeing memory needs the call to end.

use std::{sync::Arc, time::Duration};

use fabric::{
    Batch, Cost, Deadline, Lane, LaneError,
    hooks::{Mistake, planted, reached},
};
use layouts::{
    control::{Contents, ToNode, WholeGrant},
    index::KeyHash,
};

use super::{glance::Scratch, operation::Operation};
use crate::{
    Call, Error,
    state::{Answered, Context, Session, Supply},
};

/// A lane, with the means to reach the node's control connection and to wait for it.
pub trait Conduit: Lane {
    /// Has [`Session::outgoing`] sent, without waiting.
    fn flush(&self);

    /// Between calls, with nothing in flight: may put another lane of the session in its place.
    #[inline(always)]
    fn renew(&mut self, _deadline: &mut Deadline) {}

    /// Has [`Worker::tend`] run on the session's idle lanes, and waits a moment. False if the
    /// deadline has passed.
    fn tend_other_lanes(&mut self, deadline: &mut Deadline) -> impl Future<Output = bool>;

    /// Waits until `is_ready`, which can change only when the session receives something, begins
    /// to close or ends. False if the deadline passes first.
    fn wait_until(
        &mut self,
        is_ready: impl FnMut() -> bool,
        deadline: &mut Deadline,
    ) -> impl Future<Output = bool>;
}

/// Why work on a lane did not finish.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stop {
    /// The deadline passed.
    TimedOut,
    /// The deadline passed in a wait for memory, of which the node is short.
    NoMemoryInTime,
    /// The session has ended. What was not finished can be tried in another.
    Disconnected,
    /// The call must end and wait for this many bytes. No public function returns this.
    Starved(Contents, u32),
    /// Trying again would not help.
    Failed(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// Carries out calls on one lane, one at a time. Dropping it gives back what it holds.
#[derive(Debug)]
pub struct Worker<C: Conduit> {
    /// Bounds the work in hand.
    pub deadline: Deadline,
    pub(super) conduit: C,
    pub(super) batch: Batch,
    pub(super) cx: Context,
    pub(super) scratch: Box<Scratch>,
    /// Kept for its memory.
    pub(super) operations: Vec<Operation>,
    /// What all of [`Self::slow_round`] has posted.
    pub(super) slow_cost: Cost,
    /// A batch has timed out and may yet run, so its call goes on.
    is_unsettled: bool,
    /// That batch may make bytes dead. The node hears once it has run, or a census could miss them.
    has_lost_hints: bool,
    /// The last batch to fail is known to have changed nothing.
    pub(super) was_refused: bool,
    /// The last round took two round trips, to flush in between.
    pub(super) was_split: bool,
    flushes: bool,
}

#[expect(clippy::manual_async_fn, reason = "`inline` on an async fn does not reach its body")]
impl<C: Conduit> Worker<C> {
    /// Joins a session.
    pub fn new(session: Arc<Session>, conduit: C, deadline: Deadline) -> Self {
        Self {
            deadline,
            was_split: false,
            flushes: session.flushes,
            cx: Context::new(session, conduit.mapping().is_some()),
            conduit,
            batch: Batch::default(),
            scratch: Scratch::new(),
            operations: Vec::new(),
            slow_cost: Cost::default(),
            is_unsettled: false,
            has_lost_hints: false,
            was_refused: false,
        }
    }

    /// Its session.
    #[inline]
    pub fn session(&self) -> &Arc<Session> {
        &self.cx.session
    }

    /// Its lane.
    pub fn conduit(&self) -> &C {
        &self.conduit
    }

    #[inline(always)]
    pub(crate) fn conduit_mut(&mut self) -> &mut C {
        &mut self.conduit
    }

    /// For a worker that is in no call: does, without waiting, what the node may be waiting for.
    pub async fn tend(&mut self) {
        self.deadline = Deadline::after(Duration::ZERO);
        if self.settle().await.is_ok() {
            self.tidy(true);
        }
    }

    #[inline(always)]
    pub(super) fn begin(&mut self) -> impl Future<Output = Result<(), Stop>> {
        #[inline(always)]
        async move {
            if self.is_unsettled {
                Box::pin(self.settle()).await?;
            }
            self.conduit.renew(&mut self.deadline);
            self.cx.pin();
            if self.cx.session.has_ended() {
                self.cx.unpin();
                return Err(Stop::Disconnected);
            }
            Ok(())
        }
    }

    #[inline(always)]
    pub(super) fn end(&mut self) {
        if !self.is_unsettled {
            self.cx.unpin();
            if self.cx.needs_tidying() {
                self.tidy(false);
            }
        } else if planted(Mistake::AcknowledgeInFlight) {
            self.cx.unpin();
        }
    }

    /// Runs `body` as a call, and again from the start whenever it has had to wait for memory.
    pub(super) async fn call<T>(
        &mut self,
        mut body: impl AsyncFnMut(&mut Self) -> Result<T, Stop>,
    ) -> Result<T, Stop> {
        loop {
            self.begin().await?;
            let result = body(self).await;
            self.end();
            match result {
                Err(Stop::Starved(contents, bytes)) => self.await_memory(contents, bytes).await?,
                result => return result,
            }
        }
    }

    /// Carries out the batch.
    #[inline(always)]
    pub(super) fn round(&mut self) -> impl Future<Output = Result<(), Stop>> {
        #[inline(always)]
        async move {
            if self.flushes && self.batch.changes_region() {
                return Box::pin(self.flushed_round()).await;
            }
            self.run_batch().await
        }
    }

    #[inline(always)]
    pub(super) fn run_batch(&mut self) -> impl Future<Output = Result<(), Stop>> {
        #[inline(always)]
        async move {
            self.was_split = false;
            let changes_region = self.batch.changes_region();
            let result = self.conduit.run(&mut self.batch, &mut self.deadline).await;
            result.map_err(|error| self.note_failure(&error, changes_region))
        }
    }

    /// Like [`Self::round`], for rarer work, whose loops end by the deadline at the latest.
    pub(super) async fn slow_round(&mut self) -> Result<(), Stop> {
        self.deadline.remaining().ok_or(Stop::TimedOut)?;
        self.last_slow_round().await
    }

    /// Posts even after the deadline, so that memory which was set aside is not left as a gap.
    pub(super) async fn last_slow_round(&mut self) -> Result<(), Stop> {
        self.slow_cost += Cost::TRIP + self.batch.cost();
        self.round().await
    }

    #[cold]
    pub(super) fn note_failure(&mut self, error: &LaneError, changes_region: bool) -> Stop {
        // The batch may have had signs.
        self.cx.signed.forget();
        self.was_refused = matches!(error, LaneError::Refused(_) | LaneError::Declined(_));
        if let LaneError::Declined(why) = error {
            if changes_region {
                self.cx.session.send(ToNode::HintsLost);
            }
            return Error::not_applied(why).into();
        }
        if *error != LaneError::TimedOut {
            self.cx.session.end(&error.to_string());
            self.conduit.flush();
            return Stop::Disconnected;
        }
        reached("a batch timed out");
        self.is_unsettled = true;
        self.has_lost_hints |= changes_region;
        Stop::TimedOut
    }

    /// Ends the call that timed out, if there is one.
    pub(super) async fn settle(&mut self) -> Result<(), Stop> {
        if self.is_unsettled {
            if self.cx.session.has_ended() {
                return Err(Stop::Disconnected);
            }
            let result = self.conduit.settle(&mut self.deadline).await;
            result.map_err(|error| self.note_failure(&error, false))?;
            self.is_unsettled = false;
            self.cx.settle_writes();
            if std::mem::take(&mut self.has_lost_hints) {
                self.cx.session.send(ToNode::HintsLost);
            }
            self.end();
        }
        Ok(())
    }

    /// Waits until no lane of the session has a timed-out write in flight on the key of a call.
    pub(super) async fn await_unsettled_writes(&mut self, calls: &[Call<'_>]) -> Result<(), Stop> {
        self.settle().await?;
        let (session, geometry) = (self.cx.session.clone(), self.cx.geometry);
        let is_unsettled =
            |it: &Call<'_>| session.unsettled.contains(KeyHash::of(it.key, &geometry));
        while !session.has_ended() && calls.iter().any(is_unsettled) {
            reached("a call waited for another lane's write");
            if !self.conduit.tend_other_lanes(&mut self.deadline).await {
                return Err(Stop::TimedOut);
            }
        }
        Ok(())
    }

    pub(super) fn tidy(&mut self, all_hints: bool) {
        if self.cx.tidy(all_hints) {
            self.conduit.flush();
        }
    }

    /// Between calls: gets a segment with room for `bytes`.
    pub(super) async fn await_memory(
        &mut self,
        contents: Contents,
        bytes: u32,
    ) -> Result<(), Stop> {
        // A call that may not wait must leave no want behind.
        if self.deadline.limit().is_zero() {
            return Err(Stop::TimedOut);
        }
        let number = self.cx.ask(contents, bytes);
        let grant = self.await_answer(|it| it.can_go_on(number), |it| it.collect(number)).await?;
        // With none, another lane took the spare that ended the wait.
        grant.into_iter().for_each(|grant| self.cx.open_log(grant));
        Ok(())
    }

    /// Between calls: gets the whole segments of a large value. Its fate must then be reported.
    pub(super) async fn await_whole(
        &mut self,
        hash: KeyHash,
        segments: u32,
    ) -> Result<Option<WholeGrant>, Stop> {
        let number = self.cx.ask_whole(hash, segments);
        let has_come = |it: &Supply| it.has_whole_answer(number);
        let grant = self.await_answer(has_come, |it| it.collect_whole(number)).await?;
        if grant.as_ref().is_some_and(|it| it.segments.len() != segments as usize) {
            self.cx.session.end("the node granted the wrong number of segments");
            self.conduit.flush();
            return Err(Stop::Disconnected);
        }
        Ok(grant)
    }

    async fn await_answer<T>(
        &mut self,
        has_come: impl Fn(&Supply) -> bool,
        collect: impl FnOnce(&mut Supply) -> Answered<T>,
    ) -> Result<Option<T>, Stop> {
        reached("a call waited for memory");
        let recalls_before = self.cx.session.recalls();
        let can_go_on = |it: &Session| it.has_ended() || has_come(&it.ledger().supply);
        let mut in_time = true;
        while in_time && !can_go_on(&self.cx.session) {
            self.tidy(false);
            let is_ready = || self.cx.is_recalled() || can_go_on(&self.cx.session);
            in_time = self.conduit.wait_until(is_ready, &mut self.deadline).await;
        }
        // A recall that came first must not take the answer away.
        self.tidy(false);
        let answer = collect(&mut self.cx.session.ledger().supply);
        // A recall shows that the node is alive, and short of memory.
        let was_recalled = self.cx.session.recalls() > recalls_before;
        match answer {
            _ if self.cx.session.has_ended() => Err(Stop::Disconnected),
            Answered::Granted(grant) => Ok(Some(grant)),
            Answered::Refused => Err(Error::Full.into()),
            Answered::NotYet if in_time => Ok(None),
            Answered::NotYet if was_recalled => Err(Stop::NoMemoryInTime),
            Answered::NotYet => Err(Stop::TimedOut),
        }
    }
}

impl<C: Conduit> Drop for Worker<C> {
    fn drop(&mut self) {
        if self.is_unsettled || self.cx.is_pinned() {
            self.cx.session.end("a lane was closed in the middle of a call");
            self.conduit.flush();
        } else {
            self.cx.close_logs();
            self.tidy(true);
        }
    }
}
