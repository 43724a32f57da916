//! Measures FarKV against its peers, and writes the results: raw JSON, charts and one page.
//!
//! `scripts/bench` builds and runs it. It starts the `ycsb` and `kv-server` that lie beside it.

mod lab;
mod machine;
mod page;
mod raw;
mod rows;

use std::{fs, path::PathBuf, process::ExitCode, time::Instant};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};

use crate::{lab::Lab, rows::Row};

/// Measures FarKV against its peers, and remakes the page of results.
#[derive(Parser)]
#[command(name = "scripts/bench", bin_name = "scripts/bench")]
struct Arguments {
    /// Measure only these rows, and keep the stored results of the others
    #[arg(long, value_name = "ROWS", value_delimiter = ',')]
    only: Vec<Row>,
    /// Measure nothing, and remake the page and the charts from the stored results
    #[arg(long, conflicts_with = "only")]
    page: bool,
    /// A smoke test with few records and short runs
    #[arg(long)]
    quick: bool,
    /// The measured part of each run [default: 600, or 20 with --quick]
    #[arg(long, value_name = "MS", value_parser = clap::value_parser!(u64).range(1..=60_000))]
    run_ms: Option<u64>,
    /// Where the results go [default: bench-results, or target/bench-quick with --quick]
    #[arg(long, value_name = "FOLDER")]
    results: Option<PathBuf>,
    /// The program of Valkey or Redis
    #[arg(long, env = "FARKV_BENCH_VALKEY", default_value = "valkey-server", hide = true)]
    valkey: PathBuf,
    /// A Python that has the wheel and redis-py
    #[arg(long, env = "FARKV_BENCH_PYTHON", default_value = "python3", hide = true)]
    python: PathBuf,
    /// The versions of what was built and installed, a line each
    #[arg(long, env = "FARKV_BENCH_VERSIONS", default_value = "", hide = true)]
    versions: String,
    /// This is the guest that measures `rdma` for a host without a device
    #[arg(long, hide = true)]
    in_guest: bool,
}

fn main() -> ExitCode {
    match run(&Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("bench: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(arguments: &Arguments) -> Result<()> {
    let usual = if arguments.quick { "target/bench-quick" } else { "bench-results" };
    let results = arguments.results.clone().unwrap_or(usual.into());
    let mut failed = Vec::new();
    if !arguments.page {
        fs::create_dir_all(&results).with_context(|| format!("cannot make {results:?}"))?;
        let lab = Lab::new(arguments, &results)?;
        let is_chosen = |row: &&Row| arguments.only.is_empty() || arguments.only.contains(row);
        // A row that fails must not cost the others their quarter of an hour.
        for &row in Row::value_variants().iter().filter(is_chosen) {
            lab.check()?;
            let began = Instant::now();
            eprintln!("bench: measuring {row}");
            match row.measure(&lab) {
                Ok(()) => eprintln!("bench: {row} took {} s", began.elapsed().as_secs()),
                Err(error) => {
                    eprintln!("bench: {row} failed: {error:#}");
                    failed.push(row.to_string());
                }
            }
        }
    }
    if !arguments.in_guest {
        println!("{}", page::write(&results)?.display());
    }
    let failed = failed.join(",");
    ensure!(failed.is_empty(), "some rows keep their old results; try again with --only {failed}");
    Ok(())
}
