//! Blocks, from their loan until nothing names them.
//!
//! The node frees a used block only on proof: the word of whoever swapped its value's slot, or of a job
//! that looked its owner up after its write had ended. It is then retired, as a segment is (I4).

use std::time::Duration;

use fabric::hooks::{Mistake, planted, reached};
use layouts::{
    ClientId, Run,
    control::{BlockFate, BlockRequest, BlockSource, BlockVerdict, Job, Keep, ToClient},
};

use super::{
    machine::{Action, Node, Violation},
    state::{
        Age, Assignment, Claim, Eviction, JobEnd, LEFT_BY_WHOLE, Lot, Obstacle, Waiting, Yield,
    },
};

/// The most segments whose blocks one job looks up.
const MOST_SEGMENTS: usize = 16;
/// After doubting every block, the node does not do so again for this long for each divided segment.
const RECOUNT_PAUSE: Duration = Duration::from_millis(5);
/// Once memory is short, at most one block in this many is lent ahead of need.
const BLOCKS_PER_SPARE: u64 = 24;

impl Node {
    /// How many segments so many blocks fill.
    pub(super) fn segments_for(&self, blocks: u64) -> usize {
        blocks.div_ceil(self.geometry.blocks_per_segment().into()) as usize
    }

    /// The segments' worth of blocks that are free, or will be when the jobs and retirements under way have ended.
    pub(super) fn loose_segments(&self) -> usize {
        let dead = self.blocks.dead.iter().chain(&self.retirements.announced_blocks);
        let dead: u64 = dead.map(|it| u64::from(it.1.count())).sum();
        ((self.blocks.holes + dead + self.blocks.being_evicted())
            / u64::from(self.geometry.blocks_per_segment())) as usize
    }

    /// Lends as many blocks as a request can use and the node has, unless those are too few.
    pub(super) fn lend(
        &mut self,
        waiting: &Waiting,
        request: BlockRequest,
    ) -> Result<(), Obstacle> {
        let BlockRequest { number, least, most, source } = request;
        let (per_segment, free) =
            (u64::from(self.geometry.blocks_per_segment()), self.segments.free_count());
        let whole = free.saturating_sub(self.policy.reserve + LEFT_BY_WHOLE) as u64 * per_segment;
        let ahead = (self.segments.all().len() as u64 * per_segment / BLOCKS_PER_SPARE)
            .saturating_sub(self.blocks.lent);
        let available = match source {
            BlockSource::Spare if self.allocator.is_starved => 0,
            BlockSource::Spare if free <= self.policy.plenty() => {
                ahead.min(self.blocks.holes + whole)
            }
            BlockSource::Any | BlockSource::Spare => self.blocks.holes + whole,
            BlockSource::EmptySegments => whole,
            BlockSource::Holes => self.blocks.holes,
        };
        let count = Some(available.min(most.into()) as u32)
            .filter(|&it| it >= least)
            .ok_or(Obstacle::Starved)?;
        let runs = self.blocks.lend(
            waiting.client,
            count,
            source != BlockSource::EmptySegments,
            &mut self.segments,
        );
        if source != BlockSource::Holes {
            self.blocks.openings_since_loan = 0;
            self.allocator.most_given = self.geometry.segment_bytes();
            self.policy.pace.add(u64::from(count) * u64::from(self.geometry.block_bytes()));
        }
        self.actions.push(Action::Send(waiting.client, ToClient::Blocks { request: number, runs }));
        Ok(())
    }

    /// Some runs that a client has named, with those of one segment that follow each other as one lot.
    fn lots(&self, runs: &[Run]) -> Result<Vec<Lot>, Violation> {
        let are_possible =
            self.geometry.has_blocks() && runs.iter().all(|&it| self.geometry.is_possible_run(it));
        are_possible.then_some(()).ok_or("it named impossible blocks")?;
        let mut lots = Vec::from_iter(runs.iter().map(|&it| self.geometry.locate(it)));
        lots.dedup_by(|next, last| (next.0 == last.0).then(|| last.1 = last.1 | next.1).is_some());
        Ok(lots)
    }

