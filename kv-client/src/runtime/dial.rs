//! Starts a session and chooses its transport.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use fabric::{
    AnyLane, CardOptions, ConnectError, Deadline, Transport,
    control::{self as wire, HostPort, NODE_PORT, OpenError, Peer, Stream},
};
use layouts::control::{Membership, Opening, ToClient, ToNode, Welcome};
use layouts::rdma::CardState;
use serde::de::DeserializeOwned;

use super::{
    address::{reach, socket_path},
    connection::Connection,
    control,
    health::Health,
    hot_keys::HotKeys,
    meters::Meters,
    pooled_lane::{LanePool, PooledLane},
    router::{Retry, Router},
    sessions::Sessions,
    threads::block_on,
};
use crate::{
    Error, Options,
    protocol::{engine::Stop, index::load_directory},
    state::{Session, lock},
};

/// The longest that a new session tries `rdma` before it goes on over `tcp`. It then tries in the background.
const RDMA_LIMIT: Duration = Duration::from_secs(2);

/// What all the sessions of a client share.
#[derive(Clone, Debug)]
pub struct Dialler {
    pub address: String,
    pub options: Options,
    pub card: CardOptions,
    pub meters: Arc<Meters>,
    /// It stays up unless the client fails fast.
    pub health: Arc<Health>,
    pub hot_keys: Arc<HotKeys>,
    pub sessions: Arc<Sessions>,
    /// What the node is to be, if it is one of a cluster, and the map for the next session.
    pub membership: Option<Arc<Mutex<Membership>>>,
}

/// How long the control thread is given to learn that its session has ended.
const FENCE_NOTICE: Duration = Duration::from_millis(100);

impl Dialler {
    pub fn new(address: &str, options: Options) -> Self {
        Self {
            address: address.to_owned(),
            card: CardOptions::new(options.rdma.clone()),
            meters: Arc::default(),
            health: Arc::default(),
            hot_keys: Arc::default(),
            sessions: Arc::default(),
            membership: None,
            options,
        }
    }

    /// Refuses an address at which no node can ever be.
    pub fn check_address(&self) -> Result<(), Error> {
        let address = &self.address;
        match HostPort::parse(address, NODE_PORT) {
            Err(why) if socket_path(address).is_none() => {
                Err(Error::Setting(format!("{address:?} is no HOST:PORT of a node: {why}").into()))
            }
            _ => Ok(()),
        }
    }

    fn open<T: DeserializeOwned>(
        &self,
        opening: &Opening,
        deadline: &mut Deadline,
    ) -> Result<(Peer, (Stream, T)), Error> {
        reach(&self.address, &self.options, deadline, |node, it| {
            let opened = wire::open(node, opening, it);
            if self.membership.is_some() && matches!(opened, Err(OpenError::NotReady(_))) {
                self.health.note_busy();
            }
            opened
        })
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
        mut earlier: Option<Arc<Connection>>,
        deadline: &mut Deadline,
    ) -> Result<(Arc<Connection>, PooledLane), Error> {
        loop {
            let began = Instant::now();
            let connection =
                self.sessions.add(|| self.begin_session(pool, earlier.as_deref(), deadline))?;
            let error = match self.first_lane(&connection, pool, earlier.as_deref(), deadline) {
                Ok(lane) => return Ok((connection, lane)),
                Err(error) => error,
            };
            // A process that was held up for a lease has been fenced, which a new session mends.
            let lease = Duration::from_micros(connection.session.lease_micros);
            let was_fenced = began.elapsed() >= lease
                && connection.await_end(FENCE_NOTICE.min(deadline.remaining().unwrap_or_default()));
            // So it does a lane that failed just after its proof, if there is another transport.
            let can_fall_back = connection.router.card.has_fallback
                && connection.router.transport() == Transport::Rdma
                && connection.session.has_ended();
            let was_suspended = connection.was_suspended_since(0);
            connection.close(deadline.remaining().unwrap_or_default());
            if !(was_fenced || was_suspended || can_fall_back) || deadline.remaining().is_none() {
                return Err(error);
            }
            earlier = Some(connection);
        }
    }

