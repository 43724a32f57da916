//! What the protocol needs of a transport.

use crate::{Batch, Deadline, Direct, HazardPointers, Watcher};

/// One queue pair, socket or mapping, with at most one batch in flight.
///
/// A lane promises no more than a reliable queue pair does. A WRITE lands before any later change
/// of its batch and is seen by its later READs, and nothing else is ordered. Only each aligned word
/// of a READ is whole. A failed compare does not cancel the rest of the batch.
///
/// On a region that flushes, a READ also comes after the batch's earlier compare-and-swaps. Once it
/// has completed, what it read is durable, and so is all that the lane changed before it. Until
/// then, changes become durable in any order. Such a lane offers no mapping.
///
/// The real transports wait inside these calls and return futures that are ready. The simulator's
/// lanes are the ones that suspend.
pub trait Lane {
    /// The lane's hazard pointers, if the region is in this process's memory. What is loaded
    /// straight from their region counts only if they are found not revoked afterwards.
    #[inline]
    fn mapping(&self) -> Option<&HazardPointers> {
        None
    }

    /// Marks a place between such loads where the simulator lets others run.
    #[inline]
    fn pause(&self) -> impl Future<Output = ()> {
        std::future::ready(())
    }

    /// Carries out a batch, and leaves the results in it. After any error but a suspension
    /// its contents mean nothing, but it may be cleared and used again.
    fn run(
        &mut self,
        batch: &mut Batch,
        deadline: &mut Deadline,
    ) -> impl Future<Output = Result<(), LaneError>>;

    /// Whether some memory of the caller's is registered with the lane's card.
    #[inline]
    fn has_registered_memory(&self) -> bool {
        false
    }

    /// Whether this buffer is.
    fn is_registered(&self, _buffer: &[u8]) -> bool {
        false
    }

    /// Carries out a copy with no batch in between. What it writes lands before any later batch's changes.
    /// None, with nothing done, if the lane cannot reach those buffers.
    ///
    /// Nothing touches the buffers once this has ended, so on a card a copy that is late ends the lane.
    fn run_direct(
        &mut self,
        _direct: &mut Direct<'_, '_>,
        _watcher: &mut Watcher<'_>,
        _deadline: &mut Deadline,
    ) -> impl Future<Output = Option<Result<(), LaneError>>> {
        std::future::ready(None)
    }

    /// Waits for the end of the batch that timed out, if there is one, and discards its results.
    /// After [`LaneError::TimedOut`], this must succeed before the next `run`.
    fn settle(&mut self, deadline: &mut Deadline) -> impl Future<Output = Result<(), LaneError>>;
}

/// Why a batch did not complete.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LaneError {
    /// The batch is still in flight, and the lane keeps whatever memory it needs.
    #[error("the node did not answer in time")]
    TimedOut,
    /// This batch could not be posted, and the lane goes on.
    #[error("{0}")]
    Declined(Box<str>),
    /// The node has suspended the session. Each compare-and-swap has run and has its result, or
    /// never will and looks as if it had lost. One that has run vouches for the earlier READs of
    /// the records that its words name. Other READs mean nothing.
    ///
    /// An `rdma` lane is then finished. Any other goes on when the session has resumed.
    #[error("the node has suspended this client, because it was late")]
    Suspended,
    /// The lane is finished, and the batch changed nothing.
    #[error("{0}")]
    Refused(Box<str>),
    /// The lane is finished. Any part of the batch may have run, or may yet until the node has
    /// fenced the client.
    #[error("{0}")]
    Broken(Box<str>),
}

impl LaneError {
    /// The end of a lane in the middle of a batch. One that only reads has changed nothing.
    pub fn midway(changes_region: bool, why: impl Into<Box<str>>) -> Self {
        if changes_region { Self::Broken(why.into()) } else { Self::Refused(why.into()) }
    }
}
