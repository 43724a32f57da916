//! Carries out a plan: starts the threads and takes them through its stages together.
//!
//! The stages are a load if the store needs one, a warm-up, and the measured phase. The same
//! threads do them all, so connecting is never timed and warm connections stay warm.

mod monitor;
mod operation;
mod pace;
mod rendezvous;
mod source;
mod worker;

use std::{
    ops::Range,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering},
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use rustix::time::{ClockId, clock_gettime};

use self::{monitor::Monitor, worker::Worker};
use crate::{
    Phase, Plan, Report, config::Share, measure::Measurements, note, store::Store,
    workload::Inserts,
};

/// The least pipeline for a load that is not measured.
const PRELOAD_PIPELINE: usize = 32;

/// Work that the threads divide among them.
#[derive(Clone)]
struct Stage {
    name: &'static str,
    phase: Phase,
    /// The records of a load, or as many numbers as a run has operations. `None` has no end.
    work: Option<Range<u64>>,
    time_limit: Option<Duration>,
    target: Option<f64>,
    pipeline: usize,
    measured: bool,
}

/// A thread's count of operations in this stage, alone in its cache line.
#[derive(Default)]
#[repr(align(128))]
struct Progress(AtomicU64);

/// What the threads have in common.
struct Shared<'a> {
    plan: &'a Plan,
    inserts: Inserts,
    interrupted: &'a AtomicBool,
    /// Why the threads should stop short, if they should.
    abandoned: std::sync::OnceLock<&'static str>,
    /// Raised to ask the threads to move their measurements to `collected`.
    collections: AtomicU64,
    collected: Mutex<Measurements>,
    progress: Vec<Progress>,
}

impl Shared<'_> {
    #[inline]
    fn stopped(&self) -> Option<&'static str> {
        let interrupted = self.interrupted.load(Ordering::Relaxed);
        if interrupted { Some("it was interrupted") } else { self.abandoned.get().copied() }
    }

    fn abandon(&self, reason: &'static str) {
        self.abandoned.get_or_init(|| reason);
    }

    fn collected(&self) -> MutexGuard<'_, Measurements> {
        self.collected.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The main thread's end of a worker: stages go in, and the time at which each ended comes out.
struct Handle {
    stages: Sender<(Stage, Instant)>,
    ends: Receiver<Result<Instant>>,
}

/// Carries out `plan` on `store`. Setting `interrupted` ends it early, still with a report.
///
/// Operations that fail in the measured phase are in the report, and are not an error here.
pub fn drive<S: Store>(store: &S, plan: &Plan, interrupted: &AtomicBool) -> Result<Report> {
    ensure!(
        plan.client.of == 1 || !store.is_private(),
        "--clients needs a store that all the drivers share; name one with --server"
    );
    let shared = &Shared {
        plan,
        inserts: Inserts::new(plan.workload.record_count, plan.client),
        interrupted,
        abandoned: Default::default(),
        collections: AtomicU64::new(0),
        collected: Mutex::default(),
        progress: (0..plan.threads).map(|_| Progress::default()).collect(),
    };
    thread::scope(|scope| {
        let mut handles = Vec::new();
        for index in 0..plan.threads {
            let ((stages, inbox), (outbox, ends)) = (mpsc::channel(), mpsc::channel());
            let thread = Share { index, of: plan.threads };
            thread::Builder::new()
                .name(format!("ycsb-{index}"))
                .spawn_scoped(scope, move || serve(store, shared, thread, inbox, outbox))
                .context("cannot start a thread; lower -threads")?;
            handles.push(Handle { stages, ends });
        }
        for handle in &handles {
            handle.ends.recv()?.context("a thread cannot connect to the store")?;
        }
        conduct(store, shared, &handles).inspect_err(|_| shared.abandon("the driver failed"))
    })
}

/// The life of a worker thread. A failed send means that the main thread has given up.
fn serve(
    store: &impl Store,
    shared: &Shared,
    thread: Share,
    stages: Receiver<(Stage, Instant)>,
    ends: Sender<Result<Instant>>,
) {
    let mut session = match store.session() {
        Ok(session) => session,
        Err(error) => return drop(ends.send(Err(error))),
    };
    let _ = ends.send(Ok(Instant::now()));
    for (stage, start) in stages {
        let _ = ends.send(Ok(Worker::new(shared, &stage, thread, start).run(&mut session)));
    }
}

