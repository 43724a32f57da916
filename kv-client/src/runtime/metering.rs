//! Labels calls for the metrics, and times one window in every few.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use layouts::{
    Transport,
    metrics::{self, Labels},
};

use super::meters::Meters;
use crate::{
    Call, Error,
    protocol::op::{CallResult, Outcome},
    types::Kind,
};

thread_local! {
    /// How many windows this thread has run since it last timed one.
    static UNTIMED: Cell<u32> = const { Cell::new(u32::MAX - 1) };
}

/// None for a call that is to be made again.
#[inline(always)]
pub fn labels(call: &Call<'_>, transport: Transport, result: &CallResult) -> Option<Labels> {
    let outcome = match result.outcome {
        Outcome::Present(_) if matches!(call.kind, Kind::GetPlain) => return None,
        Outcome::PutOff(_) => return None,
        Outcome::Missing => metrics::Outcome::Miss,
        Outcome::Rejected(_) => metrics::Outcome::Rejected,
        Outcome::Failed(Error::MaybeApplied(_)) => metrics::Outcome::InDoubt,
        Outcome::Failed(_) | Outcome::Pending => metrics::Outcome::Failed,
        _ => metrics::Outcome::Ok,
    };
    Some(Labels::new(call.kind.label(), transport, outcome))
}

fn all_labels(
    calls: &[Call<'_>],
    results: &[CallResult],
    transport: Transport,
) -> impl Iterator<Item = Labels> {
    calls.iter().zip(results).filter_map(move |(call, it)| labels(call, transport, it))
}

/// The times of one window.
#[derive(Clone, Copy, Debug)]
pub struct Stopwatch {
    began: Instant,
    /// How long it has waited for verbs.
    pub(super) on_wire: Duration,
}

impl Stopwatch {
    /// Starts one for one window in `one_in`, and for none if that is zero.
    #[inline(always)]
    pub fn start_if_due(one_in: u32) -> Option<Self> {
        let count = UNTIMED.get().saturating_add(1);
        let is_due = count >= one_in && one_in != 0;
        UNTIMED.set(if is_due { 0 } else { count });
        is_due.then(|| Self { began: Instant::now(), on_wire: Duration::ZERO })
    }

    #[cold]
    pub(super) fn stop(
        self,
        calls: &[Call<'_>],
        results: &[CallResult],
        transport: Transport,
        meters: &Meters,
    ) {
        let total = self.began.elapsed();
        all_labels(calls, results, transport).for_each(|it| meters.time(it, total, self.on_wire));
    }
}

impl Meters {
    /// Counts calls that no one lane has finished.
    pub fn count_window(
        &self,
        calls: &[Call<'_>],
        results: &[CallResult],
        transport: Transport,
        stopwatch: Option<Stopwatch>,
    ) {
        all_labels(calls, results, transport).for_each(|it| self.add(it));
        stopwatch.inspect(|it| it.stop(calls, results, transport, self));
    }
}
