//! What a client is connected to.

use std::{sync::Arc, time::Duration};

#[cfg(feature = "cluster")]
use crate::cluster::Cluster;
use crate::{
    Error, Options, Transport,
    protocol::Stop,
    runtime::{Dialler, LaneWorker, Runtime},
};

#[derive(Clone, Debug)]
pub enum Store {
    Node(Arc<Runtime>),
    #[cfg(feature = "cluster")]
    Cluster(Arc<Cluster>),
}

impl Store {
    pub fn connect(address: &str, options: Options) -> Result<Self, Error> {
        #[cfg(feature = "cluster")]
        if let Some(location) = membership::Location::parse(address) {
            return Ok(Self::Cluster(Cluster::connect(&location?, options)?));
        }
        if address.starts_with("etcd://") {
            return Err(Error::Setting(
                "reaching a cluster needs a build with the feature `cluster`".into(),
            ));
        }
        Ok(Self::Node(Runtime::start(Dialler::new(address, options))?.into()))
    }

    #[inline(always)]
    pub fn node(&self) -> Option<&Runtime> {
        match self {
            Self::Node(runtime) => Some(runtime),
            #[cfg(feature = "cluster")]
            Self::Cluster(_) => None,
        }
    }

    /// Its options, meters and registered memory.
    #[inline(always)]
    pub fn shared(&self) -> &Dialler {
        match self {
            Self::Node(runtime) => &runtime.dialler,
            #[cfg(feature = "cluster")]
            Self::Cluster(cluster) => &cluster.dialler,
        }
    }

    /// Looks at the client of its node, or of any node of its cluster that is connected just now.
    pub fn look<T>(&self, look: impl FnOnce(&Runtime) -> T) -> Option<T> {
        match self {
            Self::Node(runtime) => Some(look(runtime)),
            #[cfg(feature = "cluster")]
            Self::Cluster(cluster) => cluster.with_connected(look),
        }
    }

    pub fn transport(&self) -> Transport {
        match self {
            Self::Node(runtime) => runtime.transport(),
            #[cfg(feature = "cluster")]
            Self::Cluster(cluster) => cluster.transport(),
        }
    }

    /// Does some work on a lane of its node, or of any node of its cluster.
    #[inline(always)]
    pub fn run<T>(
        &self,
        timeout: Duration,
        work: impl FnMut(&mut LaneWorker) -> Result<T, Stop>,
    ) -> Result<T, Error> {
        match self {
            Self::Node(runtime) => runtime.run(timeout, work),
            #[cfg(feature = "cluster")]
            Self::Cluster(cluster) => {
                cluster.with_any(fabric::Deadline::after(timeout), |it| it.run(timeout, work))
            }
        }
    }

    /// A store in which this client cannot clean only seems full.
    #[cold]
    pub fn explain_full(&self) -> Error {
        self.look(Runtime::explain_full).unwrap_or(Error::Full)
    }
}
