//! Starts a session and chooses its transport, and brings one that fell back to `tcp` back.

use std::{
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use fabric::{
    AnyLane, CardOptions, ConnectError, Connector, Deadline, Transport,
    control::{self as wire, Peer, Stream},
};
use layouts::control::{Membership, Opening, Welcome};
use serde::de::DeserializeOwned;

use super::{
    address::reach,
    backoff::Backoff,
    choice::Choice,
    connection::Connection,
    control,
    meters::Meters,
    pooled_lane::{LanePool, PooledLane},
    threads::{block_on, spawn},
};
use crate::{
    Error, Options,
    protocol::index::load_directory,
    state::{Session, lock},
};

/// How often a session on `tcp` tries RDMA again, and for how long.
const RETURN_PAUSES: Backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(5));
const RETURN_LIMIT: Duration = Duration::from_secs(5);

/// What all the sessions of a client share.
#[derive(Clone, Debug)]
pub struct Dialler {
    pub address: String,
    pub options: Options,
    pub card: CardOptions,
    pub meters: Arc<Meters>,
    /// What the node is to be, if it is one of a cluster, and the map for the next session.
    pub membership: Option<Arc<Mutex<Membership>>>,
}

/// How long the control thread is given to learn that its session has ended.
const FENCE_NOTICE: Duration = Duration::from_millis(100);

/// What opens the lanes of one session.
struct LaneOpener {
    node: Peer,
    welcome: Welcome,
    card: CardOptions,
    connection: Arc<Connection>,
}

impl Dialler {
    pub fn new(address: &str, options: Options) -> Self {
        Self {
            address: address.to_owned(),
            card: CardOptions { settings: options.rdma.clone(), ..CardOptions::default() },
            meters: Arc::default(),
            membership: None,
            options,
        }
    }

    fn open<T: DeserializeOwned>(
        &self,
        opening: &Opening,
        deadline: &mut Deadline,
    ) -> Result<(Peer, (Stream, T)), Error> {
        reach(&self.address, &self.options, deadline, |node, it| wire::open(node, opening, it))
    }

    #[cold]
    pub fn too_late(&self, timeout: Duration) -> Error {
        let address = &self.address;
        Error::not_applied(format_args!("the node at {address} did not answer within {timeout:?}"))
    }

    /// A new session, with its first lane. The node first fences the one that it follows.
    pub(super) fn dial(
        &self,
        pool: &Arc<LanePool>,
        earlier: Option<&Connection>,
        deadline: &mut Deadline,
    ) -> Result<(Arc<Connection>, PooledLane), Error> {
        loop {
            let (began, opener) = (Instant::now(), self.begin_session(pool, earlier, deadline)?);
            let connection = opener.connection.clone();
            let error = match self.first_lane(opener, pool, earlier, deadline) {
                Ok(lane) => return Ok((connection, lane)),
                Err(error) => error,
            };
            // A process that was held up for a lease has been fenced, which a new session mends.
            let lease = Duration::from_micros(connection.session.lease_micros);
            let was_fenced = began.elapsed() >= lease
                && connection.await_end(FENCE_NOTICE.min(deadline.remaining().unwrap_or_default()));
            connection.close(deadline.remaining().unwrap_or_default());
            if !was_fenced || deadline.remaining().is_none() {
                return Err(error);
            }
        }
    }

    fn begin_session(
        &self,
        pool: &Arc<LanePool>,
        earlier: Option<&Connection>,
        deadline: &mut Deadline,
    ) -> Result<LaneOpener, Error> {
        let membership = self.membership.as_deref().map(|it| *lock(it));
        let opening = match (membership, earlier.map(|it| it.ticket)) {
            (Some(membership), earlier) => Opening::Member(membership, earlier),
            (None, earlier) => earlier.map_or(Opening::Session, Opening::Successor),
        };
        let (node, (stream, welcome)) = self.open::<Welcome>(&opening, deadline)?;
        let start = Instant::now();
        let ticks = Box::new(move || start.elapsed().as_micros() as u64);
        let map = membership.map(|it| it.map);
        let session = Session::new(&welcome.admission, map, self.options.cache_bytes, ticks, None)
            .map_err(|error| Error::Incompatible(error.to_string().into()))?;
        let connection = Arc::new(Connection::new(
            session,
            stream,
            &welcome,
            self.meters.clone(),
            &self.options,
        ));
        // The lease runs already, and opening a lane can take a while.
        control::spawn(connection.clone(), pool.clone()).map_err(Error::not_applied)?;
        Ok(LaneOpener { node, welcome, card: self.card.clone(), connection })
    }

