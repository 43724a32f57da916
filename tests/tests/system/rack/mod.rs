//! Real fabrics, as far as a rack of Soft-RoCE cards and the stand-in can play them.
//!
//! The cases change devices, so they are ignored, and the one test here runs them all in a guest.

mod clients;
mod nodes;
mod settings;

use std::{env, time::Duration};

use anyhow::Result;
use bytesize::ByteSize;
use farkv_tests::{
    harness::{Card, Host, Load, PATIENCE, Rack, eventually, in_guest},
    scenarios::{CardFaults, Memlock, SlowSetup, TwoCards},
    workers::puppet::Order,
};

use kv_client::Transport::Rdma;

/// The cases take turns at the rack. The second thread is for the one that only waits.
#[test]
fn guests_run_the_cases_that_need_a_rack() -> Result<()> {
    let module = module_path!().split_once("::").expect("it is within a crate").1;
    in_guest(&env::current_exe()?, ["--ignored", "--test-threads=2", &format!("{module}::")])
}

/// Its name sorts first, so it waits while the others run.
#[test]
#[ignore = "needs a guest"]
fn a_lane_that_contention_opened_is_closed_at_both_ends_once_idle() -> Result<()> {
    let [node_host, host] = [(); 2].map(|()| Host::with(&[Card::of_guest()?]));
    let (node_host, host) = (node_host?, host?);
    let pairs = |host: &Host| anyhow::Ok(host.record()?.live_pairs().len());
    let node = node_host.node()?;
    let mut load =
        Load::start(vec![host.puppet()?.connected(&node.target.address, Some(Rdma), 2)?], 6)?;
    eventually("more lanes open", || Ok(pairs(&host)? >= 4))?;
    load.judge("contention", PATIENCE)?;
    let nodes_own = pairs(&node_host)?.saturating_sub(pairs(&host)?);
    eventually("they close", || Ok(pairs(&host)? == 2 && pairs(&node_host)? <= nodes_own + 2))?;
    load.clients[0].obey(Order::Put(10))?;
    assert_eq!(node.target.stats()?.fenced_clients, 0);
    Ok(())
}

fn card_faults(cluster: bool) -> Result<()> {
    let (hold, lease) = (Duration::from_millis(500).into(), Duration::from_secs(30).into());
    CardFaults { cluster, rounds: 1, hold, lease, within: PATIENCE.into() }.run()
}

#[test]
#[ignore = "needs a guest"]
fn a_node_outlives_its_port_its_address_and_its_device() -> Result<()> {
    card_faults(false)
}

#[test]
#[ignore = "needs a guest"]
fn a_node_of_a_cluster_outlives_them_too() -> Result<()> {
    card_faults(true)
}

#[test]
#[ignore = "needs a guest"]
fn every_memlock_limit_gives_a_working_client() -> Result<()> {
    let limits = [0, 16, 64, 1024].map(ByteSize::kib).into();
    Memlock { limits, value_bytes: 300_000 }.run()
}

#[test]
#[ignore = "needs a guest"]
fn lanes_outlast_a_change_of_map() -> Result<()> {
    let (pair_time, lease) = (Duration::from_millis(1).into(), Duration::from_secs(30).into());
    SlowSetup { lanes: 12, pair_time, lease, within: PATIENCE.into() }.run()
}

#[test]
#[ignore = "needs a guest"]
fn traffic_goes_over_two_cards_and_outlasts_either() -> Result<()> {
    TwoCards { calls: 1000, within: PATIENCE.into() }.run()
}

/// A rack, a host with its first card, and a host with its second.
fn two_hosts() -> Result<(Rack, Host, Host)> {
    let rack = Rack::new()?;
    let (first, second) = (Host::with(&rack.cards[..1])?, Host::with(&rack.cards[1..2])?);
    Ok((rack, first, second))
}
