//! `ycsb series`: many phases on one open store, so that it is loaded once and its caches stay warm.
//!
//! Each line of standard input is `load` or `run` and more arguments, which follow the command's
//! own. Each gets its JSON report as one line of standard output.

use std::{
    ffi::OsString,
    io::{self, Write},
    sync::atomic::AtomicBool,
};

use anyhow::{Context, Result, bail};
use clap::Parser;

use crate::{Arguments, Phase, Plan, open::open, respell, warn};

/// Ends with the input, or with the problem of the first phase that has one. `common` is what
/// `arguments` were parsed from.
pub fn serve(arguments: &Arguments, common: &[OsString]) -> Result<Option<String>> {
    // A run needs the most room, where the common arguments describe one.
    let largest =
        Plan::new(Phase::Run, arguments).or_else(|_| Plan::new(Phase::Load, arguments))?;
    let drive = open(arguments, &largest)?;
    for (number, line) in (1..).zip(io::stdin().lines()) {
        let line = line.context("cannot read standard input")?;
        if line.trim().is_empty() {
            continue;
        }
        let plan = plan(&line, common, arguments).with_context(|| format!("line {number}"))?;
        warn(&plan.warnings);
        let report = drive(&plan, &AtomicBool::new(false))?;
        writeln!(io::stdout(), "{}", serde_json::to_string(&report)?)
            .context("cannot print the report")?;
        if let Some(problem) = report.problem() {
            return Ok(Some(problem));
        }
    }
    Ok(None)
}

fn plan(line: &str, common: &[OsString], opened: &Arguments) -> Result<Plan> {
    let mut words = line.split_whitespace();
    let phase = match words.next() {
        Some("load") => Phase::Load,
        Some("run") => Phase::Run,
        _ => bail!("it must begin with `load` or `run`"),
    };
    let all = ["ycsb".into()].into_iter().chain(common.iter().cloned());
    let arguments = Arguments::try_parse_from(all.chain(words.map(|word| respell(word.into()))))?;
    let mut plan = Plan { loads_first: false, ..Plan::new(phase, &arguments)? };
    let store = |it: &Arguments| format!("{:?}", (it.db(), &it.store));
    if store(&arguments) != store(opened) {
        plan.warnings.push("the store's flags have no effect on a line of a series".into());
    }
    if arguments.json.is_some() || plan.output.export_file.is_some() {
        plan.warnings.push(
            "--json and exportfile have no effect in a series, which prints its reports".into(),
        );
    }
    Ok(plan)
}
