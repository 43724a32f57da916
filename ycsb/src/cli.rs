//! The command line, and where its results are written.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
    sync::{Arc, atomic::AtomicBool},
};

use anyhow::{Context, Result, bail};
use clap::{CommandFactory, Parser};
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    flag,
};

use crate::{Arguments, Phase, Plan, Report, note, open::open, respell, series, warn};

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

/// Its flags and subcommands.
pub fn command() -> clap::Command {
    Command::command()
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

/// The whole of `ycsb load` or `ycsb run`, which takes over the process's signals.
pub fn measure(phase: Phase, arguments: &Arguments) -> Result<Report> {
    let plan = Plan::new(phase, arguments)?;
    warn(&plan.warnings);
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
    publish(open(arguments, &plan)?(&plan, &interrupted)?, text, json)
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
