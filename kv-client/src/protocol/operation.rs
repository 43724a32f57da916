//! One call on one key, as a state machine: look the key up, then decide it with one CAS.
//!
//! This file has the looking and the deciding, and `swap` has the CAS.

use fabric::{
    Batch, Span,
    hooks::{Mistake, planted, reached},
};
use layouts::{
    Moment, Version,
    index::{KeyHash, Slot},
    record::Header,
};

use super::{
    Outcome, Sink,
    bulk::Bulk,
    glance::Next,
    lookup::{Lookup, Needs, Sight, Source},
    rebuild::Cause,
    replica::Terms,
    window::{Obstacle, Posted},
};
use crate::{
    Call, Error, Metadata,
    state::{Context, KeyId},
    types::Kind,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Start,
    Look,
    /// The CAS that decides the call.
    Swap,
    /// Deletes a key that has expired, so that it cannot come back for a slower clock.
    Expire,
    /// Makes a slot with a damaged record dead, so that the key can be written anew.
    Kill,
    /// The page is frozen, or has no slot for the key.
    Rebuild,
    /// The record is bulk, and its value is to be read.
    Fetch,
}

#[derive(Debug)]
pub struct Operation {
    pub step: Step,
    pub lookup: Lookup,
    pub id: Option<KeyId>,
    /// The call of its window, on the same key, that must finish before it starts.
    pub earlier: Option<u8>,
    /// Whether the record of the lookup's word was read, so that its expiry is known.
    pub is_unexpired: bool,
    /// The word for the record that this call has written, or empty.
    pub written: Slot,
    pub version: Version,
    /// What an increment is storing, and the expiry that it keeps.
    pub sum: (i64, Moment),
    pub swap: Span,
    /// The head of the record that the CAS replaces, if it is read along with it.
    pub replaced: Span,
    pub bulk: Option<Box<Bulk>>,
    /// On a replica: what it was told, and the header that it last read or wrote.
    pub terms: Terms,
    pub header: Header,
}

impl Operation {
    pub const BLANK: Self = Self {
        step: Step::Look,
        lookup: Lookup::new(KeyHash(0)),
        id: None,
        earlier: None,
        is_unexpired: false,
        written: Slot::EMPTY,
        version: Version::NONE,
        sum: (0, Moment(0)),
        swap: Span::NONE,
        replaced: Span::NONE,
        bulk: None,
        terms: Terms::NONE,
        header: Header::NONE,
    };

    /// Readies it for a call, in place: a copy of fresh fields would stall on their stores. The
    /// other fields are set before they are read.
    #[inline(always)]
    pub fn reset(&mut self, hash: KeyHash, id: Option<KeyId>, is_mapped: bool) {
        self.lookup = Self::BLANK.lookup;
        self.lookup.probe.hash = hash;
        (self.id, self.earlier, self.written) = (id, None, Slot::EMPTY);
        self.step = if is_mapped { Step::Look } else { Step::Start };
    }

    #[inline]
    pub fn hash(&self) -> KeyHash {
        self.lookup.hash()
    }

    /// Whether the verbs that it posted last may have changed the key.
    pub fn is_deciding(&self) -> bool {
        matches!(self.step, Step::Swap | Step::Kill)
    }

    pub fn restart(&mut self) {
        self.lookup.start_over();
        self.step = Step::Start;
    }

    /// Gives up the record that it wrote, which no slot names.
    #[inline(always)]
    pub fn discard_record(&mut self, cx: &mut Context) {
        if self.written != Slot::EMPTY {
            let word = std::mem::take(&mut self.written);
            cx.note_dead(word.address(), word.class().bytes());
        }
    }

    #[inline(always)]
    pub fn post(&mut self, call: &Call<'_>, batch: &mut Batch, cx: &mut Context) -> Posted {
        if self.step == Step::Start {
            self.step = Step::Look;
            if call.kind.has_place() {
                self.go_to_place(cx);
            } else if let Some((slot, word, _)) = cx.cached(self.id) {
                (self.lookup.slot, self.lookup.word, self.lookup.source) =
                    (slot, word, Source::Cached);
                self.swap_if_word_is_enough(call, cx);
            }
        }
        match self.step {
            Step::Start | Step::Look => self.lookup.post(call.key, needs(call), batch, cx),
            Step::Swap | Step::Expire => return self.post_swap(call, batch, cx),
            Step::Kill => self.swap = batch.cas(self.lookup.slot, self.lookup.word.0, Slot::DEAD.0),
            Step::Fetch => return Posted::Blocked(Obstacle::Bulk),
            Step::Rebuild => {
                let cause =
                    if self.lookup.is_frozen { Cause::Frozen } else { Cause::Crowded(self.hash()) };
                return Posted::Blocked(Obstacle::Page(self.lookup.probe.leaf, cause));
            }
        }
        Posted::Verbs
    }

