//! Starts a session, and chooses its transport.

use std::{
    io,
    net::{SocketAddr, TcpStream, ToSocketAddrs},
    sync::{Arc, mpsc},
    thread,
    time::Instant,
};

use fabric::{AnyLane, Areas, ConnectError, Connector, Deadline, Transport, control::OpenError};
use layouts::control::{Opening, Welcome, WireError};
use serde::de::DeserializeOwned;

use super::{
    block_on,
    connection::{Connection, LaneWorker},
    control,
    pool::Pool,
};
use crate::{
    Error, Options,
    state::{Session, lock},
};

#[derive(Clone, Debug)]
pub struct Choice {
    pub transport: Transport,
    pub reason: String,
}

/// Opens a connection to whichever of a name's addresses answers first in their order.
pub fn open<T: DeserializeOwned>(
    address: &str,
    opening: &Opening,
    deadline: &mut Deadline,
) -> Result<(SocketAddr, TcpStream, T), Error> {
    let unknown =
        |why| Error::not_applied(format_args!("{address:?} is no HOST:PORT of a node: {why}"));
    let nodes = resolve(address, deadline).map_err(unknown)?;
    let mut failure = unknown(io::Error::other("it has no address"));
    for (index, &node) in nodes.iter().enumerate() {
        // One that drops packets must leave time for the next.
        let left = deadline.remaining().unwrap_or_default();
        let mut share = Deadline::after(left / (nodes.len() - index) as u32);
        let deadline = if nodes.len() == 1 { &mut *deadline } else { &mut share };
        failure = match fabric::control::open(node, opening, deadline) {
            Ok((socket, answer)) => return Ok((node, socket, answer)),
            Err(OpenError::Wire(error @ (WireError::Incompatible(_) | WireError::NotFarKv))) => {
                return Err(Error::Incompatible(format!("at {address}, {error}").into()));
            }
            Err(error) => {
                Error::not_applied(format_args!("cannot reach a node at {address}: {error}"))
            }
        };
    }
    Err(failure)
}

/// The system's resolver has no time limit, so it runs on a thread that can be left behind.
fn resolve(address: &str, deadline: &mut Deadline) -> io::Result<Vec<SocketAddr>> {
    if let Ok(literal) = address.parse() {
        return Ok(vec![literal]);
    }
    let (name, (sender, receiver)) = (address.to_owned(), mpsc::channel());
    let look_up = move || _ = sender.send(name.to_socket_addrs().map(Vec::from_iter));
    thread::Builder::new().name("farkv-resolver".into()).spawn(look_up)?;
    let late = |_| Err(io::Error::other("its name was not resolved in time"));
    receiver.recv_timeout(deadline.remaining().unwrap_or_default()).unwrap_or_else(late)
}

/// A new session, with its first lane.
pub fn dial(
    address: &str,
    options: &Options,
    areas: &Areas,
    pool: &Arc<Pool>,
    deadline: &mut Deadline,
) -> Result<(Arc<Connection>, Choice, LaneWorker), Error> {
    let (node, socket, welcome) = open::<Welcome>(address, &Opening::Session, deadline)?;
    let start = Instant::now();
    let ticks = Box::new(move || start.elapsed().as_micros() as u64);
    let session = Session::new(&welcome.admission, options.cache_bytes, ticks, None)
        .map_err(|error| Error::Incompatible(error.to_string().into()))?;
    let connection = Arc::new(Connection::new(session, socket, options.as_card));
    // The lease runs already, and opening a lane can take a while.
    control::spawn(connection.clone(), pool.clone()).map_err(Error::not_applied)?;

    let first_lane =
        choose(node, &welcome, &connection, options, areas, deadline).and_then(|(choice, lane)| {
            let mut worker = connection.worker(lane, *deadline);
            block_on(worker.load_directory()).map_err(|_| {
                let why = connection.session.ending().unwrap_or("it did not answer in time");
                Error::not_applied(format_args!("cannot read from the node at {address}: {why}"))
            })?;
            Ok((connection.clone(), choice, worker))
        });
    first_lane.inspect_err(|_| connection.close(deadline.remaining().unwrap_or_default()))
}

fn choose(
    node: SocketAddr,
    welcome: &Welcome,
    connection: &Connection,
    options: &Options,
    areas: &Areas,
    deadline: &mut Deadline,
) -> Result<(Choice, AnyLane), Error> {
    let mut passed_over = Vec::new();
    for transport in
        Transport::ALL.into_iter().filter(|&it| options.transport.is_none_or(|only| only == it))
    {
        // One that hangs must leave time for the next.
        let is_last = options.transport.is_some() || transport == Transport::Tcp;
        let left = deadline.remaining().unwrap_or_default();
        let mut share = Deadline::after(if is_last { left } else { left / 2 });
        let mut attempt = || {
            let connector =
                Connector::new(node, welcome, connection.session.geometry, transport, &mut share)?
                    .with_areas(areas.clone());
            Ok::<_, ConnectError>((connector.open(&mut share)?, connector))
        };
        match attempt() {
            Ok((lane, connector)) => {
                *lock(&connection.connector) = Some(Arc::new(connector));
                connection.notify();
                let reason = match options.transport {
                    Some(_) => "it was asked for".to_owned(),
                    None if passed_over.is_empty() => "it is the best, and it works".to_owned(),
                    None => passed_over.join("; "),
                };
                tracing::debug!("using {transport}: {reason}");
                return Ok((Choice { transport, reason }, lane));
            }
            Err(error) => passed_over.push(format!("cannot use {transport}: {error}")),
        }
    }
    Err(Error::not_applied(passed_over.join("; ")))
}
