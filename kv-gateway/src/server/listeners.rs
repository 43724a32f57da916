//! Takes connections, and deals them out to the event loops.

use std::{
    fs,
    io::{self, IoSlice},
    net::{SocketAddr, TcpListener},
    os::{fd::OwnedFd, unix::net::UnixListener},
    path::PathBuf,
    sync::{Arc, Weak},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use fabric::control::{HostPort, Identity, Stream};
use kv_server::program::bind_socket;
use rustix::net::{listen, sockopt};

use super::{
    connection::Connection,
    event_loop::{Event, Inbox},
    probes, spawn,
};
use crate::{arguments::Arguments, commands::Session, gateway::Gateway};

const REDIS_PORT: u16 = 6379;
const METRICS_PORT: u16 = 9421;
/// Many clients start together. The kernel lowers this to its own limit.
const BACKLOG: i32 = 4096;

/// Removes the file of a Unix socket when it is dropped.
pub struct SocketFile(PathBuf);

impl Drop for SocketFile {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.0);
    }
}

pub struct Listeners {
    pub address: SocketAddr,
    pub metrics_address: Option<SocketAddr>,
    network: TcpListener,
    identity: Option<Identity>,
    local: Option<(UnixListener, SocketFile)>,
    web: Option<TcpListener>,
}

fn resolve(text: &str, port: u16) -> Result<Vec<SocketAddr>> {
    Ok(fabric::fork::socket_addresses(HostPort::parse(text, port)?.for_resolver())?)
}

impl Listeners {
    pub fn bind(arguments: &Arguments, has_passwords: bool) -> Result<Self> {
        let at = |address: &dyn std::fmt::Debug| format!("cannot listen at {address:?}");
        let addresses =
            resolve(&arguments.listen, REDIS_PORT).with_context(|| at(&arguments.listen))?;
        ensure!(
            has_passwords
                || arguments.insecure
                || addresses.iter().all(|it| it.ip().to_canonical().is_loopback()),
            "at {:?} anyone on the network could read and change the keys; give --password-file, or --insecure",
            arguments.listen
        );
        let tls = arguments.tls_cert.as_ref().zip(arguments.tls_key.as_ref());
        let identity = tls.map(|(chain, key)| Identity::read(chain, key)).transpose()?;
        let network = TcpListener::bind(&*addresses).with_context(|| at(&arguments.listen))?;
        listen(&network, BACKLOG)?;
        let web = |it: &String| {
            resolve(it, METRICS_PORT)
                .and_then(|it| Ok(TcpListener::bind(&*it)?))
                .with_context(|| at(it))
        };
        let web = arguments.metrics.as_ref().map(web).transpose()?;
        let local = |path: &PathBuf| {
            bind_socket(path).map(|it| (it, SocketFile(path.clone()))).with_context(|| at(path))
        };
        let local = arguments.socket.as_ref().map(local).transpose()?;
        let metrics_address = web.as_ref().map(TcpListener::local_addr).transpose()?;
        Ok(Self { address: network.local_addr()?, metrics_address, network, identity, local, web })
    }

    /// Starts a thread for each. They do not keep the gateway's client from closing.
    pub fn serve(
        self,
        gateway: &Arc<Gateway>,
        inboxes: Arc<[Inbox]>,
    ) -> io::Result<Option<SocketFile>> {
        let dealer = Dealer { gateway: Arc::downgrade(gateway), inboxes, identity: None };
        let (network, own) = (self.network, Dealer { identity: self.identity, ..dealer.clone() });
        spawn("listener", move || {
            own.run(|| network.accept().map(|(it, peer)| (it.into(), peer.to_string())))
        })?;
        self.web.map(|it| probes::serve(it, gateway)).transpose()?;
        let Some((local, file)) = self.local else { return Ok(None) };
        spawn("listener", move || {
            dealer.run(|| local.accept().map(|it| (it.0.into(), "local:0".to_owned())))
        })?;
        Ok(Some(file))
    }
}

#[derive(Clone)]
struct Dealer {
    gateway: Weak<Gateway>,
    inboxes: Arc<[Inbox]>,
    identity: Option<Identity>,
}

impl Dealer {
    fn run(self, accept: impl Fn() -> io::Result<(OwnedFd, String)>) {
        let mut is_failing = false;
        for thread in (0..self.inboxes.len()).cycle() {
            let result = accept().and_then(|(socket, peer)| self.deal(socket, peer, thread));
            let error = result.err().filter(|it| it.kind() != io::ErrorKind::ConnectionAborted);
            if let Some(error) = &error {
                if !is_failing {
                    tracing::warn!(
                        "cannot accept connections for now: {error}; raise the limit on open files"
                    );
                }
                thread::sleep(Duration::from_millis(20));
            }
            is_failing = error.is_some();
        }
    }

    fn deal(&self, socket: OwnedFd, peer: String, thread: usize) -> io::Result<()> {
        let Some(gateway) = self.gateway.upgrade() else { return Ok(()) };
        // A client whose host has vanished would otherwise keep its place for good.
        _ = sockopt::set_socket_keepalive(&socket, true);
        _ = sockopt::set_tcp_keepidle(&socket, Duration::from_secs(300));
        let mut stream = Stream::new(socket)?;
        match Session::admit(&gateway, peer, thread) {
            Some(session) => {
                self.identity.iter().try_for_each(|it| stream.accept_tls(it))?;
                self.inboxes[thread]
                    .send(Event::Accepted(Box::new(Connection::new(stream, session))));
            }
            None if self.identity.is_none() => {
                _ = stream.send(&[IoSlice::new(b"-ERR max number of clients reached\r\n")])
            }
            None => {}
        }
        Ok(())
    }
}
