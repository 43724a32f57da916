//! Nodes that start on old copies of their regions, or in a cluster that is not theirs.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    os::unix::fs::FileExt,
    path::PathBuf,
};

use anyhow::{Context, Result};
use farkv_tests::{
    data,
    harness::{Cluster, Etcd, Node, PATIENCE, Process, eventually, programs},
};
use kv_client::{Client, Error, Transport};
use layouts::region::{Header, Status};
use rustix::process::Signal;
use tempfile::TempDir;

use crate::Ended;

mod outside {
    use super::*;

    over!([tcp, rdma]:
        a_copy_of_a_stopped_node_undoes_no_write,
        a_copy_of_a_running_node_undoes_no_write,
    );
    over!([tcp]:
        a_copy_at_another_address_or_beside_the_original_undoes_no_write,
        with_every_holder_killed_a_copy_waits_for_the_replica_that_has_the_writes,
        the_only_copy_serves_only_once_the_operator_accepts_it,
        the_only_copy_joins_empty_once_the_operator_gives_its_keys_up,
        a_killed_node_takes_its_own_place_at_once,
        a_drain_waits_for_a_node_that_restarts_meanwhile,
        a_released_region_gives_way_to_living_replicas_and_is_then_protected,
        a_released_region_that_the_map_has_dropped_keeps_the_only_copy,
        a_released_region_stays_out_of_a_cluster_that_was_made_while_it_waited,
        a_start_first_makes_the_transaction_of_an_earlier_one_fail,
        a_region_of_another_cluster_of_the_same_name_is_refused_untouched,
        a_running_node_stays_out_of_a_cluster_that_is_made_anew,
        a_node_is_alive_without_etcd_but_ready_only_as_a_member,
    );
}

const KEYS: std::ops::Range<u64> = 0..300;

/// A cluster whose nodes have regions, and leases that no test outlasts.
struct Pool {
    cluster: Cluster,
    folder: TempDir,
}

impl Pool {
    fn start(transport: Transport, replicas: u8, nodes: usize) -> Result<Self> {
        let mut cluster = Cluster::create(Etcd::start()?, transport, replicas, 10 * PATIENCE)?;
        cluster.node_bytes = 4 << 20;
        cluster.flags.extend(["--metrics", "127.0.0.1:0"].map(str::to_owned));
        let mut this = Self { cluster, folder: tempfile::tempdir_in("/dev/shm")? };
        for index in 0..nodes {
            let node = this.node_at("127.0.0.1:0", index, &[])?;
            this.cluster.nodes.push(node);
        }
        this.cluster.settle()?;
        this.write(0).map(|()| this)
    }

    fn region(&self, index: usize) -> PathBuf {
        self.folder.path().join(index.to_string())
    }

    fn node_at(&self, listen: &str, region: usize, own: &[&str]) -> Result<Node> {
        let mut flags = self.cluster.node_flags(listen);
        flags.extend(["--region".to_owned(), self.region(region).display().to_string()]);
        flags.extend(own.iter().map(|&it| it.to_owned()));
        Node::run(programs::kv_server(), flags, self.cluster.target.transport)
    }

    fn client(&self) -> Result<Client> {
        self.cluster.target.client()
    }

    fn write(&self, round: u64) -> Result<()> {
        data::put(&self.client()?, KEYS, |it| data::value(it, round, 20)).map(drop)
    }

    /// Waits for the cluster to be healthy, with the values of a round on every replica.
    fn has(&self, round: u64) -> Result<()> {
        self.cluster.nodes.iter().try_for_each(until_ready)?;
        assert_eq!(self.cluster.settle()?["state"], "healthy");
        self.cluster.target.check()?;
        data::verify(&self.client()?, KEYS, |it| data::value(it, round, 20)).map(drop)
    }

    fn end(&mut self, index: usize, signal: Signal) -> Result<()> {
        let process = &mut self.cluster.nodes[index].process;
        process.signal(signal).and_then(|()| process.wait().map(drop))
    }

    fn start_again(&mut self, index: usize) -> Result<()> {
        self.cluster.nodes[index].start_again()
    }

    fn copy(&self, index: usize) -> Result<Vec<u8>> {
        Ok(fs::read(self.region(index))?)
    }

    /// Stops a node, copies its region, and starts it again.
    fn copy_stopped(&mut self, index: usize) -> Result<Vec<u8>> {
        self.end(index, Signal::TERM)?;
        let copy = self.copy(index)?;
        self.start_again(index).and_then(|()| self.has(0)).map(|()| copy)
    }

