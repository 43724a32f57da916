//! The cleaner's state machine for one record: looks it up, and moves or drops it if it is named.
//!
//! It is done with a record only when the current page does not name its address.

use fabric::{
    Batch, Span,
    hooks::{Mistake, planted, reached},
};
use layouts::{
    Address, Epoch, Geometry, Moment,
    control::{Contents, Fate, Keep},
    index::{KeyHash, Slot},
    record::{self, Found, Header, Record},
};

use super::{
    WINDOW,
    glance::{Glancing, Next},
    probe::{Buckets, Probe, Probed},
    rebuild::Cause,
    window::{Machines, Obstacle, Posted, members},
};
use crate::{Error, state::Context};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Look,
    Swap,
    /// Reads the end of a bulk record, which the chunk does not hold.
    Complete,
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
struct Move {
    /// Where the record is in the chunk.
    offset: u32,
    room: u32,
    expiry: Moment,
    verdict: Verdict,
    step: Step,
    probe: Probe,
    slot: Address,
    /// The word that names the record, or empty.
    word: Slot,
    copy: Option<Address>,
    swap: Span,
}

impl Move {
    const BLANK: Self = Self {
        offset: 0,
        room: 0,
        expiry: Moment::NEVER,
        verdict: Verdict::Kept,
        step: Step::Look,
        probe: Probe::new(KeyHash(0)),
        slot: Address(0),
        word: Slot::EMPTY,
        copy: None,
        swap: Span::NONE,
    };

    fn start_over(&mut self) {
        self.probe = Probe::new(self.probe.hash);
        self.step = Step::Look;
    }

    #[inline]
    fn discard_copy(&mut self, cx: &mut Context) {
        if let Some(copy) = self.copy.take() {
            cx.note_dead(copy, self.room);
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
        let (place, word) = buckets.find(buckets.survey.matching, |word| word.address() == address);
        (self.slot, self.word) = (self.probe.slot_address(place), word);
        if buckets.look_frozen() || place.is_empty() && buckets.look_full() {
            self.probe.confirm();
            return false;
        }
        self.trust_buckets()
    }

    #[inline(always)]
    fn trust_buckets(&mut self) -> bool {
        self.step = if self.word.is_frozen() { Step::Rebuild } else { Step::Swap };
        self.word == Slot::EMPTY || self.word.is_frozen() && planted(Mistake::CleanerSkipsFrozen)
    }
}

/// A window of records from one chunk of a victim.
#[derive(Debug)]
pub struct Moves {
    /// Where the chunk is.
    pub start: Address,
    pub chunk: Vec<u8>,
    /// In a store that evicts, the chunk's signs, and the address of the first.
    pub signs: (Vec<u8>, Address),
    pub moved_bytes: u32,
    pub evicted_keys: u32,
    pub failure: Option<Error>,
    generation: Epoch,
    keep: Keep,
    all: Vec<Move>,
}

impl Moves {
    pub fn new(generation: Epoch, keep: Keep) -> Self {
        Self {
            start: Address(0),
            chunk: Vec::new(),
            signs: Default::default(),
            moved_bytes: 0,
            evicted_keys: 0,
            failure: None,
            generation,
            keep,
            all: vec![Move::BLANK; WINDOW],
        }
    }

    /// Makes a machine for the record at an offset of the chunk, if one is there. Returns its room,
    /// or else how many bytes are needed to tell.
    #[inline(always)]
    pub fn add(
        &mut self,
        index: usize,
        offset: u32,
        left: u32,
        now: Moment,
        geometry: &Geometry,
    ) -> Option<Result<u32, u32>> {
        let stamp = geometry.stamp(self.start + offset, self.generation);
        let (Record { header, key, .. }, room) =
            match Found::at(&self.chunk[offset as usize..], left, stamp) {
                Found::Record(record, room) => (record, room),
                Found::Cut(bytes) => return Some(Err(bytes)),
                Found::Gap => return None,
            };
        let (hash, expiry) = (KeyHash::of(key, geometry), header.expiry());
        // The node has a large value evicted by itself, as the age of its record says nothing.
        let is_large = header.size().is_some_and(|size| size.segments > 0);
        let verdict = match self.keep {
            _ if expiry <= now => Verdict::Expired,
            Keep::Read if !is_large && !self.was_read(offset, geometry) => Verdict::Evicted,
            Keep::Nothing if !is_large => Verdict::Evicted,
            _ => Verdict::Kept,
        };
        let it = &mut self.all[index];
        *it = Move::BLANK;
        (it.offset, it.room, it.probe.hash, it.expiry, it.verdict) =
            (offset, room, hash, expiry, verdict);
        Some(Ok(room))
    }

    fn was_read(&self, offset: u32, geometry: &Geometry) -> bool {
        let (sign, byte) = geometry.sign(self.start + offset, self.generation);
        self.signs.0.get(sign.0.wrapping_sub(self.signs.1.0) as usize) == Some(&byte)
    }

    /// A large value takes its sign along.
    fn post_touches(&self, index: usize, batch: &mut Batch, cx: &Context) {
        let it = &self.all[index];
        if let Some(copy) = it.copy
            && it.word.is_large()
            && self.was_read(it.offset, &cx.geometry)
        {
            batch.touch(cx.sign(copy));
        }
    }

