//! What a client can tell of its connection and its node.

use fabric::{
    Deadline, Transport,
    control::{greet, open},
};
use layouts::{
    control::{NodeStats, Opening},
    metrics::Metrics,
};
use serde::de::DeserializeOwned;

use crate::{
    Client, Error, Options,
    runtime::{Dialler, Runtime, reach},
};

impl Client {
    /// Fails unless the node at this address is taking clients, or every partition of the cluster
    /// there has a node that is up. It needs no token.
    pub fn check_ready(address: impl ToString, options: &Options) -> Result<(), Error> {
        let address = &address.to_string();
        #[cfg(feature = "cluster")]
        if let Some(location) = membership::Location::parse(address) {
            return super::cluster::check_ready(&location?, options);
        }
        reach(address, options, &mut Deadline::after(options.timeout), greet).map(drop)
    }

    /// The transport in use.
    pub fn transport(&self) -> Transport {
        if self.is_inherited() {
            return self.store.shared().options.transport.unwrap_or(Transport::Tcp);
        }
        self.store.transport()
    }

    /// Why that transport, and no better one.
    pub fn transport_reason(&self) -> String {
        if let Err(error) = self.check_process() {
            return error.to_string();
        }
        self.store.look(|it| it.choice().reason).unwrap_or_else(|| "it was the last in use".into())
    }

    /// What the node serves, the best first.
    pub fn node_transports(&self) -> Vec<Transport> {
        self.check_process()
            .ok()
            .and_then(|()| self.store.look(Runtime::served))
            .unwrap_or_default()
    }

    /// What the node knows without reading the index, or the sum for a cluster's nodes. This is
    /// quick, unlike [`Client::stats`].
    pub fn node_stats(&self) -> Result<NodeStats, Error> {
        self.ask_all(&Opening::Stats, NodeStats::add)
    }

    /// What this client and its clones have done since it connected.
    pub fn metrics(&self) -> Metrics {
        self.check_process().map(|()| self.store.shared().meters.read()).unwrap_or_default()
    }

    /// What all clients have reported to the node since it started. Each does so once a second.
    pub fn node_metrics(&self) -> Result<Metrics, Error> {
        self.ask_all(&Opening::Metrics, Metrics::add)
    }

    /// The addresses of the nodes that are up.
    pub(super) fn nodes(&self) -> Vec<String> {
        #[cfg(feature = "cluster")]
        if let super::store::Store::Cluster(cluster) = &self.store {
            return cluster
                .map()
                .nodes
                .iter()
                .filter(|it| it.is_up)
                .map(|it| it.address.clone())
                .collect();
        }
        vec![self.store.shared().address.clone()]
    }

    /// Asks each node something, on a connection of its own.
    fn ask_all<T: DeserializeOwned + Default>(
        &self,
        opening: &Opening,
        add: impl Fn(&mut T, &T),
    ) -> Result<T, Error> {
        self.check_process()?;
        let Dialler { options, .. } = self.store.shared();
        self.nodes().iter().try_fold(T::default(), |mut sum, address| {
            let deadline = &mut Deadline::after(self.timeout);
            let (_, (_, answer)) =
                reach(address, options, deadline, |node, it| open(node, opening, it))?;
            add(&mut sum, &answer);
            Ok(sum)
        })
    }
}
