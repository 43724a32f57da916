//! Goes through all the keys of one node: to bring their other holders in step, or to compare them.

use std::{collections::BTreeSet, slice::from_ref};

use fabric::hooks::{Mistake, planted, reached};
use layouts::index::KeyHash;
use membership::{NodeId, Progress, Stage};

use super::{listing::page, task::Purpose, transport::ReplicaTransport, window::run_on_keys};
use crate::{
    Call, Error,
    protocol::{
        engine::{Stop, WINDOW, Worker},
        op::{CallResult, Outcome, Sink, run_calls},
    },
    types::Kind,
};

/// A window holds the values that it copies or compares, so it takes no more keys than this many
/// bytes allow.
const WINDOW_BYTES: usize = 32 << 20;

/// Calls `visit` with the keys of each of a node's pages. Fails once the map is another.
async fn walk<F: ReplicaTransport>(
    transport: &mut F,
    id: NodeId,
    mut visit: impl AsyncFnMut(&mut F, u16, Vec<Vec<u8>>) -> Result<(), Error>,
) -> Result<(), Error> {
    let (map, mut cursor) = (transport.map(), Some(KeyHash(0)));
    let node = map.find(id).ok_or_else(|| Error::not_applied("the map does not have the node"))?;
    transport.renew_deadline();
    while let Some(hash) = cursor {
        match page(transport, node, hash, b"").await {
            Err(Error::NotApplied(_)) if !transport.is_late() => transport.pause().await,
            page => {
                let (keys, _, next) = page?;
                visit(transport, node, keys).await?;
                cursor = next.map(|it| it.1);
                transport.renew_deadline();
            }
        }
        if transport.map().number != map.number {
            return Err(Error::not_applied("the cluster's map has changed"));
        }
    }
    Ok(())
}

/// Does some work on a node, with the whole deadline, and again while the node cannot be reached. Fails once
/// the map is another.
pub async fn insist<F: ReplicaTransport, T>(
    transport: &mut F,
    (map, id): (&membership::Map, NodeId),
    mut work: impl AsyncFnMut(&mut Worker<F::Lane>) -> Result<T, Stop>,
) -> Result<T, Error> {
    transport.renew_deadline();
    loop {
        let node = map.find(id).filter(|_| transport.map().number == map.number);
        let node = node.ok_or_else(|| Error::not_applied("the cluster's map has changed"))?;
        match transport.with_worker(node, &mut work).await {
            Err(Error::NotApplied(_)) if !transport.is_late() => transport.pause().await,
            result => return result,
        }
    }
}

/// Makes a window of calls of one kind on a single node.
async fn on_node(
    transport: &mut impl ReplicaTransport,
    node: u16,
    kind: Kind,
    keys: &[Vec<u8>],
) -> Result<Vec<Outcome>, Error> {
    let mut results = vec![CallResult::PENDING; keys.len()];
    for (keys, results) in keys.chunks(WINDOW).zip(results.chunks_mut(WINDOW)) {
        let calls: Vec<_> = keys.iter().map(|key| Call::new(kind, key, &[])).collect();
        transport.renew_deadline();
        transport
            .with_worker(node, async |it| {
                run_calls(it, &mut Vec::new(), &calls, results, Sink::new(&mut Vec::new())).await
            })
            .await?;
    }
    Ok(results.into_iter().map(|it| it.outcome).collect())
}

/// Reconciles some of a node's keys, in windows that suit the longest of their values.
async fn reconcile_keys(
    transport: &mut impl ReplicaTransport,
    node: u16,
    keys: &[Vec<u8>],
    purpose: Purpose,
) -> Result<Vec<Outcome>, Error> {
    let bytes = |it: Outcome| if let Outcome::Described(it) = it { it.value_len() } else { 0 };
    let longest =
        on_node(transport, node, Kind::Metadata, keys).await?.into_iter().map(bytes).max();
    let window = (WINDOW_BYTES / longest.unwrap_or(0).max(1)).clamp(1, WINDOW);
    run_on_keys(transport, purpose, keys, window).await
}

