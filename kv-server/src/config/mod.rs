//! A node's settings.

mod network;

use std::{path::PathBuf, time::Duration};

use layouts::{Address, Format, Geometry, Shape};

pub use self::network::Atomics;
pub(crate) use self::network::Network;
use crate::Error;

/// What a node does about a write for which cleaning finds too little room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "program", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum WhenFull {
    /// Refuse it, and keep every key.
    #[default]
    Refuse,
    /// Drop keys that have not been read for long.
    Evict,
}

/// Which failures an acknowledged write survives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "program", derive(clap::ValueEnum))]
#[non_exhaustive]
pub enum Durability {
    /// A crash of the node's process, if its region is in a file. Not a crash of its host.
    #[default]
    None,
    /// A power cut. The region must be a devdax device.
    Flush,
}

/// The settings of a node.
#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) size: Option<u64>,
    shape: Option<Shape>,
    pub(crate) format: Option<Format>,
    when_full: Option<WhenFull>,
    durability: Durability,
    pub(crate) region: Option<PathBuf>,
    pub(crate) snapshot: Option<PathBuf>,
    pub(crate) snapshot_every: Option<Duration>,
    pub(crate) network: Network,
    pub(crate) lease: Duration,
    /// The endpoints of etcd, and the name of the cluster.
    pub(crate) cluster: Option<(String, String)>,
    /// The identity of a store whose out-of-date keys may be served.
    pub(crate) accepted_store: Option<u64>,
    #[cfg(feature = "cluster")]
    pub(crate) etcd: kv_client::EtcdCredentials,
    #[cfg(feature = "cluster")]
    pub(crate) tls_ca: Option<PathBuf>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            size: None,
            shape: None,
            format: None,
            when_full: None,
            durability: Durability::default(),
            region: None,
            snapshot: None,
            snapshot_every: None,
            network: Network::default(),
            lease: Self::DEFAULT_LEASE,
            cluster: None,
            accepted_store: None,
            #[cfg(feature = "cluster")]
            etcd: kv_client::EtcdCredentials::default(),
            #[cfg(feature = "cluster")]
            tls_ca: None,
        }
    }
}

impl Config {
    /// The size of a new store unless another is set. On a devdax device it is all of that.
    pub const DEFAULT_SIZE: u64 = 1 << 30;
    /// The lease unless another is set.
    pub const DEFAULT_LEASE: Duration = Duration::from_secs(2);
    const MIN_LEASE: Duration = Duration::from_millis(20);
    const MAX_LEASE: Duration = Duration::from_secs(24 * 3600);

    /// A node whose index and log together take `size` bytes: from 4 MiB to 16 TiB.
    pub fn new(size: u64) -> Self {
        Self { size: Some(size), ..Self::default() }
    }

    /// Keeps the store in this file or devdax device, and opens the one that is there.
    ///
    /// That one's size, [format](Self::format) and [policy](Self::when_full) stand, and to set others is an error.
    pub fn region(mut self, path: impl Into<PathBuf>) -> Self {
        self.region = Some(path.into());
        self
    }

    /// Gives a new store this format. The default is 1, the only one that clients of release 0.1 can
    /// use. Format 2 needs fewer verbs.
    pub fn format(mut self, format: Format) -> Self {
        self.format = Some(format);
        self
    }

    /// Says when a write is acknowledged.
    pub fn durability(mut self, durability: Durability) -> Self {
        self.durability = durability;
        self
    }

    /// Loads this snapshot at the start if the store is empty, and rewrites it at a clean stop.
    pub fn snapshot(mut self, path: impl Into<PathBuf>) -> Self {
        self.snapshot = Some(path.into());
        self
    }

    /// Rewrites the snapshot this often as well.
    pub fn snapshot_every(mut self, interval: Duration) -> Self {
        self.snapshot_every = Some(interval);
        self
    }

