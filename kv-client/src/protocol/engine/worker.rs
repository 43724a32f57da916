//! A lane between pinned sections, where it may wait for the node and may post no verb.

#![expect(clippy::manual_async_fn, reason = "`inline` on an async fn does not reach its body")]

use std::sync::Arc;

use fabric::{
    Cost, Deadline,
    hooks::{Mistake, planted, reached},
    invariant,
};
use layouts::index::KeyHash;

use super::{
    lane::SessionLane,
    pinned::Pinned,
    stop::{Abort, Stop},
};
use crate::state::{Reports, SendGarbage, Session};

/// Carries out work on one lane, one piece at a time. Dropping it gives back what it holds.
#[derive(Debug)]
pub struct Worker<L: SessionLane> {
    /// Lent out only for the time of a pinned section.
    pub(super) inner: Pinned<L>,
    /// The keys of the writes in a batch that has timed out.
    unsettled_keys: Vec<KeyHash>,
    /// Keeps the session under the map of the work in hand, or of a batch that has timed out (R3).
    #[cfg(feature = "cluster")]
    pub(super) map_hold: Option<crate::state::MapHold>,
}

impl<L: SessionLane> Worker<L> {
    /// Joins a session.
    pub fn new(session: Arc<Session>, lane: L, deadline: Deadline) -> Self {
        Self {
            inner: Pinned::new(session, lane, deadline),
            unsettled_keys: Vec::new(),
            #[cfg(feature = "cluster")]
            map_hold: None,
        }
    }

    /// Its session.
    #[inline]
    pub fn session(&self) -> &Arc<Session> {
        &self.inner.cx.session
    }

    /// Its lane. Posting takes a mutable one.
    #[inline]
    pub fn lane(&self) -> &L {
        &self.inner.lane
    }

    /// What bounds the work in hand.
    #[inline]
    pub fn deadline(&mut self) -> &mut Deadline {
        &mut self.inner.deadline
    }

    /// Makes it the worker that does the node's jobs.
    pub(crate) fn become_cleaner(&mut self) {
        self.inner.cleaning_cost = Some(Cost::default());
    }

    /// Adds what a cleaner has posted since the last call to its session's total.
    pub(crate) fn count_cleaning(&mut self) {
        let cost = self.inner.cleaning_cost.as_mut().map(std::mem::take).unwrap_or_default();
        self.session().control().cleaning_cost += cost;
    }

    /// A suspension takes a cleaner's job back, and so ends the work in hand.
    fn is_cleaner(&self) -> bool {
        self.inner.cleaning_cost.is_some()
    }

    /// What it has yet to tell the node.
    pub(crate) fn reports(&mut self) -> &mut Reports {
        &mut self.inner.cx.reports
    }

    /// Runs `body` in a pinned section, and again in a new one after a suspension. The section borrows
    /// the worker, so `body` cannot call [`Self::await_memory`].
    pub async fn pinned<T>(
        &mut self,
        mut body: impl AsyncFnMut(&mut Pinned<L>) -> Result<T, Stop>,
    ) -> Result<T, Stop> {
        loop {
            let result = body(self.begin_section().await?).await;
            self.end_section();
            if !matches!(result, Err(Stop::Suspended)) {
                return result;
            }
        }
    }

    /// The first half of [`Self::pinned`], for the path of every call, where a closure costs too much.
    #[inline(always)]
    pub(super) fn begin_section(&mut self) -> impl Future<Output = Result<&mut Pinned<L>, Stop>> {
        #[inline(always)]
        async move {
            if !self.inner.is_settled() {
                Box::pin(self.settle()).await?;
            }
            self.follow_transport()?;
            // This comes before the pin, which must see all that the session learned as it resumed. A
            // suspension that begins later cannot end before this lane has left its section.
            if self.session().is_halted() {
                Box::pin(self.await_resumption()).await?;
            }
            self.inner.pin();
            Ok(&mut self.inner)
        }
    }

    #[inline(always)]
    fn follow_transport(&mut self) -> Result<(), Stop> {
        let is_usable = self.inner.lane.follow_transport(&mut self.inner.deadline);
        if is_usable { Ok(()) } else { Err(Stop::TimedOut) }
    }

