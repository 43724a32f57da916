//! The client's end: one transport's state for a session, and the lanes that it opens.

use std::{future::ready, task::Poll};

use layouts::{
    Address, Geometry,
    control::{Ticket, Welcome},
    lane::LaneRequest,
};

#[cfg(all(feature = "rdma", target_os = "linux"))]
use crate::rdma::{ClientLane, RdmaConnector};
#[cfg(target_os = "linux")]
use crate::shm::{ShmConnector, ShmLane};
use crate::{
    Areas, Batch, Deadline, Direct, HazardPointers, Lane, LaneError, RdmaSettings, Transport,
    control::{OpenError, Peer},
    settings::why_absent,
    tcp::TcpLane,
};

/// Why a transport cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConnectError {
    /// The node does not offer it.
    #[error("the node does not serve {0}; its --transport flag lists what it serves")]
    NotServed(Transport),
    /// This program or this host has nothing of the kind.
    #[error("{0}")]
    Absent(String),
    /// It does not work as things are.
    #[error("{0}")]
    Unusable(String),
    /// The node could not be reached, or said no.
    #[error(transparent)]
    Open(#[from] OpenError),
}

/// Opens the lanes of one session over one transport.
#[derive(Debug)]
pub struct Connector(AnyConnector);

/// What a client has for a card.
#[derive(Clone, Debug, Default)]
pub struct CardOptions {
    /// Which to use, and how.
    pub settings: RdmaSettings,
    /// The memory that its lanes may reach directly.
    pub areas: Areas,
}

#[derive(Debug)]
enum AnyConnector {
    #[cfg(all(feature = "rdma", target_os = "linux"))]
    Rdma(Box<RdmaConnector>),
    #[cfg(target_os = "linux")]
    Shm(ShmConnector),
    Tcp(Peer, Ticket),
}

impl Connector {
    /// Sets up what the session's lanes share. For `shm` that is the mapping, which is taken over
    /// from any connector or lane to the same node that this process still has.
    #[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
    pub fn new(
        node: &Peer,
        welcome: &Welcome,
        geometry: Geometry,
        transport: Transport,
        _card: &CardOptions,
        deadline: &mut Deadline,
    ) -> Result<Self, ConnectError> {
        let (offers, ticket) = (&welcome.offers, welcome.ticket);
        let not_served = ConnectError::NotServed(transport);
        Ok(Self(match transport {
            #[cfg(all(feature = "rdma", target_os = "linux"))]
            Transport::Rdma => {
                let offer = offers.rdma.as_ref().ok_or(not_served)?;
                AnyConnector::Rdma(Box::new(RdmaConnector::new(
                    node,
                    welcome,
                    offer,
                    &_card.settings,
                    _card.areas.for_new_session(),
                )?))
            }
            #[cfg(target_os = "linux")]
            Transport::Shm => {
                let socket = offers.shm.as_deref().ok_or(not_served)?;
                AnyConnector::Shm(ShmConnector::new(node, socket, welcome, geometry, deadline)?)
            }
            Transport::Tcp if offers.tcp => AnyConnector::Tcp(node.clone(), ticket),
            other => {
                return Err(why_absent(other)
                    .map_or(not_served, |why| ConnectError::Absent(why.to_owned())));
            }
        }))
    }

    /// Opens one more lane. It does not depend on the connector staying alive.
    pub fn open(&self, deadline: &mut Deadline) -> Result<AnyLane, ConnectError> {
        Ok(AnyLane(match &self.0 {
            #[cfg(all(feature = "rdma", target_os = "linux"))]
            AnyConnector::Rdma(connector) => Kind::Rdma(Box::new(connector.open(deadline)?)),
            #[cfg(target_os = "linux")]
            AnyConnector::Shm(connector) => Kind::Shm(connector.open(deadline)?),
            AnyConnector::Tcp(node, ticket) => {
                Kind::Tcp(TcpLane::open(node, *ticket, LaneRequest::Tcp, deadline)?)
            }
        }))
    }

    /// The transport of its lanes.
    pub fn transport(&self) -> Transport {
        match self.0 {
            #[cfg(all(feature = "rdma", target_os = "linux"))]
            AnyConnector::Rdma(_) => Transport::Rdma,
            #[cfg(target_os = "linux")]
            AnyConnector::Shm(_) => Transport::Shm,
            AnyConnector::Tcp(..) => Transport::Tcp,
        }
    }
}

/// A lane over any transport. Its [`Lane`] calls block, and return futures that are ready.
///
/// It adds only the choice of transport at run time, by a `match` and with no virtual call.
#[derive(Debug)]
pub struct AnyLane(Kind);

