//! Opens one session's queue pairs to the node's port, over a given way.

use std::{sync::Arc, time::Duration};

use layouts::{
    control::{Access, Opening, Ticket},
    lane::LaneRequest,
    rdma::{LinkClass, Network, PortAddress, Request, Service},
};

use super::{
    Error, RdmaLane,
    choice::Route,
    device::{CountedLane, Device},
    lane::{Remote, UnconnectedLane},
    ports::OpenPort,
    proof,
    verbs::Path,
};
use crate::{
    Deadline, RdmaSettings,
    control::{self, Peer},
    tcp::TcpLane,
};

/// A route, with all that a lane on it is set to.
#[derive(Clone, Debug)]
pub struct Way {
    pub port: Arc<OpenPort>,
    pub path: Path,
    pub to: PortAddress,
    class: LinkClass,
}

impl Way {
    pub fn device(&self) -> &Arc<Device> {
        &self.port.device
    }

    pub fn count_lane(&self) -> CountedLane {
        self.device().count_lane(self.port.number)
    }

    /// Whether a lane on one is as good as a lane on the other.
    pub fn is(&self, other: &Self) -> bool {
        self.port.is(&other.port) && (self.path, self.to) == (other.path, other.to)
    }

    /// Whether the other is this one, but perhaps for a lower MTU.
    pub fn allows(&self, other: &Self) -> bool {
        let mut lowered = self.clone();
        let mtu_bytes = &mut lowered.path.limits.mtu_bytes;
        *mtu_bytes = other.path.limits.mtu_bytes.min(*mtu_bytes);
        lowered.is(other)
    }
}

#[derive(Debug)]
pub struct Dialler {
    pub node: Peer,
    pub ticket: Ticket,
    pub access: Access,
    pub service: Service,
    pub settings: RdmaSettings,
    /// How long a lane's path may be silent.
    pub patience: Duration,
}

impl Dialler {
    /// The client's settings come before the node's.
    pub fn way(&self, port: &Arc<OpenPort>, route: Route) -> Result<Way, Error> {
        let (Service { offer, class, .. }, own) = (&self.service, &self.settings);
        let nodes = class.unwrap_or_default();
        // Two ports with no common choice may still share the first partition of their tables.
        let nodes_partition =
            || nodes.partition.filter(|&it| port.partition_index(Some(it)).is_ok());
        let class = LinkClass {
            partition: own.partition_key.or_else(nodes_partition),
            service_level: own.service_level.unwrap_or(nodes.service_level),
        };
        let traffic_class = own.traffic_class.unwrap_or(offer.traffic_class);
        let path = port.path(route.from, offer.limits, traffic_class, class)?;
        Ok(Way { port: port.clone(), path, to: route.to, class })
    }

    /// Whether the cards do the atomics of a lane on this way.
    fn swaps_on(&self, way: &Way) -> bool {
        self.access == Access::Write && self.service.offer.has_atomics && way.port.has_atomics
    }

    pub fn open(&self, way: &Way, deadline: &mut Deadline) -> Result<RdmaLane, Error> {
        let Path { limits, traffic_class, .. } = way.path;
        if way.device().context().is_gone() {
            return Err(Error::Removed(way.port.name.clone()));
        }
        let unconnected = UnconnectedLane::new(&way.device().domain, way.path)?;
        let request = Request { from: unconnected.endpoint(), to: way.to, limits, traffic_class };
        let request = match self.service.class {
            Some(_) => LaneRequest::RdmaOfClass(request, way.class),
            None => LaneRequest::Rdma(request),
        };
        let opening = Opening::Lane(self.ticket, request);
        let (setup_stream, remote) = match way.to.network {
            Network::Managed => control::open(&self.node, &opening, deadline)
                .map(|(it, at)| (it, Remote::Managed(way.to, at)))?,
            _ => control::open(&self.node, &opening, deadline)
                .map(|(it, end)| (it, Remote::End(end)))?,
        };
        let region = &self.service.offer.region;
        let mut lane =
            unconnected.join(remote, region, Some(setup_stream), self.patience, deadline)?;
        proof::reach(&mut lane, self.swaps_on(way), deadline).map(|()| lane)
    }

    /// Opens the first lane of a way, and lowers the way's MTU to what its path carries.
    pub fn prove(&self, way: &mut Way, deadline: &mut Deadline) -> Result<RdmaLane, Error> {
        let (mut lane, asked) = (self.open(way, deadline)?, way.path.limits.mtu_bytes);
        match proof::carry_full_packets(&mut lane, asked, self.service.sink.as_ref(), deadline) {
            Ok(()) => Ok(lane),
            Err((Error::NoPath { from, to, .. }, Some(mtu))) if deadline.remaining().is_some() => {
                tracing::warn!(
                    "the path from {from} to {to} drops large packets, so its MTU is {mtu} and not \
                     {asked}; raise the MTU of its switches, or set --rdma-mtu {mtu}"
                );
                way.path.limits.mtu_bytes = mtu;
                self.open(way, deadline)
            }
            Err((error, _)) => Err(error),
        }
    }

    /// The TCP lane for the atomics of a lane on this way, if it needs one.
    pub fn open_swaps(&self, way: &Way, deadline: &mut Deadline) -> Result<Option<TcpLane>, Error> {
        let is_needed = self.access == Access::Write && !self.swaps_on(way);
        let open = || TcpLane::open(&self.node, self.ticket, LaneRequest::Swaps, deadline);
        Ok(is_needed.then(open).transpose()?)
    }
}
