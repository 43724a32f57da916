//! Lists the keys of a store, a page at a time.

use layouts::index::{KeyHash, Slot};

use crate::{
    Call, Error,
    protocol::{
        engine::{Pinned, SessionLane, Stop, WINDOW, Worker},
        index::{Part, Reading, read_page, read_records},
        op::{CallResult, Outcome, Sink, run_calls},
    },
};

type Keys = Vec<Result<Vec<u8>, Error>>;

/// Adds the keys with a prefix in the page that serves `hash`, and an error for each key that
/// cannot be read. Returns the hash to go on from. After an error, it has added nothing.
pub async fn scan_page(
    worker: &mut Worker<impl SessionLane>,
    hash: KeyHash,
    prefix: &[u8],
    found: &mut Keys,
) -> Result<Option<KeyHash>, Stop> {
    let (mut keys, expired, next) =
        worker.pinned(async |section| list(section, hash, prefix).await).await?;
    // A key that is left out as expired must not come back for a client whose clock is behind.
    // Any call on it deletes it.
    for window in expired.chunks(WINDOW) {
        let calls: Vec<_> = window.iter().map(|key| Call::contains(key)).collect();
        let mut results = vec![CallResult::PENDING; calls.len()];
        run_calls(worker, &mut Vec::new(), &calls, &mut results, Sink::new(&mut Vec::new()))
            .await?;
        for (key, CallResult { outcome, .. }) in window.iter().zip(results) {
            match outcome {
                Outcome::Missing => {}
                Outcome::Present(_) | Outcome::Failed(Error::Corrupt(_)) => {
                    keys.push(Ok(key.clone()))
                }
                Outcome::Failed(error) => return Err(error.into()),
                other => unreachable!("a contains came to {other:?}"),
            }
        }
    }
    // A READ is no snapshot: a key may have left one slot for good and taken another meanwhile.
    keys.sort_unstable_by(|a, b| a.as_ref().ok().cmp(&b.as_ref().ok()));
    keys.dedup_by(|a, b| a.is_ok() && a == b);
    found.append(&mut keys);
    Ok(next)
}

/// The page's keys, apart from those that look expired, and the next hash.
async fn list(
    section: &mut Pinned<impl SessionLane>,
    hash: KeyHash,
    prefix: &[u8],
) -> Result<(Keys, Vec<Vec<u8>>, Option<KeyHash>), Stop> {
    let now = section.cx.clock.now();
    loop {
        let page = read_page(section, hash).await?;
        let live: Vec<_> = page.slots_where(Slot::is_live).collect();
        let (mut keys, mut expired) = (Vec::new(), Vec::new());
        let visit = |index: usize, reading: Reading<'_>| match reading {
            Reading::Sound { key, .. } if !key.starts_with(prefix) => {}
            Reading::Sound { key, expiry, .. } if expiry <= now => expired.push(key.to_vec()),
            Reading::Sound { key, .. } => keys.push(Ok(key.to_vec())),
            Reading::Damaged(Some(key)) => keys.extend(key.starts_with(prefix).then_some(Ok(key))),
            Reading::Damaged(None) => keys.push(Err(Error::corrupt(format_args!(
                "the key of the record at {} cannot be read",
                live[index].1.address()
            )))),
        };
        if read_records(section, page.leaf, &live, Part::Key, visit).await? {
            return Ok((keys, expired, page.leaf.node.next_hash()));
        }
    }
}