    /// Takes the results of its verbs, unless it [has won](Self::has_won).
    #[inline(always)]
    pub fn absorb(
        &mut self,
        call: &Call<'_>,
        batch: &Batch,
        sink: &mut Sink<'_, '_>,
        cx: &mut Context,
    ) -> Result<Option<Outcome>, Error> {
        match self.step {
            Step::Swap | Step::Expire => {
                return Ok(self.absorb_loss(call, Slot(batch.word(self.swap)), cx));
            }
            Step::Kill => return Ok(self.absorb_kill(call, Slot(batch.word(self.swap)), cx)),
            _ => {}
        }
        let Lookup { source, word: before, .. } = self.lookup;
        let sight = self.lookup.absorb(call.key, needs(call), batch, cx)?;
        let Lookup { slot, word, .. } = self.lookup;
        let learned = source == Source::Candidate && self.lookup.source == Source::Seen;
        if learned || source == Source::Cached && word != before {
            cx.cache(self.id, slot, word);
        }
        if call.kind.has_place() {
            return Ok(self.decide_displaced(&sight));
        }
        self.decide(call, sight, sink, cx)
    }

    /// Takes its buckets from the mapping instead of a batch.
    #[inline(always)]
    pub fn see_buckets(
        &mut self,
        call: &Call<'_>,
        bytes: [&[u8]; 2],
        cx: &mut Context,
    ) -> Result<Option<Outcome>, Error> {
        let buckets = self.lookup.probe.survey(bytes, cx);
        match self.lookup.see_buckets(&buckets, needs(call), cx) {
            Sight::Nothing => Ok(None),
            sight => self.decide(call, sight, &mut Sink::new(&mut Vec::new()), cx),
        }
    }

    /// After its buckets, what an unfinished call does.
    #[inline(always)]
    pub fn next(&self, call: &Call<'_>, cx: &Context) -> Next {
        if self.lookup.source != Source::Candidate {
            return Next::Batch;
        }
        let (address, bytes) = self.lookup.record(call.key, needs(call), cx);
        Next::Record(address, bytes)
    }

    /// Takes its record from the mapping instead of a batch.
    #[inline(always)]
    pub fn see_record(
        &mut self,
        call: &Call<'_>,
        bytes: &[u8],
        sink: &mut Sink<'_, '_>,
        cx: &mut Context,
    ) -> Result<Option<Outcome>, Error> {
        let sight = self.lookup.see_record(call.key, needs(call), bytes, cx);
        self.decide(call, sight, sink, cx)
    }

    #[inline(always)]
    fn decide(
        &mut self,
        call: &Call<'_>,
        sight: Sight<'_>,
        sink: &mut Sink<'_, '_>,
        cx: &mut Context,
    ) -> Result<Option<Outcome>, Error> {
        let word = self.lookup.word;
        match sight {
            Sight::Nothing => Ok(None),
            Sight::Record(header, _) if word.is_live() && cx.has_passed(header.expiry()) => {
                Ok(self.decide_expired(call, cx))
            }
            Sight::Record(header, body) if word.is_live() => {
                self.decide_present(call, header, body, sink, cx)
            }
            Sight::Record(..) | Sight::Word | Sight::Absent => Ok(self.decide_by_word(call, cx)),
            Sight::Damaged if word.is_live() && !(mends(call) && cx.may_write) => {
                Err(Error::bad_record(word.address()))
            }
            Sight::Damaged if !cx.may_write => Ok(Some(absent(call))),
            Sight::Damaged => {
                self.change(Step::Kill);
                Ok(None)
            }
        }
    }

