//! The whole segments of large values, from their grant until nothing names them.
//!
//! The node frees them only on proof: the word of whoever swapped the value's slot, of a writer
//! that knows that it failed, or of a lookup made after the write had ended. A dead record proves
//! nothing, since it may only have been moved.

use std::time::Duration;

use fabric::hooks::reached;
use layouts::{
    ClientId, Moment, Version,
    control::{Fate, Job, Keep},
    region::Owner,
};

use super::{
    machine::Node,
    state::{Age, Assignment, Claim, Eviction, JobEnd, State, Value, Yield},
};

/// The most values of one job.
const MOST_VALUES: usize = 32;

impl Node {
    /// Takes a client's word on a value. One that has already been freed is none of its concern.
    pub(super) fn note_fate(&mut self, client: ClientId, version: u64, fate: Fate) {
        let Some(value) = self.large.values.get_mut(&version).filter(|it| !it.segments.is_empty())
        else {
            return;
        };
        match fate {
            Fate::Dead => return self.free_large(client, version),
            Fate::Unknown => _ = self.large.suspect.insert(version),
            Fate::Live(expiry) => {
                // Reports can cross, and a timer that is too early costs only a lookup.
                let timers = &mut self.large.by_expiry;
                let has_timer = timers.remove(&(value.expiry, version));
                value.expiry = if has_timer { expiry.min(value.expiry) } else { expiry };
                timers.extend((value.expiry != Moment::NEVER).then_some((value.expiry, version)));
            }
        }
        if value.writer.take().is_some() {
            let bytes = value.segments.len() as u64 * u64::from(self.geometry.segment_bytes());
            let sealed_at = self.segments.clock.advance(bytes);
            let owner = Owner { version: version.into(), hash: value.hash, is_settled: true };
            for &id in &value.segments {
                self.segments.set_state(id, State::Whole(owner));
                self.segments[id].sealed_at = sealed_at;
            }
            self.large.unsettled.remove(&version);
            self.large.set_age(version, Some(Age { sealed_at, was_kept: false }));
        }
    }

    fn free_large(&mut self, client: ClientId, version: u64) {
        for segment in self.large.remove(version) {
            self.segments.set_state(segment, State::Retired);
            self.retirements.cleaned.push(segment);
        }
        if let Some(&mut Assignment::Verify(ref versions, keep)) = self.job_of(client)
            && keep != Keep::All
            && versions.contains(&version)
        {
            self.totals.evicted_keys += 1;
            self.policy.note_yield(Yield::Fair, keep);
        }
    }

    /// For a client whose last batch has ended: only the index can tell what its writes came to.
    pub(super) fn doubt_writes_of(&mut self, client: ClientId) {
        self.doubt_blocks_of(client);
        self.forget_ungranted_values_of(client);
        for version in self.values_of(client) {
            self.note_fate(client, version, Fate::Unknown);
        }
    }

    /// For a client whose requests have been dropped.
    pub(super) fn forget_ungranted_values_of(&mut self, client: ClientId) {
        for version in self.values_of(client) {
            if self.large.values[&version].segments.is_empty() {
                self.large.remove(version);
            }
        }
    }

    /// The versions of the values that a client is writing, or waits to.
    fn values_of(&self, client: ClientId) -> Vec<u64> {
        let is_own = |version: &u64| self.large.values[version].writer == Some(client);
        self.large.unsettled.iter().copied().filter(is_own).collect()
    }

    /// Like [`Self::assign_suspects`], but after a loss of hints every value is a suspect.
    pub(super) fn assign_suspects_in_shortage(&mut self, client: ClientId) -> bool {
        let large = &mut self.large;
        if large.suspect.is_empty() && large.losses_counted < self.segments.losses {
            large.losses_counted = self.segments.losses;
            large.suspect_all();
        }
        self.assign_suspects(client)
    }

    /// Has a client look up the values that may have died unreported.
    pub(super) fn assign_suspects(&mut self, client: ClientId) -> bool {
        let large = &mut self.large;
        let has_rested = large.rests_until <= self.now;
        let suspects = std::iter::from_fn(|| large.suspect.pop_first());
        let versions = suspects.take(if has_rested { MOST_VALUES } else { 0 }).collect();
        self.assign_verify(client, versions, Keep::All)
    }

    /// Has a client evict values until `segments` are covered, while they have a better claim to
    /// that than `rival`.
    pub(super) fn assign_large_eviction(
        &mut self,
        client: ClientId,
        segments: usize,
        rival: Claim,
        Eviction { order, keep }: Eviction,
    ) -> bool {
        let mut versions = Vec::new();
        while let Some((_, version)) =
            self.large.oldest(&self.segments.clock, order).filter(|it| it.0 >= rival)
            && self.large.segments_of(&versions) < segments
            && versions.len() < MOST_VALUES
            && self.large.rests_until <= self.now
        {
            self.large.set_age(version, None);
            versions.push(version);
        }
        self.assign_verify(client, versions, keep)
    }

    fn assign_verify(&mut self, client: ClientId, versions: Vec<u64>, keep: Keep) -> bool {
        if versions.is_empty() {
            return false;
        }
        reached("large values were looked up");
        let named = |&it: &u64| (self.large.values[&it].hash, Version::from(it));
        let job = Job::Verify(versions.iter().map(named).collect(), keep);
        self.assign(client, Assignment::Verify(versions, keep), job);
        true
    }

    /// Takes back the values of a job. Those that were not freed begin another life if it evicted.
    pub(super) fn end_verify(&mut self, versions: &[u64], keep: Keep, end: JobEnd, rest: Duration) {
        let is_finished = end == JobEnd::Finished;
        self.large.rests_until = self.large.rests_until.max(rest);
        for &version in versions {
            let Some(&Value { age, .. }) = self.large.values.get(&version) else { continue };
            if !is_finished {
                self.large.suspect.insert(version);
            }
            if keep != Keep::All {
                let anew = Age { sealed_at: self.segments.clock.advance(0), was_kept: true };
                self.large.set_age(version, Some(if is_finished { anew } else { age }));
                self.policy.note_yield(Yield::Spared, keep);
            }
        }
    }
}
