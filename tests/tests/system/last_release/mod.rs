//! The last release's clients and nodes with today's. `scripts/test release` builds the former.

mod calls;
mod load;

use std::{path::Path, time::Duration};

use anyhow::{Context, Result};
use farkv_tests::harness::{Cluster, Etcd, Node, PATIENCE, Release, programs::output_of};
use kv_client::{Error, Transport};
use rustix::process::Signal;
use serde_json::Value;

use self::{calls::Written, load::Load};

over!(#[ignore = "needs the last release, which `scripts/test release` builds"] [shm, tcp, rdma]:
    a_write_that_waits_in_vain_for_an_old_clients_memory_is_not_told_full,
    both_clients_share_keys_on_either_node,
    a_region_is_upgraded_and_rolled_back_under_both_clients,
);
over!(#[ignore = "needs the last release, which `scripts/test release` builds"] [tcp, rdma]:
    a_mixed_cluster_serves_both_clients_while_its_nodes_change_release,
);
over!(#[ignore = "needs the last release, which `scripts/test release` builds"] [tcp]:
    a_snapshot_is_upgraded_and_rolled_back,
    format_2_refuses_the_last_release_by_name,
    todays_kv_reports_what_an_older_node_can_tell,
    the_last_release_keeps_its_rules_in_a_cache_that_serves_without_etcd,
);

/// Starts a node with flags that the last release has too.
fn start(release: &Release, transport: Transport, more: &[&str]) -> Result<Node> {
    let usual = "--listen 127.0.0.1:0 --log error --size 16MiB --lease 1h --transport";
    let transports = format!("{transport},tcp");
    let flags = usual.split(' ').chain([&*transports]).chain(more.iter().copied());
    Node::run(release.kv_server(), flags.map(String::from).collect(), transport)
}

/// Ends a node with a signal, and starts a release's program in its place.
fn replace(node: &mut Node, signal: Signal, release: &Release) -> Result<()> {
    node.process.signal(signal)?;
    if signal == Signal::KILL { node.process.wait().map(drop) } else { node.process.finish() }?;
    node.start_again_as(release.kv_server())
}

/// Each release with the other one. The guest is slow, so `rdma` only begins with the last release.
fn orders([last, today]: &[Release; 2], transport: Transport) -> Vec<[&Release; 2]> {
    crate::scaled(transport, vec![[last, today], [today, last]], vec![[last, today]])
}

fn text(path: &Path) -> &str {
    path.to_str().expect("a temporary path is text")
}

fn both_clients_share_keys_on_either_node(transport: Transport) -> Result<()> {
    let releases = Release::both()?;
    for release in &releases {
        let node = start(release, transport, &[])?;
        calls::share_keys(&releases, &node.target).with_context(|| format!("on {release:?}"))?;
    }
    Ok(())
}

fn a_region_is_upgraded_and_rolled_back_under_both_clients(transport: Transport) -> Result<()> {
    let releases = Release::both()?;
    for [first, other] in orders(&releases, transport) {
        let folder = tempfile::tempdir()?;
        let mut node = start(first, transport, &["--region", text(&folder.path().join("region"))])?;
        let mut written = Written::new(&releases[0], &node.target)?;
        written.overwrite()?;
        let load = Load::start(&releases, &node.target)?;
        for signal in [Signal::TERM, Signal::KILL] {
            for release in [other, first] {
                replace(&mut node, signal, release)?;
                assert_eq!(node.origin()?, "reopened", "by {release:?} after {signal:?}");
                written.verify().with_context(|| format!("on {release:?} after {signal:?}"))?;
                load.wait_for_more_calls()?;
            }
        }
        load.judge()?;
        calls::check(&releases, &node.target)?;
    }
    Ok(())
}

fn a_snapshot_is_upgraded_and_rolled_back(transport: Transport) -> Result<()> {
    let ([last, today], folder) = (&Release::both()?, tempfile::tempdir()?);
    let mut node = start(last, transport, &["--snapshot", text(&folder.path().join("snapshot"))])?;
    let mut written = Written::new(last, &node.target)?;
    for release in [today, last] {
        written.overwrite()?;
        replace(&mut node, Signal::TERM, release)?;
        assert_eq!(node.origin()?, "snapshot");
        written.verify().with_context(|| format!("on {release:?}"))?;
    }
    Ok(())
}

fn format_2_refuses_the_last_release_by_name(transport: Transport) -> Result<()> {
    let ([last, today], folder) = (&Release::both()?, tempfile::tempdir()?);
    let region = folder.path().join("region");
    let mut node = start(today, transport, &["--format", "2", "--region", text(&region)])?;
    node.target.client()?.put("key", "value")?;
    crate::Ended::of(last.kv(&node.target).args(["get", "key"])).failed_with("upgrade the client");
    node.process.signal(Signal::TERM)?;
    node.process.finish()?;
    let flags = ["--listen", "127.0.0.1:0", "--region", text(&region)];
    crate::Ended::of(last.kv_server().args(flags)).failed_with("it has format 2");
    node.start_again()?;
    assert!(node.target.client()?.contains("key")?);
    Ok(())
}

