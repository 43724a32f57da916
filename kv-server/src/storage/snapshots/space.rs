//! The segments of a store that is being laid out.

use fabric::Region;
use layouts::{
    Address, Epoch, Geometry, SegmentId, Stamp,
    control::Contents,
    region::{Entry, Use},
};

/// The store has no room for all of a snapshot.
#[derive(Clone, Copy, Debug)]
pub struct Full;

/// Hands out a region's segments in order, and keeps their table.
pub struct Space<'a> {
    region: &'a Region,
    pub geometry: Geometry,
    /// Later than any that the region has had, so that nothing left in it passes a checksum.
    generation: Epoch,
    taken: Vec<Entry>,
    most_segments: usize,
}

impl<'a> Space<'a> {
    pub fn new(
        region: &'a Region,
        geometry: Geometry,
        generation: Epoch,
        most_segments: usize,
    ) -> Self {
        Self { region, geometry, generation, taken: Vec::new(), most_segments }
    }

    pub fn read(&self, address: Address, out: &mut [u8]) {
        self.region.read(address, out).expect("the geometry fits the region");
    }

    pub fn write(&self, address: Address, bytes: &[u8]) {
        self.region.write(address, bytes).expect("the geometry fits the region");
    }

    pub fn stamp(&self, address: Address) -> Stamp {
        self.geometry.stamp(address, self.generation)
    }

    /// Takes the next segment, with nothing used.
    pub fn take(&mut self, contents: Contents) -> Result<SegmentId, Full> {
        let id = (self.taken.len() < self.most_segments).then_some(self.taken.len()).ok_or(Full)?;
        let (usage, sealed_at) = (Use::Sealed, id as u64 + 1);
        self.taken.push(Entry { usage, contents, sealed_at, ..Entry::free(self.generation) });
        Ok(SegmentId(id as u32))
    }

    /// Takes the next segment for blocks. The node finds out which of those are in use.
    pub fn take_for_blocks(&mut self) -> Result<SegmentId, Full> {
        let id = self.take(Contents::Records)?;
        self.entry(id).usage = Use::Blocks { is_settled: true };
        Ok(id)
    }

    pub fn entry(&mut self, segment: SegmentId) -> &mut Entry {
        &mut self.taken[segment.index()]
    }

    /// Sets the next bytes of a segment aside, if it has that many.
    pub fn append(&mut self, segment: SegmentId, bytes: u32) -> Option<Address> {
        let (size, used) = (self.geometry.segment_bytes(), self.entry(segment).used);
        self.entry(segment).used = Some(used + bytes).filter(|&it| it <= size)?;
        Some(self.geometry.segment_start(segment) + used)
    }

    /// Writes the whole segment table.
    pub fn write_table(&self) {
        let free = Entry::free(self.generation);
        for id in (0..self.geometry.segments()).map(SegmentId) {
            let entry = self.taken.get(id.index()).unwrap_or(&free);
            entry.write(self.geometry.entry_address(id), &mut |at, bytes| self.write(at, bytes));
        }
    }
}
