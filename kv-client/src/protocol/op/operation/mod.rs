//! One call on one key, as a state machine: look the key up, decide, and commit with one CAS.
//!
//! ```text
//! Start ─> Look ─> the answer
//!      │     │ ^
//!      │     v │ a lost CAS
//!      └─> Commit ─> the answer
//! ```
//!
//! With a cached slot, or the empty slot that a page's copy shows for a new key, a call that need not
//! read the record goes straight to its CAS. A stale word does no harm: the CAS fails, and returns the
//! slot's current word.

mod loss;
mod start;

use fabric::{
    Batch, Span,
    hooks::{Mistake, planted, reached},
};
use layouts::{
    Version,
    index::{KeyHash, Leaf, Slot},
    record::Header,
};

use self::loss::{MAPPED_TRIES, TRIES};
use super::{
    commit::{Commit, NewWord, Unwritten},
    order::Predecessors,
    outcome::{Outcome, Sink},
    read_ahead,
    rules::{self, Change, Current, Effect},
};
use crate::{
    Call, Error, Metadata,
    protocol::{
        engine::{AfterBuckets, Pinned, Posted, SessionLane},
        index::{Cause, Finding, Lookup, Needs, Source},
    },
    state::{Context, KeyId},
    types::{Kind, ValueUse},
};

/// The call's outcome, if a step has ended it.
pub type Stepped = Result<Option<Outcome>, Error>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    /// Asks the caches.
    Start,
    Look,
    /// The CAS that decides the call.
    Commit,
    /// Deletes a key that has expired before answering "absent". Left live, the key would come back
    /// for a client whose clock is a little behind.
    DeleteExpired,
    /// Makes a slot with a damaged record dead, so that the key can be written anew.
    Heal(Span),
    /// The page is frozen, or has no slot for the key.
    Rebuild,
    /// Its value is to be read in steps.
    Fetch,
}

/// What an operation needs the lane to itself for.
#[derive(Clone, Copy, Debug)]
pub enum Obstacle {
    Page(Leaf, Cause),
    BulkRead,
    BulkWrite,
}

/// Where the record is that a call described, and the version by which the node knows its segments.
#[derive(Clone, Copy, Debug)]
pub struct RecordOrigin {
    pub word: Slot,
    pub owner: Version,
}

/// The state of one call. A lane keeps these from window to window, to spare their memory.
#[derive(Debug)]
pub struct Operation {
    step: Step,
    /// Zero if the call may have been put off.
    pub(super) tries_left: u8,
    pub(crate) lookup: Lookup,
    pub(crate) commit: Commit,
    /// What the address cache knows the key by, if the call uses that cache.
    id: Option<KeyId>,
    pub(super) predecessors: Predecessors,
    /// Of the record that it has described.
    owner: Version,
    /// What a contended increment has read along with its CAS.
    ahead: Span,
}

impl Needs {
    #[inline(always)]
    pub fn of(kind: Kind) -> Self {
        Self {
            value: kind.value_use() != ValueUse::None,
            whole: kind.value_use() == ValueUse::Copied,
            usage: kind.usage(),
            deleted_slot: kind.creates_key(),
            healing: kind.heals(),
            cached_slot: kind.changes_key(),
        }
    }
}

impl Operation {
    pub(crate) const BLANK: Self = Self {
        step: Step::Look,
        tries_left: TRIES,
        lookup: Lookup::new(KeyHash(0)),
        commit: Commit::BLANK,
        id: None,
        predecessors: Predecessors::NONE,
        owner: Version::NONE,
        ahead: Span::NONE,
    };

    /// Readies it for a call, in place: a copy of fresh fields would stall on their stores.
    #[inline(always)]
    pub(super) fn reset(&mut self, call: &Call<'_>, section: &mut Pinned<impl SessionLane>) {
        fabric::invariant!(
            self.commit.is_idle(),
            "the last call left a record or a transfer behind"
        );
        self.lookup = Self::BLANK.lookup;
        self.lookup.probe.hash = KeyHash::of(call.key, &section.cx.geometry);
        self.predecessors = Predecessors::NONE;
        // On mapped memory the buckets are as near as any cache.
        (self.step, self.tries_left, self.id) = match section.is_mapped() {
            true => (Step::Look, MAPPED_TRIES, None),
            false => (Step::Start, TRIES, self.prefetch(call, &mut section.cx)),
        };
    }

