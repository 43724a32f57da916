//! The segments that one lane is appending to.

use layouts::{
    Address, Epoch, Expiries, Geometry, Moment, Stamp, Version,
    control::{Contents, Grant, ToNode},
    record,
};

/// Memory set aside for one record, or for pages.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    pub address: Address,
    pub generation: Epoch,
    /// For a new record.
    pub version: Version,
}

impl Room {
    #[inline]
    pub fn stamp(&self, geometry: &Geometry) -> Stamp {
        geometry.stamp(self.address, self.generation)
    }
}

#[derive(Debug)]
struct Log {
    /// Its extent grows as the log does.
    grant: Grant,
    start: Address,
    generation: Epoch,
    expiries: Expiries,
}

#[derive(Debug)]
pub struct Logs {
    open: [Option<Log>; Contents::ALL.len()],
    /// They go back to the node once the call that may have written in them has ended.
    closed: Vec<Log>,
    size: u32,
}

impl Logs {
    pub fn new(geometry: &Geometry) -> Self {
        Self { open: Default::default(), closed: Vec::new(), size: geometry.segment_bytes() }
    }

    /// How many bytes are left for these contents.
    #[inline]
    pub fn room(&self, contents: Contents) -> u32 {
        self.open[contents as usize].as_ref().map_or(0, |log| self.size - log.grant.extent.used)
    }

    #[inline]
    pub fn allocate(&mut self, contents: Contents, bytes: u32) -> Option<Room> {
        let log = self.open[contents as usize].as_mut()?;
        let offset = log.grant.extent.used;
        log.grant.extent.used = Some(offset + bytes).filter(|&end| end <= self.size)?;
        let version = log.grant.first_version.wrapping_add((offset / record::MIN_BYTES).into());
        Some(Room {
            address: log.start + offset,
            generation: log.generation,
            version: version.into(),
        })
    }

    /// Counts the record that was last allocated as one that expires.
    pub fn note_expiry(&mut self, contents: Contents, expiry: Moment, bytes: u32, now: Moment) {
        if let Some(log) = &mut self.open[contents as usize] {
            log.expiries.add(expiry, bytes, now);
        }
    }

    pub fn open(&mut self, grant: Grant, start: Address, generation: Epoch) {
        self.close(grant.extent.contents);
        self.open[grant.extent.contents as usize] =
            Some(Log { grant, start, generation, expiries: Expiries::default() });
    }

    pub fn close(&mut self, contents: Contents) {
        self.closed.extend(self.open[contents as usize].take());
    }

    /// The messages that give the closed ones back.
    pub fn returns(&mut self) -> impl Iterator<Item = ToNode> {
        self.closed.drain(..).map(|log| give_back(log.grant, log.expiries))
    }
}

pub fn give_back(grant: Grant, expiries: Expiries) -> ToNode {
    ToNode::Return { segment: grant.extent.segment, used: grant.extent.used, expiries }
}
