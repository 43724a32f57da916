//! An operation in flight: the call that it needs next, and what each reply means for it.
//!
//! ```text
//! read                             Read
//! insert, update of all fields     Put
//! update of one field              Fetch -> Swap, again while the swap is rejected
//! read-modify-write                Read -> Put, or Read -> Swap and then as above
//! ```

use std::fmt::Display;

use fastrand::Rng;

use crate::{
    measure::{Measurements, Status},
    store::{Call, Cost, Reply},
    workload::{Key, Kind, Records, Value, Workload},
};

/// An update that has lost every race for this long fails.
const CONTENTION_LIMIT_NS: u64 = 60_000_000_000;
const NOT_LOADED: &str = "no such record; run `ycsb load` first, with the same recordcount, \
                          insertorder and zeropadding";
const OTHER_SHAPE: &str = "the record has other fields; load it with the same fieldcount";
const OTHER_BYTES: &str = "the value is not the one expected; it is damaged, or was written with \
                           another fieldcount or fieldlength or without dataintegrity=true";

/// The call that an operation makes next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Step {
    /// A get that the report counts as a READ.
    Read,
    /// A get that is part of an update.
    Fetch,
    Put,
    Swap,
}

/// The start of something timed, in nanoseconds from the start of the stage, and its cost so far.
#[derive(Clone, Copy, Default)]
pub struct Span {
    pub start_ns: u64,
    pub due_ns: u64,
    pub cost: Cost,
}

/// One place in a thread's pipeline. Its buffers serve one operation after another.
pub struct Operation {
    pub kind: Kind,
    pub step: Step,
    pub key: Key,
    pub value: Value,
    /// The field that an update of one field changes.
    pub field: usize,
    /// An insert's position among a run's inserts.
    pub position: u64,
    /// Whether the value just read failed verification.
    pub damaged: bool,
    pub whole: Span,
    /// The writing half of a read-modify-write.
    write: Span,
    version: u64,
}

/// What became of an operation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Continues,
    Ended(Status),
}

/// Where a thread's operations are written down.
pub struct Ledger<'a> {
    pub records: &'a Records,
    pub measurements: Measurements,
    /// Whether to measure from the intended start as well.
    pub intended: bool,
    /// Whether the batch in hand was timed.
    pub timed: bool,
    /// When the replies in hand arrived, or else the last that were timed.
    pub now_ns: u64,
    /// Not the source's, so that races lost do not change which operations a seed gives.
    pub rng: Rng,
}

impl Ledger<'_> {
    /// Records an operation as done, if this reply is the success of a simple one.
    #[inline(always)]
    pub fn accept(&mut self, kind: Kind, reply: Reply, span: &Span) -> bool {
        let is_done = matches!(
            (kind, reply),
            (Kind::Read, Reply::Value(..)) | (Kind::Update | Kind::Insert, Reply::Written)
        );
        if is_done {
            self.record(kind, Status::Ok, span);
            self.measurements.succeeded += 1;
        }
        is_done
    }

    #[inline(always)]
    fn record(&mut self, kind: Kind, status: Status, span: &Span) {
        let tally = &mut self.measurements.tallies[kind as usize];
        let failed = usize::from(status != Status::Ok);
        tally.returns[status as usize] += 1;
        tally.cost += span.cost;
        if !self.timed {
            return;
        }
        tally.actual[failed].record(self.now_ns - span.start_ns);
        if self.intended {
            tally.intended[failed].record(self.now_ns - span.due_ns.min(span.start_ns));
        }
    }
}

impl Operation {
    pub fn new(workload: &Workload) -> Self {
        Self {
            kind: Kind::Read,
            step: Step::Read,
            key: Key::new(workload.naming),
            value: Value::default(),
            field: 0,
            position: 0,
            damaged: false,
            whole: Span::default(),
            write: Span::default(),
            version: 0,
        }
    }