    pub(crate) fn restart(&mut self) {
        self.lookup.start_over();
        self.step = Step::Start;
    }

    /// Whether the verbs that it posted last may have changed the key.
    pub(super) fn is_deciding(&self) -> bool {
        matches!(self.step, Step::Commit | Step::Heal(_))
    }

    pub(super) fn origin(&self) -> RecordOrigin {
        RecordOrigin { word: self.lookup.word, owner: self.owner }
    }

    /// Adds the verbs of its next step to the batch.
    #[inline(always)]
    pub(crate) fn post(
        &mut self,
        call: &Call<'_>,
        needs: Needs,
        batch: &mut Batch,
        cx: &mut Context,
    ) -> Posted<Obstacle> {
        if self.step == Step::Start {
            self.start(call, needs, cx);
        }
        match self.step {
            Step::Start | Step::Look => self.lookup.post(call.key, needs, batch, cx),
            Step::Commit | Step::DeleteExpired => {
                match self.commit.post(call, &self.lookup, batch, cx) {
                    Ok(()) => {}
                    Err(_) if self.is_unconfirmed_store() => {
                        self.step = Step::Look;
                        self.lookup.post(call.key, needs, batch, cx);
                    }
                    Err(Unwritten::Starved(shortage)) => return Posted::Starved(shortage),
                    Err(Unwritten::Bulk) => return Posted::Blocked(Obstacle::BulkWrite),
                }
                if let Kind::Increment { is_contended: true, .. } = call.kind {
                    self.ahead = read_ahead::post(self.lookup.word, batch, cx);
                }
            }
            // It needs no mark. A record that a healer cannot match with its key passes for no reader's.
            Step::Heal(_) => {
                self.step =
                    Step::Heal(batch.cas(self.lookup.slot, self.lookup.word.0, Slot::DEAD.0));
            }
            Step::Fetch => return Posted::Blocked(Obstacle::BulkRead),
            Step::Rebuild => {
                let Lookup { is_frozen, probe, .. } = self.lookup;
                let cause = if is_frozen { Cause::Frozen } else { Cause::Crowded(probe.hash) };
                return Posted::Blocked(Obstacle::Page(probe.leaf, cause));
            }
        }
        Posted::Verbs
    }

    /// Whether its last verbs were the CAS that ends it, and that found the word that it expected.
    #[inline(always)]
    pub(super) fn has_won(&self, batch: &Batch) -> bool {
        matches!(self.step, Step::Commit | Step::DeleteExpired)
            && self.commit.found(batch) == self.lookup.word
    }

    /// Likewise for the CAS that makes a damaged record's slot dead.
    pub(super) fn has_healed(&self, batch: &Batch) -> bool {
        matches!(self.step, Step::Heal(cas) if Slot(batch.word(cas)) == self.lookup.word)
    }

    #[inline(always)]
    pub(super) fn absorb_win(
        &mut self,
        call: &Call<'_>,
        batch: &Batch,
        cx: &mut Context,
    ) -> Outcome {
        let (word, outcome) = self.commit.absorb_win(self.lookup.word, batch, cx);
        if self.lookup.source == Source::Vacant {
            cx.habits.note_vacancy(false);
        }
        self.remember(word, cx);
        self.lookup.word = word;
        if self.step == Step::DeleteExpired { rules::if_absent(call) } else { outcome }
    }

    /// Tells the caches of a word that the key's slot has held in this section.
    #[inline(always)]
    fn remember(&self, word: Slot, cx: &Context) {
        cx.note_word(self.lookup.hash(), self.lookup.slot, word);
        self.id.inspect(|&id| cx.cache_slot(id, self.lookup.slot, word));
    }

    /// Takes the results of its verbs, unless it [has won](Self::has_won).
    #[inline(always)]
    pub(crate) fn absorb(
        &mut self,
        call: &Call<'_>,
        needs: Needs,
        batch: &Batch,
        sink: &mut Sink<'_, '_>,
        cx: &mut Context,
    ) -> Stepped {
        match self.step {
            Step::Commit | Step::DeleteExpired => self.absorb_lost_swap(call, batch, cx),
            Step::Heal(cas) => Ok(self.absorb_healing(call, Slot(batch.word(cas)), cx)),
            _ => {
                let finding = self.absorb_lookup(call, needs, batch, cx)?;
                self.decide(call, needs, finding, sink, cx)
            }
        }
    }

