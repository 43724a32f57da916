//! A store's figures: what the index shows, and what its nodes say.

use std::collections::BTreeSet;

use fabric::{Deadline, control::ask_if_spoken};
use layouts::{
    control::{NodeStats, Opening, Profile},
    metrics::{Operation, Outcome},
};
use serde::Serialize;

use crate::{
    Client, Error,
    protocol::inspect::{Audit, Depth},
    runtime::reach,
};

/// A store's figures. While clients write they are approximate. A cluster counts each key once, and
/// the bytes of every copy.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Keys in the index. One that has expired counts until a call or the cleaner meets it.
    pub keys: u64,
    /// The room that their records take.
    pub live_bytes: u64,
    /// The room that the pages of the index take.
    pub index_bytes: u64,
    /// Bytes that cleaning can get back. Those in segments that clients hold count as free.
    pub dead_bytes: u64,
    /// The rest of the segments' bytes, with the reserve for cleaning.
    pub free_bytes: u64,
    /// The share of the index's slots that hold a key, from 0 to 1.
    pub index_load: f64,
    /// Gets that found their key. This is what clients have [reported](Client::node_metrics) since
    /// the node started, so it lacks their last second.
    pub hits: u64,
    /// Likewise, gets that did not.
    pub misses: u64,
    /// The share of those gets that were hits, from 0 to 1. None before the first.
    pub hit_rate: Option<f64>,
    /// What a write does when there is no room.
    pub when_full: Policy,
    /// The node's release. For a cluster, each release among its nodes, with commas between them.
    /// None if a node is too old to say.
    pub version: Option<String>,
    /// How long the node has been running. For a cluster, the shortest among its nodes. None if a node
    /// is too old to say.
    pub uptime_seconds: Option<f64>,
    /// The format of the node's region. For a cluster, each format among its nodes. Empty if a node is too
    /// old to say.
    pub formats: Vec<u32>,
    /// Segments, clients and cleaning.
    #[serde(flatten)]
    pub node: NodeStats,
}

/// What a store does about a write for which there is no room: its nodes' `--when-full`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Policy {
    /// It refuses the write, and keeps every key.
    #[default]
    Refuse,
    /// It drops keys that have not been read for long.
    Evict,
}

impl Policy {
    /// Its name, as flags and reports spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Refuse => "refuse",
            Self::Evict => "evict",
        }
    }
}

/// Each release among some nodes, with commas between them.
fn releases(profiles: &[Profile]) -> Option<String> {
    let versions = Vec::from_iter(BTreeSet::from_iter(profiles.iter().map(|it| &*it.version)));
    (!versions.is_empty()).then(|| versions.join(", "))
}

impl Client {
    /// For `kv doctor`: [`Stats::version`], without reading the index.
    #[doc(hidden)]
    pub fn node_version(&self) -> Result<Option<String>, Error> {
        Ok(releases(&self.profiles()?.unwrap_or_default()))
    }

    /// Counts keys and bytes, and asks each node for its figures. It reads the whole index, about 12
    /// bytes a key, and no record.
    pub fn stats(&self) -> Result<Stats, Error> {
        self.dispatch_stats()
    }

    /// One node's keys and bytes, which are the figures that add up over a cluster.
    pub(super) fn usage(&self) -> Result<Stats, Error> {
        let Audit { keys, live_bytes, index_bytes, slots, .. } =
            self.audit(Depth::Count, |_| {})?;
        let node = self.node_stats()?;
        let live_bytes = live_bytes + node.large_bytes;
        let dead_bytes = node.used_bytes.saturating_sub(live_bytes + index_bytes);
        let all_bytes = node.segments.saturating_mul(node.segment_bytes);
        let free_bytes = all_bytes.saturating_sub(live_bytes + index_bytes + dead_bytes);
        let index_load = keys as f64 / slots as f64;
        Ok(Stats {
            keys,
            live_bytes,
            index_bytes,
            dead_bytes,
            free_bytes,
            index_load,
            node,
            ..Stats::default()
        })
    }

    /// Adds the other figures.
    pub(super) fn complete(&self, usage: Stats) -> Result<Stats, Error> {
        let series = self.node_metrics()?.series;
        let [hits, misses] = [Outcome::Ok, Outcome::Miss].map(|outcome| {
            let gets = series
                .iter()
                .filter(|(it, _)| (it.operation, it.outcome) == (Operation::Get, outcome));
            gets.fold(0, |sum, (_, it)| it.calls.saturating_add(sum))
        });
        let gets = hits as f64 + misses as f64;
        let evicts = self.with_worker(|it| Ok(it.session().geometry.shape().evicts))?;
        let profiles = self.profiles()?.unwrap_or_default();
        Ok(Stats {
            hits,
            misses,
            hit_rate: (gets > 0.0).then(|| hits as f64 / gets),
            when_full: if evicts { Policy::Evict } else { Policy::Refuse },
            version: releases(&profiles),
            formats: Vec::from_iter(BTreeSet::from_iter(profiles.iter().map(|it| it.format))),
            uptime_seconds: profiles
                .iter()
                .map(|it| it.uptime_micros)
                .min()
                .map(|it| it as f64 / 1e6),
            ..usage
        })
    }

    /// That of every node, or none if any node is too old to give one.
    fn profiles(&self) -> Result<Option<Vec<Profile>>, Error> {
        let ask = |address: &String| {
            let (options, deadline) =
                (&self.route.dialler().options, &mut Deadline::after(self.timeout));
            Ok(reach(address, options, deadline, |node, it| {
                ask_if_spoken(node, &Opening::Profile, it)
            })?
            .1)
        };
        self.route.addresses().iter().map(ask).collect()
    }
}
