//! Sends each call to a node or to a cluster. No other file of `api` chooses between the two.

use std::{
    slice,
    sync::{Arc, OnceLock},
    time::Duration,
};

use fabric::{Deadline, control::greet};

use super::cursor::{Cursor, Keys};
#[cfg(feature = "cluster")]
use crate::cluster::{ClusterClient, ClusterHandle};
use crate::{
    Call, CheckReport, Client, Error, Options, Stats, Transport,
    protocol::{
        engine::Stop,
        inspect::{Export, export_page, scan_page},
        op::{CallResult, Holdup, Hurry, OnShortage, Outcome, Sink},
    },
    runtime::{Dialler, Health, LaneWorker, NodeClient, Stopwatch, block_on, reach},
    types::Bookmark,
};

/// What a client is connected to, or will be.
#[derive(Clone, Debug)]
pub struct Route(Link);

#[derive(Clone, Debug)]
enum Link {
    Made(Target),
    Awaited(Arc<Awaited>),
}

#[derive(Clone, Debug)]
enum Target {
    Node(Arc<NodeClient>),
    #[cfg(feature = "cluster")]
    Cluster(Arc<ClusterHandle>),
}

/// The store of a client that fails fast, and has started without it.
#[derive(Debug)]
struct Awaited {
    dialler: Dialler,
    health: Arc<Health>,
    target: OnceLock<Target>,
}

impl Target {
    fn connect(dialler: Dialler) -> Result<Self, Error> {
        #[cfg(feature = "cluster")]
        if let Some(location) = membership::Location::parse(&dialler.address) {
            return Ok(Self::Cluster(ClusterClient::connect(&location?, dialler)?.into()));
        }
        if dialler.address.starts_with("etcd://") {
            let why = "reaching a cluster needs a build with the feature `cluster`";
            return Err(Error::Setting(why.into()));
        }
        if dialler.options.fails_fast() {
            dialler.check_address()?;
        }
        Ok(Self::Node(NodeClient::start(dialler)?.into_shared()))
    }
}

impl Awaited {
    fn connect(&self) -> Result<(), Error> {
        Target::connect(self.dialler.clone()).map(|it| _ = self.target.set(it))
    }

    #[cold]
    fn target(&self, timeout: Duration) -> Result<&Target, Error> {
        if self.target.get().is_none() {
            self.health.await_verdict(&mut Deadline::after(timeout))?;
        }
        self.target.get().ok_or_else(|| Error::not_applied("no thread could be started to connect"))
    }
}

impl Route {
    pub fn connect(address: &str, options: Options) -> Result<Self, Error> {
        let (timeout, dialler) = (options.timeout, Dialler::new(address, options.resolved()?));
        if !dialler.options.fails_fast() {
            return Ok(Self(Link::Made(Target::connect(dialler)?)));
        }
        let why = Error::not_applied(format_args!("{address} has not answered yet"));
        let it = Arc::new(Awaited { dialler, health: Arc::default(), target: OnceLock::new() });
        it.health.suspect_and_mend(why, timeout, Arc::downgrade(&it), Awaited::connect);
        match it.target(Duration::MAX) {
            Ok(target) => Ok(Self(Link::Made(target.clone()))),
            Err(Error::Unavailable(_)) => Ok(Self(Link::Awaited(it))),
            Err(error) => Err(error),
        }
    }