    /// Takes the results of a lookup's READs, and keeps the address cache up to date.
    #[inline(always)]
    pub(crate) fn absorb_lookup<'a>(
        &mut self,
        call: &Call<'_>,
        needs: Needs,
        batch: &'a Batch,
        cx: &mut Context,
    ) -> Result<Finding<'a>, Error> {
        let Lookup { source, word: before, .. } = self.lookup;
        let finding = self.lookup.absorb(call.key, needs, batch, cx)?;
        let Lookup { slot, word, .. } = self.lookup;
        let has_learned = matches!(source, Source::Candidate | Source::Guessed)
            && self.lookup.source == Source::Seen;
        if let Some(id) = self.id
            && (has_learned || source == Source::Cached && word != before)
        {
            cx.cache_slot(id, slot, word);
        }
        Ok(finding)
    }

    /// On the mapped fast path: takes its buckets.
    #[inline(always)]
    pub(super) fn see_buckets(
        &mut self,
        call: &Call<'_>,
        bytes: [&[u8]; 2],
        cx: &mut Context,
    ) -> Stepped {
        let (needs, buckets) = (Needs::of(call.kind), self.lookup.probe.scan(bytes, cx));
        match self.lookup.see_buckets(&buckets, needs, cx) {
            Finding::Nothing => Ok(None),
            finding => self.decide(call, needs, finding, &mut Sink::new(&mut Vec::new()), cx),
        }
    }

    /// On the mapped fast path: what an unfinished call does after its buckets.
    #[inline(always)]
    pub(super) fn after_buckets(&self, call: &Call<'_>, cx: &Context) -> AfterBuckets {
        if self.lookup.source != Source::Candidate {
            return AfterBuckets::Batch;
        }
        AfterBuckets::Record(
            self.lookup.word,
            self.lookup.record(call.key, Needs::of(call.kind), cx).1,
        )
    }

    /// On the mapped fast path: takes its record.
    #[inline(always)]
    pub(super) fn see_record(
        &mut self,
        call: &Call<'_>,
        bytes: &[u8],
        sink: &mut Sink<'_, '_>,
        cx: &mut Context,
    ) -> Stepped {
        let needs = Needs::of(call.kind);
        let finding = self.lookup.see_record(call.key, needs, bytes, cx);
        self.decide(call, needs, finding, sink, cx)
    }

    /// Answers from what the lookup found, or chooses the next step.
    #[inline(always)]
    pub(crate) fn decide(
        &mut self,
        call: &Call<'_>,
        needs: Needs,
        finding: Finding<'_>,
        sink: &mut Sink<'_, '_>,
        cx: &mut Context,
    ) -> Stepped {
        let word = self.lookup.word;
        match finding {
            Finding::Nothing => Ok(None),
            Finding::Record(header, _)
                if word.is_live() && cx.clock.has_passed(header.expiry()) =>
            {
                Ok(self.decide_expired(call, cx))
            }
            Finding::Record(header, body) if word.is_live() => {
                self.decide_by_record(call, header, body, sink, cx)
            }
            Finding::Record(..) | Finding::Word | Finding::Absent => {
                Ok(self.decide_by_word(call, cx))
            }
            Finding::Damaged if word.is_live() && !(needs.healing && cx.session.may_write) => {
                Err(Error::bad_record(word.address()))
            }
            Finding::Damaged if !cx.session.may_write => Ok(Some(rules::if_absent(call))),
            Finding::Damaged => {
                self.swap_or_rebuild(Step::Heal(Span::NONE));
                Ok(None)
            }
        }
    }

    /// The key has this record.
    #[inline(always)]
    fn decide_by_record(
        &mut self,
        call: &Call<'_>,
        header: Header,
        body: &[u8],
        sink: &mut Sink<'_, '_>,
        cx: &mut Context,
    ) -> Stepped {
        let (version, expiry) = (header.version(), header.expiry());
        let value = (header.size().is_none() && !self.lookup.skips_value(cx)).then_some(body);
        match rules::decide(call, Current::Stored { version, expiry, value }) {
            Effect::Answer(outcome) => return Ok(Some(outcome)),
            Effect::ReturnValue if value.is_some() => {
                return sink.deliver(call.kind, body, version, expiry).map(Some);
            }
            // A bulk record of format 1 can be as short as a plain one, and its manifest was skipped.
            Effect::ReturnValue if header.size().is_some() && self.lookup.skips_value(cx) => {
                (self.lookup.leaves_value, self.step) = (false, Step::Look);
            }
            Effect::ReturnValue => {
                self.commit.hold(header, body, cx);
                self.step = Step::Fetch;
            }
            Effect::Describe => {
                self.owner = header.owner();
                let metadata =
                    Metadata::new(version, header.value_bytes(), expiry, || cx.clock.now());
                return Ok(Some(Outcome::Described(metadata)));
            }
            Effect::Change(Change::Renew) if !header.is_possible(&cx.geometry) => {
                return Err(Error::bad_record(self.lookup.word.address()));
            }
            Effect::Change(change) => {
                if matches!(change, Change::Renew) {
                    self.commit.hold(header, body, cx);
                }
                self.plan(Step::Commit, change, cx);
            }
            Effect::ReadRecord => unreachable!("the record was read"),
        }
        Ok(None)
    }

    /// A write that creates the key replaces the expired record in one CAS.
    #[cold]
    fn decide_expired(&mut self, call: &Call<'_>, cx: &mut Context) -> Option<Outcome> {
        reached("a call found its key expired");
        match rules::decide(call, Current::Absent) {
            Effect::Change(change) => self.plan(Step::Commit, change, cx),
            _ if !cx.session.may_write || planted(Mistake::AnswerWithoutExpiring) => {
                return Some(rules::if_absent(call));
            }
            _ => self.plan(Step::DeleteExpired, Change::Delete, cx),
        }
        None
    }

    /// The key's word, or its lack of one, has been seen in this section, and no live record read.
    fn decide_by_word(&mut self, call: &Call<'_>, cx: &mut Context) -> Option<Outcome> {
        match rules::decide(call, self.current_by_word()) {
            Effect::Answer(outcome) => return Some(outcome),
            Effect::Change(change) => self.plan(Step::Commit, change, cx),
            _ => self.step = Step::Look,
        }
        None
    }

    #[inline(always)]
    fn current_by_word(&self) -> Current<'static> {
        if self.lookup.word.is_live() { Current::Unread } else { Current::Absent }
    }

    #[inline(always)]
    fn plan(&mut self, step: Step, change: Change, cx: &mut Context) {
        self.commit.plan(change, NewWord::of(change), cx);
        self.swap_or_rebuild(step);
    }

    #[inline(always)]
    fn swap_or_rebuild(&mut self, step: Step) {
        self.step = if self.lookup.can_be_swapped() { step } else { Step::Rebuild };
    }

    #[cold]
    fn absorb_healing(
        &mut self,
        call: &Call<'_>,
        found: Slot,
        cx: &mut Context,
    ) -> Option<Outcome> {
        let has_removed_record = found == self.lookup.word && found.is_live();
        if has_removed_record {
            cx.note_garbage(found.address(), found.class().bytes());
            // The damaged record cannot say which whole segments it had.
            if found.is_large() {
                cx.reports.add_uncounted_garbage();
            }
        }
        self.id.inspect(|&id| cx.cache_slot(id, self.lookup.slot, Slot::DEAD));
        self.lookup.has_misguessed = true;
        self.restart();
        rules::if_healed(call).filter(|_| has_removed_record)
    }
}

/// The steps that a [`CallMachine`](super::calls::CallMachine) other than a user's call can take over.
#[cfg(feature = "cluster")]
impl Operation {
    pub(crate) fn is_starting(&self) -> bool {
        self.step == Step::Start
    }

    pub(crate) fn is_looking(&self) -> bool {
        self.step == Step::Look
    }

    /// Goes to its lookup, past the caches.
    pub(crate) fn look_up(&mut self) {
        self.step = Step::Look;
    }

    /// Goes straight to a CAS that expects this word.
    pub(crate) fn commit_at(
        &mut self,
        seen: crate::state::SeenSlot,
        change: Change,
        word: NewWord,
        cx: &mut Context,
    ) {
        self.lookup.start_at(seen.address, seen.word, Source::Seen, cx);
        self.commit.plan(change, word, cx);
        self.step = Step::Commit;
    }

    /// Has the page of its lookup rebuilt.
    pub(crate) fn rebuild_page(&mut self) {
        self.step = Step::Rebuild;
    }
}