    #[inline(always)]
    pub fn call<'a>(&'a self, records: &'a Records) -> Call<'a> {
        let key = self.key.bytes();
        match self.step {
            Step::Read | Step::Fetch => Call::Get(key),
            Step::Put => Call::Put(key, records.bytes(&self.value)),
            Step::Swap => Call::CompareAndSwap(key, self.version, records.bytes(&self.value)),
        }
    }

    /// Takes the reply to its [call](Self::call).
    #[inline(always)]
    pub fn advance(&mut self, reply: Reply, cost: Cost, ledger: &mut Ledger) -> Outcome {
        self.whole.cost += cost;
        if !self.damaged && ledger.accept(self.kind, reply, &self.whole) {
            return Outcome::Ended(Status::Ok);
        }
        self.advance_further(reply, cost, ledger)
    }

    /// Everything but the successful end of a simple operation.
    fn advance_further(&mut self, reply: Reply, cost: Cost, ledger: &mut Ledger) -> Outcome {
        self.write.cost += cost;
        match (self.step, reply) {
            (Step::Read, Reply::Value(..)) if self.damaged => {
                self.fail(Status::UnexpectedState, &OTHER_BYTES, ledger)
            }
            (Step::Read | Step::Fetch, Reply::Value(old, version)) => {
                self.prepare_write(old, version, ledger)
            }
            (Step::Read | Step::Fetch, Reply::Missing) => {
                self.fail(Status::NotFound, &NOT_LOADED, ledger)
            }
            (Step::Put | Step::Swap, Reply::Written) => self.end(Status::Ok, ledger),
            (Step::Swap, Reply::Rejected | Reply::Missing) => {
                if ledger.now_ns - self.whole.start_ns > CONTENTION_LIMIT_NS {
                    return self.fail(Status::Error, &"it lost every race for a minute", ledger);
                }
                self.step = Step::Fetch;
                Outcome::Continues
            }
            (_, Reply::Failed(cause)) => self.fail(Status::Error, cause, ledger),
            _ => self.fail(Status::Error, &"the store's reply does not fit the call", ledger),
        }
    }

    fn prepare_write(&mut self, old: &[u8], version: u64, ledger: &mut Ledger) -> Outcome {
        if self.step == Step::Read {
            ledger.record(Kind::Read, Status::Ok, &self.whole);
            self.write = Span { start_ns: ledger.now_ns, cost: Cost::default(), ..self.whole };
        }
        let (records, key) = (ledger.records, self.key.bytes());
        if records.partial_updates {
            (self.step, self.version) = (Step::Swap, version);
            if !records.change(&mut self.value, old, key, self.field, &mut ledger.rng) {
                return self.fail(Status::UnexpectedState, &OTHER_SHAPE, ledger);
            }
        } else {
            self.step = Step::Put;
            records.build(&mut self.value, key, &mut ledger.rng);
        }
        Outcome::Continues
    }

    #[cold]
    fn fail(&mut self, status: Status, cause: &dyn Display, ledger: &mut Ledger) -> Outcome {
        ledger.measurements.first_failure.get_or_insert_with(|| {
            let (kind, key) = (self.kind.name(), self.key.bytes().escape_ascii());
            (ledger.now_ns, format!("{kind} of {key}: {cause}"))
        });
        self.damaged = false;
        self.end(status, ledger)
    }

    fn end(&self, status: Status, ledger: &mut Ledger) -> Outcome {
        match (self.kind, self.step) {
            (Kind::ReadModifyWrite, Step::Read) => ledger.record(Kind::Read, status, &self.whole),
            (Kind::ReadModifyWrite, _) => ledger.record(Kind::Update, status, &self.write),
            _ => {}
        }
        ledger.record(self.kind, status, &self.whole);
        match status {
            Status::Ok => ledger.measurements.succeeded += 1,
            _ => ledger.measurements.failed += 1,
        }
        Outcome::Ended(status)
    }
}
