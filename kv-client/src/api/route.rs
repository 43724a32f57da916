//! Sends each call to a node or to a cluster. No other file of `api` chooses between the two.

use std::{slice, sync::Arc};

use fabric::{Deadline, control::greet};

use super::cursor::{Cursor, Keys};
#[cfg(feature = "cluster")]
use crate::cluster::ClusterClient;
use crate::{
    Call, CheckReport, Client, Error, Options, Stats, Transport,
    protocol::{
        engine::Stop,
        inspect::{Export, export_page, scan_page},
        op::{CallResult, Outcome, Sink},
    },
    runtime::{Dialler, LaneWorker, NodeClient, Stopwatch, block_on, reach},
};

/// What a client is connected to.
#[derive(Clone, Debug)]
pub struct Route(Target);

#[derive(Clone, Debug)]
enum Target {
    Node(Arc<NodeClient>),
    #[cfg(feature = "cluster")]
    Cluster(Arc<ClusterClient>),
}

impl Route {
    pub fn connect(address: &str, options: Options) -> Result<Self, Error> {
        #[cfg(feature = "cluster")]
        if let Some(location) = membership::Location::parse(address) {
            return Ok(Self(Target::Cluster(ClusterClient::connect(
                &location?,
                Dialler::new(address, options),
            )?)));
        }
        if address.starts_with("etcd://") {
            let why = "reaching a cluster needs a build with the feature `cluster`";
            return Err(Error::Setting(why.into()));
        }
        Ok(Self(Target::Node(NodeClient::start(Dialler::new(address, options))?.into())))
    }

    pub fn check_ready(address: &str, options: &Options) -> Result<(), Error> {
        #[cfg(feature = "cluster")]
        if let Some(location) = membership::Location::parse(address) {
            return super::cluster::check_ready(&location?, options);
        }
        reach(address, options, &mut Deadline::after(options.timeout), greet).map(drop)
    }

    /// The client's options, meters and registered memory.
    #[inline(always)]
    pub fn dialler(&self) -> &Dialler {
        match &self.0 {
            Target::Node(node) => &node.dialler,
            #[cfg(feature = "cluster")]
            Target::Cluster(cluster) => &cluster.dialler,
        }
    }

    /// Looks at the client of its node, or of any node of its cluster that is connected just now.
    pub fn with_connected<T>(&self, look: impl FnOnce(&NodeClient) -> T) -> Option<T> {
        match &self.0 {
            Target::Node(node) => Some(look(node)),
            #[cfg(feature = "cluster")]
            Target::Cluster(cluster) => cluster.with_connected(look),
        }
    }

    pub fn transport(&self) -> Transport {
        match &self.0 {
            Target::Node(node) => node.transport(),
            #[cfg(feature = "cluster")]
            Target::Cluster(cluster) => cluster.transport(),
        }
    }

    /// The addresses of the nodes that are up.
    pub fn addresses(&self) -> Vec<String> {
        match &self.0 {
            Target::Node(node) => vec![node.dialler.address.clone()],
            #[cfg(feature = "cluster")]
            Target::Cluster(cluster) => cluster
                .map()
                .nodes
                .iter()
                .filter(|it| it.is_up)
                .map(|it| it.address.clone())
                .collect(),
        }
    }

    /// The error for a call that was refused memory.
    #[cold]
    pub fn explain_full(&self) -> Error {
        self.with_connected(NodeClient::explain_full).unwrap_or(Error::Full)
    }

    #[inline(always)]
    fn start_stopwatch(&self) -> Option<Stopwatch> {
        Stopwatch::start_if_due(self.dialler().options.time_one_in)
    }
}

