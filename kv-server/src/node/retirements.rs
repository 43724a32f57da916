//! Frees cleaned segments and dead blocks once nobody can hold an address in them.
//!
//! One retirement is announced at a time. What is cleaned meanwhile makes up the next.

use std::mem::take;

use fabric::{
    hooks::{Mistake, planted, reached},
    invariant,
};
use layouts::{SegmentId, control::ToClient};

use super::{machine::Node, state::Duty};

impl Node {
    pub(super) fn retire(&mut self) {
        self.free_acknowledged();
        for lot in self
            .blocks
            .dead
            .extract_if(.., |_| planted(Mistake::ReuseBlocksUnretired))
            .collect::<Vec<_>>()
        {
            self.blocks.release(lot, &mut self.segments);
        }
        let has_any = !self.retirements.cleaned.is_empty() || !self.blocks.dead.is_empty();
        if has_any && !self.retirements.is_announced() {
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
        self.retirements.announced_blocks = take(&mut self.blocks.dead);
        self.ask_everyone(Duty::Acknowledge, &ToClient::Retired { epoch, segments, pages });
        if planted(Mistake::ReuseUnacknowledged) {
            self.members.values_mut().for_each(|member| member.discharge(Duty::Acknowledge));
        }
    }

    fn free_acknowledged(&mut self) {
        let mut acknowledged = take(&mut self.retirements.pinned);
        let mut blocks = take(&mut self.retirements.pinned_blocks);
        if self.retirements.is_announced() && !self.anyone_owes(Duty::Acknowledge) {
            acknowledged.append(&mut self.retirements.announced);
            blocks.append(&mut self.retirements.announced_blocks);
        }
        for lot in blocks {
            match self.segments[lot.0].pins {
                0 => self.blocks.release(lot, &mut self.segments),
                _ => self.retirements.pinned_blocks.push(lot),
            }
        }
        for id in acknowledged {
            if self.segments[id].pins == 0 {
                self.check_unreachable(id);
                self.segments.release(id);
            } else {
                reached("a stalled batch held back a retired segment");
                self.retirements.pinned.push(id);
            }
        }
    }

    /// I4, checked from the members' epochs and the hazard pointers themselves, and not from the
    /// duties and counts by which `free_acknowledged` decides.
    fn check_unreachable(&self, id: SegmentId) {
        let retired_at = self.segments[id].generation;
        invariant!(
            self.members.values().all(|it| it.acknowledged >= retired_at || it.is_cut_off())
                || planted(Mistake::ReuseUnacknowledged),
            "I4: {id:?} is freed before every member has acknowledged {retired_at:?}"
        );
        invariant!(
            self.stalled.values().all(|client| !client.pinned.contains(&id)),
            "I4: {id:?} is freed while a hazard pointer holds it"
        );
    }
}
