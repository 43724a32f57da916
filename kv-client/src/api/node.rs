//! What a client can tell of its connection and its node.

use fabric::{Deadline, Transport, control::open};
use layouts::{
    control::{NodeStats, Opening},
    metrics::Metrics,
};
use serde::de::DeserializeOwned;

use super::route::Route;
use crate::{
    Client, Error, Options,
    runtime::{NodeClient, reach},
};

impl Client {
    /// Fails unless the node at this address is taking clients, or every partition of the cluster
    /// there has a node that is up. It needs no token.
    pub fn check_ready(address: impl ToString, options: &Options) -> Result<(), Error> {
        Route::check_ready(&address.to_string(), options)
    }

    /// The transport in use.
    pub fn transport(&self) -> Transport {
        if self.is_inherited() {
            return self.route.dialler().options.transport.unwrap_or(Transport::Tcp);
        }
        self.route.transport()
    }

    /// Why that transport, and no better one.
    pub fn transport_reason(&self) -> String {
        if let Err(error) = self.check_process() {
            return error.to_string();
        }
        self.route
            .with_connected(|it| it.choice().reason)
            .unwrap_or_else(|| "it was the last in use".into())
    }

    /// What the node serves, the best first.
    pub fn node_transports(&self) -> Vec<Transport> {
        self.check_process()
            .ok()
            .and_then(|()| self.route.with_connected(NodeClient::served))
            .unwrap_or_default()
    }

    /// What the node knows without reading the index, or the sum for a cluster's nodes. This is
    /// quick, unlike [`Client::stats`].
    pub fn node_stats(&self) -> Result<NodeStats, Error> {
        self.ask_all(&Opening::Stats, NodeStats::add)
    }

    /// What this client and its clones have done since it connected.
    pub fn metrics(&self) -> Metrics {
        self.check_process().map(|()| self.route.dialler().meters.read()).unwrap_or_default()
    }

    /// What all clients have reported to the node since it started. Each does so once a second.
    pub fn node_metrics(&self) -> Result<Metrics, Error> {
        self.ask_all(&Opening::Metrics, Metrics::add)
    }

    /// Asks each node something, on a connection of its own.
    fn ask_all<T: DeserializeOwned + Default>(
        &self,
        opening: &Opening,
        add: impl Fn(&mut T, &T),
    ) -> Result<T, Error> {
        self.check_process()?;
        self.route.check_up()?;
        self.route.addresses().iter().try_fold(T::default(), |mut sum, address| {
            add(&mut sum, &self.ask(address, opening)?);
            Ok(sum)
        })
    }

    pub(super) fn ask<T: DeserializeOwned>(
        &self,
        address: &str,
        opening: &Opening,
    ) -> Result<T, Error> {
        let (options, deadline) =
            (&self.route.dialler().options, &mut Deadline::after(self.timeout));
        let (_, (_, answer)) =
            reach(address, options, deadline, |node, it| open(node, opening, it))?;
        Ok(answer)
    }
}
