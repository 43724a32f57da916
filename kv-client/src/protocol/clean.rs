//! Empties a victim: looks each of its records up, and moves those that the index still names.
//!
//! The cleaner is done with a record only when the current page does not name its address.

use fabric::{
    Batch, Span,
    hooks::{Mistake, planted, reached},
};
use layouts::{
    Address, Epoch,
    control::{Contents, Extent},
    index::{KeyHash, Leaf, Slot, page},
    record::{self, Found},
};

use super::{
    Conduit, Stop, WINDOW, Worker,
    glance::{Glancing, Next},
    probe::{Buckets, Probe, Probed},
    rebuild::Cause,
    window::{Machines, Obstacle, Posted, members},
};
use crate::{Error, state::Context};

/// How much of a victim is read at a time. It stays in the CPU's cache while it is worked on.
const CHUNK_BYTES: u32 = 128 << 10;

/// The result of going through a victim from its start.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pass {
    pub moved_bytes: u32,
    /// Some bytes were no sound record or page. The index may name them all the same.
    pub has_gap: bool,
}

impl<C: Conduit> Worker<C> {
    /// Sees to it that nothing names anything in a victim. Returns how many bytes that moved.
    pub(super) async fn clean(&mut self, victim: Extent) -> Result<u32, Stop> {
        let mut pass = match victim.contents.is_pages() {
            true => self.clean_pages(victim).await?,
            false => self.clean_records(victim).await?,
        };
        if pass.has_gap {
            reached("a victim had a gap");
            pass.moved_bytes += self.sweep(victim.segment).await?;
        }
        Ok(pass.moved_bytes)
    }

    async fn clean_pages(&mut self, victim: Extent) -> Result<Pass, Stop> {
        let geometry = self.cx.geometry;
        let start = geometry.segment_start(victim.segment);
        let generation = self.cx.session.generation(victim.segment);
        let (mut pass, mut header) = (Pass::default(), Vec::new());
        for number in 0..victim.used / geometry.page_bytes() {
            let page = start + number * geometry.page_bytes();
            self.read_victim(page, page::HEADER_BYTES, &mut header).await?;
            match page::node(&header, geometry.stamp(page, generation), &geometry) {
                Some(node) => pass.moved_bytes += self.move_page(Leaf { node, page }).await?,
                None => pass.has_gap = true,
            }
        }
        Ok(pass)
    }

    /// Rebuilds a page if it is current. Returns how many bytes that moved.
    pub(super) async fn move_page(&mut self, leaf: Leaf) -> Result<u32, Stop> {
        let was_current = self.call(async |this| this.rebuild(leaf, Cause::Moving).await).await?;
        Ok(if was_current { self.cx.geometry.page_bytes() } else { 0 })
    }

    /// A victim does not change until its cleaner says so, so what is read of it outlasts a call.
    async fn read_victim(
        &mut self,
        at: Address,
        bytes: u32,
        out: &mut Vec<u8>,
    ) -> Result<(), Stop> {
        self.deadline.renew();
        self.call(async |this| {
            this.batch.clear();
            let span = this.batch.read(at, bytes);
            this.slow_round().await?;
            this.batch.data(span).clone_into(out);
            Ok(())
        })
        .await
    }

    async fn clean_records(&mut self, victim: Extent) -> Result<Pass, Stop> {
        let geometry = self.cx.geometry;
        let start = geometry.segment_start(victim.segment);
        let generation = self.cx.session.generation(victim.segment);
        let mut moves =
            Moves { start, generation, all: vec![Move::BLANK; WINDOW], ..Moves::default() };
        let (mut has_gap, mut offset, mut needed) = (false, 0, 0);
        while offset < victim.used {
            let (first, bytes) = (offset, CHUNK_BYTES.max(needed).min(victim.used - offset));
            moves.start = start + first;
            self.read_victim(moves.start, bytes, &mut moves.chunk).await?;
            needed = 0;
            while offset < first + bytes && needed == 0 {
                let mut count = 0;
                while offset < first + bytes && needed == 0 && count < WINDOW {
                    let stamp = geometry.stamp(start + offset, generation);
                    let rest = &moves.chunk[(offset - first) as usize..];
                    match Found::at(rest, victim.used - offset, stamp) {
                        Found::Record(record, room) => {
                            let hash = KeyHash::of(record.key, &geometry);
                            let it = &mut moves.all[count];
                            *it = Move::BLANK;
                            (it.offset, it.room, it.probe.hash) = (offset - first, room, hash);
                            (offset, count) = (offset + room, count + 1);
                        }
                        Found::Cut(room) => needed = room,
                        Found::Gap => (has_gap, offset) = (true, offset + Address::ALIGN),
                    }
                }
                self.deadline.renew();
                self.begin().await?;
                let all = u64::MAX.unbounded_shr((WINDOW - count) as u32);
                let active = self.glance(&mut moves, all).await;
                self.run_window(&mut moves, active).await?;
                if let Some(error) = moves.failure.take() {
                    return Err(error.into());
                }
            }
        }
        Ok(Pass { moved_bytes: moves.moved_bytes, has_gap })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Look,
    Swap,
    Rebuild,
}

#[derive(Clone, Copy, Debug)]
struct Move {
    /// Where the record is in the chunk.
    offset: u32,
    room: u32,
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
        step: Step::Look,
        probe: Probe::new(KeyHash(0)),
        slot: Address(0),
        word: Slot::EMPTY,
        copy: None,
        swap: Span::NONE,
    };

    fn start_over(&mut self) {
        (self.step, self.probe) = (Step::Look, Probe::new(self.probe.hash));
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
#[derive(Debug, Default)]
struct Moves {
    start: Address,
    generation: Epoch,
    chunk: Vec<u8>,
    all: Vec<Move>,
    moved_bytes: u32,
    failure: Option<Error>,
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
        match it.step {
            Step::Look => it.probe.post(batch, cx),
            Step::Rebuild => {
                reached("the cleaner met a frozen slot");
                return Posted::Blocked(Obstacle::Page(it.probe.leaf, Cause::Moving));
            }
            Step::Swap => {
                if it.word.is_live() && it.copy.is_none() {
                    let Some(room) = cx.allocate(Contents::MovedRecords, it.room) else {
                        return Posted::Blocked(Obstacle::Memory(Contents::MovedRecords, it.room));
                    };
                    let out = batch.write(room.address, it.room);
                    out.copy_from_slice(&self.chunk[it.offset as usize..][..it.room as usize]);
                    let from = cx.geometry.stamp(self.start + it.offset, self.generation);
                    record::restamp(out, from, room.stamp(&cx.geometry));
                    it.copy = Some(room.address);
                }
                it.swap = batch.cas(it.slot, it.word.0, successor(it.word, it.copy).0);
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
        } else if batch.word(it.swap) == it.word.0 {
            if it.word.is_live() {
                (self.moved_bytes, it.copy) = (self.moved_bytes + it.room, None);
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
            it.discard_copy(cx);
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
    let moved = Slot::new(copy, word.class(), word.fingerprint());
    if planted(Mistake::DoneAgainstMove) { moved.blind() } else { moved }
}
