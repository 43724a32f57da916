//! Finds out for the node which blocks are in use, and evicts or moves their values.
//!
//! The node gives a job only blocks whose writes have ended. So the owner table names the only key that
//! can have each, and a block is free if that key's current head does not list it.

mod inquiry;
mod moving;

use std::collections::{BTreeMap, BTreeSet};

use fabric::hooks::reached;
use layouts::{
    BlockSet, Geometry, Moment, Run, SegmentId,
    control::{BlockFate, BlockSource, BlockVerdict, Keep, ToNode},
    index::KeyHash,
};

use self::inquiry::inquire;
use crate::{
    protocol::engine::{Pinned, SessionLane, Stop, WINDOW, Worker},
    state::BlockList,
};

/// One job's blocks, and what is known of them so far.
struct Survey {
    geometry: Geometry,
    keep: Keep,
    /// For an evacuation: the blocks that values are moved to.
    room: Option<BlockList>,
    segments: BTreeMap<SegmentId, Surveyed>,
    /// The hash in the owner table for each block.
    owners: Vec<(u32, KeyHash)>,
    evicted_keys: u32,
    kept_keys: u32,
}

#[derive(Default)]
struct Surveyed {
    given: BlockSet,
    named: BlockSet,
    expiry: Option<Moment>,
}

impl Survey {
    fn new(runs: &[Run], keep: Keep, geometry: Geometry) -> Self {
        let mut segments = BTreeMap::<_, Surveyed>::new();
        for (segment, set) in runs.iter().map(|&it| geometry.locate(it)) {
            let given = &mut segments.entry(segment).or_default().given;
            *given = *given | set;
        }
        Self {
            geometry,
            keep,
            room: None,
            segments,
            owners: Vec::new(),
            evicted_keys: 0,
            kept_keys: 0,
        }
    }

    /// Whether the job has any block of a run.
    fn has(&self, run: Run) -> bool {
        let (segment, set) = self.geometry.locate(run);
        self.segments.get(&segment).is_some_and(|it| !(it.given & set).is_empty())
    }

    /// Notes the runs of a value that stays.
    fn note_named(&mut self, runs: impl IntoIterator<Item = Run>, expiry: Moment) {
        for (segment, set) in runs.into_iter().map(|it| self.geometry.locate(it)) {
            if let Some(it) = self.segments.get_mut(&segment) {
                it.named = it.named | set;
                it.expiry =
                    it.expiry.into_iter().chain((expiry != Moment::NEVER).then_some(expiry)).min();
            }
        }
    }

    /// A head that is damaged cannot say which blocks it has, so all that have its hash stay.
    fn note_damaged(&mut self, hash: KeyHash) {
        let own = self.owners.iter().filter(|it| it.1 == hash);
        self.note_named(Vec::from_iter(own.map(|it| Run { first: it.0, count: 1 })), Moment::NEVER);
    }

    fn verdict(&self) -> BlockVerdict {
        let unnamed =
            |(&segment, it): (_, &Surveyed)| self.geometry.runs(segment, it.given - it.named);
        BlockVerdict {
            unnamed: self.segments.iter().flat_map(unnamed).collect(),
            expiries: self.segments.iter().filter_map(|(&id, it)| Some((id, it.expiry?))).collect(),
            evicted_keys: self.evicted_keys,
            kept_keys: self.kept_keys,
        }
    }

    async fn run(
        &mut self,
        worker: &mut Worker<impl SessionLane>,
        runs: &[Run],
    ) -> Result<(), Stop> {
        worker.deadline().renew();
        self.owners = worker.pinned(async |section| read_owners(section, runs).await).await?;
        let (mut seen, mut hashes) =
            (BTreeSet::new(), Vec::from_iter(self.owners.iter().map(|it| it.1)));
        hashes.dedup();
        hashes.retain(|&it| seen.insert(it));
        for window in hashes.chunks(WINDOW) {
            worker.deadline().renew();
            inquire(worker, window, self).await?;
        }
        worker.reports().add_to_cleaned(ToNode::Verified(self.verdict()));
        Ok(())
    }
}

async fn read_owners(
    section: &mut Pinned<impl SessionLane>,
    mut runs: &[Run],
) -> Result<Vec<(u32, KeyHash)>, Stop> {
    let mut owners = Vec::new();
    while !runs.is_empty() {
        section.batch.clear();
        let mut posted = Vec::new();
        while let Some(&run) = (!section.batch.is_full()).then(|| runs.split_off_first()).flatten()
        {
            let (address, bytes) = section.cx.geometry.owners_of(run);
            posted.push((run, section.batch.read(address, bytes)));
        }
        section.slow_round_trip().await?;
        for (run, span) in posted {
            let words = section.batch.data(span).as_chunks().0.iter();
            owners.extend(run.blocks().zip(words.map(|it| KeyHash(u64::from_le_bytes(*it)))));
        }
    }
    Ok(owners)
}

/// Reports which of some blocks no slot names, once it has removed the values that are not to be kept.
pub async fn verify_blocks(
    worker: &mut Worker<impl SessionLane>,
    runs: &[Run],
    keep: Keep,
) -> Result<(), Stop> {
    Survey::new(runs, keep, worker.session().geometry).run(worker, runs).await
}

/// The same, once it has moved their values to other blocks.
pub async fn evacuate(worker: &mut Worker<impl SessionLane>, runs: &[Run]) -> Result<(), Stop> {
    reached("blocks were evacuated");
    let (count, mut survey) =
        (Run::total(runs), Survey::new(runs, Keep::All, worker.session().geometry));
    let holes = match worker.await_blocks((1, count), BlockSource::Holes).await {
        Err(Stop::Failed(crate::Error::Full)) => Vec::new(),
        result => result?,
    };
    survey.room = Some(holes.into());
    let result = survey.run(worker, runs).await;
    worker.reports().add_blocks(survey.room.iter().flat_map(BlockList::runs), BlockFate::Unused);
    result
}
