//! What one lane has to tell the node about memory that has died or been freed.
//!
//! The node acts on a report at once, and may free the memory. So a report waits here until the
//! pinned section ends, when none of the lane's verbs can still touch that memory.

use layouts::{
    Geometry, Run, Version,
    control::{BlockFate, DeadBytes, Fate, ToNode},
};

use super::garbage::GarbageCounts;
use crate::state::blocks::report_blocks;

/// How soon the node must hear of something that a lane holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    #[default]
    Nothing,
    /// It goes to the session's outbox when the pinned section ends, and leaves with later messages.
    Queue,
    /// The outbox is then sent at once.
    Send,
}

/// How much of a lane's garbage counts to send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendGarbage {
    /// None, unless they add up to enough to be worth a message.
    IfDue,
    All,
}

#[derive(Debug)]
pub struct Reports {
    garbage: GarbageCounts,
    notices: Vec<ToNode>,
    /// Victims that the cleaner has emptied. Each message of these has the node retire segments and
    /// every client acknowledge, so they wait for the end of their job, or until memory is short.
    cleaned: Vec<ToNode>,
    pub(super) urgency: Urgency,
}

impl Reports {
    pub fn new(geometry: &Geometry) -> Self {
        let (notices, cleaned, urgency) = Default::default();
        Self { garbage: GarbageCounts::new(geometry), notices, cleaned, urgency }
    }

    #[inline]
    pub(super) fn add_garbage(&mut self, count: DeadBytes) {
        self.garbage.add(count);
        if self.garbage.is_due() {
            self.urgency = self.urgency.max(Urgency::Queue);
        }
    }

    /// Reports what has become of a large value.
    pub fn add_fate(&mut self, version: Version, fate: Fate) {
        self.notices.push(ToNode::Large(version, fate));
        self.urgency = Urgency::Send;
    }

    /// Reports what has become of blocks that were lent. Those that are not in use are of use to others.
    pub fn add_blocks<'a>(&mut self, runs: impl IntoIterator<Item = &'a Run>, fate: BlockFate) {
        report_blocks(runs, fate, &mut self.notices);
        let is_urgent = matches!(fate, BlockFate::Unused | BlockFate::InDoubt);
        self.urgency = self.urgency.max(if is_urgent { Urgency::Send } else { Urgency::Queue });
    }

    /// Has the session's messages sent when the section ends.
    pub fn hurry(&mut self) {
        self.urgency = Urgency::Send;
    }

    /// Reports that something has died uncounted, so that the node takes a census before it is full.
    pub fn add_uncounted_garbage(&mut self) {
        self.notices.push(ToNode::HintsLost);
        self.urgency = self.urgency.max(Urgency::Queue);
    }

    /// Reports what has become of a victim.
    pub fn add_to_cleaned(&mut self, message: ToNode) {
        self.cleaned.push(message);
    }

    pub fn send_cleaned(&mut self, outbox: &mut Vec<ToNode>) {
        outbox.append(&mut self.cleaned);
    }

    pub(super) fn send_notices(&mut self, outbox: &mut Vec<ToNode>) {
        outbox.append(&mut self.notices);
    }

    pub(super) fn is_garbage_due(&self) -> bool {
        self.garbage.is_due()
    }

    pub(super) fn send_garbage(&mut self, outbox: &mut Vec<ToNode>) {
        outbox.extend(self.garbage.take().map(ToNode::Dead));
    }
}
