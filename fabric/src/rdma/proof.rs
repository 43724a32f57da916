//! Shows that a new lane works, before any call relies on it.

use std::time::Duration;

use layouts::{
    Address,
    rdma::RemoteRegion,
    region::{PROBE_ADDRESS, PROBE_VALUE},
};

use super::{Error, RdmaLane};
use crate::{Batch, Deadline};

/// How long a path may be silent before it is given up.
pub const PATIENCE: Duration = Duration::from_secs(1);
/// The same for a large packet, on a path that has just carried a smaller one. Giving up too soon
/// only costs a smaller MTU.
const LARGE_PACKET_PATIENCE: Duration = Duration::from_millis(400);

/// Proves that packets reach the node and, if the lane `swaps`, that its atomics work.
pub fn reach(lane: &mut RdmaLane, swaps: bool, deadline: &mut Deadline) -> Result<(), Error> {
    let mut probe = Batch::default();
    let found = if swaps { probe.cas(PROBE_ADDRESS, 0, 0) } else { probe.read(PROBE_ADDRESS, 8) };
    lane.probe(&mut probe, None, PATIENCE, deadline)?;
    match probe.word(found) {
        PROBE_VALUE => Ok(()),
        other => Err(Error::WrongProbe(other)),
    }
}

/// Sends ever larger packets, up to the lane's MTU. A port knows only its own MTU, and a switch with
/// a smaller one drops large packets silently. Without the node's `sink`, packets go only one way.
///
/// A failure finishes the lane, and comes with the largest size that had arrived, if any had.
pub fn carry_full_packets(
    lane: &mut RdmaLane,
    mtu_bytes: u16,
    sink: Option<&RemoteRegion>,
    deadline: &mut Deadline,
) -> Result<(), (Error, Option<u16>)> {
    let (mut probe, mut largest) = (Batch::default(), None);
    for bytes in [256, 512, 1024, 2048, 4096].into_iter().filter(|&it| it <= mtu_bytes) {
        let patience = if largest.is_some() { LARGE_PACKET_PATIENCE } else { PATIENCE };
        probe.clear();
        probe.read(Address(0), bytes.into());
        let mut result = lane.probe(&mut probe, None, patience, deadline);
        if result.is_ok() && sink.is_some() {
            probe.clear();
            probe.write(Address(0), bytes.into()).fill(0);
            result = lane.probe(&mut probe, sink, patience, deadline);
        }
        result.map_err(|error| (error, largest))?;
        largest = Some(bytes);
    }
    Ok(())
}
