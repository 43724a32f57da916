//! Decides when the store is full.
//!
//! A write must not fail as "full" while room is idle in a client's open segment, or is garbage that
//! no client has reported. So a request is refused only when no job, fence, recall or retirement is
//! under way, every client has answered a recall that began after the request, and no victim would
//! yield enough. Later writers wait behind the request, so those things come to an end.

use std::time::Duration;

use fabric::hooks::reached;
use layouts::{ClientId, control::Contents};

use super::{
    machine::Node,
    state::{LEFT_BY_WHOLE, Queue, Standing, Waiting, Want},
};

impl Node {
    /// Notes whether the large value whose turn it is could fit, if all known garbage were cleaned.
    /// If not, nothing is cleaned for it: that could take minutes, with every other writer waiting.
    pub(super) fn weigh_large_value(&mut self) {
        let Some(waiting) = self.allocator.next_in_turn() else { return };
        let Some([count, _]) = waiting.want.segments().filter(|_| !self.geometry.shape().evicts)
        else {
            return;
        };
        let needed = self.policy.reserve + count + LEFT_BY_WHOLE;
        let in_blocks = self.blocks.used / u64::from(self.geometry.blocks_per_segment());
        let could_fit = needed + in_blocks as usize + self.segments.least_for(|_| true)
            <= self.segments.all().len();
        waiting.could_fit = Some(could_fit);
    }

    /// Takes the next step for requests that too few segments are free for: a recall, then a job of
    /// last resort, then a refusal. Returns how soon to come back, if that depends on time alone.
    pub(super) fn relieve_shortage(&mut self) -> Option<Duration> {
        if !self.allocator.is_starved || self.allocator.is_crowded || self.memory_is_coming() {
            return None;
        }
        self.weigh_large_value();
        let next = self.allocator.queue(Queue::InTurn).front();
        let starved = self.allocator.queue(Queue::Urgent).iter().chain(next);
        let mut tried: Vec<_> =
            starved.filter(|it| self.allocator.has_tried_recall(it)).copied().collect();
        // Refusing a blocked cleaner makes it give its victim up, so that another victim can be tried.
        // Until then its client can take no job of last resort, so writers keep waiting.
        if !self.cleaners.is_empty() {
            tried.retain(|it| self.is_from_cleaner(it));
        }
        let Some(first) = tried.first() else { return self.recall_from_all() };
        if self.cleaners.is_empty() {
            if tried.iter().any(|it| self.assign_last_resort(it))
                || self.will_be_evictable(self.large.writers())
            {
                return None;
            } else if self.will_be_evictable(self.blocks.borrowers()) {
                // A writer reports its blocks only along with other messages.
                return self.recall_from_all();
            }
        }
        // A large write that fails frees its segments, so those in turn are refused after the urgent.
        let is_first = |it: &Waiting| (it.client, it.request) == (first.client, first.request);
        let refused = match first.queue {
            Queue::Urgent => self.allocator.extract(Queue::Urgent, is_first),
            _ => self.take_hopeless(first),
        };
        for waiting in refused {
            reached("a want was refused");
            self.refuse(&waiting);
        }
        Some(Duration::ZERO)
    }

    /// Takes the request whose turn it is, and those just behind it that need no less of the same.
    fn take_hopeless(&mut self, first: &Waiting) -> Vec<Waiting> {
        let needs_no_less = |it: &&Waiting| {
            first.want == Want::Room
                && it.want == Want::Room
                && it.request.contents == first.request.contents
                && it.request.bytes >= first.request.bytes
                && self.allocator.has_tried_recall(it)
        };
        let behind = self.allocator.queue(Queue::InTurn).iter().skip(1).take_while(needs_no_less);
        (0..=behind.count()).filter_map(|_| self.allocator.remove(Queue::InTurn, 0)).collect()
    }

    /// Whether one of these writers of large values does not wait for room to finish them.
    fn will_be_evictable(&self, mut writers: impl Iterator<Item = ClientId>) -> bool {
        let waits = |id| self.allocator.queue(Queue::Urgent).iter().any(|it| it.client == id);
        self.geometry.shape().evicts
            && writers.any(|id| self.members.contains_key(&id) && !waits(id))
    }

    /// Whether a retirement, recall, fence or job may yet free memory. The job of a cleaner that itself
    /// waits for a segment does not count, or the node would wait for ever.
    fn memory_is_coming(&self) -> bool {
        let urgent = self.allocator.queue(Queue::Urgent);
        let is_blocked =
            |id: ClientId| urgent.iter().any(|it| it.client == id && self.is_from_cleaner(it));
        self.retirements.under_way() > 0
            || self.retirements.is_announced()
            || !self.blocks.dead.is_empty()
            || !self.allocator.recalling.is_empty()
            || self.segments.holdings.count_of(Standing::Idle, &Contents::ALL) > 0
            || self.cleaners.iter().any(|&id| !is_blocked(id))
            || self.members.values().any(|it| it.is_leaving || !it.is_present() && !it.is_cut_off())
    }
}
