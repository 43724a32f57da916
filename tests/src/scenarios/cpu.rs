//! What the node, and a client with nothing to do, cost in CPU time.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use kv_client::Transport;

use super::{
    percent,
    workloads::{drive, node_bytes},
};
use crate::harness::Node;

/// A workload that runs for a set time on a loaded node.
#[derive(Args, Debug)]
pub struct Timed {
    /// How many records to load; the node gets 2,400 bytes for each
    #[arg(long, default_value_t = 500_000)]
    records: u64,
    /// How long to measure
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u64).range(1..))]
    seconds: u64,
}

impl Timed {
    fn load(&self, transport: Transport) -> Result<Node> {
        ensure!(transport != Transport::Tcp, "over tcp the node does the work; use shm or rdma");
        let lease = kv_server::Config::DEFAULT_LEASE;
        let node = Node::with_lease(transport, node_bytes(self.records), lease)?;
        drive(&node.target, "load", "a", &[("recordcount", &self.records)])?;
        Ok(node)
    }

    fn run(&self, node: &Node, workload: &str) -> Result<ycsb::Report> {
        let properties: [(_, &dyn ToString); _] = [
            ("recordcount", &self.records),
            ("operationcount", &0),
            ("maxexecutiontime", &self.seconds),
        ];
        drive(&node.target, "run", workload, &properties)
    }
}

/// The CPU time, in milliseconds, of a process and of the children that it has waited for.
fn kernel_cpu_ms(process: u32) -> Result<(f64, f64)> {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).context("this needs Linux")?;
    let after_name = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
    let ticks = after_name.skip(11).take(4).map(str::parse).collect::<Result<Vec<f64>, _>>()?;
    let tick_ms = 1000.0 / rustix::param::clock_ticks_per_second() as f64;
    Ok(((ticks[0] + ticks[1]) * tick_ms, (ticks[2] + ticks[3]) * tick_ms))
}

/// Under workload C the node's CPU time is below 0.5% of the run time
#[derive(Args, Debug)]
pub struct ServerCpu {
    #[command(flatten)]
    timed: Timed,
}

impl ServerCpu {
    /// Runs it.
    pub fn run(&self, transport: Transport) -> Result<()> {
        let report = self.timed.run(&self.timed.load(transport)?, "c")?;
        let node_ms = report.server_cpu_ms.context("the report has no ServerCpu")?;
        let share = percent(node_ms, report.run_time_ms);
        println!(
            "workload c over {transport}: {} operations in {:.0} ms; ServerCpu {node_ms:.3} ms, \
             {share:.3}% (target 0.5%)",
            report.operations, report.run_time_ms
        );
        ensure!(share < 0.5, "the node was not idle");
        Ok(())
    }
}

/// Under workload A with cleaning, the node's CPU time is at most 2% of the clients'
#[derive(Args, Debug)]
pub struct NodeShare {
    #[command(flatten)]
    timed: Timed,
}

impl NodeShare {
    /// Runs it.
    pub fn run(&self, transport: Transport) -> Result<()> {
        let node = self.timed.load(transport)?;
        // Enough to use up the free segments, so that cleaning is active from the start.
        while node.target.stats()?.cleaned_segments == 0 {
            Timed { seconds: 2, ..self.timed }.run(&node, "a")?;
        }
        let sample = || -> Result<_> {
            let (own, drivers) =
                (kernel_cpu_ms(node.process.id())?, kernel_cpu_ms(std::process::id())?);
            Ok((own.0, drivers.1, node.target.stats()?.cleaned_segments))
        };
        let (before, report, after) = (sample()?, self.timed.run(&node, "a")?, sample()?);
        let (node_ms, clients_ms) = (after.0 - before.0, after.1 - before.1);
        let (share, cleaned) = (percent(node_ms, clients_ms), after.2 - before.2);
        println!(
            "workload a over {transport}: {} operations, {cleaned} segments cleaned; by the kernel's \
             count the node used {node_ms:.0} ms and the clients {clients_ms:.0} ms, {share:.2}% \
             (target 2%); ServerCpu {:.1} ms",
            report.operations,
            report.server_cpu_ms.context("the report has no ServerCpu")?
        );
        ensure!(cleaned > 0, "nothing was cleaned; measure for longer");
        ensure!(share <= 2.0, "the node did too much of the work");
        Ok(())
    }
}

/// A connected client with nothing to do uses under 0.1% of a core
#[derive(Args, Debug)]
pub struct IdleCpu {
    /// How long to measure
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u64).range(1..))]
    seconds: u64,
}

impl IdleCpu {
    /// Runs it.
    pub fn run(&self, transport: Transport) -> Result<()> {
        let node = Node::with_lease(transport, 64 << 20, kv_server::Config::DEFAULT_LEASE)?;
        let mut client = node.target.worker(&["obey"])?;
        ensure!(client.ask("put key value")? == "done", "the client cannot write");
        let (before, start) = (client.ask("cpu")?.parse::<f64>()?, Instant::now());
        thread::sleep(Duration::from_secs(self.seconds));
        let used_micros = client.ask("cpu")?.parse::<f64>()? - before;
        let share = percent(used_micros, start.elapsed().as_micros() as f64);
        println!(
            "idle over {transport}: {used_micros} µs in {} s, {share:.4}% of a core (target 0.1%)",
            self.seconds
        );
        ensure!(node.target.stats()?.fenced_clients == 0, "the idle client was fenced");
        ensure!(share < 0.1, "the client was not idle");
        Ok(())
    }
}
