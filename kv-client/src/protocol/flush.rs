//! Runs a batch on persistent memory, so that all that it changes outlasts a power cut.
//!
//! Only a READ makes changes durable, and until then a slot could be saved without its record. So
//! the WRITEs and a READ go first, and then the compare-and-swaps and another. A call that loses a
//! race has so flushed the winner's word too, and nothing is ever learned from a word that is not
//! durable.

use fabric::{
    Verb,
    hooks::{Mistake, planted, reached},
};

use super::{Conduit, Stop, Worker};

impl<C: Conduit> Worker<C> {
    pub(super) async fn flushed_round(&mut self) -> Result<(), Stop> {
        let all = self.batch.verbs().to_vec();
        let is_swap = |verb: &Verb| matches!(verb, Verb::Cas { .. });
        let splits = all.iter().any(is_swap)
            && all.iter().any(|it| matches!(it, Verb::Write { .. }))
            && !planted(Mistake::SwapBeforeFlush);
        if splits {
            reached("a record was flushed before its slot");
            self.batch.set_verbs(all.iter().copied().filter(|it| !is_swap(it)));
            self.run_and_flush().await.inspect_err(|_| self.was_refused = true)?;
            self.batch.set_verbs(all.iter().copied().filter(is_swap));
        }
        match planted(Mistake::LeaveSwapUnflushed) {
            true => self.run_batch().await?,
            false => self.run_and_flush().await?,
        }
        self.batch.set_verbs(all);
        self.was_split = splits;
        Ok(())
    }

    async fn run_and_flush(&mut self) -> Result<(), Stop> {
        let last = self.batch.verbs().last().map(|verb| verb.target().0);
        last.map(|address| self.batch.read(address, 8));
        self.run_batch().await
    }
}
