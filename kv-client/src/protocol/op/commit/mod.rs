//! The end of a write: WRITEs the new record, and swaps the key's slot with one CAS.
//!
//! The CAS is the write's linearization point. It expects the word that the decision was made on, and
//! no word returns to a slot while the lane is pinned (I4), so a CAS that succeeds proves that the key
//! did not change in between. The record and the CAS go in one batch: a WRITE lands before a later
//! CAS of its batch, so no reader finds a slot that names half a record (I2).

mod bulk;

use fabric::{
    Batch, Span,
    hooks::{Mistake, planted},
    invariant,
};
use layouts::{
    Moment, Version,
    control::Contents,
    index::{KeyHash, Slot},
    record::{self, Header, Size},
};

use super::{
    outcome::Outcome,
    rules::{Change, decimal},
};
use crate::{
    Call,
    protocol::{engine::Shortage, index::Lookup, large::Transfer},
    state::{Allocation, Context},
    types::{Usage, Value},
};

/// The word that a CAS puts in the slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NewWord {
    /// Names the new record.
    Live,
    /// The same, and tells a plain PUT that loses its CAS to this word that it was overwritten.
    Blind,
    /// Keeps the slot for the key, which is absent. It names the new record if one is written, and
    /// otherwise the old one, so that a delete needs no memory.
    Deleted,
    /// Gives the slot up for good.
    #[cfg_attr(not(feature = "cluster"), expect(dead_code))]
    Dead,
}

impl NewWord {
    /// Only a write that does not depend on the old value may be blind. A conditional write that won
    /// has seen the old value, so no PUT can count as having come just before it.
    #[inline(always)]
    pub fn of(change: Change) -> Self {
        match change {
            Change::Overwrite => Self::Blind,
            Change::Delete | Change::DeleteUnread => Self::Deleted,
            _ if planted(Mistake::DoneAgainstConditionalWrite) => Self::Blind,
            Change::Store | Change::Count { .. } | Change::Renew => Self::Live,
        }
    }
}

/// Why a commit could not post its record.
#[derive(Clone, Copy, Debug)]
pub enum Unwritten {
    Starved(Shortage),
    /// Its bytes must first go in [steps](Commit::add_to_step).
    Bulk,
}

#[derive(Debug)]
pub struct Commit {
    change: Change,
    new_word: NewWord,
    /// The word for the record that has been written and that no slot names, or empty. After a lost
    /// CAS the record is used again.
    written: Slot,
    /// Of that record.
    pub version: Version,
    pub expiry: Moment,
    /// The version that the record must have, in place of the one that comes with its memory.
    pub given_version: Option<Version>,
    /// For a bulk value that is read or written, and for a record that is renewed.
    pub transfer: Option<Box<Transfer>>,
    cas: Span,
    /// The header of the record that the CAS replaces, if it is read along with the CAS.
    replaced: Span,
}

