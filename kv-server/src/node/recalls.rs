//! Takes open segments back from clients, so that their room serves others.
//!
//! A recall takes all that one client holds, and costs that client a trip to the node at its next
//! write. So the node recalls only when it needs the room, and only from as many clients as it must:
//!
//! - for writers that wait because too many segments are open, from those whose turns ended first;
//! - when too few segments are free, from those whose segments are idle;
//! - before it evicts, from all of those;
//! - before it answers "full", from every client, because any may have garbage to report.

use std::{
    mem::{replace, take},
    time::Duration,
};

use fabric::hooks::{Mistake, planted, reached};
use layouts::{
    ClientId,
    control::{Contents, ToClient},
};

use super::{
    machine::Node,
    state::{Activity, Duty, Holding, Standing},
};

/// How long a client keeps a segment for which others wait. One that pauses between its writes would
/// do little more in a longer turn.
const SHORT_TURN: Duration = Duration::from_millis(1);
/// A client that writes without a pause gets this many short turns in one.
const TURNS_IF_CONSTANT: u32 = 8;
/// A segment is idle once it has been held for so long after its turn.
const IDLE_AFTER: Duration = Duration::from_millis(250);
/// A recall from every client wakes them all, so the pause between two grows with their number.
const RECALL_PAUSE_PER_CLIENT: Duration = Duration::from_micros(200);

impl Node {
    fn short_turn(&self) -> Duration {
        SHORT_TURN.min(self.lease / 128)
    }

    fn idle_after(&self) -> Duration {
        IDLE_AFTER.min(self.lease / 8)
    }

    /// How much a client that asks for these contents now is likely to write.
    pub(super) fn activity(&self, client: ClientId, contents: Contents) -> Activity {
        let member = &self.members[&client];
        match member.wrote_at.map(|it| self.now - it) {
            _ if contents.is_moved() && member.job.is_some() => Activity::Constant,
            Some(pause) if pause < self.short_turn() => Activity::Constant,
            Some(pause) if pause < self.idle_after() => Activity::Regular,
            _ => Activity::Rare,
        }
    }

    pub(super) fn begin_turn(
        &self,
        client: ClientId,
        contents: Contents,
        activity: Activity,
    ) -> Holding {
        let (standing, turns) = match activity {
            Activity::Rare => (Standing::Idle, 1),
            Activity::Regular => (Standing::Busy, 1),
            Activity::Constant => (Standing::Busy, TURNS_IF_CONSTANT),
        };
        Holding { client, contents, standing, turn_ends: self.now + self.short_turn() * turns }
    }

    /// Notes which recalls have ended, and which segments have become idle.
    pub(super) fn review_holdings(&mut self) {
        self.segments.holdings.idle_before(self.now.saturating_sub(self.idle_after()));
        let mut recalling = take(&mut self.allocator.recalling);
        let owes = |id: &ClientId| self.members.get(id).is_some_and(|it| it.owes(Duty::Recall));
        let ended: Vec<_> = recalling.extract_if(.., |client, _| !owes(client)).collect();
        for (client, id) in
            ended.iter().flat_map(|(client, all)| all.iter().map(|&id| (*client, id)))
        {
            let is_kept = |it: &Holding| it.client == client && it.standing == Standing::Recalled;
            let Some(Holding { contents, .. }) = self.segments.holdings.get(id).filter(is_kept)
            else {
                continue;
            };
            // A lane that had not yet taken its grant keeps it. A stalled batch keeps one for good.
            if self.members.get(&client).is_some_and(|it| it.open.contains(&id)) {
                reached("a grant outlasted a recall");
                let holding = self.begin_turn(client, contents, self.activity(client, contents));
                self.segments.holdings.set(id, holding);
            } else {
                self.segments.holdings.remove(id);
            }
        }
        if recalling.is_empty() {
            self.allocator.recalls_done = self.allocator.recalls_started;
        }
        self.allocator.recalling = recalling;
    }

