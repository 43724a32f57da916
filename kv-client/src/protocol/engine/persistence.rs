//! Carries out a batch on persistent memory, so that all that it changes outlasts a power cut (I7).
//!
//! Only a READ makes a lane's changes durable, and until then they become so in any order. The hazard
//! is a slot that is saved without its record. So the WRITEs and a READ go first, and then the
//! compare-and-swaps and another READ. That READ also flushes the winner's word for a call that lost
//! its CAS, so nothing is ever learned from a word that is not durable.

use fabric::{
    Verb,
    hooks::{Mistake, planted, reached},
};

use super::{lane::SessionLane, pinned::Pinned, stop::FailedBatch};

impl<L: SessionLane> Pinned<L> {
    /// Returns the round trips that this took beyond one.
    pub(super) async fn durable_round_trips(&mut self) -> Result<u64, FailedBatch> {
        let all = self.batch.verbs().to_vec();
        let is_swap = |verb: &Verb| matches!(verb, Verb::Cas { .. });
        let splits = all.iter().any(is_swap)
            && all.iter().any(|it| matches!(it, Verb::Write { .. }))
            && !planted(Mistake::SwapBeforeFlush);
        if splits {
            reached("a record was flushed before its slot");
            self.batch.set_verbs(all.iter().copied().filter(|it| !is_swap(it)));
            self.post_and_flush().await.map_err(|it| FailedBatch { may_have_run: false, ..it })?;
            self.batch.set_verbs(all.iter().copied().filter(is_swap));
        }
        match planted(Mistake::LeaveSwapUnflushed) {
            true => self.post_batch().await?,
            false => self.post_and_flush().await?,
        }
        self.batch.set_verbs(all);
        Ok(splits.into())
    }

    async fn post_and_flush(&mut self) -> Result<(), FailedBatch> {
        let last = self.batch.verbs().last().map(|verb| verb.target().0);
        last.map(|address| self.batch.read(address, 8));
        self.post_batch().await
    }
}
