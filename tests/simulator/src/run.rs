//! One run, from its seed to its verdict.

use std::{
    collections::BTreeMap,
    fmt,
    hash::{DefaultHasher, Hash, Hasher},
    panic::{AssertUnwindSafe, catch_unwind},
    rc::Rc,
};

use fabric::hooks::{
    Mistake,
    control::{PLANTED, REACHED},
};
use layouts::{Format, Shape};

use crate::{
    audit, card, cluster,
    executor::Process,
    restart, workload,
    world::{Phase, Stage, World},
};

/// Lists the variants, and does not compile if one is left out.
macro_rules! every_mistake {
    ($($name:ident),*; $($other:ident),*) => {{
        let ($(Mistake::$name)|* | $(Mistake::$other)|*) = Mistake::EmptyFence;
        (&[$(Mistake::$name),*], &[$(Mistake::$other),*])
    }};
}

/// Every mistake that can be planted on one node.
pub const MISTAKES: &[Mistake] = ALL_MISTAKES.0;
/// Those that only a cluster shows.
pub const CLUSTER_MISTAKES: &[Mistake] = ALL_MISTAKES.1;

const ALL_MISTAKES: (&[Mistake], &[Mistake]) = every_mistake![
    RetryAfterLosingEmptySlot,
    DoneAfterLosingEmptySlot,
    DoneAgainstMove,
    DoneAgainstConditionalWrite,
    DoneFromCachedWord,
    TrustFrozenSlots,
    TrustFullBuckets,
    HelperSkipsDirectory,
    LeaveEmptySlotsUnfrozen,
    CleanerSkipsFrozen,
    CleanerRetriesBlindly,
    CleanerGivesUp,
    CleanerSleepsPinned,
    MarkAfterSwap,
    CleanerDoesNotMark,
    UnnamedAfterDelete,
    UnnamedPastRetirement,
    TrustCopyPastRetirement,
    InsertPastDeletedWord,
    SwapUncheckedGuess,
    TrustFrozenVacancy,
    CopyFrozenPage,
    ReuseUnacknowledged,
    AcknowledgeInFlight,
    OvertakeUnsettledWrite,
    SucceedBeforeFence,
    TagAtCallEnd,
    EmptyFence,
    IgnoreStalledBatch,
    AnswerWithoutExpiring,
    IgnoreNewExpiry,
    FreeLargeInDoubt,
    FreeLargeOnNewExpiry,
    VerifyLargeTooSoon,
    LeaveBlocksUnowned,
    ReportDeadBlocksLate,
    CleanerGivesBlocksUp,
    ReuseBlocksUnretired,
    TrustOutdatedVerdict,
    LeakBlocksOfGoneClient,
    LeakBlocksOfLostReports,
    SwapBeforeFlush,
    LeaveSwapUnflushed,
    RepeatVersions,
    LeaveOpenUnmeasured,
    EmptySuspension,
    ResumeInCall,
    ResumeWithoutCatchingUp,
    RepeatAfterSuspension,
    KeepJobAfterSuspension,
    KeepGrantAfterSuspension,
    ServeOutOfTurn,
    EvictBeforeRecall,
    MergePastOtherCall,
    GiveUpSharedWrite,
    ShareLostSwap,
    TrustReadAhead,
    OvertakeWaitingCall,
    CpuBeforeFence,
    CardBeforeBatchesEnd;
    OverlongLease,
    LeaseFromAnswer,
    LeaseWithoutEtcd,
    PeekWithoutLease,
    ForgetWriteInDoubt,
    CopyWithoutRecheck,
    TrustOldHead,
    AdmitBeforeFence,
    LeaveMapInFlight,
    EnterBeforeOthersLeave,
    WorkUnderAnotherMap,
    SkipNotice,
    KeepStaleKeys,
    TrustRunningCopy,
    SucceedByAddress
];

/// All that decides a run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Run {
    /// Picks the configuration, the workload, the schedule and the faults.
    pub seed: u64,
    /// Whether it has a cluster, and not one node.
    pub is_cluster: bool,
    /// The format of every region. With none, the seed picks each node's.
    pub format: Option<Format>,
    /// A mistake for the client or the node to make.
    pub mistake: Option<Mistake>,
    /// Prints the plan, and every verb, message and result.
    pub traces: bool,
}

/// What a run that passed did.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    /// How many calls it made.
    pub calls: u64,
    /// How often a task ran.
    pub steps: u64,
    /// A hash of its history and its timing.
    pub digest: u64,
    /// How often it took each rare branch.
    pub reached: BTreeMap<&'static str, u64>,
}

/// Why a run failed. It displays with the command that replays it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    /// The run.
    pub run: Run,
    /// What went wrong. The first line is a summary.
    pub reason: String,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Run { seed, mistake, is_cluster, format, .. } = self.run;
        writeln!(f, "seed {seed} failed: {}", self.reason)?;
        write!(f, "replay: cargo run --release -p farkv-simulator --features simulation --")?;
        write!(f, " --seeds {seed} --trace{}", if is_cluster { " --cluster" } else { "" })?;
        format.map_or(Ok(()), |format| write!(f, " --format {format}"))?;
        mistake.map_or(Ok(()), |mistake| write!(f, " --mistake {mistake:?}"))
    }
}

impl std::error::Error for Failure {}

impl Run {
    /// The run of a seed, with no mistake.
    pub fn new(seed: u64) -> Self {
        Self { seed, ..Self::default() }
    }

    /// Carries it out on this thread.
    pub fn simulate(self) -> Result<Report, Failure> {
        PLANTED.set(self.mistake);
        REACHED.take();
        let world = Rc::new(Stage::new(self));
        let verdict = catch_unwind(AssertUnwindSafe(|| play(&world))).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            Err(format!("a panic: {}", text.or(panic.downcast_ref().copied()).unwrap_or("?")))
        });
        world.executor.clear();
        PLANTED.set(None);
        verdict.map_err(|reason| Failure { run: self, reason })
    }
}

fn play(world: &Rc<Stage>) -> Result<Report, String> {
    let executor = &world.executor;
    world.trace(format_args!("{:#?}", world.plan));
    if world.plan.cluster.is_some() {
        cluster::begin(world);
    } else {
        let world = World::new(world, Shape { format: world.pick_format(), ..world.plan.shape }, 0);
        executor.spawn(world.host.process.get(), restart::start(world.clone()));
        if let Some(plan) = world.plan.card {
            executor.spawn(Process::OUTSIDE, card::flap(world.clone(), plan));
        }
        executor.spawn(Process::OUTSIDE, audit::conduct(world.clone()));
        for place in 0..world.plan.clients.len() {
            executor.spawn(Process::OUTSIDE, workload::supervise(world.clone(), place));
        }
    }
    executor.run();
    if let Some(reason) = world.failure.take() {
        return Err(reason);
    }
    if world.phase() != Phase::Over {
        return Err(format!("no end after {} steps, in {:?}", executor.steps(), world.phase()));
    }
    let (mut history, mut digest) = (world.history.borrow_mut(), DefaultHasher::new());
    history.judge(
        world.lag.get() + world.plan.cluster.map_or(0, |it| it.skew) + world.now() / 4096,
        world.first_eviction.get(),
        &mut digest,
    )?;
    world.now().hash(&mut digest);
    let (calls, steps) = (history.calls.into(), executor.steps());
    Ok(Report { calls, steps, digest: digest.finish(), reached: REACHED.take() })
}
