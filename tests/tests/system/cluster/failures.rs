//! What a cluster does when nodes, or etcd, fail.

use std::{fs, os::unix::fs::FileExt, time::Duration};

use anyhow::Result;
use farkv_tests::{
    data,
    harness::{Cluster, Etcd, PATIENCE, eventually, programs},
    scenarios::{Event, Failover},
};
use kv_client::{Error, Transport};
use rustix::process::Signal;

use super::short_lease;
use crate::{Ended, scaled, value_of};

mod outside {
    use super::*;

    over!([tcp, rdma]: histories_across_failures_are_linearizable);
    over!([tcp]:
        with_one_replica_only_a_lost_nodes_keys_are_unavailable,
        a_cache_takes_a_lost_nodes_keys_as_misses_and_stops_without_etcd,
        a_node_that_comes_back_with_old_data_serves_none_of_it,
        a_caches_node_keeps_its_regions_policy_without_the_flag,
        without_etcd_calls_go_on_until_a_node_fails,
        a_damaged_copy_is_read_past_and_found_by_a_check,
    );
}

fn histories_across_failures_are_linearizable(transport: Transport) -> Result<()> {
    let events = scaled(
        transport,
        vec![Event::Kill, Event::Stop, Event::Add, Event::Drain, Event::Cut],
        vec![Event::Stop],
    );
    Failover { events, times: 1, lease: short_lease(transport).into(), within: PATIENCE.into() }
        .run(transport)
}

/// Two nodes whose stores outlast them.
fn with_regions(transport: Transport, replicas: u8) -> Result<(Cluster, tempfile::TempDir)> {
    let (mut cluster, folder) =
        (Cluster::create(Etcd::start()?, transport, replicas, PATIENCE)?, tempfile::tempdir()?);
    for name in ["0", "1"] {
        cluster.add(&["--region", &folder.path().join(name).to_string_lossy()])?;
    }
    Ok((cluster.grown(0)?, folder))
}

/// A node that stops in good order is known to be down at once.
fn take_down(cluster: &mut Cluster) -> Result<farkv_tests::harness::Node> {
    let mut node = cluster.nodes.remove(0);
    node.process.signal(Signal::TERM)?;
    node.process.finish()?;
    cluster.settle().map(|_| node)
}

fn with_one_replica_only_a_lost_nodes_keys_are_unavailable(transport: Transport) -> Result<()> {
    let (mut cluster, folder) = with_regions(transport, 1)?;
    let client = cluster.target.client()?;
    data::put(&client, 0..200, data::sized(10))?;
    let (own, mut node) =
        (cluster.nodes[0].target.client()?.stats()?.keys, take_down(&mut cluster)?);
    let errors = || Vec::from_iter((0..200).filter_map(|it| client.get(data::key(it)).err()));
    let names_it =
        |it: &Error| matches!(it, Error::Unavailable(why) if why.contains(&node.target.address));
    assert!(errors().len() as u64 == own && errors().iter().all(names_it));
    let check = Ended::of(cluster.target.kv().arg("check"));
    assert!(
        check.status == Some(1) && check.text().contains("partitions have no node"),
        "{check:?}"
    );
    Ended::of(
        programs::kv_server()
            .arg("--region")
            .arg(folder.path().join("0"))
            .args(["--listen", "127.0.0.1:0"]),
    )
    .failed_with("part of a cluster");

    node.start_again()?;
    cluster.nodes.insert(0, node);
    cluster.settle()?;
    eventually("its keys are back", || Ok(errors().is_empty()))?;
    data::verify(&client, 0..200, data::sized(10))?;

    // An empty node at its address is not taken for it.
    let mut node = take_down(&mut cluster)?;
    fs::remove_file(folder.path().join("0"))?;
    node.start_again()?;
    let drain = ["cluster", "drain", &node.target.address.clone(), "--discard"].map(str::to_owned);
    cluster.nodes.insert(0, node);
    assert_eq!(
        (cluster.settle()?["state"].as_str(), errors().len() as u64),
        (Some("unavailable"), own)
    );
    programs::output_of(cluster.target.kv().args(drain))?;
    assert_eq!(cluster.settle()?["state"], "healthy");
    eventually("the lost keys are absent", || Ok(errors().is_empty()))?;
    assert_eq!(client.scan("").count() as u64, 200 - own);
    Ok(())
}

fn a_cache_takes_a_lost_nodes_keys_as_misses_and_stops_without_etcd(
    transport: Transport,
) -> Result<()> {
    let flags = ["--when-full", "evict"].map(str::to_owned).into();
    let mut cluster =
        Cluster { flags, ..Cluster::create(Etcd::start()?, transport, 1, PATIENCE)? }.grown(2)?;
    let client = cluster.target.client()?;
    data::put(&client, 1000..7000, data::sized(10_000))?;
    assert!(client.node_stats()?.evicted_keys > 0);
    data::put(&client, 0..200, data::sized(10))?;
    take_down(&mut cluster)?;
    let hits =
        (0..200).map(|it| client.contains(data::key(it)).map(u64::from)).sum::<Result<u64, _>>()?;
    assert!((50..150).contains(&hits), "{hits}");
    data::put(&client, 0..200, data::sized(20))?;

    cluster.etcd.members[0].stop()?;
    let hasty = client.with_timeout(Duration::from_millis(200));
    eventually("its lease is over", || {
        Ok(hasty.get(data::key(0)).is_err_and(|it| it.to_string().contains("etcd")))
    })?;
    assert!(matches!(hasty.put(data::key(0), ""), Err(Error::NotApplied(_))));
    cluster.etcd.members[0].resume()?;
    data::verify(&client, 0..200, data::sized(20)).map(drop)
}

