//! The sockets at which a node takes connections.

use std::{
    fs,
    io::{self, ErrorKind},
    net::{SocketAddr, TcpListener, ToSocketAddrs},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::{
            fs::{FileTypeExt, PermissionsExt},
            net::{UnixListener, UnixStream},
        },
    },
    path::{Path, PathBuf},
};

use fabric::fork::{self, CloseOnFork};
use mio::{Interest, Registry, Token, unix::SourceFd};

use crate::{Error, config::Network};

/// Who connects at a listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ListenerKind {
    /// Clients, over TCP.
    Network,
    /// Clients, at the Unix socket.
    Local,
    /// The node's own client, which loads and saves its snapshot while others are kept out.
    Own,
    /// Whoever wants the metrics, over HTTP.
    Web,
}

#[derive(Debug)]
enum Listener {
    Tcp(CloseOnFork<TcpListener>),
    Unix(CloseOnFork<UnixListener>, PathBuf),
}

#[derive(Debug, Default)]
pub struct Listeners {
    sockets: Vec<(ListenerKind, Listener)>,
    /// Connections are queued that could not be accepted.
    pub is_backlogged: bool,
}

impl Listeners {
    pub const TOKEN: Token = Token(1);

    /// Opens those that the settings name. Returns where clients connect, and where the metrics are.
    pub fn open(
        network: &Network,
        listen: &[SocketAddr],
        registry: &Registry,
    ) -> Result<(Self, SocketAddr, Option<SocketAddr>), Error> {
        let mut listeners = Self::default();
        let at = |address: &str| {
            let address = address.to_owned();
            |cause| Error::Listen { address, cause }
        };
        let address = listeners
            .listen(ListenerKind::Network, listen, registry)
            .map_err(at(&network.listen))?;
        let web = |it: &String| listeners.listen(ListenerKind::Web, it, registry).map_err(at(it));
        let metrics = network.metrics.as_ref().map(web).transpose()?;
        if let Some(path) = &network.socket {
            listeners.listen_locally(path, registry).map_err(at(&path.to_string_lossy()))?;
        }
        Ok((listeners, address, metrics))
    }

    pub fn listen(
        &mut self,
        kind: ListenerKind,
        address: impl ToSocketAddrs,
        registry: &Registry,
    ) -> io::Result<SocketAddr> {
        let addresses = fork::socket_addresses(address)?;
        let listener = CloseOnFork::open(|| TcpListener::bind(&*addresses))?;
        let bound = listener.local_addr()?;
        prepare(&*listener, registry)?;
        self.sockets.push((kind, Listener::Tcp(listener)));
        Ok(bound)
    }

    fn listen_locally(&mut self, path: &Path, registry: &Registry) -> io::Result<()> {
        let listener = CloseOnFork::open(|| bind_socket(path))?;
        let prepared = prepare(&*listener, registry);
        self.sockets
            .push((ListenerKind::Local, Listener::Unix(listener, std::path::absolute(path)?)));
        prepared
    }

    /// Passes on the connections that wait, or as many as leave the others their turn.
    pub fn accept(&mut self, mut take: impl FnMut(ListenerKind, OwnedFd)) {
        let was_backlogged = std::mem::take(&mut self.is_backlogged);
        for (kind, listener) in &self.sockets {
            let is_drained = (0..256).find_map(|_| {
                // `take` makes the socket close-on-fork, as a `Stream`.
                let accept = || listener.accept().map(|socket| take(*kind, socket));
                match fork::postponed(accept).err()? {
                    error if error.kind() == ErrorKind::ConnectionAborted => None,
                    error if error.kind() == ErrorKind::WouldBlock => Some(true),
                    error => {
                        if !was_backlogged {
                            tracing::warn!("cannot accept connections for now: {error}; raise the limit on open files");
                        }
                        Some(false)
                    }
                }
            });
            self.is_backlogged |= is_drained != Some(true);
        }
    }
}

/// Takes the place of a socket that a dead process has left, and of nothing else. As on loopback,
/// any user may connect who can reach it.
pub fn bind_socket(path: &Path) -> io::Result<UnixListener> {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|it| it.file_type().is_socket());
    if is_socket
        && UnixStream::connect(path).is_err_and(|it| it.kind() == ErrorKind::ConnectionRefused)
    {
        fs::remove_file(path)?;
    }
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, fs::Permissions::from_mode(0o666)).map(|()| listener)
}

fn prepare(listener: &(impl std::os::fd::AsFd + AsRawFd), registry: &Registry) -> io::Result<()> {
    rustix::io::ioctl_fionbio(listener, true)?;
    // Many clients start together. The kernel lowers this to its own limit.
    rustix::net::listen(listener, 4096)?;
    registry.register(&mut SourceFd(&listener.as_raw_fd()), Listeners::TOKEN, Interest::READABLE)
}

impl Listener {
    fn accept(&self) -> io::Result<OwnedFd> {
        match self {
            Self::Tcp(it) => it.accept().map(|it| it.0.into()),
            Self::Unix(it, _) => it.accept().map(|it| it.0.into()),
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        match self {
            // A child that was just forked has a copy until it first runs. This frees the port now.
            Self::Tcp(it) => _ = rustix::net::shutdown(&*it, rustix::net::Shutdown::Both),
            Self::Unix(_, path) => _ = fs::remove_file(path),
        }
    }
}
