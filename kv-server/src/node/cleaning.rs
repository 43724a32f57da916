//! Hands cleaning to the clients that write, and takes their results.

use fabric::hooks::reached;
use layouts::{
    ClientId, SegmentId,
    control::{Job, ToClient},
};

use super::{Action, Node, Violation, policy::Need, segments::State, supply::SEGMENTS_PER_CLEANER};

/// A job that a client has.
#[derive(Debug)]
pub enum Assignment {
    /// The victims that it has yet to finish, in order.
    Clean(Vec<SegmentId>),
    /// The next slice of the count.
    Census,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Orderly,
    Stuck,
    Interrupted,
}

impl Node {
    pub(super) fn cleaners(&self) -> usize {
        self.members.values().filter(|member| member.job.is_some()).count()
    }

    /// Gives work to a client that is using memory up, if there is any worth doing.
    pub(super) fn offer_job(&mut self, client: ClientId) -> bool {
        let (mut cleaners, mut coming) = (0, self.retirements.under_way());
        for job in self.members.values().filter_map(|member| member.job.as_ref()) {
            cleaners += 1;
            coming += if let Assignment::Clean(victims) = job { victims.len() } else { 0 };
        }
        let free = self.segments.free_count();
        if cleaners > 0 && free < SEGMENTS_PER_CLEANER * (cleaners + 1) {
            return false;
        }
        let spare = (free + coming).saturating_sub(self.policy.reserve);
        self.assign_victims(client, Need::Spare(spare))
            || spare < self.policy.headroom && self.assign_census(client, false)
    }

    /// Gives a client whatever work might still save its write from being refused.
    pub(super) fn assign_last_resort(&mut self, client: ClientId, bytes: u32) -> bool {
        self.assign_census(client, true) || self.assign_victims(client, Need::LastResort(bytes))
    }

    fn assign_victims(&mut self, client: ClientId, need: Need) -> bool {
        let victims = self.policy.choose(&self.segments, need, self.now);
        if victims.is_empty() {
            return false;
        }
        victims.iter().for_each(|&id| self.segments.unseal(id, State::Cleaning(client)));
        let extents = victims.iter().map(|&id| self.segments.extent(id)).collect();
        self.assign(client, Assignment::Clean(victims), Job::Clean(extents));
        true
    }

    pub(super) fn assign(&mut self, client: ClientId, assignment: Assignment, job: Job) {
        self.members.entry(client).and_modify(|member| member.job = Some(assignment));
        self.actions.push(Action::Send(client, ToClient::Job(job)));
    }

    pub(super) fn job_of(&mut self, client: ClientId) -> Option<&mut Assignment> {
        self.members.get_mut(&client)?.job.as_mut()
    }

    pub(super) fn note_cleaned(
        &mut self,
        client: ClientId,
        segment: SegmentId,
        moved_bytes: u32,
    ) -> Result<(), Violation> {
        let Some(Assignment::Clean(victims)) = self.job_of(client) else {
            return Err("it cleaned without a job");
        };
        let place = victims.iter().position(|&id| id == segment);
        victims.remove(place.ok_or("it cleaned a segment that was not its victim")?);
        self.segments[segment].state = State::Retired;
        self.retirements.cleaned.push(segment);
        self.totals.cleaned_segments += 1;
        self.totals.moved_bytes += u64::from(moved_bytes);
        Ok(())
    }

    /// Seals again the victims that a client has not finished.
    pub(super) fn end_job(&mut self, client: ClientId, ending: Ending) {
        let Some(job) = self.members.get_mut(&client).and_then(|it| it.job.take()) else { return };
        self.supply.outdate_recalls();
        let rests_until = self.now + self.lease / 2;
        let Assignment::Clean(victims) = job else {
            let stuck = self.census.as_mut().filter(|_| ending == Ending::Stuck);
            return stuck.map_or((), |census| census.rests_until = rests_until);
        };
        if let Some(&current) = victims.first() {
            let segment = &mut self.segments[current];
            segment.interrupted |= ending != Ending::Orderly;
            if ending == Ending::Stuck {
                reached("a cleaner gave up");
                segment.rests_until = rests_until;
            }
        }
        victims.into_iter().for_each(|id| self.segments.seal(id, self.segments[id].used));
    }
}
