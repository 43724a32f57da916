//! Metrics, readiness, stopping, and a cluster behind the gateway.

use std::{collections::BTreeSet, io::Read, process::Command};

use anyhow::Result;
use farkv_tests::{
    data,
    harness::{Cluster, Etcd, Gateway, Node, PATIENCE, Resp, eventually},
};
use kv_client::Transport;
use rustix::process::Signal;

use super::converse;
use crate::{Ended, MIB, updates};

/// The whole response.
pub fn fetch(gateway: &Gateway, path: &str) -> Result<String> {
    let (mut web, mut response) = (Resp::connect(gateway.says("metrics")?)?, String::new());
    web.send(format!("GET /{path} HTTP/1.1\r\n\r\n"))?;
    Ok(web.0.read_to_string(&mut response).map(|_| response)?)
}

#[test]
fn it_is_ready_only_while_its_store_is() -> Result<()> {
    let mut node = Node::start(Transport::Tcp, 8 * MIB)?;
    let gateway = Gateway::start(&node.target, &["--metrics", "127.0.0.1:0", "--fail-fast"])?;
    let mut resp = gateway.connect()?;
    converse(
        &mut resp,
        "SET secret 1 => +OK\nGET secret => $1\nINCR secret => :2\nINCRBY secret x => -ERR..",
    )?;
    let page = fetch(&gateway, "metrics")?;
    for line in
        [r#"command="get"} 1"#, r#"command="incr"} 1"#, "gateway_clients 1", "errors_total 1"]
    {
        assert!(page.contains(line) && !page.contains("secret"), "{page}");
    }
    assert!(fetch(&gateway, "ready")?.starts_with("HTTP/1.1 200"));

    node.process.kill()?;
    assert!(
        fetch(&gateway, "ready")?.starts_with("HTTP/1.1 503")
            && fetch(&gateway, "alive")?.starts_with("HTTP/1.1 200")
    );
    converse(&mut resp, "GET secret => -TRYAGAIN..\nPING => +PONG")?;
    node.start_again()?;
    eventually("it is ready", || Ok(fetch(&gateway, "ready")?.starts_with("HTTP/1.1 200")))?;
    converse(&mut resp, "GET secret => $-1")
}

#[test]
fn its_own_node_keeps_a_snapshot_and_takes_native_clients() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [snapshot, socket] =
        ["saved", "socket"].map(|it| folder.path().join(it).display().to_string());
    let start = || Gateway::alone(&["--snapshot", &snapshot, "--socket", &socket]);
    let mut gateway = start()?;
    let (mut resp, native) =
        (gateway.connect()?, kv_client::Client::connect(gateway.says("server")?)?);
    converse(
        &mut resp,
        "SET count 41 EX 100000 => +OK\nSET brief 1 PX 1 => +OK\nSET '' empty => +OK",
    )?;
    assert_eq!(native.increment("count", 1)?, 42);
    eventually("a key expires", || Ok(resp.ask("EXISTS brief")? == ":0"))?;
    gateway.process.signal(Signal::TERM)?;
    gateway.process.finish()?;
    assert!(resp.is_closed() && !std::fs::exists(&socket)?);
    converse(
        &mut start()?.connect()?,
        "GET count => $42\nPERSIST count => :1\nDEL count => :1\nRANDOMKEY => $\nINFO keyspace => $# Keyspace..",
    )
}

mod outside {
    use super::*;

    #[test]
    #[ignore = "needs promtool, which `scripts/test outside` provides"]
    fn promtool_passes_the_page() -> Result<()> {
        let response = fetch(&Gateway::alone(&["--metrics", "127.0.0.1:0"])?, "metrics")?;
        let page = response.split_once("\r\n\r\n").unwrap_or_default().1;
        Ended::fed(Command::new("promtool").args(["check", "metrics"]), page.as_bytes())?.is(0, "");
        assert!(page.contains("farkv_gateway_"));
        Ok(())
    }

    /// The gateways take turns with one SCAN, and a node joins after its second page.
    #[test]
    #[ignore = "needs etcd, which `scripts/test outside` provides"]
    fn a_cluster_takes_updates_and_a_scan_outlasts_its_map() -> Result<()> {
        let mut cluster =
            Cluster::create(Etcd::start()?, Transport::Tcp, 2, PATIENCE / 15)?.grown(3)?;
        let clients = [cluster.target.client()?, cluster.target.client()?];
        updates::an_update_sees_every_change_of_value_or_expiry(&clients)?;
        updates::contended_updates_lose_nothing(&clients, 50)?;
        updates::pages_give_every_key_once(&clients, 4000)?;

        let gateways =
            [Gateway::start(&cluster.target, &[])?, Gateway::start(&cluster.target, &[])?];
        let (mut both, mut found, mut cursor) =
            ([gateways[0].connect()?, gateways[1].connect()?], BTreeSet::new(), b"0".to_vec());
        for turn in 0.. {
            if turn == 2 {
                cluster = cluster.grown(1)?;
            }
            let [next, keys] = both[turn % 2]
                .call(&[b"SCAN", &cursor[..]])?
                .items
                .try_into()
                .expect("it is a pair");
            found.extend(keys.items.into_iter().map(|it| it.bytes));
            cursor = next.bytes;
            if cursor == b"0" {
                break;
            }
        }
        assert_eq!(found, (0..5000).map(|it| data::key(it).into_bytes()).collect());
        converse(&mut both[0], "SET n 1 EX 1000 => +OK\nINCR n => :2\nRENAME n m => +OK")?;
        both[0].call(&["SET", "large", &"v".repeat(300_000)])?;
        assert_eq!(both[1].call(&["GET", "large"])?.bytes.len(), 300_000);
        converse(&mut both[1], "PERSIST m => :1\nMGET m n => *[$2, $-1]")
    }
}

#[test]
fn every_write_that_is_made_before_a_stop_is_answered() -> Result<()> {
    let node = Node::start(Transport::Tcp, 8 * MIB)?;
    let (mut gateway, client) = (Gateway::start(&node.target, &[])?, node.target.client()?);
    let mut resp = gateway.connect()?;
    resp.send("INCR count\r\n".repeat(20_000))?;
    eventually("it has begun", || Ok(client.contains("count")?))?;
    gateway.process.signal(Signal::TERM)?;
    let answered = std::iter::from_fn(|| resp.read().ok()).count();
    drop(resp);
    gateway.process.finish()?;
    assert_eq!(client.increment("count", 0)?, answered as i64);
    Ok(())
}