    /// Lets go of all that a suspension has taken back, and waits for the suspension's end.
    #[cold]
    async fn await_resumption(&mut self) -> Result<(), Stop> {
        while self.session().is_halted() {
            if self.session().has_ended() {
                return Err(Stop::Disconnected);
            } else if self.is_cleaner() && planted(Mistake::KeepJobAfterSuspension) {
                self.session().control().is_on_job = false;
            } else if self.is_cleaner() {
                reached("a suspension ended a job");
                return Err(Stop::Suspended);
            }
            if self.inner.lane.is_slow(&mut self.inner.deadline) {
                self.session().note_setback();
            }
            self.hand_over(SendGarbage::IfDue);
            if !self.wait_until(|it| !it.is_halted()).await {
                return Err(match self.session().is_draining() {
                    true => Stop::BehindOtherLane,
                    false => Stop::TimedOut,
                });
            } else if !self.session().is_halted() {
                self.follow_transport()?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn end_section(&mut self) {
        self.inner.unpin_if_settled();
        self.hand_over_what_is_due();
    }

    /// Runs `body` in a pinned section, and again in a new one each time that it has lacked memory.
    pub(crate) async fn pinned_with_memory<T>(
        &mut self,
        mut body: impl AsyncFnMut(&mut Pinned<L>) -> Result<T, Abort>,
    ) -> Result<T, Stop> {
        loop {
            match self.pinned(async |section| Ok(body(section).await)).await? {
                Ok(output) => return Ok(output),
                Err(Abort::Stop(stop)) => return Err(stop),
                Err(Abort::Starved(shortage)) => self.await_memory(shortage).await?,
            }
        }
    }

    /// For a worker that is idle: does, without waiting, what the node or another lane may be
    /// waiting for.
    pub async fn tend(&mut self) {
        *self.deadline() = Deadline::after(std::time::Duration::ZERO);
        if self.settle().await.is_ok() {
            #[cfg(feature = "cluster")]
            self.map_hold.take();
            self.hand_over(SendGarbage::All);
        }
    }

    /// Waits for the batch that timed out, if there is one, and ends its section.
    pub(crate) async fn settle(&mut self) -> Result<(), Stop> {
        if self.inner.is_settled() {
            return Ok(());
        }
        if self.session().has_ended() {
            return Err(Stop::Disconnected);
        }
        self.inner.settle().await?;
        self.unsettled_keys.drain(..).for_each(|key| self.inner.cx.session.unsettled.remove(key));
        self.end_section();
        Ok(())
    }

    /// Holds back the session's calls on a key until the batch that timed out has completed.
    pub(crate) fn note_unsettled_write(&mut self, key: KeyHash) {
        self.session().unsettled.add(key);
        self.unsettled_keys.push(key);
    }

    /// Waits until no lane of the session has a timed-out write in flight on any of these keys.
    pub(crate) async fn await_unsettled_writes(&mut self, keys: &[KeyHash]) -> Result<(), Stop> {
        self.settle().await?;
        let Pinned { lane, deadline, cx, .. } = &mut self.inner;
        while !cx.session.has_ended() && keys.iter().any(|&it| cx.session.unsettled.contains(it)) {
            reached("a call waited for another lane's write");
            if !lane.tend_other_lanes(deadline).await {
                return Err(Stop::TimedOut);
            }
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn hand_over_what_is_due(&mut self) {
        if self.inner.cx.has_handover() {
            self.hand_over(SendGarbage::IfDue);
        }
    }

    /// Gives the session its closed segments and reports, unless a late batch may still touch them.
    pub(crate) fn hand_over(&mut self, garbage: SendGarbage) {
        if self.inner.is_settled() && self.inner.cx.hand_over(garbage) {
            self.lane().send_messages();
        }
    }

    /// Waits until `is_ready`, or the session has ended, or the node has recalled this lane's
    /// segments. False if the deadline passes first.
    pub(crate) async fn wait_until(&mut self, is_ready: impl Fn(&Session) -> bool) -> bool {
        let Pinned { lane, deadline, cx, .. } = &mut self.inner;
        invariant!(!cx.view.is_pinned(), "I4: a wait under a pin holds back the node");
        let can_go_on = || cx.is_recalled() || cx.session.has_ended() || is_ready(&cx.session);
        lane.wait_until(can_go_on, deadline).await
    }

    pub(super) fn end_session(&self, reason: &str) {
        self.session().end(reason);
        self.lane().send_messages();
    }
}

impl<L: SessionLane> Drop for Worker<L> {
    /// Dropping the lane also drops its pin. If a batch may be in flight, only a fence is safe.
    fn drop(&mut self) {
        if !self.inner.is_settled() || self.inner.cx.view.is_pinned() {
            self.end_session("a lane was closed in the middle of a call");
        } else {
            self.inner.cx.segments.close_all();
            self.hand_over(SendGarbage::All);
        }
    }
}
