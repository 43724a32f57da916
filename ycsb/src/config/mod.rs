//! Turns flags and properties into a checked [`Plan`], before anything is started.

mod advice;
mod builtin;
mod flags;
pub mod java;
mod properties;
mod unused;

use std::{collections::BTreeMap, ops::Range, path::PathBuf, time::Duration};

pub use self::flags::{Arguments, Db, Options, respell};
use anyhow::{Context, Result, ensure};
pub(crate) use properties::{Properties, read_text};
use serde::{Deserialize, Serialize};

use crate::workload::{MAX_COUNT, Workload};

const YEAR_SECONDS: f64 = 365.0 * 86400.0;

/// The half of the benchmark that is measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    /// Inserting the records.
    Load,
    /// The workload's mix of operations.
    Run,
}

/// One of several equal parts: a driver among drivers, or a thread among threads.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Share {
    pub index: u64,
    pub of: u64,
}

impl Share {
    /// This part of `whole`. The parts are contiguous and differ in size by at most one.
    pub fn part(self, whole: &Range<u64>) -> Range<u64> {
        let size = u128::from(whole.end - whole.start);
        let edge = |index| whole.start + (size * u128::from(index) / u128::from(self.of)) as u64;
        edge(self.index)..edge(self.index + 1)
    }
}

/// What is timed, and where the figures go.
pub(crate) struct Output {
    /// Report latency from the actual start of each operation.
    pub actual: bool,
    /// Report latency from when each operation was due.
    pub intended: bool,
    pub percentiles: Vec<f64>,
    pub status: bool,
    pub status_interval: Duration,
    pub histogram_prefix: Option<String>,
    pub export_file: Option<PathBuf>,
}

/// Everything that one `load` or `run` is to do.
pub struct Plan {
    pub(crate) phase: Phase,
    pub(crate) workload: Workload,
    pub(crate) threads: u64,
    pub(crate) pipeline: usize,
    /// One batch in this many is timed.
    pub(crate) sample: u16,
    /// Whether a run first loads a store that began empty.
    pub(crate) loads_first: bool,
    /// Operations a second, over all threads.
    pub(crate) target: Option<f64>,
    pub(crate) time_limit: Option<Duration>,
    pub(crate) warmup: Option<Duration>,
    pub(crate) seed: u64,
    pub(crate) client: Share,
    pub(crate) output: Output,
    pub(crate) properties: BTreeMap<String, String>,
    pub(crate) warnings: Vec<String>,
}

impl Plan {
    /// Reads the files that `arguments` names, and checks every setting.
    pub fn new(phase: Phase, arguments: &Arguments) -> Result<Self> {
        let properties = &mut gather(arguments)?;
        let client = Share { index: arguments.client_index.unwrap_or(0), of: arguments.clients };
        ensure!(
            client.index < client.of && (client.of == 1 || arguments.client_index.is_some()),
            "--clients {} needs a --client-index from 0 to {}",
            client.of,
            client.of - 1
        );
        ensure!(
            phase == Phase::Run || arguments.warmup.is_none(),
            "--warmup is for `run`: a load inserts each record once"
        );
        let target = Some(properties.real("target", 0.0, 1e12)?).filter(|&target| target > 0.0);
        let seconds = properties.real("maxexecutiontime", 0.0, YEAR_SECONDS)?;
        let time_limit = if properties.text("maxexecutiontime").is_some() {
            (seconds > 0.0).then(|| Duration::from_secs_f64(seconds))
        } else {
            let built_in = phase == Phase::Run && properties.is_built_in("operationcount");
            built_in.then_some(builtin::TIME_LIMIT)
        };
        let workload = Workload::read(properties, phase)?;
        let is_plain = target.is_none() && !workload.records.integrity && workload.single_calls;
        ensure!(
            arguments.sample == 1 || is_plain,
            "--sample needs operations of one call each (fieldcount=1 or writeallfields=true, and \
             no read-modify-writes), with no -target or dataintegrity"
        );
        Ok(Self {
            phase,
            workload,
            sample: arguments.sample,
            loads_first: true,
            threads: properties.whole("threadcount", 1, 1..=4096)?,
            pipeline: arguments.pipeline.into(),
            target,
            time_limit,
            warmup: arguments.warmup.filter(|warmup| !warmup.is_zero()).map(Into::into),
            seed: arguments.seed.unwrap_or_else(|| fastrand::u64(..MAX_COUNT)),
            client,
            output: Output::read(properties, target.is_some())?,
            // These two come last, when every known property has been read.
            warnings: properties.warnings(),
            properties: properties.used(),
        })
    }