fn a_node_that_comes_back_with_old_data_serves_none_of_it(transport: Transport) -> Result<()> {
    let (mut cluster, _folder) = with_regions(transport, 2)?;
    let client = cluster.target.client()?;
    data::put(&client, 0..200, data::sized(10))?;
    let mut node = take_down(&mut cluster)?;
    data::verify(&client, 0..200, data::sized(10))?;
    data::delete(&client, 0..100)?;
    data::put(&client, 100..300, data::sized(20))?;
    node.start_again()?;
    assert_eq!(node.origin()?, "reopened");
    cluster.nodes.push(node);
    assert_eq!(cluster.settle()?["state"], "healthy");
    take_down(&mut cluster)?;
    data::verify(&client, 100..300, data::sized(20))?;
    assert_eq!(client.scan("").count(), 200);
    Ok(())
}

fn a_caches_node_keeps_its_regions_policy_without_the_flag(transport: Transport) -> Result<()> {
    let (mut cluster, folder) =
        (Cluster::create(Etcd::start()?, transport, 1, PATIENCE)?, tempfile::tempdir()?);
    let region = folder.path().join("region").to_string_lossy().into_owned();
    cluster.add(&["--region", &region, "--when-full", "evict"])?;
    cluster.settle()?;
    let mut node = cluster.nodes.remove(0);
    node.process.signal(Signal::TERM)?;
    node.process.finish()?;
    cluster.add(&["--region", &region])?;
    cluster.settle()?;
    data::put(&cluster.target.client()?, 0..10, data::sized(10)).map(drop)
}

fn without_etcd_calls_go_on_until_a_node_fails(transport: Transport) -> Result<()> {
    let mut cluster =
        Cluster::create(Etcd::start()?, transport, 2, short_lease(transport))?.grown(2)?;
    let client = cluster.target.client()?;
    let put = |value| data::put(&client, 0..50, data::sized(value));
    let verbs = |value| data::verify(&client, 0..50, data::sized(value)).map(|it| it.verbs);
    put(10)?;
    (0..4).try_for_each(|it| client.put([it], vec![0; 200_000]).map(drop))?;
    verbs(10)?;
    let leased = verbs(10)?;
    cluster.etcd.members[0].stop()?;
    eventually("reads consult both replicas", || Ok(verbs(10)? >= 2 * leased))?;
    put(20)?;
    verbs(20)?;
    let newcomer = cluster.target.client_with(|it| it.timeout(Duration::from_millis(200)));
    assert!(newcomer.unwrap_err().to_string().contains("cannot reach etcd"));

    cluster.nodes.remove(0).process.kill()?;
    let hasty = client.with_timeout(Duration::from_millis(200));
    assert!((0..4).all(|it| matches!(hasty.get([it]), Err(Error::NotApplied(_)))));
    cluster.etcd.members[0].resume()?;
    verbs(20)?;
    put(30).map(drop)
}

fn a_damaged_copy_is_read_past_and_found_by_a_check(transport: Transport) -> Result<()> {
    let (mut cluster, folder) = with_regions(transport, 2)?;
    let client = cluster.target.client()?;
    for name in ["0", "1"] {
        let (value, path) =
            (format!("a value that node {name} will have wrong"), folder.path().join(name));
        client.put("key", &value)?;
        let at =
            fs::read(&path)?.windows(value.len()).position(|it| it == value.as_bytes()).unwrap();
        fs::File::options().write(true).open(path)?.write_all_at(b"A", at as u64)?;
        assert_eq!(value_of(&client, "key")?, Some(value.into_bytes()));
        let check = Ended::of(cluster.target.kv().arg("check"));
        assert!(
            check.status == Some(1) && check.text().contains("the replicas of \"key\" differ"),
            "{check:?}"
        );
    }
    client.put("key", "sound")?;
    cluster.target.check()?;

    // With the only new copy damaged, a node that comes back must not put its old one in its place.
    let mut node = take_down(&mut cluster)?;
    (0..20).try_for_each(|it| client.put(data::key(it), "old").map(drop))?;
    node.start_again()?;
    cluster.nodes.insert(0, node);
    let mut node = cluster.settle().and_then(|_| take_down(&mut cluster))?;
    for number in 0..20 {
        client.put(data::key(number), format!("the newer value of {number:02}"))?;
    }
    let path = folder.path().join("1");
    for (at, _) in fs::read(&path)?.windows(9).enumerate().filter(|it| it.1 == b"the newer") {
        fs::File::options().write(true).open(&path)?.write_all_at(b"T", at as u64)?;
    }
    node.start_again()?;
    cluster.nodes.push(node);
    cluster.settle()?;
    assert!(
        (0..20).all(|it| matches!(client.get(data::key(it)), Ok(None) | Err(Error::Corrupt(_))))
    );
    Ok(())
}
