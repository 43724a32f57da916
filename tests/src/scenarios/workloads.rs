//! YCSB's workloads with every value checked, on one host and between two guests.

use std::fs;

use anyhow::{Result, ensure};
use clap::Args;
use kv_client::Transport;
use ycsb::Report;

use crate::harness::{Node, Target, between_guests, eventually, programs};

/// Runs one phase of a built-in workload, in a process of its own and with two threads.
pub(super) fn drive(
    target: &Target,
    phase: &str,
    workload: &str,
    properties: &[(&str, &dyn ToString)],
) -> Result<Report> {
    let (mut command, json) = (target.ycsb(phase), tempfile::NamedTempFile::new()?);
    command.args(["-P", workload, "-threads", "2", "--json"]).arg(json.path());
    for (name, value) in properties {
        command.arg("-p").arg(format!("{name}={}", value.to_string()));
    }
    programs::output_of(&mut command)?;
    let report: Report = serde_json::from_slice(&fs::read(json.path())?)?;
    ensure!(report.transport == target.transport.name(), "it ran over {}", report.transport);
    Ok(report)
}

/// Room for records of the stock size, and as much again.
pub(super) fn node_bytes(records: u64) -> u64 {
    (records * 2400).max(4 << 20)
}

/// Workloads A, B, C, F and D pass with dataintegrity=true, node and driver in separate processes
#[derive(Args, Debug)]
pub struct Workloads {
    /// How many records to load; each workload makes ten times as many operations
    #[arg(long, default_value_t = 100_000)]
    pub records: u64,
    /// An empty node to use, once it answers [default: start one]
    #[arg(long, value_name = "IP:PORT")]
    pub server: Option<std::net::SocketAddr>,
}

impl Workloads {
    /// Runs it.
    pub fn run(&self, transport: Transport) -> Result<()> {
        let Some(address) = self.server else {
            return self.run_on(&Node::start(transport, node_bytes(self.records))?.target);
        };
        let target = Target { address: address.to_string(), transport };
        eventually("the node answers", || Ok(target.stats().is_ok()))?;
        self.run_on(&target)
    }

    fn run_on(&self, target: &Target) -> Result<()> {
        let (records, operations) = (self.records, self.records * 10);
        let properties: [(_, &dyn ToString); _] =
            [("recordcount", &records), ("operationcount", &operations), ("dataintegrity", &true)];
        let load = drive(target, "load", "a", &properties)?;
        ensure!(load.operations == records, "{} records were loaded", load.operations);

        // D goes last because it inserts.
        for workload in ["a", "b", "c", "f", "d"] {
            let report = drive(target, "run", workload, &properties)?;
            let passed = |name: &str| {
                let section = report.sections.get(name);
                section.and_then(|it| it.returns.get("OK").copied()).unwrap_or(0)
            };
            println!(
                "workload {workload} over {}: {} operations, {} failed, {} reads verified, {:.0} ms",
                target.transport,
                report.operations,
                report.failed,
                passed("VERIFY"),
                report.run_time_ms
            );
            ensure!((report.operations, report.failed) == (operations, 0), "it fell short");
            ensure!(
                passed("VERIFY") == passed("READ") && passed("READ") > 0,
                "reads went unchecked"
            );
        }
        target.check()
    }
}

/// The workloads pass over rdma between two Soft-RoCE guests, which this boots
#[derive(Args, Debug)]
pub struct Guests {
    /// How many records to load; each workload makes ten times as many operations
    #[arg(long, default_value_t = 10_000)]
    pub records: u64,
}

impl Guests {
    /// Runs it.
    pub fn run(&self) -> Result<()> {
        let words = ["workloads", "--transport", "rdma", "--records", &self.records.to_string()];
        print!("{}", between_guests(node_bytes(self.records), &words)?);
        Ok(())
    }
}