    /// The key has this record.
    #[inline(always)]
    fn decide_present(
        &mut self,
        call: &Call<'_>,
        header: Header,
        body: &[u8],
        sink: &mut Sink<'_, '_>,
        cx: &mut Context,
    ) -> Result<Option<Outcome>, Error> {
        let version = header.version();
        if cx.is_replica && !call.kind.writes_record() {
            self.header = header;
        }
        match call.kind {
            Kind::Get | Kind::GetPlain if header.size().is_none() => {
                return Ok(Some(sink.append(body, version, header.expiry())));
            }
            Kind::GetInto(own) if header.size().is_none() => {
                return sink.fill(own, body, version).map(Some);
            }
            Kind::Get | Kind::GetInto(_) => {
                self.hold(header, body, cx);
                self.step = Step::Fetch;
                return Ok(None);
            }
            Kind::Contains | Kind::GetPlain => return Ok(Some(Outcome::Present(version))),
            Kind::Metadata | Kind::Probe { .. } => {
                return Ok(Some(Outcome::Described(describe(header, || cx.now()))));
            }
            Kind::Store | Kind::Claim | Kind::Remove | Kind::Reconcile { .. } => {
                unreachable!("no record decides such a call")
            }
            Kind::Put | Kind::Delete => {}
            Kind::CompareAndSwap(it) | Kind::DeleteVersion(it) if it == version => {}
            Kind::CompareAndSwap(_) | Kind::DeleteVersion(_) | Kind::PutIfAbsent => {
                return Ok(Some(Outcome::Rejected(Some(version))));
            }
            Kind::Expire if header.is_possible(&cx.geometry) => self.hold(header, body, cx),
            Kind::Expire => return Err(Error::bad_record(self.lookup.word.address())),
            Kind::Increment { by, .. } => {
                let sum = add(Some(body).filter(|_| header.size().is_none()), by)?;
                self.set_sum((sum, header.expiry()), cx);
            }
        }
        self.is_unexpired = true;
        self.change(Step::Swap);
        Ok(None)
    }

    /// A write that would follow the key's end takes its place in one step.
    #[cold]
    fn decide_expired(&mut self, call: &Call<'_>, cx: &mut Context) -> Option<Outcome> {
        reached("a call found its key expired");
        if let Kind::Increment { by, .. } = call.kind {
            self.set_sum((by, Moment::NEVER), cx);
        }
        if !cx.may_write || planted(Mistake::AnswerWithoutExpiring) && !needs(call).deleted_slot {
            return Some(absent(call));
        }
        self.is_unexpired = true;
        self.change(if needs(call).deleted_slot { Step::Swap } else { Step::Expire });
        None
    }

    /// The key's word, or its lack of one, has been seen in this call, but no live record read.
    pub fn decide_by_word(&mut self, call: &Call<'_>, cx: &mut Context) -> Option<Outcome> {
        let goes_on = self.swap_if_word_is_enough(call, cx) || self.lookup.word.is_live();
        (!goes_on).then(|| absent(call))
    }

    /// Goes to the CAS if the word alone, were it current, tells the call all that it must know.
    #[inline]
    fn swap_if_word_is_enough(&mut self, call: &Call<'_>, cx: &mut Context) -> bool {
        match (call.kind, self.lookup.word.is_live()) {
            (Kind::Put, _) | (Kind::Delete, true) | (Kind::PutIfAbsent, false) => {}
            (Kind::Increment { by, .. }, false) => self.set_sum((by, Moment::NEVER), cx),
            _ => {
                self.step = Step::Look;
                return false;
            }
        }
        self.is_unexpired = false;
        self.change(Step::Swap);
        true
    }

    #[inline]
    fn change(&mut self, step: Step) {
        self.step = if self.lookup.can_be_swapped() { step } else { Step::Rebuild };
    }

    fn set_sum(&mut self, sum: (i64, Moment), cx: &mut Context) {
        if std::mem::replace(&mut self.sum, sum) != sum {
            self.discard_record(cx);
        }
    }
}

/// What a call that stores nothing in an absent key comes to.
pub fn absent(call: &Call<'_>) -> Outcome {
    match call.kind {
        Kind::CompareAndSwap(_) | Kind::DeleteVersion(_) => Outcome::Rejected(None),
        _ => Outcome::Missing,
    }
}

/// The sum of a number and a value, which is none if it is bulk.
pub fn add(value: Option<&[u8]>, by: i64) -> Result<i64, Error> {
    let number = value.and_then(|it| str::from_utf8(it).ok()?.parse::<i64>().ok());
    number.ok_or(Error::NotANumber)?.checked_add(by).ok_or(Error::Overflow)
}

/// Whether a call gets rid of a damaged record.
fn mends(call: &Call<'_>) -> bool {
    matches!(call.kind, Kind::Put | Kind::Delete | Kind::Probe { mends: true, .. })
}

pub fn describe(header: Header, now: impl FnOnce() -> Moment) -> Metadata {
    let expiry = header.expiry();
    let seen = if expiry == Moment::NEVER { expiry } else { now() };
    Metadata { version: header.version(), bytes: header.value_bytes() as u32, expiry, seen }
}

#[inline]
fn needs(call: &Call<'_>) -> Needs {
    Needs {
        value: call.kind.reads_value()
            || matches!(call.kind, Kind::Increment { .. } | Kind::Expire),
        whole: matches!(call.kind, Kind::Expire),
        sign: call.kind.reads_value() || matches!(call.kind, Kind::Probe { signs: true, .. }),
        deleted_slot: call.kind.creates_key(),
    }
}
