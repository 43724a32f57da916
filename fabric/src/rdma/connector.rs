//! The client's end of a session: finds out which of this host's ports reach the node's, and opens
//! lanes over those.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use layouts::{
    control::Welcome,
    rdma::{Network, Service},
};

use super::{
    ClientLane, Error, RdmaLane,
    choice::{self, list},
    devices::Devices,
    dialler::{Dialler, Way},
    ports, proof, spread,
};
use crate::{
    Areas, CardOptions, Deadline, RdmaSettings,
    control::{self, Peer},
    fork, interrupt,
    tickets::lock,
};

/// A queue pair can stall with no completion at all. A client that has only `rdma` waits longer before
/// it takes a new one, since that leaves a write in doubt and the path may be no better.
const PATIENCE_WITHOUT_FALLBACK: Duration = Duration::from_secs(20);
/// The least that a route is given. The kernel can take a second to find a RoCE peer's MAC address.
const ROUTE_TIME: Duration = Duration::from_millis(1500);
/// How long a thread whose deadline has passed is given to say why it failed.
const REPORTING_TIME: Duration = Duration::from_millis(20);

/// Opens the RDMA lanes of one session, for as long as neither end's ports change.
#[derive(Debug)]
pub struct RdmaConnector {
    pub(super) dialler: Dialler,
    pub(super) areas: Areas,
    /// Whether each direct WRITE must be in the node's memory when it completes (I7).
    pub(super) flushes: bool,
    /// For each port that might reach the node, its ways. The best come first, and there is one.
    candidates: Vec<Vec<Way>>,
    /// At most one way for each port.
    proven: Mutex<Vec<Way>>,
    /// The [`Areas::additions`] that the proven cards have pinned. Zero after a card is added.
    pinned: AtomicU64,
    salt: usize,
    _devices: Arc<Devices>,
}

impl RdmaConnector {
    /// Looks for ports that might reach the offered one. Only opening a lane shows that one does,
    /// unless the `earlier` connector of the session has shown it.
    pub fn new(
        node: &Peer,
        welcome: &Welcome,
        service: &Service,
        card: &CardOptions,
        earlier: Option<&Self>,
    ) -> Result<Arc<Self>, Error> {
        let Service { offer, sink, .. } = service;
        if !offer.region.is_sound() || sink.as_ref().is_some_and(|it| !it.is_sound()) {
            return Err(Error::Malformed("region"));
        }
        let is_managed = offer.addresses.iter().any(|it| it.network == Network::Managed);
        let settings = RdmaSettings { is_managed, ..card.settings.or_environment()? };
        let devices = card.devices.get()?;
        let ports = ports::find(&devices, &settings)?;
        let routes = choice::routes(&ports, &offer.addresses, node.ip());
        if routes.is_empty() {
            let ours = ports.iter().flat_map(|port| &port.gids).map(|gid| &gid.address);
            return Err(Error::NoCommonNetwork {
                ours: list(ours),
                theirs: list(&offer.addresses),
            });
        }
        let dialler = Dialler {
            node: node.clone(),
            ticket: welcome.ticket,
            access: welcome.admission.access,
            service: service.clone(),
            settings,
            patience: if card.has_fallback { proof::PATIENCE } else { PATIENCE_WITHOUT_FALLBACK },
        };
        let (ports, mut candidates) =
            (Vec::from_iter(ports.into_iter().map(Arc::new)), Vec::<Vec<Way>>::new());
        for route in routes {
            let way = dialler.way(&ports[route.port], route)?;
            match candidates.iter_mut().find(|ways| ways[0].port.is(&way.port)) {
                Some(ways) => ways.push(way),
                None => candidates.push(vec![way]),
            }
        }
        let mut proven = earlier.map_or_else(Vec::new, |it| lock(&it.proven).clone());
        proven.retain(|old| candidates.iter().flatten().any(|new| new.allows(old)));
        Ok(Arc::new(Self {
            dialler,
            areas: card.areas.clone(),
            flushes: welcome.admission.flushes,
            candidates,
            proven: proven.into(),
            pinned: AtomicU64::new(0),
            salt: control::nonce()[0].into(),
            _devices: devices,
        }))
    }

