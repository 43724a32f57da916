//! The segments that one lane appends to: a bump allocator for each kind of contents.
//!
//! No other lane writes in them, so allocating takes no verb and no lock.

use std::sync::Arc;

use layouts::{
    Address, Epoch, Expiries, Geometry, Moment, Stamp, Version,
    control::{Contents, Grant, ToNode},
    index::KeyHash,
    record,
};

use super::reports::Urgency;
use crate::state::{
    allocator::return_segment,
    session::{Control, Session},
};

/// Memory for one record, or for new pages.
#[derive(Clone, Copy, Debug)]
pub struct Allocation {
    pub address: Address,
    pub generation: Epoch,
    /// For a new record.
    pub version: Version,
}

impl Allocation {
    #[inline]
    pub fn stamp(&self, geometry: &Geometry) -> Stamp {
        geometry.stamp(self.address, self.generation)
    }
}

#[derive(Debug)]
struct Segment {
    /// Its extent grows with each allocation.
    grant: Grant,
    start: Address,
    generation: Epoch,
    expiries: Expiries,
}

#[derive(Debug)]
pub struct OpenSegments {
    session: Arc<Session>,
    open: [Option<Segment>; Contents::ALL.len()],
    /// The node may have a returned segment cleaned at once, and the cleaner would miss a record
    /// whose CAS is still in flight. So a closed segment stays here until the pinned section ends.
    closed: Vec<Segment>,
    segment_bytes: u32,
    pub(super) urgency: Urgency,
}

impl OpenSegments {
    pub fn new(session: Arc<Session>) -> Self {
        let (open, closed, urgency) = Default::default();
        Self { segment_bytes: session.geometry.segment_bytes(), session, open, closed, urgency }
    }

    /// Allocates, if the session has the memory in hand. It never waits.
    #[inline]
    pub fn allocate(&mut self, contents: Contents, bytes: u32) -> Option<Allocation> {
        self.bump(contents, bytes)
            .or_else(|| self.reserve(contents, bytes).then(|| self.bump(contents, bytes))?)
    }

    #[inline]
    fn bump(&mut self, contents: Contents, bytes: u32) -> Option<Allocation> {
        let segment = self.open[contents as usize].as_mut()?;
        let offset = segment.grant.extent.used;
        segment.grant.extent.used =
            Some(offset + bytes).filter(|&end| end <= self.segment_bytes)?;
        let version = segment.grant.first_version.wrapping_add((offset / record::MIN_BYTES).into());
        Some(Allocation {
            address: segment.start + offset,
            generation: segment.generation,
            version: version.into(),
        })
    }

    /// Makes sure that [`Self::allocate`] will succeed, if it can without waiting.
    pub fn reserve(&mut self, contents: Contents, bytes: u32) -> bool {
        let is_short = self.free_bytes(contents) < bytes;
        if is_short {
            // With no spare the open segment stays. It may have been granted for an earlier call of the
            // window that has yet to use it, and that call would ask again for ever.
            let spare = self.session.control().allocator.take_spare(contents, bytes);
            let Some(grant) = spare else { return false };
            self.close_full(contents);
            self.open(grant);
        }
        // Pages fill a segment slowly, so their next segment is asked for late.
        let is_due = match contents.is_pages() {
            true => self.free_bytes(contents) < self.segment_bytes / 4,
            false => is_short,
        };
        if is_due {
            self.request_spares(contents);
        }
        true
    }

    fn free_bytes(&self, contents: Contents) -> u32 {
        let segment = self.open[contents as usize].as_ref();
        segment.map_or(0, |it| self.segment_bytes - it.grant.extent.used)
    }

    /// Counts the record that was last allocated as one that expires.
    pub(super) fn note_expiry(
        &mut self,
        contents: Contents,
        expiry: Moment,
        bytes: u32,
        now: Moment,
    ) {
        if let Some(segment) = &mut self.open[contents as usize] {
            segment.expiries.add(expiry, bytes, now);
        }
    }

    /// Appends to this segment from now on.
    pub fn open(&mut self, grant: Grant) {
        let id = grant.extent.segment;
        self.close(grant.extent.contents);
        self.open[grant.extent.contents as usize] = Some(Segment {
            grant,
            start: self.session.geometry.segment_start(id),
            generation: self.session.epochs.generation(id),
            expiries: Expiries::default(),
        });
    }

    fn close(&mut self, contents: Contents) {
        self.closed.extend(self.open[contents as usize].take());
        self.urgency = self.urgency.max(Urgency::Queue);
    }

    /// Closes a segment that has too little room left.
    fn close_full(&mut self, contents: Contents) {
        if contents == Contents::Records && self.open[contents as usize].is_some() {
            self.session.control().allocator.note_filled();
        }
        self.close(contents);
    }

    pub fn close_all(&mut self) {
        Contents::ALL.into_iter().for_each(|contents| self.close(contents));
    }

    pub(super) fn return_closed(&mut self, outbox: &mut Vec<ToNode>) {
        outbox.extend(self.closed.drain(..).map(|it| return_segment(it.grant, it.expiries)));
    }

    /// Asks for a segment that the lane will wait for, and for the spares that it is likely to need next.
    pub(super) fn request(&mut self, contents: Contents, bytes: u32) -> u64 {
        // The node can put the rest of the open segment to use.
        self.close_full(contents);
        let session = self.session.clone();
        self.return_closed(&mut session.control().outbox);
        let number = {
            let Control { allocator, outbox, .. } = &mut *self.session.control();
            allocator.request(contents, bytes, outbox)
        };
        if contents == Contents::Records {
            self.request_spares(Contents::Records);
            if self.free_bytes(Contents::Pages) == 0 {
                self.request_spares(Contents::Pages);
            }
        }
        self.urgency = Urgency::Send;
        number
    }

    pub(super) fn request_whole(&mut self, hash: KeyHash, count: u32) -> u64 {
        self.urgency = Urgency::Send;
        let Control { allocator, outbox, .. } = &mut *self.session.control();
        allocator.request_whole(hash, count, outbox)
    }

    /// Asks for so many spares for records with this much room, which a window is about to fill.
    pub fn request_ahead(&mut self, count: usize, bytes: u32) {
        let Control { allocator, outbox, .. } = &mut *self.session.control();
        if allocator.top_up(Contents::Records, count, bytes, outbox) {
            self.urgency = Urgency::Send;
        }
    }

    /// Asks for one if the lane has no segment for records, so that it comes while the lane waits for more.
    pub fn request_unless_open(&mut self) {
        if self.free_bytes(Contents::Records) == 0 {
            self.request_ahead(1, self.segment_bytes / 4);
        }
    }

    fn request_spares(&mut self, contents: Contents) {
        let Control { allocator, outbox, .. } = &mut *self.session.control();
        if allocator.request_spares(contents, outbox) {
            let urgency = if contents.is_moved() { Urgency::Queue } else { Urgency::Send };
            self.urgency = self.urgency.max(urgency);
        }
    }
}
