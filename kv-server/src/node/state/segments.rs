//! The state of every segment: free, open, sealed, cleaning, retired, and free again.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::{Index, IndexMut},
    time::Duration,
};

use fabric::invariant;
use layouts::{
    ClientId, Epoch, Expiries, Geometry, Moment, SegmentId,
    control::{Contents, DeadBytes, Extent},
    record,
    region::{Entry, Owner, Use},
};

use super::{
    age::WriteClock,
    holdings::{Holding, Holdings},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Free,
    Open(ClientId),
    /// Every write in it has a known outcome. If it has room, it may be opened again.
    Sealed,
    Cleaning(ClientId),
    /// It holds part of a large value, and nothing else.
    Whole(Owner),
    /// It is divided into blocks. It is settled unless some are lent.
    Blocks {
        is_settled: bool,
    },
    /// Nothing in the index names it, but a client may still hold an address in it.
    Retired,
}

impl State {
    /// The legal transitions. A segment that holds data becomes free only through `Retired` (I4).
    /// Blocks are retired one by one.
    fn may_become(self, next: Self) -> bool {
        use State::*;
        matches!(
            (self, next),
            (Free, Open(_) | Whole(_) | Blocks { .. })
                | (Blocks { .. }, Blocks { .. } | Free)
                | (Open(_), Sealed | Free)
                | (Sealed, Open(_) | Cleaning(_))
                | (Cleaning(_), Sealed | Retired)
                | (Whole(_), Whole(_) | Retired)
                | (Retired, Free)
        )
    }
}

#[derive(Clone, Debug)]
pub struct Segment {
    /// Change it through [`Segments::set_state`], which checks the transition.
    pub state: State,
    pub generation: Epoch,
    pub contents: Contents,
    pub used: u32,
    /// A hint. It can exceed `used` while the segment is open.
    pub dead: u32,
    /// The bytes whose time has passed, some of which may be counted as dead too.
    pub expired: u32,
    /// When it was last written to or spared, on the [`WriteClock`].
    pub sealed_at: u64,
    /// How many losses of hints `dead` is known to be free of.
    pub losses_counted: u64,
    /// How many stalled `shm` batches have published it.
    pub pins: u32,
    /// Its cleaner died. It goes first, or half-cleaned victims could use up the reserve.
    pub interrupted: bool,
    /// After a cleaner could not finish it, when to try again.
    pub rests_until: Duration,
    is_changed: bool,
}

impl Segment {
    /// The bytes that cleaning is expected to drop.
    pub fn garbage(&self) -> u32 {
        self.dead.saturating_add(self.expired).min(self.used)
    }

    /// Whether a cleaner may be given it.
    pub fn may_be_cleaned(&self, now: Duration) -> bool {
        self.state == State::Sealed && self.pins == 0 && self.rests_until <= now
    }

    fn free(generation: Epoch) -> Self {
        Self {
            state: State::Free,
            generation,
            contents: Contents::Records,
            used: 0,
            dead: 0,
            expired: 0,
            sealed_at: 0,
            losses_counted: 0,
            pins: 0,
            interrupted: false,
            rests_until: Duration::ZERO,
            is_changed: false,
        }
    }
}

#[derive(Debug)]
pub struct Segments {
    table: Vec<Segment>,
    free: Vec<SegmentId>,
    /// Those whose entries in the region may be out of date.
    changed: Vec<SegmentId>,
    /// How many bytes of a segment expire when: by time, and by segment.
    timers: BTreeMap<(Moment, SegmentId), u32>,
    timers_by_segment: BTreeSet<(SegmentId, Moment)>,
    /// For each kind of contents, the sealed segments that have room, by that room.
    partial: [BTreeSet<(u32, SegmentId)>; Contents::ALL.len()],
    pub holdings: Holdings,
    size: u32,
    pub clock: WriteClock,
    /// How often hints have been lost.
    pub losses: u64,
}

impl Segments {
    /// Each must then be [recovered](Self::recover).
    pub fn new(geometry: &Geometry) -> Self {
        Self {
            table: vec![Segment::free(Epoch(0)); geometry.segments() as usize],
            free: Vec::new(),
            changed: Vec::new(),
            partial: Default::default(),
            holdings: Holdings::default(),
            timers: BTreeMap::new(),
            timers_by_segment: BTreeSet::new(),
            size: geometry.segment_bytes(),
            clock: WriteClock::new(geometry),
            losses: 0,
        }
    }

