//! Loads and rewrites a node's snapshot.
//!
//! A client in the node's process writes it. It is loaded straight into the region, because puts
//! in its order would pack a full store worse than it was, and not fit.

mod bins;
mod blocks;
mod index;
mod inspect;
mod layout;
mod space;

use std::{
    fs::File,
    io::{self, ErrorKind, Seek, Write},
    net::SocketAddr,
    ops::ControlFlow,
    path::{Path, PathBuf},
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError, Sender, TryRecvError},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant, SystemTime},
};

use bytesize::ByteSize;
use fabric::Region;
use kv_client::{
    Client, Options,
    snapshot::{self, Replacement, Summary},
};
use layouts::{Address, Geometry, Moment, SegmentId, region};
use rustix::process::{Resource, getrlimit};

use self::layout::{Demand, Failure};
use crate::{Error, node::Node};

/// The deadline of each call. Nobody waits for one, and a stalled client can hold a load up.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub struct Snapshots {
    path: PathBuf,
    /// Where the node takes its own client.
    node: SocketAddr,
    options: Options,
    region: Arc<Region>,
    lease: Duration,
    /// Whether a stopped client of an earlier node may yet change the region.
    has_stalled_client: bool,
}

/// A snapshot that has been checked whole.
#[derive(Debug)]
pub struct Checked {
    file: File,
    demand: Demand,
}

impl Snapshots {
    /// Finds out now, and not when it is too late, that the file cannot be replaced.
    pub fn check(path: &Path) -> Result<(), Error> {
        Replacement::create(path).map(drop).map_err(|cause| Error::snapshot(path, cause))
    }

    /// Fails if there is no room to save what the last snapshot holds, and warns if there is none for a full store.
    pub fn new(
        path: PathBuf,
        node: SocketAddr,
        options: Options,
        region: Arc<Region>,
        lease: Duration,
    ) -> Result<Self, Error> {
        let path = std::path::absolute(&path).map_err(|cause| Error::snapshot(&path, cause))?;
        let options = options.without_environment().cache_bytes(0).timeout(PATIENCE);
        let this = Self { path, node, options, region, lease, has_stalled_client: false };
        this.check_room().map_err(|cause| this.error(cause)).map(|()| this)
    }

    /// Takes the segments that stalled batches of an earlier node's clients have pinned.
    pub fn note_pinned(&mut self, pinned: &[SegmentId]) {
        self.has_stalled_client = !pinned.is_empty();
    }

    /// An entry is shorter than its record, so no snapshot is longer than its region. A store that
    /// never fills needs less, so a lack of that much is no reason to refuse it.
    fn check_room(&self) -> io::Result<()> {
        let (last, full) = (self.path.metadata().map_or(0, |it| it.len()), self.region.bytes());
        let limits = [
            (
                Replacement::create(&self.path)?.room()?,
                "is free there; free some, or choose another place",
            ),
            (
                getrlimit(Resource::Fsize).current,
                "is the limit on a file's size; raise `ulimit -f`",
            ),
        ];
        for (room, advice) in limits {
            let Some(room) = room.filter(|&it| it < full) else { continue };
            let [room, last, full] = [room, last, full].map(ByteSize);
            if room < last {
                let why = format!(
                    "saving it again takes {last} beside the last snapshot, and {room} {advice}"
                );
                return Err(io::Error::new(ErrorKind::StorageFull, why));
            }
            tracing::warn!(
                "the snapshot {:?} may not be saved: a full store takes up to {full} beside the last snapshot, and {room} {advice}",
                self.path
            );
        }
        Ok(())
    }

    fn error(&self, cause: impl Into<snapshot::Error>) -> Error {
        Error::snapshot(&self.path, cause)
    }

    fn connect(&self) -> Result<Client, snapshot::Error> {
        Ok(Client::connect_with(self.node, self.options.clone())?)
    }

    /// It is read each time, since a load changes the seed.
    fn geometry(&self) -> Result<Geometry, snapshot::Error> {
        let mut bytes = [0; region::HEADER_BYTES as usize];
        self.region.read(Address(0), &mut bytes).expect("a region has a header");
        Ok(region::Header::parse(&bytes).map_err(io::Error::other)?.geometry)
    }

    /// The snapshot, if there is one and it is to be loaded.
    pub fn due_to_load(&self, was_loading: bool) -> Result<Option<Checked>, Error> {
        let check = || -> Result<_, snapshot::Error> {
            let mut file = match File::open(&self.path) {
                Err(error) if error.kind() == ErrorKind::NotFound && !was_loading => {
                    return Ok(None);
                }
                file => file?,
            };
            let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
            let (geometry, now) = (self.geometry()?, Moment(since_1970.as_micros() as u64));
            if !was_loading
                && (file.metadata()?.len() == 0 || inspect::has_keys(&self.region, geometry, now))
            {
                return Ok(None);
            }
            let demand = Demand::of(&file, &geometry, now)?;
            file.rewind()?;
            Ok(Some(Checked { file, demand }))
        };
        check().map_err(|cause| self.error(cause))
    }