    /// Ends a node, and at once starts it on a copy.
    fn restore(&mut self, index: usize, signal: Signal, copy: &[u8]) -> Result<()> {
        self.end(index, signal)?;
        fs::write(self.region(index), copy)?;
        self.start_again(index)
    }

    /// Takes out of a region's header all that the first release did not write.
    fn make_released(&self, index: usize) -> Result<()> {
        let status = Header::parse(&self.copy(index)?)?.status;
        let status = Status { has_death_mark: false, is_proven: false, ..status };
        let file = fs::File::options().write(true).open(self.region(index))?;
        file.write_all_at(&status.encode(), Status::ADDRESS.0)?;
        Ok(file.write_all_at(&[0; 2048 - 192], 192)?)
    }
}

fn probe(node: &Node, path: &str) -> Result<String> {
    let (mut stream, mut response) = (TcpStream::connect(node.says("metrics")?)?, String::new());
    stream.write_all(format!("GET {path} HTTP/1.1\r\n\r\n").as_bytes())?;
    Ok(stream.read_to_string(&mut response).map(|_| response)?)
}

fn until_ready(node: &Node) -> Result<()> {
    eventually("the node is ready", || Ok(probe(node, "/ready")?.starts_with("HTTP/1.1 200")))
}

/// Waits until a node gives a reason for not being ready, and returns all of that.
fn stays_out(node: &Node, words: &str) -> Result<String> {
    let mut response = String::new();
    let waited = eventually(&format!("the node says {words:?}"), || {
        response = probe(node, "/ready")?;
        Ok(response.starts_with("HTTP/1.1 503") && response.contains(words))
    });
    waited.with_context(|| response.clone()).map(|()| response)
}

fn keys_of(node: &Node) -> Result<u64> {
    Ok(node.target.client()?.stats()?.keys)
}

fn a_copy_of_a_stopped_node_undoes_no_write(transport: Transport) -> Result<()> {
    let mut pool = Pool::start(transport, 2, 3)?;
    let copy = pool.copy_stopped(0)?;
    for (round, signal) in [(1, Signal::TERM), (2, Signal::KILL)] {
        pool.write(round)?;
        pool.restore(0, signal, &copy)?;
        pool.has(round)?;
    }
    Ok(())
}

fn a_copy_of_a_running_node_undoes_no_write(transport: Transport) -> Result<()> {
    let mut pool = Pool::start(transport, 2, 3)?;
    pool.client()?.put("deleted", "")?;
    let copy = pool.copy(0)?;
    pool.write(1)?;
    pool.client()?.delete("deleted")?;
    pool.restore(0, Signal::KILL, &copy)?;
    pool.has(1)?;
    assert_eq!(pool.client()?.scan("").count() as u64, KEYS.end);
    Ok(())
}

fn a_copy_at_another_address_or_beside_the_original_undoes_no_write(
    transport: Transport,
) -> Result<()> {
    let mut pool = Pool::start(transport, 2, 2)?;
    let copy = pool.copy_stopped(0)?;
    pool.write(1)?;
    fs::write(pool.region(2), &copy)?;
    let beside = pool.node_at("127.0.0.1:0", 2, &[])?;
    pool.cluster.nodes.push(beside);
    pool.has(1)?;

    let copy = pool.copy(0)?;
    pool.write(2)?;
    pool.end(0, Signal::TERM)?;
    fs::write(pool.region(0), &copy)?;
    pool.cluster.nodes[0] = pool.node_at("127.0.0.1:0", 0, &[])?;
    pool.has(2)
}

fn with_every_holder_killed_a_copy_waits_for_the_replica_that_has_the_writes(
    transport: Transport,
) -> Result<()> {
    let mut pool = Pool::start(transport, 2, 2)?;
    let copy = pool.copy(0)?;
    pool.write(1)?;
    pool.end(1, Signal::KILL)?;
    pool.restore(0, Signal::KILL, &copy)?;
    pool.start_again(1)?;
    pool.has(1)?;

    // With every holder on a copy, neither takes the other for a replica that is up to date.
    let copies = [pool.copy(0)?, pool.copy(1)?];
    pool.write(2)?;
    pool.end(1, Signal::KILL)?;
    pool.restore(0, Signal::KILL, &copies[0])?;
    fs::write(pool.region(1), &copies[1])?;
    pool.start_again(1)?;
    for node in &pool.cluster.nodes {
        stays_out(node, "--accept-stale")?;
        assert_eq!(keys_of(node)?, KEYS.end);
    }
    accept(&mut pool, 0)?;
    pool.has(1)
}

