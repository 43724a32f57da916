//! What a node does about its card.

use std::{fs, thread, time::Duration};

use anyhow::Result;
use farkv_tests::{
    harness::{Cluster, Etcd, Habit, Host, Node, Puppet, Rack, eventually},
    workers::puppet::Order,
};
use kv_client::Transport::{Rdma, Shm, Tcp};

use super::two_hosts;
use crate::{Ended, MIB, metrics::fetch};

/// Waits until a client is on `rdma`, and shows that it works there.
fn await_rdma(client: &mut Puppet) -> Result<()> {
    let before = client.await_rdma()?.over_rdma;
    client.until(|| Order::Get(10), |it| Ok(it.over_rdma > before))?;
    client.put_and_get(10).map(drop)
}

#[test]
#[ignore = "needs a guest"]
fn a_node_that_starts_with_its_port_down_serves_rdma_once_it_is_up() -> Result<()> {
    let (rack, node_host, host) = two_hosts()?;
    let card = rack.cards[0];
    card.remove_addresses()?;
    card.set_up(false)?;
    let node = node_host.node_with("--size 16MiB --transport rdma,tcp --metrics 127.0.0.1:0")?;
    assert!(fetch(&node, "GET /metrics")?.1.contains("\nfarkv_serving_rdma 0\n"));
    let mut client = host.client(&node.target.address)?;
    let status = client.put_and_get(10)?;
    assert!(status.transport == Tcp && status.reason.contains("is down"), "{status:?}");
    assert_eq!(Ended::of(node.target.kv().arg("ready")).status, Some(0));

    card.set_up(true)?;
    card.add_address(card.address())?;
    await_rdma(&mut client)?;
    assert!(fetch(&node, "GET /metrics")?.1.contains("\nfarkv_serving_rdma 1\n"));
    Ok(())
}

#[test]
#[ignore = "needs a guest"]
fn a_node_without_a_card_changes_from_shm_to_rdma_once_no_shm_client_is_left() -> Result<()> {
    let (rack, node_host, host) = two_hosts()?;
    rack.cards[0].delete()?;
    let node = node_host.node_with("--size 16MiB")?;
    assert_eq!(node.says("transports")?, "shm,tcp");
    let (local, remote) = (node.target.over(Shm).client()?, node.target.client()?);
    local.increment("count", 1)?;

    rack.cards[0].add()?;
    // The node looks for a card more often than this.
    thread::sleep(Duration::from_secs(3));
    assert_eq!((local.increment("count", 1)?, local.metrics().reconnections), (2, 0));
    assert_eq!(node.target.client()?.node_transports(), [Shm, Tcp]);

    drop(local);
    eventually("it serves rdma", || Ok(node.target.client()?.node_transports() == [Rdma, Tcp]))?;
    host.rdma_client(&node.target.address)?.put_and_get(10)?;
    assert_eq!(remote.increment("count", 1)?, 3);
    Ok(())
}

#[test]
#[ignore = "needs a guest"]
fn a_node_that_may_serve_only_rdma_is_unready_and_out_of_its_cluster_without_a_port() -> Result<()>
{
    let (rack, node_host, other_host) = two_hosts()?;
    let mut cluster = Cluster::create(Etcd::start()?, Rdma, 2, Duration::from_secs(10))?;
    cluster.add_as(other_host.kv_server(), &[])?;
    let mut flags = cluster.node_flags("127.0.0.1:0");
    flags.iter_mut().filter(|it| *it == "rdma,tcp").for_each(|it| *it = "rdma".to_owned());
    flags.extend(["--metrics", "127.0.0.1:0"].map(str::to_owned));
    cluster.nodes.push(Node::run(node_host.kv_server(), flags, Rdma)?);
    let is_ready = |node: &Node| Ok(fetch(node, "GET /ready")?.0.contains(" 200 "));
    cluster.settle()?;
    eventually("it is ready", || is_ready(&cluster.nodes[1]))?;

    rack.cards[0].set_up(false)?;
    let node = cluster.nodes.remove(1);
    eventually("it is not ready", || Ok(!is_ready(&node)?))?;
    let asked = Ended::of(node.target.kv().arg("ready"));
    let said = format!("{}{}", asked.text(), asked.errors);
    assert!(asked.status == Some(1) && said.contains("is down"), "{asked:?}");
    cluster.settle()?;

    rack.cards[0].set_up(true)?;
    eventually("it is ready again", || is_ready(&node))?;
    cluster.nodes.push(node);
    cluster.settle().map(drop)
}

#[test]
#[ignore = "needs a guest"]
fn a_card_without_reliable_pairs_or_reads_is_used_by_neither_end() -> Result<()> {
    let (rack, node_host, _) = two_hosts()?;
    let sound = node_host.node()?;
    for habit in [Habit::NoReliablePairs, Habit::NoReadDepth] {
        let host = Host::with(&rack.cards[1..2])?.habit(habit);
        assert_eq!(host.node_with("--size 16MiB")?.says("transports")?, "shm,tcp", "{habit:?}");
        let status = host.client(&sound.target.address)?.put_and_get(10)?;
        assert!(status.transport == Tcp && status.reason.contains("reliable"), "{status:?}");
    }
    Ok(())
}

