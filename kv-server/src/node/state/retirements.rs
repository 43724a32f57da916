//! The segments between their cleaning and their reuse.

use layouts::{Epoch, SegmentId};

use super::Lot;

#[derive(Debug, Default)]
pub struct Retirements {
    /// The latest that was announced.
    pub epoch: Epoch,
    pub cleaned: Vec<SegmentId>,
    pub announced: Vec<SegmentId>,
    /// Acknowledged by all, but published by a stalled batch.
    pub pinned: Vec<SegmentId>,
    /// The same two for blocks.
    pub announced_blocks: Vec<Lot>,
    pub pinned_blocks: Vec<Lot>,
}

impl Retirements {
    /// How many segments will be free within a lease or two.
    pub fn under_way(&self) -> usize {
        self.cleaned.len() + self.announced.len()
    }

    /// Whether clients have been asked to acknowledge one.
    pub fn is_announced(&self) -> bool {
        !self.announced.is_empty() || !self.announced_blocks.is_empty()
    }

    pub fn segments(&self) -> impl Iterator<Item = SegmentId> {
        self.cleaned.iter().chain(&self.announced).chain(&self.pinned).copied()
    }
}
