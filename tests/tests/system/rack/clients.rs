//! What a client does about its cards.

use anyhow::Result;
use farkv_tests::{
    harness::{Card, Habit, Host, Load, PATIENCE, Rack, eventually},
    workers::puppet::Order,
};
use kv_client::Transport::{Rdma, Tcp};
use rustix::process::Signal;

use super::two_hosts;
use crate::MIB;

/// The share of each of two cards in the packets that some work takes, in percent.
fn shares(cards: [Card; 2], work: impl FnOnce() -> Result<()>) -> Result<[u64; 2]> {
    let before = [cards[0].packets()?, cards[1].packets()?];
    work()?;
    let during = [cards[0].packets()? - before[0], cards[1].packets()? - before[1]];
    Ok(during.map(|it| 100 * it / (during[0] + during[1])))
}

#[test]
#[ignore = "needs a guest"]
fn a_silent_path_is_given_up_though_the_card_would_wait_for_hours() -> Result<()> {
    let (rack, node_host, host) = two_hosts()?;
    let (node, host) = (node_host.node()?, host.habit(Habit::AckTimeout(30)));
    let mut client = host.client(&node.target.address)?;
    client.await_rdma()?;
    client.put_and_get(10)?;
    rack.cards[1].drop_packets(0, &["ingress"])?;
    let began = std::time::Instant::now();
    let status = client.obey(Order::Get(10))?;
    println!("the get took {:.2?}: {}", began.elapsed(), status.reason);
    assert_eq!(status.transport, Tcp);
    Ok(())
}

#[test]
#[ignore = "needs a guest"]
fn a_failed_completion_names_the_vendors_error() -> Result<()> {
    let (rack, node_host, host) = two_hosts()?;
    // The card gives up within 10 ms, long before the client's own timer.
    let host = host.habit(Habit::AckTimeout(8)).habit(Habit::VendorError(0x81));
    let node = node_host.node()?;
    rack.cards[1].drop_packets(0, &["ingress"])?;
    let names_it = |reason: &str| reason.contains("vendor") && reason.contains("0x81");
    host.client(&node.target.address)?
        .until(|| Order::Put(10), |it| Ok(names_it(&it.reason)))
        .map(drop)
}

#[test]
#[ignore = "needs a guest"]
fn a_process_opens_each_device_once_and_pins_memory_once_for_each_card() -> Result<()> {
    // More than a batch's buffer ever takes.
    const AREA: u64 = 8 * MIB;
    let (rack, node_host, _) = two_hosts()?;
    let (other, mut node, host) =
        (node_host.node()?, node_host.node()?, Host::with(&rack.cards[1..])?);
    let mut client =
        host.rdma_client(&other.target.address)?.connected(&node.target.address, Some(Rdma), 2)?;
    let pinned_on = || {
        let record = host.record()?;
        let pins = record.of("register").filter(|it| it.number("bytes") >= AREA);
        let mut devices = Vec::from_iter(pins.map(|it| it.text("device").to_owned()));
        devices.sort();
        anyhow::Ok(devices)
    };
    client.obey(Order::Register(AREA as usize))?;
    assert!(!pinned_on()?.is_empty(), "registering pinned nothing");
    // A card that is slow to be proven follows in the background.
    eventually("both cards have it", || Ok(pinned_on()? == ["rxe2", "rxe3"]))?;
    client.obey(Order::Transfer(300_000))?;

    node.process.signal(Signal::TERM)?;
    node.process.finish()?;
    node.start_again_as(node_host.kv_server())?;
    client.obey(Order::Transfer(300_000))?;
    assert_eq!(pinned_on()?, ["rxe2", "rxe3"], "a new session pinned it again");
    assert_eq!(host.record()?.of("open").count(), 2);
    Ok(())
}

#[test]
#[ignore = "needs a guest"]
fn a_transfer_of_registered_memory_is_striped_over_equal_cards() -> Result<()> {
    let (Rack { cards: [_, own @ ..], .. }, node_host, _) = &two_hosts()?;
    let (node, host) =
        (node_host.node_with("--size 64MiB --transport rdma,tcp")?, Host::with(own)?);
    let mut client = host.rdma_client(&node.target.address)?;
    client.obey(Order::Register(4 << 20))?;
    // A card that is slow to be proven joins later.
    eventually("one transfer uses both cards", || {
        let shares = shares(*own, || client.obey(Order::Transfer(4 << 20)).map(drop))?;
        Ok(shares.iter().all(|&it| it >= 30))
    })
}

#[test]
#[ignore = "needs a guest"]
fn a_threads_lanes_take_the_card_beside_its_cpu() -> Result<()> {
    let (Rack { cards: [_, own @ ..], .. }, node_host, _) = &two_hosts()?;
    for cpu in 0..2 {
        let node = node_host.node()?;
        let host = Host::with(own)?.placing(own[0], 0, "0")?.placing(own[1], 1, "1")?.on_cpu(cpu);
        let client = host.puppet()?.connected(&node.target.address, Some(Rdma), 2)?;
        let mut load = Load::start(vec![client], 2)?;
        eventually("only the near card is used", || {
            Ok(shares(*own, || load.await_calls(50))?[cpu as usize] == 100)
        })?;
        load.judge("one CPU", PATIENCE)?;
    }
    Ok(())
}

#[test]
#[ignore = "needs a guest"]
fn a_clients_memory_asks_for_relaxed_ordering_and_the_region_never_does() -> Result<()> {
    let (_rack, node_host, host) = two_hosts()?;
    let node = node_host.node()?;
    let mut client = host.rdma_client(&node.target.address)?;
    client.obey(Order::Register(300_000))?;
    client.obey(Order::Transfer(300_000))?;
    let (nodes, clients) = (node_host.record()?, host.record()?);
    let region = Vec::from_iter(nodes.of("register").filter(|it| it.is_remote()));
    assert!(!region.is_empty() && !region.iter().any(|it| it.is_relaxed()), "{region:?}");
    let buffers = Vec::from_iter(clients.of("register"));
    assert!(buffers.len() >= 2 && buffers.iter().all(|it| it.is_relaxed()), "{buffers:?}");
    Ok(())
}

#[test]
#[ignore = "needs a guest"]
fn after_ibv_fork_init_a_child_still_has_the_neighbours_of_pinned_memory() -> Result<()> {
    let (_rack, node_host, host) = two_hosts()?;
    let (node, host) = (node_host.node()?, host.variable("RDMAV_FORK_SAFE", 1));
    let mut client = host.puppet()?;
    client.obey(Order::Fork(node.target.address.clone()))?;
    assert_eq!(client.put_and_get(10)?.over_rdma, 4);
    Ok(())
}
