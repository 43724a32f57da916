//! The state machine for one hash of an owner table: reads the heads that have it, and swaps the slot of
//! one whose value has expired, or is to be evicted or moved.
//!
//! The hazard: a block is called unnamed while a head lists it. So a machine ends only when it has read every
//! head that its buckets name, and those buckets were current (I3). After any swap it looks again, unless
//! that head was the only one.

use fabric::{
    Batch, Span,
    hooks::{Mistake, planted, reached},
};
use layouts::{
    Address, Run,
    control::Keep,
    index::{KeyHash, Leaf, Slot},
    record::{Header, Record},
};

use super::{Survey, moving::Move};
use crate::{
    Error,
    protocol::{
        cleaner::uses::PostedUses,
        engine::{
            Abort, Machines, Overcome, Pinned, Posted, SessionLane, Stop, Worker, first, run_window,
        },
        index::{Cause, Probe, Probed, rebuild},
    },
    state::{Context, Uses},
};

/// A live slot of a large value with the hash's fingerprint.
struct Candidate {
    slot: Address,
    word: Slot,
    /// Its READs, once they are posted.
    reads: Option<(Span, Option<PostedUses>)>,
}

/// A head whose slot is to be swapped.
pub(super) struct Target {
    pub slot: Address,
    pub word: Slot,
    /// Its key and its body, unless it is damaged.
    pub record: Option<(Header, Vec<u8>, Vec<u8>)>,
    pub runs: Vec<Run>,
    pub uses: Uses,
    end: End,
    is_alone: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum End {
    Expired,
    Evicted,
    Moved,
}

enum Step {
    Look,
    ReadHeads,
    /// Clears the bytes for "read" of the values that are kept.
    Clear(Vec<PostedUses>),
    /// With the span of its CAS.
    Swap(Box<Target>, Span),
}

struct Inquiry {
    probe: Probe,
    candidates: Vec<Candidate>,
    step: Step,
    /// The copy of a value that is being moved, until a slot names it.
    moved: Option<Move>,
    /// Whether its value has been found not to fit elsewhere.
    is_stuck: bool,
}

#[derive(Clone, Copy)]
enum Obstacle {
    Frozen(Leaf),
    Copy,
}

impl Inquiry {
    fn start_over(&mut self) {
        (self.probe, self.step) = (Probe::new(self.probe.hash), Step::Look);
    }

    /// Says whether the hash has no head.
    fn look(&mut self, batch: &Batch, cx: &mut Context) -> Result<bool, Error> {
        match self.probe.absorb(batch, cx)? {
            Probed::Nothing | Probed::Moved => return Ok(false),
            Probed::Confirmed => {}
            Probed::Buckets(buckets) => {
                self.candidates.clear();
                let (mut among, is_head) =
                    (buckets.scan.matching, |it: Slot| it.is_live() && it.is_large());
                while let Some((place, word)) =
                    Some(buckets.find(among, is_head)).filter(|it| !it.0.is_empty())
                {
                    among = among.without(place);
                    let candidate =
                        Candidate { slot: self.probe.slot_address(place), word, reads: None };
                    self.candidates.extend(cx.view.can_follow(word).then_some(candidate));
                }
                if buckets.need_confirming() || buckets.leave_absence_in_doubt() {
                    self.probe.confirm();
                    return Ok(false);
                }
            }
        }
        self.step = Step::ReadHeads;
        Ok(self.candidates.is_empty())
    }

    /// Takes the heads. Says whether nothing is left to do.
    fn judge(&mut self, batch: &Batch, survey: &mut Survey, cx: &mut Context) -> bool {
        let (hash, is_alone, mut read) = (self.probe.hash, self.candidates.len() == 1, Vec::new());
        for Candidate { slot, word, reads } in std::mem::take(&mut self.candidates) {
            let (span, posted) = reads.expect("they were posted");
            let Some(stamp) = cx.view.stamp(word.address()) else {
                self.start_over();
                return false;
            };
            let uses = posted.map(|it| it.absorb(batch, cx)).unwrap_or_default();
            let record = Record::parse(batch.data(span), stamp);
            let runs =
                record.and_then(|it| it.header.head(it.body, &cx.geometry)).map(|it| it.runs);
            let end = match record.zip(runs.as_ref()) {
                None if survey.keep == Keep::All => None,
                None => Some(End::Evicted),
                Some((_, runs)) if !runs.iter().any(|&it| survey.has(it)) => continue,
                Some((it, _)) if KeyHash::of(it.key, &cx.geometry) != hash => continue,
                Some((it, _)) if cx.clock.has_passed(it.header.expiry()) => Some(End::Expired),
                Some(_) if survey.room.is_some() && !self.is_stuck => Some(End::Moved),
                Some(_) if survey.keep == Keep::All => None,
                Some(_) if survey.keep == Keep::Nothing => Some(End::Evicted),
                // A value gets one second chance, however many jobs have its blocks.
                Some((_, runs)) if !survey.has(Run { count: 1, ..runs[0] }) => None,
                Some(_) if uses.is_any() => {
                    survey.kept_keys += 1;
                    read.extend(posted.filter(|_| uses.is_read));
                    None
                }
                Some(_) => Some(End::Evicted),
            };
            match (end, record.zip(runs)) {
                (None, None) => survey.note_damaged(hash),
                (None, Some((it, runs))) => survey.note_named(runs, it.header.expiry()),
                (Some(end), sound) => {
                    let (record, runs) = sound
                        .map(|(it, runs)| ((it.header, it.key.to_vec(), it.body.to_vec()), runs))
                        .unzip();
                    let target = Target {
                        slot,
                        word,
                        record,
                        runs: runs.unwrap_or_default(),
                        uses,
                        end,
                        is_alone,
                    };
                    self.step = Step::Swap(target.into(), Span::NONE);
                    return false;
                }
            }
        }
        let is_done = read.is_empty();
        self.step = Step::Clear(read);
        is_done
    }

