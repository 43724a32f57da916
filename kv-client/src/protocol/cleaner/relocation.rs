//! The cleaner's state machine for one record: looks it up, and if a slot names it, copies the record
//! to another segment and swaps the slot, or else makes the slot dead.
//!
//! The hazard: the victim is reused while a slot still names a record in it (I4). So a machine
//! finishes only when its own CAS has won, or the current page has been seen not to name the record.
//!
//! - After a lost CAS it reads the buckets again. The winner may only have deleted the key or frozen
//!   the slot, and such a word still names the victim.
//! - It finishes the rebuild of a frozen page, since the new page would inherit the old address.

use fabric::{
    Batch, Span,
    hooks::{Mistake, planted, reached},
};
use layouts::{
    Address, Geometry, Moment,
    control::{Contents, Keep},
    index::{KeyHash, Leaf, Slot, SlotSet},
    record::{self, Mark, Record},
};

use super::chunk::Chunk;
use crate::{
    Error,
    protocol::{
        engine::{
            Abort, AfterBuckets, FastPath, Machines, Overcome, Pinned, Posted, SessionLane,
            Shortage, Stop, WINDOW, Worker, first, indices, run_window,
        },
        index::{Buckets, Cause, Probe, Probed, rebuild},
    },
    state::{Context, Guess, Uses},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    /// The record is unmarked, so a copy of its page that names it is very likely right.
    Guess,
    Look,
    Swap,
    /// Reads the end of a bulk record, which the chunk does not hold.
    ReadTail,
    Rebuild,
}

/// What becomes of a record if it is live.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Verdict {
    Kept,
    Expired,
    Evicted,
}

#[derive(Clone, Copy, Debug)]
struct Relocation {
    /// Where the record is in the chunk, and the bytes of its size class.
    offset: u32,
    bytes: u32,
    expiry: Moment,
    verdict: Verdict,
    /// What its copy's reference bytes are to say.
    uses: Uses,
    step: Step,
    probe: Probe,
    slot: Address,
    /// The word that names the record, or empty.
    word: Slot,
    /// The copy that it has written, until a slot names that.
    copy: Option<Address>,
    /// Of its last CAS, or of the READ of its tail.
    span: Span,
}

impl Relocation {
    const BLANK: Self = Self {
        offset: 0,
        bytes: 0,
        expiry: Moment::NEVER,
        verdict: Verdict::Kept,
        uses: Uses { is_read: false, touched: None },
        step: Step::Look,
        probe: Probe::new(KeyHash(0)),
        slot: Address(0),
        word: Slot::EMPTY,
        copy: None,
        span: Span::NONE,
    };

    fn start_over(&mut self) {
        self.probe = Probe::new(self.probe.hash);
        self.step = Step::Look;
    }

    #[inline]
    fn discard_copy(&mut self, cx: &mut Context) {
        if let Some(copy) = self.copy.take() {
            cx.note_garbage(copy, self.bytes);
        }
    }

    /// Takes the slot from the copy of its page, if that has the record's word.
    fn guess(&mut self, address: Address, cx: &mut Context) {
        self.step = Step::Look;
        if self.probe.aim(cx).is_some()
            && let Guess::Word(slot, word) =
                cx.guess(self.probe.leaf, self.probe.hash, SlotSet::NONE)
            && word.address() == address
        {
            reached("the cleaner took a slot from a copy");
            (self.slot, self.word, self.step) = (self.probe.slot_address(slot), word, Step::Swap);
        }
    }

    /// Says whether the record is known to need nothing more.
    fn look(&mut self, address: Address, batch: &Batch, cx: &mut Context) -> Result<bool, Error> {
        Ok(match self.probe.absorb(batch, cx)? {
            Probed::Nothing | Probed::Moved => false,
            Probed::Confirmed => self.trust_buckets(),
            Probed::Buckets(buckets) => self.see_buckets(address, &buckets),
        })
    }

    #[inline(always)]
    fn see_buckets(&mut self, address: Address, buckets: &Buckets<'_>) -> bool {
        let (place, word) = buckets.find(buckets.scan.matching, |word| word.address() == address);
        (self.slot, self.word) = (self.probe.slot_address(place), word);
        if buckets.need_confirming() || place.is_empty() && buckets.leave_absence_in_doubt() {
            self.probe.confirm();
            self.step = Step::Look;
            return false;
        }
        self.trust_buckets()
    }

    #[inline(always)]
    fn trust_buckets(&mut self) -> bool {
        self.step = if self.word.is_frozen() { Step::Rebuild } else { Step::Swap };
        self.word == Slot::EMPTY || self.word.is_frozen() && planted(Mistake::CleanerSkipsFrozen)
    }