    pub fn recover(&mut self, id: SegmentId, entry: Entry, now: Moment) {
        let Entry { usage, generation, contents, used, sealed_at, dead, expired, .. } = entry;
        let (blank, interrupted) = (Segment::free(generation), entry.is_interrupted);
        let state = match usage {
            Use::Free => {
                self.table[id.index()] = blank;
                return self.free.push(id);
            }
            // A sealed segment is sealed again below, which lists its room.
            Use::Open | Use::Sealed => State::Open(ClientId::EARLIER),
            Use::Retired => State::Retired,
            Use::Whole(owner) => State::Whole(owner),
            Use::Blocks { is_settled } => State::Blocks { is_settled },
        };
        self.table[id.index()] =
            Segment { state, contents, used, dead, expired, sealed_at, interrupted, ..blank };
        self.clock.now = self.clock.now.max(sealed_at);
        self.note_expiries(id, entry.expiries, now);
        if matches!(usage, Use::Sealed) {
            self.seal(id, used);
        }
    }

    pub fn entry(&self, id: SegmentId) -> Entry {
        let Segment { state, generation, contents, used, dead, expired, sealed_at, .. } = self[id];
        let usage = match state {
            State::Free => Use::Free,
            State::Open(_) => Use::Open,
            State::Sealed | State::Cleaning(_) => Use::Sealed,
            State::Whole(owner) => Use::Whole(owner),
            State::Blocks { is_settled } => Use::Blocks { is_settled },
            State::Retired => Use::Retired,
        };
        let expiries = Expiries(self.times_of(id).map(|at| (at, self.timers[&(at, id)])).collect());
        let is_interrupted = self[id].interrupted;
        Entry {
            usage,
            generation,
            contents,
            used,
            is_interrupted,
            sealed_at,
            dead,
            expired,
            expiries,
        }
    }

    pub fn note_change(&mut self, id: SegmentId) {
        if !std::mem::replace(&mut self.table[id.index()].is_changed, true) {
            self.changed.push(id);
        }
    }

    pub fn next_changed(&mut self) -> Option<SegmentId> {
        self.changed.pop().inspect(|id| self.table[id.index()].is_changed = false)
    }

    pub fn all(&self) -> &[Segment] {
        &self.table
    }

    pub fn free_count(&self) -> usize {
        self.free.len()
    }

    /// How many segments some kinds of contents would fill if they were packed, without known garbage.
    pub fn least_for(&self, counts: impl Fn(Contents) -> bool) -> usize {
        let held = self.table.iter().filter(|it| counts(it.contents) && it.state != State::Retired);
        held.map(|it| (it.used - it.garbage()) as usize).sum::<usize>().div_ceil(self.size as usize)
    }

    /// A free segment, if more than `keep` are.
    pub fn free_above(&self, keep: usize) -> Option<SegmentId> {
        self.free.last().copied().filter(|_| self.free.len() > keep)
    }

    /// The sealed segment with the least room that has `bytes` of it.
    pub fn partial(&self, contents: Contents, bytes: u32) -> Option<SegmentId> {
        let roomy = self.partial[contents as usize].range((bytes, SegmentId(0))..);
        roomy.map(|&(_, id)| id).next()
    }

    /// The sealed segments that are at least half empty, the emptiest first.
    pub fn sparse(&self, contents: Contents) -> impl Iterator<Item = SegmentId> {
        let sparse = self.partial[contents as usize].range((self.size / 2, SegmentId(0))..);
        sparse.rev().map(|&(_, id)| id)
    }

    /// Whether some other sealed segment has room for all that this one holds. What has been moved
    /// before must fit where the next move is sure to go, or merging might never end.
    pub fn fits_elsewhere(&self, id: SegmentId) -> bool {
        let Segment { contents, used, .. } = self[id];
        let kinds = [contents, contents.counterpart()].map(|it| &self.partial[it as usize]);
        let kinds = &kinds[..if contents.is_moved() { 1 } else { 2 }];
        kinds.iter().flat_map(|it| it.range((used, SegmentId(0))..)).any(|&(_, other)| other != id)
    }

    pub fn extent(&self, segment: SegmentId) -> Extent {
        Extent { segment, contents: self[segment].contents, used: self[segment].used }
    }

    /// Opens what [`Self::free_above`] or [`Self::partial`] has just named.
    pub fn open(&mut self, id: SegmentId, holding: Holding) {
        if self[id].state == State::Free {
            self.free.pop();
            self[id].losses_counted = self.losses;
        }
        self.unseal(id, State::Open(holding.client));
        self[id].contents = holding.contents;
        self.holdings.set(id, holding);
    }

    /// Takes a free segment for a large value.
    pub fn take_whole(&mut self, owner: Owner) -> Option<SegmentId> {
        let id = self.free.pop()?;
        self.set_state(id, State::Whole(owner));
        self[id].used = self.size;
        Some(id)
    }