/// Does what a node with the only copy tells its operator, and returns the flag's value.
fn accept(pool: &mut Pool, index: usize) -> Result<String> {
    let advice = stays_out(&pool.cluster.nodes[index], "--accept-stale")?;
    let id = advice.split_once("--accept-stale ").context("it has no value")?.1[..16].to_owned();
    pool.end(index, Signal::TERM)?;
    let address = &pool.cluster.nodes[index].target.address;
    pool.cluster.nodes[index] = pool.node_at(address, index, &["--accept-stale", &id])?;
    Ok(id)
}

/// Waits until node 0 stays out, with its keys, and the cluster has those as unavailable.
fn until_only_copy(pool: &Pool) -> Result<u64> {
    let node = &pool.cluster.nodes[0];
    assert!(stays_out(node, "--accept-stale")?.contains(&node.target.address));
    eventually("its keys are down", || Ok(pool.cluster.status()?["state"] == "unavailable"))?;
    let (client, own) = (pool.client()?, keys_of(node)?);
    let is_down = |it: &u64| matches!(client.get(data::key(*it)), Err(Error::Unavailable(_)));
    assert!(own > 0 && KEYS.filter(is_down).count() as u64 == own);
    Ok(own)
}

fn the_only_copy_serves_only_once_the_operator_accepts_it(transport: Transport) -> Result<()> {
    let mut pool = Pool::start(transport, 1, 2)?;
    let copy = pool.copy(0)?;
    pool.write(1)?;
    pool.end(0, Signal::KILL)?;
    let original = pool.copy(0)?;
    fs::write(pool.region(0), &copy)?;
    pool.start_again(0)?;
    until_only_copy(&pool)?;

    // A clean stop does not make the copy pass, and the copy has cost the original nothing.
    pool.cluster.nodes[0].restart(Signal::TERM)?;
    until_only_copy(&pool)?;
    pool.restore(0, Signal::TERM, &original)?;
    pool.has(1)?;

    pool.restore(0, Signal::TERM, &copy)?;
    let (own, id) = (until_only_copy(&pool)?, accept(&mut pool, 0)?);
    until_ready(&pool.cluster.nodes[0])?;
    assert_eq!(pool.cluster.settle()?["state"], "healthy");
    let client = pool.client()?;
    let count = |round| {
        let value = |it| client.get(data::key(it)).ok().flatten().map(|it| it.value);
        KEYS.filter(|&it| value(it) == Some(data::value(it, round, 20))).count() as u64
    };
    assert_eq!((count(0), count(1)), (own, KEYS.end - own));

    // The flag, if it is left in place, accepts no other copy.
    pool.restore(0, Signal::TERM, &original)?;
    assert!(!stays_out(&pool.cluster.nodes[0], "--accept-stale")?.contains(&id));
    Ok(())
}

fn the_only_copy_joins_empty_once_the_operator_gives_its_keys_up(
    transport: Transport,
) -> Result<()> {
    let mut pool = Pool::start(transport, 1, 2)?;
    let copy = pool.copy_stopped(0)?;
    pool.write(1)?;
    pool.restore(0, Signal::TERM, &copy)?;
    let (own, node) = (until_only_copy(&pool)?, &pool.cluster.nodes[0]);
    let discard = ["cluster", "drain", &node.target.address, "--discard"];
    programs::output_of(pool.cluster.target.kv().args(discard))?;
    until_ready(node)?;
    assert_eq!(pool.cluster.settle()?["state"], "healthy");
    assert_eq!(pool.client()?.scan("").count() as u64, KEYS.end - own);
    Ok(())
}

fn a_killed_node_takes_its_own_place_at_once(transport: Transport) -> Result<()> {
    let mut pool = Pool::start(transport, 1, 2)?;
    for (round, signal) in [(1, Signal::KILL), (2, Signal::TERM), (3, Signal::KILL)] {
        pool.write(round)?;
        pool.cluster.nodes.iter_mut().try_for_each(|it| it.restart(signal))?;
        pool.has(round)?;
    }
    // A region may move to another address.
    pool.end(0, Signal::TERM)?;
    pool.cluster.nodes[0] = pool.node_at("127.0.0.1:0", 0, &[])?;
    pool.has(3)
}

