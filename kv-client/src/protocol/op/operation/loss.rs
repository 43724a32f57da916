//! What an operation does after a CAS that has failed.
//!
//! A call that keeps losing is put off, so that its caller can back off with no pin and no lane.

use fabric::{
    Batch,
    hooks::{Mistake, planted, reached},
};
use layouts::{index::Slot, record::Record};

use super::{Operation, Step, Stepped};
use crate::{
    Call,
    protocol::{
        index::{Finding, Lookup, Needs, Source},
        op::{Holdup, Outcome, Sink, read_ahead, rules::Change},
    },
    state::Context,
    types::Kind,
};

/// A call is put off once it has lost this many CASes to other writers of its key. On a mapping
/// another try costs far less than any pause.
pub const TRIES: u8 = 3;
pub const MAPPED_TRIES: u8 = 48;

impl Operation {
    /// Goes on after a CAS that has failed, or puts the call off.
    pub(super) fn absorb_lost_swap(
        &mut self,
        call: &Call<'_>,
        batch: &Batch,
        cx: &mut Context,
    ) -> Stepped {
        let (Lookup { word, source, .. }, found) = (self.lookup, self.commit.found(batch));
        let outcome = self.absorb_loss(call, found, cx);
        // A cached word is stale with no contention at all, and a lookup that starts over has met no
        // writer of its key. A PUT that was put off would write its bulk value again.
        if outcome.is_some()
            || source == Source::Cached
            || self.lookup.word != found
            || self.commit.change() == Change::Overwrite && self.commit.transfer.is_some()
        {
            return Ok(outcome);
        }
        let Kind::Increment { is_merged, is_contended, .. } = call.kind else {
            return Ok(self.spend_tries(1));
        };
        if is_merged && planted(Mistake::ShareLostSwap) {
            return Ok(Some(self.commit.change().outcome(self.commit.version)));
        }
        let record = is_contended.then(|| read_ahead::record((word, self.ahead), found, batch, cx));
        // Two increments that each tried again after two round trips would take turns, and starve a third.
        let Some(Record { header, body, .. }) = record.flatten().filter(|it| it.key == call.key)
        else {
            return Ok(self.spend_tries(TRIES));
        };
        let (finding, sink) = (Finding::Record(header, body), &mut Vec::new());
        match self.spend_tries(1) {
            None => self.decide(call, Needs::of(call.kind), finding, &mut Sink::new(sink), cx),
            put_off => Ok(put_off),
        }
    }

    fn spend_tries(&mut self, tries: u8) -> Option<Outcome> {
        self.tries_left = self.tries_left.saturating_sub(tries);
        (self.tries_left == 0).then(|| {
            reached("a call was put off by contention");
            Outcome::PutOff(Holdup::Contention)
        })
    }

    /// Goes on from the word that a failed CAS returned.
    fn absorb_loss(&mut self, call: &Call<'_>, found: Slot, cx: &mut Context) -> Option<Outcome> {
        let Lookup { word: expected, source, .. } = self.lookup;
        let is_plain_put = self.commit.change() == Change::Overwrite;
        let mut was_seen = source == Source::Seen || planted(Mistake::DoneFromCachedWord);
        if expected == Slot::EMPTY {
            if source == Source::Vacant {
                cx.habits.note_vacancy(true);
            }
            self.lookup.has_misguessed = true;
            // Damage has left stray bits in a slot that looks empty. A new page has none.
            if found.is_unused() && !found.is_frozen() {
                self.step = Step::Rebuild;
                return None;
            }
            // Any key may have taken the empty slot, even one with the same fingerprint. So the
            // word says nothing of this key, and the lookup starts over.
            reached("an insert lost its empty slot");
            was_seen = true;
            if planted(Mistake::DoneAfterLosingEmptySlot) && is_plain_put {
                return Some(Outcome::Written(self.commit.version));
            }
            if !planted(Mistake::RetryAfterLosingEmptySlot) {
                self.restart();
                return None;
            }
        }
        // The slot was this key's, so by I1 the word that it holds now is this key's too.
        self.remember(found, cx);
        if !self.lookup.follow(found, cx) {
            reached("a CAS found its slot frozen or dead");
            (self.step, self.lookup.has_misguessed) = (Step::Look, true);
            return None;
        }
        // Another plain PUT has won since this call saw the slot. This one counts as having happened
        // just before it: the winner read nothing, so nobody can tell. A cached word gives no such
        // proof, since the winner may have finished before this call began.
        if is_plain_put && was_seen && found.is_live() && found.is_blind() {
            reached("a PUT lost its race and was done");
            return Some(Outcome::Written(self.commit.version));
        }
        self.decide_by_word(call, cx)
    }
}
