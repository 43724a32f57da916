//! The pinned section: the only place where verbs are posted and addresses are trusted (I4).
//!
//! While a lane is pinned, the node reuses no segment that it retires, so every address that the
//! lane has read stays good. The section lasts until its last batch has completed. If a batch times
//! out, the caller is answered and the lane stays pinned, since the batch may still land.

#![expect(clippy::manual_async_fn, reason = "`inline` on an async fn does not reach its body")]

use std::sync::Arc;

use fabric::{
    Batch, Cost, Deadline, Direct, LaneError, Watcher,
    hooks::{Mistake, planted, reached},
    invariant,
};
use layouts::control::{ToNode, least_patience};

use super::{
    lane::SessionLane,
    mapped::{FastPath, Scratch},
    stop::{FailedBatch, Stop},
};
use crate::{
    Error,
    state::{Context, Session},
};

/// Whether a batch can turn records into garbage. If such a batch fails, the lane cannot count them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Garbage {
    None,
    Possible,
}

/// A lane inside a pinned section, as [`Worker::pinned`](super::Worker::pinned) lends it.
///
/// It has no way to wait for memory. The node frees memory by retiring segments, and a retirement
/// waits for this section to end, so such a wait would be a deadlock.
#[derive(Debug)]
pub struct Pinned<L> {
    /// The verbs of the next round trip, and then their results.
    pub batch: Batch,
    /// The lane's caches and allocator.
    pub cx: Context,
    /// Bounds the work in hand.
    pub deadline: Deadline,
    pub(super) lane: L,
    scratch: Box<Scratch>,
    /// A batch that has timed out, and may yet run.
    late_batch: Option<Garbage>,
    /// All that has been posted outside of windows' own rounds.
    slow_cost: Cost,
    /// Where a cleaner's lane adds up all of its batches and copies.
    pub(super) cleaning_cost: Option<Cost>,
    /// Whether this section has moved part of a bulk value.
    has_streamed: bool,
    flushes: bool,
}

impl<L: SessionLane> Pinned<L> {
    pub(super) fn new(session: Arc<Session>, lane: L, deadline: Deadline) -> Self {
        Self {
            flushes: session.flushes,
            cx: Context::new(session, lane.mapping().is_some()),
            batch: Batch::default(),
            deadline,
            lane,
            scratch: Scratch::new(),
            late_batch: None,
            slow_cost: Cost::default(),
            cleaning_cost: None,
            has_streamed: false,
        }
    }

    /// Whether the region is in this process's memory.
    #[inline(always)]
    pub fn is_mapped(&self) -> bool {
        self.lane.mapping().is_some()
    }

    /// Feeds machines straight from the mapping, if there is one. Returns those that are not finished.
    #[inline(always)]
    pub fn fast_path(
        &mut self,
        machines: &mut impl FastPath,
        active: u64,
    ) -> impl Future<Output = u64> {
        self.scratch.feed(&self.lane, machines, active, &mut self.cx)
    }

    /// Carries out the batch. Returns the round trips that this took beyond one.
    #[inline(always)]
    pub fn round_trip(&mut self) -> impl Future<Output = Result<u64, FailedBatch>> {
        #[inline(always)]
        async move {
            if self.flushes && self.batch.changes_region() {
                return Box::pin(self.durable_round_trips()).await;
            }
            self.post_batch().await.map(|()| 0)
        }
    }

    /// Like [`Self::round_trip`], for rarer work whose loops must end by the deadline.
    pub async fn slow_round_trip(&mut self) -> Result<(), Stop> {
        self.deadline.remaining().ok_or(Stop::TimedOut)?;
        self.final_round_trip().await
    }

    /// Posts even after the deadline. Memory that was allocated and never written is a gap in its
    /// segment, and a gap makes the cleaner sweep the whole index.
    pub async fn final_round_trip(&mut self) -> Result<(), Stop> {
        self.slow_cost += Cost::TRIP + self.batch.cost();
        let result = self.round_trip().await.map(drop).map_err(Stop::from);
        // Only a window looks at how much of a refused batch has run, and counts its garbage.
        if result == Err(Stop::Suspended) && self.batch.changes_region() {
            self.cx.reports.add_uncounted_garbage();
        }
        result
    }

    /// Whether some memory of the caller's is registered with the lane's card.
    #[inline(always)]
    pub fn has_registered_memory(&self) -> bool {
        self.lane.has_registered_memory()
    }