    /// Takes note of a live record whose slot has been swapped.
    fn count(&mut self, index: usize, cx: &mut Context) {
        let it = &mut self.all[index];
        if it.copy.take().is_some() {
            self.moved_bytes += it.room;
            return;
        }
        reached(if it.verdict == Verdict::Evicted {
            "a key was evicted"
        } else {
            "the cleaner dropped an expired key"
        });
        self.evicted_keys += u32::from(it.verdict == Verdict::Evicted);
        if let Some(header) =
            Header::read(&self.chunk[it.offset as usize..]).filter(|_| it.word.is_large())
        {
            cx.report(header.owner(), Fate::Dead);
        }
    }
}

impl Glancing for Moves {
    #[inline(always)]
    fn aim(&mut self, index: usize, cx: &mut Context) -> Option<[Address; 2]> {
        self.all[index].probe.aim(cx)
    }

    #[inline(always)]
    fn see_buckets(&mut self, index: usize, bytes: [&[u8]; 2], cx: &mut Context) -> Next {
        let it = &mut self.all[index];
        let is_done = it.see_buckets(self.start + it.offset, &it.probe.survey(bytes, cx));
        if is_done { Next::Finished } else { Next::Batch }
    }

    fn retract(&mut self, machines: u64) {
        members(machines).for_each(|index| self.all[index].start_over());
    }
}

impl Machines for Moves {
    #[inline]
    fn post(&mut self, index: usize, batch: &mut Batch, cx: &mut Context) -> Posted {
        let it = &mut self.all[index];
        let copies = it.word.is_live() && it.verdict == Verdict::Kept && it.copy.is_none();
        let end = (it.offset + it.room) as usize;
        match it.step {
            Step::Look => it.probe.post(batch, cx),
            Step::Rebuild => {
                reached("the cleaner met a frozen slot");
                return Posted::Blocked(Obstacle::Page(it.probe.leaf, Cause::Moving));
            }
            Step::Swap | Step::Complete if copies && self.chunk.len() < end => {
                let read = self.chunk.len() as u32;
                (it.step, it.swap) =
                    (Step::Complete, batch.read(self.start + read, end as u32 - read));
            }
            Step::Swap | Step::Complete => {
                if copies {
                    let Some(room) = cx.allocate_until(Contents::MovedRecords, it.room, it.expiry)
                    else {
                        return Posted::Blocked(Obstacle::Memory(Contents::MovedRecords, it.room));
                    };
                    let out = batch.write(room.address, it.room);
                    out.copy_from_slice(&self.chunk[it.offset as usize..end]);
                    let from = cx.geometry.stamp(self.start + it.offset, self.generation);
                    record::restamp(out, from, room.stamp(&cx.geometry));
                    it.copy = Some(room.address);
                }
                it.swap = batch.cas(it.slot, it.word.0, successor(it.word, it.copy).0);
                if cx.geometry.shape().evicts && it.word.is_live() {
                    self.post_touches(index, batch, cx);
                }
            }
        }
        Posted::Verbs
    }

    #[inline]
    fn absorb(&mut self, index: usize, batch: &Batch, cx: &mut Context) -> bool {
        let it = &mut self.all[index];
        let is_done = if it.step == Step::Look {
            it.look(self.start + it.offset, batch, cx).unwrap_or_else(|error| {
                self.failure = Some(error);
                true
            })
        } else if it.step == Step::Complete {
            reached("the end of a bulk record was read");
            self.chunk.extend_from_slice(batch.data(it.swap));
            it.step = Step::Swap;
            false
        } else if batch.word(it.swap) == it.word.0 {
            if it.word.is_live() {
                self.count(index, cx);
            }
            true
        } else {
            reached("the cleaner lost a race");
            let found = Slot(batch.word(it.swap));
            match planted(Mistake::CleanerRetriesBlindly) && found.is_live() && !found.is_frozen() {
                true => it.word = found,
                false => it.step = Step::Look,
            }
            planted(Mistake::CleanerGivesUp)
        };
        if is_done {
            self.all[index].discard_copy(cx);
        }
        is_done
    }

    fn restart(&mut self, index: usize, call_ends: bool, cx: &mut Context) {
        self.all[index].start_over();
        if call_ends {
            self.all[index].discard_copy(cx);
        }
    }

    fn fail(&mut self, index: usize, error: Error, cx: &mut Context) {
        self.all[index].discard_copy(cx);
        self.failure = Some(error);
    }

    fn lose_track(&mut self, index: usize, _: &mut Context) {
        self.all[index].copy = None;
    }
}

/// The word that takes the place of one that names a victim: its copy's, if it is live.
#[inline]
pub fn successor(word: Slot, copy: Option<Address>) -> Slot {
    let Some(copy) = copy.filter(|_| word.is_live()) else { return Slot::DEAD };
    let moved = Slot::new(copy, word.class(), word.fingerprint()).large(word.is_large());
    if planted(Mistake::DoneAgainstMove) { moved.blind() } else { moved }
}
