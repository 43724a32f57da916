//! Clients, from admission until they are fenced and whatever they held is taken back.

use std::{mem::take, net::SocketAddr, time::Duration};

use fabric::{
    FenceEvent, Region,
    hooks::{Mistake, planted, reached},
};
use layouts::{
    ClientId, Expiries, Moment, SegmentId,
    control::{Access, Admission, ToClient, WireVersion},
    index::page,
    record,
};

use super::{
    machine::{Action, Node},
    state::{Duty, JobEnd, Member, Penalty, StalledClient, Stragglers},
};

impl Node {
    /// Starts a session.
    pub fn admit(&mut self, access: Access, map: Option<u64>) -> (ClientId, Admission) {
        self.admitted += 1;
        let client = ClientId(self.admitted);
        self.members.insert(
            client,
            Member {
                only_reads: access == Access::Read,
                is_replica: map.is_some(),
                map,
                acknowledged: self.retirements.epoch,
                ..Member::default()
            },
        );
        if self.geometry.shape().evicts {
            self.actions.push(Action::Send(client, ToClient::Tick(self.tick)));
        }
        let generations = self.segments.all().iter().map(|segment| segment.generation).collect();
        let (shape, epoch) = (*self.geometry.shape(), self.retirements.epoch);
        let (now, lease_micros) = (self.time, self.lease.as_micros() as u64);
        (
            client,
            Admission {
                shape,
                epoch,
                generations,
                now,
                lease_micros,
                flushes: self.flushes,
                is_replica: map.is_some(),
                access,
            },
        )
    }

    /// Tells it where a new session's connection comes from, and what that speaks.
    pub fn introduce(
        &mut self,
        client: ClientId,
        address: Option<SocketAddr>,
        version: WireVersion,
    ) {
        if let Some(member) = self.members.get_mut(&client) {
            member.name.address = address;
            member.may_be_suspended = version.has(&ToClient::Suspended);
        }
    }

    /// The clients that have been late.
    pub fn stragglers(&self) -> &Stragglers {
        &self.stragglers
    }

    /// Orders the fence of a client that has failed to do something in time.
    pub(super) fn dismiss_late(&mut self, client: ClientId, duty: &str) {
        if let Some(Member { name, is_leaving: false, .. }) = self.members.get(&client) {
            tracing::warn!("fencing a client that did not {duty} in time: {name}");
            self.stragglers.note(name, Penalty::Fenced);
            self.dismiss(client);
        }
    }

    /// Orders a client's fence, because its connection has ended or for any other reason.
    pub fn dismiss(&mut self, client: ClientId) {
        if let Some(member) = self.members.get_mut(&client).filter(|member| !member.is_leaving) {
            member.is_leaving = true;
            self.allocator.forget(client);
            self.actions.push(Action::Fence(client));
        }
    }

    /// Whether a client's fence is ordered and not yet in force.
    pub fn is_fencing(&self, client: ClientId) -> bool {
        self.members.get(&client).is_some_and(|member| member.is_leaving)
    }

    /// Takes the progress of what [`Action::Fence`], [`Action::Suspend`] or [`Action::Resume`] ordered.
    pub fn fence_progressed(&mut self, event: FenceEvent, region: &Region) {
        match event {
            FenceEvent::Fenced { client, pinned } => self.remove(client, pinned, region),
            FenceEvent::Released { client } if self.stalled.contains_key(&client) => {
                self.release(client, region);
                self.segments.losses += 1;
                self.doubt_writes_of(client);
            }
            FenceEvent::Released { .. } => {}
            FenceEvent::Suspended { client, pinned } => self.note_suspended(client, pinned, region),
            FenceEvent::Resumed { client } => self.note_resumed(client, region),
        }
        self.allocator.outdate_recalls();
    }

    fn remove(&mut self, client: ClientId, pinned: Vec<SegmentId>, region: &Region) {
        self.take_back(client, pinned, region);
        let Some(member) = self.members.remove(&client) else { return };
        if !member.said_goodbye {
            tracing::info!("a session has ended without a goodbye: {}", member.name);
            self.totals.fenced_clients += 1;
            self.segments.losses += u64::from(!member.only_reads);
        }
        // A stalled CAS that names a new record has published that record's open segment.
        if self.stalled.get(&client).is_none_or(|it| it.open.is_empty())
            || planted(Mistake::VerifyLargeTooSoon)
        {
            self.doubt_writes_of(client);
        }
    }

