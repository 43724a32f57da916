//! Draining nodes, and undoing that.

use std::process::Stdio;

use anyhow::Result;
use farkv_tests::{
    data,
    harness::{Cluster, Etcd, PATIENCE, eventually, programs::output_of},
};
use kv_client::Transport;

use super::registry;
use crate::Ended;

mod outside {
    use super::*;

    over!([tcp, rdma]: a_drain_is_undone_while_it_runs_and_after_it_has_ended, nodes_change_format_one_at_a_time);
}

fn a_drain_is_undone_while_it_runs_and_after_it_has_ended(transport: Transport) -> Result<()> {
    let mut cluster = Cluster::create(Etcd::start()?, transport, 1, PATIENCE)?.grown(2)?;
    let (client, target) = (cluster.target.client()?, cluster.target.clone());
    data::put(&client, 0..50, data::sized(10))?;
    let (node, mut registry) =
        (cluster.nodes[0].target.address.clone(), registry(&cluster.etcd.endpoints)?);
    let shares = registry.map()?.1.placements;
    let kv = |verb: &str, node: &str| {
        let mut command = target.kv();
        command.args(["cluster", verb, node]);
        command
    };

    // The drain cannot end while the other node is stopped.
    cluster.nodes[1].process.stop()?;
    let drain = kv("drain", &node).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    eventually("keys begin to move", || Ok(!registry.map()?.1.is_settled()))?;
    assert!(output_of(&mut kv("undrain", &node))?.starts_with("undrained: node="));
    Ended::from(drain.wait_with_output()?).failed_with("the drain was undone");
    cluster.nodes[1].process.resume()?;

    if transport == Transport::Tcp {
        output_of(&mut kv("drain", &node))?;
        data::put(&client, 0..50, data::sized(10))?;
        // The second changes nothing.
        assert_eq!(registry.undrain(&node)?, registry.undrain(&node)?);
        Ended::of(&mut kv("undrain", "127.0.0.1:1")).failed_with("has no node");
    }
    assert_eq!(cluster.settle()?["state"], "healthy");
    assert!(registry.map()?.1.placements == shares);
    data::verify(&client, 0..50, data::sized(10)).map(drop)
}

fn nodes_change_format_one_at_a_time(transport: Transport) -> Result<()> {
    let mut cluster = Cluster::create(Etcd::start()?, transport, 2, PATIENCE)?;
    (0..2).try_for_each(|_| cluster.add(&["--format", "1"]))?;
    cluster.settle()?;
    let client = cluster.target.client()?;
    let value = |round| move |it| data::value(it, round, if it < 2 { 300_000 } else { 100 });
    data::put(&client, 0..50, value(0))?;
    for round in 0..2 {
        cluster.add(&["--format", "2"])?;
        cluster.settle()?;
        let mut old = cluster.drain(0)?;
        old.process.signal(rustix::process::Signal::TERM)?;
        old.process.finish()?;
        cluster.settle()?;
        data::verify(&client, 0..50, value(round))?;
        data::put(&cluster.target.client()?, 0..50, value(round + 1))?;
        data::verify(&client, 0..50, value(round + 1))?;
        cluster.target.check()?;
    }
    // The client reads one replica, with one READ.
    let reader = cluster.target.client()?;
    data::verify(&reader, 2..50, value(2))?;
    eventually("a read is one verb", || Ok(data::verify(&reader, 2..50, value(2))?.verbs == 48))
}
