//! The command line, and where its results are written.

use std::{
    ffi::OsString,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use clap::{Parser, value_parser};
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    flag,
};

use crate::{
    Phase, Plan, Report, note, series,
    store::{Db, Opened, Options},
};

/// Runs the core workloads of the Yahoo! Cloud Serving Benchmark.
///
/// Exits with 0 if every operation succeeded, 1 if any failed or the work was cut short, and 2 if
/// it could not be done at all.
#[derive(Parser)]
#[command(name = "ycsb", version, after_help = "To start: ycsb run -P a")]
enum Command {
    /// Insert a workload's records
    Load(Arguments),
    /// Run a workload's operations
    Run(Arguments),
    /// Open the store once, then do each `load ...` or `run ...` line of standard input on it
    Series(Arguments),
    /// Combine the --json reports of drivers that ran together
    Merge {
        /// One report from each driver
        #[arg(required = true)]
        reports: Vec<PathBuf>,
        /// Also write the combined report as JSON
        #[arg(long, value_name = "FILE")]
        json: Option<PathBuf>,
    },
}

/// The arguments of `load` and `run`.
#[derive(Debug, Parser)]
#[command(args_override_self = true)]
pub struct Arguments {
    /// The same as --db, where the original takes it
    #[arg(value_enum, value_name = "DB", conflicts_with = "db", hide_possible_values = true)]
    binding: Option<Db>,
    /// A properties file, or a built-in workload from a to f; later ones win
    #[arg(short = 'P', value_name = "FILE")]
    pub(crate) files: Vec<PathBuf>,
    /// A property, which beats every file
    #[arg(short = 'p', value_name = "NAME=VALUE")]
    pub(crate) properties: Vec<String>,
    /// Client threads, also spelled -threads [default: 1]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub(crate) threads: Option<String>,
    /// Operations a second over all threads, also spelled -target [default: no limit]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub(crate) target: Option<String>,
    /// Print a status line on standard error every status.interval seconds
    #[arg(short = 's')]
    pub(crate) status: bool,
    /// Calls in flight for each thread
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    pub(crate) pipeline: u16,
    /// Run the workload for this long, such as 2s, before measuring
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub(crate) warmup: Option<Duration>,
    /// Time only one batch in N, since reading the clock costs as much as a fast call
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    pub(crate) sample: u16,
    /// The seed for operations, keys and values [default: random]
    #[arg(long, value_name = "N")]
    pub(crate) seed: Option<u64>,
    /// Also write the report, with its histograms, as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// How many drivers share the work and start together
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u64).range(1..=4096))]
    pub(crate) clients: u64,
    /// Which of those drivers this is, from 0
    #[arg(long, value_name = "I")]
    pub(crate) client_index: Option<u64>,
    #[command(flatten)]
    store: Options,
}

/// Parses a time with its unit, or bare seconds as in the original's properties.
pub(crate) fn duration(text: &str) -> Result<Duration> {
    match text.parse() {
        Ok(seconds) => Ok(Duration::try_from_secs_f64(seconds)?),
        Err(_) => Ok(humantime::parse_duration(text)?),
    }
}

/// Does what the process's arguments say.
pub fn main() -> ExitCode {
    let words: Vec<_> = std::env::args_os().map(respell).collect();
    let problem = |report: Report| report.problem();
    let result = match Command::parse_from(&words) {
        Command::Load(arguments) => measure(Phase::Load, &arguments).map(problem),
        Command::Run(arguments) => measure(Phase::Run, &arguments).map(problem),
        Command::Series(arguments) => series::serve(&arguments, &words[2..]),
        Command::Merge { reports, json } => merge(&reports, json.as_deref()).map(problem),
    };
    let (problem, status) = match result {
        Ok(None) => return ExitCode::SUCCESS,
        Ok(Some(problem)) => (problem, 1),
        Err(error) => (format!("{error:#}"), 2),
    };
    note(format_args!("error: {problem}"));
    ExitCode::from(status)
}

/// The original's long flags have one dash.
pub(crate) fn respell(argument: OsString) -> OsString {
    match argument.to_str() {
        Some(flag @ ("-threads" | "-target" | "-db")) => format!("-{flag}").into(),
        _ => argument,
    }
}

/// The whole of `ycsb load` or `ycsb run`, which takes over the process's signals.
pub fn measure(phase: Phase, arguments: &Arguments) -> Result<Report> {
    let plan = Plan::new(phase, arguments)?;
    plan.warnings.iter().for_each(|warning| note(format_args!("warning: {warning}")));
    let (text, json) = (plan.output.export_file.as_deref(), arguments.json.as_deref());
    // A wrong path should show now, not after an hour's run. An old report stays until then.
    for path in text.into_iter().chain(json) {
        File::options().append(true).create(true).open(path).with_context(|| unwritable(path))?;
    }

    // A signal ends the phase with a report, and a second Ctrl-C ends the process.
    let interrupted = Arc::new(AtomicBool::new(false));
    flag::register_conditional_default(SIGINT, interrupted.clone())?;
    for signal in [SIGINT, SIGTERM] {
        flag::register(signal, interrupted.clone())?;
    }
    note(plan.summary());
    publish(arguments.open(&plan)?(&plan, &interrupted)?, text, json)
}

impl Arguments {
    /// Opens the store that these name, with room for `plan`.
    pub(crate) fn open(&self, plan: &Plan) -> Result<Opened> {
        self.binding.unwrap_or(self.store.db).open(&self.store, plan)
    }
}

fn merge(paths: &[PathBuf], json: Option<&Path>) -> Result<Report> {
    let (first, rest) = paths.split_first().context("name the reports to merge")?;
    let mut sum = Report::read(first)?;
    for path in rest {
        sum.merge(Report::read(path)?).with_context(|| format!("cannot merge {path:?}"))?;
    }
    if let Some(index) = sum.missing_client() {
        bail!("the report of client {index} of {} is missing; name them all", sum.clients);
    }
    publish(sum, None, json)
}

fn publish(report: Report, text: Option<&Path>, json: Option<&Path>) -> Result<Report> {
    let printed = match text {
        Some(path) => fs::write(path, report.to_string()).with_context(|| unwritable(path)),
        None => match io::stdout().write_all(report.to_string().as_bytes()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            written => written.context("cannot print the report"),
        },
    };
    if let Some(path) = json {
        fs::write(path, serde_json::to_string(&report)? + "\n")
            .with_context(|| unwritable(path))?;
    }
    printed.map(|()| report)
}

fn unwritable(path: &Path) -> String {
    format!("cannot write the report to {path:?}")
}
