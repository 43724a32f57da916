//! Suspends a client that is late while others wait for memory, and resumes it (I4).
//!
//! A suspension takes what a fence takes: the client's access, its open segments, its job and its
//! requests. So nobody need wait for it. But it keeps its session, its lanes and its caches.

use std::time::Duration;

use fabric::{Region, hooks::reached};
use layouts::{
    ClientId, SegmentId,
    control::{ToClient, least_patience},
};

use super::{
    machine::{Action, Node},
    state::{Assignment, Duty, Member, Penalty, Stage, Suspension},
};

/// A message to all wakes every client, and those on one host then wait for its CPUs.
const PATIENCE_PER_CLIENT: Duration = Duration::from_micros(50);
/// Suspensions are logged no more often than this.
const LOG_PAUSE: Duration = Duration::from_secs(1);

impl Node {
    fn least_patience(&self) -> Duration {
        let own = Duration::from_micros(least_patience(self.lease.as_micros() as u64));
        own + (PATIENCE_PER_CLIENT * self.members.len() as u32).min(4 * own)
    }

    /// Suspends whoever holds up a writer. Returns how soon to come back.
    pub(super) fn suspend_late_clients(&mut self) -> Duration {
        // A CAS that has won counts only once a READ has flushed it (I7), and that could be refused.
        if self.flushes || !(self.allocator.is_starved || self.allocator.is_crowded) {
            return Duration::MAX;
        }
        let least = self.least_patience();
        if self.now >= self.next_review {
            self.next_review = self.now + least / 4;
            // A cleaner owes nothing until its job ends, so it is asked whether it is running.
            for client in self.cleaners.clone() {
                self.ask(client, Duty::Pong, &ToClient::Ping(self.time));
            }
            let is_late = |it: &Member| {
                let patience = it.patience.at(self.now, least).min(self.lease / 2);
                it.holds_up_memory_since().is_some_and(|asked| asked + patience <= self.now)
            };
            let late = self.members.iter().filter(|(_, it)| it.may_be_suspended && is_late(it));
            for client in Vec::from_iter(late.map(|(&client, _)| client)) {
                self.suspend(client);
            }
        }
        self.next_review - self.now
    }

    pub(super) fn suspend(&mut self, client: ClientId) {
        let Some(member) = self.members.get_mut(&client).filter(|it| it.is_present()) else {
            return;
        };
        reached("a client was suspended");
        let (stage, epoch) = (Stage::Ordered { has_answered: false }, self.retirements.epoch);
        member.suspension = Some(Suspension { stage, began: self.now, epoch, is_counted: false });
        self.stragglers.note(&member.name, Penalty::Suspended);
        if self.now >= self.next_log {
            self.next_log = self.now + LOG_PAUSE;
            let (name, so_far) = (&member.name, self.stragglers.suspensions);
            tracing::warn!(so_far, "suspending a client that holds up memory: {name}");
        }
        self.allocator.forget(client);
        self.forget_ungranted_values_of(client);
        self.actions.extend([Action::Send(client, ToClient::Suspended), Action::Suspend(client)]);
    }

    pub(super) fn note_suspended(
        &mut self,
        client: ClientId,
        pinned: Vec<SegmentId>,
        region: &Region,
    ) {
        let Some(member) = self.members.get_mut(&client) else { return };
        let Some(Suspension { stage, .. }) = &mut member.suspension else { return };
        let has_answered = *stage == Stage::Ordered { has_answered: true };
        *stage = Stage::InForce;
        member.discharge(Duty::Acknowledge);
        member.discharge(Duty::Recall);
        // What a cleaner has moved out of its victims is counted only when it reports them as cleaned.
        self.segments.losses += u64::from(matches!(member.job, Some(Assignment::Clean(..))));
        self.take_back(client, pinned, region);
        if has_answered {
            reached("a client answered before its suspension was in force");
            self.begin_resumption(client);
        }
    }

    /// Takes a client's word that it has let go of everything.
    pub(super) fn take_resume(&mut self, client: ClientId, is_set_back: bool) {
        let least = self.least_patience();
        if let Some(Member { suspension: Some(it), patience, .. }) = self.members.get_mut(&client)
            && is_set_back
        {
            reached("a suspension set a call back");
            patience.learn(it.began, self.now, least, self.lease);
        }
        self.begin_resumption(client);
    }

    fn begin_resumption(&mut self, client: ClientId) {
        let Some(member) = self.members.get_mut(&client).filter(|it| !it.is_leaving) else {
            return;
        };
        let Some(Suspension { stage, .. }) = &mut member.suspension else { return };
        match stage {
            Stage::Ordered { has_answered } => *has_answered = true,
            Stage::InForce => {
                *stage = Stage::Lifting;
                self.actions.push(Action::Resume(client));
            }
            Stage::Lifting => {}
        }
    }

    /// The client begins no section until it has the message, which brings it up to the latest epoch.
    pub(super) fn note_resumed(&mut self, client: ClientId, region: &Region) {
        self.release(client, region);
        let Some(member) = self.members.get_mut(&client).filter(|it| !it.is_leaving) else {
            return;
        };
        let Some(Suspension { epoch: known, .. }) = member.suspension.take() else { return };
        let epoch = self.retirements.epoch;
        member.acknowledged = epoch;
        let all = (0..).map(SegmentId).zip(self.segments.all().iter().map(|it| it.generation));
        let generations = all.filter(|it| it.1 > known).collect();
        self.actions.push(Action::Send(client, ToClient::Resumed { epoch, generations }));
    }
}
