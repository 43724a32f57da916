//! What a client can tell of its connection and its node.

use fabric::{Deadline, Transport, control::greet};
use layouts::{
    control::{NodeStats, Opening},
    metrics::Metrics,
};

use crate::{Client, Error, Options, runtime::reach};

impl Client {
    /// Fails unless the node at this address is taking clients. It needs no token.
    pub fn check_ready(address: &str, options: &Options) -> Result<(), Error> {
        reach(address, options, &mut Deadline::after(options.timeout), greet).map(drop)
    }

    /// The transport in use.
    pub fn transport(&self) -> Transport {
        self.runtime.choice().transport
    }

    /// Why that transport, and no better one.
    pub fn transport_reason(&self) -> String {
        self.runtime.choice().reason
    }

    /// What the node serves, the best first.
    pub fn node_transports(&self) -> Vec<Transport> {
        self.runtime.served()
    }

    /// What the node knows without reading the index. This is quick, unlike [`Client::stats`].
    pub fn node_stats(&self) -> Result<NodeStats, Error> {
        self.runtime.ask(&Opening::Stats, self.timeout)
    }

    /// What this client and its clones have done since it connected.
    pub fn metrics(&self) -> Metrics {
        self.runtime.meters().read()
    }

    /// What all clients have reported to the node since it started. Each does so once a second.
    pub fn node_metrics(&self) -> Result<Metrics, Error> {
        self.runtime.ask(&Opening::Metrics, self.timeout)
    }
}
