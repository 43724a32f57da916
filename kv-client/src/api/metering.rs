//! Carries out a window of calls, and counts and times it for the metrics.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use layouts::{
    Transport,
    metrics::{self, Labels, Operation},
};

use super::store::Store;
use crate::{
    Call, Client, Error,
    protocol::{Ending, Outcome, Sink, Stop},
    runtime::{LaneWorker, block_on},
    types::Kind,
};

thread_local! {
    /// How many windows this thread has run since it last timed one.
    static UNTIMED: Cell<u32> = const { Cell::new(u32::MAX - 1) };
}

/// None for a call that is to be made again, alone.
#[inline(always)]
fn labels(call: &Call<'_>, transport: Transport, ending: &Ending) -> Option<Labels> {
    let operation = match call.kind {
        Kind::GetPlain if matches!(ending.outcome, Outcome::Present(_)) => return None,
        Kind::Get | Kind::GetPlain | Kind::GetInto(_) => Operation::Get,
        Kind::Contains => Operation::Contains,
        Kind::Metadata => Operation::Metadata,
        Kind::Put => Operation::Put,
        Kind::PutIfAbsent => Operation::PutIfAbsent,
        Kind::CompareAndSwap(_) => Operation::CompareAndSwap,
        Kind::Delete | Kind::DeleteVersion(_) => Operation::Delete,
        Kind::Increment { .. } => Operation::Increment,
        Kind::Expire => Operation::Expire,
        Kind::Probe { .. } | Kind::Store | Kind::Claim | Kind::Remove | Kind::Reconcile { .. } => {
            return None;
        }
    };
    let outcome = match ending.outcome {
        Outcome::Missing => metrics::Outcome::Miss,
        Outcome::Rejected(_) => metrics::Outcome::Rejected,
        Outcome::Failed(Error::MaybeApplied(_)) => metrics::Outcome::InDoubt,
        Outcome::Failed(_) | Outcome::Pending => metrics::Outcome::Failed,
        _ => metrics::Outcome::Ok,
    };
    Some(Labels::new(operation, transport, outcome))
}

/// A window that is being timed: when it began, and how long it has waited for verbs.
pub(super) type Timing = Option<(Instant, Duration)>;

impl Client {
    #[inline(always)]
    pub(super) fn begin_timing(&self) -> Timing {
        let (count, due) =
            (UNTIMED.get().saturating_add(1), self.store.shared().options.time_one_in);
        let is_due = count >= due && due != 0;
        UNTIMED.set(if is_due { 0 } else { count });
        is_due.then(|| (Instant::now(), Duration::ZERO))
    }

    #[inline(always)]
    pub(super) fn perform(
        &self,
        calls: &[Call<'_>],
        endings: &mut [Ending],
        Sink { values, buffers }: Sink<'_, '_>,
    ) -> Result<(), Error> {
        self.check_process()?;
        let mut timing = self.begin_timing();
        let result = match &self.store {
            Store::Node(runtime) => runtime.run(self.timeout, |it| {
                self.perform_on(it, calls, endings, Sink { values, buffers }, &mut timing)
            }),
            #[cfg(feature = "cluster")]
            Store::Cluster(cluster) => {
                let result = self.perform_in(cluster, calls, endings, Sink { values, buffers });
                self.count(calls, endings, timing);
                return result;
            }
        };
        // Here and below, a result that is passed on whole would be copied while its stores are in flight.
        let Err(error) = result else { return Ok(()) };
        self.count(calls, endings, timing);
        Err(error)
    }

    /// After an error some calls are pending, and none is counted.
    #[inline(always)]
    pub(super) fn perform_on(
        &self,
        worker: &mut LaneWorker,
        calls: &[Call<'_>],
        endings: &mut [Ending],
        sink: Sink<'_, '_>,
        timing: &mut Timing,
    ) -> Result<(), Stop> {
        worker.conduit_mut().on_wire = timing.map(|it| it.1);
        let mut note_wire = |worker: &mut LaneWorker| {
            if let (Some((_, sum)), Some(on_wire)) =
                (timing.as_mut(), worker.conduit_mut().on_wire.take())
            {
                *sum = on_wire;
            }
        };
        // With nothing left to do, a new session can wait for the next call.
        if let Err(stop) = block_on(worker.perform(calls, endings, sink))
            && endings.iter().any(|it| it.outcome.is_pending())
        {
            note_wire(worker);
            return Err(stop);
        }
        note_wire(worker);
        let lane = worker.conduit();
        for (call, ending) in calls.iter().zip(&*endings) {
            labels(call, lane.transport, ending).inspect(|&it| lane.counts.add(it));
        }
        if let Some(timing) = *timing {
            self.time(calls, endings, lane.transport, timing);
        }
        Ok(())
    }

    /// Counts calls that no one lane has finished.
    #[cold]
    pub(super) fn count(&self, calls: &[Call<'_>], endings: &[Ending], timing: Timing) {
        let transport = self.transport();
        let all = calls.iter().zip(endings).filter_map(|(call, it)| labels(call, transport, it));
        all.for_each(|it| self.store.shared().meters.add(it));
        timing.inspect(|&it| self.time(calls, endings, transport, it));
    }

    #[cold]
    fn time(
        &self,
        calls: &[Call<'_>],
        endings: &[Ending],
        transport: Transport,
        (began, on_wire): (Instant, Duration),
    ) {
        let (total, all) = (
            began.elapsed(),
            calls.iter().zip(endings).filter_map(|(call, it)| labels(call, transport, it)),
        );
        all.for_each(|it| self.store.shared().meters.time(it, total, on_wire));
    }
}
