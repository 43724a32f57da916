//! A client's own reads of etcd: one to start, and more only while no node can confirm the map.

use std::{
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use membership::{Map, Registry, Revision, now};

use super::client::{ClusterClient, Source};
use crate::{Error, state::lock};

/// How long an endpoint is given before the next is tried, after the first read.
const READ_LIMIT: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct EtcdReader {
    registry: Registry,
    last: Option<(Revision, Map)>,
    /// How many reads in a row have failed, and when the last read ended.
    failures: u32,
    ended: Instant,
}

impl EtcdReader {
    pub fn new(registry: Registry) -> Self {
        Self { registry, last: None, failures: 0, ended: Instant::now() }
    }

    /// Reads the map, and gives the client that and a lease on it.
    pub fn read(&mut self, cluster: &Weak<ClusterClient>) -> Result<(), Error> {
        let known = self.last.as_ref().map(|it| it.0).unwrap_or_default();
        let (asked, result) = (now(), self.registry.map_since(known));
        self.registry.set_timeout(READ_LIMIT);
        self.failures = if result.is_ok() { 0 } else { self.failures.saturating_add(1) };
        self.ended = Instant::now();
        let result = result.map(|news| self.last = news.or(self.last.take())).map_err(Error::from);
        if let Some(cluster) = cluster.upgrade() {
            if let (Ok(()), Some((_, map))) = (&result, &self.last) {
                cluster.adopt(map, map.lease().map(|it| asked + it), Source::Etcd);
            }
            cluster.note_attempt(result.clone().err());
        }
        result
    }
}

/// Reads on a thread of its own, so that an etcd which hangs keeps the client from no node's lease.
#[derive(Debug)]
pub struct BackgroundReader(Arc<Mutex<EtcdReader>>);

impl BackgroundReader {
    pub fn new(reader: EtcdReader) -> Self {
        Self(Arc::new(reader.into()))
    }

    /// Starts a read, unless one is under way or `pause` has not passed since the last. `pause` is
    /// told how many have failed in a row.
    pub fn read(&self, cluster: &Weak<ClusterClient>, pause: impl FnOnce(u32) -> Duration) {
        let is_due = |it: &EtcdReader| it.ended.elapsed() >= pause(it.failures);
        if Arc::strong_count(&self.0) == 1 && is_due(&lock(&self.0)) {
            let (reader, cluster) = (self.0.clone(), cluster.clone());
            _ = crate::runtime::spawn("farkv-etcd", move || _ = lock(&reader).read(&cluster));
        }
    }
}
