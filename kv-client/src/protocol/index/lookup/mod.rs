//! Finds a key's slot and reads its record, or finds the empty slot that the key would take.
//!
//! A slot holds only 12 bits of its key's hash, so a matching slot is a **candidate** until its record
//! has shown the key. Other clients change slots between any two READs, and the lookup must neither
//! miss its key nor circle for ever. It relies on I1, that a slot belongs to one key until it is dead:
//!
//! - A candidate that has shown another key is never read again.
//! - Any later word in the key's own slot is the key's too, so the lookup can follow it directly.
//!
//! `shortcut` has the ways in which a lookup starts from a cache, and not from the buckets.

mod shortcut;

use fabric::{Batch, Span, hooks::reached};
use layouts::{
    Address,
    index::{KeyHash, Slot, SlotSet, page},
    record::{self, Header, Record},
};

use self::shortcut::Reads;
use super::probe::{Buckets, Probe, Probed};
use crate::{Error, state::Context, types::Usage};

/// What a call needs of its lookup.
#[derive(Clone, Copy, Debug)]
pub struct Needs {
    /// The value, or the manifest of a bulk one.
    pub value: bool,
    /// Every byte of the record, even a bulk one's.
    pub whole: bool,
    /// What its record's reference bytes are to say.
    pub usage: Usage,
    /// The key's slot even if it is deleted, because the call may put the key back. A second slot for
    /// the same key would break I1.
    pub deleted_slot: bool,
    /// That a slot whose record is damaged is made dead, where others would report the damage.
    pub healing: bool,
    /// That the address cache is asked first and learns the key's slot, because the key is to be written.
    pub cached_slot: bool,
}

/// How the lookup came by its word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// It has no word, and reads the buckets next.
    Probing,
    /// The word's fingerprint matches, and its record is still to be read.
    Candidate,
    /// A copy of the page has the word, with the key's fingerprint. It may be stale, or another key's.
    Guessed,
    /// A copy of the page has the slot as the empty one that the key would take.
    Vacant,
    /// The word was the key's in an earlier section, and may be stale.
    Cached,
    /// The word was the key's at some moment of this section.
    Seen,
}

/// What one round of a lookup showed.
pub enum Finding<'a> {
    /// Another round is needed.
    Nothing,
    /// The key's slot, and its record. The body is empty unless it was needed.
    Record(Header, &'a [u8]),
    /// The key's slot, which is deleted or has a word other than the cached one.
    Word,
    /// The key has no slot that matters. The lookup's slot is the empty one to take, if any is.
    Absent,
    /// The lookup's slot may be the key's, and its record is damaged.
    Damaged,
}

#[derive(Clone, Copy, Debug)]
pub struct Lookup {
    pub source: Source,
    /// The address of the slot in hand, and the word that was read there.
    pub slot: Address,
    pub word: Slot,
    /// Some slot of the two buckets is frozen, and the page is current.
    pub is_frozen: bool,
    pub probe: Probe,
    candidate: SlotSet,
    has_more_candidates: bool,
    /// The empty slots of the two buckets.
    vacancy: SlotSet,
    /// The buckets are full, so absence means nothing until the directory has been asked (I3).
    is_doubtful: bool,
    /// The candidates that have been ruled out.
    others: SlotSet,
    /// A candidate whose record is too damaged to show its key. If no other slot is the key's, this
    /// one may be, and answering "absent" would hide the damage.
    suspect: SlotSet,
    suspect_word: Slot,
    /// The header of the candidate's record made no sense, so all of the record is read next.
    reads_whole: bool,
    /// What confirms a word that is guessed or cached.
    reads: Reads,
    /// Whether a guess has been wrong. Starting over keeps this, or the same guess could be made for ever.
    pub has_misguessed: bool,
    /// Whether a long plain value is left in its record, to be read straight into the call's buffers.
    pub leaves_value: bool,
    slot_span: Span,
    record_span: Span,
}

impl Lookup {
    #[inline(always)]
    pub const fn new(hash: KeyHash) -> Self {
        Self {
            source: Source::Probing,
            slot: Address(0),
            word: Slot::EMPTY,
            is_frozen: false,
            probe: Probe::new(hash),
            candidate: SlotSet::NONE,
            has_more_candidates: false,
            vacancy: SlotSet::NONE,
            is_doubtful: false,
            others: SlotSet::NONE,
            suspect: SlotSet::NONE,
            suspect_word: Slot::EMPTY,
            reads_whole: false,
            reads: Reads::Both,
            has_misguessed: false,
            leaves_value: false,
            slot_span: Span::NONE,
            record_span: Span::NONE,
        }
    }