    fn begin_session(
        &self,
        pool: &Arc<LanePool>,
        earlier: Option<&Connection>,
        deadline: &mut Deadline,
    ) -> Result<Arc<Connection>, Error> {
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
        let (ticket, meters, only) = (welcome.ticket, &self.meters, self.options.transport);
        let router =
            Router::new(node, welcome, session.geometry, self.card.clone(), only, meters.clone());
        let connection = Arc::new(Connection::new(
            session,
            stream,
            ticket,
            router,
            meters.clone(),
            &self.options,
        ));
        connection.session.send(identity());
        connection.send_messages();
        // The lease runs already, and opening a lane can take a while.
        control::spawn(connection.clone(), pool.clone()).map_err(Error::not_applied)?;
        Ok(connection)
    }

    fn first_lane(
        &self,
        connection: &Arc<Connection>,
        pool: &Arc<LanePool>,
        earlier: Option<&Connection>,
        deadline: &mut Deadline,
    ) -> Result<PooledLane, Error> {
        let (router, session) = (&connection.router, &connection.session);
        if router.only.is_none_or(|it| it == Transport::Rdma)
            && connection.stream.version().has(&ToClient::Card(CardState::Absent))
        {
            connection.wait(|_| router.changes().0 > 0 || session.has_ended(), deadline);
        }
        // Finding out again that the path is down would take as long as it did the first time.
        let lost_path = earlier
            .filter(|it| it.router.has_lost_every_path() && router.card.has_fallback)
            .filter(|_| router.served().contains(&Transport::Rdma))
            .and_then(|it| it.session.end_reason());
        let lane = choose(router, lost_path, deadline)?;
        connection.notify();
        let mut lane = PooledLane::new(lane, connection, pool, *deadline);
        block_on(load_directory(&mut lane.worker)).map_err(|stop| {
            let why = match stop {
                Stop::Failed(Error::NotApplied(why)) => why.into(),
                Stop::Failed(other) => other.to_string(),
                _ => session.end_reason().unwrap_or("it did not answer in time").to_owned(),
            };
            Error::not_applied(format_args!("cannot read from the node at {}: {why}", self.address))
        })?;
        Ok(lane)
    }
}

fn identity() -> ToNode {
    let path = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    let program = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    ToNode::Identify { process_id: std::process::id(), program }
}

/// Opens a lane over the best transport that works, and sets the session's route to that.
fn choose(
    router: &Router,
    lost_path: Option<&str>,
    deadline: &mut Deadline,
) -> Result<AnyLane, Error> {
    let (mut passed_over, mut retry, only) = (Vec::new(), Retry::Never, router.only);
    for &transport in Transport::ALL.iter().filter(|&&it| only.is_none_or(|only| only == it)) {
        // One that hangs must leave time for the next.
        let left = deadline.remaining().unwrap_or_default();
        let share = &mut Deadline::after(match transport {
            Transport::Rdma if router.card.has_fallback => RDMA_LIMIT.min(left / 2),
            Transport::Shm if only.is_none() => left / 2,
            _ => left,
        });
        let attempt = match lost_path.filter(|_| transport == Transport::Rdma) {
            Some(why) => Err(ConnectError::Unusable(why.to_owned())),
            None => router.connect(transport, share).and_then(|it| Ok((it.open(share)?, it))),
        };
        match attempt {
            Ok((lane, connector)) => {
                let reason = match only {
                    Some(_) => "it was asked for".to_owned(),
                    None if passed_over.is_empty() => "it is the best, and it works".to_owned(),
                    None => passed_over.join("; "),
                };
                tracing::debug!("using {transport}: {reason}");
                router.set_route(connector.into(), reason, retry);
                return Ok(lane);
            }
            Err(error) => {
                if transport == Transport::Rdma {
                    retry = Retry::after(&error);
                }
                passed_over.push(format!("cannot use {transport}: {error}"));
            }
        }
    }
    Err(Error::not_applied(passed_over.join("; ")))
}
