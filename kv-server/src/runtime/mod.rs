//! Runs a node: its region, its sockets and its thread.

mod connection;
mod doors;
mod event_loop;
mod gate;
mod http;
mod prometheus;
mod reception;

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    sync::{
        Arc,
        mpsc::{self, Sender},
    },
    thread::{self, JoinHandle},
    time::{Duration, SystemTime},
};

use fabric::{Host, HostError, Region, Serving, Transport};
use mio::{Poll, Waker};

use self::{
    doors::{Door, Doors},
    event_loop::{EventLoop, Order, WAKER},
    gate::Gate,
};
use crate::{
    Config, Error, Origin,
    node::Node,
    storage::{self, Opened, Snapshots, StoreFile},
};

/// A running memory node. Dropping it stops the node cleanly.
#[derive(Debug)]
pub struct Server {
    address: SocketAddr,
    advertised: String,
    metrics_address: Option<SocketAddr>,
    transports: Vec<Transport>,
    origin: Origin,
    region: Arc<Region>,
    file: Option<(StoreFile, PathBuf)>,
    /// Set once the store holds all that the snapshot does, and may replace it.
    snapshots: Option<Snapshots>,
    saver: Option<(Sender<()>, JoinHandle<()>)>,
    #[cfg(feature = "cluster")]
    membership: Option<crate::cluster::Membership>,
    waker: Arc<Waker>,
    event_loop: Option<(Sender<Order>, JoinHandle<io::Result<bool>>)>,
}

impl Server {
    /// Makes or opens a store and serves it. Clients can connect as soon as this returns.
    pub fn start(config: Config) -> Result<Self, Error> {
        config.check()?;
        let (mut gate, addresses) = Gate::new(&config.network)?;
        #[cfg(feature = "cluster")]
        let joining = crate::cluster::Joining::new(&config, &addresses, gate.write_token())?;
        #[cfg(feature = "cluster")]
        let mark = joining.as_ref().map_or(0, |it| it.location.mark());
        #[cfg(not(feature = "cluster"))]
        let mark = 0;
        config.snapshot.as_deref().map(Snapshots::check).transpose()?;
        // An earlier node of this region has let go of the address once it has of the file.
        let Opened { region, geometry, origin, file, identity } = storage::open(&config, mark)?;
        gate.member = (mark != 0).then_some(identity);
        let (network, poll) = (config.network, Poll::new()?);
        let (mut doors, address, metrics_address) =
            Doors::open(&network, &addresses, poll.registry())?;
        let mut snapshots = None;
        if let Some(path) = config.snapshot {
            let own = doors.listen(Door::Own, (Ipv4Addr::LOCALHOST, 0), poll.registry())?;
            let options = kv_client::Options::default().token(gate.own.clone());
            snapshots = Some(Snapshots::new(path, own, options));
        }

        let mut transports = network.transports;
        if transports.is_empty() && file.as_ref().is_some_and(|it| !it.can_be_registered()) {
            tracing::info!("not serving rdma: that needs a region on tmpfs, hugetlbfs or devdax");
            transports = vec![Transport::Shm, Transport::Tcp];
            transports.retain(|&it| mark == 0 || it != Transport::Shm);
        }
        let waker = Arc::new(Waker::new(poll.registry(), WAKER)?);
        let hosts_waker = waker.clone();
        let wake = Arc::new(move || _ = hosts_waker.wake());
        let unusable = |error: HostError| Error::Transport(error.to_string());
        let serving = Serving {
            transports,
            rdma: network.rdma,
            has_readers: gate.has_readers(),
            shuns_shm: mark != 0,
        };
        let mut host = Host::new(region.clone(), geometry, &serving, wake).map_err(unusable)?;
        let pinned = host.fence_earlier().map_err(unusable)?;
        let node = Node::open(&region, geometry, config.lease, first_version(), pinned);
        let node = node.map_err(io::Error::other)?;

        let mut this = Self {
            address,
            advertised: network.advertise.unwrap_or_else(|| address.to_string()),
            metrics_address,
            transports: host.transports().to_vec(),
            origin,
            region: region.clone(),
            file: file.zip(config.region),
            snapshots: None,
            saver: None,
            #[cfg(feature = "cluster")]
            membership: None,
            waker,
            event_loop: None,
        };
        let was_loading = this.file.as_ref().is_some_and(|it| it.0.was_loading());
        this.with_file(|file, region| file.mark_in_use(region, was_loading))?;
        let (event_loop, (sender, orders)) =
            (EventLoop::new(poll, doors, gate, node, host, region), mpsc::channel());
        let thread = thread::Builder::new().name("farkv-node".into());
        this.event_loop = Some((sender, thread.spawn(move || event_loop.run(&orders))?));

        this.take_up_snapshots(snapshots, config.snapshot_every, was_loading)?;
        this.order(Order::Open)?;
        #[cfg(feature = "cluster")]
        if let (Some(joining), Some((sender, _))) = (joining, &this.event_loop) {
            let (sender, waker) = (sender.clone(), this.waker.clone());
            let tell_node = move |map| _ = sender.send(Order::Map(map)).map(|()| waker.wake());
            this.membership =
                Some(joining.start(identity, &this.advertised, geometry.shape(), tell_node)?);
        }
        Ok(this)
    }

