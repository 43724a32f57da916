//! Where a node is, and what a client needs to be let in.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    os::fd::OwnedFd,
    path::PathBuf,
    time::Duration,
};

use rustix::{
    event::PollFlags,
    io::Errno,
    net::{self, AddressFamily, SocketAddrUnix, SocketType, sockopt},
};

use super::{Stream, Token, Trust, time_left};
use crate::{Deadline, fork};

/// A socket at which a node listens.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Place {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

/// A node, as a client knows it.
#[derive(Clone, Debug)]
pub struct Peer {
    /// Where it listens.
    pub place: Place,
    /// What to prove to it.
    pub token: Option<Token>,
    /// If it must speak TLS: who may vouch for it, and under which name.
    pub tls: Option<(Trust, String)>,
}

impl From<SocketAddr> for Peer {
    fn from(address: SocketAddr) -> Self {
        Self { place: Place::Tcp(address), token: None, tls: None }
    }
}

impl Peer {
    /// Its IP address, as far as that is known.
    pub fn ip(&self) -> IpAddr {
        if let Place::Tcp(address) = self.place { address.ip() } else { Ipv4Addr::LOCALHOST.into() }
    }

    /// The addresses of a `HOST:PORT`. The system's resolver has no time limit, so it runs on a
    /// thread that can be left behind.
    pub fn resolve(name: &str, deadline: &mut Deadline) -> io::Result<Vec<SocketAddr>> {
        if let Ok(literal) = name.parse() {
            return Ok(vec![literal]);
        }
        let name = name.to_owned();
        let look_up = move || fork::socket_addresses(name);
        let late = || Err(io::Error::other("its name was not resolved in time"));
        deadline.run_on_thread("farkv-resolver", look_up)?.unwrap_or_else(late)
    }

    /// Opens a connection, and says nothing on it.
    pub fn connect(&self, deadline: &mut Deadline) -> io::Result<Stream> {
        match &self.place {
            Place::Tcp(address) => {
                let stream = connect_tcp(*address, deadline)?;
                keep_alive(&stream).map(|()| stream)
            }
            Place::Unix(path) => {
                let stream = new_stream(AddressFamily::UNIX)?;
                net::connect(&stream, &SocketAddrUnix::new(path)?)?;
                Ok(stream)
            }
        }
    }
}

fn new_stream(family: AddressFamily) -> io::Result<Stream> {
    fork::postponed(|| new_socket(family).and_then(Stream::new))
}

/// A stream socket that a program which this one runs does not inherit.
fn new_socket(family: AddressFamily) -> io::Result<OwnedFd> {
    #[cfg(not(target_vendor = "apple"))]
    let socket = net::socket_with(family, SocketType::STREAM, net::SocketFlags::CLOEXEC, None)?;
    #[cfg(target_vendor = "apple")]
    let socket = {
        let socket = net::socket(family, SocketType::STREAM, None)?;
        rustix::io::fcntl_setfd(&socket, rustix::io::FdFlags::CLOEXEC)?;
        sockopt::set_socket_nosigpipe(&socket, true)?;
        socket
    };
    Ok(socket)
}

/// Unlike the standard library's, this wait can be interrupted.
fn connect_tcp(address: SocketAddr, deadline: &mut Deadline) -> io::Result<Stream> {
    let mut left = time_left(deadline)?;
    let socket =
        new_stream(if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 })?;
    match net::connect(&socket, &address) {
        Err(Errno::INPROGRESS | Errno::INTR) => {}
        connected => connected?,
    }
    while !socket.wait(PollFlags::OUT, Some(left))? {
        left = time_left(deadline)?;
    }
    sockopt::socket_error(&socket)??;
    Ok(socket)
}

/// A client may have nothing to send, and would then never learn that the node's host has vanished.
/// The kernel of a node that is merely stopped goes on answering these probes.
fn keep_alive(socket: &Stream) -> io::Result<()> {
    sockopt::set_socket_keepalive(socket, true)?;
    sockopt::set_tcp_keepidle(socket, Duration::from_secs(5))?;
    sockopt::set_tcp_keepintvl(socket, Duration::from_secs(1))?;
    sockopt::set_tcp_keepcnt(socket, 5)?;
    // No probe is sent while data is unacknowledged.
    #[cfg(target_os = "linux")]
    sockopt::set_tcp_user_timeout(socket, 10_000)?;
    Ok(())
}