    pub(super) fn note_blocks(
        &mut self,
        client: ClientId,
        runs: &[Run],
        fate: BlockFate,
    ) -> Result<(), Violation> {
        // The node has retired blocks without waiting for a suspended client, so its word on them is outdated.
        let is_suspended = self.members[&client].suspension.is_some();
        for lot in self.lots(runs)? {
            match fate {
                BlockFate::Dead if is_suspended => self.blocks.doubt(lot, &mut self.segments),
                BlockFate::Dead => self.blocks.note_dead(lot, &mut self.segments),
                BlockFate::Renewed(expiry) => {
                    self.blocks.note_expiry(lot.0, expiry, &mut self.segments)
                }
                _ => self.take_blocks_back(client, lot, fate)?,
            }
        }
        Ok(())
    }

    fn take_blocks_back(
        &mut self,
        client: ClientId,
        lot: Lot,
        fate: BlockFate,
    ) -> Result<(), Violation> {
        self.blocks.end_loan(client, lot).ok_or("it returned blocks that it did not hold")?;
        let (bytes, expiry) = match fate {
            BlockFate::Written(expiry) => {
                (lot.1.count() * self.geometry.block_bytes(), Some(expiry))
            }
            BlockFate::Moved(expiry) => (0, Some(expiry)),
            BlockFate::InDoubt => (0, None),
            _ => {
                self.blocks.take_unused(lot, &mut self.segments);
                return Ok(());
            }
        };
        let age = match (fate, self.job_of(client)) {
            (BlockFate::Moved(_), Some(&mut Assignment::Blocks { moved_age: Some(age), .. })) => {
                age
            }
            _ => Age { sealed_at: self.segments.clock.advance(bytes.into()), was_kept: false },
        };
        if let BlockFate::Moved(_) = fate {
            self.totals.moved_bytes += u64::from(lot.1.count() * self.geometry.block_bytes());
        }
        self.blocks.take_written(lot, age, expiry, &mut self.segments);
        Ok(())
    }

    /// For a client whose last batch has ended: only the index can tell what it has made of its blocks.
    pub(super) fn doubt_blocks_of(&mut self, client: ClientId) {
        for lot in self
            .blocks
            .lots_of(client)
            .into_iter()
            .filter(|_| !planted(Mistake::LeakBlocksOfGoneClient))
        {
            reached("a client left with blocks");
            self.take_blocks_back(client, lot, BlockFate::InDoubt).expect("they are its own");
        }
    }

    fn assign_blocks(
        &mut self,
        client: ClientId,
        job: Job,
        keep: Keep,
        moved_age: Option<Age>,
    ) -> bool {
        self.assign(client, Assignment::Blocks { keep, moved_age, verdict: None }, job);
        true
    }

    /// Has a client look up the blocks that may have died unreported, or expired.
    pub(super) fn assign_doubted_blocks(&mut self, client: ClientId) -> bool {
        let most = if self.blocks.rests_until <= self.now { MOST_SEGMENTS } else { 0 };
        let suspects = std::iter::from_fn(|| self.blocks.give_suspects(client, &mut self.segments));
        let runs = Vec::from_iter(suspects.take(most).flatten());
        !runs.is_empty()
            && self.assign_blocks(client, Job::VerifyBlocks(runs, Keep::All), Keep::All, None)
    }

    /// The same, but after a loss of hints every block is doubted. That takes long, so unless a write would
    /// be refused it is done seldom, and a cache leaves it to eviction.
    pub(super) fn assign_doubted_blocks_in_shortage(
        &mut self,
        client: ClientId,
        is_last_resort: bool,
    ) -> bool {
        let is_due =
            is_last_resort || self.now >= self.blocks.next_recount && !self.geometry.shape().evicts;
        if is_due
            && self.blocks.losses_counted < self.segments.losses
            && !self.blocks.has_suspects()
            && !planted(Mistake::LeakBlocksOfLostReports)
        {
            self.blocks.losses_counted = self.segments.losses;
            self.blocks.next_recount =
                self.now + self.lease + RECOUNT_PAUSE * self.blocks.segments() as u32;
            self.blocks.doubt_all(&mut self.segments);
        }
        if is_last_resort {
            self.blocks.doubt_expired(self.time, &mut self.segments);
        }
        self.assign_doubted_blocks(client)
    }

