//! Lets the simulator count rare branches and plant known mistakes.
//!
//! Without the `simulation` feature, [`reached`] is empty and [`planted`] is `false`, so neither
//! leaves anything in a release.

/// A mistake that breaks the protocol, and that the simulator must therefore catch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mistake {
    /// An insert that loses the race for an empty slot retries on the winner's word.
    RetryAfterLosingEmptySlot,
    /// An insert that loses the race for an empty slot counts as done.
    DoneAfterLosingEmptySlot,
    /// A plain PUT that loses to a cleaner's move counts as done.
    DoneAgainstMove,
    /// A plain PUT that loses to a conditional write counts as done.
    DoneAgainstConditionalWrite,
    /// A plain PUT that expected a cached word and loses counts as done.
    DoneFromCachedWord,
    /// A lookup trusts frozen slots without asking the directory.
    TrustFrozenSlots,
    /// A lookup trusts full buckets without asking the directory.
    TrustFullBuckets,
    /// A helper replaces whatever the directory names with its copy of an old page.
    HelperSkipsDirectory,
    /// A rebuild leaves the empty slots unfrozen.
    LeaveEmptySlotsUnfrozen,
    /// The cleaner passes over a frozen slot.
    CleanerSkipsFrozen,
    /// After a failed CAS, the cleaner retries on the returned word.
    CleanerRetriesBlindly,
    /// After a failed CAS, the cleaner gives the record up.
    CleanerGivesUp,
    /// The cleaner waits for its next job while a batch that timed out keeps it pinned.
    CleanerSleepsPinned,
    /// A record is marked after its slot has been swapped.
    MarkAfterSwap,
    /// The cleaner swaps a slot and does not mark its record.
    CleanerDoesNotMark,
    /// A deleted record is marked as one that no slot names.
    UnnamedAfterDelete,
    /// Such a mark is posted though the record's segment has been retired since.
    UnnamedPastRetirement,
    /// A word of a page's copy is trusted though its segment has been retired since.
    TrustCopyPastRetirement,
    /// An insert passes over a deleted word with its fingerprint in a page's copy.
    InsertPastDeletedWord,
    /// A write swaps a guessed word and does not check its key.
    SwapUncheckedGuess,
    /// A key counts as absent though the empty slot that it would take is frozen.
    TrustFrozenVacancy,
    /// A page's copy keeps frozen words.
    CopyFrozenPage,
    /// The node reuses a segment without waiting for acknowledgements.
    ReuseUnacknowledged,
    /// A client acknowledges with a timed-out batch still in flight.
    AcknowledgeInFlight,
    /// A call goes ahead while another lane has a timed-out write on its key in flight.
    OvertakeUnsettledWrite,
    /// A client's next session begins before the node has fenced its last.
    SucceedBeforeFence,
    /// A cache entry carries the epoch at which its call ended.
    TagAtCallEnd,
    /// The node takes a client as fenced without fencing it.
    EmptyFence,
    /// The node ignores the hazard pointers of an `shm` client that is stalled in a batch.
    IgnoreStalledBatch,
    /// A call answers that an expired key is absent, and leaves its slot live.
    AnswerWithoutExpiring,
    /// An update is written though its key has got a new expiry since it was read.
    IgnoreNewExpiry,
    /// A large value's segments are freed though its write may have been applied.
    FreeLargeInDoubt,
    /// A large value's segments are freed when its record is replaced by one with a new expiry.
    FreeLargeOnNewExpiry,
    /// The node has a large value looked up while its writer's last batch may still land.
    VerifyLargeTooSoon,
    /// A write names its blocks and leaves their owner table as it was.
    LeaveBlocksUnowned,
    /// A client holds a report of dead blocks back until it next asks for a segment.
    ReportDeadBlocksLate,
    /// After a failed CAS, a cleaner takes a value's blocks as unnamed.
    CleanerGivesBlocksUp,
    /// The node reuses dead blocks without a retirement.
    ReuseBlocksUnretired,
    /// The node frees a block on the word of a job that has lost it.
    TrustOutdatedVerdict,
    /// The node leaves its blocks lent to a client that has gone.
    LeakBlocksOfGoneClient,
    /// The node has no block looked up after a loss of hints.
    LeakBlocksOfLostReports,
    /// Where writes are flushed, a CAS goes in one batch with the record that it names.
    SwapBeforeFlush,
    /// Where writes are flushed, no READ follows a CAS.
    LeaveSwapUnflushed,
    /// A node that restarts hands out the versions of the last again.
    RepeatVersions,
    /// A node that restarts takes a segment that was open as ending where it did when granted.
    LeaveOpenUnmeasured,
    /// The node takes a client as suspended without refusing its verbs.
    EmptySuspension,
    /// A session asks to resume while one of its lanes is still in a call.
    ResumeInCall,
    /// A session resumes without learning what was retired meanwhile.
    ResumeWithoutCatchingUp,
    /// A write whose CAS had won when the rest of its batch was refused is made again.
    RepeatAfterSuspension,
    /// A cleaner goes on with its job after a suspension.
    KeepJobAfterSuspension,
    /// A lane uses a segment that was granted before a suspension.
    KeepGrantAfterSuspension,
    /// The node grants memory to a writer while an earlier one waits for it.
    ServeOutOfTurn,
    /// The node evicts while room is idle in open segments.
    EvictBeforeRecall,
    /// Increments are merged though another call on their key comes between them.
    MergePastOtherCall,
    /// A write that another thread is carrying out is told "not applied" at its deadline.
    GiveUpSharedWrite,
    /// Calls that were combined into one CAS count as done though it lost.
    ShareLostSwap,
    /// An increment uses a record that it read along with its CAS, and does not check its checksum.
    TrustReadAhead,
    /// A call goes ahead of an earlier one of its batch, on its key, that has been put off.
    OvertakeWaitingCall,
    /// A client holds a lease on the map that lasts longer than the nodes vouched for.
    OverlongLease,
    /// A client counts its lease on the map from the node's answer, and not from its own question.
    LeaseFromAnswer,
    /// A node of a cluster that refuses when full gives leases while it cannot reach etcd.
    LeaseWithoutEtcd,
    /// A read trusts the backups alone after its lease on the map has ended.
    PeekWithoutLease,
    /// A read trusts the backups alone though its client has left a write on the key in doubt.
    ForgetWriteInDoubt,
    /// A helper copies what it saw on the head no later than it saw the backups.
    CopyWithoutRecheck,
    /// A write counts as done though its head has been replaced.
    TrustOldHead,
    /// A node admits a session of a new map while those of the last go on.
    AdmitBeforeFence,
    /// A session leaves its map with a timed-out batch still in flight.
    LeaveMapInFlight,
    /// A node lets a session into a new map before the others have left the last.
    EnterBeforeOthersLeave,
    /// A call runs on a session that is under another map than the call's.
    WorkUnderAnotherMap,
    /// A new map takes effect while leases on the last may run.
    SkipNotice,
    /// A node that comes back keeps the keys that only it has.
    KeepStaleKeys,
    /// A copy of a region that was taken while its node ran passes for the store of a node that died.
    TrustRunningCopy,
    /// A store takes the place of whichever node the map has at its address.
    SucceedByAddress,
    /// The node's CPU takes the atomics over while an `rdma` lane is still open.
    CpuBeforeFence,
    /// The card takes the atomics back while a `tcp` batch is still using the CPU.
    CardBeforeBatchesEnd,
}

/// Whether the simulator has planted this mistake on this thread.
#[inline(always)]
pub fn planted(_mistake: Mistake) -> bool {
    #[cfg(feature = "simulation")]
    return control::PLANTED.get() == Some(_mistake);
    #[cfg(not(feature = "simulation"))]
    false
}

/// Notes that this thread took a rare branch.
#[inline(always)]
pub fn reached(_branch: &'static str) {
    #[cfg(feature = "simulation")]
    control::REACHED.with_borrow_mut(|counts| *counts.entry(_branch).or_default() += 1);
}

/// The simulator's side of the hooks.
#[cfg(feature = "simulation")]
pub mod control {
    use std::{
        cell::{Cell, RefCell},
        collections::BTreeMap,
    };

    thread_local! {
        /// The mistake that code on this thread makes.
        pub static PLANTED: Cell<Option<super::Mistake>> = const { Cell::new(None) };
        /// How often this thread has taken each rare branch.
        pub static REACHED: RefCell<BTreeMap<&'static str, u64>> =
            const { RefCell::new(BTreeMap::new()) };
    }
}