    /// About how many records a store that starts empty will end with, and the bytes of the key and
    /// the value of each. A run with no count of operations is taken to have ten million.
    pub fn footprint(&self) -> (u64, usize, usize) {
        let workload = &self.workload;
        let operations = workload.operation_count.unwrap_or(10_000_000) as f64;
        let warm_up = self.warmup.map_or(0.0, |time| time.as_secs_f64() * 5e6);
        let inserts = match self.phase {
            Phase::Load => 0,
            Phase::Run => ((operations + warm_up) * workload.insert_fraction) as u64,
        };
        let records = workload.record_count.saturating_add(inserts);
        (records, workload.naming.most_bytes(records), workload.records.typical_bytes())
    }

    /// One line on the work to be done, and on what will end it.
    pub(crate) fn summary(&self) -> String {
        let Self { workload, threads, pipeline, seed, .. } = self;
        let records = workload.record_count;
        let work = match (self.phase, workload.operation_count) {
            (Phase::Load, _) => {
                let part = self.client.part(&workload.range);
                format!("load: {} records", part.end - part.start)
            }
            (Phase::Run, Some(count)) => format!("run: {count} operations on {records} records"),
            (Phase::Run, None) => format!("run: operations on {records} records until stopped"),
        };
        let limit = self.time_limit.map(|limit| format!(", for at most {limit:?}"));
        let limit = limit.unwrap_or_default();
        format!("{work}{limit}; threads {threads}, pipeline {pipeline}, seed {seed}")
    }
}

/// Files apply in order, `-p` beats them all, and the original's flags beat `-p`.
fn gather(arguments: &Arguments) -> Result<Properties> {
    let mut properties = Properties::default();
    for path in &arguments.files {
        properties.include(path)?;
    }
    for pair in &arguments.properties {
        let (name, value) =
            pair.split_once('=').with_context(|| format!("-p {pair:?}: expected NAME=VALUE"))?;
        properties.set(name, value, "-p");
    }
    if let Some(threads) = &arguments.threads {
        properties.set("threadcount", threads, "-threads");
    }
    if let Some(target) = &arguments.target {
        properties.set("target", target, "-target");
    }
    if arguments.status {
        properties.set("status", "true", "-s");
    }
    Ok(properties)
}

impl Output {
    fn read(properties: &mut Properties, paced: bool) -> Result<Self> {
        let others =
            ["histogram", "timeseries", "raw", "csv", "hdrhistogram+histogram", "hdrhistogram+raw"];
        let measurement =
            properties.choice("measurementtype", &[&["hdrhistogram"], &others[..]].concat())?;
        if measurement.is_some_and(|it| others.contains(&it)) {
            properties
                .unused("measurementtype", "latencies are always measured as by hdrhistogram");
        }
        properties.parsed("exporter", "the text exporter; for JSON use --json FILE", |class| {
            class.ends_with(".TextMeasurementsExporter").then_some(())
        })?;
        let interval = properties.choice("measurement.interval", &["op", "intended", "both"])?;
        let interval = interval.unwrap_or(if paced { "both" } else { "op" });
        let percentile =
            |text: &str| text.trim().parse().ok().filter(|p| (0.0..=100.0).contains(p));
        let percentiles = properties.parsed(
            "hdrhistogram.percentiles",
            "numbers from 0 to 100 with commas between them",
            |list| list.split(',').map(percentile).collect(),
        )?;
        let prefix = properties.text("hdrhistogram.output.path").unwrap_or_default();
        let status_seconds = properties.whole("status.interval", 10, 1..=YEAR_SECONDS as u64)?;
        let (status, logs) =
            (properties.flag("status")?, properties.flag("hdrhistogram.fileoutput")?);
        if !status {
            properties.unused("status.interval", "it needs -s");
        }
        if !logs {
            properties.unused("hdrhistogram.output.path", "it needs hdrhistogram.fileoutput=true");
        }
        Ok(Self {
            actual: interval != "intended",
            intended: interval != "op",
            percentiles: percentiles.unwrap_or(vec![50.0, 95.0, 99.0]),
            status,
            status_interval: Duration::from_secs(status_seconds),
            histogram_prefix: logs.then_some(prefix),
            export_file: properties.text("exportfile").map(PathBuf::from),
        })
    }
}
