//! The result of a phase. Its fields are the JSON report, and it displays as the text report.

mod logs;
mod merge;
mod text;

use std::{collections::BTreeMap, time::Duration};

pub(crate) use logs::HistogramLogs;
use serde::{Deserialize, Serialize};

use crate::{
    Phase, Plan,
    measure::{Measurements, Status, Timings},
    store::Cost,
};

/// Raised when a field changes its meaning.
const FORMAT: u32 = 1;

/// What one driver measured, or several once merged.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    /// The version of this layout.
    pub format: u32,
    /// The phase that was measured.
    pub phase: Phase,
    /// The store's name.
    pub db: String,
    /// How calls reached it.
    pub transport: String,
    /// The properties that were set.
    pub properties: BTreeMap<String, String>,
    /// The seed, which `--seed` takes to repeat the run.
    pub seed: u64,
    /// The threads of all the drivers in this report.
    pub threads: u64,
    /// Calls in flight for each thread.
    pub pipeline: usize,
    /// How many drivers took part.
    pub clients: u64,
    /// Which of them this report covers.
    pub client_indexes: Vec<u64>,
    /// From the first call to the last reply.
    pub run_time_ms: f64,
    /// Operations that succeeded, each second.
    pub throughput: f64,
    /// Operations that succeeded.
    pub operations: u64,
    /// Operations that failed.
    pub failed: u64,
    /// The first of those, with its cause.
    pub first_failure: Option<String>,
    /// Why the phase ended before its work was done, if it did.
    pub stopped: Option<String>,
    /// The server's own processor time during the phase.
    pub server_cpu_ms: Option<f64>,
    /// What the client's cleaning jobs cost at the transport, of those that ended during the phase.
    #[serde(default)]
    pub cleaning: Option<Cost>,
    /// The processor time of the driver's whole process during the phase. It includes the store's
    /// own threads, such as a cleaner's.
    pub driver_cpu_ms: f64,
    /// By name: `READ`, `READ-FAILED`, `Intended-READ` and so on.
    pub sections: BTreeMap<String, Section>,
}

/// The figures for one kind of operation.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Section {
    /// How long they took.
    pub latency: Option<Latencies>,
    /// How many ended with each status.
    pub returns: BTreeMap<String, u64>,
    /// The total for all of `returns`, if the store counts it.
    pub cost: Option<Cost>,
}

/// A distribution of latencies.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Latencies {
    /// How many there are.
    pub operations: u64,
    /// Their mean.
    pub average_us: f64,
    /// The shortest.
    pub min_us: f64,
    /// The longest.
    pub max_us: f64,
    /// Pairs of a percentile and its latency.
    pub percentiles_us: Vec<(f64, f64)>,
    /// Pairs of a latency, to three significant digits, and its count.
    pub histogram_ns: Vec<(u64, u64)>,
}

impl Report {
    /// A report that says nothing yet of the store.
    pub(crate) fn new(plan: &Plan, measurements: &Measurements, elapsed: Duration) -> Self {
        let sections = measurements.sections(plan.output.actual).map(|(name, timings, tally)| {
            let returns = Status::NAMES.into_iter().zip(tally.map_or([0; 4], |t| t.returns));
            let section = Section {
                latency: timings.map(|timings| Latencies::new(timings, &plan.output.percentiles)),
                returns: returns.filter(|&(_, n)| n > 0).map(|(s, n)| (s.into(), n)).collect(),
                cost: tally.map(|tally| tally.cost).filter(|&cost| cost != Cost::default()),
            };
            (name, section)
        });
        let run_time_ms = elapsed.as_nanos() as f64 / 1e6;
        Self {
            format: FORMAT,
            phase: plan.phase,
            db: String::new(),
            transport: String::new(),
            properties: plan.properties.clone(),
            seed: plan.seed,
            threads: plan.threads,
            pipeline: plan.pipeline,
            clients: plan.client.of,
            client_indexes: vec![plan.client.index],
            run_time_ms,
            throughput: throughput(measurements.succeeded, run_time_ms),
            operations: measurements.succeeded,
            failed: measurements.failed,
            first_failure: measurements.first_failure.clone().map(|(_, cause)| cause),
            stopped: None,
            server_cpu_ms: None,
            cleaning: None,
            driver_cpu_ms: 0.0,
            sections: sections.collect(),
        }
    }

    /// What went wrong, unless all the work was done and every operation succeeded.
    pub fn problem(&self) -> Option<String> {
        let failures = self.first_failure.as_ref().map(|first| {
            let all = self.operations.saturating_add(self.failed);
            format!("{} of {all} operations failed. The first: {}", self.failed, plain(first))
        });
        let stopped = self.stopped.as_ref().map(|why| format!("stopped early: {}", plain(why)));
        [stopped, failures].into_iter().flatten().reduce(|a, b| format!("{a}; {b}"))
    }
}

impl Latencies {
    fn new(timings: &Timings, percentiles: &[f64]) -> Self {
        let us = |ns| ns as f64 / 1e3;
        let operations = timings.histogram.len();
        let buckets = timings.histogram.iter_recorded();
        Self {
            operations,
            average_us: timings.sum_ns as f64 / operations.max(1) as f64 / 1e3,
            min_us: us(timings.min_ns),
            max_us: us(timings.max_ns),
            percentiles_us: percentiles
                .iter()
                .map(|&p| (p, us(timings.percentile_ns(p))))
                .collect(),
            histogram_ns: buckets.map(|b| (b.value_iterated_to(), b.count_at_value())).collect(),
        }
    }
}

fn throughput(operations: u64, run_time_ms: f64) -> f64 {
    operations as f64 * 1e3 / run_time_ms.max(1e-6)
}

/// Text from a store or a file, with no control characters for a terminal to obey.
fn plain(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}
