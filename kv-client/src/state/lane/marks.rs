//! The marks that one lane puts in records, in region format 2 (I8).
//!
//! Whoever swaps a slot away from a live word first marks that word's record, in the same batch. A WRITE
//! lands before a later CAS, so a record that a slot has named and that is read unmarked was current
//! at that moment.
//!
//! After a swap that has won, a second mark tells the cleaner that it need not look the record up. That
//! one goes with a later swap. By then the record's segment may have been reused, so its generation is
//! checked first (I4).

use std::sync::Arc;

use fabric::{
    Batch, Span,
    hooks::{Mistake, planted, reached},
};
use layouts::{Address, Epoch, index::Slot, record::Mark};

use crate::state::session::Session;

#[derive(Debug)]
pub struct Marks {
    session: Arc<Session>,
    are_kept: bool,
    /// The records that this lane's swaps have left unnamed, each with its segment's generation.
    unnamed: Vec<(Address, Epoch)>,
}

impl Marks {
    pub fn new(session: Arc<Session>) -> Self {
        Self { are_kept: session.geometry.has_marks(), session, unnamed: Vec::new() }
    }

    /// Posts a CAS that takes a slot away from `old`, with the mark that must go before it. The section is
    /// pinned at `epoch`.
    #[inline(always)]
    pub fn swap(
        &self,
        slot: Address,
        [old, new]: [Slot; 2],
        epoch: Epoch,
        batch: &mut Batch,
    ) -> Span {
        let is_late = planted(Mistake::MarkAfterSwap);
        if !is_late {
            self.mark(old, epoch, batch);
        }
        let span = batch.cas(slot, old.0, new.0);
        if is_late {
            self.mark(old, epoch, batch);
        }
        span
    }

    /// A record whose segment has been retired during the section gets no mark. Its stamp is no longer
    /// known, and a wrong byte could unmark it. No slot names it, so the CAS will fail.
    #[inline(always)]
    fn mark(&self, word: Slot, epoch: Epoch, batch: &mut Batch) {
        if self.are_kept
            && word.is_live()
            && let Some(generation) = self.session.generation_at(word.address())
            && generation <= epoch
        {
            let stamp = self.session.geometry.stamp(word.address(), generation);
            batch.mark(word.address(), Mark::Marked.byte(stamp));
        }
    }

    /// Notes a swap of a user's that has won, in a section pinned at `epoch`.
    #[inline(always)]
    pub fn note_swap(&mut self, old: Slot, new: Slot, epoch: Epoch) {
        // A deleted slot still names its record.
        let is_unnamed = new.address() != old.address() || planted(Mistake::UnnamedAfterDelete);
        if self.are_kept && old.names_record() && is_unnamed {
            let generation = self.session.generation_at(old.address()).filter(|&it| it <= epoch);
            self.unnamed.extend(generation.map(|it| (old.address(), it)));
        }
    }

    /// Posts the second mark of one record. Each swap does so, and so none is left behind for long.
    #[inline(always)]
    pub fn post_unnamed(&mut self, batch: &mut Batch) {
        let Some((record, generation)) = self.unnamed.pop() else { return };
        if self.session.generation_at(record) == Some(generation)
            || planted(Mistake::UnnamedPastRetirement)
        {
            batch.mark(record, Mark::Unnamed.byte(self.session.geometry.stamp(record, generation)));
        } else {
            reached("a record was cleaned before its second mark");
        }
    }
}
