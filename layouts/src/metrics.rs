//! What clients count of their calls, and report to their node.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use crate::Transport;

macro_rules! labels {
    ($(#[$doc:meta])* $name:ident { $($(#[$own:meta])* $variant:ident = $text:literal),+ $(,)? }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        #[non_exhaustive]
        pub enum $name { $($(#[$own])* $variant),+ }

        impl $name {
            /// Every one, in the order of their numbers.
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// Its name as a label.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $text),+ }
            }
        }
    };
}

labels! {
    /// A kind of call.
    #[allow(missing_docs)]
    Operation {
        Get = "get",
        Contains = "contains",
        Metadata = "metadata",
        Put = "put",
        PutIfAbsent = "put_if_absent",
        CompareAndSwap = "compare_and_swap",
        Delete = "delete",
        Increment = "increment",
        Expire = "expire",
    }
}

labels! {
    /// How a call ended.
    Outcome {
        /// It did what was asked.
        Ok = "ok",
        /// Its key was absent.
        Miss = "miss",
        /// Its condition did not hold.
        Rejected = "rejected",
        /// It failed, and changed nothing.
        Failed = "failed",
        /// It failed, and may have been applied.
        InDoubt = "in_doubt",
    }
}

/// What a call is counted under.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Labels {
    /// What it was.
    pub operation: Operation,
    /// What carried it.
    pub transport: Transport,
    /// How it ended.
    pub outcome: Outcome,
}

impl Labels {
    /// These three.
    #[inline]
    pub fn new(operation: Operation, transport: Transport, outcome: Outcome) -> Self {
        Self { operation, transport, outcome }
    }
}

/// Times, in buckets that double from 64 ns to 4.3 s, and one for all longer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Histogram {
    counts: [u64; Self::BUCKETS],
    nanos: u64,
}

impl Histogram {
    #[doc(hidden)]
    pub const BUCKETS: usize = 28;

    #[doc(hidden)]
    pub fn new(counts: [u64; Self::BUCKETS], nanos: u64) -> Self {
        Self { counts, nanos }
    }

    #[doc(hidden)]
    pub fn bucket_of(nanos: u64) -> usize {
        (nanos.saturating_sub(1) >> 6)
            .checked_ilog2()
            .map_or(0, |it| it as usize + 1)
            .min(Self::BUCKETS - 1)
    }

    /// Each bucket's greatest time and its count. The last has no such bound.
    pub fn buckets(&self) -> impl Iterator<Item = (Option<Duration>, u64)> {
        let bound = |index: usize| {
            (index < Self::BUCKETS - 1).then(|| Duration::from_nanos(64u64 << index))
        };
        (0..).map(bound).zip(self.counts)
    }

    /// How many times it holds.
    pub fn count(&self) -> u64 {
        self.counts.iter().fold(0, |sum, &it| it.saturating_add(sum))
    }

    /// Their sum.
    pub fn sum(&self) -> Duration {
        Duration::from_nanos(self.nanos)
    }

    /// About the time within which this share of them lie, unless it is empty.
    pub fn quantile(&self, share: f64) -> Option<Duration> {
        let (mut rank, mut low) = (share * self.count() as f64, Duration::ZERO);
        for (bound, count) in self.buckets() {
            if count > 0 && rank <= count as f64 {
                return Some(
                    low + (bound.unwrap_or(low) - low).mul_f64(rank.max(0.0) / count as f64),
                );
            }
            (rank, low) = (rank - count as f64, bound.unwrap_or(low));
        }
        None
    }

    fn combine(&mut self, other: &Self, with: fn(u64, u64) -> u64) {
        self.counts.iter_mut().zip(other.counts).for_each(|(own, it)| *own = with(*own, it));
        self.nanos = with(self.nanos, other.nanos);
    }
}

/// Some calls. Only a sample of them is timed, and a call of a batch has the time of its window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Series {
    /// How many there were.
    pub calls: u64,
    /// Their whole times.
    pub total: Histogram,
    /// The part spent waiting for verbs.
    pub on_wire: Histogram,
    /// The rest: computing, and waiting for a lane, for memory or for a connection.
    pub in_client: Histogram,
}

impl Series {
    /// Adds other calls.
    pub fn add(&mut self, other: &Self) {
        self.combine(other, u64::wrapping_add);
    }

    fn combine(&mut self, other: &Self, with: fn(u64, u64) -> u64) {
        self.calls = with(self.calls, other.calls);
        self.total.combine(&other.total, with);
        self.on_wire.combine(&other.on_wire, with);
        self.in_client.combine(&other.in_client, with);
    }
}

/// What one client, or all of a node's, have done.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Metrics {
    /// The calls, under each set of labels that has any.
    pub series: BTreeMap<Labels, Series>,
    /// Sessions begun because one had ended.
    pub reconnections: u64,
    /// Moves from `rdma` to `tcp`.
    pub fallbacks: u64,
    /// Moves from `tcp` to `rdma`.
    pub returns: u64,
}

impl Metrics {
    /// Adds another's.
    pub fn add(&mut self, other: &Self) {
        self.combine(other, u64::wrapping_add);
    }

    /// What has been added since an earlier reading.
    pub fn since(&self, earlier: &Self) -> Self {
        let mut new = self.clone();
        new.combine(earlier, u64::saturating_sub);
        new.series.retain(|_, series| *series != Series::default());
        new
    }

    fn combine(&mut self, other: &Self, with: fn(u64, u64) -> u64) {
        for (labels, series) in &other.series {
            self.series.entry(*labels).or_default().combine(series, with);
        }
        self.reconnections = with(self.reconnections, other.reconnections);
        self.fallbacks = with(self.fallbacks, other.fallbacks);
        self.returns = with(self.returns, other.returns);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_goes_in_the_first_bucket_that_holds_it() {
        let bounds: Vec<_> = Histogram::default().buckets().map(|it| it.0).collect();
        for nanos in [0, 1, 64, 65, 128, 129, 1 << 32, (1 << 32) + 1, u64::MAX] {
            let holds =
                |bound: &Option<Duration>| bound.is_none_or(|it| Duration::from_nanos(nanos) <= it);
            assert_eq!(bounds.iter().position(holds), Some(Histogram::bucket_of(nanos)), "{nanos}");
        }
    }

    #[test]
    fn quantiles_lie_within_their_buckets() {
        let mut histogram = Histogram::default();
        assert_eq!(histogram.quantile(0.5), None);
        (histogram.counts[1], histogram.counts[4]) = (90, 10);
        assert_eq!([0.45, 1.0].map(|it| histogram.quantile(it).unwrap().as_nanos()), [96, 1024]);
    }
}