    /// Loads the snapshot if that is due, and from then on keeps it.
    fn take_up_snapshots(
        &mut self,
        snapshots: Option<Snapshots>,
        interval: Option<Duration>,
        was_loading: bool,
    ) -> Result<(), Error> {
        // A store that clients have emptied must not get their keys back.
        let is_current = !was_loading
            && self.origin == Origin::Reopened
            && self.file.as_ref().is_some_and(|it| it.0.is_past_snapshot());
        if let Some(snapshots) = snapshots {
            if !is_current && let Some(snapshot) = snapshots.due_to_load(was_loading)? {
                self.with_file(|file, region| file.mark_in_use(region, true))?;
                snapshots.load(snapshot)?;
                self.with_file(|file, region| file.mark_in_use(region, false))?;
                self.origin = Origin::Snapshot;
            }
            self.saver = interval.map(|it| snapshots.clone().repeat(it)).transpose()?;
            self.snapshots = Some(snapshots);
        }
        let has_snapshots = self.snapshots.is_some();
        self.with_file(|file, region| file.mark_past_snapshot(region, has_snapshots))
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Where others are to reach it.
    pub fn advertised(&self) -> &str {
        &self.advertised
    }

    /// Where it serves its metrics, if it does.
    pub fn metrics_address(&self) -> Option<SocketAddr> {
        self.metrics_address
    }

    /// What it serves, the best first.
    pub fn transports(&self) -> &[Transport] {
        &self.transports
    }

    /// The size of its region.
    pub fn size(&self) -> u64 {
        self.region.bytes()
    }

    /// Whether its region is in huge pages.
    pub fn huge_pages(&self) -> bool {
        self.region.huge_pages()
    }

    /// Where its store came from.
    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    /// Whether it still serves. If not, [`Server::stop`] says why.
    pub fn is_running(&self) -> bool {
        self.event_loop.as_ref().is_some_and(|(_, thread)| !thread.is_finished())
    }

    /// Fences every client, writes the snapshot and saves the region's file, if it has those, and
    /// reports any failure that it had.
    pub fn stop(mut self) -> Result<(), Error> {
        self.finish()
    }

    fn order(&self, order: Order) -> io::Result<()> {
        // A loop that has ended says why when it is joined.
        self.event_loop.as_ref().map(|(sender, _)| sender.send(order));
        self.waker.wake()
    }

    fn with_file(
        &mut self,
        work: impl FnOnce(&mut StoreFile, &Region) -> io::Result<()>,
    ) -> Result<(), Error> {
        let Some((file, path)) = &mut self.file else { return Ok(()) };
        work(file, &self.region).map_err(|why| Error::region(path, why))
    }

    fn finish(&mut self) -> Result<(), Error> {
        #[cfg(feature = "cluster")]
        drop(self.membership.take());
        if let Some((sender, thread)) = self.saver.take() {
            drop(sender);
            _ = thread.join();
        }
        let saved = self.snapshots.take().map_or(Ok(()), |snapshots| {
            let (sender, closed) = mpsc::channel();
            self.order(Order::Close(sender))?;
            let Ok(()) = closed.recv() else { return Ok(()) };
            snapshots.save(|| true)?;
            self.with_file(|file, region| file.mark_past_snapshot(region, false))
        });
        let Some((sender, thread)) = self.event_loop.take() else { return saved };
        drop(sender);
        self.waker.wake()?;
        let is_quiet =
            thread.join().unwrap_or_else(|_| Err(io::Error::other("its thread panicked")))?;
        self.with_file(|file, region| file.close(region, is_quiet)).and(saved)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Err(error) = self.finish() {
            tracing::error!("the node failed: {error}");
        }
    }
}

/// Versions start from the clock, four to the nanosecond, which is faster than any node uses them.
/// So a version that a client kept from another store at this address matches nothing in this one.
fn first_version() -> u64 {
    let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    (since_1970.as_nanos() as u64).wrapping_mul(4)
}
