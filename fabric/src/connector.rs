//! The client's end: one transport's state for a session, which opens its lanes.

use layouts::{
    Geometry,
    control::{Ticket, Welcome},
    lane::LaneRequest,
    rdma::CardState,
};

#[cfg(all(feature = "rdma", target_os = "linux"))]
use crate::rdma::{HeldDevices, RdmaConnector};
#[cfg(target_os = "linux")]
use crate::shm::ShmConnector;
use crate::{
    AnyLane, Areas, Deadline, RdmaSettings, Transport,
    any_lane::Kind,
    control::{OpenError, Peer, printable},
    settings::why_absent,
    tcp::TcpLane,
};

/// Why a transport cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ConnectError {
    /// The node does not offer it.
    #[error("the node does not serve {0}; its host cannot, or its --transport flag leaves it out")]
    NotServed(Transport),
    /// The node has a card that cannot serve for now.
    #[error("the node's card is not serving: {0}")]
    CardDown(String),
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

impl ConnectError {
    /// Why a node's card cannot be used, unless it can.
    pub fn of_card(card: &CardState) -> Option<Self> {
        match card {
            CardState::Absent => Some(Self::NotServed(Transport::Rdma)),
            CardState::Down(why) => Some(Self::CardDown(printable(why.clone()))),
            CardState::Up(_) => None,
        }
    }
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
    /// Whether the client can go on over `tcp`. Its lanes then give up a silent path sooner.
    pub has_fallback: bool,
    #[cfg(all(feature = "rdma", target_os = "linux"))]
    pub(crate) devices: HeldDevices,
}

impl CardOptions {
    /// With no areas yet.
    pub fn new(settings: RdmaSettings) -> Self {
        Self { settings, ..Self::default() }
    }

    /// Grows whenever a device that this client has looked for may have come, gone or changed.
    pub fn device_changes(&self) -> u64 {
        #[cfg(all(feature = "rdma", target_os = "linux"))]
        return self.devices.changes();
        #[cfg(not(all(feature = "rdma", target_os = "linux")))]
        0
    }
}

/// How a lane compares with one that its connector would open now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fitness {
    /// It is as good.
    Best,
    /// It works, and can be used until a better one is open.
    Inferior,
    /// Its path has failed, or is no longer to be used.
    Unfit,
}

/// What a connector knows of this host's cards.
#[derive(Clone, Copy, Debug, Default)]
pub struct CardSurvey {
    /// The ports that are known to reach the node.
    pub proven: usize,
    /// Those that might, the proven ones included.
    pub candidates: usize,
    /// Whether [`Connector::pin_areas`] has work to do.
    pub needs_pinning: bool,
}

#[derive(Debug)]
enum AnyConnector {
    #[cfg(all(feature = "rdma", target_os = "linux"))]
    Rdma(std::sync::Arc<RdmaConnector>),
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
        card: &CardOptions,
        deadline: &mut Deadline,
    ) -> Result<Self, ConnectError> {
        let (offers, ticket) = (&welcome.offers, welcome.ticket);
        let not_served = ConnectError::NotServed(transport);
        Ok(Self(match transport {
            Transport::Rdma if why_absent(transport).is_none() => {
                let service = Box::new(offers.rdma.clone().ok_or(not_served)?.into());
                return Self::over_cards(node, welcome, &CardState::Up(service), card, None);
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

    /// One for `rdma`, to the node's port as it is now. Cards that the session's `earlier` connector
    /// has proven need no proof again.
    #[cfg_attr(not(all(feature = "rdma", target_os = "linux")), expect(unused_variables))]
    pub fn over_cards(
        node: &Peer,
        welcome: &Welcome,
        nodes_card: &CardState,
        card: &CardOptions,
        earlier: Option<&Self>,
    ) -> Result<Self, ConnectError> {
        #[cfg(all(feature = "rdma", target_os = "linux"))]
        {
            let CardState::Up(service) = nodes_card else {
                return Err(ConnectError::of_card(nodes_card).expect("it is not up"));
            };
            let earlier = earlier.and_then(Self::cards).map(|it| &**it);
            Ok(Self(AnyConnector::Rdma(RdmaConnector::new(node, welcome, service, card, earlier)?)))
        }
        #[cfg(not(all(feature = "rdma", target_os = "linux")))]
        Err(ConnectError::Absent(why_absent(Transport::Rdma).unwrap_or_default().to_owned()))
    }

    #[cfg(all(feature = "rdma", target_os = "linux"))]
    fn cards(&self) -> Option<&std::sync::Arc<RdmaConnector>> {
        if let AnyConnector::Rdma(connector) = &self.0 { Some(connector) } else { None }
    }

    /// What it knows of this host's cards.
    pub fn survey(&self) -> CardSurvey {
        #[cfg(all(feature = "rdma", target_os = "linux"))]
        if let Some(cards) = self.cards() {
            let (proven, candidates) = cards.ports();
            return CardSurvey { proven, candidates, needs_pinning: cards.needs_pinning() };
        }
        CardSurvey::default()
    }

    /// What an operator should know of its paths, if anything.
    pub fn remark(&self) -> Option<String> {
        #[cfg(all(feature = "rdma", target_os = "linux"))]
        if let Some(cards) = self.cards() {
            return cards.remark();
        }
        None
    }

    /// Tries each card that has not been proven to reach the node. Fails if none does.
    pub fn prove_cards(&self, _deadline: &mut Deadline) -> Result<(), ConnectError> {
        #[cfg(all(feature = "rdma", target_os = "linux"))]
        self.cards().map(|it| it.prove_all(_deadline)).transpose()?;
        Ok(())
    }

    /// Readies its cards for direct copies to and from the area that holds `only`, or else all areas.
    pub fn pin_areas(&self, _only: Option<&[u8]>) -> Result<(), ConnectError> {
        #[cfg(all(feature = "rdma", target_os = "linux"))]
        self.cards().map(|it| it.pin_areas(_only)).transpose()?;
        Ok(())
    }

    /// Takes over a lane of the session, and says whether the calling thread should keep it.
    pub fn adopt(&self, lane: &mut AnyLane) -> Fitness {
        #[cfg(all(feature = "rdma", target_os = "linux"))]
        if let (Some(cards), Kind::Rdma(lane)) = (self.cards(), &mut lane.0) {
            return lane.follow(cards);
        }
        match lane.transport() {
            transport if transport == self.transport() => Fitness::Best,
            Transport::Rdma => Fitness::Unfit,
            _ => Fitness::Inferior,
        }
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
