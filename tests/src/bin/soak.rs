//! `soak`: the scenarios at full size. Started as `kv`, `ycsb` or `worker`, it is that program.

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use farkv_tests::{
    harness::{in_guest, is_guest, programs},
    scenarios, workers,
};
use kv_client::Transport;

/// FarKV's long runs. Each prints its figures, and exits with 1 if it misses its target.
#[derive(Parser)]
struct Arguments {
    /// rdma, shm or tcp; those that boot guests always use rdma
    #[arg(long, global = true, default_value = "shm")]
    transport: Transport,
    /// The format of the nodes' regions [default: 2]
    #[arg(long, global = true)]
    format: Option<layouts::Format>,
    #[command(subcommand)]
    scenario: Scenario,
}

#[derive(Subcommand)]
enum Scenario {
    Workloads(scenarios::Workloads),
    Guests(scenarios::Guests),
    ServerCpu(scenarios::ServerCpu),
    NodeShare(scenarios::NodeShare),
    IdleCpu(scenarios::IdleCpu),
    Signals(scenarios::Signals),
    Overwrite(scenarios::Overwrite),
    Refill(scenarios::Refill),
    Grow(scenarios::Grow),
    Churn(scenarios::Churn),
    Flood(scenarios::Flood),
    HitRate(scenarios::HitRate),
    Restarts(scenarios::Restarts),
    Reopen(scenarios::Reopen),
    PowerCut(scenarios::PowerCut),
    Fallback(scenarios::Fallback),
    Crowd(scenarios::Crowd),
    Failover(scenarios::Failover),
    CardFaults(scenarios::CardFaults),
    NarrowPath(scenarios::NarrowPath),
    Memlock(scenarios::Memlock),
    SlowSetup(scenarios::SlowSetup),
    TwoCards(scenarios::TwoCards),
    StoppedReader(scenarios::StoppedReader),
    SlowClient(scenarios::SlowClient),
    LightWriters(scenarios::LightWriters),
    BusyWriters(scenarios::BusyWriters),
    LargeInTurn(scenarios::LargeInTurn),
    HotKey(scenarios::HotKey),
    FrozenNode(scenarios::FrozenNode),
    EtcdLoad(scenarios::EtcdLoad),
    StoreDown(scenarios::StoreDown),
    Fleet(scenarios::Fleet),
    Verbs(scenarios::Verbs),
    Gateways(scenarios::Gateways),
    #[command(hide = true)]
    Puppet,
    Fixtures(farkv_tests::fixtures::Fixtures),
}

fn main() -> ExitCode {
    let result = match std::env::args_os().next().as_ref().and_then(|name| name.to_str()) {
        Some("kv") => return kv_cli::main(),
        Some("ycsb") => return ycsb::cli::main(),
        Some("worker") => workers::main(),
        _ => soak(Arguments::parse()),
    };
    result.map_or_else(
        |error| {
            eprintln!("failed: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn soak(Arguments { transport, format, scenario }: Arguments) -> Result<()> {
    format.map(|it| farkv_tests::harness::FORMAT.set(it));
    if !matches!(
        scenario,
        Scenario::Puppet | Scenario::Workloads(scenarios::Workloads { server: Some(_), .. })
    ) {
        programs::ensure_node_is_current()?;
    }
    match scenario {
        Scenario::Workloads(it) => it.run(transport),
        Scenario::Guests(it) => it.run(),
        Scenario::Verbs(it) => it.run(transport),
        Scenario::Gateways(it) => it.run(transport),
        Scenario::ServerCpu(it) => it.run(transport),
        Scenario::NodeShare(it) => it.run(transport),
        Scenario::IdleCpu(it) => it.run(transport),
        Scenario::Signals(it) => it.run(transport),
        Scenario::Overwrite(it) => it.run(transport),
        Scenario::Refill(it) => it.run(transport),
        Scenario::Grow(it) => it.run(transport),
        Scenario::Churn(it) => it.run(transport),
        Scenario::Flood(it) => it.run(transport),
        Scenario::HitRate(it) => it.run(transport),
        Scenario::Restarts(it) => it.run(transport),
        Scenario::Reopen(it) => it.run(transport),
        Scenario::PowerCut(it) => it.run(),
        Scenario::Fallback(it) => it.run(),
        Scenario::Crowd(it) => it.run(transport),
        Scenario::Failover(it) => it.run(transport),
        Scenario::CardFaults(it) => with_rack(|| it.run()),
        Scenario::NarrowPath(it) => it.run(),
        Scenario::Memlock(it) => with_rack(|| it.run()),
        Scenario::SlowSetup(it) => with_rack(|| it.run()),
        Scenario::TwoCards(it) => with_rack(|| it.run()),
        Scenario::StoppedReader(it) => it.run(transport),
        Scenario::SlowClient(it) => it.run(transport),
        Scenario::LightWriters(it) => it.run(transport),
        Scenario::BusyWriters(it) => it.run(transport),
        Scenario::LargeInTurn(it) => it.run(transport),
        Scenario::HotKey(it) => it.run(transport),
        Scenario::FrozenNode(it) => it.run(transport),
        Scenario::EtcdLoad(it) => it.run(transport),
        Scenario::StoreDown(it) => it.run(transport),
        Scenario::Fleet(it) => it.run(transport),
        Scenario::Puppet => workers::puppet::main(),
        Scenario::Fixtures(it) => it.run(),
    }
}

/// A rack of cards needs a guest, so elsewhere this program is run again in one.
fn with_rack(run: impl FnOnce() -> Result<()>) -> Result<()> {
    if is_guest() { run() } else { in_guest(&programs::soak_path(), std::env::args_os().skip(1)) }
}