    #[inline]
    pub fn hash(&self) -> KeyHash {
        self.probe.hash
    }

    /// Whether it has the key's slot or an empty one to take, in a page that is not being rebuilt.
    #[inline]
    pub fn can_be_swapped(&self) -> bool {
        (self.word != Slot::EMPTY || !self.vacancy.is_empty()) && !self.is_frozen
    }

    pub fn start_over(&mut self) {
        let Self { has_misguessed, leaves_value, .. } = *self;
        *self = Self { has_misguessed, leaves_value, ..Self::new(self.hash()) };
    }

    /// Whether it leaves the value of its word's record.
    #[inline(always)]
    pub fn skips_value(&self, cx: &Context) -> bool {
        let plain = || cx.geometry.least_direct_bytes() + 1..=cx.geometry.plain_bytes();
        self.leaves_value && !self.word.is_large() && plain().contains(&self.word.class().bytes())
    }

    /// Takes a later word of the key's slot. If the slot is the key's no longer, or its page is
    /// being rebuilt, starts over and says no.
    pub fn follow(&mut self, word: Slot, cx: &Context) -> bool {
        let is_usable = word.names_record() && !word.is_frozen() && cx.view.can_follow(word);
        if is_usable {
            (self.word, self.source) = (word, Source::Seen);
        } else {
            self.start_over();
        }
        is_usable
    }

    #[inline]
    pub fn post(&mut self, key: &[u8], needs: Needs, batch: &mut Batch, cx: &mut Context) {
        match self.source {
            Source::Probing => return self.probe.post(batch, cx),
            Source::Guessed | Source::Vacant | Source::Cached => {
                if self.reads != Reads::Record {
                    self.slot_span = batch.read(self.slot, 8);
                }
                if self.reads == Reads::Slot {
                    return;
                }
            }
            Source::Candidate | Source::Seen => {}
        }
        let (address, bytes) = self.record(key, needs, cx);
        self.record_span = batch.read(address, bytes);
        cx.references.post(needs.usage, self.word, batch);
    }

    /// What it must read of its word's record.
    #[inline(always)]
    pub fn record(&self, key: &[u8], needs: Needs, cx: &Context) -> (Address, u32) {
        let whole = self.word.class().bytes();
        let bytes = match needs.value && !self.skips_value(cx) {
            _ if needs.whole || self.reads_whole => whole,
            true if whole <= cx.geometry.plain_bytes() && !self.word.is_large() => whole,
            true => whole.min(record::Size::most_covered_bytes(key.len(), &cx.geometry)),
            false => whole.min(record::transfer_bytes(key.len() + cx.head_slack)),
        };
        (self.word.address(), bytes)
    }