    /// Opens a lane on the best card that works.
    pub fn open(self: &Arc<Self>, deadline: &mut Deadline) -> Result<ClientLane, Error> {
        let mut failure = None;
        let (way, counted, lane) = loop {
            // The lane is counted before it is open, or threads that open together would pick alike.
            let count = |way: &Way| (way.clone(), way.count_lane());
            let picked = spread::pick(&lock(&self.proven), self.salt).map(count);
            match (picked, failure) {
                (Some((way, counted)), _) => match self.open_on(&way, deadline) {
                    Ok(lane) => break (way, counted, lane),
                    Err(error) if self.is_proven(&way) => return Err(error),
                    Err(error) => failure = Some(error),
                },
                (None, Some(error)) => return Err(error),
                (None, None) => {
                    let (way, lane) = self.prove_first(deadline)?;
                    break (way.clone(), way.count_lane(), lane);
                }
            }
        };
        let swaps = self.dialler.open_swaps(&way, deadline)?;
        Ok(ClientLane::new(self, (way, counted), lane, swaps))
    }

    /// Opens a lane on a proven way. If the way fails, it is no longer proven.
    pub(super) fn open_on(&self, way: &Way, deadline: &mut Deadline) -> Result<RdmaLane, Error> {
        self.dialler.open(way, deadline).inspect_err(|error| {
            // The node's silence, a limit, and the caller's haste say nothing of the path.
            let is_of_path = matches!(error, Error::NoPath { .. } | Error::Verb { .. });
            if way.device().context().is_gone() || is_of_path && deadline.remaining().is_some() {
                tracing::warn!("no longer using {}: {error}", way.port.name);
                lock(&self.proven).retain(|it| !it.is(way));
            }
        })
    }

    pub(super) fn is_proven(&self, way: &Way) -> bool {
        !way.device().context().is_gone() && lock(&self.proven).iter().any(|it| it.is(way))
    }

    pub(super) fn proven(&self) -> Vec<Way> {
        lock(&self.proven).clone()
    }

    /// How many ports are proven, and how many might reach the node.
    pub fn ports(&self) -> (usize, usize) {
        (lock(&self.proven).len(), self.candidates.len())
    }

    /// What an operator should know of the proven ways, if anything.
    pub fn remark(&self) -> Option<String> {
        let is_lowered = |way: &&Way| !self.candidates.iter().flatten().any(|it| it.is(way));
        lock(&self.proven).iter().find(is_lowered).map(|way| {
            let (name, mtu) = (&way.port.name, way.path.limits.mtu_bytes);
            format!("the path from {name} drops large packets, so its MTU is {mtu}")
        })
    }

    /// Tries every port that is not proven. Fails if none is proven afterwards.
    pub fn prove_all(self: &Arc<Self>, deadline: &mut Deadline) -> Result<(), Error> {
        let failure = self.prove(false, deadline).err();
        failure.filter(|_| lock(&self.proven).is_empty()).map_or(Ok(()), Err)
    }

    fn prove_first(self: &Arc<Self>, deadline: &mut Deadline) -> Result<(Way, RdmaLane), Error> {
        let mut opened = self.prove(true, deadline)?;
        let ways = Vec::from_iter(opened.iter().map(|it| it.0.clone()));
        let best = spread::pick(&ways, self.salt).expect("in a hurry, every port is tried");
        Ok(opened.swap_remove(ways.iter().position(|it| it.is(best)).expect("it is one of them")))
    }

