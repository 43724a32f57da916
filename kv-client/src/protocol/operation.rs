//! One call on one key, as a state machine: look the key up, then decide it with one CAS.

use std::io::Write;

use fabric::{
    Batch, Span,
    hooks::{Mistake, planted, reached},
};
use layouts::{
    Version,
    control::Contents,
    index::{KeyHash, Slot},
    record::{self, SizeClass},
};

use super::{
    Outcome,
    glance::Next,
    lookup::{Lookup, Needs, Sight, Source},
    rebuild::Cause,
    window::{Obstacle, Posted},
};
use crate::{
    Call, Error,
    api::Kind,
    state::{Context, KeyId},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Start,
    Look,
    /// The CAS that decides the call.
    Swap,
    /// Makes a slot with a damaged record dead, so that the key can be written anew.
    Kill,
    /// The page is frozen, or has no slot for the key.
    Rebuild,
}

#[derive(Clone, Copy, Debug)]
pub struct Operation {
    step: Step,
    pub lookup: Lookup,
    id: Option<KeyId>,
    /// The call of its window, on the same key, that must finish before it starts.
    pub earlier: Option<u8>,
    /// The word for the record that this call has written, or empty.
    written: Slot,
    version: Version,
    /// What an increment is storing.
    sum: i64,
    swap: Span,
}

impl Operation {
    pub const BLANK: Self = Self {
        step: Step::Look,
        lookup: Lookup::new(KeyHash(0)),
        id: None,
        earlier: None,
        written: Slot::EMPTY,
        version: Version::NONE,
        sum: 0,
        swap: Span::NONE,
    };

