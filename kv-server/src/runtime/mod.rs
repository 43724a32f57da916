//! Runs a node: its region, its sockets and its thread.

mod auth;
mod connection;
mod event_loop;
mod handshake;
pub mod http;
mod listeners;
mod prometheus;

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    sync::{
        Arc, Mutex, PoisonError,
        mpsc::{self, Sender},
    },
    thread::{self, JoinHandle},
    time::{Duration, SystemTime},
};

use fabric::{
    Host, HostError, Region, Serving, Transport,
    fork::{self, Process},
};
use mio::{Poll, Waker};

#[cfg(feature = "cluster")]
pub use self::event_loop::Entrance;
#[cfg(feature = "program")]
pub use self::listeners::bind_socket;
use self::{
    auth::Auth,
    event_loop::{Command, EventLoop, WAKER},
    listeners::{ListenerKind, Listeners},
};
use crate::{
    Config, Error, Origin,
    node::Node,
    storage::{self, Claim, Opened, Snapshots, StoreFile},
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
    file: Option<Arc<SharedFile>>,
    /// Set once the store holds all that the snapshot does, and may replace it.
    snapshots: Option<Snapshots>,
    saver: Option<(Sender<()>, JoinHandle<()>)>,
    #[cfg(feature = "cluster")]
    membership: Option<crate::cluster::Membership>,
    waker: Arc<Waker>,
    process: Process,
    event_loop: Option<(Sender<Command>, JoinHandle<io::Result<bool>>)>,
}

/// The region's file, which the cluster's thread writes to as well.
#[derive(Debug)]
struct SharedFile {
    file: Mutex<StoreFile>,
    path: PathBuf,
    region: Arc<Region>,
}

/// Does some work on the region's file, if there is one.
fn with_file<T: Default>(
    shared: Option<&SharedFile>,
    work: impl FnOnce(&mut StoreFile, &Arc<Region>) -> io::Result<T>,
) -> Result<T, Error> {
    let Some(SharedFile { file, path, region }) = shared else { return Ok(T::default()) };
    let mut file = file.lock().unwrap_or_else(PoisonError::into_inner);
    work(&mut file, region).map_err(|why| Error::region(path, why))
}