    /// Has a client evict so many segments' worth of blocks, while they have a better claim to that than `rival`.
    pub(super) fn assign_block_eviction(
        &mut self,
        client: ClientId,
        segments: usize,
        rival: Claim,
        eviction: Eviction,
    ) -> bool {
        let (wanted, mut runs) =
            (segments.min(MOST_SEGMENTS) as u32 * self.geometry.blocks_per_segment(), Vec::new());
        let mut given = 0;
        while let Some((_, cohort)) =
            self.blocks.oldest(&self.segments.clock, eviction.order).filter(|it| it.0 >= rival)
            && given < wanted
            && self.blocks.rests_until <= self.now
        {
            let own = self.blocks.give_cohort(client, cohort, &mut self.segments);
            given += Run::total(&own);
            runs.extend(own);
        }
        given > 0
            && self.assign_blocks(
                client,
                Job::VerifyBlocks(runs, eviction.keep),
                eviction.keep,
                None,
            )
    }

    /// Has a client move the values of a sparse segment into the holes of others, if too few segments are
    /// free for what cannot use holes.
    pub(super) fn assign_evacuation(&mut self, client: ClientId, is_last_resort: bool) -> bool {
        let is_for_records = self.blocks.openings_since_loan >= 2;
        let wanted = if is_for_records { self.policy.plenty() } else { self.policy.reserve };
        let wanted = wanted + LEFT_BY_WHOLE.max(self.allocator.empty_segments_needed());
        let per_segment = self.geometry.blocks_per_segment();
        let most_used = if is_last_resort || self.allocator.is_starved {
            per_segment
        } else {
            per_segment / 4 * 3
        };
        let is_short = self.empty_or_coming() < wanted && self.blocks.rests_until <= self.now;
        let Some(id) =
            is_short.then(|| self.blocks.sparsest(most_used, &self.segments, self.now)).flatten()
        else {
            return false;
        };
        let (runs, age) = self.blocks.give_to_evacuate(client, id, &mut self.segments);
        self.assign_blocks(client, Job::Evacuate(runs), Keep::All, Some(age))
    }

    pub(super) fn note_verdict(
        &mut self,
        client: ClientId,
        found: &BlockVerdict,
    ) -> Result<(), Violation> {
        let is_expected =
            matches!(self.job_of(client), Some(Assignment::Blocks { verdict: None, .. }));
        is_expected.then_some(()).ok_or("it judged blocks without a job")?;
        let mut has_freed = found.evicted_keys > 0;
        for lot in self.lots(&found.unnamed)? {
            has_freed |= self.blocks.note_unnamed(client, lot, &mut self.segments);
        }
        found
            .expiries
            .iter()
            .for_each(|&(id, it)| self.blocks.note_expiry(id, it, &mut self.segments));
        self.totals.evicted_keys += u64::from(found.evicted_keys);
        if let Some(Assignment::Blocks { verdict, .. }) = self.job_of(client) {
            let poor = if found.kept_keys > 0 { Yield::Spared } else { Yield::Undecided };
            *verdict = Some(if has_freed { Yield::Fair } else { poor });
        }
        Ok(())
    }

    pub(super) fn end_block_job(
        &mut self,
        client: ClientId,
        keep: Keep,
        verdict: Option<Yield>,
        end: JobEnd,
    ) {
        let rest = self.now + self.lease / 2;
        if end == JobEnd::Stuck || end == JobEnd::Finished && verdict.is_none() {
            self.blocks.rests_until = rest;
        }
        let rest = if verdict.is_some() { rest } else { self.now };
        let segments = self.blocks.end_job(client, verdict.is_some(), rest, &mut self.segments);
        for freed in verdict.filter(|_| keep != Keep::All).into_iter().cycle().take(segments) {
            self.policy.note_yield(freed, keep);
        }
    }
}
