//! The command line.

use std::path::PathBuf;

use clap::Parser;

use crate::row::Row;

/// Measures FarKV against its peers, and remakes the page of results.
#[derive(Parser)]
#[command(name = "scripts/bench", bin_name = "scripts/bench")]
pub struct Arguments {
    /// Measure only these rows, and keep the stored results of the others
    #[arg(long, value_name = "ROWS", value_delimiter = ',')]
    pub only: Vec<Row>,
    /// Measure nothing, and remake the page and the charts from the stored results
    #[arg(long, conflicts_with = "only")]
    pub page: bool,
    /// A smoke test with few records and short runs
    #[arg(long)]
    pub quick: bool,
    /// The measured part of each run [default: 600, or 20 with --quick]
    #[arg(long, value_name = "MS", value_parser = clap::value_parser!(u64).range(1..=60_000))]
    pub run_ms: Option<u64>,
    /// Where the results go [default: bench-results, or target/bench-quick with --quick]
    #[arg(long, value_name = "FOLDER")]
    pub results: Option<PathBuf>,
    /// The program of Valkey or Redis
    #[arg(long, env = "FARKV_BENCH_VALKEY", default_value = "valkey-server", hide = true)]
    pub valkey: PathBuf,
    /// A Python that has the wheel and redis-py
    #[arg(long, env = "FARKV_BENCH_PYTHON", default_value = "python3", hide = true)]
    pub python: PathBuf,
    /// The versions of what was built and installed, a line each
    #[arg(long, env = "FARKV_BENCH_VERSIONS", default_value = "", hide = true)]
    pub versions: String,
    /// This is the guest that measures `rdma` for a host without a device
    #[arg(long, hide = true)]
    pub in_guest: bool,
}
