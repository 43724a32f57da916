//! Finds the ports of this host that could carry a lane, and says why the others cannot.

use std::{net::Ipv6Addr, sync::Arc};

use layouts::rdma::{Limits, LinkClass, Network, PortAddress};
use rdma_sys::{
    IBV_GID_TYPE_ROCE_V2, ibv_atomic_cap, ibv_gid_entry, ibv_port_attr, ibv_port_state,
};

use super::{
    Error,
    choice::{self, Gid, Port},
    device::Device,
    devices::Devices,
    verbs::{Manager, Path, host_addresses},
};
use crate::{GidChoice, RdmaSettings, fork::interface_index};

const LINK_LAYER_ETHERNET: u8 = 2;
const GLOBAL_HEADER_REQUIRED: u8 = 1;
/// What Soft-RoCE gives as its vendor, in older kernels and in newer.
const SOFTWARE_VENDORS: [u32; 2] = [0, 0xff_ffff];

/// Set in the partition key of a full member. Two limited members cannot talk to each other.
const FULL_MEMBER: u16 = 0x8000;

/// A usable port, as it was when it was found.
pub type OpenPort = Port<Arc<Device>>;

impl OpenPort {
    /// Whether both describe one port of one opening of a device.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.device, &other.device) && self.number == other.number
    }

    /// The first partition of which it is a full member.
    pub fn first_partition(&self) -> Option<u16> {
        let mut keys = self.device.context().partition_keys(self.number, self.partitions);
        keys.find(|it| it.1 > FULL_MEMBER).map(|it| it.1 & !FULL_MEMBER)
    }

    /// Where its table has a partition, as a full member if it can be one.
    pub fn partition_index(&self, partition: Option<u16>) -> Result<u16, Error> {
        let Some(key) = partition.map(|it| it & !FULL_MEMBER) else { return Ok(0) };
        let keys = || self.device.context().partition_keys(self.number, self.partitions);
        let find = |wanted| keys().find(|it| it.1 == wanted).map(|it| it.0);
        let missing = || Error::NoSuchPartition { port: self.name.clone(), key };
        find(key | FULL_MEMBER).or_else(|| find(key)).ok_or_else(missing)
    }

    /// The way from one of its GIDs to a peer that has these limits.
    pub fn path(
        &self,
        from: Gid,
        peer: Limits,
        traffic_class: u8,
        class: LinkClass,
    ) -> Result<Path, Error> {
        Ok(Path {
            port: self.number,
            from,
            limits: self.limits.shared_with(peer).ok_or(Error::Malformed("limit"))?,
            traffic_class,
            partition_index: self.partition_index(class.partition)?,
            service_level: Some(class.service_level)
                .filter(|&it| it < 16)
                .ok_or(Error::Malformed("service level"))?,
        })
    }
}

/// Every port, or why it cannot be used.
pub fn list(
    devices: &Devices,
    settings: &RdmaSettings,
) -> Result<Vec<Result<OpenPort, Error>>, Error> {
    let opened = devices.open(settings.device.as_deref())?;
    let own = host_addresses(settings.interface.as_deref());
    let ports = |device: Result<_, _>| {
        device
            .and_then(|it| of_device(&it, settings, &own))
            .unwrap_or_else(|error| vec![Err(error)])
    };
    Ok(opened.into_iter().flat_map(ports).collect())
}

/// The usable ports, of which there is at least one.
pub fn find(devices: &Devices, settings: &RdmaSettings) -> Result<Vec<OpenPort>, Error> {
    let (mut ports, mut reasons) = (Vec::new(), Vec::new());
    for port in list(devices, settings)? {
        match port {
            Ok(port) => ports.push(port),
            Err(reason) => reasons.push(reason),
        }
    }
    match reasons.len() {
        _ if !ports.is_empty() => Ok(ports),
        0 => Err(Error::NoDevice),
        1 => Err(reasons.remove(0)),
        _ => Err(Error::NoUsablePort(reasons)),
    }
}