fn conduct<S: Store>(store: &S, shared: &Shared, handles: &[Handle]) -> Result<Report> {
    let plan @ Plan { workload, .. } = shared.plan;
    let (name, work) = match plan.phase {
        Phase::Load => ("load", Some(plan.client.part(&workload.range))),
        Phase::Run => ("run", workload.operation_count.map(|count| 0..count)),
    };
    let &Plan { phase, time_limit, target, pipeline, .. } = plan;
    let measured = Stage { name, phase, work, time_limit, target, pipeline, measured: true };
    let prepare = |stage: Stage| {
        let (measurements, _) = perform(shared, handles, &stage)?;
        match measurements.first_failure.map(|(_, cause)| cause).as_deref().or(shared.stopped()) {
            Some(cause) => bail!("the {} before the run failed: {cause}", stage.name),
            None => Ok(()),
        }
    };

    if phase == Phase::Run && plan.loads_first && store.is_private() {
        prepare(Stage {
            name: "load",
            phase: Phase::Load,
            work: Some(0..workload.record_count),
            time_limit: None,
            target: None,
            // Large records gain nothing from a pipeline, and each call in it needs a buffer.
            pipeline: if workload.records.typical_bytes() > 1 << 16 { 1 } else { PRELOAD_PIPELINE },
            measured: false,
        })?;
    }
    if plan.client.of > 1 {
        rendezvous::meet(&mut store.session()?, plan.client, || shared.stopped().is_some())?;
    }
    if let time_limit @ Some(_) = plan.warmup {
        prepare(Stage { name: "warm-up", work: None, time_limit, measured: false, ..measured })?;
    }

    let cpu_before = store.server_cpu().context("cannot read the server's processor time")?;
    let (own_cpu_before, cleaning_before) = (process_cpu(), store.cleaning_cost());
    let (measurements, elapsed) = perform(shared, handles, &measured)?;
    let own_cpu = process_cpu() - own_cpu_before;
    // A server that has died must not cost the report that shows it.
    let cpu_after = store.server_cpu().unwrap_or_else(|error| {
        note(format_args!("warning: the report has no ServerCpu: {error:#}"));
        None
    });

    let mut report = Report::new(plan, &measurements, elapsed);
    report.db = S::NAME.into();
    report.transport = store.transport();
    let cpu = cpu_after.zip(cpu_before).and_then(|(after, before)| after.checked_sub(before));
    report.server_cpu_ms = cpu.map(|cpu| cpu.as_secs_f64() * 1e3);
    report.cleaning =
        store.cleaning_cost().zip(cleaning_before).map(|(it, before)| crate::store::Cost {
            // A new session counts from zero.
            round_trips: it.round_trips.saturating_sub(before.round_trips),
            verbs: it.verbs.saturating_sub(before.verbs),
            bytes: it.bytes.saturating_sub(before.bytes),
        });
    report.driver_cpu_ms = own_cpu.as_secs_f64() * 1e3;
    let unfinished = measured.work.is_some_and(|work| report.operations < work.end - work.start);
    let out_of_time = (phase == Phase::Load && unfinished).then_some("maxexecutiontime ran out");
    report.stopped = shared.stopped().or(out_of_time).map(String::from);
    Ok(report)
}

fn process_cpu() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

/// Has every thread do its part of a stage, and returns what they measured and how long it took.
fn perform(shared: &Shared, handles: &[Handle], stage: &Stage) -> Result<(Measurements, Duration)> {
    const LOST: &str = "a thread has panicked";
    shared.progress.iter().for_each(|progress| progress.0.store(0, Ordering::Relaxed));
    let mut monitor = Monitor::new(shared, stage)?;
    let start = Instant::now();
    for handle in handles {
        handle.stages.send((stage.clone(), start)).ok().context(LOST)?;
    }
    let mut end = start;
    for handle in handles {
        end = end.max(loop {
            match handle.ends.recv_timeout(monitor::TICK) {
                Ok(end) => break end?,
                Err(RecvTimeoutError::Timeout) => monitor.tick(start.elapsed())?,
                Err(RecvTimeoutError::Disconnected) => bail!(LOST),
            }
        });
    }
    Ok((monitor.finish(end - start)?, end - start))
}