    /// Writes the copy if the record is to be kept, and swaps the slot.
    #[inline]
    fn post_swap(&mut self, chunk: &Chunk, batch: &mut Batch, cx: &mut Context) -> Posted<Leaf> {
        if self.word.is_live() && self.verdict == Verdict::Kept && self.copy.is_none() {
            let (read, end) = (chunk.bytes.len() as u32, self.offset + self.bytes);
            if read < end {
                (self.step, self.span) =
                    (Step::ReadTail, batch.read(chunk.start + read, end - read));
                return Posted::Verbs;
            }
            let (contents, bytes) = (Contents::MovedRecords, self.bytes);
            let Some(copy) = cx.allocate_record(contents, bytes, self.expiry) else {
                return Posted::Starved(Shortage { contents, bytes });
            };
            let out = batch.append(copy.address, bytes);
            out.copy_from_slice(&chunk.bytes[self.offset as usize..end as usize]);
            record::restamp(out, chunk.stamp(self.offset, &cx.geometry), copy.stamp(&cx.geometry));
            self.copy = Some(copy.address);
        }
        let new = successor(self.word, self.copy);
        self.span = match planted(Mistake::CleanerDoesNotMark) {
            true => batch.cas(self.slot, self.word.0, new.0),
            false => cx.marks.swap(self.slot, [self.word, new], cx.view.epoch(), batch),
        };
        if let Some(copy) = self.copy.filter(|_| self.uses.is_any() && self.word.is_live()) {
            self.uses.carry_to(cx.references.of(copy), batch);
        }
        Posted::Verbs
    }

    /// Counts a live record whose slot it has swapped.
    fn count(&mut self, chunk: &Chunk, totals: &mut Totals, cx: &mut Context) {
        if self.copy.take().is_some() {
            totals.moved_bytes += self.bytes;
            return;
        }
        reached(if self.verdict == Verdict::Evicted {
            "a key was evicted"
        } else {
            "the cleaner dropped an expired key"
        });
        totals.evicted_keys += u32::from(self.verdict == Verdict::Evicted);
        if self.word.is_large() {
            let stamp = chunk.stamp(self.offset, &cx.geometry);
            cx.report_dead_value(&chunk.bytes[self.offset as usize..], Some(stamp));
        }
    }
}

/// What a window of relocations did.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub moved_bytes: u32,
    pub evicted_keys: u32,
}

/// The records of a chunk that are gathered for the next window.
#[derive(Debug)]
pub struct Relocations {
    keep: Keep,
    all: Vec<Relocation>,
    count: usize,
}

impl Relocations {
    pub fn new(keep: Keep) -> Self {
        Self { keep, all: vec![Relocation::BLANK; WINDOW], count: 0 }
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.count == WINDOW
    }

    /// Adds the record at an offset of the chunk, with the bytes of its size class.
    #[inline(always)]
    pub fn add(
        &mut self,
        chunk: &Chunk,
        offset: u32,
        (Record { header, key, .. }, bytes): (Record<'_>, u32),
        now: Moment,
        geometry: &Geometry,
    ) {
        let (hash, expiry) = (KeyHash::of(key, geometry), header.expiry());
        // The age of a large value's record says nothing of the value's, since the record moves. The
        // node has large values evicted by jobs of their own.
        let (evicts, mut uses) = (self.keep != Keep::All && !header.is_large(), Uses::default());
        if geometry.shape().evicts {
            uses = chunk.uses(offset, bytes, geometry);
        }
        let verdict = match self.keep {
            _ if expiry <= now => Verdict::Expired,
            keep if evicts && (keep == Keep::Nothing || !uses.is_any()) => Verdict::Evicted,
            _ => Verdict::Kept,
        };
        // What eviction keeps has used its second chance up.
        uses.is_read &= !evicts;
        let it = &mut self.all[self.count];
        *it = Relocation::BLANK;
        (it.offset, it.bytes, it.probe.hash, it.expiry, it.verdict, it.uses) =
            (offset, bytes, hash, expiry, verdict, uses);
        if header.mark(chunk.stamp(offset, geometry)) == Mark::Unmarked {
            it.step = Step::Guess;
        }
        self.count += 1;
    }

    /// Sees to it that no slot names any of the records that were added, and forgets them.
    pub async fn run(
        &mut self,
        worker: &mut Worker<impl SessionLane>,
        chunk: &mut Chunk,
    ) -> Result<Totals, Stop> {
        let all = &mut self.all[..std::mem::take(&mut self.count)];
        let mut window = Relocating { all, chunk, totals: Totals::default(), failure: None };
        run_window(worker, &mut window).await?;
        window.failure.map_or(Ok(window.totals), |error| Err(error.into()))
    }
}

/// A window of relocations, as the engine steps it.
struct Relocating<'a> {
    all: &'a mut [Relocation],
    chunk: &'a mut Chunk,
    totals: Totals,
    failure: Option<Error>,
}

