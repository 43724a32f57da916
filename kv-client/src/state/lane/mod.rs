//! What one lane remembers.

mod cached;
mod clock;
mod garbage;
mod habits;
mod large;
mod marks;
mod references;
mod reports;
mod segments;
mod view;

use std::sync::Arc;

use fabric::invariant;
use layouts::{
    Address, Geometry, Moment,
    control::{Contents, DeadBytes},
    record,
};

pub use self::{
    cached::Guess,
    references::Uses,
    reports::{Reports, SendGarbage},
    segments::Allocation,
};
use self::{
    clock::SectionClock, habits::Habits, marks::Marks, references::References, reports::Urgency,
    segments::OpenSegments, view::View,
};
use super::{epoch::EpochSlot, session::Session};

/// The parts of a lane's state, as a state machine gets them. Only a pinned section hands this out,
/// so an address that is learned or checked through it is safe to use until the section ends.
#[derive(Debug)]
pub struct Context {
    pub session: Arc<Session>,
    pub geometry: Geometry,
    pub view: View,
    pub clock: SectionClock,
    pub segments: OpenSegments,
    pub reports: Reports,
    pub references: References,
    pub marks: Marks,
    pub habits: Habits,
    uses_caches: bool,
    /// How many lookups have lacked a copy since the lane last fetched a page.
    misses: u32,
    /// How much to read of a record beyond its header and key, for the fields that it may have
    /// between them. On a mapping more bytes cost a cache line and a second read costs little, so
    /// there it is nothing until a record has had such fields.
    pub head_slack: usize,
    /// Whether every lookup finds its key's slot even if the key is deleted. A cluster needs that of
    /// its replicas, to swap the slot later.
    pub finds_deleted_slots: bool,
    slot: Arc<EpochSlot>,
    recalls_obeyed: u64,
}

impl Context {
    pub fn new(session: Arc<Session>, is_mapped: bool) -> Self {
        let slot = session.add_lane();
        Self {
            geometry: session.geometry,
            view: View::new(session.clone(), slot.clone()),
            clock: SectionClock::new(session.clone()),
            segments: OpenSegments::new(session.clone()),
            reports: Reports::new(&session.geometry),
            references: References::new(session.clone()),
            marks: Marks::new(session.clone()),
            habits: Habits::default(),
            uses_caches: !is_mapped && session.caches.is_some(),
            misses: 0,
            head_slack: if is_mapped { 0 } else { record::OPTIONAL_BYTES },
            finds_deleted_slots: session.is_replica,
            recalls_obeyed: slot.recalls_obeyed(),
            slot,
            session,
        }
    }

    /// Counts bytes that no slot will name again. If their segment has been retired since the section
    /// began, the count would be charged to the segment's next use, and is dropped.
    #[inline]
    pub fn note_garbage(&mut self, address: Address, bytes: u32) {
        let Some(segment) = self.geometry.segment_of(address) else { return };
        let generation = self.session.epochs.generation(segment);
        if generation <= self.view.epoch() {
            self.reports.add_garbage(DeadBytes { segment, generation, bytes });
        }
    }

    /// Allocates a record that has this expiry, if the session has the memory in hand.
    #[inline(always)]
    pub fn allocate_record(
        &mut self,
        contents: Contents,
        bytes: u32,
        expiry: Moment,
    ) -> Option<Allocation> {
        let allocation = self.segments.allocate(contents, bytes)?;
        if expiry != Moment::NEVER {
            self.segments.note_expiry(contents, expiry, bytes, self.clock.now());
        }
        Some(allocation)
    }

    /// Asks the node for a segment that the lane will wait for. Returns the request's number.
    ///
    /// The lane's garbage counts and cleaned victims go first. Without them the node would see
    /// nothing to clean or to retire, and could answer "full".
    pub fn request_segment(&mut self, contents: Contents, bytes: u32) -> u64 {
        self.reports.send_garbage(&mut self.session.control().outbox);
        self.reports.send_cleaned(&mut self.session.control().outbox);
        self.segments.request(contents, bytes)
    }

    /// Whether the node has recalled its segments since this lane last gave them back.
    #[inline]
    pub fn is_recalled(&self) -> bool {
        self.session.recalls() != self.recalls_obeyed
    }

    #[inline]
    pub fn has_handover(&self) -> bool {
        self.segments.urgency != Urgency::Nothing
            || self.reports.urgency != Urgency::Nothing
            || self.is_recalled()
    }

    /// Moves closed segments and reports to the session's outbox, and after a recall all that the
    /// lane holds. Says whether the outbox should be sent now.
    pub fn hand_over(&mut self, garbage: SendGarbage) -> bool {
        invariant!(
            !self.view.is_pinned(),
            "a segment is sealed only once its writes have completed"
        );
        let recalls = self.session.recalls();
        let is_recalled = recalls != self.recalls_obeyed;
        if is_recalled {
            self.segments.close_all();
        }
        let outbox = &mut self.session.control().outbox;
        self.reports.send_notices(outbox);
        self.segments.return_closed(outbox);
        if garbage == SendGarbage::All || is_recalled || self.reports.is_garbage_due() {
            self.reports.send_garbage(outbox);
        }
        self.recalls_obeyed = recalls;
        self.slot.set_recalls_obeyed(recalls);
        let parts = [&mut self.segments.urgency, &mut self.reports.urgency];
        parts.map(std::mem::take).contains(&Urgency::Send) || is_recalled
    }
}
