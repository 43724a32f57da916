//! Hands cleaning to the clients that may write, and takes their results.

use std::mem::take;

use fabric::hooks::reached;
use layouts::{
    ClientId, SegmentId,
    control::{Contents, Job, Keep},
};

use super::{
    machine::{Node, Violation},
    state::{
        Assignment, JobEnd, Member, Need, SEGMENTS_PER_CLEANER, State, Urgency, Waiting, Yield,
    },
};

/// The most segments that one job evicts from, or merges.
pub(super) const MOST_EVICTED: usize = 16;

impl Node {
    pub(super) fn jobs(&self) -> impl Iterator<Item = &Assignment> {
        self.cleaners.iter().filter_map(|client| self.members[client].job.as_ref())
    }

    /// How many segments are free, or will be when the jobs and retirements under way have ended.
    pub(super) fn empty_or_coming(&self) -> usize {
        let in_jobs = self.jobs().map(|job| match job {
            Assignment::Clean(victims, _) => victims.len(),
            Assignment::Verify(_, Keep::All) | Assignment::Blocks { .. } | Assignment::Census => 0,
            Assignment::Verify(versions, _) => self.large.segments_of(versions),
        });
        let coming =
            self.retirements.under_way() + self.blocks.being_drained() + in_jobs.sum::<usize>();
        self.segments.free_count() + coming
    }

    /// The same with the holes between used blocks, of which evacuation can make free segments.
    fn free_or_coming(&self) -> usize {
        self.empty_or_coming() + self.loose_segments()
    }

    /// How many more segments the node needs for the requests that wait, and for those that it
    /// expects. Idle open segments can make up for that, and in a cache eviction does the rest.
    pub(super) fn shortfall(&self) -> usize {
        let (policy, allocator) = (&self.policy, &self.allocator);
        let wanted = policy.reserve + policy.least_spare.unwrap_or(0);
        if allocator.is_starved {
            let may_open = policy.open_limit.saturating_sub(self.segments.holdings.count());
            let demand = allocator.demand().min(may_open).max(allocator.whole_segments_needed());
            return (wanted + demand).max(policy.reserve + 1).saturating_sub(self.free_or_coming());
        }
        // The next writers are given the sparse segments.
        let lacking = wanted.saturating_sub(self.free_or_coming());
        lacking - self.segments.sparse(Contents::Records).take(lacking).count()
    }

    /// Gives work to the clients that are using memory up, for as long as there is any.
    pub(super) fn offer_jobs(&mut self) {
        let (mut candidates, mut waiter) = (take(&mut self.job_candidates), None);
        while let Some(client) = candidates.pop_front().or_else(|| {
            waiter = self.allocator.waiting_client_after(waiter);
            waiter
        }) {
            let is_idle = |member: &Member| member.job.is_none() && member.is_present();
            if self.members.get(&client).is_some_and(is_idle) && !self.offer_job(client) {
                break;
            }
        }
    }

    /// Gives a client work, if there is any worth doing.
    fn offer_job(&mut self, client: ClientId) -> bool {
        let cleaners = self.cleaners.len();
        if cleaners > 0 && self.segments.free_count() < SEGMENTS_PER_CLEANER * (cleaners + 1) {
            return false;
        }
        let needed = self.policy.reserve + self.allocator.whole_segments_needed();
        let spare = self.free_or_coming().saturating_sub(needed);
        let is_short = spare < self.policy.headroom;
        let lacking = self.shortfall().saturating_sub(self.reclaimable());
        let urgency =
            if self.allocator.is_starved { Urgency::WriterWaits } else { Urgency::Background };
        // After a restart every block is doubted, and a writer that waits cannot wait for them all.
        self.assign_suspects(client)
            || urgency == Urgency::Background && self.assign_doubted_blocks(client)
            || lacking > 0 && self.assign_merge(client, lacking)
            || self.assign_victims(client, Need::Spare(spare))
            || self.assign_evacuation(client, false)
            || lacking > 0 && self.assign_eviction(client, lacking, urgency)
            || is_short
                && (self.assign_suspects_in_shortage(client)
                    || self.assign_doubted_blocks_in_shortage(client, false)
                    || self.assign_census_if_due(client))
    }

    /// Gives some client what work there is, though nobody asks for memory: it may have expired.
    pub(super) fn offer_expiry_work(&mut self) {
        self.has_expiry_work |= self.large.has_suspects() || self.blocks.has_suspects();
        if self.has_expiry_work && self.cleaners.is_empty() {
            let present = self.members.iter().filter(|(_, it)| it.is_present() && !it.only_reads);
            if let Some((&client, _)) = present.min_by_key(|(_, member)| member.open.is_empty()) {
                self.has_expiry_work = self.offer_job(client);
            }
        }
    }

