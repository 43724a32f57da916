//! Frees cleaned segments once nobody can hold an address in them.
//!
//! One retirement is announced at a time. What is cleaned meanwhile makes up the next.

use std::mem::take;

use fabric::hooks::{Mistake, planted, reached};
use layouts::{Epoch, SegmentId, control::ToClient};

use super::{Node, members::Duty};

#[derive(Debug, Default)]
pub struct Retirements {
    /// The latest that was announced.
    pub epoch: Epoch,
    pub cleaned: Vec<SegmentId>,
    announced: Vec<SegmentId>,
    /// Acknowledged by all, but published by a stalled batch.
    pinned: Vec<SegmentId>,
}

impl Retirements {
    /// How many segments will be free within a lease or two.
    pub fn under_way(&self) -> usize {
        self.cleaned.len() + self.announced.len()
    }

    pub fn segments(&self) -> impl Iterator<Item = SegmentId> {
        self.cleaned.iter().chain(&self.announced).chain(&self.pinned).copied()
    }
}

impl Node {
    pub(super) fn retire(&mut self) {
        self.free_acknowledged();
        if self.retirements.announced.is_empty() && !self.retirements.cleaned.is_empty() {
            self.announce();
            self.free_acknowledged();
        }
    }

    fn announce(&mut self) {
        self.retirements.epoch.0 += 1;
        let (epoch, segments) = (self.retirements.epoch, take(&mut self.retirements.cleaned));
        segments.iter().for_each(|&id| self.segments[id].generation = epoch);
        let pages = segments.iter().any(|&id| self.segments[id].contents.is_pages());
        self.retirements.announced.clone_from(&segments);
        self.ask_everyone(Duty::Acknowledge, &ToClient::Retired { epoch, segments, pages });
        if planted(Mistake::ReuseUnacknowledged) {
            self.members.values_mut().for_each(|member| member.discharge(Duty::Acknowledge));
        }
    }

    fn free_acknowledged(&mut self) {
        let mut acknowledged = take(&mut self.retirements.pinned);
        if !self.retirements.announced.is_empty() && !self.anyone_owes(Duty::Acknowledge) {
            acknowledged.append(&mut self.retirements.announced);
        }
        for id in acknowledged {
            if self.segments[id].pins == 0 {
                self.segments.release(id);
            } else {
                reached("a stalled batch held back a retired segment");
                self.retirements.pinned.push(id);
            }
        }
    }
}
