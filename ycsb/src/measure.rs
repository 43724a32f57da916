//! Counts and latency histograms, in nanoseconds. Each thread keeps its own, and they add up.

use hdrhistogram::Histogram;

use crate::{store::Cost, workload::Kind};

/// Longer latencies are recorded as this, about 13 days.
const MAX_NS: u64 = 1 << 50;

/// How an operation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Ok,
    NotFound,
    Error,
    UnexpectedState,
}

impl Status {
    pub const NAMES: [&str; 4] = ["OK", "NOT_FOUND", "ERROR", "UNEXPECTED_STATE"];
}

/// A distribution of latencies: three significant digits, with an exact sum and extremes.
#[derive(Clone)]
pub struct Timings {
    pub histogram: Histogram<u64>,
    pub sum_ns: u128,
    pub min_ns: u64,
    pub max_ns: u64,
    /// A latency and how many times in a row it has come. A batch's calls all have the same one,
    /// so the histogram is touched once a batch.
    streak: (u64, u64),
}

impl Default for Timings {
    fn default() -> Self {
        let histogram = Histogram::new(3).expect("three digits are a valid precision");
        Self { histogram, sum_ns: 0, min_ns: u64::MAX, max_ns: 0, streak: (0, 0) }
    }
}

impl Timings {
    #[inline]
    pub fn record(&mut self, ns: u64) {
        if ns != self.streak.0 {
            self.flush();
            self.streak.0 = ns;
        }
        self.streak.1 += 1;
    }

    #[inline]
    pub fn record_many(&mut self, ns: u64, count: u64) {
        if count > 0 {
            let ns = ns.min(MAX_NS);
            self.histogram.record_n(ns, count).expect("the histogram grows as far as MAX_NS");
            self.sum_ns += u128::from(ns) * u128::from(count);
            self.min_ns = self.min_ns.min(ns);
            self.max_ns = self.max_ns.max(ns);
        }
    }

    #[inline]
    fn flush(&mut self) {
        let (ns, count) = std::mem::take(&mut self.streak);
        self.record_many(ns, count);
    }

    /// Adds `other`, leaving all of both in this one's public fields.
    pub fn add(&mut self, other: &Self) {
        self.flush();
        self.record_many(other.streak.0, other.streak.1);
        self.histogram.add(&other.histogram).expect("the histogram grows as far as MAX_NS");
        self.sum_ns = self.sum_ns.saturating_add(other.sum_ns);
        self.min_ns = self.min_ns.min(other.min_ns);
        self.max_ns = self.max_ns.max(other.max_ns);
    }

    pub fn percentile_ns(&self, percentile: f64) -> u64 {
        self.histogram.value_at_percentile(percentile).max(self.min_ns).min(self.max_ns)
    }
}

/// What is known of one kind of operation.
#[derive(Default)]
pub struct Tally {
    /// By [`Status`].
    pub returns: [u64; 4],
    pub cost: Cost,
    /// From the actual start: of those that succeeded, and of those that failed.
    pub actual: [Timings; 2],
    /// Likewise, from when they were due.
    pub intended: [Timings; 2],
}

/// What a thread, or all of them, measured over some time.
#[derive(Default)]
pub struct Measurements {
    /// By [`Kind`].
    pub tallies: [Tally; 5],
    /// Whole operations: a read-modify-write is one, though three tallies count it.
    pub succeeded: u64,
    pub failed: u64,
    /// When the first failure was, and its description.
    pub first_failure: Option<(u64, String)>,
}

impl Measurements {
    pub fn add(&mut self, other: &Self) {
        for (tally, other) in self.tallies.iter_mut().zip(&other.tallies) {
            tally.returns.iter_mut().zip(other.returns).for_each(|(sum, count)| *sum += count);
            tally.cost += other.cost;
            let timings = tally.actual.iter_mut().chain(&mut tally.intended);
            timings.zip(other.actual.iter().chain(&other.intended)).for_each(|(a, b)| a.add(b));
        }
        self.succeeded += other.succeeded;
        self.failed += other.failed;
        let failures = [self.first_failure.take(), other.first_failure.clone()];
        self.first_failure = failures.into_iter().flatten().min();
    }

    /// Every distribution, under the name of its section in the report, with the tally that
    /// belongs in that section, if any. `actual` false leaves out latency from the actual start.
    pub fn sections(
        &self,
        actual: bool,
    ) -> impl Iterator<Item = (String, Option<&Timings>, Option<&Tally>)> {
        let all = Kind::ALL.into_iter().zip(&self.tallies).flat_map(move |(kind, tally)| {
            let name = kind.name();
            let [ok, failed] = tally.actual.each_ref().map(|timings| actual.then_some(timings));
            [
                (name.to_owned(), ok, Some(tally).filter(|tally| tally.returns != [0; 4])),
                (format!("{name}-FAILED"), failed, None),
                (format!("Intended-{name}"), Some(&tally.intended[0]), None),
                (format!("Intended-{name}-FAILED"), Some(&tally.intended[1]), None),
            ]
        });
        all.map(|(name, timings, tally)| (name, timings.filter(|t| !t.histogram.is_empty()), tally))
            .filter(|(_, timings, tally)| timings.is_some() || tally.is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sum_of_timings_holds_every_latency() {
        let (mut sum, mut part) = (Timings::default(), Timings::default());
        [0, 0, 250, 250, 250].into_iter().for_each(|ns| sum.record(ns));
        [1_000_001, 7, 7].into_iter().for_each(|ns| part.record(ns));
        sum.add(&part);
        assert_eq!((sum.histogram.len(), sum.sum_ns), (8, 1_000_765));
        assert_eq!([0.0, 50.0, 75.0, 100.0].map(|p| sum.percentile_ns(p)), [0, 7, 250, 1_000_001]);
    }
}
