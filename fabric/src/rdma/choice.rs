//! Chooses among devices, ports and GIDs, so that nobody has to.
//!
//! The node serves on one port, since only one card may do the atomics, and offers all of that
//! port's addresses. The client ranks the ways to reach it and tries the best few from each port.

use std::{
    cmp::Reverse,
    net::{IpAddr, Ipv6Addr},
};

use layouts::rdma::{Limits, Network, PortAddress};

/// The most addresses that a node offers, and that a client looks at.
const MAX_ADDRESSES: usize = 64;
/// The most routes worth trying from one port. One that leads nowhere takes half a second to say so.
pub const MAX_ROUTES: usize = 4;

/// An entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gid {
    pub index: u8,
    pub address: PortAddress,
}

/// An active port.
#[derive(Clone, Debug)]
pub struct Port<Device> {
    pub device: Device,
    pub name: String,
    pub number: u8,
    pub gids: Vec<Gid>,
    pub limits: Limits,
    pub emulated: bool,
    pub gigabits: u32,
    pub has_atomics: bool,
    /// The length of its table of partition keys.
    pub partitions: u16,
}

impl<Device> Port<Device> {
    pub fn is_configured(&self) -> bool {
        self.gids.iter().any(|gid| Kind::of(gid.address).is_configured())
    }
}

/// A way to reach the node.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    /// Which of the client's ports.
    pub port: usize,
    pub from: Gid,
    pub to: PortAddress,
}

/// Only addresses of one kind can talk to each other. The better kinds come later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    RoceV1 { ipv4: bool },
    LinkLocal { ipv4: bool },
    Managed { ipv4: bool },
    Routable { ipv4: bool },
    InfiniBand { subnet: u64 },
}

impl Kind {
    fn of(address: PortAddress) -> Self {
        let (ipv4, link_local) = match ip(address) {
            IpAddr::V4(ip) => (true, ip.is_link_local()),
            IpAddr::V6(ip) => (false, ip.is_unicast_link_local()),
        };
        match address.network {
            Network::InfiniBand { .. } => Self::InfiniBand { subnet: (bits(address) >> 64) as u64 },
            Network::Managed => Self::Managed { ipv4 },
            Network::RoceV1 => Self::RoceV1 { ipv4 },
            Network::RoceV2 if link_local => Self::LinkLocal { ipv4 },
            Network::RoceV2 => Self::Routable { ipv4 },
        }
    }

    /// Whether somebody has set the port up for use, as opposed to its merely having a link.
    fn is_configured(self) -> bool {
        matches!(self, Self::Managed { .. } | Self::Routable { .. } | Self::InfiniBand { .. })
    }
}

fn ip(address: PortAddress) -> IpAddr {
    Ipv6Addr::from(address.gid).to_canonical()
}

fn bits(address: PortAddress) -> u128 {
    u128::from_be_bytes(address.gid)
}

/// Whether packets can go from one address to the other, as far as the two tell.
pub fn compatible(one: PortAddress, other: PortAddress) -> bool {
    Kind::of(one) == Kind::of(other)
}

/// The first few, for a message.
pub fn list<'a>(addresses: impl IntoIterator<Item = &'a PortAddress>) -> String {
    addresses.into_iter().take(8).map(PortAddress::to_string).collect::<Vec<_>>().join(", ")
}

/// Leaves out the GIDs of other network namespaces, which the kernel lists too. A container that
/// has no address on the port keeps them all, since it can only be meant to use its host's.
pub fn keep_own(gids: &mut Vec<Gid>, own: &[Ipv6Addr]) {
    let is_own = |gid: &Gid| own.contains(&gid.address.gid.into());
    if gids.iter().any(is_own) {
        gids.retain(|gid| is_own(gid) || Ipv6Addr::from(gid.address.gid).is_unicast_link_local());
    }
}

