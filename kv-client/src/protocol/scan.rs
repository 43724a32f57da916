//! Lists the keys of a store, a page at a time.

use layouts::index::{KeyHash, Slot};

use super::{
    Conduit, Ending, Outcome, Sink, Stop, WINDOW, Worker,
    walk::{Part, Reading},
};
use crate::{Call, Error};

type Keys = Vec<Result<Vec<u8>, Error>>;

impl<C: Conduit> Worker<C> {
    /// Adds the keys with a prefix in the page that serves `hash`, and an error for each key that
    /// cannot be read. Returns the hash to go on from. After an error, it has added nothing.
    pub async fn scan_page(
        &mut self,
        hash: KeyHash,
        prefix: &[u8],
        found: &mut Keys,
    ) -> Result<Option<KeyHash>, Stop> {
        let (mut keys, expired, next) =
            self.call(async |this| this.list(hash, prefix).await).await?;
        // A call ends such a key for everyone, so that it cannot come back after this scan.
        for window in expired.chunks(WINDOW) {
            let calls: Vec<_> = window.iter().map(|key| Call::contains(key)).collect();
            let mut endings = vec![Ending::PENDING; calls.len()];
            self.perform(&calls, &mut endings, Sink::new(&mut Vec::new())).await?;
            for (key, Ending { outcome, .. }) in window.iter().zip(endings) {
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

    /// In a call: the page's keys, apart from those that look expired, and the next hash.
    async fn list(
        &mut self,
        hash: KeyHash,
        prefix: &[u8],
    ) -> Result<(Keys, Vec<Vec<u8>>, Option<KeyHash>), Stop> {
        let now = self.cx.now();
        loop {
            let page = self.read_page(hash).await?;
            let live: Vec<_> = page.slots_where(Slot::is_live).collect();
            let (mut keys, mut expired) = (Vec::new(), Vec::new());
            let visit = |index: usize, reading: Reading<'_>| match reading {
                Reading::Sound { key, .. } if !key.starts_with(prefix) => {}
                Reading::Sound { key, expiry, .. } if expiry <= now => expired.push(key.to_vec()),
                Reading::Sound { key, .. } => keys.push(Ok(key.to_vec())),
                Reading::Damaged(Some(key)) => {
                    keys.extend(key.starts_with(prefix).then_some(Ok(key)))
                }
                Reading::Damaged(None) => keys.push(Err(Error::corrupt(format_args!(
                    "the key of the record at {} cannot be read",
                    live[index].1.address()
                )))),
            };
            if self.read_records(page.leaf, &live, Part::Key, visit).await? {
                return Ok((keys, expired, page.leaf.node.next_hash()));
            }
        }
    }
}
