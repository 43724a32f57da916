//! Finds the ports of this host that could carry a lane, and says why the others cannot.

use std::sync::Arc;

use layouts::rdma::{Limits, Network, PortAddress};
use rdma_sys::{
    IBV_GID_TYPE_ROCE_V2, ibv_atomic_cap, ibv_device_attr, ibv_gid_entry, ibv_port_attr,
    ibv_port_state,
};

use super::{
    Error,
    choice::{Gid, Port},
    verbs::{Context, Domain, Manager},
};

const LINK_LAYER_ETHERNET: u8 = 2;
const GLOBAL_HEADER_REQUIRED: u8 = 1;
/// What Soft-RoCE gives as its vendor, in older kernels and in newer.
const SOFTWARE_VENDORS: [u32; 2] = [0, 0xff_ffff];

/// A usable port, with a protection domain on its device.
pub type OpenPort = Port<Arc<Domain>>;

/// Every port, or why it cannot be used. With `is_managed`, each has the addresses that iWARP would.
pub fn list(
    only_device: Option<&str>,
    is_managed: bool,
) -> Result<Vec<Result<OpenPort, Error>>, Error> {
    let ports = |context: Result<_, _>| {
        context.and_then(|it| of_device(it, is_managed)).unwrap_or_else(|error| vec![Err(error)])
    };
    Ok(Context::open_all(only_device)?.into_iter().flat_map(ports).collect())
}

/// The usable ports, of which there is at least one.
pub fn find(only_device: Option<&str>, is_managed: bool) -> Result<Vec<OpenPort>, Error> {
    let (mut ports, mut reasons) = (Vec::new(), Vec::new());
    for port in list(only_device, is_managed)? {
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
    context: Arc<Context>,
    is_managed: bool,
) -> Result<Vec<Result<OpenPort, Error>>, Error> {
    let device = context.attributes()?;
    let table = if is_managed || context.is_iwarp() { None } else { Some(context.gids()?) };
    let domain = Domain::new(context)?;
    Ok((1..=device.phys_port_cnt)
        .map(|number| describe(&domain, &device, table.as_deref(), number))
        .collect())
}

fn describe(
    domain: &Arc<Domain>,
    device: &ibv_device_attr,
    table: Option<&[ibv_gid_entry]>,
    number: u8,
) -> Result<OpenPort, Error> {
    let port = domain.context().port(number)?;
    let name = format!("{} port {number}", domain.context().name());
    if port.state != ibv_port_state::IBV_PORT_ACTIVE {
        return Err(Error::PortDown(name));
    }
    let gids: Vec<_> = match table {
        Some(table) => table
            .iter()
            .filter(|it| it.port_num == u32::from(number))
            .filter_map(|it| gid(&port, it))
            .collect(),
        None => Manager::addresses_of(domain.context(), number)?
            .into_iter()
            .map(|address| Gid { index: 0, address })
            .collect(),
    };
    if gids.is_empty() {
        return Err(Error::NoAddress(name));
    }
    Ok(Port {
        device: domain.clone(),
        name,
        number,
        gids,
        limits: Limits {
            mtu_bytes: 128 << port.active_mtu.clamp(1, 5),
            message_bytes: port.max_msg_sz,
            reads_in_flight: device.max_qp_rd_atom.min(device.max_qp_init_rd_atom).clamp(0, 128)
                as u8,
        },
        emulated: SOFTWARE_VENDORS.contains(&device.vendor_id),
        gigabits: gigabits(&port),
        has_atomics: device.atomic_cap != ibv_atomic_cap::IBV_ATOMIC_NONE && table.is_some(),
    })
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
