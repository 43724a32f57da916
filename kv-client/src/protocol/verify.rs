//! Finds out for the node whether large values are still named, and evicts those that nobody reads.

use fabric::hooks::reached;
use layouts::{
    Address, Moment, Version,
    control::{Fate, Keep},
};

use super::{Conduit, Ending, Outcome, Sink, Stop, Worker};
use crate::{Call, Error};

impl<C: Conduit> Worker<C> {
    /// Reports the fate of one value whose write has ended.
    pub(super) async fn verify(
        &mut self,
        key: &[u8],
        version: Version,
        keep: Keep,
    ) -> Result<(), Stop> {
        self.deadline.renew();
        let left = match self.perform_one(Call::metadata(key)).await? {
            Outcome::Described(it) if it.version == version => Some(it.micros_left),
            // Whose value it is cannot be told, unless nobody can have it anyway.
            Outcome::Failed(Error::Corrupt(_)) if keep == Keep::All => Some(u64::MAX),
            Outcome::Failed(Error::Corrupt(_)) => {
                return self.evict(Call::delete(key), version).await;
            }
            Outcome::Failed(error) => return Err(error.into()),
            _ => None,
        };
        let Some(left) = left else {
            reached("a large value was found dead");
            self.cx.report(version, Fate::Dead);
            return Ok(());
        };
        let expiry = if left == u64::MAX { Moment::NEVER } else { self.cx.now().after(left) };
        let record = self.operations[0].lookup.word.address();
        if keep == Keep::All || keep == Keep::Read && self.take_sign(record).await? {
            self.cx.report(version, Fate::Live(expiry));
            return Ok(());
        }
        self.evict(Call::delete_version(key, version), version).await
    }

    /// Whatever such a delete comes to, that version is then gone.
    async fn evict(&mut self, delete: Call<'_>, version: Version) -> Result<(), Stop> {
        reached("a large value was evicted");
        if let Outcome::Failed(error) = self.perform_one(delete).await? {
            return Err(error.into());
        }
        self.cx.report(version, Fate::Dead);
        Ok(())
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