    /// Takes back the job and the segments of a client whose verbs are refused, but for what its stalled
    /// batches have `pinned`. That replaces what they had pinned at a suspension.
    pub(super) fn take_back(
        &mut self,
        client: ClientId,
        mut pinned: Vec<SegmentId>,
        region: &Region,
    ) {
        self.end_job(client, JobEnd::Interrupted);
        let Some(member) = self.members.get_mut(&client) else { return };
        let held = take(&mut member.open).into_iter().chain(self.unpin(client));
        pinned.retain(|id| id.0 < self.geometry.segments());
        if planted(Mistake::IgnoreStalledBatch) {
            pinned.clear();
        }
        let (open, settled): (Vec<_>, _) = held.partition(|id| pinned.contains(id));
        settled.into_iter().for_each(|id| self.seal_abandoned(id, region));
        if !pinned.is_empty() {
            pinned.iter().for_each(|&id| self.segments[id].pins += 1);
            self.stalled.insert(client, StalledClient { pinned, open });
        }
    }

    /// Takes back the rest, once the stalled batches have ended.
    pub(super) fn release(&mut self, client: ClientId, region: &Region) {
        self.unpin(client).into_iter().for_each(|id| self.seal_abandoned(id, region));
    }

    /// Forgets a client's stalled batches, and returns the open segments that they had pinned.
    fn unpin(&mut self, client: ClientId) -> Vec<SegmentId> {
        let Some(stalled) = self.stalled.remove(&client) else { return Vec::new() };
        reached("a stalled batch ended");
        stalled.pinned.iter().for_each(|&id| self.segments[id].pins -= 1);
        stalled.open
    }

    /// Seals a segment after its last sound record or page, so that a crash wastes no room.
    fn seal_abandoned(&mut self, id: SegmentId, region: &Region) {
        reached("an abandoned segment was measured");
        let segment = &self.segments[id];
        let start = self.geometry.segment_start(id) + segment.used;
        let mut tail = vec![0; (self.geometry.segment_bytes() - segment.used) as usize];
        region.read(start, &mut tail).expect("a segment lies in its region");
        let stamp = |offset| self.geometry.stamp(start + offset, segment.generation);
        let (mut written, mut expiries) = (0, Expiries::default());
        if segment.contents.is_pages() {
            written = page::end_of_last(&tail, stamp, &self.geometry);
        } else {
            for (offset, header, room) in record::sound_records(&tail, stamp) {
                written = offset + room;
                if header.expiry() != Moment::NEVER {
                    expiries.add(header.expiry(), room, self.time);
                }
            }
        }
        let used = segment.used + written;
        self.segments.note_expiries(id, expiries, self.time);
        self.segments.seal(id, used);
    }

    /// Sends a message to every client that does not already owe its answer.
    pub(super) fn ask_everyone(&mut self, duty: Duty, message: &ToClient) {
        for (&client, member) in &mut self.members {
            if member.ask(duty, self.now) {
                self.actions.push(Action::Send(client, message.clone()));
            }
        }
    }

    /// Likewise to one.
    pub(super) fn ask(&mut self, client: ClientId, duty: Duty, message: &ToClient) {
        if self.members.get_mut(&client).is_some_and(|it| it.ask(duty, self.now)) {
            self.actions.push(Action::Send(client, message.clone()));
        }
    }

    pub(super) fn anyone_owes(&self, duty: Duty) -> bool {
        self.members.values().any(|member| member.owes(duty))
    }

    /// Pings and fences as the time demands. Returns how soon to come back.
    pub(super) fn enforce_leases(&mut self) -> Duration {
        if self.now >= self.next_ping {
            self.next_ping = self.now + self.lease / 4;
            self.ask_everyone(Duty::Pong, &ToClient::Ping(self.time));
        }
        let mut sleep = self.next_ping - self.now;
        let mut overdue = Vec::new();
        for (&client, member) in self.members.iter().filter(|(_, member)| !member.is_leaving) {
            let Some(&asked) = member.asked.iter().flatten().min() else { continue };
            // A stop of the node can pass for one sleep, so sleeps are short while anyone owes.
            sleep = sleep.min(self.lease / 16);
            if self.now - asked >= self.lease {
                overdue.push(client);
            }
        }
        for client in overdue {
            reached("a lease ran out");
            self.dismiss_late(client, "answer");
        }
        sleep
    }
}
