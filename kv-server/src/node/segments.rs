//! The state of every segment: free, open, sealed, cleaning, retired, and free again.

use std::{
    collections::BTreeSet,
    ops::{Index, IndexMut},
    time::Duration,
};

use layouts::{
    ClientId, Epoch, Geometry, SegmentId,
    control::{Contents, DeadBytes, Extent},
    record,
    region::FIRST_PAGE_SEGMENT,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Free,
    Open(ClientId),
    /// Every write in it has a known outcome. If it has room, it may be opened again.
    Sealed,
    Cleaning(ClientId),
    /// Nothing in the index names it, but a client may still hold an address in it.
    Retired,
}

#[derive(Clone, Debug)]
pub struct Segment {
    pub state: State,
    pub generation: Epoch,
    pub contents: Contents,
    pub used: u32,
    /// A hint. It can exceed `used` while the segment is open.
    pub dead: u32,
    /// How many seals came before its last. Ages are counted in writes, not in time.
    pub sealed_at: u64,
    /// How many losses of hints `dead` is known to be free of.
    pub losses_counted: u64,
    /// How many stalled `shm` batches have published it.
    pub pins: u32,
    /// Its cleaner died. It goes first, or half-cleaned victims could use up the reserve.
    pub interrupted: bool,
    /// After a cleaner could not finish it, when to try again.
    pub rests_until: Duration,
}

impl Segment {
    fn free(generation: Epoch) -> Self {
        Self {
            state: State::Free,
            generation,
            contents: Contents::Records,
            used: 0,
            dead: 0,
            sealed_at: 0,
            losses_counted: 0,
            pins: 0,
            interrupted: false,
            rests_until: Duration::ZERO,
        }
    }
}

#[derive(Debug)]
pub struct Segments {
    table: Vec<Segment>,
    free: Vec<SegmentId>,
    /// For each kind of contents, the sealed segments that have room, by that room.
    partial: [BTreeSet<(u32, SegmentId)>; Contents::ALL.len()],
    size: u32,
    pub seals: u64,
    /// How often hints have been lost.
    pub losses: u64,
}

impl Segments {
    /// The segments of a store that has just been formatted.
    pub fn new(geometry: &Geometry) -> Self {
        let all = (0..geometry.segments()).rev().map(SegmentId);
        let mut segments = Self {
            table: vec![Segment::free(Epoch(0)); geometry.segments() as usize],
            free: all.filter(|&id| id != FIRST_PAGE_SEGMENT).collect(),
            partial: Default::default(),
            size: geometry.segment_bytes(),
            seals: 0,
            losses: 0,
        };
        segments[FIRST_PAGE_SEGMENT].contents = Contents::Pages;
        segments.seal(FIRST_PAGE_SEGMENT, geometry.page_bytes());
        segments
    }

    pub fn all(&self) -> &[Segment] {
        &self.table
    }

    pub fn get_mut(&mut self, id: SegmentId) -> Option<&mut Segment> {
        self.table.get_mut(id.index())
    }

    pub fn free_count(&self) -> usize {
        self.free.len()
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

    /// Whether some other sealed segment has room for all that this one holds.
    pub fn fits_elsewhere(&self, id: SegmentId) -> bool {
        let Segment { contents, used, .. } = self[id];
        let kinds = [contents, contents.counterpart()].map(|it| &self.partial[it as usize]);
        kinds.iter().flat_map(|it| it.range((used, SegmentId(0))..)).any(|&(_, other)| other != id)
    }

    pub fn extent(&self, segment: SegmentId) -> Extent {
        Extent { segment, contents: self[segment].contents, used: self[segment].used }
    }

    /// Opens what [`Self::free_above`] or [`Self::partial`] has just named.
    pub fn open(&mut self, id: SegmentId, client: ClientId, contents: Contents) {
        if self[id].state == State::Free {
            self.free.pop();
            self[id].losses_counted = self.losses;
        }
        self.unseal(id, State::Open(client));
        self[id].contents = contents;
    }

    /// Takes back an open segment, of which `used` bytes are now written.
    pub fn seal(&mut self, id: SegmentId, used: u32) {
        if used == 0 {
            return self.release(id);
        }
        if used > self[id].used {
            self.seals += 1;
            self[id].sealed_at = self.seals;
            self[id].used = used;
        }
        self[id].state = State::Sealed;
        let (room, contents) = (self.size - self[id].used, self[id].contents);
        if room >= record::MIN_BYTES {
            self.partial[contents as usize].insert((room, id));
        }
    }

    pub fn unseal(&mut self, id: SegmentId, state: State) {
        let (room, contents) = (self.size - self[id].used, self[id].contents);
        self.partial[contents as usize].remove(&(room, id));
        self[id].state = state;
    }

    /// Frees a segment in which nobody holds an address.
    pub fn release(&mut self, id: SegmentId) {
        self[id] = Segment { pins: self[id].pins, ..Segment::free(self[id].generation) };
        self.free.push(id);
    }

    pub fn note_dead(&mut self, hint: DeadBytes) {
        let size = self.size;
        if let Some(segment) = self.get_mut(hint.segment)
            && segment.generation == hint.generation
            && segment.state != State::Free
        {
            segment.dead = segment.dead.saturating_add(hint.bytes).min(size);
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
        &mut self.table[id.index()]
    }
}