    fn first_lane(
        &self,
        opener: LaneOpener,
        pool: &Arc<LanePool>,
        earlier: Option<&Connection>,
        deadline: &mut Deadline,
    ) -> Result<PooledLane, Error> {
        // Finding out again that the path is down would take as long as it did the first time.
        let lost_path = earlier
            .filter(|it| it.has_lost_path.load(Relaxed) && opener.welcome.offers.tcp)
            .and_then(|it| it.session.end_reason())
            .filter(|_| self.options.transport.is_none());
        let connection = opener.connection.clone();
        let lane = opener.choose(self.options.transport, lost_path, deadline)?;
        let mut lane = PooledLane::new(lane, &connection, pool, *deadline);
        block_on(load_directory(&mut lane.worker)).map_err(|_| {
            let why = connection.session.end_reason().unwrap_or("it did not answer in time");
            Error::not_applied(format_args!("cannot read from the node at {}: {why}", self.address))
        })?;
        Ok(lane)
    }
}

impl LaneOpener {
    fn attempt(
        &self,
        transport: Transport,
        deadline: &mut Deadline,
    ) -> Result<(AnyLane, Connector), ConnectError> {
        let geometry = self.connection.session.geometry;
        let connector =
            Connector::new(&self.node, &self.welcome, geometry, transport, &self.card, deadline)?;
        Ok((connector.open(deadline)?, connector))
    }

    fn choose(
        self,
        only: Option<Transport>,
        lost_path: Option<&str>,
        deadline: &mut Deadline,
    ) -> Result<(AnyLane, Transport), Error> {
        let (mut passed_over, mut may_return) = (Vec::new(), false);
        for transport in
            Transport::ALL.iter().copied().filter(|&it| only.is_none_or(|only| only == it))
        {
            // One that hangs must leave time for the next.
            let (is_last, left) = (
                only.is_some() || transport == Transport::Tcp,
                deadline.remaining().unwrap_or_default(),
            );
            let attempt = match lost_path.filter(|_| transport == Transport::Rdma) {
                Some(why) => Err(ConnectError::Unusable(why.to_owned())),
                None => self.attempt(
                    transport,
                    &mut Deadline::after(if is_last { left } else { left / 2 }),
                ),
            };
            match attempt {
                Ok((lane, connector)) => {
                    let reason = match only {
                        Some(_) => "it was asked for".to_owned(),
                        None if passed_over.is_empty() => "it is the best, and it works".to_owned(),
                        None => passed_over.join("; "),
                    };
                    tracing::debug!("using {transport}: {reason}");
                    self.connection.set_route(connector, Choice { transport, reason });
                    if may_return {
                        _ = spawn("farkv-return", || self.return_to_rdma());
                    }
                    return Ok((lane, transport));
                }
                Err(error) => {
                    let is_hopeless =
                        matches!(error, ConnectError::NotServed(_) | ConnectError::Absent(_));
                    may_return |= transport == Transport::Rdma && !is_hopeless;
                    passed_over.push(format!("cannot use {transport}: {error}"));
                }
            }
        }
        Err(Error::not_applied(passed_over.join("; ")))
    }

    /// The session goes on, and each lane changes over between two calls. So none is in doubt.
    fn return_to_rdma(self) {
        let mut pauses = RETURN_PAUSES;
        while !self.connection.await_end(pauses.next()) {
            match self.attempt(Transport::Rdma, &mut Deadline::after(RETURN_LIMIT)) {
                Ok((_, connector)) => {
                    let choice =
                        Choice { transport: Transport::Rdma, reason: "it works again".to_owned() };
                    self.connection.meters.note_switch(Transport::Tcp, &choice);
                    return self.connection.set_route(connector, choice);
                }
                Err(error) => tracing::debug!("rdma does not work yet: {error}"),
            }
        }
    }
}