    /// Readies it for a call, in place: a copy of fresh fields would stall on their stores.
    #[inline(always)]
    pub fn reset(&mut self, hash: KeyHash, id: Option<KeyId>) {
        *self = Self::BLANK;
        self.lookup.probe.hash = hash;
        if id.is_some() {
            (self.step, self.id) = (Step::Start, id);
        }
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
            if let Some((slot, word)) = cx.cached(self.id) {
                (self.lookup.slot, self.lookup.word, self.lookup.source) =
                    (slot, word, Source::Cached);
                self.swap_if_word_is_enough(call, cx);
            }
        }
        let Lookup { slot, word, .. } = self.lookup;
        match self.step {
            Step::Start | Step::Look => self.lookup.post(call.key, needs(call), batch, cx),
            Step::Swap => return self.post_swap(call, batch, cx),
            Step::Kill => self.swap = batch.cas(slot, word.0, Slot::DEAD.0),
            Step::Rebuild => {
                let cause =
                    if self.lookup.is_frozen { Cause::Frozen } else { Cause::Crowded(self.hash()) };
                return Posted::Blocked(Obstacle::Page(self.lookup.probe.leaf, cause));
            }
        }
        Posted::Verbs
    }

    #[inline(always)]
    fn post_swap(&mut self, call: &Call<'_>, batch: &mut Batch, cx: &mut Context) -> Posted {
        if call.kind.writes_value() && self.written == Slot::EMPTY {
            let mut digits = [0; 20];
            let value = match call.kind {
                Kind::Increment(_) => decimal(self.sum, &mut digits),
                _ => call.value,
            };
            let class = SizeClass::of(call.key.len(), value.len()).expect("its size was checked");
            let Some(room) = cx.allocate(Contents::Records, class.bytes()) else {
                return Posted::Blocked(Obstacle::Memory(Contents::Records, class.bytes()));
            };
            let out =
                batch.write(room.address, record::transfer_bytes(call.key.len(), value.len()));
            record::encode(out, call.key, value, room.version, room.stamp(&cx.geometry));
            self.written = Slot::new(room.address, class, self.hash().fingerprint(&cx.geometry));
            self.version = room.version;
        }
        self.swap = batch.cas(self.lookup.slot, self.lookup.word.0, self.new_word(call).0);
        Posted::Verbs
    }

    #[inline]
    fn new_word(&self, call: &Call<'_>) -> Slot {
        match call.kind {
            Kind::Put => self.written.blind(),
            Kind::Delete | Kind::DeleteVersion(_) => self.lookup.word.deleted(),
            _ if planted(Mistake::DoneAgainstConditionalWrite) => self.written.blind(),
            _ => self.written,
        }
    }

    /// Takes the results of its verbs. A value that the call returns is added to `values`.
    #[inline(always)]
    pub fn absorb(
        &mut self,
        call: &Call<'_>,
        batch: &Batch,
        values: &mut Vec<u8>,
        cx: &mut Context,
    ) -> Result<Option<Outcome>, Error> {
        match self.step {
            Step::Swap => return Ok(self.absorb_swap(call, Slot(batch.word(self.swap)), cx)),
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
        self.decide(call, sight, values, cx)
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
            sight => self.decide(call, sight, &mut Vec::new(), cx),
        }
    }

    /// After its buckets, what an unfinished call does.
    #[inline(always)]
    pub fn next(&self, call: &Call<'_>) -> Next {
        if self.lookup.source != Source::Candidate {
            return Next::Batch;
        }
        let (address, bytes) = self.lookup.record(call.key, needs(call));
        Next::Record(address, bytes)
    }

    /// Takes its record from the mapping instead of a batch.
    #[inline(always)]
    pub fn see_record(
        &mut self,
        call: &Call<'_>,
        bytes: &[u8],
        values: &mut Vec<u8>,
        cx: &mut Context,
    ) -> Result<Option<Outcome>, Error> {
        let sight = self.lookup.see_record(call.key, needs(call), bytes, cx);
        self.decide(call, sight, values, cx)
    }

    #[inline(always)]
    fn decide(
        &mut self,
        call: &Call<'_>,
        sight: Sight<'_>,
        values: &mut Vec<u8>,
        cx: &mut Context,
    ) -> Result<Option<Outcome>, Error> {
        let word = self.lookup.word;
        match sight {
            Sight::Nothing => Ok(None),
            Sight::Record(version, value) if word.is_live() => {
                self.decide_present(call, version, value, values, cx)
            }
            Sight::Record(..) | Sight::Word | Sight::Absent => Ok(self.decide_by_word(call, cx)),
            Sight::Damaged if word.is_live() && !matches!(call.kind, Kind::Put | Kind::Delete) => {
                Err(Error::corrupt(format_args!(
                    "the record at {} fails its checksum; put or delete the key to replace it",
                    word.address()
                )))
            }
            Sight::Damaged => {
                self.change(Step::Kill);
                Ok(None)
            }
        }
    }

    /// The key has this version and value.
    #[inline(always)]
    fn decide_present(
        &mut self,
        call: &Call<'_>,
        version: Version,
        value: &[u8],
        values: &mut Vec<u8>,
        cx: &mut Context,
    ) -> Result<Option<Outcome>, Error> {
        match call.kind {
            Kind::Get => return Ok(Some(Outcome::value(value, version, values))),
            Kind::Contains => return Ok(Some(Outcome::Present(version))),
            Kind::Put | Kind::Delete => {}
            Kind::CompareAndSwap(it) | Kind::DeleteVersion(it) if it == version => {}
            Kind::CompareAndSwap(_) | Kind::DeleteVersion(_) | Kind::PutIfAbsent => {
                return Ok(Some(Outcome::Rejected(Some(version))));
            }
            Kind::Increment(by) => {
                let text = str::from_utf8(value).map_err(|_| Error::NotANumber)?;
                let number: i64 = text.parse().map_err(|_| Error::NotANumber)?;
                self.set_sum(number.checked_add(by).ok_or(Error::Overflow)?, cx);
            }
        }
        self.change(Step::Swap);
        Ok(None)
    }

    /// The key's word, or its lack of one, has been seen in this call, but no live record read.
    fn decide_by_word(&mut self, call: &Call<'_>, cx: &mut Context) -> Option<Outcome> {
        if self.swap_if_word_is_enough(call, cx) || self.lookup.word.is_live() {
            return None;
        }
        Some(match call.kind {
            Kind::CompareAndSwap(_) | Kind::DeleteVersion(_) => Outcome::Rejected(None),
            _ => Outcome::Missing,
        })
    }

    /// Goes to the CAS if the word alone, were it current, tells the call all that it must know.
    #[inline]
    fn swap_if_word_is_enough(&mut self, call: &Call<'_>, cx: &mut Context) -> bool {
        match (call.kind, self.lookup.word.is_live()) {
            (Kind::Put, _) | (Kind::Delete, true) | (Kind::PutIfAbsent, false) => {}
            (Kind::Increment(by), false) => self.set_sum(by, cx),
            _ => {
                self.step = Step::Look;
                return false;
            }
        }
        self.change(Step::Swap);
        true
    }

    #[inline]
    fn change(&mut self, step: Step) {
        let has_slot = self.lookup.word != Slot::EMPTY || self.lookup.has_vacancy();
        self.step = if has_slot && !self.lookup.is_frozen { step } else { Step::Rebuild };
    }

    fn set_sum(&mut self, sum: i64, cx: &mut Context) {
        if std::mem::replace(&mut self.sum, sum) != sum {
            self.discard_record(cx);
        }
    }

    #[inline(always)]
    fn absorb_swap(&mut self, call: &Call<'_>, found: Slot, cx: &mut Context) -> Option<Outcome> {
        let Lookup { slot, word: expected, .. } = self.lookup;
        if found != expected {
            return self.absorb_loss(call, found, cx);
        }
        if expected.is_live() {
            cx.note_dead(expected.address(), expected.class().bytes());
        }
        cx.cache(self.id, slot, self.new_word(call));
        self.written = Slot::EMPTY;
        Some(match call.kind {
            Kind::Delete | Kind::DeleteVersion(_) => Outcome::Deleted,
            Kind::Increment(_) => Outcome::Counted(self.sum, self.version),
            _ => Outcome::Written(self.version),
        })
    }

    fn absorb_loss(&mut self, call: &Call<'_>, found: Slot, cx: &mut Context) -> Option<Outcome> {
        let Lookup { slot, word: expected, source, .. } = self.lookup;
        let mut was_seen = source == Source::Seen || planted(Mistake::DoneFromCachedWord);
        if expected == Slot::EMPTY {
            // Damage has left stray bits in a slot that looks empty. A new page has none.
            if found.is_unused() && !found.is_frozen() {
                self.step = Step::Rebuild;
                return None;
            }
            // The winner may be any key, whatever its fingerprint.
            reached("an insert lost its empty slot");
            was_seen = true;
            if planted(Mistake::DoneAfterLosingEmptySlot) && call.kind == Kind::Put {
                return Some(Outcome::Written(self.version));
            }
            if !planted(Mistake::RetryAfterLosingEmptySlot) {
                self.restart();
                return None;
            }
        }
        cx.cache(self.id, slot, found);
        if !self.lookup.follow(found, cx) {
            reached("a CAS found its slot frozen or dead");
            self.step = Step::Look;
            return None;
        }
        // A plain PUT has won since this call saw the key, so this one can have come just before.
        if call.kind == Kind::Put && was_seen && found.is_live() && found.is_blind() {
            reached("a PUT lost its race and was done");
            return Some(Outcome::Written(self.version));
        }
        self.decide_by_word(call, cx)
    }

    #[cold]
    fn absorb_kill(&mut self, call: &Call<'_>, found: Slot, cx: &mut Context) -> Option<Outcome> {
        let killed = found == self.lookup.word && found.is_live();
        if killed {
            cx.note_dead(found.address(), found.class().bytes());
        }
        cx.cache(self.id, self.lookup.slot, Slot::DEAD);
        self.restart();
        (killed && call.kind == Kind::Delete).then_some(Outcome::Deleted)
    }
}

#[inline]
fn needs(call: &Call<'_>) -> Needs {
    Needs {
        value: matches!(call.kind, Kind::Get | Kind::Increment(_)),
        deleted_slot: matches!(call.kind, Kind::Put | Kind::PutIfAbsent | Kind::Increment(_)),
    }
}

fn decimal(number: i64, digits: &mut [u8; 20]) -> &[u8] {
    let mut rest = &mut digits[..];
    write!(rest, "{number}").expect("20 bytes hold any i64");
    let unused = rest.len();
    &digits[..digits.len() - unused]
}