/// The port for a node, with its GIDs in order of merit.
pub fn node_port<Device>(ports: impl IntoIterator<Item = Port<Device>>) -> Option<Port<Device>> {
    let mut port = ports.into_iter().min_by_key(|port| {
        Reverse((!port.emulated, port.is_configured(), port.has_atomics, port.gigabits))
    })?;
    port.gids.sort_by_key(|gid| Reverse(Kind::of(gid.address)));
    port.gids.truncate(MAX_ADDRESSES);
    Some(port)
}

/// The routes to try, the best first. `node` is where the control connection went.
pub fn routes<Device>(ports: &[Port<Device>], offered: &[PortAddress], node: IpAddr) -> Vec<Route> {
    let mut all = Vec::new();
    for (number, port) in ports.iter().enumerate() {
        for &from in &port.gids {
            let targets = offered.iter().take(MAX_ADDRESSES).copied();
            let reachable = targets.filter(|&to| compatible(from.address, to));
            all.extend(reachable.map(|to| Route { port: number, from, to }));
        }
    }
    all.sort_by_key(|&Route { port, from, to }| {
        let (port, kind) = (&ports[port], Kind::of(to));
        // Addresses that agree for longer are likelier to share a subnet. Past the subnet, an
        // InfiniBand or link-local address is a serial number, and says nothing.
        let agreement = match kind {
            Kind::Managed { .. } | Kind::Routable { .. } => {
                (bits(from.address) ^ bits(to)).leading_zeros()
            }
            _ => 0,
        };
        let known_to_work = kind.is_configured() && ip(to) == node.to_canonical();
        let same_port = from.address == to;
        Reverse((known_to_work, kind, same_port, !port.emulated, agreement, port.gigabits))
    });

    // Another port or another kind is a better second try than a neighbour of the first address.
    let (mut best, mut rest) = (Vec::<Route>::new(), Vec::new());
    for route in all {
        let alike = |other: &Route| other.port == route.port && compatible(other.to, route.to);
        if best.iter().any(alike) { rest.push(route) } else { best.push(route) }
    }
    let mut counts = vec![0; ports.len()];
    let is_among_first = |route: &Route| {
        counts[route.port] += 1;
        counts[route.port] <= MAX_ROUTES
    };
    best.into_iter().chain(rest).filter(is_among_first).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOOPBACK: &str = "127.0.0.1";

    /// Parses `v1 IP`, `v2 IP` or `ib GID`.
    fn address(text: &str) -> PortAddress {
        let (network, ip) = text.split_once(' ').unwrap();
        let network = match network {
            "v1" => Network::RoceV1,
            "v2" => Network::RoceV2,
            _ => Network::InfiniBand { lid: 7, global: false },
        };
        let gid = match ip.parse().unwrap() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        PortAddress { network, gid: gid.octets() }
    }

    fn port(name: &str, gigabits: u32, table: &[&str]) -> Port<()> {
        let gids = (0..).zip(table).map(|(index, text)| Gid { index, address: address(text) });
        Port {
            device: (),
            name: name.into(),
            number: 1,
            gids: gids.collect(),
            limits: Limits { mtu_bytes: 1024, message_bytes: 1 << 30, reads_in_flight: 16 },
            emulated: name.starts_with("rxe"),
            gigabits,
            has_atomics: true,
            partitions: 1,
        }
    }

    /// Each route as the port's name, the local GID's index, and the place of the node's address.
    fn tried(ports: &[Port<()>], offered: &[&str], node: &str) -> Vec<String> {
        let offered: Vec<_> = offered.iter().map(|text| address(text)).collect();
        let describe = |route: Route| {
            let to = offered.iter().position(|&address| address == route.to).unwrap();
            format!("{}:{}>{to}", ports[route.port].name, route.from.index)
        };
        routes(ports, &offered, node.parse().unwrap()).into_iter().map(describe).collect()
    }

    #[test]
    fn a_node_takes_the_fastest_configured_card() {
        let chosen = |count| {
            let mut ports = vec![
                port("rxe0", 400, &["v2 192.0.2.1"]),
                port("bare", 200, &["v1 fe80::1", "v2 fe80::1"]),
                port("slow", 25, &["v2 fe80::2", "v2 198.51.100.1"]),
                port("fast", 100, &["ib fe80::3"]),
                port("twin", 100, &["ib fe80::4"]),
            ];
            ports.truncate(count);
            node_port(ports).unwrap().name
        };
        assert_eq!([1, 2, 3, 4, 5].map(chosen), ["rxe0", "bare", "slow", "fast", "fast"]);
    }

    #[test]
    fn a_node_offers_routable_v2_addresses_first() {
        let table = ["v1 fe80::1", "v2 fe80::1", "v1 192.0.2.1", "v2 192.0.2.1", "v2 2001:db8::1"];
        let port = node_port(vec![port("a", 100, &table)]).unwrap();
        assert_eq!(port.gids.iter().map(|gid| gid.index).collect::<Vec<_>>(), [3, 4, 1, 2, 0]);
    }

    #[test]
    fn a_client_tries_v2_before_link_local_before_v1() {
        let ports = [port("a", 100, &["v1 fe80::2", "v2 fe80::2", "v2 192.0.2.2"])];
        let offered = ["v2 192.0.2.1", "v2 fe80::1", "v1 fe80::1"];
        assert_eq!(tried(&ports, &offered, LOOPBACK), ["a:2>0", "a:1>1", "a:0>2"]);
    }

    #[test]
    fn a_client_takes_the_card_in_the_nodes_subnet() {
        let ports = [
            port("far", 400, &["v2 203.0.113.2"]),
            port("near", 100, &["v2 198.51.100.2", "v2 192.0.2.2"]),
        ];
        let expected = ["near:1>0", "far:0>0", "near:0>0"];
        assert_eq!(tried(&ports, &["v2 192.0.2.1"], LOOPBACK), expected);
    }

    #[test]
    fn a_client_prefers_the_address_that_its_control_connection_reached() {
        let ports = [port("a", 100, &["v2 192.0.2.2", "v2 2001:db8::2"])];
        let offered = ["v2 192.0.2.1", "v2 2001:db8::1"];
        assert_eq!(tried(&ports, &offered, "2001:db8::1"), ["a:1>1", "a:0>0"]);
    }

    #[test]
    fn a_client_on_the_nodes_host_uses_the_nodes_port() {
        let ports = [port("other", 400, &["ib fe80::2"]), port("same", 100, &["ib fe80::1"])];
        assert_eq!(tried(&ports, &["ib fe80::1"], LOOPBACK), ["same:0>0", "other:0>0"]);
    }

    #[test]
    fn networks_and_address_families_are_never_mixed() {
        let ports = [
            port("roce", 100, &["v2 fe80::2", "v2 2001:db8::2"]),
            port("ib", 100, &["ib fec0::2"]),
        ];
        assert!(tried(&ports, &["v2 192.0.2.1", "v1 fe80::1", "ib fe80::1"], LOOPBACK).is_empty());
        assert_eq!(tried(&ports, &["ib fec0::1"], LOOPBACK), ["ib:0>0"]);
    }

    #[test]
    fn every_port_is_tried_but_only_a_few_routes_from_each() {
        let table = ["v2 192.0.2.2", "v2 192.0.2.3", "v2 192.0.2.4"];
        let ports: Vec<_> = (0..8).map(|_| port("a", 100, &table)).collect();
        let offered = ["v2 192.0.2.1", "v2 198.51.100.1"];
        assert_eq!(tried(&ports, &offered, LOOPBACK).len(), 8 * MAX_ROUTES);
    }

    #[test]
    fn a_neighbours_address_is_used_only_where_there_is_no_other() {
        let kept = |own: &str| {
            let mut gids = port("a", 100, &["v2 fe80::2", "v2 192.0.2.7", "v2 192.0.2.8"]).gids;
            keep_own(&mut gids, &[own.parse().unwrap()]);
            Vec::from_iter(gids.iter().map(|it| it.index))
        };
        assert_eq!(kept("::ffff:192.0.2.8"), [0, 2]);
        assert_eq!(kept("::ffff:203.0.113.1"), [0, 1, 2]);
    }
}
