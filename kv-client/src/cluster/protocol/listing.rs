//! Lists a cluster's keys, one node's page at a time, while partitions move.
//!
//! Each node has its own order of hashes. When a map ends in the middle of a node, its partitions
//! are listed again from wherever they are now, less the keys that came before that node's cursor.

use std::{collections::BTreeSet, sync::Arc};

use fabric::hooks::reached;
use layouts::{Geometry, index::KeyHash};
use membership::{Map, Placement};

use super::{task::Purpose, transport::ReplicaTransport, window::run_on_keys};
use crate::{
    Error,
    protocol::{engine::WINDOW, index::load_directory, inspect::scan_page, op::Outcome},
    types::Bookmark,
};

/// Some partitions that are being listed from one node.
#[derive(Debug)]
struct Leg {
    map: Arc<Map>,
    node: u16,
    partitions: Vec<bool>,
    /// Where its next page starts, in that node's order.
    cursor: Option<(Geometry, KeyHash)>,
}

/// The place of a walk through a cluster.
#[derive(Debug, Default)]
pub struct Listing {
    /// For each partition, whether all of it has been listed.
    done: Vec<bool>,
    current: Option<Leg>,
    abandoned: Vec<Leg>,
    /// Where a leg's first page starts. It is zero except in [`Listing::page_at`].
    start: KeyHash,
}

/// The node without which no read finds a key.
fn source(placement: &Placement, map: &Map) -> Option<u16> {
    let peeks = map.reads_backups(placement);
    if peeks { placement.members().last() } else { placement.members().first() }.copied()
}

/// The keys of a node's page, the errors of those that cannot be read, and where the next starts.
pub(super) async fn page(
    transport: &impl ReplicaTransport,
    node: u16,
    hash: KeyHash,
    prefix: &[u8],
) -> Result<(Vec<Vec<u8>>, Vec<Error>, Option<(Geometry, KeyHash)>), Error> {
    let mut found = Vec::new();
    let next = transport.with_worker(node, async |it| {
        Ok(scan_page(it, hash, prefix, &mut found).await?.map(|next| (it.session().geometry, next)))
    });
    let (next, mut errors) = (next.await?, Vec::new());
    let keys = found.into_iter().filter_map(|it| it.map_err(|it| errors.push(it)).ok()).collect();
    Ok((keys, errors, next))
}

impl Listing {
    /// Whether every partition has been listed.
    pub fn has_ended(&self) -> bool {
        !self.done.is_empty() && !self.done.contains(&false)
    }

    /// How much is behind it, from 0 to 1.
    pub fn progress(&self) -> f64 {
        let count = |all: &[bool]| all.iter().filter(|it| **it).count() as f64;
        let part = |it: &Leg| {
            it.cursor.map_or(0.0, |(_, at)| at.0 as f64 / u64::MAX as f64) * count(&it.partitions)
        };
        (count(&self.done) + self.current.as_ref().map_or(0.0, part))
            / self.done.len().max(1) as f64
    }

    /// Adds the keys of one more page, and an error for each that cannot be read.
    pub async fn step(
        &mut self,
        transport: &mut impl ReplicaTransport,
        prefix: &[u8],
        found: &mut Vec<Result<Vec<u8>, Error>>,
    ) -> Result<(), Error> {
        let (mut keys, errors, next) = loop {
            match self.next_page(transport, prefix).await {
                Err(Error::NotApplied(_)) if !transport.is_late() => transport.pause().await,
                result => break result?,
            }
        };
        let leg = self.current.as_mut().expect("a page was read");
        keys.retain(|key| {
            let partition = leg.map.partition(key);
            let has_come = |it: &Leg| {
                it.partitions[partition]
                    && it.cursor.is_some_and(|(geometry, at)| KeyHash::of(key, &geometry) < at)
            };
            leg.partitions[partition] && !self.abandoned.iter().any(has_come)
        });
        // One node's word for a key may not be committed.
        let outcomes = run_on_keys(transport, Purpose::Call, &keys, WINDOW).await?;
        for (key, outcome) in keys.into_iter().zip(outcomes) {
            match outcome {
                Outcome::Missing => {}
                Outcome::Failed(error) if !matches!(error, Error::Corrupt(_)) => return Err(error),
                _ => found.push(Ok(key)),
            }
        }
        found.extend(errors.into_iter().map(Err));
        leg.cursor = next;
        if let Some(leg) = self.current.take_if(|_| next.is_none()) {
            self.done.iter_mut().zip(leg.partitions).for_each(|(done, it)| *done |= it);
        }
        Ok(())
    }

