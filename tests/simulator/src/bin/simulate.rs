//! Runs a range of seeds, and says which failed and which rare branches the rest reached.

use std::{
    collections::BTreeMap,
    num::NonZeroUsize,
    ops::Range,
    process::ExitCode,
    sync::{Mutex, mpsc},
    thread,
    time::Instant,
};

use clap::Parser;
use farkv_simulator::{CLUSTER_MISTAKES, MISTAKES, Mistake, Run};
use layouts::Format;

/// Runs FarKV's client and node on a simulated fabric, with faults.
#[derive(Parser)]
struct Arguments {
    /// One seed, or the seeds from A up to but not including B
    #[arg(long, value_name = "A[..B]", default_value = "0..1000", value_parser = seeds)]
    seeds: Range<u64>,
    /// Simulate a cluster, and not one node
    #[arg(long)]
    cluster: bool,
    /// Give every region this format, and not the one that the seed picks
    #[arg(long)]
    format: Option<Format>,
    /// How many seeds to run at once
    #[arg(long, default_value = "1")]
    threads: NonZeroUsize,
    /// Plant a known mistake, which should make some seeds fail
    #[arg(long, value_parser = mistake)]
    mistake: Option<Mistake>,
    /// Go on after a failure, and print one line for each
    #[arg(long)]
    keep_going: bool,
    /// Print the plan, and every verb, message and result
    #[arg(long, conflicts_with = "threads")]
    trace: bool,
}

fn seeds(text: &str) -> Result<Range<u64>, String> {
    let number = |text: &str| text.parse::<u64>().map_err(|error| format!("{text:?}: {error}"));
    let range = match text.split_once("..") {
        Some((first, end)) => number(first)?..number(end)?,
        None => number(text)?..number(text)?.saturating_add(1),
    };
    if range.is_empty() { Err("that range has no seed".into()) } else { Ok(range) }
}

fn mistake(name: &str) -> Result<Mistake, String> {
    let found = MISTAKES.iter().chain(CLUSTER_MISTAKES).find(|it| format!("{it:?}") == name);
    found
        .copied()
        .ok_or_else(|| format!("choose one of {MISTAKES:?}, or for a cluster {CLUSTER_MISTAKES:?}"))
}

fn main() -> ExitCode {
    let Arguments { seeds, cluster, format, threads, mistake, keep_going, trace } =
        Arguments::parse();
    let (seeds, started) = (Mutex::new(seeds), Instant::now());
    let next_seed = || seeds.lock().ok()?.next();
    let (mut passed, mut failed, mut calls, mut steps) = (0, 0, 0, 0);
    let mut digest = 0u64;
    let mut branches = BTreeMap::<_, u64>::new();
    thread::scope(|scope| {
        let (sender, verdicts) = mpsc::sync_channel(0);
        for sender in vec![sender; threads.get()] {
            let runs = std::iter::from_fn(next_seed).map(|seed| Run {
                seed,
                is_cluster: cluster,
                format,
                mistake,
                traces: trace,
            });
            scope.spawn(move || runs.map(Run::simulate).try_for_each(|it| sender.send(it).ok()));
        }
        for verdict in verdicts {
            match verdict {
                Ok(report) => {
                    (passed, calls, steps) =
                        (passed + 1, calls + report.calls, steps + report.steps);
                    digest = digest.wrapping_add(report.digest);
                    report.reached.keys().for_each(|&it| *branches.entry(it).or_default() += 1);
                }
                Err(failure) if keep_going => {
                    failed += 1;
                    println!("{}", failure.to_string().lines().next().unwrap_or_default());
                }
                Err(failure) => {
                    failed += 1;
                    println!("{failure}");
                    break;
                }
            }
        }
    });
    if failed == 0 {
        println!("    seeds  rare branch");
        branches.iter().for_each(|(branch, seeds)| println!("{seeds:>9}  {branch}"));
    }
    println!("digest of all histories and their timing: {digest:016x}");
    let seconds = started.elapsed().as_secs_f64();
    println!("{passed} passed, {failed} failed: {calls} calls, {steps} steps, {seconds:.1} s");
    if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
