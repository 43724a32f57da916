//! Starts a lookup from what a cache remembers, and confirms that in one round trip.
//!
//! | It starts from | It READs | And is done if |
//! |---|---|---|
//! | a word | the slot and the record | the slot still holds the word. A record never changes (I2), so the two READs need no order. |
//! | a word, in format 2 | the record | the record is unmarked (I8). |
//! | an empty slot | that slot | it is still empty, and not frozen. Whoever had inserted the key would have taken it (I1). |
//!
//! A word from a page's copy counts only once its record has shown the key. Until then nothing is swapped,
//! and whatever is wrong with the record only means that the buckets are read.

use fabric::{
    Batch,
    hooks::{Mistake, planted, reached},
};
use layouts::{
    Address,
    index::Slot,
    record::{Header, Mark},
};

use super::{Finding, Lookup, Needs, Source};
use crate::state::{Context, Guess};

/// What confirms a slot's word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reads {
    Both,
    Record,
    Slot,
}

impl Lookup {
    /// Starts from a word that the key's slot is known to have held.
    #[inline(always)]
    pub fn start_at(&mut self, slot: Address, word: Slot, source: Source, cx: &Context) {
        (self.slot, self.word, self.source) = (slot, word, source);
        self.reads = match word.is_live() {
            true if cx.geometry.has_marks() && cx.habits.trusts_words() => Reads::Record,
            false if source != Source::Guessed => Reads::Slot,
            _ => Reads::Both,
        };
    }

    /// What the copy of its page suggests. None if it does not know its page, or must not guess again.
    #[inline(always)]
    pub fn guess(&mut self, cx: &mut Context) -> Option<Guess> {
        self.probe.aim(cx).filter(|_| !self.has_misguessed)?;
        Some(cx.guess(self.probe.leaf, self.hash(), self.others))
    }

    /// Starts from a guess if that is likely to save anything, and otherwise from the buckets or the page.
    #[inline(always)]
    pub fn start_from(&mut self, guess: Guess, needs: Needs, cx: &mut Context) {
        match guess {
            // Without the buckets, a deleted word cannot show that no other slot has the key.
            Guess::Word(slot, word) | Guess::OneOfSeveral(slot, word)
                if word.is_live() || needs.deleted_slot || cx.finds_deleted_slots =>
            {
                let is_trusted = planted(Mistake::SwapUncheckedGuess) && needs.cached_slot;
                let source = if is_trusted { Source::Cached } else { Source::Guessed };
                self.candidate = slot;
                self.start_at(self.probe.slot_address(slot), word, source, cx);
            }
            // Adjacent buckets take one READ too, and are never wrong.
            Guess::Vacancy(slot)
                if (needs.deleted_slot || !cx.geometry.has_adjacent_buckets())
                    && cx.habits.trusts_vacancy() =>
            {
                self.vacancy = slot;
                self.start_at(self.probe.slot_address(slot), Slot::EMPTY, Source::Vacant, cx);
            }
            Guess::Outdated | Guess::NoCopy if cx.earns_fetch(self.probe.leaf, guess) => {
                self.probe.fetch_page()
            }
            _ => {}
        }
    }

    pub(super) fn confirm_vacancy(&mut self, batch: &Batch, cx: &mut Context) -> Finding<'static> {
        let word = Slot(batch.word(self.slot_span));
        let word = if planted(Mistake::TrustFrozenVacancy) { word.thawed() } else { word };
        cx.habits.note_vacancy(word != Slot::EMPTY);
        if word == Slot::EMPTY {
            self.source = Source::Probing;
            return Finding::Absent;
        }
        reached("a guessed vacancy was taken");
        self.has_misguessed = true;
        self.start_over();
        Finding::Nothing
    }

    /// None if the word is confirmed, and its record has been read.
    #[inline(always)]
    pub(super) fn confirm_word(
        &mut self,
        key: &[u8],
        needs: Needs,
        batch: &Batch,
        cx: &mut Context,
    ) -> Option<Finding<'static>> {
        if self.source == Source::Guessed || self.reads == Reads::Record {
            let bytes = batch.data(self.record_span);
            let mark = cx.view.stamp(self.word.address()).and_then(|stamp| {
                let head = Header::read(bytes).filter(|it| it.is_sound(stamp))?;
                (head.key(bytes)? == key).then(|| head.mark(stamp))
            });
            if mark.is_none() && self.source == Source::Guessed {
                return Some(self.rule_out_guess(key, needs, bytes, cx));
            }
            self.source = Source::Cached;
            if self.reads == Reads::Record {
                let is_current = mark == Some(Mark::Unmarked);
                cx.habits.note_word(!is_current);
                if is_current {
                    self.source = Source::Seen;
                    return None;
                }
                reached("a record was found marked");
                self.reads = Reads::Slot;
                return Some(Finding::Nothing);
            }
        }
        let word = Slot(batch.word(self.slot_span));
        if self.reads == Reads::Both {
            cx.habits.note_word(word != self.word);
        }
        if word == self.word && word.is_live() && self.reads == Reads::Both {
            self.source = Source::Seen;
            return None;
        }
        cx.note_word(self.hash(), self.slot, word);
        if self.follow(word, cx) {
            return Some(Finding::Word);
        }
        self.has_misguessed = true;
        Some(Finding::Nothing)
    }

    /// Goes on to the copy's next word with the fingerprint, or else to the buckets.
    #[cold]
    fn rule_out_guess(
        &mut self,
        key: &[u8],
        needs: Needs,
        bytes: &[u8],
        cx: &mut Context,
    ) -> Finding<'static> {
        reached("a guess did not show its key");
        let stored = Header::read(bytes).and_then(|header| header.key(bytes));
        (self.source, self.has_misguessed) = (Source::Probing, true);
        if stored.is_some_and(|stored| self.is_anothers(stored, key, cx)) {
            self.others = self.others.with(self.candidate);
            let next = cx.guess(self.probe.leaf, self.hash(), self.others);
            if let Guess::Word(..) | Guess::OneOfSeveral(..) = next {
                self.start_from(next, needs, cx);
            }
        }
        Finding::Nothing
    }
}