fn a_drain_waits_for_a_node_that_restarts_meanwhile(transport: Transport) -> Result<()> {
    let mut pool = Pool::start(transport, 1, 2)?;
    // A frozen node finishes no pass, so nothing can move until after the restart.
    pool.cluster.nodes[0].process.stop()?;
    let words = ["cluster", "drain", &pool.cluster.nodes[0].target.address];
    let mut drain = Process::start(pool.cluster.target.kv().args(words))?;
    eventually("it is marked", || Ok(pool.cluster.status()?.to_string().contains("draining")))?;
    pool.cluster.nodes[0].restart(Signal::KILL)?;
    drain.finish()?;
    pool.end(0, Signal::TERM)?;
    pool.cluster.nodes.remove(0);
    pool.has(0)
}

fn a_released_region_gives_way_to_living_replicas_and_is_then_protected(
    transport: Transport,
) -> Result<()> {
    let mut pool = Pool::start(transport, 2, 2)?;
    pool.make_released(0)?;
    let copy = pool.copy(0)?;
    pool.write(1)?;
    pool.restore(0, Signal::KILL, &copy)?;
    pool.has(1)?;

    // A whole cluster is upgraded at once.
    (0..2).try_for_each(|it| pool.end(it, Signal::TERM).and_then(|()| pool.make_released(it)))?;
    let copy = pool.copy(0)?;
    (0..2).try_for_each(|it| pool.start_again(it))?;
    pool.has(1)?;
    pool.write(2)?;
    pool.restore(0, Signal::KILL, &copy)?;
    pool.has(2)
}

fn a_released_region_that_the_map_has_dropped_keeps_the_only_copy(
    transport: Transport,
) -> Result<()> {
    let mut pool = Pool::start(transport, 2, 2)?;
    pool.end(0, Signal::TERM)?;
    pool.make_released(0)?;
    eventually("the map drops it", || Ok(pool.cluster.status()?["nodes"][1].is_null()))?;
    pool.end(1, Signal::TERM)?;
    pool.start_again(0)?;
    eventually("all is down", || Ok(pool.cluster.status()?["state"] == "unavailable"))?;
    accept(&mut pool, 0)?;
    until_ready(&pool.cluster.nodes[0])?;
    data::verify(&pool.client()?, KEYS, |it| data::value(it, 0, 20))?;

    // It was given only the partitions that it has keys of, and the rest wait for the other node.
    let lost = pool.cluster.status()?["unavailable"].as_u64().context("it is no number")?;
    assert!(lost >= 8192 - KEYS.end, "{lost}");
    pool.start_again(1)?;
    pool.has(0)
}

fn a_released_region_stays_out_of_a_cluster_that_was_made_while_it_waited(
    transport: Transport,
) -> Result<()> {
    let mut pool = Pool::start(transport, 1, 1)?;
    pool.end(0, Signal::TERM)?;
    pool.make_released(0)?;
    programs::output_of(pool.cluster.etcd.control().args(["del", "--prefix", "/farkv/"]))?;
    pool.start_again(0)?;
    stays_out(&pool.cluster.nodes[0], "has no cluster")?;
    programs::output_of(pool.cluster.target.kv().args(["cluster", "create", "--replicas", "1"]))?;
    let member = pool.node_at("127.0.0.1:0", 1, &[])?;
    until_ready(&member)?;
    stays_out(&pool.cluster.nodes[0], "another cluster")?;
    assert_eq!(keys_of(&pool.cluster.nodes[0])?, KEYS.end);

    pool.end(0, Signal::TERM)?;
    let before = pool.copy(0)?;
    assert!(pool.start_again(0).is_err(), "the node started");
    assert!(pool.copy(0)? == before, "the region was changed");
    Ok(())
}

fn a_start_first_makes_the_transaction_of_an_earlier_one_fail(transport: Transport) -> Result<()> {
    let mut pool = Pool::start(transport, 1, 1)?;
    pool.end(0, Signal::TERM)?;
    // The region names a successor, as a node leaves it that is killed while it enters.
    fs::File::options().write(true).open(pool.region(0))?.write_all_at(&[7; 8], 200)?;
    let map_at = |pool: &Pool, revision: u64| {
        let mut get = pool.cluster.etcd.control();
        get.args(["get", "--prefix", "/farkv/", "-w", "json", "--rev", &revision.to_string()]);
        anyhow::Ok(serde_json::from_str::<serde_json::Value>(&programs::output_of(&mut get)?)?)
    };
    let before = map_at(&pool, 0)?;
    pool.start_again(0)?;
    pool.has(0)?;
    let revision = before["header"]["revision"].as_u64().context("it is no number")? + 1;
    let after = map_at(&pool, revision)?;
    assert_eq!(after["kvs"][0]["mod_revision"], revision);
    assert!(after["kvs"][0]["value"] == before["kvs"][0]["value"], "the map was changed at once");
    Ok(())
}

