//! Runs a node: its region, its sockets and its one thread.

mod connection;
mod event_loop;

use std::{
    io,
    net::{SocketAddr, TcpListener},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::SystemTime,
};

use fabric::{Host, Region, Transport};
use mio::{Poll, Waker};

use self::event_loop::{EventLoop, WAKER};
use crate::{Config, Error, node::Node};

/// A running memory node. Dropping it stops the node, and its data is gone.
#[derive(Debug)]
pub struct Server {
    address: SocketAddr,
    transports: Vec<Transport>,
    huge_pages: bool,
    stopping: Arc<AtomicBool>,
    waker: Arc<Waker>,
    thread: Option<JoinHandle<io::Result<()>>>,
}

impl Server {
    /// Makes an empty store and serves it. Clients can connect as soon as this returns.
    pub fn start(config: Config) -> Result<Self, Error> {
        let geometry =
            config.geometry(getrandom::u64().map_err(|e| io::Error::other(e.to_string()))?)?;
        let listener = TcpListener::bind(&config.listen)
            .map_err(|cause| Error::Listen { address: config.listen.clone(), cause })?;
        let address = listener.local_addr()?;

        let region =
            Arc::new(Region::create(geometry.shape().region_bytes).map_err(Error::Memory)?);
        for (address, bytes) in layouts::region::format(&geometry) {
            region.write(address, &bytes).map_err(io::Error::other)?;
        }

        let poll = Poll::new()?;
        let waker = Arc::new(Waker::new(poll.registry(), WAKER)?);
        let hosts_waker = waker.clone();
        let wake = Arc::new(move || _ = hosts_waker.wake());
        let host = Host::new(region.clone(), geometry, &config.transports, wake)
            .map_err(|error| Error::Transport(error.to_string()))?;

        let (transports, huge_pages) = (host.transports().to_vec(), region.huge_pages());
        let node = Node::new(geometry, config.lease, first_version());
        let event_loop = EventLoop::new(poll, listener, node, host, region)?;
        let stopping = Arc::new(AtomicBool::new(false));
        let flag = stopping.clone();
        let thread = thread::Builder::new().name("farkv-node".into());
        let thread = Some(thread.spawn(move || event_loop.run(&flag))?);
        Ok(Self { address, transports, huge_pages, stopping, waker, thread })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// What it serves, the best first.
    pub fn transports(&self) -> &[Transport] {
        &self.transports
    }

    /// Whether its region is in huge pages.
    pub fn huge_pages(&self) -> bool {
        self.huge_pages
    }

    /// Whether it still serves. If not, [`Server::stop`] says why.
    pub fn is_running(&self) -> bool {
        self.thread.as_ref().is_some_and(|thread| !thread.is_finished())
    }

    /// Stops the node as dropping it does, and reports any failure that it had.
    pub fn stop(mut self) -> Result<(), Error> {
        Ok(self.join()?)
    }

    fn join(&mut self) -> io::Result<()> {
        let Some(thread) = self.thread.take() else { return Ok(()) };
        self.stopping.store(true, Ordering::Release);
        self.waker.wake()?;
        thread.join().unwrap_or_else(|_| Err(io::Error::other("its thread panicked")))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Err(error) = self.join() {
            tracing::error!("the node failed: {error}");
        }
    }
}

/// Versions start from the clock, four to the nanosecond, which is faster than any node uses them.
/// So a version that a client kept from an earlier node matches nothing in this one.
fn first_version() -> u64 {
    let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    (since_1970.as_nanos() as u64).wrapping_mul(4)
}
