//! Hands cleaning to the clients that write, and takes their results.

use fabric::hooks::reached;
use layouts::{
    ClientId, SegmentId,
    control::{Job, Keep},
};

use super::{
    machine::{Node, Violation},
    state::{Assignment, Eviction, JobEnd, Need, SEGMENTS_PER_CLEANER, State, Urgency, Yield},
};

/// The most segments that one job evicts from.
const MOST_EVICTED: usize = 16;

impl Node {
    pub(super) fn cleaners(&self) -> usize {
        self.members.values().filter(|member| member.job.is_some()).count()
    }

    /// Gives work to a client that is using memory up, if there is any worth doing.
    pub(super) fn offer_job(&mut self, client: ClientId) -> bool {
        let (mut cleaners, mut coming) = (0, self.retirements.under_way());
        for job in self.members.values().filter_map(|member| member.job.as_ref()) {
            cleaners += 1;
            coming += match job {
                Assignment::Clean(victims, _) => victims.len(),
                Assignment::Verify(_, Keep::All) | Assignment::Census => 0,
                Assignment::Verify(versions, _) => self.large.segments_of(versions),
            };
        }
        let free = self.segments.free_count();
        if cleaners > 0 && free < SEGMENTS_PER_CLEANER * (cleaners + 1) {
            return false;
        }
        let needed = self.policy.reserve + self.allocator.whole_segments_needed();
        let spare = (free + coming).saturating_sub(needed);
        let is_short = spare < self.policy.headroom;
        let lacking =
            self.policy.least_spare.map_or(0, |it| (needed + it).saturating_sub(free + coming));
        let urgency = match self.allocator.waiting_clients().next() {
            Some(_) => Urgency::WriterWaits,
            None => Urgency::Background,
        };
        self.assign_suspects(client)
            || self.assign_victims(client, Need::Spare(spare))
            || lacking > 0 && self.assign_eviction(client, lacking, urgency)
            || is_short
                && (self.assign_suspects_in_shortage(client) || self.assign_census_if_due(client))
    }

    /// Gives some client what work there is, though nobody asks for memory: it may have expired.
    pub(super) fn offer_expiry_work(&mut self) {
        self.has_expiry_work |= self.large.has_suspects();
        if self.has_expiry_work && self.cleaners() == 0 {
            let present = self.members.iter().filter(|(_, it)| !it.is_leaving && !it.only_reads);
            if let Some((&client, _)) = present.min_by_key(|(_, member)| member.open.is_empty()) {
                self.has_expiry_work = self.offer_job(client);
            }
        }
    }

    /// Gives a client whatever work might still save its write from being refused.
    pub(super) fn assign_last_resort(&mut self, client: ClientId, bytes: u32) -> bool {
        self.assign_suspects_in_shortage(client)
            || self.policy.least_spare.is_some()
                && self.assign_eviction(client, 1, Urgency::WriterWaits)
            || self.assign_census(client)
            || self.assign_victims(client, Need::LastResort(bytes))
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

    /// Has a client evict what is oldest: segments of records, or large values.
    fn assign_eviction(&mut self, client: ClientId, count: usize, urgency: Urgency) -> bool {
        let seals = self.segments.seals;
        let Some(eviction) = self.policy.next_eviction(urgency, seals) else { return false };
        let most = count.min(MOST_EVICTED);
        let mut victims =
            self.policy.choose_to_evict(&self.segments, most, eviction, urgency, self.now);
        if let Eviction::Random(random) = eviction {
            reached("victims were taken at random");
            let is_large = self.assign_random_large(client, random)
                || victims.is_empty() && self.assign_large_eviction(client, 1, 0.0, Keep::Read);
            self.policy.note_draws(if is_large { 1 } else { victims.len() });
            if is_large {
                return true;
            }
        } else {
            let rival = victims.first().map_or(0.0, |it| it.0);
            if self.assign_large_eviction(client, count, rival, eviction.keep()) {
                return true;
            }
            let rival = self.large.oldest(seals).map_or(0.0, |it| it.0).min(rival);
            victims.retain(|it| it.0 >= rival);
        }
        self.assign_clean(client, victims.iter().map(|it| it.1).collect(), eviction.keep())
    }

    fn assign_clean(&mut self, client: ClientId, victims: Vec<SegmentId>, keep: Keep) -> bool {
        if victims.is_empty() {
            return false;
        }
        victims.iter().for_each(|&id| self.segments.unseal(id, State::Cleaning(client)));
        let extents = victims.iter().map(|&id| self.segments.extent(id)).collect();
        self.assign(client, Assignment::Clean(victims, keep), Job::Clean(extents, keep));
        true
    }

    pub(super) fn note_cleaned(
        &mut self,
        client: ClientId,
        segment: SegmentId,
        moved_bytes: u32,
        evicted_keys: u32,
    ) -> Result<(), Violation> {
        let Some(&mut Assignment::Clean(ref mut victims, keep)) = self.job_of(client) else {
            return Err("it cleaned without a job");
        };
        let place = victims.iter().position(|&id| id == segment);
        victims.remove(place.ok_or("it cleaned a segment that was not its victim")?);
        // The table is to say which victim is under way.
        victims.first().copied().inspect(|&next| self.segments.note_change(next));
        self.segments.set_state(segment, State::Retired);
        self.retirements.cleaned.push(segment);
        if keep != Keep::All {
            let is_fair = moved_bytes <= self.segments[segment].used / 8 * 7;
            self.policy.note_yield(if is_fair { Yield::Fair } else { Yield::Poor });
        }
        self.totals.evicted_keys += u64::from(evicted_keys);
        self.totals.cleaned_segments += 1;
        self.totals.moved_bytes += u64::from(moved_bytes);
        Ok(())
    }

    /// Seals again the victims that a client has not finished.
    pub(super) fn end_job(&mut self, client: ClientId, end: JobEnd) {
        let Some(job) = self.members.get_mut(&client).and_then(|it| it.job.take()) else { return };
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
