//! Keeps the node's segment table in the region, and opens it again after a restart.
//!
//! The node commits before it acts, so whatever a client has been told is in the table. The clients
//! of earlier nodes are then one client that has crashed, and that held every open segment.

use std::time::Duration;

use fabric::{
    FenceEvent, Region,
    hooks::{Mistake, planted, reached},
};
use layouts::{
    Address, ClientId, Epoch, Geometry, Moment, SegmentId,
    region::{Entry, NEXT_VERSION_ADDRESS, TIME_ADDRESS, Use},
};

use super::{
    machine::Node,
    state::{Assignment, Member, State},
};

/// A segment table that no node can have written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("entry {} of its segment table is damaged", .0.0)]
pub struct DamagedTable(SegmentId);

/// The entries of a region's table, in order.
pub fn entries(
    region: &Region,
    geometry: Geometry,
) -> impl Iterator<Item = Result<Entry, DamagedTable>> {
    (0..geometry.segments()).map(SegmentId).map(move |id| {
        let mut bytes = [0; Entry::BYTES];
        region.read(geometry.entry_address(id), &mut bytes).expect("the table lies in its region");
        Entry::parse(&bytes, &geometry).ok_or(DamagedTable(id))
    })
}

fn header_word(region: &Region, address: Address) -> u64 {
    let mut bytes = [0; 8];
    region.read(address, &mut bytes).expect("a region has a header");
    u64::from_le_bytes(bytes)
}

impl Node {
    /// With the header's version and time, and an empty segment table.
    fn from_header(
        region: &Region,
        geometry: Geometry,
        lease: Duration,
        least_version: u64,
    ) -> Self {
        let next_version = header_word(region, NEXT_VERSION_ADDRESS);
        let kept = if planted(Mistake::RepeatVersions) { 0 } else { next_version };
        let mut node = Self::new(geometry, lease, least_version.max(kept));
        (node.time, node.flushes) = (Moment(header_word(region, TIME_ADDRESS)), region.flushes());
        node
    }

    /// A node that gives its figures while a snapshot is laid out in its region. It must admit no
    /// client, and then never writes the segment table.
    pub fn placeholder(
        region: &Region,
        geometry: Geometry,
        lease: Duration,
        least_version: u64,
    ) -> Self {
        let mut node = Self::from_header(region, geometry, lease, least_version);
        for id in (0..geometry.segments()).map(SegmentId) {
            node.segments.recover(id, Entry::free(Epoch(0)), node.time);
        }
        node
    }

    /// No write has had a version from this up.
    pub fn next_version(&self) -> u64 {
        self.allocator.next_version
    }

    /// The node of a store, new or old. Every earlier client must be fenced, but for stalled
    /// batches that have `pinned` these segments. Versions start no lower than `least_version`.
    pub fn open(
        region: &Region,
        geometry: Geometry,
        lease: Duration,
        least_version: u64,
        pinned: Vec<SegmentId>,
    ) -> Result<Self, DamagedTable> {
        let mut node = Self::from_header(region, geometry, lease, least_version);
        let (mut earlier, mut divided) = (Member::gone(), Vec::new());
        for (id, entry) in (0..).map(SegmentId).zip(entries(region, geometry)) {
            let mut entry = entry?;
            node.retirements.epoch = node.retirements.epoch.max(entry.generation);
            match entry.usage {
                Use::Open if planted(Mistake::LeaveOpenUnmeasured) => entry.usage = Use::Sealed,
                Use::Open => _ = earlier.open.insert(id),
                Use::Retired => node.retirements.cleaned.push(id),
                Use::Whole(owner) => node.large.recover(id, owner, entry.sealed_at),
                Use::Blocks { is_settled } => divided.push((id, is_settled)),
                Use::Free | Use::Sealed => {}
            }
            node.segments.recover(id, entry, node.time);
        }
        if header_word(region, NEXT_VERSION_ADDRESS) != 0 {
            reached("a node opened an old store");
            node.segments.losses += 1;
        }
        node.large.suspect_all();
        for (id, is_settled) in divided {
            node.blocks.recover(id, is_settled, &mut node.segments);
        }
        node.members.insert(ClientId::EARLIER, earlier);
        node.fence_progressed(FenceEvent::Fenced { client: ClientId::EARLIER, pinned }, region);
        Ok(node)
    }

    /// Has what has changed stored, before any action is carried out. Each write must be as durable
    /// as the store before the next begins, and the node may die at any.
    pub fn commit(&mut self, write: &mut impl FnMut(Address, &[u8])) {
        write(NEXT_VERSION_ADDRESS, &self.allocator.next_version.to_le_bytes());
        write(TIME_ADDRESS, &self.time.0.to_le_bytes());
        while let Some(id) = self.segments.next_changed() {
            let mut entry = self.segments.entry(id);
            if let State::Cleaning(client) = self.segments[id].state {
                entry.is_interrupted |=
                    matches!(self.job_of(client), Some(Assignment::Clean(it, _)) if it[0] == id);
            }
            entry.write(self.geometry.entry_address(id), write);
        }
    }
}