    /// Whether these buffers are.
    pub fn are_registered<'a>(&self, mut buffers: impl Iterator<Item = &'a [u8]>) -> bool {
        buffers.all(|it| it.is_empty() || self.lane.is_registered(it))
    }

    /// Copies between the region and the caller's buffers with no batch in between. False, with nothing
    /// done, if the lane cannot reach those buffers.
    pub async fn copy_directly(
        &mut self,
        direct: &mut Direct<'_, '_>,
        watcher: &mut Watcher<'_>,
    ) -> Result<bool, Stop> {
        invariant!(self.cx.view.is_pinned(), "I4: verbs are posted only under a pin");
        let Some(result) = self.lane.run_direct(direct, watcher, &mut self.deadline).await else {
            return Ok(false);
        };
        if let Some(cost) = &mut self.cleaning_cost {
            *cost += Cost::new(1, direct.extents.len() as u64, direct.bytes() as u64);
        }
        result.map(|()| true).map_err(|error| self.note_failure(&error, Garbage::None).stop)
    }

    /// Asked before each step of bulk values: whether the section should end and begin again.
    /// A long transfer would otherwise hold back an acknowledgement until the node suspended the client.
    /// The first step of a section always goes, so that the transfer makes progress.
    pub fn should_pause(&mut self) -> bool {
        let due = self.cx.clock.now().after(least_patience(self.cx.session.lease_micros) / 2);
        std::mem::replace(&mut self.has_streamed, true)
            && (self.cx.view.is_behind() || self.cx.is_recalled())
            && self.cx.session.clock.now() >= due
    }

    pub(super) fn slow_cost(&self) -> Cost {
        self.slow_cost
    }

    #[inline(always)]
    pub(super) fn pin(&mut self) {
        invariant!(self.late_batch.is_none(), "a lane has one batch in flight");
        self.has_streamed = false;
        self.cx.clock.reset();
        self.cx.view.pin();
    }

    /// Ends the section, unless a batch that timed out may still land in a segment that the node
    /// would then reuse.
    #[inline(always)]
    pub(super) fn unpin_if_settled(&mut self) {
        if self.is_settled() || planted(Mistake::AcknowledgeInFlight) {
            self.cx.view.unpin();
        }
    }

    /// Whether no batch is in flight.
    #[inline(always)]
    pub(super) fn is_settled(&self) -> bool {
        self.late_batch.is_none()
    }

    /// Waits for the batch that timed out.
    pub(super) async fn settle(&mut self) -> Result<(), Stop> {
        let result = self.lane.settle(&mut self.deadline).await;
        match result.map_err(|error| self.note_failure(&error, Garbage::None).stop) {
            Ok(()) | Err(Stop::Suspended) => {}
            Err(stop) => return Err(stop),
        }
        // Sent any sooner, the report could start a census that ran before the batch did.
        if self.late_batch.take() == Some(Garbage::Possible) {
            self.cx.session.send(ToNode::HintsLost);
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn post_batch(&mut self) -> impl Future<Output = Result<(), FailedBatch>> {
        #[inline(always)]
        async move {
            invariant!(self.cx.view.is_pinned(), "I4: verbs are posted only under a pin");
            let garbage =
                if self.batch.changes_region() { Garbage::Possible } else { Garbage::None };
            if let Some(cost) = &mut self.cleaning_cost {
                *cost += Cost::TRIP + self.batch.cost();
            }
            let result = self.lane.run(&mut self.batch, &mut self.deadline).await;
            result.map_err(|error| self.note_failure(&error, garbage))
        }
    }

    #[cold]
    fn note_failure(&mut self, error: &LaneError, garbage: Garbage) -> FailedBatch {
        self.cx.references.forget();
        // The node suspends no client of a region that flushes, so the card has refused the batch for
        // a reason of its own. A CAS of that batch may have won and not be durable (I7).
        if self.flushes && matches!(error, LaneError::Suspended) {
            return self
                .note_failure(&LaneError::Broken("the card refused a verb".into()), garbage);
        }
        let stop = match error {
            LaneError::TimedOut => {
                reached("a batch timed out");
                self.late_batch = self.late_batch.max(Some(garbage));
                Stop::TimedOut
            }
            LaneError::Declined(why) => {
                if garbage == Garbage::Possible {
                    self.cx.session.send(ToNode::HintsLost);
                }
                Error::not_applied(why).into()
            }
            LaneError::Suspended => {
                reached("a batch was refused");
                self.cx.session.note_refusal();
                self.lane.send_messages();
                Stop::Suspended
            }
            // Part of the batch may still land. Only the node's fence can stop that (I5), and the
            // node fences a session as soon as it ends.
            LaneError::Refused(_) | LaneError::Broken(_) => {
                self.cx.session.end(&error.to_string());
                self.lane.send_messages();
                Stop::Disconnected
            }
        };
        FailedBatch {
            stop,
            may_have_run: matches!(error, LaneError::TimedOut | LaneError::Broken(_)),
        }
    }
}
