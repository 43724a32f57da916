//! Finds out for the node whether large values are still named, and evicts those that nobody reads.

use fabric::hooks::reached;
use layouts::{
    Address, Moment, Version,
    control::{Fate, Keep},
    index::KeyHash,
};

use super::{
    Conduit, Ending, Outcome, Sink, Stop, Worker,
    walk::{Part, Reading},
};
use crate::{Call, Error};

impl<C: Conduit> Worker<C> {
    /// Reports the fate of one value whose write has ended.
    pub(super) async fn verify(
        &mut self,
        hash: KeyHash,
        version: Version,
        keep: Keep,
    ) -> Result<(), Stop> {
        self.deadline.renew();
        let mut fate = Fate::Dead;
        for key in self.call(async |this| this.large_keys(hash).await).await? {
            if fate == Fate::Dead {
                fate = match key {
                    Some(key) => self.fate_under(&key, version, keep).await?,
                    None => Fate::Live(Moment::NEVER),
                };
            }
        }
        self.cx.report(version, fate);
        Ok(())
    }

    /// In a call: the keys with this hash that have large values, and none for each slot that might
    /// be such a key's.
    async fn large_keys(&mut self, hash: KeyHash) -> Result<Vec<Option<Vec<u8>>>, Stop> {
        let geometry = self.cx.geometry;
        loop {
            let (page, mut keys) = (self.read_page(hash).await?, Vec::new());
            let fingerprint = hash.fingerprint(&geometry);
            let slots = page
                .slots_where(|it| it.is_live() && it.is_large() && it.fingerprint() == fingerprint);
            let visit = |_, reading: Reading<'_>| match reading {
                Reading::Sound { key, .. } => keys.push(Some(key.to_vec())),
                Reading::Damaged(key) => keys.push(key),
            };
            if self.read_records(page.leaf, &slots.collect::<Vec<_>>(), Part::Key, visit).await? {
                keys.retain(|key| key.as_ref().is_none_or(|it| KeyHash::of(it, &geometry) == hash));
                return Ok(keys);
            }
        }
    }

    async fn fate_under(&mut self, key: &[u8], version: Version, keep: Keep) -> Result<Fate, Stop> {
        let outcome = self.perform_one(Call::metadata(key)).await?;
        let owner = self.cx.is_replica.then(|| self.operations[0].header.owner());
        let (version, expiry) = match outcome {
            Outcome::Described(it) if owner.unwrap_or(it.version) == version => {
                (it.version, it.expiry)
            }
            // Whose value it is cannot be told, unless nobody can have it anyway.
            Outcome::Failed(Error::Corrupt(_)) if keep == Keep::All => (version, Moment::NEVER),
            Outcome::Failed(Error::Corrupt(_)) => return self.evict(Call::delete(key)).await,
            Outcome::Failed(error) => return Err(error.into()),
            _ => {
                reached("a large value was found dead");
                return Ok(Fate::Dead);
            }
        };
        let record = self.operations[0].lookup.word.address();
        if keep == Keep::All || keep == Keep::Read && self.take_sign(record).await? {
            return Ok(Fate::Live(expiry));
        }
        self.evict(Call::delete_version(key, version)).await
    }

    /// Whatever such a delete comes to, that version is then gone.
    async fn evict(&mut self, delete: Call<'_>) -> Result<Fate, Stop> {
        reached("a large value was evicted");
        match self.perform_one(delete).await? {
            Outcome::Failed(error) => Err(error.into()),
            _ => Ok(Fate::Dead),
        }
    }

    /// Says whether a record has been read since this was last asked. A sign is only a hint, so its
    /// address may outlast a call.
    async fn take_sign(&mut self, record: Address) -> Result<bool, Stop> {
        self.call(async |this| {
            let (sign, byte) = this.cx.sign(record);
            this.batch.clear();
            let span = this.batch.read(Address(sign.0 & !7), 8);
            this.slow_round().await?;
            let was_read = this.batch.data(span)[sign.0 as usize % 8] == byte;
            if was_read {
                this.batch.clear();
                this.batch.touch((sign, 0));
                this.slow_round().await?;
            }
            Ok(was_read)
        })
        .await
    }

    async fn perform_one(&mut self, call: Call<'_>) -> Result<Outcome, Stop> {
        let mut endings = [Ending::PENDING];
        Box::pin(self.perform(&[call], &mut endings, Sink::new(&mut Vec::new()))).await?;
        let [Ending { outcome, .. }] = endings;
        Ok(outcome)
    }
}
