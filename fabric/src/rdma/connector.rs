//! The client's end of a session: finds a route to the node's port, and opens lanes over it.

use std::{sync::OnceLock, time::Duration};

use layouts::{
    control::{Access, Opening, Ticket, Welcome},
    lane::LaneRequest,
    rdma::{Network, Offer, Request},
};

use super::{
    ClientLane, Error,
    choice::{self, Route, list},
    lane::{Remote, UnconnectedLane},
    ports::{self, OpenPort},
    verbs::Path,
};
use crate::{
    Areas, Deadline, RdmaSettings,
    control::{self, Peer},
    tcp::TcpLane,
};

/// Opens the RDMA lanes of one session.
#[derive(Debug)]
pub struct RdmaConnector {
    node: Peer,
    ticket: Ticket,
    access: Access,
    areas: Areas,
    offer: Offer,
    traffic_class: u8,
    ports: Vec<OpenPort>,
    /// The best first, and never none.
    routes: Vec<Route>,
    proven: OnceLock<Route>,
}

impl RdmaConnector {
    /// Looks for ports that might reach the offered one. Only opening a lane shows that one does.
    pub fn new(
        node: &Peer,
        welcome: &Welcome,
        offer: &Offer,
        settings: &RdmaSettings,
        areas: Areas,
    ) -> Result<Self, Error> {
        if !offer.region.is_sound() {
            return Err(Error::Malformed("region"));
        }
        let settings = settings.or_environment()?;
        let is_managed = offer.addresses.iter().any(|it| it.network == Network::Managed);
        let ports = ports::find(settings.device.as_deref(), is_managed)?;
        let routes = choice::routes(&ports, &offer.addresses, node.ip());
        if routes.is_empty() {
            let ours = ports.iter().flat_map(|port| &port.gids).map(|gid| &gid.address);
            return Err(Error::NoCommonNetwork {
                ours: list(ours),
                theirs: list(&offer.addresses),
            });
        }
        let traffic_class = settings.traffic_class.unwrap_or(offer.traffic_class);
        let (node, offer, ticket, access) =
            (node.clone(), offer.clone(), welcome.ticket, welcome.admission.access);
        Ok(Self {
            node,
            ticket,
            access,
            areas,
            offer,
            traffic_class,
            ports,
            routes,
            proven: OnceLock::new(),
        })
    }

    /// Opens a lane. The first tries each route until one works; later ones take that route.
    pub fn open(&self, deadline: &mut Deadline) -> Result<ClientLane, Error> {
        if let Some(&route) = self.proven.get() {
            return self.open_over(route, deadline);
        }
        let mut best_failure = None;
        for (tried, &route) in self.routes.iter().enumerate() {
            // A route that leads nowhere must leave time for the next.
            let share = if tried + 1 == self.routes.len() { 1 } else { 2 };
            let time = deadline.remaining().unwrap_or(Duration::ZERO) / share;
            let (port, from, to) = (&self.ports[route.port].name, route.from.address, route.to);
            match self.open_over(route, &mut Deadline::after(time)) {
                Ok(lane) => {
                    tracing::debug!(port, %from, %to, "found an RDMA route");
                    self.proven.get_or_init(|| route);
                    return Ok(lane);
                }
                Err(error) => {
                    tracing::debug!(port, %from, %to, %error, "an RDMA route does not work");
                    best_failure.get_or_insert(error);
                }
            }
        }
        Err(best_failure.expect("there is a route"))
    }

    fn open_over(&self, route: Route, deadline: &mut Deadline) -> Result<ClientLane, Error> {
        let (port, traffic_class) = (&self.ports[route.port], self.traffic_class);
        let limits = port.limits.shared_with(self.offer.limits).ok_or(Error::Malformed("limit"))?;
        let path = Path { port: port.number, from: route.from, limits, traffic_class };
        let unconnected = UnconnectedLane::new(&port.device, path)?;
        let request = Request { from: unconnected.endpoint(), to: route.to, limits, traffic_class };
        let opening = Opening::Lane(self.ticket, LaneRequest::Rdma(request));
        let (setup_stream, remote) = match route.to.network {
            Network::Managed => control::open(&self.node, &opening, deadline)
                .map(|(it, at)| (it, Remote::Managed(route.to, at)))?,
            _ => control::open(&self.node, &opening, deadline)
                .map(|(it, end)| (it, Remote::End(end)))?,
        };
        let (writes, has_atomics) =
            (self.access == Access::Write, self.offer.has_atomics && port.has_atomics);
        let card = unconnected.join(
            remote,
            &self.offer.region,
            writes && has_atomics,
            Some(setup_stream),
            deadline,
        )?;
        let swaps = (writes && !has_atomics)
            .then(|| TcpLane::open(&self.node, self.ticket, LaneRequest::Swaps, deadline));
        Ok(ClientLane { card, areas: self.areas.clone(), swaps: swaps.transpose()? })
    }
}
