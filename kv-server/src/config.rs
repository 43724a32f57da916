//! A node's settings.

use std::time::Duration;

use fabric::Transport;
use layouts::{Address, Geometry, Shape};

use crate::Error;

/// What a node does about a write for which cleaning finds too little room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
#[non_exhaustive]
pub enum WhenFull {
    /// Refuse it, and keep every key.
    #[default]
    Refuse,
    /// Drop keys that have not been read for long.
    Evict,
}

/// The settings of a node. Only the size has no default.
#[derive(Clone, Debug)]
pub struct Config {
    size: u64,
    shape: Option<Shape>,
    when_full: WhenFull,
    pub(crate) listen: String,
    pub(crate) transports: Vec<Transport>,
    pub(crate) lease: Duration,
}

impl Config {
    /// Where a node listens unless told otherwise.
    pub const DEFAULT_LISTEN: &str = "127.0.0.1:7420";
    /// The lease unless another is set.
    pub const DEFAULT_LEASE: Duration = Duration::from_secs(2);
    const MIN_LEASE: Duration = Duration::from_millis(20);
    const MAX_LEASE: Duration = Duration::from_secs(24 * 3600);

    /// A node whose index and log together take `size` bytes: from 4 MiB to 16 TiB.
    pub fn new(size: u64) -> Self {
        Self {
            size,
            shape: None,
            when_full: WhenFull::default(),
            listen: Self::DEFAULT_LISTEN.to_owned(),
            transports: Vec::new(),
            lease: Self::DEFAULT_LEASE,
        }
    }

    /// Listens at `HOST:PORT`. Port 0 picks a free one.
    pub fn listen(mut self, address: impl Into<String>) -> Self {
        self.listen = address.into();
        self
    }

    /// Serves these transports. With none, `rdma,tcp` if there is a usable device, else `shm,tcp`.
    pub fn transports(mut self, transports: &[Transport]) -> Self {
        self.transports = transports.to_vec();
        self
    }

    /// Fences a client that has not answered for this long: from 20 ms to a day.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.lease = lease;
        self
    }

    /// Makes it a store that refuses writes when it is full, which is the default, or a cache.
    pub fn when_full(mut self, when_full: WhenFull) -> Self {
        self.when_full = when_full;
        self
    }

    /// For tests: lays the region out exactly so, whatever the size says.
    #[doc(hidden)]
    pub fn shape(mut self, shape: Shape) -> Self {
        self.shape = Some(shape);
        self
    }

    /// Checks the settings, and lays out the region.
    pub(crate) fn geometry(&self, seed: u64) -> Result<Geometry, Error> {
        if !(Self::MIN_LEASE..=Self::MAX_LEASE).contains(&self.lease) {
            let why = format!("a lease of {:?} is not between 20 ms and a day", self.lease);
            return Err(Error::Setting(why));
        }
        if self.shape.is_none() && !(Shape::MIN_REGION_BYTES..=Address::LIMIT).contains(&self.size)
        {
            let why = format!("a size of {} bytes is not between 4 MiB and 16 TiB", self.size);
            return Err(Error::Setting(why));
        }
        let shape = self.shape.unwrap_or_else(|| Shape::new(self.size, seed));
        Geometry::new(Shape { evicts: self.when_full == WhenFull::Evict, ..shape })
            .map_err(|error| Error::Setting(error.to_string()))
    }
}
