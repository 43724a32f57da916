//! What clients count, and how the node and `kv` show it.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use farkv_tests::{
    data,
    harness::{Node, Process, Target, eventually, programs},
};
use kv_client::{
    Transport,
    metrics::{Operation::*, Outcome},
};

use crate::{Ended, MIB};

over!([shm, tcp, rdma]: every_call_is_counted_and_reaches_the_nodes_page, the_doctor_times_a_read_over_each_transport);

fn start(transport: Transport) -> Result<Node> {
    Node::flagged(&["--metrics", "127.0.0.1:0"], transport, 4 * MIB)
}

/// The status line and the body.
pub fn fetch(node: &Node, request: &str) -> Result<(String, String)> {
    let (mut stream, mut text) = (TcpStream::connect(node.says("metrics")?)?, String::new());
    stream.write_all(format!("{request} HTTP/1.1\r\nHost: node\r\n\r\n").as_bytes())?;
    stream.read_to_string(&mut text)?;
    Ok((text.lines().next().unwrap().to_owned(), text.split_once("\r\n\r\n").unwrap().1.to_owned()))
}

fn every_call_is_counted_and_reaches_the_nodes_page(transport: Transport) -> Result<()> {
    let node = start(transport)?;
    let client = node.target.client_with(|it| it.time_one_in(1))?;
    data::put(&client, 0..100, data::sized(10))?;
    data::verify(&client, 0..70, data::sized(10))?;
    assert!(
        client.get("absent")?.is_none() && !client.put_if_absent(data::key(0), "")?.is_applied()
    );
    assert!(
        client.delete("").is_err() && client.with_timeout(Duration::ZERO).delete("late").is_err()
    );

    let metrics = client.metrics();
    let counts: Vec<_> = metrics
        .series
        .iter()
        .map(|(labels, it)| (labels.operation, labels.outcome, it.calls))
        .collect();
    assert_eq!(
        counts,
        [
            (Get, Outcome::Ok, 70),
            (Get, Outcome::Miss, 1),
            (Put, Outcome::Ok, 100),
            (PutIfAbsent, Outcome::Rejected, 1),
            (Delete, Outcome::Failed, 2)
        ]
    );
    let puts = metrics.series[&kv_client::metrics::Labels::new(Put, transport, Outcome::Ok)];
    assert!(
        puts.total.count() == 100
            && !puts.on_wire.sum().is_zero()
            && !puts.in_client.sum().is_zero()
    );
    assert_eq!(puts.on_wire.sum() + puts.in_client.sum(), puts.total.sum());

    eventually("the node has heard", || Ok(client.node_metrics()? == metrics))?;
    node.target.client()?.put("from a client", "that leaves at once")?;
    let line = format!(
        r#"farkv_client_calls_total{{operation="put",transport="{transport}",outcome="ok"}} 101"#
    );
    eventually("the page has both", || {
        Ok(fetch(&node, "GET /metrics")?.1.lines().any(|it| it == line))
    })?;
    for (request, status) in [
        ("GET /ready", "200"),
        ("GET /alive", "200"),
        ("GET /", "404"),
        ("PUT /metrics", "405"),
        ("\0", "400"),
    ] {
        assert!(fetch(&node, request)?.0.contains(status), "{request}");
    }
    Ok(())
}

#[test]
#[ignore = "needs promtool, which `scripts/test outside` provides"]
fn outside_promtool_passes_the_page() -> Result<()> {
    let node = start(Transport::Tcp)?;
    data::put(&node.target.client()?, 0..100, data::sized(10))?;
    eventually("the page has calls", || Ok(fetch(&node, "GET /metrics")?.1.contains("_bucket")))?;
    let page = fetch(&node, "GET /metrics")?.1;
    let check = |page: &str| {
        Ended::fed(Command::new("promtool").args(["check", "metrics"]), page.as_bytes())
    };
    check(&page)?.is(0, "");
    assert_ne!(check(&page.replace("_total", "_sum"))?.status, Some(0));
    Ok(())
}

#[test]
fn top_shows_the_calls_of_other_clients() -> Result<()> {
    let (Node { target, .. }, is_over) = (&start(Transport::Tcp)?, AtomicBool::new(false));
    let client = target.client()?;
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                client.get("absent").unwrap();
            }
        });
        let shown = eventually("it shows them", || {
            let top = Ended::of(target.kv().args(["top", "--count", "1", "--interval", "1200ms"]));
            Ok(top
                .text()
                .lines()
                .any(|it| it.starts_with("get              tcp") && it.contains("100.0%")))
        });
        is_over.store(true, Ordering::Relaxed);
        shown
    })
}

fn the_doctor_times_a_read_over_each_transport(transport: Transport) -> Result<()> {
    let mut node = start(transport)?;
    let kv = |target: &Target, command| {
        Ended::of(programs::named("kv").args([command, "--server", &target.address]))
    };
    let report = kv(&node.target, "doctor");
    for name in [transport.name(), "tcp"] {
        assert!(
            report.status == Some(0)
                && report.text().contains(&format!("ok   {name:<12}a READ takes")),
            "{}",
            report.text()
        );
    }
    node.process.kill()?;
    let report = kv(&node.target, "doctor");
    assert!(
        report.status == Some(1) && report.text().contains("check that kv-server runs"),
        "{}",
        report.text()
    );
    kv(&node.target, "ready").is(1, "");
    kv(&node.target, "alive").is(1, "");
    Ok(())
}

#[test]
fn a_clusters_node_that_has_never_reached_etcd_is_alive_and_not_ready() -> Result<()> {
    let silent = TcpListener::bind("127.0.0.1:0")?;
    let etcd = silent.local_addr()?.to_string();
    let flags = ["--metrics", "127.0.0.1:0", "--etcd", &etcd, "--cluster", "pool", "--lease", "1s"];
    let flags =
        flags.into_iter().chain(["--listen", "127.0.0.1:0", "--size", "4MiB", "--log", "off"]);
    let node = Node::run(programs::kv_server(), flags.map(Into::into).collect(), Transport::Tcp)?;

    Ended::of(node.target.kv().arg("alive")).is(0, "");
    assert!(fetch(&node, "GET /alive")?.0.contains("200"));
    let (status, why) = fetch(&node, "GET /ready")?;
    assert!(status.contains("503") && !why.is_empty(), "{status}");
    let began = Instant::now();
    for command in [&["ready"][..], &["ready", "--wait", "300ms"]] {
        let ended = Ended::of(node.target.kv().args(command));
        ended.is(1, "");
        assert!(ended.errors.contains("is alive but not ready: "), "{ended:?}");
    }
    assert!(began.elapsed() >= Duration::from_millis(300));
    assert_eq!(node.target.client()?.get("it still takes clients")?, None);
    Ok(())
}

#[test]
fn ready_waits_for_a_node_that_is_not_yet_listening() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("socket");
    let (socket, early) = (path.to_str().unwrap(), std::os::unix::net::UnixListener::bind(&path)?);
    let mut waiting =
        Process::start(programs::named("kv").args(["ready", "--wait", "1h", "--server", socket]))?;
    // Its first attempt is seen to fail.
    drop((early.accept()?, early));
    std::fs::remove_file(socket)?;
    let _node = Node::flagged(&["--socket", socket], Transport::Tcp, 4 * MIB)?;
    waiting.finish()
}
