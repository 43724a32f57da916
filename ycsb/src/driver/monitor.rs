//! What the main thread does during a stage: the progress bar, `-s` lines and histogram logs.

use std::{
    fmt::Write,
    mem,
    sync::atomic::Ordering,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{Shared, Stage};
use crate::{measure::Measurements, note, report::HistogramLogs};

/// How often the main thread wakes.
pub const TICK: Duration = Duration::from_millis(100);

pub struct Monitor<'a> {
    shared: &'a Shared<'a>,
    stage: &'a Stage,
    /// Hidden unless standard error is a terminal.
    bar: ProgressBar,
    logs: Option<HistogramLogs>,
    total: Measurements,
    /// When the current status interval began.
    since: Duration,
    /// When the threads were asked for that interval's measurements. They get a tick to answer.
    asked: Option<Duration>,
}

impl<'a> Monitor<'a> {
    pub fn new(shared: &'a Shared, stage: &'a Stage) -> Result<Self> {
        let style = ProgressStyle::with_template("{prefix:>7} {wide_bar} {percent:>3}% {msg:32}")?;
        let bar = ProgressBar::new(1000).with_style(style).with_prefix(stage.name);
        let prefix = shared.plan.output.histogram_prefix.as_ref().filter(|_| stage.measured);
        Ok(Self {
            shared,
            stage,
            bar: bar.with_finish(ProgressFinish::AndClear),
            logs: prefix.map(|prefix| HistogramLogs::new(prefix)).transpose()?,
            total: Measurements::default(),
            since: Duration::ZERO,
            asked: None,
        })
    }

    pub fn tick(&mut self, elapsed: Duration) -> Result<()> {
        let done: u64 = self.shared.progress.iter().map(|p| p.0.load(Ordering::Relaxed)).sum();
        self.bar.set_position((self.fraction(done, elapsed) * 1000.0) as u64);
        self.bar.set_message(format!("{done} operations"));

        let output = &self.shared.plan.output;
        if let Some(end) = self.asked.take() {
            self.end_interval(end)?;
        } else if output.status && elapsed >= self.since + output.status_interval {
            self.shared.collections.fetch_add(1, Ordering::Relaxed);
            self.asked = Some(elapsed);
        }
        Ok(())
    }

    /// All that was measured, once the threads have ended the stage.
    pub fn finish(mut self, elapsed: Duration) -> Result<Measurements> {
        self.end_interval(elapsed)?;
        Ok(self.total)
    }

    /// How near the stage is to its end, by count or by time.
    fn fraction(&self, done: u64, elapsed: Duration) -> f64 {
        let work = self.stage.work.as_ref();
        let by_count = work.map_or(0.0, |work| done as f64 / (work.end - work.start) as f64);
        by_count.max(self.stage.time_limit.map_or(0.0, |limit| elapsed.div_duration_f64(limit)))
    }

    fn end_interval(&mut self, end: Duration) -> Result<()> {
        let interval = mem::take(&mut *self.shared.collected());
        self.total.add(&interval);
        let start = mem::replace(&mut self.since, end);
        let output = &self.shared.plan.output;
        if output.status {
            let line = self.status_line(&interval, end.saturating_sub(start), end)?;
            self.bar.suspend(|| note(line));
        }
        if let Some(logs) = &mut self.logs {
            for (name, timings, _) in interval.sections(output.actual) {
                timings.map(|timings| logs.append(name, timings, start..end)).transpose()?;
            }
        }
        Ok(())
    }

    fn status_line(
        &self,
        interval: &Measurements,
        span: Duration,
        end: Duration,
    ) -> Result<String> {
        let done = self.total.succeeded + self.total.failed;
        // The original's time stamp: 2025-01-31 12:00:00:000.
        let stamp = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let mut line = format!(
            "{} {} sec: {done} operations; {:.2} current ops/sec;",
            stamp.trim_end_matches('Z').replace('T', " ").replace('.', ":"),
            end.as_secs(),
            interval.succeeded as f64 / span.as_secs_f64().max(1e-9),
        );
        let fraction = self.fraction(done, end);
        if fraction > 0.0 && fraction < 1.0 {
            let left = (end.as_secs_f64() * (1.0 / fraction - 1.0)).ceil();
            write!(line, " est completion in {left} seconds")?;
        }
        if !self.stage.measured {
            write!(line, " ({}, not measured)", self.stage.name)?;
        }
        for (name, timings, _) in interval.sections(self.shared.plan.output.actual) {
            let Some(timings) = timings else { continue };
            let count = timings.histogram.len();
            let [max, min] = [timings.max_ns, timings.min_ns].map(|ns| ns as f64 / 1e3);
            let mean = timings.sum_ns as f64 / count as f64 / 1e3;
            write!(line, " [{name}: Count={count}, Max={max}, Min={min}, Avg={mean:.3}")?;
            for percentile in [90.0, 99.0, 99.9, 99.99] {
                write!(line, ", {percentile}={}", timings.percentile_ns(percentile) as f64 / 1e3)?;
            }
            line.push(']');
        }
        Ok(line)
    }
}
