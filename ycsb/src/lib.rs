//! A driver for the Yahoo! Cloud Serving Benchmark's core workloads.
//!
//! A [`Plan`] says what to do, [`drive`] does it to a [`Store`](store::Store), and a [`Report`]
//! holds what was measured. `docs/ycsb.md` is the manual of the command. This library is for
//! FarKV's own tests and benchmark, and may change.

pub mod cli;
mod config;
mod driver;
mod measure;
mod open;
mod report;
mod series;
pub mod store;
mod workload;

#[doc(hidden)]
pub use config::java;
pub use config::{Arguments, Phase, Plan, respell};
pub use driver::drive;
pub use report::{Latencies, Report, Section};

/// Prints a line on standard error. A closed terminal is no reason to lose a measurement.
fn note(line: impl std::fmt::Display) {
    use std::io::Write;
    let _ = writeln!(std::io::stderr(), "{line}");
}

fn warn(warnings: impl IntoIterator<Item = impl std::fmt::Display>) {
    warnings.into_iter().for_each(|warning| note(format_args!("warning: {warning}")));
}
