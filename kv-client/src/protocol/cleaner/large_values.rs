//! Finds out for the node whether large values are still named, and evicts those that nobody reads.
//!
//! The node frees a large value's whole segments only on proof that no slot names it. When the
//! writer died, or lost track of its CAS, a lookup of the value's key is that proof.

use fabric::hooks::reached;
use layouts::{
    Moment, Version,
    control::{Fate, Keep},
    index::{KeyHash, Slot},
};

use super::uses::PostedUses;
use crate::{
    Call, Error,
    protocol::{
        engine::{Pinned, SessionLane, Stop, Worker},
        index::{Part, Reading, read_page, read_records},
        op::{Outcome, run_alone},
    },
};

/// Reports the fate of one value whose write has ended.
pub async fn verify(
    worker: &mut Worker<impl SessionLane>,
    hash: KeyHash,
    version: Version,
    keep: Keep,
) -> Result<(), Stop> {
    worker.deadline().renew();
    let mut fate = Fate::Dead;
    for key in worker.pinned(async |section| large_keys(section, hash).await).await? {
        if fate == Fate::Dead {
            fate = match key {
                Some(key) => fate_under(worker, &key, version, keep).await?,
                None => Fate::Live(Moment::NEVER),
            };
        }
    }
    worker.reports().add_fate(version, fate);
    Ok(())
}

/// The keys with this hash that have large values, and none for each slot that might
/// be such a key's.
async fn large_keys(
    section: &mut Pinned<impl SessionLane>,
    hash: KeyHash,
) -> Result<Vec<Option<Vec<u8>>>, Stop> {
    let geometry = section.cx.geometry;
    loop {
        let (page, mut keys) = (read_page(section, hash).await?, Vec::new());
        let fingerprint = hash.fingerprint(&geometry);
        let slots =
            page.slots_where(|it| it.is_live() && it.is_large() && it.fingerprint() == fingerprint);
        let visit = |_, reading: Reading<'_>| match reading {
            Reading::Sound { key, .. } => keys.push(Some(key.to_vec())),
            Reading::Damaged(key) => keys.push(key),
        };
        if read_records(section, page.leaf, &slots.collect::<Vec<_>>(), Part::Key, visit).await? {
            keys.retain(|key| key.as_ref().is_none_or(|it| KeyHash::of(it, &geometry) == hash));
            return Ok(keys);
        }
    }
}

async fn fate_under(
    worker: &mut Worker<impl SessionLane>,
    key: &[u8],
    version: Version,
    keep: Keep,
) -> Result<Fate, Stop> {
    let (outcome, record) = run_alone(worker, Call::metadata(key)).await?;
    let (version, expiry) = match outcome {
        Outcome::Described(it) if record.owner == version => (it.version, it.expiry),
        // Whose value it is cannot be told, unless nobody can have it anyway.
        Outcome::Failed(Error::Corrupt(_)) if keep == Keep::All => (version, Moment::NEVER),
        Outcome::Failed(Error::Corrupt(_)) => return evict(worker, Call::delete(key)).await,
        Outcome::Failed(error) => return Err(error.into()),
        _ => {
            reached("a large value was found dead");
            return Ok(Fate::Dead);
        }
    };
    if keep == Keep::All || keep == Keep::Read && take_reference(worker, record.word).await? {
        return Ok(Fate::Live(expiry));
    }
    evict(worker, Call::delete_version(key, version)).await
}

/// Whatever such a delete comes to, that version is then gone.
async fn evict(worker: &mut Worker<impl SessionLane>, delete: Call<'_>) -> Result<Fate, Stop> {
    reached("a large value was evicted");
    match run_alone(worker, delete).await?.0 {
        Outcome::Failed(error) => Err(error.into()),
        _ => Ok(Fate::Dead),
    }
}

/// Says whether a record is in use, and clears its byte for "read". Those bytes are only hints, so the
/// record's address may come from an earlier section.
async fn take_reference(worker: &mut Worker<impl SessionLane>, record: Slot) -> Result<bool, Stop> {
    worker
        .pinned(async |section| {
            section.batch.clear();
            let posted = PostedUses::post(record, &mut section.batch, &section.cx);
            section.slow_round_trip().await?;
            let uses = posted.absorb(&section.batch, &section.cx);
            if uses.is_read {
                section.batch.clear();
                posted.clear_read(&mut section.batch);
                section.slow_round_trip().await?;
            }
            Ok(uses.is_any())
        })
        .await
}
