//! What two hosts tell each other to join a pair of queue pairs.
//!
//! The node's [`Offer`] comes with the session. For each lane the client sends a [`Request`], and
//! the node answers with its own [`Endpoint`].

use std::{fmt, net::Ipv6Addr};

use serde::{Deserialize, Serialize};

/// How packets to an address travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Network {
    /// Within one InfiniBand subnet.
    InfiniBand {
        /// The port's local identifier.
        lid: u16,
        /// Whether packets must carry a global header as well, as on a virtual function.
        global: bool,
    },
    /// In Ethernet frames, within one segment.
    RoceV1,
    /// In UDP datagrams.
    RoceV2,
    /// However the kernel's connection manager finds an IP address. iWARP has no other way.
    Managed,
}

/// One of a port's addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortAddress {
    /// The kind of network.
    pub network: Network,
    /// The global identifier. On RoCE it is an IPv6 address, or an IPv4 address mapped to one.
    pub gid: [u8; 16],
}

impl fmt::Display for PortAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let gid = Ipv6Addr::from(self.gid).to_canonical();
        match self.network {
            Network::InfiniBand { lid, .. } => write!(f, "InfiniBand {gid} LID {lid}"),
            Network::RoceV1 => write!(f, "RoCE v1 {gid}"),
            Network::RoceV2 => write!(f, "RoCE v2 {gid}"),
            Network::Managed => write!(f, "rdma_cm {gid}"),
        }
    }
}

/// What a port can do. A lane keeps to the lesser of its two ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// The most data in a packet: 256 to 4,096.
    pub mtu_bytes: u16,
    /// The most data in a READ or WRITE.
    pub message_bytes: u32,
    /// The most READs and atomics in flight on a queue pair.
    pub reads_in_flight: u8,
}

impl Limits {
    /// What both ends can do, unless that is too little for a lane.
    pub fn shared_with(self, other: Self) -> Option<Self> {
        let shared = Self {
            mtu_bytes: self.mtu_bytes.min(other.mtu_bytes),
            message_bytes: self.message_bytes.min(other.message_bytes) & !7,
            reads_in_flight: self.reads_in_flight.min(other.reads_in_flight),
        };
        let usable = matches!(shared.mtu_bytes, 256 | 512 | 1024 | 2048 | 4096)
            && shared.message_bytes >= 4096
            && shared.reads_in_flight > 0;
        usable.then_some(shared)
    }
}

/// Where the node's card has the region.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemoteRegion {
    /// The card's address for the first byte.
    pub base: u64,
    /// The size of the region.
    pub bytes: u64,
    /// It is registered in pieces of two to this power bytes.
    pub piece_bits: u8,
    /// The remote key of each piece.
    pub keys: Vec<u32>,
}

impl RemoteRegion {
    /// Whether every byte has an address and a key, and no word lies across two pieces.
    pub fn is_sound(&self) -> bool {
        (12..64).contains(&self.piece_bits)
            && self.base.is_multiple_of(8)
            && self.base.checked_add(self.bytes).is_some()
            && self.bytes.div_ceil(1 << self.piece_bits) == self.keys.len() as u64
    }
}

/// The port on which a node serves its region.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    /// The port's addresses, the best first.
    pub addresses: Vec<PortAddress>,
    /// What it can do.
    pub limits: Limits,
    /// The traffic class for clients that set none of their own.
    pub traffic_class: u8,
    /// The region.
    pub region: RemoteRegion,
    /// Whether the card does the atomics. If not, the node's CPU does, over TCP.
    pub has_atomics: bool,
}

/// The partition and the service level of a lane.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkClass {
    /// The partition key, without its membership bit. With none, each end uses its first.
    pub partition: Option<u16>,
    /// From 0 to 15.
    pub service_level: u8,
}

/// An [`Offer`], with what wire protocol 2 adds to it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Service {
    /// The port and the region.
    pub offer: Offer,
    /// For clients that set none of their own. None from a node that speaks only protocol 1.
    pub class: Option<LinkClass>,
    /// A page that nobody reads. A client WRITEs there to prove that full-sized packets arrive.
    pub sink: Option<RemoteRegion>,
}

impl From<Offer> for Service {
    fn from(offer: Offer) -> Self {
        Self { offer, class: None, sink: None }
    }
}

/// What a node's card is doing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CardState {
    /// The node has no card, or is not to use one.
    Absent,
    /// It has one that cannot serve, for this reason.
    Down(String),
    /// It serves.
    Up(Box<Service>),
}

/// One end of a lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    /// Its port.
    pub address: PortAddress,
    /// Its queue pair's number, in 24 bits.
    pub queue_pair: u32,
    /// The sequence number of its first packet, in 24 bits.
    pub first_packet: u32,
}

/// Where the node's connection manager waits for one lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rendezvous {
    /// Its port, at the address that was asked for.
    pub port: u16,
    /// What the request to connect must carry.
    pub secret: [u8; 16],
}

/// A client's request for a lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    /// The client's end.
    pub from: Endpoint,
    /// The one of the offered addresses that the client sends to.
    pub to: PortAddress,
    /// What the client keeps to.
    pub limits: Limits,
    /// The traffic class in both directions.
    pub traffic_class: u8,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_ports_share_the_lesser_of_each_limit_and_refuse_nonsense() {
        let ours = Limits { mtu_bytes: 4096, message_bytes: 1 << 30, reads_in_flight: 16 };
        let theirs = Limits { mtu_bytes: 1024, message_bytes: (1 << 23) + 3, reads_in_flight: 128 };
        let shared = Limits { mtu_bytes: 1024, message_bytes: 1 << 23, reads_in_flight: 16 };
        assert_eq!(ours.shared_with(theirs), Some(shared));
        assert_eq!(ours.shared_with(Limits { mtu_bytes: 1500, ..theirs }), None);
        assert_eq!(ours.shared_with(Limits { message_bytes: 0, ..theirs }), None);
        assert_eq!(ours.shared_with(Limits { reads_in_flight: 0, ..theirs }), None);
    }

    #[test]
    fn a_remote_region_is_sound_only_with_a_key_for_every_byte() {
        let region = RemoteRegion { base: 4096, bytes: 8200, piece_bits: 12, keys: vec![1, 2, 3] };
        assert!(region.is_sound());
        assert!(!RemoteRegion { keys: vec![1, 2], ..region.clone() }.is_sound());
        assert!(!RemoteRegion { piece_bits: 64, ..region.clone() }.is_sound());
        assert!(!RemoteRegion { base: u64::MAX - 7, ..region }.is_sound());
    }
}