    /// Takes a free segment to divide into blocks.
    pub fn take_for_blocks(&mut self) -> Option<SegmentId> {
        self.free.pop().inspect(|&id| self.set_state(id, State::Blocks { is_settled: true }))
    }

    /// Takes back a victim that eviction has left as it is. It then counts as kept.
    pub fn spare(&mut self, id: SegmentId) {
        (self[id].contents, self[id].sealed_at) = (Contents::MovedRecords, self.clock.advance(0));
        self[id].interrupted = false;
        self.seal(id, self[id].used);
    }

    /// Notes when some records of a segment expire.
    pub fn note_expiries(&mut self, id: SegmentId, mut expiries: Expiries, now: Moment) {
        // A segment that many clients append to in turn must not gather timers without end.
        for (at, bytes) in self.take_timers(id) {
            expiries.add(at, bytes, now);
        }
        for (at, bytes) in expiries.0 {
            let sum = self.timers.entry((at, id)).or_default();
            *sum = sum.saturating_add(bytes);
            self.timers_by_segment.insert((id, at));
        }
    }

    fn times_of(&self, id: SegmentId) -> impl Iterator<Item = Moment> {
        self.timers_by_segment.range((id, Moment(0))..=(id, Moment::NEVER)).map(|it| it.1)
    }

    fn take_timers(&mut self, id: SegmentId) -> Vec<(Moment, u32)> {
        let times: Vec<_> = self.times_of(id).collect();
        times.iter().for_each(|&at| _ = self.timers_by_segment.remove(&(id, at)));
        times.into_iter().filter_map(|at| Some((at, self.timers.remove(&(at, id))?))).collect()
    }

    pub fn next_expiry(&self) -> Moment {
        self.timers.first_key_value().map_or(Moment::NEVER, |(key, _)| key.0)
    }

    /// Counts what has expired by now, and says whether anything has.
    pub fn pass_time(&mut self, now: Moment) -> bool {
        let is_any_due = self.next_expiry() <= now;
        while let Some(timer) = self.timers.first_entry().filter(|it| it.key().0 <= now) {
            let ((at, id), bytes) = timer.remove_entry();
            self.timers_by_segment.remove(&(id, at));
            self[id].expired = self[id].expired.saturating_add(bytes);
        }
        is_any_due
    }

    /// Takes back an open segment, of which `used` bytes are now written.
    pub fn seal(&mut self, id: SegmentId, used: u32) {
        self.holdings.remove(id);
        if used == 0 {
            return self.release(id);
        }
        if used > self[id].used {
            let new = if self[id].contents == Contents::Records { used - self[id].used } else { 0 };
            self[id].sealed_at = self.clock.advance(new.into());
            self[id].used = used;
        }
        self.set_state(id, State::Sealed);
        let (room, contents) = (self.size - self[id].used, self[id].contents);
        if room >= record::MIN_BYTES {
            self.partial[contents as usize].insert((room, id));
        }
    }

    pub fn set_state(&mut self, id: SegmentId, next: State) {
        let state = self[id].state;
        invariant!(state.may_become(next), "{id:?} went from {state:?} to {next:?}");
        self[id].state = next;
    }

    pub fn unseal(&mut self, id: SegmentId, state: State) {
        let (room, contents) = (self.size - self[id].used, self[id].contents);
        self.partial[contents as usize].remove(&(room, id));
        self.set_state(id, state);
    }

    /// Frees a segment in which nobody holds an address.
    pub fn release(&mut self, id: SegmentId) {
        invariant!(self[id].state == State::Retired || self[id].used == 0, "I4: {id:?} holds data");
        self.set_state(id, State::Free);
        self.take_timers(id);
        let it = &mut self[id];
        *it = Segment { pins: it.pins, is_changed: true, ..Segment::free(it.generation) };
        self.free.push(id);
    }

    /// Hints come by the hundred, so the region's table hears only of each eighth of a segment.
    pub fn note_dead(&mut self, hint: DeadBytes) {
        if let Some(segment) = self.table.get_mut(hint.segment.index())
            && segment.generation == hint.generation
            && segment.state != State::Free
        {
            let (before, step) = (segment.dead, self.size / 8);
            segment.dead = before.saturating_add(hint.bytes).min(self.size);
            if before / step != segment.dead / step {
                self.note_change(hint.segment);
            }
        }
    }
}

impl Index<SegmentId> for Segments {
    type Output = Segment;

    fn index(&self, id: SegmentId) -> &Segment {
        &self.table[id.index()]
    }
}

impl IndexMut<SegmentId> for Segments {
    fn index_mut(&mut self, id: SegmentId) -> &mut Segment {
        self.note_change(id);
        &mut self.table[id.index()]
    }
}