impl Commit {
    pub const BLANK: Self = Self {
        change: Change::Delete,
        new_word: NewWord::Deleted,
        written: Slot::EMPTY,
        version: Version::NONE,
        expiry: Moment::NEVER,
        given_version: None,
        transfer: None,
        cas: Span::NONE,
        replaced: Span::NONE,
    };

    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.written == Slot::EMPTY && self.transfer.is_none()
    }

    #[inline(always)]
    pub fn change(&self) -> Change {
        self.change
    }

    /// Sets what the next CAS does.
    #[inline(always)]
    pub fn plan(&mut self, change: Change, new_word: NewWord, cx: &mut Context) {
        if matches!(change, Change::Count { .. }) && change != self.change {
            self.discard_record(cx);
        }
        (self.change, self.new_word) = (change, new_word);
    }

    /// Gives up the record that it wrote, which no slot names.
    #[inline(always)]
    pub fn discard_record(&mut self, cx: &mut Context) {
        if self.written != Slot::EMPTY {
            let word = std::mem::take(&mut self.written);
            cx.note_garbage(word.address(), word.class().bytes());
        }
        if self.transfer.is_some() {
            self.discard_staged(cx);
        }
    }

    /// Keeps a record that has been read, to copy it or to fetch its bulk value.
    #[cold]
    pub fn hold(&mut self, header: Header, body: &[u8], cx: &mut Context) {
        self.discard_record(cx);
        self.transfer.get_or_insert_default().hold(header, body);
    }

    /// Posts the record, unless it is written already, and the CAS on the lookup's slot.
    #[inline(always)]
    pub fn post(
        &mut self,
        call: &Call<'_>,
        lookup: &Lookup,
        batch: &mut Batch,
        cx: &mut Context,
    ) -> Result<(), Unwritten> {
        if self.written == Slot::EMPTY && self.change.writes_record() {
            self.post_record(call, lookup.hash(), batch, cx)?;
        }
        let (old, new) = (lookup.word, self.word_after(lookup.word));
        invariant!(
            new != Slot::EMPTY && old != Slot::DEAD && !old.is_frozen(),
            "I1: a slot is never empty again, and never changes once it is dead or frozen"
        );
        // Only the old record tells which large value the CAS ends, and whether an unread key had
        // expired. A record does not change, so this READ needs no order.
        self.replaced = Span::NONE;
        if (old.is_large() || matches!(self.change, Change::DeleteUnread)) && old.is_live() {
            let is_head = old.is_large() && cx.geometry.has_blocks();
            let bytes =
                if is_head { u32::MAX } else { record::transfer_bytes(record::OPTIONAL_BYTES) };
            self.replaced = batch.read(old.address(), bytes.min(old.class().bytes()));
        }
        cx.marks.post_unnamed(batch);
        self.cas = cx.marks.swap(lookup.slot, [old, new], cx.view.epoch(), batch);
        // A renewal moves a large value's record, and leaves the age of its memory as it was.
        if old.is_large() && matches!(self.change, Change::Renew) {
            cx.references.post(Usage::Touch, self.written, batch);
        }
        Ok(())
    }

    #[inline(always)]
    fn word_after(&self, old: Slot) -> Slot {
        match self.new_word {
            NewWord::Blind => self.written.blind(),
            NewWord::Live => self.written,
            NewWord::Deleted if self.change.writes_record() => self.written.deleted(),
            NewWord::Deleted => old.deleted(),
            NewWord::Dead => Slot::DEAD,
        }
    }

    #[inline(always)]
    fn post_record(
        &mut self,
        call: &Call<'_>,
        hash: KeyHash,
        batch: &mut Batch,
        cx: &mut Context,
    ) -> Result<(), Unwritten> {
        let (mut digits, gathered);
        let (body, size, version) = match (self.change, call.value) {
            (Change::Count { sum, .. }, _) => {
                digits = [0; 20];
                (decimal(sum, &mut digits), None, None)
            }
            (Change::Renew, _) => {
                let held = self.transfer.as_ref().and_then(|it| it.record.as_ref());
                let (header, body) = held.expect("the record was read");
                gathered = body.clone();
                (&gathered[..], header.size(), Some(header.version()))
            }
            (_, value)
                if self.transfer.is_some()
                    || Size::of(call.key.len(), value.len(), &cx.geometry).is_some() =>
            {
                return self.post_bulk_record(call, hash, batch, cx);
            }
            (_, Value::Whole(value)) => (value, None, None),
            (_, Value::Parts(parts)) => {
                gathered = parts.concat();
                (&gathered[..], None, None)
            }
        };
        self.post_body(call, hash, (body, size, version), batch, cx)
    }

    /// Posts a record whose every byte goes through the batch.
    #[inline(always)]
    fn post_body(
        &mut self,
        call: &Call<'_>,
        hash: KeyHash,
        (body, size, version): (&[u8], Option<Size>, Option<Version>),
        batch: &mut Batch,
        cx: &mut Context,
    ) -> Result<(), Unwritten> {
        let expiry = self.change.ttl(call).expiry(|| cx.clock.now());
        let header = Header::new(call.key.len(), body.len(), expiry, size);
        let record = self.allocate(header, hash, version, cx).map_err(Unwritten::Starved)?;
        let out = match header.end() as u32 {
            // Up to here a size class is exact to 16 bytes, so a window's records leave no gaps.
            ..=1024 => batch.append(record.address, self.written.class().bytes()),
            bytes => batch.write(record.address, bytes.next_multiple_of(8)),
        };
        header.encode(out, call.key, body, self.version, record.stamp(&cx.geometry));
        Ok(())
    }

    #[inline(always)]
    fn allocate(
        &mut self,
        header: Header,
        hash: KeyHash,
        version: Option<Version>,
        cx: &mut Context,
    ) -> Result<Allocation, Shortage> {
        let class = header.class().expect("its size was checked");
        let (contents, bytes) = (Contents::Records, class.bytes());
        let record = cx.allocate_record(contents, bytes, header.expiry());
        let record = record.ok_or(Shortage { contents, bytes })?;
        let word = Slot::new(record.address, class, hash.fingerprint(&cx.geometry));
        self.written = word.large(header.is_large());
        self.version = self.given_version.or(version).unwrap_or(record.version);
        self.expiry = header.expiry();
        Ok(record)
    }

    /// The word that the CAS found in the slot.
    #[inline(always)]
    pub fn found(&self, batch: &Batch) -> Slot {
        Slot(batch.word(self.cas))
    }

    /// After a CAS that has replaced `old`: counts the garbage. Returns the new word and the outcome.
    #[inline(always)]
    pub fn absorb_win(&mut self, old: Slot, batch: &Batch, cx: &mut Context) -> (Slot, Outcome) {
        if old.is_live() {
            cx.note_garbage(old.address(), old.class().bytes());
        }
        let new = self.word_after(old);
        cx.marks.note_swap(old, new, cx.view.epoch());
        let had_expired = self.replaced != Span::NONE && self.absorb_replaced(old, batch, cx);
        // A record that only a deleted word names stays in `written`, to be counted as garbage.
        if new.is_live() && std::mem::take(&mut self.written).is_large() {
            self.report_named(cx);
        }
        match self.change {
            Change::DeleteUnread if had_expired => (new, Outcome::Missing),
            change => (new, change.outcome(self.version)),
        }
    }

    /// Reports the end of a large value. Says whether the record that was replaced had expired.
    fn absorb_replaced(&self, old: Slot, batch: &Batch, cx: &mut Context) -> bool {
        let stamp = cx.view.stamp(old.address());
        let header = Header::read(batch.data(self.replaced));
        let header = header.filter(|it| stamp.is_none_or(|stamp| it.is_sound(stamp)));
        if old.is_large() {
            self.report_replaced(batch.data(self.replaced), stamp, cx);
        }
        header.is_some_and(|it| cx.clock.has_passed(it.expiry()))
    }
}