    /// Gives a client whatever work might still save its write from being refused.
    pub(super) fn assign_last_resort(&mut self, waiting: &Waiting) -> bool {
        let &Waiting { client, request, could_fit, .. } = waiting;
        self.assign_suspects_in_shortage(client)
            || self.assign_evacuation(client, true)
            || self.assign_eviction(client, 1, Urgency::WriterWaits)
            || self.assign_doubted_blocks_in_shortage(client, true)
            || self.assign_census(client)
            || could_fit != Some(false)
                && self.assign_victims(client, Need::LastResort(request.bytes))
    }

    /// Has a client merge sparse segments, whose room no request can use as it is.
    fn assign_merge(&mut self, client: ClientId, lacking: usize) -> bool {
        let (segments, is_starved) = (&self.segments, self.allocator.is_starved);
        let kinds = Contents::ALL.into_iter().filter(|&it| is_starved || it != Contents::Records);
        let victims = (kinds.flat_map(|it| segments.sparse(it)))
            .filter(|&id| segments[id].may_be_cleaned(self.now) && segments.fits_elsewhere(id));
        // What they hold may take a free segment.
        let victims: Vec<_> = victims.take(MOST_EVICTED.min(lacking + 1)).collect();
        if !victims.is_empty() {
            reached("sparse segments were merged");
        }
        self.assign_clean(client, victims, Keep::All)
    }

    fn assign_victims(&mut self, client: ClientId, need: Need) -> bool {
        let victims = self.policy.choose(&self.segments, need, self.now);
        if victims.is_empty()
            || !self.has_expiry_work && self.policy.defers(&victims, need, self.now)
        {
            return false;
        }
        self.assign_clean(client, victims, Keep::All)
    }

    pub(super) fn assign_clean(
        &mut self,
        client: ClientId,
        victims: Vec<SegmentId>,
        keep: Keep,
    ) -> bool {
        if victims.is_empty() {
            return false;
        }
        victims.iter().for_each(|&id| self.segments.unseal(id, State::Cleaning(client)));
        let extents = victims.iter().map(|&id| self.segments.extent(id)).collect();
        self.assign(client, Assignment::Clean(victims, keep), Job::Clean(extents, keep));
        true
    }

    /// Takes a victim off a client's job, and returns what that job keeps.
    pub(super) fn finish_victim(
        &mut self,
        client: ClientId,
        segment: SegmentId,
    ) -> Result<Keep, Violation> {
        let Some(&mut Assignment::Clean(ref mut victims, keep)) = self.job_of(client) else {
            return Err("it cleaned without a job");
        };
        let place = victims.iter().position(|&id| id == segment);
        victims.remove(place.ok_or("it cleaned a segment that was not its victim")?);
        // The table is to say which victim is under way.
        victims.first().copied().inspect(|&next| self.segments.note_change(next));
        Ok(keep)
    }

    pub(super) fn note_cleaned(
        &mut self,
        client: ClientId,
        segment: SegmentId,
        moved_bytes: u32,
        evicted_keys: u32,
    ) -> Result<(), Violation> {
        let keep = self.finish_victim(client, segment)?;
        self.segments.set_state(segment, State::Retired);
        self.retirements.cleaned.push(segment);
        if keep != Keep::All {
            let is_fair = moved_bytes <= self.segments[segment].used / 8 * 7;
            self.policy.note_yield(if is_fair { Yield::Fair } else { Yield::Copied }, keep);
        }
        self.totals.evicted_keys += u64::from(evicted_keys);
        self.totals.cleaned_segments += 1;
        self.totals.moved_bytes += u64::from(moved_bytes);
        Ok(())
    }

    /// Seals again the victims that a client has not finished.
    pub(super) fn end_job(&mut self, client: ClientId, end: JobEnd) {
        let Some(job) = self.members.get_mut(&client).and_then(|it| it.job.take()) else { return };
        self.cleaners.remove(&client);
        self.allocator.outdate_recalls();
        let rests_until = self.now + self.lease / 2;
        let rest = if end == JobEnd::Stuck { rests_until } else { self.now };
        let victims = match job {
            Assignment::Clean(victims, _) => victims,
            Assignment::Census => {
                return self.census.iter_mut().for_each(|it| it.rests_until = rest);
            }
            Assignment::Verify(versions, keep) => {
                return self.end_verify(&versions, keep, end, rest);
            }
            Assignment::Blocks { keep, verdict, .. } => {
                return self.end_block_job(client, keep, verdict, end);
            }
        };
        if let Some(&current) = victims.first() {
            let segment = &mut self.segments[current];
            segment.interrupted |= matches!(end, JobEnd::Stuck | JobEnd::Interrupted);
            if end == JobEnd::Stuck {
                reached("a cleaner gave up");
                segment.rests_until = rests_until;
            }
        }
        victims.into_iter().for_each(|id| self.segments.seal(id, self.segments[id].used));
    }
}