impl FastPath for Relocating<'_> {
    #[inline(always)]
    fn aim(&mut self, index: usize, cx: &mut Context) -> Option<[Address; 2]> {
        self.all[index].probe.aim(cx)
    }

    #[inline(always)]
    fn see_buckets(&mut self, index: usize, bytes: [&[u8]; 2], cx: &mut Context) -> AfterBuckets {
        let it = &mut self.all[index];
        let is_done = it.see_buckets(self.chunk.start + it.offset, &it.probe.scan(bytes, cx));
        if is_done { AfterBuckets::Finished } else { AfterBuckets::Batch }
    }

    fn retract(&mut self, machines: u64) {
        indices(machines).for_each(|index| self.all[index].start_over());
    }
}

impl Machines for Relocating<'_> {
    /// A frozen page.
    type Obstacle = Leaf;

    async fn begin(&mut self, section: &mut Pinned<impl SessionLane>) -> u64 {
        let all = first(self.all.len());
        for it in self.all.iter().filter(|it| it.step == Step::Guess && !section.is_mapped()) {
            section.cx.prefetch_guess(it.probe.hash);
        }
        section.fast_path(self, all).await
    }

    #[inline]
    fn post(&mut self, index: usize, batch: &mut Batch, cx: &mut Context) -> Posted<Leaf> {
        let it = &mut self.all[index];
        if it.step == Step::Guess {
            it.guess(self.chunk.start + it.offset, cx);
        }
        match it.step {
            Step::Guess | Step::Look => {
                it.probe.post(batch, cx);
                Posted::Verbs
            }
            Step::Swap | Step::ReadTail => it.post_swap(self.chunk, batch, cx),
            Step::Rebuild => {
                reached("the cleaner met a frozen slot");
                Posted::Blocked(it.probe.leaf)
            }
        }
    }

    #[inline]
    fn absorb(&mut self, index: usize, batch: &Batch, cx: &mut Context) -> bool {
        let it = &mut self.all[index];
        let is_done = if it.step == Step::Look {
            it.look(self.chunk.start + it.offset, batch, cx).unwrap_or_else(|error| {
                self.failure = Some(error);
                true
            })
        } else if it.step == Step::ReadTail {
            reached("the end of a bulk record was read");
            self.chunk.bytes.extend_from_slice(batch.data(it.span));
            it.step = Step::Swap;
            false
        } else if batch.word(it.span) == it.word.0 {
            cx.note_word(it.probe.hash, it.slot, successor(it.word, it.copy));
            if it.word.is_live() {
                it.count(self.chunk, &mut self.totals, cx);
            }
            true
        } else {
            reached("the cleaner lost a race");
            let found = Slot(batch.word(it.span));
            match planted(Mistake::CleanerRetriesBlindly) && found.is_live() && !found.is_frozen() {
                true => it.word = found,
                false => it.step = Step::Look,
            }
            planted(Mistake::CleanerGivesUp)
        };
        if is_done {
            it.discard_copy(cx);
        }
        is_done
    }

    fn has_swapped(&mut self, index: usize, batch: &Batch) -> bool {
        let it = &self.all[index];
        it.step == Step::Swap && batch.word(it.span) == it.word.0
    }

    async fn overcome(
        &mut self,
        _: usize,
        leaf: Leaf,
        section: &mut Pinned<impl SessionLane>,
    ) -> Result<Overcome, Abort> {
        rebuild(section, leaf, Cause::Moving).await.map(|_| Overcome::RestartAll)
    }

    fn restart(&mut self, index: usize) {
        self.all[index].start_over();
    }

    fn discard_record(&mut self, index: usize, cx: &mut Context) {
        self.all[index].discard_copy(cx);
    }

    fn fail(&mut self, index: usize, error: Error, cx: &mut Context) {
        self.all[index].discard_copy(cx);
        self.failure = Some(error);
    }

    /// The CAS may have made the copy live, so the copy must not be counted as garbage.
    fn lose_track(&mut self, index: usize, _: &mut Context) {
        self.all[index].copy = None;
    }
}

/// The word that takes the place of one that names a victim: its copy's, if the record is live.
///
/// The new word is never `blind`. A plain PUT that lost its CAS to a blind word would count as
/// overwritten, and a move overwrites nothing.
#[inline]
pub fn successor(word: Slot, copy: Option<Address>) -> Slot {
    let Some(copy) = copy.filter(|_| word.is_live()) else { return Slot::DEAD };
    let moved = Slot::new(copy, word.class(), word.fingerprint()).large(word.is_large());
    if planted(Mistake::DoneAgainstMove) { moved.blind() } else { moved }
}
