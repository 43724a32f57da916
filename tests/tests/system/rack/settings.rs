//! The attributes that queue pairs get, by default and by a setting.

use std::net::Ipv4Addr;

use anyhow::{Context, Result};
use farkv_tests::harness::{Habit, Host, Node, Record, eventually};

use super::two_hosts;

/// What a client that worked over `rdma` asked of its cards.
fn record_of_client(host: &Host, node: &Node) -> Result<Record> {
    host.rdma_client(&node.target.address)?.put_and_get(10_000)?;
    host.record()
}

#[test]
#[ignore = "needs a guest"]
fn lanes_take_the_nodes_partition_which_by_default_is_its_first_full_membership() -> Result<()> {
    for (setting, [nodes_index, clients_index]) in [(None, ["1", "3"]), (Some("0x7"), ["2", "1"])] {
        let (_rack, node_host, host) = two_hosts()?;
        let mut node_host = node_host.habit(Habit::Partitions(&[0x7fff, 0x8005, 0x8007]));
        if let Some(key) = setting {
            node_host = node_host.variable("FARKV_RDMA_PARTITION_KEY", key);
        }
        let host = host.habit(Habit::Partitions(&[0x7fff, 0x8007, 0, 0x8005]));
        let record = record_of_client(&host, &node_host.node()?)?;
        assert_eq!(record.values("partition", "pkey_index"), clients_index);
        assert_eq!(node_host.record()?.values("partition", "pkey_index"), nodes_index);
    }
    Ok(())
}

#[test]
#[ignore = "needs a guest"]
fn a_client_takes_the_nodes_service_level_and_mtu_unless_it_has_its_own() -> Result<()> {
    let (rack, node_host, host) = two_hosts()?;
    let node_host =
        node_host.variable("FARKV_RDMA_SERVICE_LEVEL", 3).variable("FARKV_RDMA_MTU", 2048);
    let node = node_host.node()?;
    let asked = |record: Record| ["sl", "path_mtu"].map(|it| record.values("connect", it));
    assert_eq!(asked(record_of_client(&host, &node)?), ["3", "2048"]);
    assert_eq!(asked(node_host.record()?), ["3", "2048"]);

    let host = Host::with(&rack.cards[1..2])?;
    let host = host.variable("FARKV_RDMA_SERVICE_LEVEL", 5).variable("FARKV_RDMA_MTU", 512);
    assert_eq!(asked(record_of_client(&host, &node)?), ["5", "512"]);
    Ok(())
}

#[test]
#[ignore = "needs a guest"]
fn a_setting_names_the_interface_or_the_gid() -> Result<()> {
    let (rack, ..) = two_hosts()?;
    let [_, second, third] = rack.cards;
    let node_host = Host::with(&rack.cards)?.variable("FARKV_RDMA_INTERFACE", second.interface());
    let node = node_host.node()?;
    let host = Host::with(&rack.cards)?.variable("FARKV_RDMA_INTERFACE", third.interface());
    assert_eq!(record_of_client(&host, &node)?.values("connect", "device"), third.device());
    assert_eq!(node_host.record()?.values("connect", "device"), second.device());

    let address = Ipv4Addr::new(198, 51, 100, 250);
    third.add_address(address)?;
    let index = || anyhow::Ok(third.gids()?.iter().position(|&it| it == address.to_ipv6_mapped()));
    eventually("the address has a GID", || Ok(index()?.is_some()))?;
    let index = index()?.context("the GID has gone")?.to_string();
    for setting in [address.to_string(), index.clone()] {
        let host = Host::with(&[third])?.variable("FARKV_RDMA_GID", setting);
        assert_eq!(record_of_client(&host, &node)?.values("connect", "sgid_index"), index);
    }
    Ok(())
}

#[test]
#[ignore = "needs a guest"]
fn a_gid_of_another_network_namespace_is_passed_over() -> Result<()> {
    let (_rack, node_host, host) = two_hosts()?;
    // Each is nearer to the other end's address than the host's own is.
    let node_host = node_host.habit(Habit::Neighbour(Ipv4Addr::new(198, 51, 100, 101)));
    let host = host.habit(Habit::Neighbour(Ipv4Addr::new(198, 51, 100, 51)));
    for record in [record_of_client(&host, &node_host.node()?)?, node_host.record()?] {
        let mut indexes = record.of("connect").map(|it| it.number("sgid_index"));
        assert!(indexes.all(|it| it != Host::NEIGHBOUR_GID_INDEX), "{record:?}");
    }
    Ok(())
}
