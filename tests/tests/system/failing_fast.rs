//! A client that fails fast starts without its store, waits for no node that is known to be down,
//! and goes on by itself.

use std::time::Duration;

use anyhow::Result;
use farkv_tests::{
    harness::{Node, PATIENCE, eventually},
    scenarios::StoreDown,
};
use kv_client::{Client, Error, Options, Transport};
use kv_server::{Config, Server};
use rustix::process::Signal;

use crate::{Ended, MIB, scaled};

over!([shm, tcp, rdma]:
    calls_fail_at_once_while_the_node_is_absent_killed_or_frozen,
    an_idle_client_goes_on_after_a_restart_with_the_memory_that_it_registered_meanwhile,
);

#[cfg(feature = "tls")]
mod outside {
    use super::*;

    over!([tcp, rdma]: calls_fail_at_once_while_a_cluster_is_absent_killed_or_frozen);
}

fn store_down(transport: Transport, cluster: bool) -> Result<()> {
    let timeout = Duration::from_millis(scaled(transport, 300, 1000)).into();
    StoreDown { cluster, calls: 20, timeout, within: PATIENCE.into() }.run(transport)
}

fn calls_fail_at_once_while_the_node_is_absent_killed_or_frozen(
    transport: Transport,
) -> Result<()> {
    store_down(transport, false)
}

#[cfg(feature = "tls")]
fn calls_fail_at_once_while_a_cluster_is_absent_killed_or_frozen(
    transport: Transport,
) -> Result<()> {
    store_down(transport, true)
}

fn an_idle_client_goes_on_after_a_restart_with_the_memory_that_it_registered_meanwhile(
    transport: Transport,
) -> Result<()> {
    let mut node = Node::start(transport, 8 * MIB)?;
    let client = node.target.client_with(|it| it.fail_fast(true))?;
    // With its store there, the first call already works.
    client.put("key", "old")?;
    node.process.signal(Signal::TERM)?;
    node.process.finish()?;
    eventually("it notices", || Ok(matches!(client.get("key"), Err(Error::Unavailable(_)))))?;
    let memory = client.register(vec![7; 200_000])?;
    assert!(matches!(client.node_stats(), Err(Error::Unavailable(_))));
    assert_eq!(client.scan("").filter(Result::is_err).count(), 1);

    node.start_again()?;
    eventually("it connects with no call", || Ok(client.metrics().reconnections == 1))?;
    eventually("calls go on", || Ok(client.get("key") == Ok(None)))?;
    client.put("key", &*memory)?;
    assert!(client.get("key")?.unwrap().value == *memory);
    Ok(())
}

#[test]
fn a_mistake_in_the_settings_is_named_at_the_start() -> Result<()> {
    let config = Config::new(4 * MIB).listen("127.0.0.1:0");
    let node = Server::start(config.token("0123456789abcdef".parse()?))?;
    let options = Options::default().without_environment().timeout(PATIENCE).fail_fast(true);
    let connect = |address: &str| Client::connect_with(address, options.clone()).unwrap_err();
    assert!(matches!(connect(&node.address().to_string()), Error::Denied(_)));
    assert!(matches!(connect("127.0.0.1:port"), Error::Setting(why) if why.contains("HOST:PORT")));
    Ok(())
}

#[test]
fn the_variable_stands_for_the_option() -> Result<()> {
    let mut node = Node::start(Transport::Tcp, 4 * MIB)?;
    node.process.kill()?;
    let get = |it| Ended::of(node.target.kv().env("FARKV_FAIL_FAST", it).args(["get", "key"]));
    get("True").failed_with("unavailable: cannot reach a node");
    get("0").failed_with("not applied: cannot reach a node");
    get("maybe").failed_with("FARKV_FAIL_FAST must be true or false");
    Ok(())
}
