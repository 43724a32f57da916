//! What a change of map does to a client's sessions.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    thread,
};

use anyhow::{Result, ensure};
use farkv_tests::{
    data,
    harness::{Cluster, eventually},
};
use kv_client::{Client, Transport};
use rustix::process::Signal;

use super::steady;

mod outside {
    use super::*;

    over!([tcp, rdma]: busy_and_idle_sessions_outlast_changes_of_map_and_nobody_is_fenced);
    over!([tcp]: a_node_that_stops_during_its_pass_says_goodbye_to_the_others);
}

/// Increments some keys of its own in turn. A write that is lost, repeated or in doubt is an error.
fn count(client: &Client, name: u8, calls: &AtomicU64, is_over: &AtomicBool) -> Result<()> {
    for round in (1..).take_while(|_| !is_over.load(Relaxed)) {
        for key in 0..8 {
            let sum = client.increment([name, key], 1)?;
            ensure!(sum == round, "increment {round} of a key gave {sum}");
            calls.fetch_add(1, Relaxed);
        }
    }
    Ok(())
}

/// The sessions of a node and the clients that it has fenced, as a client that is no cluster's sees them.
fn sessions_and_fenced(probe: &Client) -> Result<(u64, u64)> {
    let stats = probe.node_stats()?;
    Ok((stats.clients, stats.fenced_clients))
}

fn add_and_drain_a_node(cluster: &mut Cluster, calls: &AtomicU64) -> Result<()> {
    let await_calls = || {
        let before = calls.load(Relaxed);
        eventually("calls go on", || Ok(calls.load(Relaxed) > before + 16))
    };
    await_calls()?;
    cluster.add(&[])?;
    cluster.settle()?;
    await_calls()?;
    let mut drained = cluster.drain(2)?;
    drained.process.signal(Signal::TERM)?;
    drained.process.finish()?;
    cluster.settle()?;
    await_calls()
}

fn busy_and_idle_sessions_outlast_changes_of_map_and_nobody_is_fenced(
    transport: Transport,
) -> Result<()> {
    let mut cluster = steady(transport, 2, 2)?;
    let probes = [cluster.nodes[0].target.client()?, cluster.nodes[1].target.client()?];
    let (busy, idle) = (cluster.target.client()?, cluster.target.client()?);
    data::put(&idle, 0..20, data::sized(10))?;
    let fenced_before = [sessions_and_fenced(&probes[0])?.1, sessions_and_fenced(&probes[1])?.1];

    let (calls, is_over) = (AtomicU64::new(0), AtomicBool::new(false));
    thread::scope(|scope| {
        let (busy, calls, is_over) = (&busy, &calls, &is_over);
        let counters = [0, 1].map(|it| scope.spawn(move || count(busy, it, calls, is_over)));
        let changed = add_and_drain_a_node(&mut cluster, calls);
        is_over.store(true, Relaxed);
        counters.into_iter().try_for_each(|it| it.join().expect("a counter does not panic"))?;
        changed
    })?;

    // A client that remade its sessions for each map would have none by now, as it has been idle.
    for (probe, fenced) in probes.iter().zip(fenced_before) {
        assert_eq!(sessions_and_fenced(probe)?.1, fenced);
        eventually("a node has the probe's session, the busy one and the idle one", || {
            Ok(sessions_and_fenced(probe)?.0 == 3)
        })?;
    }
    data::verify(&idle, 0..20, data::sized(10))?;
    data::put(&idle, 0..20, data::sized(20))?;
    data::verify(&busy, 0..20, data::sized(20))?;
    assert_eq!([&busy, &idle].map(|it| it.metrics().reconnections), [0, 0]);

    drop((busy, idle));
    for (probe, fenced) in probes.iter().zip(fenced_before) {
        eventually("both have said goodbye", || Ok(sessions_and_fenced(probe)? == (1, fenced)))?;
    }
    Ok(())
}

fn a_node_that_stops_during_its_pass_says_goodbye_to_the_others(
    transport: Transport,
) -> Result<()> {
    let mut cluster = steady(transport, 2, 2)?;
    data::put(&cluster.target.client()?, 0..30_000, data::sized(10))?;
    let probe = cluster.nodes[0].target.client()?;
    cluster.add(&[])?;
    eventually("the node has the probe's session, and those of two passes", || {
        Ok(sessions_and_fenced(&probe)?.0 >= 3)
    })?;
    let mut stopped = cluster.nodes.remove(1);
    stopped.process.signal(Signal::TERM)?;
    stopped.process.finish()?;
    cluster.settle()?;
    eventually("the passes have ended", || Ok(sessions_and_fenced(&probe)?.0 == 1))?;
    assert_eq!(sessions_and_fenced(&probe)?.1, 0);
    Ok(())
}
