//! The client's end: one transport's state for a session, and the lanes that it opens.

use std::{future::ready, net::SocketAddr};

use layouts::{
    Address, Geometry,
    control::{Ticket, Welcome},
};

#[cfg(all(feature = "rdma", target_os = "linux"))]
use crate::rdma::{RdmaConnector, RdmaLane};
#[cfg(target_os = "linux")]
use crate::shm::{ShmConnector, ShmLane};
use crate::{
    Areas, Batch, Deadline, Direct, Lane, LaneError, Marks, Transport, control::OpenError,
    tcp::TcpLane,
};

/// Why a transport cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConnectError {
    /// The node does not offer it.
    #[error("the node does not serve {0}; its --transport flag lists what it serves")]
    NotServed(Transport),
    /// It cannot work from this program or this host.
    #[error("{0}")]
    Unusable(String),
    /// The node could not be reached, or said no.
    #[error(transparent)]
    Open(#[from] OpenError),
}

/// Opens the lanes of one session over one transport.
#[derive(Debug)]
pub struct Connector(
    Way,
    #[cfg_attr(not(all(feature = "rdma", target_os = "linux")), expect(dead_code))] Areas,
);

#[derive(Debug)]
enum Way {
    #[cfg(all(feature = "rdma", target_os = "linux"))]
    Rdma(Box<RdmaConnector>),
    #[cfg(target_os = "linux")]
    Shm(ShmConnector),
    Tcp(SocketAddr, Ticket),
}

impl Connector {
    /// Sets up what the session's lanes share. For `shm` that is the mapping, which is taken over
    /// from any connector or lane to the same node that this process still has.
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub fn new(
        node: SocketAddr,
        welcome: &Welcome,
        geometry: Geometry,
        transport: Transport,
        deadline: &mut Deadline,
    ) -> Result<Self, ConnectError> {
        let (offers, ticket) = (&welcome.offers, welcome.ticket);
        let not_served = ConnectError::NotServed(transport);
        Ok(Self(
            match transport {
                #[cfg(all(feature = "rdma", target_os = "linux"))]
                Transport::Rdma => {
                    let offer = offers.rdma.as_ref().ok_or(not_served)?;
                    Way::Rdma(Box::new(RdmaConnector::new(node, ticket, offer)?))
                }
                #[cfg(target_os = "linux")]
                Transport::Shm => {
                    let socket = offers.shm.as_deref().ok_or(not_served)?;
                    Way::Shm(ShmConnector::new(
                        socket,
                        ticket,
                        geometry,
                        welcome.admission.flushes,
                        deadline,
                    )?)
                }
                Transport::Tcp if offers.tcp => Way::Tcp(node, ticket),
                Transport::Tcp => return Err(not_served),
                #[cfg(not(all(feature = "rdma", target_os = "linux")))]
                absent => return Err(ConnectError::Unusable(absent.why_absent().to_owned())),
            },
            Areas::default(),
        ))
    }

    /// Lets its lanes reach these areas, where their transport needs that.
    pub fn with_areas(self, areas: Areas) -> Self {
        Self(self.0, areas)
    }

    /// Opens one more lane. It does not depend on the connector staying alive.
    pub fn open(&self, deadline: &mut Deadline) -> Result<AnyLane, ConnectError> {
        Ok(AnyLane(match &self.0 {
            #[cfg(all(feature = "rdma", target_os = "linux"))]
            Way::Rdma(connector) => Kind::Rdma(Box::new(connector.open(deadline)?), self.1.clone()),
            #[cfg(target_os = "linux")]
            Way::Shm(connector) => Kind::Shm(connector.open(deadline)?),
            Way::Tcp(node, ticket) => Kind::Tcp(TcpLane::open(*node, *ticket, deadline)?),
        }))
    }

    /// The transport of its lanes.
    pub fn transport(&self) -> Transport {
        match self.0 {
            #[cfg(all(feature = "rdma", target_os = "linux"))]
            Way::Rdma(_) => Transport::Rdma,
            #[cfg(target_os = "linux")]
            Way::Shm(_) => Transport::Shm,
            Way::Tcp(..) => Transport::Tcp,
        }
    }
}

/// A lane over any transport. Its calls do their work at once, and return futures that are ready.
#[derive(Debug)]
pub struct AnyLane(Kind);

#[derive(Debug)]
#[repr(u8)]
enum Kind {
    #[cfg(all(feature = "rdma", target_os = "linux"))]
    Rdma(Box<RdmaLane>, Areas),
    #[cfg(target_os = "linux")]
    Shm(ShmLane),
    Tcp(TcpLane),
}

impl AnyLane {
    /// Readies the card, if there is one, for direct copies to and from an area's bytes.
    pub fn register(&self, _bytes: &[u8]) -> Result<(), ConnectError> {
        #[cfg(all(feature = "rdma", target_os = "linux"))]
        if let Kind::Rdma(lane, areas) = &self.0 {
            lane.register(areas, _bytes).transpose()?;
        }
        Ok(())
    }
}

impl Lane for AnyLane {
    #[inline(always)]
    fn mapping(&self) -> Option<&Marks> {
        #[cfg(target_os = "linux")]
        if let Kind::Shm(lane) = &self.0 {
            return Some(lane.marks()).filter(|it| !it.region().flushes());
        }
        None
    }

    #[inline(always)]
    fn run(
        &mut self,
        batch: &mut Batch,
        deadline: &mut Deadline,
    ) -> impl Future<Output = Result<(), LaneError>> {
        ready(match &mut self.0 {
            #[cfg(target_os = "linux")]
            Kind::Shm(lane) => lane.run(batch),
            #[cfg(all(feature = "rdma", target_os = "linux"))]
            Kind::Rdma(lane, _) => lane.run(batch, deadline),
            Kind::Tcp(lane) => lane.run(batch, deadline),
        })
    }

    #[cfg_attr(not(all(feature = "rdma", target_os = "linux")), expect(unused_variables))]
    fn run_direct(
        &mut self,
        address: Address,
        direct: Direct<'_, '_>,
        meanwhile: &mut dyn FnMut(),
        deadline: &mut Deadline,
    ) -> Option<Result<(), LaneError>> {
        match &mut self.0 {
            #[cfg(target_os = "linux")]
            Kind::Shm(lane) => {
                meanwhile();
                Some(lane.run_direct(address, direct))
            }
            #[cfg(all(feature = "rdma", target_os = "linux"))]
            Kind::Rdma(lane, areas) => lane.run_direct(address, direct, areas, meanwhile, deadline),
            Kind::Tcp(_) => None,
        }
    }

    fn settle(&mut self, deadline: &mut Deadline) -> impl Future<Output = Result<(), LaneError>> {
        ready(match &mut self.0 {
            #[cfg(target_os = "linux")]
            Kind::Shm(_) => Ok(()),
            #[cfg(all(feature = "rdma", target_os = "linux"))]
            Kind::Rdma(lane, _) => lane.settle(deadline),
            Kind::Tcp(lane) => lane.settle(deadline),
        })
    }
}
