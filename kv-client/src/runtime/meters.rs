//! Counts calls and times a sample of them, with no lock and nothing shared on most calls' path.

use std::{
    array,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use layouts::{
    Transport,
    metrics::{Histogram, Labels, Metrics, Operation, Outcome},
};
use zerocopy::FromZeros;

use super::router::Choice;
use crate::state::lock;

const SERIES: usize = Operation::ALL.len() * Transport::ALL.len() * Outcome::ALL.len();

#[inline(always)]
fn index(Labels { operation, transport, outcome, .. }: Labels) -> usize {
    (transport as usize * Operation::ALL.len() + operation as usize) * Outcome::ALL.len()
        + outcome as usize
}

/// The calls of one lane.
#[derive(Debug, FromZeros)]
pub struct Counts([AtomicU64; SERIES]);

impl Counts {
    /// Only one thread at a time may.
    #[inline(always)]
    pub fn add(&self, labels: Labels) {
        let count = &self.0[index(labels)];
        count.store(count.load(Relaxed) + 1, Relaxed);
    }
}

#[derive(Debug, FromZeros)]
struct Times {
    counts: [AtomicU64; Histogram::BUCKETS],
    nanos: AtomicU64,
}

#[derive(Debug, FromZeros)]
struct Shared {
    /// Of lanes that are gone, and of calls that got none.
    counts: Counts,
    times: [[Times; 3]; SERIES],
    reconnections: AtomicU64,
    fallbacks: AtomicU64,
    returns: AtomicU64,
}

#[derive(Debug)]
pub struct Meters {
    lanes: Mutex<Vec<Arc<Counts>>>,
    shared: Box<Shared>,
    reported: Mutex<Metrics>,
}

impl Default for Meters {
    fn default() -> Self {
        let shared = Shared::new_box_zeroed().expect("there is memory");
        Self { lanes: Mutex::default(), shared, reported: Mutex::default() }
    }
}

impl Meters {
    pub fn add_lane(&self) -> Arc<Counts> {
        let counts = Arc::new(Counts::new_zeroed());
        lock(&self.lanes).push(counts.clone());
        counts
    }

    /// Counts a call that no lane has.
    pub fn add(&self, labels: Labels) {
        self.shared.counts.0[index(labels)].fetch_add(1, Relaxed);
    }

    pub fn time(&self, labels: Labels, total: Duration, on_wire: Duration) {
        let parts = [total, on_wire, total.saturating_sub(on_wire)].map(|it| it.as_nanos() as u64);
        for (times, nanos) in self.shared.times[index(labels)].iter().zip(parts) {
            times.counts[Histogram::bucket_of(nanos)].fetch_add(1, Relaxed);
            times.nanos.fetch_add(nanos, Relaxed);
        }
    }

    pub fn note_reconnection(&self) {
        self.shared.reconnections.fetch_add(1, Relaxed);
    }

    /// Logs and counts a change of transport, if it is one.
    pub fn note_switch(&self, from: Transport, Choice { transport, reason }: &Choice) {
        match (from, transport) {
            (Transport::Rdma, Transport::Tcp) => {
                self.shared.fallbacks.fetch_add(1, Relaxed);
                tracing::warn!("falling back from rdma to tcp: {reason}");
            }
            (Transport::Tcp, Transport::Rdma) => {
                self.shared.returns.fetch_add(1, Relaxed);
                tracing::info!("returning from tcp to rdma: {reason}");
            }
            _ => {}
        }
    }

    pub fn read(&self) -> Metrics {
        let (mut lanes, shared, mut metrics) =
            (lock(&self.lanes), &self.shared, Metrics::default());
        for gone in lanes.extract_if(.., |it| Arc::get_mut(it).is_some()) {
            shared
                .counts
                .0
                .iter()
                .zip(&gone.0)
                .for_each(|(sum, it)| _ = sum.fetch_add(it.load(Relaxed), Relaxed));
        }
        for &operation in Operation::ALL {
            for (transport, &outcome) in Transport::ALL
                .iter()
                .copied()
                .flat_map(|it| Outcome::ALL.iter().map(move |end| (it, end)))
            {
                let labels = Labels::new(operation, transport, outcome);
                let at = index(labels);
                let calls = lanes
                    .iter()
                    .map(|it| &**it)
                    .chain([&shared.counts])
                    .map(|it| it.0[at].load(Relaxed))
                    .sum();
                if calls > 0 {
                    let series = metrics.series.entry(labels).or_default();
                    let read = |it: &Times| {
                        Histogram::new(
                            array::from_fn(|at| it.counts[at].load(Relaxed)),
                            it.nanos.load(Relaxed),
                        )
                    };
                    [series.total, series.on_wire, series.in_client] =
                        shared.times[at].each_ref().map(read);
                    series.calls = calls;
                }
            }
        }
        [metrics.reconnections, metrics.fallbacks, metrics.returns] =
            [&shared.reconnections, &shared.fallbacks, &shared.returns].map(|it| it.load(Relaxed));
        metrics
    }

    /// What has happened since this was last called, if anything has.
    pub fn news(&self) -> Option<Metrics> {
        let mut reported = lock(&self.reported);
        let earlier = std::mem::replace(&mut *reported, self.read());
        Some(reported.since(&earlier)).filter(|it| *it != Metrics::default())
    }
}
