//! A store's figures: what the index shows, and what its nodes say.

use std::collections::BTreeSet;

use fabric::{Deadline, control::ask_if_spoken};
use layouts::{
    control::{NodeStats, Opening, Profile},
    metrics::{Operation, Outcome},
};
use serde::{Serialize, Serializer};

use crate::{
    Client, Error,
    protocol::inspect::{Audit, Depth},
    runtime::{Figures, block_on, reach},
};

/// A store's figures. While clients write they are approximate. A cluster counts the bytes of every
/// copy, and each key once, except that keys may count twice while they move between nodes.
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
    /// Whether a write for which there is no room evicts keys. If not, it is refused.
    #[serde(rename = "when_full", serialize_with = "serialize_policy")]
    pub evicts: bool,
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

/// Spells it as the node's flag `--when-full` does.
fn serialize_policy<S: Serializer>(evicts: &bool, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(if *evicts { "evict" } else { "refuse" })
}

/// Each release among some nodes, with commas between them.
fn releases(profiles: &[Profile]) -> Option<String> {
    let versions = Vec::from_iter(BTreeSet::from_iter(profiles.iter().map(|it| &*it.version)));
    (!versions.is_empty()).then(|| versions.join(", "))
}

impl Stats {
    /// The sum for some nodes. It counts every copy of a key.
    pub(super) fn of(evicts: bool, nodes: &[(Audit, Figures)]) -> Self {
        let (mut sum, mut slots) = (Self { evicts, ..Self::default() }, 0);
        for (audit, Figures { stats: node, metrics, .. }) in nodes {
            let live_bytes = audit.live_bytes + node.large_bytes;
            let needed = live_bytes + audit.index_bytes;
            let all_bytes = node.segments.saturating_mul(node.segment_bytes);
            slots += audit.slots;
            sum.keys += audit.keys;
            sum.live_bytes += live_bytes;
            sum.index_bytes += audit.index_bytes;
            sum.dead_bytes += node.used_bytes.saturating_sub(needed);
            sum.free_bytes += all_bytes.saturating_sub(needed.max(node.used_bytes));
            sum.node.add(node);
            for (labels, series) in
                metrics.series.iter().filter(|it| it.0.operation == Operation::Get)
            {
                match labels.outcome {
                    Outcome::Ok => sum.hits = sum.hits.saturating_add(series.calls),
                    Outcome::Miss => sum.misses = sum.misses.saturating_add(series.calls),
                    _ => {}
                }
            }
        }
        let profiles: Option<Vec<_>> = nodes.iter().map(|it| it.1.profile.clone()).collect();
        let (profiles, gets) = (profiles.unwrap_or_default(), sum.hits as f64 + sum.misses as f64);
        Self {
            index_load: sum.keys as f64 / slots.max(1) as f64,
            hit_rate: (gets > 0.0).then(|| sum.hits as f64 / gets),
            version: releases(&profiles),
            formats: Vec::from_iter(BTreeSet::from_iter(profiles.iter().map(|it| it.format))),
            uptime_seconds: profiles
                .iter()
                .map(|it| it.uptime_micros)
                .min()
                .map(|it| it as f64 / 1e6),
            ..sum
        }
    }
}

impl Client {
    /// For `kv doctor`: [`Stats::version`], without reading the index.
    #[doc(hidden)]
    pub fn node_version(&self) -> Result<Option<String>, Error> {
        Ok(releases(&self.profiles()?.unwrap_or_default()))
    }

    /// Counts keys and bytes, and asks each node for its figures. It reads the whole index, about 12
    /// bytes a key, and no record. It opens no connection of its own, except to a node of release 0.1.
    pub fn stats(&self) -> Result<Stats, Error> {
        self.dispatch_stats()
    }

    pub(super) fn stats_of_node(&self) -> Result<Stats, Error> {
        let audit = self.audit(Depth::Count, |_| {})?;
        let (evicts, figures) = self.with_worker(|it| {
            Ok((it.session().geometry.shape().evicts, block_on(Figures::ask(it))?))
        })?;
        let figures =
            figures.map_or_else(|| self.old_figures(&self.route.dialler().address), Ok)?;
        Ok(Stats::of(evicts, &[(audit, figures)]))
    }

    /// Those of a node of wire protocol 1, which gives each on a connection of its own.
    pub(super) fn old_figures(&self, address: &str) -> Result<Figures, Error> {
        let (stats, metrics) =
            (self.ask(address, &Opening::Stats)?, self.ask(address, &Opening::Metrics)?);
        Ok(Figures { stats, metrics, profile: None })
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
