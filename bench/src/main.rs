//! Measures FarKV against its peers, and writes the results: raw JSON, charts and one page.
//!
//! `scripts/bench` builds and runs it. It starts the `ycsb` and `kv-server` that lie beside it.

mod arguments;
mod lab;
mod machine;
mod page;
mod raw;
mod row;
mod rows;

use std::{fs, process::ExitCode, time::Instant};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};

use crate::{arguments::Arguments, lab::Lab, row::Row};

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
            match rows::measure(row, &lab) {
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