    /// Fences a client that has not answered for this long: from 20 ms to a day.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.lease = lease;
        self
    }

    /// Makes it a store that refuses writes when it is full, which is the default, or a cache.
    pub fn when_full(mut self, when_full: WhenFull) -> Self {
        self.when_full = Some(when_full);
        self
    }

    /// Makes it a node of the cluster of this name in an etcd, whose endpoints have commas between
    /// them. It serves `rdma` and `tcp`, and counts as down once etcd has not heard from it for a
    /// [lease](Self::lease). A client that names the node itself can only read.
    #[cfg(feature = "cluster")]
    pub fn cluster(mut self, endpoints: impl Into<String>, name: impl Into<String>) -> Self {
        self.cluster = Some((endpoints.into(), name.into()));
        self
    }

    /// Serves the keys whose up-to-date copies are all down from a region that is out of date, which
    /// undoes the later writes to them. A node that needs this stays out, and logs the identity to
    /// give. That changes once the node has joined, so the setting cannot accept a later copy.
    #[cfg(feature = "cluster")]
    pub fn accept_stale(mut self, identity: u64) -> Self {
        self.accepted_store = Some(identity);
        self
    }

    /// The authorities of the other nodes' certificates, in PEM. The default is `FARKV_TLS_CA`.
    #[cfg(feature = "cluster")]
    pub fn tls_ca(mut self, path: impl Into<PathBuf>) -> Self {
        self.tls_ca = Some(path.into());
        self
    }

    /// What that etcd asks of its clients. The default is the `FARKV_ETCD_*` variables.
    #[cfg(feature = "cluster")]
    pub fn etcd(mut self, credentials: kv_client::EtcdCredentials) -> Self {
        self.etcd = credentials;
        self
    }

    /// For tests: lays the region out exactly so, whatever the size says.
    #[doc(hidden)]
    pub fn shape(mut self, shape: Shape) -> Self {
        self.shape = Some(shape);
        self
    }

    pub(crate) fn evicts(&self) -> Option<bool> {
        self.when_full.map(|it| it == WhenFull::Evict)
    }

    pub(crate) fn flushes(&self) -> bool {
        self.durability == Durability::Flush
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let why = if !(Self::MIN_LEASE..=Self::MAX_LEASE).contains(&self.lease) {
            &format!("a lease of {:?} is not between 20 ms and a day", self.lease)
        } else if self.flushes() && self.region.is_none() {
            "flushing needs a region on a devdax device, such as /dev/dax0.0"
        } else if self.snapshot_every.is_some() && self.snapshot.is_none() {
            "an interval for snapshots needs a file for them"
        } else if self.snapshot_every.is_some_and(|it| it.is_zero()) {
            "the interval between snapshots must be above zero"
        } else if self.cluster.is_some() && self.snapshot.is_some() {
            "a node of a cluster keeps no snapshot of its own; use `kv dump` on the cluster"
        } else if self.cluster.is_some()
            && self.network.transports.contains(&fabric::Transport::Shm)
        {
            "a node of a cluster serves rdma and tcp, not shm, whose fence lets a write land late"
        } else if self.accepted_store.is_some() && (self.cluster.is_none() || self.region.is_none())
        {
            "only a node of a cluster that has a region can accept a stale one"
        } else if self.network.max_clients == 0 {
            "a node must take at least one client"
        } else if let Err(why) = self.network.rdma.check() {
            &why.to_string()
        } else {
            return self.network.advertised(([127, 0, 0, 1], 1).into()).map(drop);
        };
        Err(Error::Setting(why.to_owned()))
    }

    /// Lays out a new region, of the `usual` size unless one is set.
    pub(crate) fn geometry(&self, usual: u64, seed: u64) -> Result<Geometry, Error> {
        let size = self.size.unwrap_or(usual);
        if self.shape.is_none() && !(Shape::MIN_REGION_BYTES..=Address::LIMIT).contains(&size) {
            let why = format!("a size of {size} bytes is not between 4 MiB and 16 TiB");
            return Err(Error::Setting(why));
        }
        let shape = self.shape.unwrap_or_else(|| Shape::new(size, seed));
        let (evicts, format) =
            (self.evicts().unwrap_or_default(), self.format.unwrap_or(shape.format));
        Geometry::new(Shape { evicts, format, ..shape })
            .map_err(|error| Error::Setting(error.to_string()))
    }
}
