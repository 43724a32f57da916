//! Combines the reports of drivers that ran at the same time.

use std::{fs::File, io::BufReader, path::Path};

use anyhow::{Context, Result, bail, ensure};

use super::{FORMAT, Latencies, Report, Section, throughput};
use crate::measure::Timings;

impl Report {
    /// Reads a file that `--json` wrote.
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            let report: Self = serde_json::from_reader(BufReader::new(File::open(path)?))?;
            ensure!(report.format == FORMAT, "its format is {}, not {FORMAT}", report.format);
            Ok(report)
        };
        read().with_context(|| format!("cannot read {path:?} as a report from `ycsb --json`"))
    }

    /// Adds another driver's report. Counts and histograms add up. The drivers started together
    /// and watched the same server, so the run time and the server's time are the longer ones.
    pub fn merge(&mut self, other: Self) -> Result<()> {
        ensure!(
            (self.phase, &self.db, self.clients) == (other.phase, &other.db, other.clients),
            "it differs from those before it in its phase, --db or --clients"
        );
        // Drivers that split the work by hand, with insertstart, are all client 0 of 1.
        let repeated = other.client_indexes.iter().find(|i| self.client_indexes.contains(i));
        if let Some(index) = repeated.filter(|_| self.clients > 1) {
            bail!("client {index} is there twice");
        }
        self.client_indexes.extend(other.client_indexes);
        if !self.transport.split('+').any(|transport| transport == other.transport) {
            self.transport = format!("{}+{}", self.transport, other.transport);
        }
        self.properties.retain(|name, value| other.properties.get(name) == Some(value));
        self.threads = self.threads.saturating_add(other.threads);
        self.operations = self.operations.saturating_add(other.operations);
        self.failed = self.failed.saturating_add(other.failed);
        self.run_time_ms = self.run_time_ms.max(other.run_time_ms);
        self.throughput = throughput(self.operations, self.run_time_ms);
        self.first_failure = self.first_failure.take().or(other.first_failure);
        self.stopped = self.stopped.take().or(other.stopped);
        self.server_cpu_ms =
            self.server_cpu_ms.into_iter().chain(other.server_cpu_ms).reduce(f64::max);
        other.cleaning.inspect(|&it| *self.cleaning.get_or_insert_default() += it);
        self.driver_cpu_ms += other.driver_cpu_ms;
        for (name, section) in other.sections {
            self.sections.entry(name).or_default().merge(section);
        }
        Ok(())
    }

    /// The first driver of the group that this report does not cover.
    pub fn missing_client(&self) -> Option<u64> {
        (0..self.clients).find(|index| !self.client_indexes.contains(index))
    }
}

impl Section {
    /// Adds the figures of another section, keeping this one's choice of percentiles.
    pub fn merge(&mut self, other: Self) {
        for (status, count) in other.returns {
            let sum = self.returns.entry(status).or_default();
            *sum = sum.saturating_add(count);
        }
        if let Some(cost) = other.cost {
            *self.cost.get_or_insert_default() += cost;
        }
        self.latency = self.latency.take().into_iter().chain(other.latency).reduce(|a, b| {
            let mut sum = a.timings();
            sum.add(&b.timings());
            Latencies::new(&sum, &a.percentiles_us.iter().map(|pair| pair.0).collect::<Vec<_>>())
        });
    }
}

impl Latencies {
    fn timings(&self) -> Timings {
        let mut timings = Timings::default();
        self.histogram_ns.iter().for_each(|&(ns, count)| timings.record_many(ns, count));
        timings.sum_ns = (self.average_us * 1e3 * self.operations as f64).round() as u128;
        timings.min_ns = (self.min_us * 1e3).round() as u64;
        timings.max_ns = (self.max_us * 1e3).round() as u64;
        timings
    }
}