    /// Like [`Self::step`], with nothing kept but a bookmark. That cannot say which keys have come, so
    /// under another map it starts again.
    pub(crate) async fn page_at(
        transport: &mut impl ReplicaTransport,
        from: Bookmark,
        prefix: &[u8],
        found: &mut Vec<Result<Vec<u8>, Error>>,
    ) -> Result<Option<Bookmark>, Error> {
        let map = transport.map();
        let (from, sources) =
            (from.under(map.number), map.placements.iter().map(|it| source(it, &map)));
        let nodes = BTreeSet::from_iter(sources.clone());
        let Some(&node) = nodes.iter().nth(from.nodes.into()) else { return Ok(None) };
        let done = sources.map(|it| it != node).collect();
        let mut listing = Self { done, start: from.hash, ..Self::default() };
        listing.step(transport, prefix, found).await?;
        Ok(match listing.current.and_then(|it| it.cursor) {
            _ if transport.map().number != map.number => {
                Some(from.under(transport.map().number).at(0, KeyHash(0)))
            }
            Some((_, hash)) => Some(from.at(from.nodes, hash)),
            None => (usize::from(from.nodes) + 1 < nodes.len())
                .then(|| from.at(from.nodes + 1, KeyHash(0))),
        })
    }

    async fn next_page(
        &mut self,
        transport: &impl ReplicaTransport,
        prefix: &[u8],
    ) -> Result<(Vec<Vec<u8>>, Vec<Error>, Option<(Geometry, KeyHash)>), Error> {
        let map = transport.map();
        self.done.resize(map.placements.len(), false);
        if let Some(leg) =
            self.current.take_if(|it| it.map.number != map.number).filter(|it| it.cursor.is_some())
        {
            reached("a scan went on under another map");
            self.abandoned.push(leg);
        }
        let leg = match &mut self.current {
            Some(leg) => leg,
            vacant => {
                let left =
                    || map.placements.iter().zip(&self.done).filter(|it| !it.1).map(|it| it.0);
                // What can be listed comes before the error for what cannot.
                let node =
                    left().filter_map(|it| source(it, &map)).max_by_key(|&it| map.node(it).is_up);
                let node =
                    node.ok_or_else(|| Error::not_applied("some partitions have no node yet"))?;
                if !map.node(node).is_up {
                    let why = format!(
                        "the last copy of some keys is on {}, which is down",
                        map.node(node).address
                    );
                    return Err(Error::Unavailable(why.into()));
                }
                let partitions = map
                    .placements
                    .iter()
                    .zip(&self.done)
                    .map(|(it, done)| !done && source(it, &map) == Some(node));
                vacant.insert(Leg { node, partitions: partitions.collect(), map, cursor: None })
            }
        };
        let page =
            page(transport, leg.node, leg.cursor.map_or(self.start, |it| it.1), prefix).await?;
        // Only a lease shows that a frozen node has not been replaced since.
        let is_current =
            transport.is_leased() || !leg.map.evicts() && is_witnessed(transport, leg).await;
        is_current
            .then_some(page)
            .ok_or_else(|| Error::not_applied("the cluster's map cannot be confirmed"))
    }
}

/// Whether every other holder of a leg's partitions still serves its map.
async fn is_witnessed(transport: &impl ReplicaTransport, leg: &Leg) -> bool {
    let placements = leg.map.placements.iter().zip(&leg.partitions).filter(|it| *it.1);
    let nodes = BTreeSet::from_iter(placements.flat_map(|it| it.0.holders.iter().copied()));
    for node in nodes.into_iter().filter(|&it| it != leg.node) {
        if transport.with_worker(node, async |it| load_directory(it).await).await.is_err() {
            return false;
        }
    }
    true
}
