//! One thread's stream of new operations.

use std::ops::Range;

use fastrand::Rng;
use layouts::xxh3;

use super::{
    Shared, Stage,
    operation::{Operation, Step},
};
use crate::{
    Phase,
    config::Share,
    store::Call,
    workload::{Chooser, Decimals, Inserts, Kind, Workload},
};

/// Operations are chosen this many at a time, which is several times cheaper than one by one.
const BLOCK: usize = 64;

pub struct Source<'a> {
    workload: &'a Workload,
    inserts: &'a Inserts,
    phase: Phase,
    /// The part of the stage's work that this thread has still to begin.
    work: Range<u64>,
    rng: Rng,
    chooser: Chooser,
    /// The operations chosen ahead, of which those in `ready` have not begun.
    kinds: [Kind; BLOCK],
    keys: Decimals<BLOCK>,
    ready: Range<usize>,
    /// Whether [`Self::lend`] may be used: every operation is a get, or a put of a pooled value.
    lends: bool,
    values: [&'a [u8]; BLOCK],
    /// Set on choosing a block, which takes too long to count in an operation's latency.
    pub paused: bool,
}

impl<'a> Source<'a> {
    pub fn new(shared: &'a Shared, stage: &Stage, thread: Share) -> Self {
        let plan = shared.plan;
        let stream = format!("{} {} {} {}", plan.seed, plan.client.index, thread.index, stage.name);
        let Workload { records, naming, insert_fraction, single_calls, .. } = &plan.workload;
        let is_plain = stage.phase == Phase::Run && *single_calls && *insert_fraction == 0.0;
        Self {
            lends: plan.sample > 1 && is_plain && records.is_pooled() && naming.is_short(),
            values: [&[]; BLOCK],
            workload: &plan.workload,
            inserts: &shared.inserts,
            phase: stage.phase,
            work: stage.work.as_ref().map_or(0..u64::MAX, |work| thread.part(work)),
            rng: Rng::with_seed(xxh3::hash(stream.as_bytes())),
            chooser: plan.workload.chooser.clone(),
            kinds: [Kind::Insert; BLOCK],
            keys: Decimals::new(),
            ready: 0..0,
            paused: false,
        }
    }

    #[inline]
    pub fn remaining(&self) -> u64 {
        self.work.end - self.work.start
    }

    /// Makes `operation` the next one. There must be one [remaining](Self::remaining).
    #[inline(always)]
    pub fn begin(&mut self, operation: &mut Operation) {
        if self.ready.is_empty() {
            self.choose_block();
        }
        let nth = self.ready.start % BLOCK;
        self.ready.start += 1;
        self.work.start += 1;

        let (Workload { naming, records, .. }, kind) = (self.workload, self.kinds[nth]);
        if self.phase == Phase::Run && kind == Kind::Insert {
            operation.position = self.inserts.begin();
            let mut index = [operation.position];
            self.inserts.records(&mut index);
            operation.key.set_one(naming.number(index[0]));
        } else {
            operation.key.set(&self.keys, nth);
        }
        operation.kind = kind;
        operation.step = match kind {
            Kind::Read | Kind::ReadModifyWrite => Step::Read,
            Kind::Update if records.partial_updates => Step::Fetch,
            _ => {
                records.build(&mut operation.value, operation.key.bytes(), &mut self.rng);
                Step::Put
            }
        };
        if records.partial_updates && kind != Kind::Read {
            operation.field = records.choose_field(&mut self.rng);
        }
    }

    /// Begins `count` operations where they lie, and returns their places, if it can.
    #[inline(always)]
    pub fn lend(&mut self, count: usize) -> Option<Range<usize>> {
        if self.lends && self.ready.is_empty() && self.remaining() > 0 {
            self.choose_block();
        }
        if !self.lends || self.ready.len() < count {
            return None;
        }
        let places = self.ready.start..self.ready.start + count;
        self.ready.start = places.end;
        self.work.start += count as u64;
        for place in places.clone().filter(|&place| self.kinds[place % BLOCK] != Kind::Read) {
            self.values[place % BLOCK] = self.workload.records.pooled(&mut self.rng);
        }
        Some(places)
    }

    /// The kind and the call of an operation just [lent](Self::lend).
    #[inline(always)]
    pub fn lent(&self, place: usize) -> (Kind, Call<'_>) {
        let place = place % BLOCK;
        match (self.kinds[place], self.keys.name(place)) {
            (Kind::Read, key) => (Kind::Read, Call::Get(key)),
            (kind, key) => (kind, Call::Put(key, self.values[place])),
        }
    }

    /// Makes `operation` one that was lent, as far as taking its reply needs.
    pub fn adopt(&self, place: usize, operation: &mut Operation) {
        operation.key.set(&self.keys, place);
        operation.kind = self.kinds[place];
        operation.step = if operation.kind == Kind::Read { Step::Read } else { Step::Put };
        operation.whole.cost = Default::default();
    }

    /// Chooses no more than will be used, which keeps gaps out of `sequential`.
    #[inline(never)]
    fn choose_block(&mut self) {
        let Workload { mix, naming, .. } = *self.workload;
        let mut count = self.remaining().min(BLOCK as u64) as usize;
        let mut numbers = [0; BLOCK];
        // A copy can stay in a register.
        let mut rng = self.rng.clone();
        let numbers = if self.phase == Phase::Load {
            numbers.iter_mut().zip(self.work.clone()).for_each(|(number, index)| *number = index);
            &mut numbers[..count]
        } else {
            // A block ends with its first insert, so that the next can choose the new record.
            let mut keys = 0;
            while keys < count {
                self.kinds[keys] = mix.choose(rng.u32(..));
                if self.kinds[keys] == Kind::Insert {
                    count = keys + 1;
                    break;
                }
                keys += 1;
            }
            let numbers = &mut numbers[..keys];
            if keys > 0 {
                self.chooser.fill(numbers, self.inserts.existing(), &mut rng);
            }
            self.inserts.records(numbers);
            numbers
        };
        numbers.iter_mut().for_each(|number| *number = naming.number(*number));
        self.keys.convert(numbers);
        if self.lends {
            self.keys.add_prefixes(count, naming);
        }
        (self.rng, self.ready, self.paused) = (rng, 0..count, count > 1);
    }
}
