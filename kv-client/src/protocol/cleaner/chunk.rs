//! The part of a victim that the cleaner has read, and is working through.

use layouts::{
    Address, Epoch, Geometry, Stamp,
    record::{Found, unnamed_room},
    references::{Reference, Tick},
};

use crate::state::Uses;

#[derive(Debug)]
pub struct Chunk {
    /// Where the bytes were read from.
    pub start: Address,
    pub bytes: Vec<u8>,
    /// In a store that evicts: the reference bytes of its records, and where they were read from.
    pub references: Vec<u8>,
    pub references_start: Address,
    /// The store's time when they were read.
    pub tick: Option<Tick>,
    /// The victim's.
    generation: Epoch,
}

impl Chunk {
    pub fn new(generation: Epoch) -> Self {
        let (start, bytes, references, references_start, tick) = Default::default();
        Self { start, bytes, references, references_start, tick, generation }
    }

    #[inline(always)]
    pub fn stamp(&self, offset: u32, geometry: &Geometry) -> Stamp {
        geometry.stamp(self.start + offset, self.generation)
    }

    /// What starts at an offset, from which `left` bytes of the victim are written.
    #[inline(always)]
    pub fn record_at(&self, offset: u32, left: u32, geometry: &Geometry) -> Found<'_> {
        Found::at(&self.bytes[offset as usize..], left, self.stamp(offset, geometry))
    }

    /// The room of the record at such an offset, if its mark says that no slot names it.
    #[inline(always)]
    pub fn unnamed_at(&self, offset: u32, left: u32, geometry: &Geometry) -> Option<u32> {
        geometry.has_marks().then_some(())?;
        let room = unnamed_room(&self.bytes[offset as usize..], self.stamp(offset, geometry))?;
        (room <= left).then_some(room)
    }

    /// How the record at an offset, which takes this much room, has been used since it was written there.
    #[inline]
    pub fn uses(&self, offset: u32, room: u32, geometry: &Geometry) -> Uses {
        let reference = Reference::of(self.start + offset, self.generation, geometry);
        let index = reference.address.0.wrapping_sub(self.references_start.0) as usize;
        let bytes = self.references.get(index..).and_then(|it| it.first_chunk());
        Uses::of(reference, bytes.copied().unwrap_or_default(), room, self.tick)
    }
}
