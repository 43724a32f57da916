//! Figures from raw counts: a value for each round, shown as the median with its range.

use std::fmt;

use crate::raw::{Case, Raw, Run};

/// Computes a figure from what a run counted.
pub type Metric = fn(&Run) -> Option<f64>;

pub fn count(run: &Run, name: &str) -> Option<f64> {
    run.get(name).copied()
}

/// Million operations a second.
pub fn rate(run: &Run) -> Option<f64> {
    Some(count(run, "operations")? / count(run, "seconds")? / 1e6)
}

/// Likewise, as if the client, its cleaner and the node had one core among them.
pub fn rate_on_one_core(run: &Run) -> Option<f64> {
    let cpu = count(run, "driver_cpu_seconds")? + count(run, "server_cpu_seconds").unwrap_or(0.0);
    Some(count(run, "operations")? / cpu.max(count(run, "seconds")?) / 1e6)
}

pub fn nanoseconds(run: &Run) -> Option<f64> {
    Some(1e3 / rate(run)?)
}

pub fn round_trips(run: &Run) -> Option<f64> {
    Some(count(run, "round_trips")? / count(run, "operations")?)
}

/// A call's verbs, with its share of the cleaner's where the run counted those.
pub fn verbs(run: &Run) -> Option<f64> {
    with_cleaning(run, "verbs")
}

/// Likewise, the bytes that those verbs moved.
pub fn bytes(run: &Run) -> Option<f64> {
    with_cleaning(run, "bytes")
}

fn with_cleaning(run: &Run, name: &str) -> Option<f64> {
    let cleaning = count(run, &format!("cleaning_{name}")).unwrap_or(0.0);
    Some((count(run, name)? + cleaning) / count(run, "operations")?)
}

/// Milliseconds for each million operations.
pub fn server_cpu(run: &Run) -> Option<f64> {
    Some(count(run, "server_cpu_seconds")? * 1e9 / count(run, "operations")?)
}

pub fn bytes_an_entry(run: &Run) -> Option<f64> {
    Some(count(run, "bytes")? / count(run, "entries")?)
}

pub fn percent_full(run: &Run) -> Option<f64> {
    Some(count(run, "live_bytes")? * 100.0 / count(run, "region_bytes")?)
}

/// A finite value for each round, and at least one.
#[derive(Clone, Debug)]
pub struct Figure(Vec<f64>);

impl Figure {
    fn new(values: Vec<f64>) -> Option<Self> {
        (!values.is_empty() && values.iter().all(|value| value.is_finite())).then_some(Self(values))
    }

    pub fn of(raw: &Raw, subject: &str, case: &Case, metric: Metric) -> Option<Self> {
        let series = raw.series.iter().find(|it| it.subject == subject && it.case == *case)?;
        Self::new(series.runs.iter().map(metric).collect::<Option<_>>()?)
    }

    /// Combines two round by round, so that a slow moment of the machine touches both.
    pub fn with(&self, other: &Self, combine: fn(f64, f64) -> f64) -> Option<Self> {
        Self::new(self.0.iter().zip(&other.0).map(|(&a, &b)| combine(a, b)).collect())
    }

    pub fn over(&self, other: &Self) -> Option<Self> {
        self.with(other, |a, b| a / b)
    }

    /// The least, the median and the most.
    pub fn spread(&self) -> [f64; 3] {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        [0, sorted.len() / 2, sorted.len() - 1].map(|index| sorted[index])
    }

    pub fn median(&self) -> f64 {
        self.spread()[1]
    }
}

pub fn ratio(raw: &Raw, case: &Case, [ours, theirs]: [&str; 2], metric: Metric) -> Option<Figure> {
    Figure::of(raw, ours, case, metric)?.over(&Figure::of(raw, theirs, case, metric)?)
}

/// How many decimals give a number three significant digits.
pub fn decimals(number: f64) -> usize {
    if number == 0.0 { 0 } else { (2.0 - number.abs().log10().floor()).clamp(0.0, 6.0) as usize }
}

impl fmt::Display for Figure {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let [least, median, most] = self.spread();
        let decimals = out.precision().unwrap_or(decimals(median));
        write!(out, "{median:.decimals$}")?;
        match self.0.len() {
            1 => Ok(()),
            _ => write!(out, " ({least:.decimals$}–{most:.decimals$})"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::raw::run;

    #[test]
    fn a_ratio_is_the_median_of_its_rounds_and_shows_their_range() {
        let ours = Figure(vec![9.0, 1.0, 8.0, 3.0, 4.0]);
        let ratio = ours.over(&Figure(vec![3.0, 2.0, 2.0, 3.0, 2.0])).unwrap();
        assert_eq!(ratio.to_string(), "2.00 (0.50–4.00)");
        assert!(ours.over(&Figure(vec![0.0; 5])).is_none());
    }

    #[test]
    fn a_cleaner_on_another_core_counts_against_the_rate() {
        let counts = |driver| {
            let cpu = [("driver_cpu_seconds", driver), ("server_cpu_seconds", 0.5)];
            run([("operations", 6e6), ("seconds", 1.0), cpu[0], cpu[1]])
        };
        assert_eq!([1.5, 0.1].map(|cpu| rate_on_one_core(&counts(cpu))), [Some(3.0), Some(6.0)]);
    }
}