impl Client {
    /// Carries out a window of calls within one deadline. Every call on a key comes through here.
    /// After an error, a call that is still pending has changed nothing.
    #[inline(always)]
    pub(super) fn dispatch(
        &self,
        calls: &[Call<'_>],
        results: &mut [CallResult],
        Sink { values, buffers }: Sink<'_, '_>,
    ) -> Result<(), Error> {
        self.check_process()?;
        let mut stopwatch = self.route.start_stopwatch();
        let result = match &self.route.0 {
            Target::Node(node) => node.with_lane(
                self.timeout,
                #[inline(always)]
                |lane| lane.run_and_count(calls, results, Sink { values, buffers }, &mut stopwatch),
            ),
            #[cfg(feature = "cluster")]
            Target::Cluster(cluster) => {
                let result =
                    cluster.run_window(self.timeout, calls, results, Sink { values, buffers });
                self.count(calls, results, stopwatch);
                return result;
            }
        };
        // A result that is passed on whole would be copied while its stores are in flight.
        let Err(error) = result else { return Ok(()) };
        self.count(calls, results, stopwatch);
        Err(error)
    }

    /// Carries out a call if that needs no waiting, as on `shm` it seldom does. Otherwise its outcome
    /// is pending, and it has changed nothing.
    pub(super) fn dispatch_without_waiting(&self, call: Call<'_>, sink: Sink<'_, '_>) -> Outcome {
        let mut result = CallResult::PENDING;
        match &self.route.0 {
            Target::Node(node) if !self.is_inherited() => node.with_mapped_lane(|lane| {
                let (results, stopwatch) =
                    (slice::from_mut(&mut result), &mut self.route.start_stopwatch());
                _ = lane.run_and_count(&[call], results, sink, stopwatch);
            }),
            _ => {}
        }
        result.outcome
    }

    /// Counts calls that no one lane has finished.
    #[cold]
    pub(super) fn count(
        &self,
        calls: &[Call<'_>],
        results: &[CallResult],
        stopwatch: Option<Stopwatch>,
    ) {
        self.route.dialler().meters.count_window(calls, results, self.transport(), stopwatch);
    }

    /// Does some work on a lane of its node, or of any node of its cluster.
    pub(crate) fn with_worker<T>(
        &self,
        mut work: impl FnMut(&mut LaneWorker) -> Result<T, Stop>,
    ) -> Result<T, Error> {
        self.check_process()?;
        let mut on_node =
            |node: &NodeClient| node.with_lane(self.timeout, |lane| work(&mut lane.worker));
        match &self.route.0 {
            Target::Node(node) => on_node(node),
            #[cfg(feature = "cluster")]
            Target::Cluster(cluster) => cluster.with_any(Deadline::after(self.timeout), on_node),
        }
    }

    pub(super) fn dispatch_stats(&self) -> Result<Stats, Error> {
        self.check_process()?;
        match &self.route.0 {
            Target::Node(_) => self.complete(self.usage()?),
            #[cfg(feature = "cluster")]
            Target::Cluster(cluster) => {
                cluster.across_maps(self.timeout, || self.complete(self.cluster_usage(cluster)?))
            }
        }
    }

    pub(super) fn dispatch_check(&self) -> Result<CheckReport, Error> {
        self.check_process()?;
        match &self.route.0 {
            Target::Node(_) => self.check_node(),
            #[cfg(feature = "cluster")]
            Target::Cluster(cluster) => {
                cluster.across_maps(self.timeout, || self.check_cluster(cluster))
            }
        }
    }

    /// For a node of a cluster: its pass through its own keys, if the map has this number.
    #[cfg(feature = "cluster")]
    #[doc(hidden)]
    pub fn reconcile(&self, node: membership::NodeId, map: u64) -> membership::Progress {
        match &self.route.0 {
            Target::Node(_) => membership::Progress::Failed("only a cluster has replicas".into()),
            Target::Cluster(cluster) => {
                let transport = &mut cluster.for_call(self.timeout);
                block_on(crate::cluster::protocol::reconcile(transport, node, map))
            }
        }
    }

    /// For the same: ends that pass at its next step, and every later call.
    #[cfg(feature = "cluster")]
    #[doc(hidden)]
    pub fn interrupt(&self) {
        if let Target::Cluster(cluster) = &self.route.0 {
            cluster.interrupt();
        }
    }
}

impl Cursor {
    /// Adds the keys with a prefix of one more page. An error ends it.
    pub fn list(&mut self, client: &Client, prefix: &[u8], found: &mut Keys) -> Result<(), Error> {
        match &client.route.0 {
            Target::Node(_) => {
                self.step(client, |it, hash| block_on(scan_page(it, hash, prefix, found)))
            }
            #[cfg(feature = "cluster")]
            Target::Cluster(cluster) => self.step_listing(|listing| {
                client.check_process()?;
                block_on(listing.step(&mut cluster.for_call(client.timeout), prefix, found))
            }),
        }
    }

    /// Replaces `out` with one more page. An error ends it.
    pub fn export(&mut self, client: &Client, out: &mut Export) -> Result<(), Error> {
        match &client.route.0 {
            Target::Node(_) => self.step(client, |it, hash| block_on(export_page(it, hash, out))),
            #[cfg(feature = "cluster")]
            Target::Cluster(_) => {
                let mut keys = Vec::new();
                self.list(client, b"", &mut keys).and_then(|()| client.export_keys(keys, out))
            }
        }
    }
}