/// A node's pass under the transport's map: it deletes the keys that it does not hold, and makes the
/// holders agree on the others, where the map is not sure that they do.
pub async fn reconcile(transport: &mut impl ReplicaTransport, id: NodeId, number: u64) -> Progress {
    let (map, mut stuck) = (transport.map(), BTreeSet::new());
    if map.number != number {
        return Progress::Failed("the cluster's map has changed".into());
    }
    let result = walk(transport, id, async |transport, node, keys| {
        let placement = |key: &Vec<u8>| &map.placements[map.partition(key)];
        let (mut own, foreign): (Vec<_>, Vec<_>) = keys
            .into_iter()
            .partition(|key| placement(key).members > 0 && placement(key).holders.contains(&node));
        own.retain(|key| {
            let it = placement(key);
            it.stage != Stage::Settled
                && it.holders.len() > 1
                && !map.is_lost(it)
                && (it.members().contains(&node) || !planted(Mistake::KeepStaleKeys))
        });
        if !foreign.is_empty() {
            reached("a node dropped keys that it no longer held");
        }
        on_node(transport, node, Kind::Delete, &foreign)
            .await?
            .into_iter()
            .try_for_each(failure)?;
        for (key, mut outcome) in
            own.iter().zip(reconcile_keys(transport, node, &own, Purpose::Reconcile).await?)
        {
            if let Outcome::Failed(error @ Error::Corrupt(_)) = &outcome {
                tracing::warn!("a key has no sound copy, and may be lost as it moves: {error}");
                // A joiner's old value must not take its place. A put may mend it meanwhile.
                for &joiner in placement(key).joiners() {
                    on_node(transport, joiner, Kind::Delete, from_ref(key))
                        .await?
                        .into_iter()
                        .try_for_each(failure)?;
                }
                outcome = reconcile_keys(transport, node, from_ref(key), Purpose::Reconcile)
                    .await?
                    .remove(0);
            }
            match outcome {
                Outcome::Failed(Error::Corrupt(_)) => {}
                Outcome::Rejected(Some(_)) => _ = stuck.insert(map.partition(key) as u32),
                other => failure(other)?,
            }
        }
        Ok(())
    });
    match result.await {
        Ok(()) if stuck.is_empty() => Progress::Done,
        Ok(()) => Progress::Stuck(stuck.into_iter().collect()),
        Err(Error::Full | Error::ValueTooLarge { .. }) => Progress::Crowded,
        Err(error) => Progress::Failed(error.to_string()),
    }
}

fn failure(outcome: Outcome) -> Result<(), Error> {
    if let Outcome::Failed(error) = outcome { Err(error) } else { Ok(()) }
}

/// What a node is to a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Role {
    Head,
    Backup,
}

/// Compares each key that a node is a member for with its other holders, and finishes the writes
/// that it meets. `visit` gets the key, what the node is to it, and what came of it.
pub async fn compare(
    transport: &mut impl ReplicaTransport,
    id: NodeId,
    mut visit: impl FnMut(Vec<u8>, Role, Outcome),
) -> Result<(), Error> {
    let map = transport.map();
    walk(transport, id, async |transport, node, mut keys| {
        let members = |key: &Vec<u8>| map.placements[map.partition(key)].members();
        keys.retain(|key| members(key).contains(&node));
        let (headed, backed): (Vec<_>, _) =
            keys.into_iter().partition(|key| members(key)[0] == node);
        for (keys, role, purpose) in
            [(headed, Role::Head, Purpose::Compare), (backed, Role::Backup, Purpose::Reconcile)]
        {
            let outcomes = reconcile_keys(transport, node, &keys, purpose).await?;
            keys.into_iter().zip(outcomes).for_each(|(key, outcome)| visit(key, role, outcome));
        }
        Ok(())
    })
    .await
}
