//! The end of an operation: writes its record, and swaps its key's slot.

use std::io::Write;

use fabric::{
    Batch, Span,
    hooks::{Mistake, planted, reached},
};
use layouts::{
    Moment, Version,
    control::{Contents, Fate},
    index::Slot,
    record::{self, Header, Size},
};

use super::{
    Outcome,
    lookup::{Lookup, Source},
    operation::{Operation, Step, absent},
    window::{Obstacle, Posted},
};
use crate::{
    Call,
    state::{Context, Room},
    types::{Kind, Value},
};

impl Operation {
    #[inline(always)]
    pub(super) fn post_swap(
        &mut self,
        call: &Call<'_>,
        batch: &mut Batch,
        cx: &mut Context,
    ) -> Posted {
        if self.written == Slot::EMPTY
            && self.step == Step::Swap
            && call.kind.writes_record()
            && let Err(obstacle) = self.post_record(call, batch, cx)
        {
            return Posted::Blocked(obstacle);
        }
        let Lookup { slot, word, .. } = self.lookup;
        // A record does not change, so this READ needs no order.
        let must_know = word.is_large() || matches!(call.kind, Kind::Delete) && !self.is_unexpired;
        self.replaced = Span::NONE;
        if must_know && word.is_live() {
            let bytes = record::transfer_bytes(record::OPTIONAL_BYTES).min(word.class().bytes());
            self.replaced = batch.read(word.address(), bytes);
        }
        self.swap = batch.cas(slot, word.0, self.new_word(call).0);
        if word.is_large()
            && call.kind == Kind::Expire
            && self.step == Step::Swap
            && cx.geometry.shape().evicts
        {
            // The value keeps its age, so it must not lose its sign.
            batch.touch(cx.sign(self.written.address()));
        }
        Posted::Verbs
    }

    #[inline(always)]
    fn post_record(
        &mut self,
        call: &Call<'_>,
        batch: &mut Batch,
        cx: &mut Context,
    ) -> Result<(), Obstacle> {
        let (mut digits, gathered);
        let (body, size, version) = match (call.kind, call.value) {
            (Kind::Increment { .. }, _) => {
                digits = [0; 20];
                (decimal(self.sum.0, &mut digits), None, None)
            }
            (Kind::Expire, _) => {
                let held = self.bulk.as_ref().and_then(|it| it.held.as_ref());
                let (header, body) = held.expect("the record was read");
                gathered = body.clone();
                (&gathered[..], header.size(), Some(header.version()))
            }
            (_, value) if Size::of(call.key.len(), value.len(), &cx.geometry).is_some() => {
                return Err(Obstacle::Bulk);
            }
            (_, Value::Whole(value)) => (value, None, None),
            (_, Value::Parts(parts)) => {
                gathered = parts.concat();
                (&gathered[..], None, None)
            }
        };
        let header = Header::new(call.key.len(), body.len(), self.expiry(call, cx), size);
        let room = self.allocate(header, version, cx);
        let room = room.map_err(|bytes| Obstacle::Memory(Contents::Records, bytes))?;
        let out = batch.write(room.address, header.end().next_multiple_of(8) as u32);
        header.encode(out, call.key, body, self.version, room.stamp(&cx.geometry));
        Ok(())
    }

    /// When the record that it writes now expires.
    #[inline(always)]
    pub(super) fn expiry(&self, call: &Call<'_>, cx: &mut Context) -> Moment {
        if call.keeps(self.sum.1) { self.sum.1 } else { call.ttl.expiry(|| cx.now()) }
    }

    /// Sets room aside for its record, or else says how much it needs.
    #[inline(always)]
    pub(super) fn allocate(
        &mut self,
        header: Header,
        version: Option<Version>,
        cx: &mut Context,
    ) -> Result<Room, u32> {
        let class = header.class().expect("its size was checked");
        let room = cx.allocate_until(Contents::Records, class.bytes(), header.expiry());
        let room = room.ok_or(class.bytes())?;
        let word = Slot::new(room.address, class, self.hash().fingerprint(&cx.geometry));
        self.written = word.large(header.size().is_some_and(|size| size.segments > 0));
        self.version = version.unwrap_or(room.version);
        if cx.is_replica {
            (self.version, self.header) = (self.terms.version, header);
        }
        if let Some(bulk) = &mut self.bulk {
            bulk.expiry = header.expiry();
        }
        Ok(room)
    }

