//! Clients, from admission until they are fenced and whatever they held is taken back.

use std::time::Duration;

use fabric::{
    FenceEvent, Region,
    hooks::{Mistake, planted, reached},
};
use layouts::{
    ClientId, Expiries, Moment, SegmentId,
    control::{Access, Admission, ToClient},
    index::page,
    record,
};

use super::{
    machine::{Action, Node},
    state::{Duty, JobEnd, Member, StalledClient},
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

    /// Takes the progress of a fence that [`Action::Fence`] ordered.
    pub fn fence_progressed(&mut self, event: FenceEvent, region: &Region) {
        match event {
            FenceEvent::Fenced { client, pinned } => self.take_back(client, pinned, region),
            FenceEvent::Released { client } => {
                let Some(stalled) = self.stalled.remove(&client) else { return };
                reached("a stalled batch ended");
                stalled.pinned.iter().for_each(|&id| self.segments[id].pins -= 1);
                stalled.open.iter().for_each(|&id| self.seal_abandoned(id, region));
                self.segments.losses += 1;
                self.doubt_writes_of(client);
            }
        }
        self.allocator.outdate_recalls();
    }

    fn take_back(&mut self, client: ClientId, mut pinned: Vec<SegmentId>, region: &Region) {
        self.end_job(client, JobEnd::Interrupted);
        let Some(member) = self.members.remove(&client) else { return };
        if !member.said_goodbye {
            self.totals.fenced_clients += 1;
            self.segments.losses += u64::from(!member.only_reads);
        }
        pinned.retain(|id| id.0 < self.geometry.segments());
        if planted(Mistake::IgnoreStalledBatch) {
            pinned.clear();
        }
        let (open, settled): (Vec<SegmentId>, _) =
            member.open.iter().partition(|id| pinned.contains(id));
        settled.into_iter().for_each(|id| self.seal_abandoned(id, region));
        // A stalled CAS that names a new record has published that record's open segment.
        if open.is_empty() || planted(Mistake::VerifyLargeTooSoon) {
            self.doubt_writes_of(client);
        }
        if !pinned.is_empty() {
            pinned.iter().for_each(|&id| self.segments[id].pins += 1);
            self.stalled.insert(client, StalledClient { pinned, open });
        }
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
        for (&client, member) in self.members.iter_mut().filter(|(_, member)| !member.owes(duty)) {
            member.asked[duty as usize] = Some(self.now);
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
            tracing::warn!(client = client.0, "fencing a client that did not answer in time");
            self.dismiss(client);
        }
        sleep
    }
}
