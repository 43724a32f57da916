//! Goes through all the keys of one node: to bring their other holders in step, or to compare them.

use std::{collections::BTreeSet, slice::from_ref};

use fabric::hooks::{Mistake, planted, reached};
use layouts::index::KeyHash;
use membership::{NodeId, Progress, Stage};

use super::{Fleet, listing::page, window::on_each};
use crate::{
    Call, Error,
    protocol::{Ending, Outcome, Sink, WINDOW},
    types::Kind,
};

/// A window holds the values that it copies or compares, so it takes no more keys than this many
/// bytes allow.
const WINDOW_BYTES: usize = 32 << 20;

/// Calls `visit` with the keys of each of a node's pages. Fails once the map is another.
async fn walk<F: Fleet>(
    fleet: &mut F,
    id: NodeId,
    mut visit: impl AsyncFnMut(&mut F, u16, Vec<Vec<u8>>) -> Result<(), Error>,
) -> Result<(), Error> {
    let (map, mut cursor) = (fleet.map(), Some(KeyHash(0)));
    let node = map.find(id).ok_or_else(|| Error::not_applied("the map does not have the node"))?;
    fleet.renew();
    while let Some(hash) = cursor {
        match page(fleet, node, hash, b"").await {
            Err(Error::NotApplied(_)) if !fleet.is_late() => fleet.pause().await,
            page => {
                let (keys, _, next) = page?;
                visit(fleet, node, keys).await?;
                cursor = next.map(|it| it.1);
                fleet.renew();
            }
        }
        if fleet.map().number != map.number {
            return Err(Error::not_applied("the cluster's map has changed"));
        }
    }
    Ok(())
}

/// Makes a window of calls of one kind on a single node.
async fn on_node(
    fleet: &mut impl Fleet,
    node: u16,
    kind: Kind,
    keys: &[Vec<u8>],
) -> Result<Vec<Outcome>, Error> {
    let mut endings = vec![Ending::PENDING; keys.len()];
    for (keys, endings) in keys.chunks(WINDOW).zip(endings.chunks_mut(WINDOW)) {
        let calls: Vec<_> = keys.iter().map(|key| Call::new(kind, key, &[])).collect();
        fleet.renew();
        fleet
            .on(node, async |it| it.perform(&calls, endings, Sink::new(&mut Vec::new())).await)
            .await?;
    }
    Ok(endings.into_iter().map(|it| it.outcome).collect())
}

/// Reconciles some of a node's keys, in windows that suit the longest of their values.
async fn reconcile_keys(
    fleet: &mut impl Fleet,
    node: u16,
    keys: &[Vec<u8>],
    compares: bool,
) -> Result<Vec<Outcome>, Error> {
    let bytes = |it: Outcome| if let Outcome::Described(it) = it { it.value_len() } else { 0 };
    let longest = on_node(fleet, node, Kind::Metadata, keys).await?.into_iter().map(bytes).max();
    let window = (WINDOW_BYTES / longest.unwrap_or(0).max(1)).clamp(1, WINDOW);
    on_each(fleet, Kind::Reconcile { compares }, keys, window).await
}

/// A node's pass under the fleet's map: it deletes the keys that it does not hold, and makes the
/// holders agree on the others, where the map is not sure that they do.
pub async fn reconcile(fleet: &mut impl Fleet, id: NodeId, number: u64) -> Progress {
    let (map, mut stuck) = (fleet.map(), BTreeSet::new());
    if map.number != number {
        return Progress::Failed("the cluster's map has changed".into());
    }
    let result = walk(fleet, id, async |fleet, node, keys| {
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
        on_node(fleet, node, Kind::Delete, &foreign).await?.into_iter().try_for_each(failure)?;
        for (key, mut outcome) in own.iter().zip(reconcile_keys(fleet, node, &own, false).await?) {
            if let Outcome::Failed(error @ Error::Corrupt(_)) = &outcome {
                tracing::warn!("a key has no sound copy, and may be lost as it moves: {error}");
                // A joiner's old value must not take its place. A put may mend it meanwhile.
                for &joiner in placement(key).joiners() {
                    on_node(fleet, joiner, Kind::Delete, from_ref(key))
                        .await?
                        .into_iter()
                        .try_for_each(failure)?;
                }
                outcome = reconcile_keys(fleet, node, from_ref(key), false).await?.remove(0);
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

/// Compares each key that a node is a member for with its other holders, and finishes the writes
/// that it meets. `visit` gets the key, whether the node is its head, and what came of it.
pub async fn compare(
    fleet: &mut impl Fleet,
    id: NodeId,
    mut visit: impl FnMut(Vec<u8>, bool, Outcome),
) -> Result<(), Error> {
    let map = fleet.map();
    walk(fleet, id, async |fleet, node, mut keys| {
        let members = |key: &Vec<u8>| map.placements[map.partition(key)].members();
        keys.retain(|key| members(key).contains(&node));
        let (headed, backed): (Vec<_>, _) =
            keys.into_iter().partition(|key| members(key)[0] == node);
        for (keys, is_head) in [(headed, true), (backed, false)] {
            let outcomes = reconcile_keys(fleet, node, &keys, is_head).await?;
            keys.into_iter().zip(outcomes).for_each(|(key, outcome)| visit(key, is_head, outcome));
        }
        Ok(())
    })
    .await
}