impl Server {
    /// Makes or opens a store and serves it. Clients can connect as soon as this returns.
    pub fn start(config: Config) -> Result<Self, Error> {
        config.check()?;
        let (mut auth, addresses) = Auth::new(&config.network)?;
        #[cfg(feature = "cluster")]
        let joining = crate::cluster::Joining::new(&config, &addresses, auth.write_token())?;
        #[cfg(feature = "cluster")]
        let mark = joining.as_ref().map_or(0, |it| it.location.mark());
        #[cfg(not(feature = "cluster"))]
        let mark = 0;
        config.snapshot.as_deref().map(Snapshots::check).transpose()?;
        let claim = Claim::new(&config, mark)?;
        #[cfg(feature = "cluster")]
        claim.check(|it| joining.as_ref().map_or(Ok(()), |joining| joining.check_store(it)))?;
        // The sockets come after the claim, which waits for an earlier node of the region to let go
        // of them, and before the memory, which is slow to take.
        let poll = Poll::new()?;
        let (mut listeners, address, metrics_address) =
            Listeners::open(&config.network, &addresses, poll.registry())?;
        let advertised = config.network.advertised(address)?;
        let mut serving = Serving {
            transports: config.network.transports.clone(),
            rdma: config.network.rdma.clone(),
            has_readers: auth.has_readers(),
            omits_shm: mark != 0,
        };
        let placement = serving.place_near_card();
        let opened = claim.open()?;
        let identity = storage::random()?;
        auth.member = (mark != 0).then_some(identity);
        let Opened { region, geometry, origin, file, .. } = opened;
        let mut snapshots = None;
        if let Some(path) = config.snapshot {
            let own =
                listeners.listen(ListenerKind::Own, (Ipv4Addr::LOCALHOST, 0), poll.registry())?;
            let options = kv_client::Options::default().token(auth.own.clone());
            snapshots = Some(Snapshots::new(path, own, options, region.clone(), config.lease)?);
        }

        if serving.transports.is_empty() && file.as_ref().is_some_and(|it| !it.can_be_registered())
        {
            tracing::info!("not serving rdma: that needs a region on tmpfs, hugetlbfs or devdax");
            serving.transports = vec![Transport::Shm, Transport::Tcp];
            serving.transports.retain(|&it| mark == 0 || it != Transport::Shm);
        }
        let waker = Arc::new(Waker::new(poll.registry(), WAKER)?);
        let hosts_waker = waker.clone();
        let wake = Arc::new(move || _ = hosts_waker.wake());
        let unusable = |error: HostError| Error::Transport(error.to_string());
        let mut host = Host::new(region.clone(), geometry, &serving, wake).map_err(unusable)?;
        drop(placement);
        let pinned = host.fence_earlier().map_err(unusable)?;
        snapshots.iter_mut().for_each(|it| it.note_pinned(&pinned));
        let node = Node::open(&region, geometry, config.lease, first_version(), pinned);
        let node = node.map_err(io::Error::other)?;

        let mut this = Self {
            address,
            advertised,
            metrics_address,
            transports: host.transports().to_vec(),
            origin,
            region: region.clone(),
            file: file.zip(config.region).map(|(file, path)| {
                Arc::new(SharedFile { file: file.into(), path, region: region.clone() })
            }),
            snapshots: None,
            saver: None,
            #[cfg(feature = "cluster")]
            membership: None,
            waker,
            process: Process::current(),
            event_loop: None,
        };
        let was_loading = this.with_file(|file, _| Ok(file.was_loading()))?;
        this.with_file(|file, region| file.mark_in_use(region, was_loading))?;
        #[cfg(feature = "cluster")]
        let applicant = joining
            .map(|it| it.apply(identity, &this.advertised, geometry.shape(), opened.lineage));
        #[cfg(feature = "cluster")]
        let trouble = host.trouble_probe();
        let (event_loop, (sender, commands)) =
            (EventLoop::new(poll, listeners, auth, node, host, region), mpsc::channel());
        let thread = thread::Builder::new().name("farkv-node".into());
        this.event_loop = Some((sender, fork::spawn(thread, move || event_loop.run(&commands))?));

        this.take_up_snapshots(snapshots, config.snapshot_every, was_loading)?;
        this.command(Command::Open)?;
        #[cfg(feature = "cluster")]
        if let (Some(applicant), Some((sender, _))) = (applicant, &this.event_loop) {
            use crate::cluster::{Local, News};
            let (sender, waker, file) = (sender.clone(), this.waker.clone(), this.file.clone());
            let tell = Box::new(move |news| {
                let command = match news {
                    News::Map(number) => Command::Map(number),
                    News::Membership(it) => Command::Membership(it),
                };
                _ = sender.send(command).map(|()| waker.wake());
            });
            let recorder = Box::new(move |lineage: &layouts::region::Lineage| {
                with_file(file.as_deref(), |file, region| file.record(region, lineage))
            });
            let local = Local { tell, recorder, trouble: Box::new(move || trouble()) };
            let (membership, entrance) = applicant.start(local)?;
            this.membership = Some(membership);
            this.command(Command::Followers(entrance))?;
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
            && self.with_file(|file, _| Ok(file.is_past_snapshot()))?;
        if let Some(snapshots) = snapshots {
            if !is_current && let Some(snapshot) = snapshots.due_to_load(was_loading)? {
                self.with_file(|file, region| file.mark_in_use(region, true))?;
                snapshots.load(snapshot, first_version(), |node| self.replace_node(node))?;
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

    /// What it served when it started, the best first. A card that comes later takes the place of `shm`.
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
        self.process.is_current()
            && self.event_loop.as_ref().is_some_and(|(_, thread)| !thread.is_finished())
    }

    /// Fences every client, writes the snapshot and saves the region's file, if it has those, and
    /// reports any failure that it had.
    pub fn stop(mut self) -> Result<(), Error> {
        self.finish()
    }

    fn command(&self, command: Command) -> io::Result<()> {
        // A loop that has ended says why when it is joined.
        self.event_loop.as_ref().map(|(sender, _)| sender.send(command));
        self.waker.wake()
    }

    /// Returns once the event loop goes on with this node.
    fn replace_node(&self, node: Node) -> io::Result<()> {
        let (sender, replaced) = mpsc::channel();
        self.command(Command::Replace(Box::new(node), sender))?;
        replaced.recv().map_err(|_| io::Error::other("the node's event loop has ended"))
    }

    fn with_file<T: Default>(
        &self,
        work: impl FnOnce(&mut StoreFile, &Arc<Region>) -> io::Result<T>,
    ) -> Result<T, Error> {
        with_file(self.file.as_deref(), work)
    }

    /// In the child of a fork, the node is the parent's: its threads and its memory are not here.
    fn disown(&mut self) {
        #[cfg(feature = "cluster")]
        std::mem::forget(self.membership.take());
        std::mem::forget((self.saver.take(), self.snapshots.take(), self.event_loop.take()));
        std::mem::forget((self.file.take(), self.region.clone(), self.waker.clone()));
    }

    fn finish(&mut self) -> Result<(), Error> {
        if !self.process.is_current() {
            self.disown();
            return Ok(());
        }
        #[cfg(feature = "cluster")]
        drop(self.membership.take());
        if let Some((sender, thread)) = self.saver.take() {
            drop(sender);
            _ = thread.join();
        }
        let saved = self.snapshots.take().map_or(Ok(()), |snapshots| {
            let (sender, closed) = mpsc::channel();
            self.command(Command::Close(sender))?;
            let Ok(()) = closed.recv() else { return Ok(()) };
            snapshots.save_last()?;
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