    /// How many open segments the node can have back in place of evicting.
    pub(super) fn reclaimable(&self) -> usize {
        let holdings = &self.segments.holdings;
        let idle = holdings.count() - holdings.count_of(Standing::Busy, &Contents::ALL);
        let surplus = holdings.count().saturating_sub(self.policy.open_limit);
        if planted(Mistake::EvictBeforeRecall) { 0 } else { idle.max(surplus) }
    }

    /// Recalls for the writers that wait, and for those that soon would. Returns how soon a turn ends
    /// that they wait for.
    pub(super) fn recall_for_writers(&mut self) -> Option<Duration> {
        let mut sleeps = Vec::new();
        if self.allocator.is_crowded {
            reached("writers took turns");
            for contents in Contents::ALL {
                let wanted = self.allocator.requests_for(contents);
                sleeps.extend(self.recall_first(Standing::Idle, &[contents], wanted));
                sleeps.extend(self.recall_first(Standing::Busy, &[contents], wanted));
            }
        }
        if self.allocator.is_starved {
            let waiters = Contents::ALL.map(|it| self.allocator.requests_for(it));
            sleeps.extend(self.recall_idle(self.shortfall().max(waiters.iter().sum()).max(1)));
            // The segments beyond the limit were counted on, and may be slow to fill.
            let surplus = self.segments.holdings.count().saturating_sub(self.policy.open_limit);
            let wanted = surplus.min(self.shortfall());
            sleeps.extend(self.recall_first(Standing::Busy, &Contents::ALL, wanted));
        } else if self.policy.recent_segments > 0 {
            self.recall_idle(self.shortfall());
        }
        sleeps.into_iter().min()
    }

    pub(super) fn recall_idle(&mut self, wanted: usize) -> Option<Duration> {
        self.recall_first(Standing::Idle, &Contents::ALL, wanted)
    }

    /// Recalls the segments whose turns ended first, until so many of these kinds are on their way
    /// back. If that takes one whose turn has not ended, returns how soon it will.
    fn recall_first(
        &mut self,
        standing: Standing,
        kinds: &[Contents],
        wanted: usize,
    ) -> Option<Duration> {
        while self.segments.holdings.count_of(Standing::Recalled, kinds) < wanted {
            let (id, holding) = self.segments.holdings.first(standing, kinds)?;
            if holding.turn_ends > self.now {
                return Some(holding.turn_ends - self.now);
            }
            match self.members.get(&holding.client).is_some_and(|it| it.open.contains(&id)) {
                true => self.recall_from(holding.client),
                false => self.segments.holdings.remove(id),
            }
        }
        None
    }

    /// Recalls from every client that may write. If it is too soon for that, returns by how much.
    pub(super) fn recall_from_all(&mut self) -> Option<Duration> {
        if self.now < self.allocator.next_recall {
            return Some(self.allocator.next_recall - self.now);
        }
        reached("segments were recalled");
        let mut writers = Vec::new();
        for (&client, member) in self.members.iter_mut().filter(|(_, it)| !it.only_reads) {
            writers.push(client);
            // A suspended client cannot report its garbage, so a census must find that. It makes no
            // more, and a second count would start a second census, and so on for ever.
            if let Some(suspension) = &mut member.suspension {
                self.segments.losses += u64::from(!replace(&mut suspension.is_counted, true));
            }
        }
        self.allocator.next_recall = self.now + RECALL_PAUSE_PER_CLIENT * writers.len() as u32;
        self.allocator.recalls_started += 1;
        self.allocator.most_given = 0;
        writers.into_iter().for_each(|client| self.recall_from(client));
        None
    }

    /// A client answers all the recalls that it has had with one message, so it gets one at a time.
    fn recall_from(&mut self, client: ClientId) {
        self.ask(client, Duty::Recall, &ToClient::Recall);
        let Some(member) = self.members.get(&client) else { return };
        let recalled = self.allocator.recalling.entry(client).or_default();
        for &id in &member.open {
            let holding = self.segments.holdings.get(id);
            if let Some(holding) = holding.filter(|it| it.standing != Standing::Recalled) {
                self.segments.holdings.set(id, Holding { standing: Standing::Recalled, ..holding });
                recalled.push(id);
            }
        }
    }
}