fn todays_kv_reports_what_an_older_node_can_tell(transport: Transport) -> Result<()> {
    let [last, today] = &Release::both()?;
    for policy in ["refuse", "evict"] {
        let node = start(last, transport, &["--when-full", policy])?;
        let kv = |words: &[&str]| output_of(today.kv(&node.target).args(words));
        kv(&["ready"])?;
        kv(&["alive"])?;
        let stats: Value = serde_json::from_str(&kv(&["stats", "--json"])?)?;
        let found = ["version", "uptime_seconds", "when_full"].map(|name| stats.get(name));
        assert_eq!(found, [Some(&Value::Null), Some(&Value::Null), Some(&policy.into())]);
    }
    Ok(())
}

/// Three nodes keep two replicas, so keys live on nodes of one release and on nodes of both.
fn a_mixed_cluster_serves_both_clients_while_its_nodes_change_release(
    transport: Transport,
) -> Result<()> {
    let releases = Release::both()?;
    for [first, other] in orders(&releases, transport) {
        let folder = tempfile::tempdir()?;
        let mut cluster = created_by(first, transport)?;
        for (number, release) in [first, first, other].into_iter().enumerate() {
            let mut flags = cluster.node_flags("127.0.0.1:0");
            flags.extend(["--region".into(), format!("{}/{number}", text(folder.path()))]);
            cluster.nodes.push(Node::run(release.kv_server(), flags, transport)?);
        }
        cluster.settle()?;
        let mut written = calls::share_keys(&releases, &cluster.target)?;

        let load = Load::start(&releases, &cluster.target)?;
        for (index, release) in [(0, other), (2, first)] {
            replace(&mut cluster.nodes[index], Signal::TERM, release)?;
            cluster.settle()?;
            load.wait_for_more_calls()?;
        }
        load.judge()?;
        // Without the one node of its release, the replicas that the other release kept must answer.
        let mut lone = cluster.nodes.remove(0);
        lone.process.signal(Signal::TERM)?;
        lone.process.finish()?;
        cluster.settle()?;
        written.verify()?;
        for release in &releases {
            output_of(release.kv(&cluster.target).args(["cluster", "status"]))?;
        }
        calls::check(&releases, &cluster.target)?;
    }
    Ok(())
}

fn the_last_release_keeps_its_rules_in_a_cache_that_serves_without_etcd(
    transport: Transport,
) -> Result<()> {
    let [last, today] = &Release::both()?;
    let flags = ["--replicas", "2", "--serve-without-etcd"];
    let mut cluster = Cluster::create_with(Etcd::start()?, transport, &flags, PATIENCE)?;
    cluster.flags = ["--when-full", "evict"].map(str::to_owned).into();
    // Every map so far is published by the last release, and the setting outlasts them.
    cluster.add_as(last.kv_server(), &[])?;
    cluster.settle()?;
    let client = cluster.target.client()?;
    client.put("key", "first")?;
    cluster.add_as(today.kv_server(), &[])?;
    assert_eq!(cluster.settle()?["serves_without_etcd"], true);
    output_of(last.kv(&cluster.target).args(["cluster", "status"]))?;
    let mut old = last.worker(&cluster.target, &["obey"])?;
    assert_eq!(old.ask("get key")?, "first");

    cluster.etcd.members[0].stop()?;
    std::thread::sleep(membership::Map::LEASE * 5 / 4);
    old.tell("get key")?;
    client.put("key", "second")?;
    assert_eq!(old.lines_so_far().next(), None);
    cluster.etcd.members[0].resume()?;
    assert_eq!(old.line()?, "second");
    Ok(())
}

/// A cluster with no nodes, whose records in etcd are all from one release's `kv`.
fn created_by(release: &Release, transport: Transport) -> Result<Cluster> {
    let cluster = Cluster::create(Etcd::start()?, transport, 2, PATIENCE / 15)?;
    output_of(cluster.etcd.control().args(["del", "--prefix", ""]))?;
    output_of(release.kv(&cluster.target).args(["cluster", "create", "--replicas", "2"]))?;
    Ok(cluster)
}

/// A released client cannot be suspended, so the node waits for it until its lease ends.
fn a_write_that_waits_in_vain_for_an_old_clients_memory_is_not_told_full(
    transport: Transport,
) -> Result<()> {
    let node = Node::flagged(&["--format", "1"], transport, 4 << 20)?;
    let client = node.target.client()?;
    let mut stopped = Release::both()?[0].worker(&node.target, &["obey"])?;
    let value = crate::doubts::fill(&client);
    // It might know of garbage.
    stopped.stop()?;
    let hasty = client.with_timeout(Duration::from_secs(crate::scaled(transport, 2, 6)));
    let error = hasty.put("new", &value).unwrap_err();
    assert!(matches!(&error, Error::NotApplied(why) if why.contains("short of memory")), "{error}");

    stopped.resume()?;
    assert_eq!(client.put("new", &value), Err(Error::Full));
    Ok(())
}