fn a_region_of_another_cluster_of_the_same_name_is_refused_untouched(
    transport: Transport,
) -> Result<()> {
    let mut pool = Pool::start(transport, 1, 1)?;
    pool.end(0, Signal::TERM)?;
    let mut other = Cluster::create(Etcd::start()?, transport, 1, PATIENCE)?;
    other.node_bytes = pool.cluster.node_bytes;
    let refused = |pool: &Pool, other: &Cluster| {
        let (before, mut node) = (pool.copy(0)?, programs::kv_server());
        node.args(other.node_flags("127.0.0.1:0")).arg("--region").arg(pool.region(0));
        let mut node =
            Process::start(node.stderr(fs::File::create(pool.folder.path().join("log"))?))?;
        assert!(node.line().is_err(), "the node started");
        let log =
            node.wait().and_then(|_| Ok(fs::read_to_string(pool.folder.path().join("log"))?))?;
        assert!(log.contains("another cluster") && log.contains("To wipe"), "{log}");
        assert!(pool.copy(0)? == before, "the region was changed");
        anyhow::Ok(())
    };
    refused(&pool, &other)?;
    pool.make_released(0)?;
    refused(&pool, &other)?;
    let mut other = other.grown(1)?;
    refused(&pool, &other)?;
    pool.start_again(0)?;
    pool.has(0)?;
    pool.end(0, Signal::KILL)?;
    refused(&pool, &other)?;

    // A node that learns of it only after it has started stays out.
    other.etcd.members[0].stop()?;
    other.lease = kv_server::Config::DEFAULT_LEASE;
    other.add(&["--region", &pool.region(0).to_string_lossy(), "--metrics", "127.0.0.1:0"])?;
    other.etcd.members[0].resume()?;
    stays_out(&other.nodes[1], "another cluster")?;
    other.nodes.remove(1).process.kill()?;
    pool.start_again(0)?;
    pool.has(0)
}

fn a_running_node_stays_out_of_a_cluster_that_is_made_anew(transport: Transport) -> Result<()> {
    let mut pool = Pool::start(transport, 1, 1)?;
    programs::output_of(pool.cluster.etcd.control().args(["del", "--prefix", "/farkv/"]))?;
    programs::output_of(pool.cluster.target.kv().args(["cluster", "create", "--replicas", "1"]))?;
    stays_out(&pool.cluster.nodes[0], "another cluster")?;
    assert_eq!(keys_of(&pool.cluster.nodes[0])?, KEYS.end);
    assert_eq!(pool.cluster.status()?["nodes"], serde_json::json!([]));

    // Its keys can be saved, and it joins once it is wiped as the message says.
    let snapshot = pool.folder.path().join("snapshot");
    programs::output_of(pool.cluster.nodes[0].target.kv().arg("dump").arg(&snapshot))?;
    pool.end(0, Signal::TERM)?;
    fs::remove_file(pool.region(0))?;
    pool.start_again(0)?;
    pool.cluster.settle()?;
    programs::output_of(pool.cluster.target.kv().arg("restore").arg(&snapshot))?;
    pool.has(0)
}

fn a_node_is_alive_without_etcd_but_ready_only_as_a_member(transport: Transport) -> Result<()> {
    let mut cluster = Cluster::create(Etcd::start()?, transport, 1, super::short_lease(transport))?;
    cluster.etcd.members[0].stop()?;
    cluster.add(&["--metrics", "127.0.0.1:0"])?;
    let node = &cluster.nodes[0];
    // First it has never reached etcd, and then it has lost its registration.
    for _ in 0..2 {
        stays_out(node, "cannot reach etcd")?;
        assert!(probe(node, "/alive")?.starts_with("HTTP/1.1 200"));
        let ready = Ended::of(node.target.kv().arg("ready"));
        assert_ne!(ready.status, Some(0), "{ready:?}");
        cluster.etcd.members[0].resume()?;
        until_ready(node)?;
        cluster.etcd.members[0].stop()?;
    }
    Ok(())
}