    /// Tries the unproven ports at once, since each that leads nowhere takes up to seconds to say so.
    /// In a hurry it waits for the first to succeed, and as long again. The others then go on alone.
    fn prove(
        self: &Arc<Self>,
        is_in_a_hurry: bool,
        deadline: &mut Deadline,
    ) -> Result<Vec<(Way, RdmaLane)>, Error> {
        let proven = self.proven();
        let is_due = |&port: &usize| {
            is_in_a_hurry || !proven.iter().any(|it| it.port.is(&self.candidates[port][0].port))
        };
        let ports = Vec::from_iter((0..self.candidates.len()).filter(is_due));
        match ports[..] {
            [] => return Ok(Vec::new()),
            [only] => return Ok(vec![self.prove_port(only, deadline)?]),
            _ => {}
        }
        let (began, limit) = (Instant::now(), deadline.remaining().unwrap_or_default());
        let (sender, results) = mpsc::channel();
        for port in ports {
            let (this, sender) = (self.clone(), sender.clone());
            let work =
                move || _ = sender.send((port, this.prove_port(port, &mut Deadline::after(limit))));
            fork::spawn(thread::Builder::new().name("farkv-prover".into()), work)
                .map_err(|cause| Error::Verb { call: "starting a thread", cause })?;
        }
        drop(sender);
        // The threads end by their own deadlines, and their errors name the cause.
        let (mut opened, mut failures, mut wait) =
            (Vec::new(), Vec::new(), Deadline::after(limit + REPORTING_TIME));
        while let Some(left) = wait.remaining() {
            match results.recv_timeout(interrupt::slice(left)) {
                Ok((_, Ok(lane))) => {
                    if is_in_a_hurry && opened.is_empty() {
                        wait = Deadline::after(began.elapsed().min(left / 4));
                    }
                    opened.push(lane);
                }
                Ok((port, Err(error))) => failures.push((port, error)),
                Err(mpsc::RecvTimeoutError::Timeout) => {}
                Err(mpsc::RecvTimeoutError::Disconnected) => break,
            }
        }
        if !opened.is_empty() {
            return Ok(opened);
        }
        let best = &self.candidates[0][0];
        let late = || Error::no_path(best.path.from.address, best.to, "no answer came in time");
        Err(failures.into_iter().min_by_key(|it| it.0).map_or_else(late, |it| it.1))
    }

    fn prove_port(&self, port: usize, deadline: &mut Deadline) -> Result<(Way, RdmaLane), Error> {
        let (ways, mut best_failure) = (&self.candidates[port], None);
        for (tried, mut way) in ways.iter().cloned().enumerate() {
            // A route that leads nowhere must leave time for the next.
            let left = deadline.remaining().unwrap_or_default();
            let time =
                if tried + 1 == ways.len() { left } else { ROUTE_TIME.clamp(left / 2, left) };
            let result = self.dialler.prove(&mut way, &mut Deadline::after(time));
            let (port, from, to) = (&way.port.name, way.path.from.address, way.to);
            match result {
                Ok(lane) => {
                    tracing::debug!(port, %from, %to, "found an RDMA route");
                    let mut proven = lock(&self.proven);
                    proven.retain(|it| !it.port.is(&way.port));
                    proven.push(way.clone());
                    self.pinned.store(0, Relaxed);
                    return Ok((way, lane));
                }
                Err(error) => {
                    tracing::debug!(port, %from, %to, %error, "an RDMA route does not work");
                    best_failure.get_or_insert(error);
                }
            }
        }
        Err(best_failure.expect("a port has a way"))
    }

    /// Whether a card may lack an area that [`Self::pin_areas`] has not tried to pin.
    pub fn needs_pinning(&self) -> bool {
        self.pinned.load(Relaxed) != self.areas.additions()
    }

    /// Pins the caller's areas for each of the best cards: the one that holds `only`, or else all.
    pub fn pin_areas(&self, only: Option<&[u8]>) -> Result<(), Error> {
        if only.is_none() {
            self.pinned.store(self.areas.additions(), Relaxed);
        }
        let ways = self.proven();
        let best = ways.iter().map(spread::grade).max();
        let cards = ways.iter().filter(|way| Some(spread::grade(way)) == best);
        Vec::from_iter(cards.map(|way| self.areas.pin(way.device(), only))).into_iter().collect()
    }
}