    /// After its CAS has won.
    fn count(&mut self, target: &Target, survey: &mut Survey, cx: &mut Context) {
        cx.note_garbage(target.word.address(), target.word.class().bytes());
        let new = self.moved.as_ref().map_or(Slot::DEAD, |it| it.word);
        cx.note_word(self.probe.hash, target.slot, new);
        survey.evicted_keys += u32::from(target.end == End::Evicted);
        match self.moved.take() {
            Some(moved) => moved.report(cx),
            None if target.record.is_none() => cx.reports.add_uncounted_garbage(),
            None => {
                reached("a value in blocks was removed");
                cx.report_dead_blocks(&target.runs);
            }
        }
    }
}

struct Inquiries<'a> {
    all: Vec<Inquiry>,
    survey: &'a mut Survey,
    failure: Option<Error>,
}

/// Adds what is found of some hashes to a survey.
pub(super) async fn inquire(
    worker: &mut Worker<impl SessionLane>,
    hashes: &[KeyHash],
    survey: &mut Survey,
) -> Result<(), Stop> {
    let new = |&hash| Inquiry {
        probe: Probe::new(hash),
        candidates: Vec::new(),
        step: Step::Look,
        moved: None,
        is_stuck: false,
    };
    let mut window = Inquiries { all: hashes.iter().map(new).collect(), survey, failure: None };
    run_window(worker, &mut window).await?;
    window.failure.map_or(Ok(()), |error| Err(error.into()))
}

impl Machines for Inquiries<'_> {
    type Obstacle = Obstacle;

    async fn begin(&mut self, _: &mut Pinned<impl SessionLane>) -> u64 {
        first(self.all.len())
    }

    fn post(&mut self, index: usize, batch: &mut Batch, cx: &mut Context) -> Posted<Obstacle> {
        let it = &mut self.all[index];
        match &mut it.step {
            Step::Look => it.probe.post(batch, cx),
            Step::ReadHeads => {
                for Candidate { word, reads, .. } in &mut it.candidates {
                    let uses =
                        cx.geometry.shape().evicts.then(|| PostedUses::post(*word, batch, cx));
                    *reads = Some((batch.read(word.address(), word.class().bytes()), uses));
                }
            }
            Step::Clear(all) => all.iter().for_each(|it| it.clear_read(batch)),
            Step::Swap(target, _) if target.word.is_frozen() => {
                return Posted::Blocked(Obstacle::Frozen(it.probe.leaf));
            }
            Step::Swap(target, _) if target.end == End::Moved && it.moved.is_none() => {
                return Posted::Blocked(Obstacle::Copy);
            }
            Step::Swap(target, span) => {
                let new = it.moved.as_ref().map_or(Slot::DEAD, |it| it.post(target, batch, cx));
                *span = cx.marks.swap(target.slot, [target.word, new], cx.view.epoch(), batch);
            }
        }
        Posted::Verbs
    }

    fn absorb(&mut self, index: usize, batch: &Batch, cx: &mut Context) -> bool {
        let it = &mut self.all[index];
        match std::mem::replace(&mut it.step, Step::Look) {
            Step::Look => it.look(batch, cx).unwrap_or_else(|error| {
                self.failure = Some(error);
                true
            }),
            Step::ReadHeads => it.judge(batch, self.survey, cx),
            Step::Clear(_) => true,
            Step::Swap(target, span) if batch.word(span) == target.word.0 => {
                it.count(&target, self.survey, cx);
                target.is_alone
            }
            Step::Swap(..) => {
                reached("a head changed under its cleaner");
                self.discard_record(index, cx);
                planted(Mistake::CleanerGivesBlocksUp)
            }
        }
    }

    fn has_swapped(&mut self, index: usize, batch: &Batch) -> bool {
        matches!(&self.all[index].step, Step::Swap(target, span) if batch.word(*span) == target.word.0)
    }

    async fn overcome(
        &mut self,
        index: usize,
        obstacle: Obstacle,
        section: &mut Pinned<impl SessionLane>,
    ) -> Result<Overcome, Abort> {
        let it = &mut self.all[index];
        match (obstacle, &it.step) {
            (Obstacle::Frozen(leaf), _) => {
                rebuild(section, leaf, Cause::Moving).await.map(|_| Overcome::RestartAll)
            }
            (Obstacle::Copy, Step::Swap(target, _)) => {
                it.moved = Move::copy(target, it.probe.hash, self.survey, section).await?;
                if it.moved.is_none() {
                    it.is_stuck = true;
                    it.start_over();
                }
                Ok(Overcome::Finished(0))
            }
            (Obstacle::Copy, _) => unreachable!("only a swap needs a copy"),
        }
    }

    fn restart(&mut self, index: usize) {
        self.all[index].start_over();
    }

    fn discard_record(&mut self, index: usize, cx: &mut Context) {
        self.all[index].moved.take().into_iter().for_each(|it| it.discard(self.survey, cx));
    }

    fn fail(&mut self, index: usize, error: Error, cx: &mut Context) {
        self.discard_record(index, cx);
        self.failure = Some(error);
    }

    fn lose_track(&mut self, index: usize, cx: &mut Context) {
        self.all[index].moved.take().into_iter().for_each(|it| it.doubt(cx));
    }
}
