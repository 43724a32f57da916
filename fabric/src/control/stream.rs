//! A connection that never blocks, over TCP or a Unix socket, in TLS or not.

use std::{
    io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write},
    net::{Shutdown, SocketAddr},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Mutex,
    time::Duration,
};

use layouts::control::{Greeting, WireError, WireVersion};
use rustix::{
    event::PollFlags,
    net::{self, SendAncillaryBuffer, SendFlags},
};

use super::{
    time_left,
    tls::{Identity, Tls, Trust},
};
use crate::{
    Deadline,
    fork::{self, CloseOnFork},
    tickets::lock,
    wait,
};

/// Apple has no such flag; there the signal is turned off when the socket is made.
#[cfg(target_vendor = "apple")]
pub(crate) const NO_SIGNAL: SendFlags = SendFlags::empty();
#[cfg(not(target_vendor = "apple"))]
pub(crate) const NO_SIGNAL: SendFlags = SendFlags::NOSIGNAL;

/// One thread may receive while another sends.
#[derive(Debug)]
pub struct Stream {
    socket: CloseOnFork<OwnedFd>,
    tls: Option<Box<Mutex<Tls>>>,
    version: WireVersion,
}

impl Stream {
    /// Takes a socket, in the same [`fork::postponed`] section that opened or accepted it.
    pub fn new(socket: impl Into<OwnedFd>) -> io::Result<Self> {
        let socket = CloseOnFork::new(socket.into());
        rustix::io::ioctl_fionbio(&socket, true)?;
        // A Unix socket has no such delay.
        _ = net::sockopt::set_tcp_nodelay(&socket, true);
        Ok(Self { socket, tls: None, version: WireVersion::OLDEST })
    }

    /// The peer's IP address and port, unless this is a Unix socket.
    pub fn peer(&self) -> Option<SocketAddr> {
        net::getpeername(&self.socket).ok()??.try_into().ok()
    }

    /// Takes the peer's greeting, and with it the connection's version.
    pub fn settle(&mut self, greeting: &[u8; Greeting::BYTES]) -> Result<(), WireError> {
        Greeting::settle(greeting).map(|version| self.version = version)
    }

    /// The version of the protocol that both ends speak. Send the peer only what that has.
    pub fn version(&self) -> WireVersion {
        self.version
    }

    /// The node's side: all that follows is in TLS. Receiving carries the handshake out.
    pub fn accept_tls(&mut self, identity: &Identity) -> io::Result<()> {
        fork::postponed(|| identity.begin()).map(|tls| self.tls = Some(Box::new(tls.into())))
    }

    pub(super) fn connect_tls(
        &mut self,
        trust: &Trust,
        name: &str,
        deadline: &mut Deadline,
    ) -> io::Result<()> {
        // A handshake takes the process-wide locks of the cryptographic library.
        fork::postponed(|| trust.begin(name)).and_then(|mut tls| {
            while tls.is_handshaking() {
                if !fork::postponed(|| tls.advance(&mut self.plain()))? {
                    self.wait(PollFlags::IN, Some(time_left(deadline)?))?;
                }
            }
            self.tls = Some(Box::new(tls.into()));
            Ok(())
        })
    }

    /// Whether it is in TLS. If so, a short read does not show that nothing more has come.
    pub fn is_encrypted(&self) -> bool {
        self.tls.is_some()
    }

    /// Sends what there is room for, which may be nothing. What is not sent must be offered again.
    pub fn send(&self, data: &[IoSlice<'_>]) -> io::Result<usize> {
        match &self.tls {
            None => self.plain().write_vectored(data).or_else(nothing_yet),
            Some(tls) => lock(tls).send(self.plain(), data),
        }
    }

    /// Receives what has arrived, which may be nothing. The end of the stream is an error.
    pub fn receive(&self, room: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        match &self.tls {
            None => match self.plain().read_vectored(room) {
                Ok(0) => Err(closed()),
                received => received.or_else(nothing_yet),
            },
            Some(tls) => match &mut *lock(tls) {
                tls if tls.is_handshaking() => fork::postponed(|| tls.receive(self.plain(), room)),
                tls => tls.receive(self.plain(), room),
            },
        }
    }

    /// Sends all of some bytes by a deadline.
    pub fn send_all(&self, mut bytes: &[u8], deadline: &mut Deadline) -> io::Result<()> {
        loop {
            bytes = &bytes[self.send(&[IoSlice::new(bytes)])?..];
            if bytes.is_empty() {
                return Ok(());
            }
            self.wait(PollFlags::OUT, Some(time_left(deadline)?))?;
        }
    }

    /// Receives at least one byte by a deadline. `room` must not be empty.
    pub fn receive_some(&self, room: &mut [u8], deadline: &mut Deadline) -> io::Result<usize> {
        loop {
            match self.receive(&mut [IoSliceMut::new(room)])? {
                0 => _ = self.wait(PollFlags::IN, Some(time_left(deadline)?))?,
                bytes => return Ok(bytes),
            }
        }
    }

    /// Sleeps until it is ready, the time is up or a signal comes. Returns whether it is.
    pub fn wait(&self, what: PollFlags, limit: Option<Duration>) -> io::Result<bool> {
        if what.contains(PollFlags::IN) && self.tls.as_ref().is_some_and(|it| lock(it).has_unread())
        {
            return Ok(true);
        }
        wait::for_one(&self.socket, what, limit)
    }

    /// Ends one or both directions. That fails only on a connection that is already over.
    pub fn shut(&self, sides: Shutdown) {
        let sides = match sides {
            Shutdown::Read => net::Shutdown::Read,
            Shutdown::Write => net::Shutdown::Write,
            Shutdown::Both => net::Shutdown::Both,
        };
        _ = net::shutdown(&self.socket, sides);
    }

    fn plain(&self) -> Plain<'_> {
        Plain(self.socket.as_fd())
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// The socket itself.
#[derive(Clone, Copy)]
pub(super) struct Plain<'a>(BorrowedFd<'a>);

impl Read for Plain<'_> {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        Ok(rustix::io::read(self.0, room)?)
    }

    fn read_vectored(&mut self, room: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        Ok(rustix::io::readv(self.0, room)?)
    }
}

impl Write for Plain<'_> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(data)])
    }

    fn write_vectored(&mut self, data: &[IoSlice<'_>]) -> io::Result<usize> {
        Ok(net::sendmsg(self.0, data, &mut SendAncillaryBuffer::default(), NO_SIGNAL)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) fn closed() -> io::Error {
    io::Error::new(ErrorKind::UnexpectedEof, "the peer closed the connection")
}

pub(crate) fn nothing_yet(error: io::Error) -> io::Result<usize> {
    match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::Interrupted => Ok(0),
        _ => Err(error),
    }
}
