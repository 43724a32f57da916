//! Loads and rewrites a node's snapshot, as a client of that node.

use std::{
    fs::File,
    io::ErrorKind,
    net::SocketAddr,
    ops::ControlFlow,
    path::{Path, PathBuf},
    sync::mpsc::{self, RecvTimeoutError, Sender, TryRecvError},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use kv_client::{
    Client, Options,
    snapshot::{self, Replacement},
};

use crate::Error;

/// The deadline of each call. Nobody waits for one, and a stalled client can hold a load up.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug)]
pub struct Snapshots {
    path: PathBuf,
    /// Where the node takes its own client.
    node: SocketAddr,
    options: Options,
}

impl Snapshots {
    /// Finds out now, and not when it is too late, that the file cannot be replaced.
    pub fn check(path: &Path) -> Result<(), Error> {
        Replacement::create(path).map(drop).map_err(|cause| Error::snapshot(path, cause))
    }

    pub fn new(path: PathBuf, node: SocketAddr, options: Options) -> Self {
        Self { path, node, options: options.without_environment().cache_bytes(0).timeout(PATIENCE) }
    }

    fn with_client<T>(
        &self,
        work: impl FnOnce(&Client) -> Result<T, snapshot::Error>,
    ) -> Result<T, Error> {
        let client = Client::connect_with(self.node, self.options.clone()).map_err(Into::into);
        client.and_then(|it| work(&it)).map_err(|cause| Error::snapshot(&self.path, cause))
    }

    /// The snapshot, checked whole, if there is one and it is to be loaded.
    pub fn due_to_load(&self, was_loading: bool) -> Result<Option<File>, Error> {
        self.with_client(|client| {
            let file = match File::open(&self.path) {
                Err(error) if error.kind() == ErrorKind::NotFound && !was_loading => {
                    return Ok(None);
                }
                file => file?,
            };
            let has_keys = || match client.scan("").next().transpose() {
                Err(kv_client::Error::Corrupt(_)) => Ok(true),
                first => first.map(|it| it.is_some()),
            };
            if !was_loading && (file.metadata()?.len() == 0 || has_keys()?) {
                return Ok(None);
            }
            snapshot::verify(File::open(&self.path)?).map(|_| Some(file))
        })
    }

    pub fn load(&self, file: File) -> Result<(), Error> {
        let summary = self.with_client(|client| client.restore_unchecked(file))?;
        tracing::info!("loaded {} keys from {:?}", summary.keys, self.path);
        Ok(())
    }

    pub fn save(&self, mut goes_on: impl FnMut() -> bool) -> Result<(), Error> {
        let progress =
            |_| if goes_on() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) };
        let summary = self.with_client(|client| {
            let mut file = Replacement::create(&self.path)?;
            let summary = client.dump(&mut file, progress)?;
            Ok(file.commit().map(|()| summary)?)
        })?;
        tracing::info!("saved {} keys to {:?}", summary.keys, self.path);
        if summary.corrupt_keys > 0 {
            tracing::warn!("the snapshot lacks {} keys that are corrupt", summary.corrupt_keys);
        }
        Ok(())
    }

    /// Saves on a thread, until the sender is dropped.
    pub fn repeat(self, interval: Duration) -> std::io::Result<(Sender<()>, JoinHandle<()>)> {
        let (sender, receiver) = mpsc::channel();
        let thread = thread::Builder::new().name("farkv-snapshots".into()).spawn(move || {
            let mut began = Instant::now();
            while receiver.recv_timeout(interval.saturating_sub(began.elapsed()))
                == Err(RecvTimeoutError::Timeout)
            {
                began = Instant::now();
                match self.save(|| receiver.try_recv() == Err(TryRecvError::Empty)) {
                    Ok(()) | Err(Error::Snapshot { cause: snapshot::Error::Cancelled, .. }) => {}
                    Err(error) => tracing::error!("{error}; the last one is kept"),
                }
            }
        })?;
        Ok((sender, thread))
    }
}
