//! Clients that are slow or stopped. The lease is an hour, so none of these ends unless the node
//! suspends them.

use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use farkv_tests::{
    data,
    harness::{Node, PATIENCE},
    scenarios::{Fleet, SlowClient, StoppedReader, Store},
};
use kv_client::Transport;

use crate::{MIB, metrics::fetch, scaled};

over!([shm, tcp, rdma]:
    a_writer_goes_round_the_store_while_a_reader_is_stopped,
    a_client_that_seldom_runs_gets_no_error,
    short_deadlines_after_a_suspension_do_not_end_the_session,
    no_call_fails_in_a_fleet_with_stopped_clients,
);
over!([tcp]: the_metrics_name_a_suspended_client);

fn store(value_bytes: usize) -> Store {
    Store { size: ByteSize::mib(4), value_bytes, lease: (30 * PATIENCE).into() }
}

fn a_writer_goes_round_the_store_while_a_reader_is_stopped(transport: Transport) -> Result<()> {
    StoppedReader { store: store(30_000), stops: scaled(transport, 2, 1), within: PATIENCE.into() }
        .run(transport)
}

fn a_client_that_seldom_runs_gets_no_error(transport: Transport) -> Result<()> {
    let [runs, rests] =
        scaled(transport, [20, 500], [100, 1500]).map(|it| Duration::from_millis(it).into());
    // Each of these takes whole segments, so it is stopped in the middle of a long transfer.
    SlowClient { store: store(200_000), rounds: 1, runs, rests, least: 0.0 }.run(transport)
}

fn short_deadlines_after_a_suspension_do_not_end_the_session(transport: Transport) -> Result<()> {
    let node = Node::start(transport, 4 * MIB)?;
    let mut sleeper = node.target.worker(&["obey"])?;
    assert_eq!(sleeper.ask("put key value")?, "done");
    sleeper.stop()?;
    data::put(&node.target.client()?, (0..8).cycle().take(280), data::sized(30_000))?;
    sleeper.tell("hurry key")?;
    sleeper.resume()?;
    assert_eq!(sleeper.line()?, "0 reconnections");
    assert_eq!(node.target.stats()?.fenced_clients, 0);
    Ok(())
}

fn no_call_fails_in_a_fleet_with_stopped_clients(transport: Transport) -> Result<()> {
    let [longest_stop, time] =
        [1, scaled(transport, 2, 4)].map(|it| Duration::from_secs(it).into());
    let (store, clients, deadline) = (store(4000), scaled(transport, 40, 10), PATIENCE.into());
    Fleet { store, clients, busy: 3, stopped: 3, longest_stop, time, deadline }.run(transport)
}

fn the_metrics_name_a_suspended_client(transport: Transport) -> Result<()> {
    let node = Node::flagged(&["--metrics", "127.0.0.1:0"], transport, 4 * MIB)?;
    let mut sleeper = node.target.worker(&["obey"])?;
    assert_eq!(sleeper.ask("put key old")?, "done");
    sleeper.stop()?;
    data::put(&node.target.client()?, (0..8).cycle().take(280), data::sized(30_000))?;

    let page = fetch(&node, "GET /metrics")?.1;
    let end = format!(r#",pid="{}",program="worker",penalty="suspended"}} 1"#, sleeper.id());
    let names_it = |it: &str| {
        it.starts_with(r#"farkv_late_clients_total{address="127.0.0.1:"#) && it.ends_with(&end)
    };
    assert!(page.lines().any(names_it) && !page.contains("farkv_suspensions_total 0"), "{page}");

    sleeper.resume()?;
    assert_eq!(sleeper.ask("put key new")?, "done");
    assert_eq!(node.target.stats()?.fenced_clients, 0);
    node.target.check()
}