    /// Its store, or why that has not been reached.
    #[inline(always)]
    fn target(&self) -> Result<&Target, Error> {
        match &self.0 {
            Link::Made(target) => Ok(target),
            Link::Awaited(it) => it.target(Duration::ZERO),
        }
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
            Link::Made(Target::Node(node)) => &node.dialler,
            #[cfg(feature = "cluster")]
            Link::Made(Target::Cluster(cluster)) => &cluster.dialler,
            Link::Awaited(it) => &it.dialler,
        }
    }

    /// Looks at the client of its node, or of any node of its cluster that is connected just now.
    pub fn with_connected<T>(&self, look: impl FnOnce(&NodeClient) -> T) -> Option<T> {
        match self.target().ok()? {
            Target::Node(node) => Some(look(node)),
            #[cfg(feature = "cluster")]
            Target::Cluster(cluster) => cluster.with_connected(look),
        }
    }

    pub fn transport(&self) -> Transport {
        match self.target() {
            Ok(Target::Node(node)) => node.transport(),
            #[cfg(feature = "cluster")]
            Ok(Target::Cluster(cluster)) => cluster.transport(),
            Err(_) => self.dialler().options.transport.unwrap_or(Transport::Tcp),
        }
    }

    /// The addresses of the nodes that are up.
    pub fn addresses(&self) -> Vec<String> {
        match self.target() {
            #[cfg(feature = "cluster")]
            Ok(Target::Cluster(cluster)) => cluster
                .map()
                .nodes
                .iter()
                .filter(|it| it.is_up)
                .map(|it| it.address.clone())
                .collect(),
            _ => vec![self.dialler().address.clone()],
        }
    }

    /// Fails if the client fails fast, and its one node is down or its store has not been reached.
    pub fn check_up(&self) -> Result<(), Error> {
        match self.target()? {
            Target::Node(node) => node.dialler.health.outage().map_or(Ok(()), Err),
            #[cfg(feature = "cluster")]
            Target::Cluster(_) => Ok(()),
        }
    }

    /// Whether its keys are spread over several nodes.
    pub fn is_cluster(&self) -> bool {
        !matches!(self.target(), Ok(Target::Node(_)) | Err(_))
    }

    /// A node of its cluster that lags and holds one of these keys. It is `first` if that is such a node.
    #[cfg_attr(not(feature = "cluster"), expect(unused_variables))]
    pub fn laggard(&self, keys: &[Vec<u8>], first: Option<Holdup>) -> Option<Holdup> {
        match self.target().ok()? {
            Target::Node(_) => None,
            #[cfg(feature = "cluster")]
            Target::Cluster(cluster) => cluster.laggard(keys, first),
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
    /// Carries out a window of calls within one deadline. After an error, a call that is still pending
    /// has changed nothing.
    #[inline(always)]
    pub(super) fn dispatch(
        &self,
        calls: &[Call<'_>],
        results: &mut [CallResult],
        Sink { values, buffers }: Sink<'_, '_>,
    ) -> Result<(), Error> {
        match self.attempt(calls, results, Sink { values, buffers }, self.timeout, None)? {
            None => Ok(()),
            Some(deadline) => {
                self.dispatch_again(calls, results, Sink { values, buffers }, deadline)
            }
        }
    }

    /// Runs a window once. Every call on a key comes through here. If any is put off, it returns what is
    /// left of the deadline.
    #[inline(always)]
    pub(super) fn attempt(
        &self,
        calls: &[Call<'_>],
        results: &mut [CallResult],
        Sink { values, buffers }: Sink<'_, '_>,
        timeout: Duration,
        hurry: Option<Hurry<'_>>,
    ) -> Result<Option<Deadline>, Error> {
        self.check_process()?;
        let mut stopwatch = self.route.start_stopwatch();
        let result = match self.route.target() {
            Err(error) => Err(error),
            Ok(Target::Node(node)) => node.with_lane(
                timeout,
                #[inline(always)]
                |lane| {
                    let on_shortage = hurry.map_or(OnShortage::Wait, |it| it.on_shortage(0));
                    let sink = Sink { values, buffers };
                    lane.run_and_count(calls, results, sink, on_shortage, &mut stopwatch)
                },
            ),
            #[cfg(feature = "cluster")]
            Ok(Target::Cluster(cluster)) => {
                let sink = Sink { values, buffers };
                let result = cluster.run_window(timeout, calls, results, sink, hurry);
                self.count(calls, results, stopwatch);
                return result;
            }
        };
        // A result that is passed on whole would be copied while its stores are in flight.
        match result {
            Ok(None) => Ok(None),
            Ok(deadline) => Ok(deadline),
            Err(error) => {
                self.count(calls, results, stopwatch);
                Err(error)
            }
        }
    }

    /// Carries out a call if that needs no waiting, as on `shm` it seldom does. Otherwise its outcome
    /// is pending or put off, and it has changed nothing.
    pub(super) fn dispatch_without_waiting(&self, call: Call<'_>, sink: Sink<'_, '_>) -> Outcome {
        let mut result = CallResult::PENDING;
        let results = slice::from_mut(&mut result);
        if let Err(error) = self.check_process().and_then(|()| self.route.check_up()) {
            results[0].outcome = Outcome::Failed(error);
            if !self.is_inherited() {
                self.count(&[call], results, None);
            }
        } else if let Ok(Target::Node(node)) = self.route.target() {
            node.with_mapped_lane(|lane| {
                let stopwatch = &mut self.route.start_stopwatch();
                _ = lane.run_and_count(&[call], results, sink, OnShortage::PutOff, stopwatch);
            });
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
        match self.route.target()? {
            Target::Node(node) => on_node(node),
            #[cfg(feature = "cluster")]
            Target::Cluster(cluster) => cluster.with_any(Deadline::after(self.timeout), on_node),
        }
    }

    /// Adds the keys with a prefix of the page at a bookmark. Returns that of the next page.
    pub(super) fn dispatch_page(
        &self,
        from: Bookmark,
        prefix: &[u8],
        found: &mut Keys,
    ) -> Result<Option<Bookmark>, Error> {
        self.check_process()?;
        match self.route.target()? {
            Target::Node(_) => self.with_worker(|worker| {
                let from = from.under(worker.session().geometry.shape().seed);
                Ok(block_on(scan_page(worker, from.hash, prefix, found))?.map(|it| from.at(0, it)))
            }),
            #[cfg(feature = "cluster")]
            Target::Cluster(cluster) => {
                let transport = &mut cluster.for_call(self.timeout);
                block_on(crate::cluster::protocol::Listing::page_at(transport, from, prefix, found))
            }
        }
    }

    pub(super) fn dispatch_stats(&self) -> Result<Stats, Error> {
        self.check_process()?;
        match self.route.target()? {
            Target::Node(_) => self.stats_of_node(),
            #[cfg(feature = "cluster")]
            Target::Cluster(cluster) => {
                cluster.across_maps(self.timeout, || self.stats_of_cluster(cluster))
            }
        }
    }

    pub(super) fn dispatch_check(&self) -> Result<CheckReport, Error> {
        self.check_process()?;
        match self.route.target()? {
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
        let Ok(Target::Cluster(cluster)) = self.route.target() else {
            return membership::Progress::Failed("only a cluster has replicas".into());
        };
        block_on(crate::cluster::protocol::reconcile(
            &mut cluster.for_call(self.timeout),
            node,
            map,
        ))
    }

    /// For the same: ends that pass at its next step, and every later call.
    #[cfg(feature = "cluster")]
    #[doc(hidden)]
    pub fn interrupt(&self) {
        if let Ok(Target::Cluster(cluster)) = self.route.target() {
            cluster.interrupt();
        }
    }
}

impl Cursor {
    fn target<'a>(&mut self, client: &'a Client) -> Result<&'a Target, Error> {
        client.check_process().and_then(|()| client.route.target()).inspect_err(|_| self.end())
    }

    /// Adds the keys with a prefix of one more page. An error ends it.
    pub fn list(&mut self, client: &Client, prefix: &[u8], found: &mut Keys) -> Result<(), Error> {
        match self.target(client)? {
            Target::Node(_) => {
                self.step(client, |it, hash| block_on(scan_page(it, hash, prefix, found)))
            }
            #[cfg(feature = "cluster")]
            Target::Cluster(cluster) => self.step_listing(|listing| {
                block_on(listing.step(&mut cluster.for_call(client.timeout), prefix, found))
            }),
        }
    }

    /// Replaces `out` with one more page. An error ends it.
    pub fn export(&mut self, client: &Client, out: &mut Export) -> Result<(), Error> {
        match self.target(client)? {
            Target::Node(_) => self.step(client, |it, hash| block_on(export_page(it, hash, out))),
            #[cfg(feature = "cluster")]
            Target::Cluster(_) => {
                let mut keys = Vec::new();
                self.list(client, b"", &mut keys).and_then(|()| client.export_keys(keys, out))
            }
        }
    }
}