    /// `replace_node` returns once the event loop, which has had no client, goes on with that node.
    pub fn load(
        &self,
        Checked { mut file, demand }: Checked,
        least_version: u64,
        replace_node: impl Fn(Node) -> io::Result<()>,
    ) -> Result<(), Error> {
        let load = || -> Result<u64, snapshot::Error> {
            let (region, geometry, lease) = (&*self.region, self.geometry()?, self.lease);
            if self.has_stalled_client {
                return Ok(self.connect()?.restore_unchecked(file)?.keys);
            }
            let placeholder = Node::placeholder(region, geometry, lease, least_version);
            let first_version = placeholder.next_version();
            replace_node(placeholder)?;
            let outcome = layout::lay_out(region, geometry, &file, demand, first_version);
            let geometry = self.geometry()?;
            let next_version = outcome.as_ref().map_or(first_version, |it| it.next_version);
            if outcome.is_err() {
                layout::clear(region, geometry);
            }
            if region.flushes() {
                region.write_back([(Address(0), region.bytes())]);
            }
            let node = Node::open(region, geometry, lease, next_version, Vec::new());
            replace_node(node.map_err(io::Error::other)?)?;
            match outcome {
                Ok(loaded) => Ok(loaded.keys),
                Err(Failure::Snapshot(error)) => Err(error),
                Err(Failure::Full) if geometry.shape().evicts => {
                    tracing::warn!(
                        "the snapshot holds more than this store, so some keys are evicted"
                    );
                    file.rewind()?;
                    Ok(self.connect()?.restore_unchecked(file)?.keys)
                }
                Err(Failure::Full) => {
                    let size = ByteSize(region.bytes());
                    let why = format!(
                        "the store is full before all of it is loaded; start a node larger than {size}, \
                         or with the --format of the node that saved the snapshot"
                    );
                    Err(io::Error::new(ErrorKind::StorageFull, why).into())
                }
            }
        };
        let keys = load().map_err(|cause| self.error(cause))?;
        tracing::info!("loaded {keys} keys from {:?}", self.path);
        Ok(())
    }

    fn dump(
        &self,
        out: impl Write,
        mut goes_on: impl FnMut() -> bool,
    ) -> Result<Summary, snapshot::Error> {
        // Before the client connects, since it may be given records to move.
        let packing = inspect::packing(&self.region, self.geometry()?);
        let progress =
            |_| if goes_on() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) };
        let summary = self.connect()?.dump_with_packing(out, Some(&packing), progress)?;
        if summary.corrupt_keys > 0 {
            tracing::warn!("the snapshot lacks {} keys that are corrupt", summary.corrupt_keys);
        }
        Ok(summary)
    }

    fn write_partial(
        &self,
        goes_on: impl FnMut() -> bool,
    ) -> Result<(Replacement, Summary), snapshot::Error> {
        let mut file = Replacement::create_unchecked(&self.path)?;
        self.dump(&mut file, goes_on).map(|summary| (file, summary))
    }

    fn commit(&self, (file, summary): (Replacement, Summary)) -> Result<(), Error> {
        file.commit().map_err(|cause| self.error(cause))?;
        tracing::info!("saved {} keys to {:?}", summary.keys, self.path);
        Ok(())
    }

    fn save(&self, goes_on: impl FnMut() -> bool) -> Result<(), Error> {
        self.commit(self.write_partial(goes_on).map_err(|cause| self.error(cause))?)
    }

    /// For a node that stops, and so has no later chance. Where nothing can be written beside the
    /// file, it saves to the folder for temporary files, and the error says where.
    pub fn save_last(&self) -> Result<(), Error> {
        let cause = match self.write_partial(|| true) {
            Ok(written) => return self.commit(written),
            Err(cause) => cause,
        };
        let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros();
        let name = format!("farkv-{since_1970}-{}.snap", std::process::id());
        let elsewhere = Self { path: std::env::temp_dir().join(name), ..self.clone() };
        let outcome = match elsewhere.save(|| true) {
            Ok(()) => format!(
                "the new snapshot is whole in {:?}: move it to {:?} before the next start",
                elsewhere.path, self.path
            ),
            Err(error) => format!("a second try failed too: {error}"),
        };
        Err(self.error(io::Error::other(format!("{cause}; {outcome}"))))
    }

    /// Saves on a thread, until the sender is dropped.
    pub fn repeat(self, interval: Duration) -> std::io::Result<(Sender<()>, JoinHandle<()>)> {
        let (sender, receiver) = mpsc::channel();
        let thread = fabric::fork::spawn(
            thread::Builder::new().name("farkv-snapshots".into()),
            move || {
                let mut began = Instant::now();
                while receiver.recv_timeout(interval.saturating_sub(began.elapsed()))
                    == Err(RecvTimeoutError::Timeout)
                {
                    began = Instant::now();
                    match self.save(|| receiver.try_recv() == Err(TryRecvError::Empty)) {
                        Ok(()) | Err(Error::Snapshot { cause: snapshot::Error::Cancelled, .. }) => {
                        }
                        Err(error) => tracing::error!("{error}; the last one is kept"),
                    }
                }
            },
        )?;
        Ok((sender, thread))
    }
}