fn of_device(
    device: &Arc<Device>,
    settings: &RdmaSettings,
    own: &[Ipv6Addr],
) -> Result<Vec<Result<OpenPort, Error>>, Error> {
    let (context, attributes) = (device.context(), &device.context().attributes);
    let reads_in_flight =
        attributes.max_qp_rd_atom.min(attributes.max_qp_init_rd_atom).clamp(0, 128) as u8;
    if reads_in_flight == 0 {
        return Err(Error::NoReliablePairs(context.name().into()));
    }
    let table =
        if settings.is_managed || context.is_iwarp() { None } else { Some(context.gids()?) };
    let describe = |number| {
        let (port, name) = (context.port(number)?, format!("{} port {number}", context.name()));
        if port.state != ibv_port_state::IBV_PORT_ACTIVE {
            return Err(Error::PortDown(name));
        }
        let gids = match &table {
            Some(table) => from_table(table, number, &port, settings),
            None => (Manager::addresses_of(context, number, own)?.into_iter())
                .map(|address| Gid { index: 0, address })
                .collect(),
        };
        let mtu_bytes = settings.mtu.unwrap_or(u16::MAX).min(128 << port.active_mtu.clamp(1, 5));
        let port = Port {
            device: device.clone(),
            gids: choose_gids(gids, &name, settings, own)?,
            name,
            number,
            limits: Limits { mtu_bytes, message_bytes: port.max_msg_sz, reads_in_flight },
            emulated: SOFTWARE_VENDORS.contains(&attributes.vendor_id),
            gigabits: gigabits(&port),
            has_atomics: attributes.atomic_cap != ibv_atomic_cap::IBV_ATOMIC_NONE,
            partitions: port.pkey_tbl_len,
        };
        port.partition_index(settings.partition_key).map(|_| port)
    };
    Ok((1..=attributes.phys_port_cnt).map(describe).collect())
}

fn from_table(
    table: &[ibv_gid_entry],
    number: u8,
    port: &ibv_port_attr,
    settings: &RdmaSettings,
) -> Vec<Gid> {
    let interface = settings.interface.as_deref().map(interface_index);
    let is_wanted = |entry: &&ibv_gid_entry| {
        entry.port_num == u32::from(number)
            && interface.is_none_or(|index| index == Some(entry.ndev_ifindex))
    };
    table.iter().filter(is_wanted).filter_map(|entry| gid(port, entry)).collect()
}

/// Those of a port's GIDs that may be used, of which there is at least one.
fn choose_gids(
    mut gids: Vec<Gid>,
    port: &str,
    settings: &RdmaSettings,
    own: &[Ipv6Addr],
) -> Result<Vec<Gid>, Error> {
    let wanted = match settings.gid {
        Some(GidChoice::Index(index)) => {
            gids.retain(|gid| gid.index == index);
            Some(format!("with index {index}"))
        }
        Some(GidChoice::Address(ip)) => {
            gids.retain(|gid| Ipv6Addr::from(gid.address.gid).to_canonical() == ip.to_canonical());
            Some(ip.to_string())
        }
        None => {
            choice::keep_own(&mut gids, own);
            None
        }
    };
    let interface = settings.interface.as_ref().map(|name| format!("on the interface {name:?}"));
    match Vec::from_iter(wanted.into_iter().chain(interface)).join(" ") {
        _ if !gids.is_empty() => Ok(gids),
        wanted if wanted.is_empty() => Err(Error::NoAddress(port.into())),
        wanted => Err(Error::NoSuchGid { port: port.into(), wanted }),
    }
}

fn gid(port: &ibv_port_attr, entry: &ibv_gid_entry) -> Option<Gid> {
    let network = match (port.link_layer, entry.gid_type) {
        (LINK_LAYER_ETHERNET, IBV_GID_TYPE_ROCE_V2) => Network::RoceV2,
        (LINK_LAYER_ETHERNET, _) => Network::RoceV1,
        _ => {
            Network::InfiniBand { lid: port.lid, global: port.flags & GLOBAL_HEADER_REQUIRED != 0 }
        }
    };
    // SAFETY: both forms of the union are 16 plain bytes.
    let address = PortAddress { network, gid: unsafe { entry.gid.raw } };
    Some(Gid { index: entry.gid_index.try_into().ok()?, address })
}

/// The link's rate, from the codes for its number of wires and the speed of each.
fn gigabits(port: &ibv_port_attr) -> u32 {
    let decode = |code: u8, values: &[u32]| values.get(code.trailing_zeros() as usize).copied();
    let wires = decode(port.active_width, &[1, 4, 8, 12, 2]);
    let speed = decode(port.active_speed, &[2, 4, 8, 10, 14, 25, 50, 100]);
    wires.unwrap_or(1) * speed.unwrap_or(1)
}