#[derive(Debug)]
#[repr(u8)]
enum Kind {
    #[cfg(all(feature = "rdma", target_os = "linux"))]
    Rdma(Box<ClientLane>),
    #[cfg(target_os = "linux")]
    Shm(ShmLane),
    Tcp(TcpLane),
}

impl AnyLane {
    /// Whether it has failed because its card could not reach the node's.
    pub fn has_lost_path(&self) -> bool {
        #[cfg(all(feature = "rdma", target_os = "linux"))]
        if let Kind::Rdma(lane) = &self.0 {
            return lane.card.has_lost_path;
        }
        false
    }

    /// Like [`Lane::run`], but where it can, it leaves the batch in flight for [`Self::resume`].
    pub fn post(
        &mut self,
        batch: &mut Batch,
        deadline: &mut Deadline,
    ) -> Poll<Result<(), LaneError>> {
        let posted = match &mut self.0 {
            #[cfg(target_os = "linux")]
            Kind::Shm(_) => None,
            #[cfg(all(feature = "rdma", target_os = "linux"))]
            Kind::Rdma(lane) => lane.post(batch),
            Kind::Tcp(lane) => Some(lane.post(batch)),
        };
        match posted {
            Some(Err(LaneError::TimedOut)) => Poll::Pending,
            Some(result) => Poll::Ready(result),
            None => Poll::Ready(self.run_now(batch, deadline)),
        }
    }

    /// Waits for the batch that was posted, which must not have been touched since. After
    /// [`LaneError::TimedOut`] it can be resumed again, or settled.
    pub fn resume(&mut self, batch: &mut Batch, deadline: &mut Deadline) -> Result<(), LaneError> {
        match &mut self.0 {
            #[cfg(target_os = "linux")]
            Kind::Shm(_) => Ok(()),
            #[cfg(all(feature = "rdma", target_os = "linux"))]
            Kind::Rdma(lane) => lane.card.resume(batch, deadline),
            Kind::Tcp(lane) => lane.resume(batch, deadline),
        }
    }

    #[inline(always)]
    fn run_now(&mut self, batch: &mut Batch, deadline: &mut Deadline) -> Result<(), LaneError> {
        match &mut self.0 {
            #[cfg(target_os = "linux")]
            Kind::Shm(lane) => lane.run(batch),
            #[cfg(all(feature = "rdma", target_os = "linux"))]
            Kind::Rdma(lane) => lane.run(batch, deadline),
            Kind::Tcp(lane) => lane.run(batch, deadline),
        }
    }

    /// Readies the card, if there is one, for direct copies to and from an area's bytes.
    pub fn register(&self, _bytes: &[u8]) -> Result<(), ConnectError> {
        #[cfg(all(feature = "rdma", target_os = "linux"))]
        if let Kind::Rdma(lane) = &self.0 {
            lane.card.register(&lane.areas, _bytes).transpose()?;
        }
        Ok(())
    }
}

impl Lane for AnyLane {
    #[inline(always)]
    fn mapping(&self) -> Option<&HazardPointers> {
        #[cfg(target_os = "linux")]
        if let Kind::Shm(lane) = &self.0 {
            return Some(lane.hazards()).filter(|it| !it.region().flushes());
        }
        None
    }

    #[inline(always)]
    fn run(
        &mut self,
        batch: &mut Batch,
        deadline: &mut Deadline,
    ) -> impl Future<Output = Result<(), LaneError>> {
        ready(self.run_now(batch, deadline))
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
                // What is done meanwhile then finds the bytes in the CPU's cache.
                let is_write = matches!(direct, Direct::Write(_));
                (!is_write).then(&mut *meanwhile);
                let result = lane.run_direct(address, direct);
                is_write.then(meanwhile);
                Some(result)
            }
            #[cfg(all(feature = "rdma", target_os = "linux"))]
            Kind::Rdma(lane) => {
                lane.card.run_direct(address, direct, &lane.areas, meanwhile, deadline)
            }
            Kind::Tcp(_) => None,
        }
    }

    fn settle(&mut self, deadline: &mut Deadline) -> impl Future<Output = Result<(), LaneError>> {
        ready(match &mut self.0 {
            #[cfg(target_os = "linux")]
            Kind::Shm(_) => Ok(()),
            #[cfg(all(feature = "rdma", target_os = "linux"))]
            Kind::Rdma(lane) => lane.settle(deadline),
            Kind::Tcp(lane) => lane.settle(deadline),
        })
    }
}