#[test]
#[ignore = "needs a guest"]
fn clients_beyond_the_cards_queue_pairs_are_served_over_tcp() -> Result<()> {
    const PAIRS: u32 = 16;
    let (_rack, node_host, host) = two_hosts()?;
    let node_host = node_host.habit(Habit::MaxPairs(PAIRS));
    let node = node_host.node_with("--size 64MiB --transport rdma,tcp")?;
    let (mut crowd, address) = (host.rdma_client(&node.target.address)?, &node.target.address);
    let connect = || Order::Connect { address: address.clone(), transport: Some(Rdma), lanes: 1 };
    let refusal = (0..PAIRS).find_map(|_| crowd.obey(connect()).err());
    assert!(format!("{refusal:?}").contains("queue pairs"), "{refusal:?}");
    let mut last = host.client(&node.target.address)?;
    last.until(
        || Order::Put(10),
        |it| Ok(it.transport == Tcp && it.reason.contains("queue pairs")),
    )?;
    assert_eq!(node_host.record()?.of("refuse-make").count(), 0, "it asked for too many");
    drop(crowd);
    await_rdma(&mut last)
}

#[test]
#[ignore = "needs a guest"]
fn the_event_loop_neither_makes_nor_destroys_a_lanes_queue_pair() -> Result<()> {
    let (_rack, node_host, host) = two_hosts()?;
    let node = node_host.node()?;
    let at_start = node_host.record()?.0.len();
    host.puppet()?.connected(&node.target.address, Some(Rdma), 8)?.process.kill()?;
    eventually("it is fenced", || Ok(node.target.stats()?.fenced_clients == 1))?;
    let mut record = node_host.record()?;
    record.0.drain(..at_start);
    for call in ["make", "destroy"] {
        assert!(record.of(call).count() >= 8, "{record:?}");
        assert!(record.of(call).all(|it| it.text("thread") != "farkv-node"), "{record:?}");
    }
    Ok(())
}

#[test]
#[ignore = "needs a guest"]
fn a_queue_pair_that_cannot_be_destroyed_loses_the_region_before_the_fence_counts() -> Result<()> {
    let (_rack, node_host, host) = two_hosts()?;
    let folder = tempfile::tempdir()?;
    let trigger = folder.path().join("stick");
    // So that a fence which did not wait for the deregistration would be seen first.
    let slowly = Habit::SlowDeregistration(Duration::from_millis(300));
    let node_host = node_host.habit(Habit::Sticks(&trigger)).habit(slowly);
    let node = node_host.node()?;
    let mut victim = host.rdma_client(&node.target.address)?;
    let mut bystander = host.client(&node.target.address)?;
    victim.put_and_get(10)?;

    fs::write(&trigger, "")?;
    victim.process.kill()?;
    eventually("it is fenced", || Ok(node.target.stats()?.fenced_clients > 0))?;
    let record = node_host.record()?;
    let mut afterwards = record.0.iter().skip_while(|it| it.call() != "refuse-destroy");
    assert!(
        afterwards.any(|it| it.call() == "deregister" && it.number("bytes") >= 16 * MIB),
        "{record:?}"
    );
    await_rdma(&mut bystander)?;
    node.target.check()
}

#[test]
#[ignore = "needs a guest"]
fn the_region_is_registered_in_pieces_of_a_gibibyte() -> Result<()> {
    let (_rack, node_host, host) = two_hosts()?;
    let node = node_host.node_with("--size 1040MiB --transport rdma,tcp")?;
    let record = node_host.record()?;
    let pieces = record.of("register").filter(|it| it.is_remote()).map(|it| it.number("bytes"));
    assert_eq!(Vec::from_iter(pieces.filter(|&it| it >= MIB)), [1024 * MIB, 16 * MIB]);
    host.rdma_client(&node.target.address)?.put_and_get(300_000).map(drop)
}

#[test]
#[ignore = "needs a guest"]
fn the_region_is_on_the_cards_numa_node() -> Result<()> {
    assert!(fs::exists("/sys/devices/system/node/node1")?, "boot the guest with NUMA_NODES=2");
    let rack = Rack::new()?;
    let card = rack.cards[0];
    // By default both nodes would get the memory beside their one CPU.
    for numa_node in 0..2 {
        let host = Host::with(&[card])?.placing(card, numa_node, "0-1")?.on_cpu(0);
        let node = host.node()?;
        let maps = fs::read_to_string(format!("/proc/{}/numa_maps", node.process.id()))?;
        let region = maps.lines().find(|it| it.contains("memfd:farkv")).unwrap_or_default();
        assert!(region.contains(&format!(" N{numa_node}=4096 ")), "{region}");
    }
    Ok(())
}