    #[inline]
    pub fn absorb<'a>(
        &mut self,
        key: &[u8],
        needs: Needs,
        batch: &'a Batch,
        cx: &mut Context,
    ) -> Result<Finding<'a>, Error> {
        match self.source {
            Source::Probing => return self.absorb_probe(needs, batch, cx),
            Source::Vacant => return Ok(self.confirm_vacancy(batch, cx)),
            Source::Guessed | Source::Cached => {
                if let Some(finding) = self.confirm_word(key, needs, batch, cx) {
                    return Ok(finding);
                }
            }
            Source::Candidate | Source::Seen => {}
        }
        Ok(self.see_record(key, needs, batch.data(self.record_span), cx))
    }

    #[inline]
    fn absorb_probe(
        &mut self,
        needs: Needs,
        batch: &Batch,
        cx: &mut Context,
    ) -> Result<Finding<'static>, Error> {
        Ok(match self.probe.absorb(batch, cx)? {
            Probed::Nothing => Finding::Nothing,
            Probed::Moved => {
                (self.others, self.suspect) = Default::default();
                Finding::Nothing
            }
            Probed::Confirmed => {
                self.is_doubtful = false;
                self.trust_buckets(cx)
            }
            Probed::Buckets(buckets) => self.see_buckets(&buckets, needs, cx),
        })
    }

    #[inline(always)]
    pub fn see_buckets(
        &mut self,
        buckets: &Buckets<'_>,
        needs: Needs,
        cx: &Context,
    ) -> Finding<'static> {
        let takes_deleted = needs.deleted_slot | cx.finds_deleted_slots;
        self.choose(buckets, |word| takes_deleted || word.is_live());
        if buckets.need_confirming() {
            self.probe.confirm();
            return Finding::Nothing;
        }
        self.trust_buckets(cx)
    }

    #[inline(always)]
    fn trust_buckets(&mut self, cx: &Context) -> Finding<'static> {
        if self.candidate.is_empty() {
            return self.conclude();
        }
        if !cx.view.can_follow(self.word) {
            self.suspect_candidate();
            return self.pass_over();
        }
        self.source = Source::Candidate;
        Finding::Nothing
    }

    #[inline(always)]
    fn choose(&mut self, buckets: &Buckets<'_>, is_wanted: impl FnMut(Slot) -> bool) {
        let matching = buckets.scan.matching.without(self.others);
        (self.candidate, self.word) = buckets.find(matching, is_wanted);
        self.slot = self.probe.slot_address(self.candidate);
        self.has_more_candidates = matching != self.candidate;
        self.vacancy = buckets.scan.empty;
        (self.is_frozen, self.is_doubtful) =
            (buckets.scan.frozen, buckets.leave_absence_in_doubt());
    }

    /// No slot of the buckets that were read is known to be the key's.
    fn conclude(&mut self) -> Finding<'static> {
        if self.is_doubtful {
            reached("full buckets were doubted");
            self.probe.confirm();
            return Finding::Nothing;
        }
        let (place, word, finding) = match self.suspect.is_empty() {
            true => (self.vacancy.first_in_probe_order(), Slot::EMPTY, Finding::Absent),
            false => (self.suspect, self.suspect_word, Finding::Damaged),
        };
        (self.slot, self.word) = (self.probe.slot_address(place), word);
        finding
    }

    #[inline(always)]
    pub fn see_record<'a>(
        &mut self,
        key: &[u8],
        needs: Needs,
        bytes: &'a [u8],
        cx: &mut Context,
    ) -> Finding<'a> {
        // The record's bytes are intact, since the pin holds its segment. But its checksum has the
        // segment's old generation, and the cleaner has moved the record if it was live.
        let Some(stamp) = cx.view.stamp(self.word.address()) else {
            reached("a record's segment was retired during the call");
            self.start_over();
            return Finding::Nothing;
        };
        let found = if needs.value && !self.skips_value(cx) {
            let record = Record::parse(bytes, stamp).filter(|it| it.key == key);
            match needs.whole {
                true => record.and_then(|it| {
                    Some((it.header, bytes.get(it.header.key_end()..it.header.end())?))
                }),
                false => record.map(|it| (it.header, it.body)),
            }
        } else {
            let head = Header::read(bytes).filter(|it| it.is_sound(stamp));
            head.filter(|it| it.key(bytes) == Some(key)).map(|it| (it, &[][..]))
        };
        let Some((header, body)) = found else { return self.absorb_mismatch(key, bytes, cx) };
        self.source = Source::Seen;
        Finding::Record(header, body)
    }

    /// The record is another key's, or damaged, or too little of it was read.
    #[cold]
    fn absorb_mismatch(&mut self, key: &[u8], bytes: &[u8], cx: &mut Context) -> Finding<'static> {
        let longest_head = record::transfer_bytes(key.len() + record::OPTIONAL_BYTES);
        let is_plain = Header::read(bytes).is_some_and(|it| it.key_start() == record::HEADER_BYTES);
        if !is_plain && (bytes.len() as u32) < longest_head.min(self.word.class().bytes()) {
            cx.head_slack = record::OPTIONAL_BYTES;
            return Finding::Nothing;
        }
        if self.source == Source::Seen {
            return Finding::Damaged;
        }
        let stored = Header::read(bytes).and_then(|header| header.key(bytes));
        let is_anothers = stored.is_some_and(|stored| self.is_anothers(stored, key, cx));
        if stored.is_none() && bytes.len() < self.word.class().bytes() as usize {
            self.reads_whole = true;
            return Finding::Nothing;
        }
        reached("a fingerprint matched another key");
        if !is_anothers {
            self.suspect_candidate();
        }
        self.pass_over()
    }

    /// Whether the key in the candidate's record is another's. A damaged copy of this key would not hash
    /// to this very slot, so the record's value need not be checked.
    fn is_anothers(&self, stored: &[u8], key: &[u8], cx: &Context) -> bool {
        let (hash, bucket) =
            (KeyHash::of(stored, &cx.geometry), self.probe.bucket(self.candidate, cx));
        stored != key
            && page::could_own(hash, self.probe.leaf.node, bucket, self.word, &cx.geometry)
    }

    #[cold]
    fn suspect_candidate(&mut self) {
        (self.suspect, self.suspect_word) = (self.candidate, self.word);
    }

    /// Rules the candidate out. The buckets are read again if they had another.
    #[cold]
    fn pass_over(&mut self) -> Finding<'static> {
        self.others = self.others.with(std::mem::take(&mut self.candidate));
        (self.source, self.reads_whole) = (Source::Probing, false);
        if self.has_more_candidates { Finding::Nothing } else { self.conclude() }
    }
}
