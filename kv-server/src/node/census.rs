//! Counts each segment's live bytes from the index, after hints were lost.
//!
//! The index goes out a slice at a time, so that cleaning goes on in between and a short-lived
//! client can do a part. A sealed segment only loses live bytes, so no count is too low.

use std::time::Duration;

use fabric::hooks::reached;
use layouts::{ClientId, SegmentId, control::Job};

use super::{
    machine::{Node, Violation},
    state::{Assignment, Census, Segment, State},
};

/// Outside a shortage, counting takes at most one part in this many of the time.
const SHARE: u32 = 20;
/// The pages of one slice: 2 MiB, like a small victim.
const MOST_PAGES: u32 = 256;

impl Node {
    /// Like [`Self::assign_census`], but begins no census until the pause after the last is over.
    pub(super) fn assign_census_if_due(&mut self, client: ClientId) -> bool {
        (self.census.is_some() || self.now >= self.next_census) && self.assign_census(client)
    }

    /// Gives a client the next slice, if there is one and nobody else has it.
    pub(super) fn assign_census(&mut self, client: ClientId) -> bool {
        if self.census.is_none() {
            self.next_census = self.now + self.lease;
            self.census = self.begin_census();
        }
        let Some(census) = self.census.as_ref().filter(|it| it.rests_until <= self.now) else {
            return false;
        };
        if self.jobs().any(|it| matches!(it, Assignment::Census)) {
            return false;
        }
        let pages = MOST_PAGES.min(self.geometry.segments() / 4);
        self.assign(client, Assignment::Census, Job::Census { from: census.cursor, pages });
        true
    }

    fn begin_census(&self) -> Option<Census> {
        let (losses, all) = (self.segments.losses, self.segments.all());
        let in_doubt = |it: &Segment| it.state == State::Sealed && it.losses_counted < losses;
        let doubted = (0..).map(SegmentId).zip(all).filter(|(_, it)| in_doubt(it));
        let sealed: Vec<_> = doubted.map(|(id, it)| (id, it.clone())).collect();
        (!sealed.is_empty()).then(|| {
            reached("a census was ordered");
            let (began, live) = (self.now, vec![0; all.len()]);
            Census { began, losses, sealed, live, cursor: 0, rests_until: Duration::ZERO }
        })
    }

    pub(super) fn note_census(
        &mut self,
        client: ClientId,
        live: &[(SegmentId, u32)],
        next: Option<u64>,
    ) -> Result<(), Violation> {
        let has_job = matches!(self.job_of(client), Some(Assignment::Census));
        let census = self.census.as_mut().filter(|_| has_job).ok_or("it counted without a job")?;
        for (id, bytes) in live {
            let count = census.live.get_mut(id.index()).ok_or("it counted no real segment")?;
            *count = count.saturating_add(*bytes);
        }
        match next {
            Some(next) if next <= census.cursor => return Err("its count went backwards"),
            Some(next) => census.cursor = next,
            None => self.finish_census(),
        }
        Ok(())
    }

    fn finish_census(&mut self) {
        let Some(Census { began, losses, sealed, live, .. }) = self.census.take() else { return };
        for (id, then) in sealed {
            let segment = &mut self.segments[id];
            let is_open = matches!(segment.state, State::Open(_));
            if segment.generation == then.generation && segment.used == then.used && !is_open {
                // Hints that came meanwhile may count twice, which costs less than missing them.
                let since = segment.dead.saturating_sub(then.dead);
                segment.dead = segment.used.saturating_sub(live[id.index()]) + since;
                segment.losses_counted = losses;
            }
        }
        self.next_census = self.next_census.max(self.now + (self.now - began) * SHARE);
    }
}
