//! The client's end of a session: finds a route to the node's port, and opens lanes over it.

use std::{net::SocketAddr, sync::OnceLock, time::Duration};

use layouts::{
    control::{Opening, Ticket},
    lane::LaneRequest,
    rdma::{Offer, PortAddress, Request},
};

use super::{
    Error, RdmaLane,
    choice::{self, Route},
    lane::HalfLane,
    ports::{self, OpenPort},
    settings::Settings,
    verbs::Path,
};
use crate::{Deadline, control};

/// Opens the RDMA lanes of one session.
#[derive(Debug)]
pub struct RdmaConnector {
    node: SocketAddr,
    ticket: Ticket,
    offer: Offer,
    traffic_class: u8,
    ports: Vec<OpenPort>,
    /// The best first, and never none.
    routes: Vec<Route>,
    proven: OnceLock<Route>,
}

impl RdmaConnector {
    /// Looks for ports that might reach the offered one. Only opening a lane shows that one does.
    pub fn new(node: SocketAddr, ticket: Ticket, offer: &Offer) -> Result<Self, Error> {
        if !offer.region.is_sound() {
            return Err(Error::Malformed("region"));
        }
        let settings = Settings::from_environment()?;
        let ports = ports::find(settings.device.as_deref())?;
        let routes = choice::routes(&ports, &offer.addresses, node.ip());
        if routes.is_empty() {
            let ours = ports.iter().flat_map(|port| &port.gids).map(|gid| &gid.address);
            return Err(Error::NoCommonNetwork {
                ours: list(ours),
                theirs: list(&offer.addresses),
            });
        }
        let traffic_class = settings.traffic_class.unwrap_or(offer.traffic_class);
        let offer = offer.clone();
        Ok(Self { node, ticket, offer, traffic_class, ports, routes, proven: OnceLock::new() })
    }

    /// Opens a lane. The first tries each route until one works; later ones take that route.
    pub fn open(&self, deadline: &mut Deadline) -> Result<RdmaLane, Error> {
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

    fn open_over(&self, route: Route, deadline: &mut Deadline) -> Result<RdmaLane, Error> {
        let (port, traffic_class) = (&self.ports[route.port], self.traffic_class);
        let limits = port.limits.shared_with(self.offer.limits).ok_or(Error::Malformed("limit"))?;
        let path = Path { port: port.number, from: route.from, limits, traffic_class };
        let half = HalfLane::new(&port.device, path)?;
        let request = Request { from: half.endpoint(), to: route.to, limits, traffic_class };
        let opening = Opening::Lane(self.ticket, LaneRequest::Rdma(request));
        let (lifeline, endpoint) = control::open(self.node, &opening, deadline)?;
        half.join(endpoint, &self.offer.region, Some(lifeline), deadline)
    }
}

fn list<'a>(addresses: impl IntoIterator<Item = &'a PortAddress>) -> String {
    addresses.into_iter().take(8).map(PortAddress::to_string).collect::<Vec<_>>().join(", ")
}