    #[inline]
    fn new_word(&self, call: &Call<'_>) -> Slot {
        match call.kind {
            Kind::Put => self.written.blind(),
            Kind::Claim => self.written.deleted(),
            Kind::Remove => Slot::DEAD,
            _ if self.step == Step::Expire || !call.kind.writes_record() => {
                self.lookup.word.deleted()
            }
            _ if planted(Mistake::DoneAgainstConditionalWrite) => self.written.blind(),
            _ => self.written,
        }
    }

    /// Whether its last verbs were the CAS that ends it, and that found what it expected.
    #[inline(always)]
    pub fn has_won(&self, batch: &Batch) -> bool {
        matches!(self.step, Step::Swap | Step::Expire)
            && batch.word(self.swap) == self.lookup.word.0
    }

    #[inline(always)]
    pub fn absorb_win(&mut self, call: &Call<'_>, batch: &Batch, cx: &mut Context) -> Outcome {
        let Lookup { slot, word: expected, .. } = self.lookup;
        if expected.is_live() {
            cx.note_dead(expected.address(), expected.class().bytes());
        }
        let new = self.new_word(call);
        cx.cache(self.id, slot, new);
        let had_expired = self.replaced != Span::NONE && self.absorb_replaced(call, batch, cx);
        self.lookup.word = new;
        if self.step == Step::Expire {
            return absent(call);
        }
        // The record of a claim stays in hand, to be counted as dead like any deleted one.
        if new.is_live()
            && std::mem::take(&mut self.written).is_large()
            && let Some(bulk) = &mut self.bulk
        {
            let owner = bulk.grant.take().map_or(self.version, |it| it.version);
            cx.report(owner, Fate::Live(bulk.expiry));
        }
        match call.kind {
            Kind::Delete if had_expired => Outcome::Missing,
            Kind::Delete | Kind::DeleteVersion(_) | Kind::Remove => Outcome::Deleted,
            Kind::Increment { .. } => Outcome::Counted(self.sum.0, self.version),
            Kind::Expire => Outcome::Present(self.version),
            _ => Outcome::Written(self.version),
        }
    }

    /// Reports the end of a large value. Says whether the record that was replaced had expired.
    fn absorb_replaced(&self, call: &Call<'_>, batch: &Batch, cx: &mut Context) -> bool {
        let (word, header) = (self.lookup.word, Header::read(batch.data(self.replaced)));
        // If its segment has been retired since the CAS, the head is whole but cannot be checked.
        let stamp = cx.stamp(word.address());
        let header = header.filter(|it| stamp.is_none_or(|stamp| it.is_sound(stamp)));
        let lives_on = call.kind == Kind::Expire && self.step == Step::Swap;
        if word.is_large() && (!lives_on || planted(Mistake::FreeLargeOnNewExpiry)) {
            match header.filter(|_| stamp.is_some()) {
                Some(header) => cx.report(header.owner(), Fate::Dead),
                None => cx.report_lost_hints(),
            }
        }
        header.is_some_and(|it| cx.has_passed(it.expiry()))
    }

    pub(super) fn absorb_loss(
        &mut self,
        call: &Call<'_>,
        found: Slot,
        cx: &mut Context,
    ) -> Option<Outcome> {
        let Lookup { slot, word: expected, source, .. } = self.lookup;
        if call.kind.has_place() {
            return self.lose_place(found);
        }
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
    pub(super) fn absorb_kill(
        &mut self,
        call: &Call<'_>,
        found: Slot,
        cx: &mut Context,
    ) -> Option<Outcome> {
        let killed = found == self.lookup.word && found.is_live();
        if killed {
            cx.note_dead(found.address(), found.class().bytes());
            if found.is_large() {
                cx.report_lost_hints();
            }
        }
        cx.cache(self.id, self.lookup.slot, Slot::DEAD);
        self.restart();
        (killed && call.kind == Kind::Delete).then_some(Outcome::Deleted)
    }
}

fn decimal(number: i64, digits: &mut [u8; 20]) -> &[u8] {
    let mut rest = &mut digits[..];
    write!(rest, "{number}").expect("20 bytes hold any i64");
    let unused = rest.len();
    &digits[..digits.len() - unused]
}
