//! The measuring loop: fill the pipeline, hand it to the store, read the clock, take the replies.
//!
//! Once its buffers have grown it allocates nothing. An operation that needs another call keeps
//! its place at the front of the pipeline, and new ones fill the rest.

use std::{mem, sync::atomic::Ordering, time::Instant};

use super::{
    Shared, Stage,
    operation::{Ledger, Operation, Outcome, Span, Step},
    pace::Pace,
    source::Source,
};
use crate::{
    Phase,
    config::Share,
    measure::{Measurements, Status},
    store::{Cost, Reply, Session},
    workload::Kind,
};

/// Long enough for a failover, and short enough not to wait out every call to a dead store.
const OUTAGE_LIMIT_NS: u64 = 30_000_000_000;

/// One thread's state during one stage.
pub struct Worker<'a> {
    shared: &'a Shared<'a>,
    thread: usize,
    phase: Phase,
    start: Instant,
    deadline_ns: u64,
    source: Source<'a>,
    pace: Option<Pace>,
    pipeline: Vec<Operation>,
    ledger: Ledger<'a>,
    /// When the store last gave anything but an error.
    answered_ns: u64,
    /// How many batches are to pass before one is timed.
    untimed: u16,
}

impl<'a> Worker<'a> {
    pub fn new(shared: &'a Shared, stage: &Stage, thread: Share, start: Instant) -> Self {
        let plan = shared.plan;
        let deadline_ns = stage.time_limit.and_then(|limit| limit.as_nanos().try_into().ok());
        let stream = plan.seed ^ plan.client.index << 48 ^ thread.index << 32;
        Self {
            shared,
            thread: thread.index as usize,
            phase: stage.phase,
            start,
            deadline_ns: deadline_ns.unwrap_or(u64::MAX),
            source: Source::new(shared, stage, thread),
            pace: stage.target.map(|target| Pace::new(target, thread)),
            pipeline: (0..stage.pipeline).map(|_| Operation::new(&plan.workload)).collect(),
            ledger: Ledger {
                records: &plan.workload.records,
                measurements: Measurements::default(),
                intended: plan.output.intended,
                timed: true,
                now_ns: 0,
                rng: fastrand::Rng::with_seed(stream),
            },
            answered_ns: 0,
            untimed: 0,
        }
    }

    /// Does this thread's part of the stage, and returns when the last reply came.
    #[inline(never)]
    pub fn run(mut self, session: &mut impl Session) -> Instant {
        let (shared, records) = (self.shared, self.ledger.records);
        // Alone and unchecked, an operation starts when the last one ended: the few nanoseconds
        // between them are less than a second reading of the clock would add.
        let alone = self.pipeline.len() == 1 && self.pace.is_none();
        let back_to_back = alone && !records.integrity && shared.plan.sample == 1;
        let mut collections = shared.collections.load(Ordering::Relaxed);
        let (mut carried, mut ended) = (0, 0);
        self.ledger.now_ns = self.clock_ns();
        loop {
            let asked = shared.collections.load(Ordering::Relaxed);
            if asked != mem::replace(&mut collections, asked) {
                self.hand_in();
                self.ledger.now_ns = self.clock_ns();
            }
            let open = self.ledger.now_ns < self.deadline_ns && shared.stopped().is_none();
            if open && self.untimed > 0 {
                ended += self.run_untimed(session);
            }
            let calls = if open { self.fill(carried) } else { carried };
            if calls == 0 {
                match &self.pace {
                    Some(pace) if open && self.source.remaining() > 0 => {
                        pace.wait(self.ledger.now_ns);
                    }
                    _ => break,
                }
                self.ledger.now_ns = self.clock_ns();
                continue;
            }

            let paused = mem::take(&mut self.source.paused);
            let timed = self.untimed == 0;
            self.untimed = if timed { shared.plan.sample } else { self.untimed } - 1;
            let knows_time = !timed || (back_to_back && !paused);
            let sent_ns = if knows_time { self.ledger.now_ns } else { self.clock_ns() };
            session.execute(self.pipeline[..calls].iter().map(|operation| operation.call(records)));
            self.ledger.timed = timed;
            if timed {
                self.ledger.now_ns = self.clock_ns();
            }

            if records.integrity {
                self.verify(session, calls);
            }
            carried = self.settle(session, carried, calls, sent_ns);
            ended += (calls - carried) as u64;
            shared.progress[self.thread].0.store(ended, Ordering::Relaxed);
        }
        let end = Instant::now();
        self.hand_in();
        end
    }

    /// Does the untimed batches whose calls the source can lend, which saves building an
    /// [`Operation`] for each. Returns how many operations those were.
    #[inline(never)]
    fn run_untimed(&mut self, session: &mut impl Session) -> u64 {
        let (depth, mut ended) = (self.pipeline.len(), 0);
        self.ledger.timed = false;
        while self.untimed > 0
            && let Some(places) = self.source.lend(depth)
        {
            self.untimed -= 1;
            session.execute(places.clone().map(|place| self.source.lent(place).1));
            for (index, place) in places.enumerate() {
                let span = Span { cost: session.cost(index), ..Span::default() };
                if !self.ledger.accept(self.source.lent(place).0, session.reply(index), &span) {
                    self.source.adopt(place, &mut self.pipeline[0]);
                    self.pipeline[0].advance(session.reply(index), span.cost, &mut self.ledger);
                    self.untimed = 0;
                }
            }
            ended += depth as u64;
        }
        ended
    }

    #[inline]
    fn clock_ns(&self) -> u64 {
        self.start.elapsed().as_nanos() as u64
    }

    fn hand_in(&mut self) {
        self.shared.collected().add(&mem::take(&mut self.ledger.measurements));
    }

    /// Begins the operations that fit and are due, and returns how many are now in flight.
    #[inline]
    fn fill(&mut self, carried: usize) -> usize {
        let room = self.source.remaining().min((self.pipeline.len() - carried) as u64) as usize;
        for (begun, operation) in self.pipeline[carried..][..room].iter_mut().enumerate() {
            operation.whole.due_ns = match &mut self.pace {
                None => u64::MAX,
                Some(pace) => match pace.take(self.ledger.now_ns) {
                    Some(due_ns) => due_ns,
                    None => return carried + begun,
                },
            };
            self.source.begin(operation);
        }
        carried + room
    }

    /// Checks the values just read. They share the time that it takes equally.
    fn verify(&mut self, session: &impl Session, calls: usize) {
        let mut counts = [0; 2];
        for (index, operation) in self.pipeline[..calls].iter_mut().enumerate() {
            if let (Step::Read, Reply::Value(value, _)) = (operation.step, session.reply(index)) {
                operation.damaged = !self.ledger.records.verify(operation.key.bytes(), value);
                counts[usize::from(operation.damaged)] += 1;
            }
        }
        let elapsed_ns = self.clock_ns() - self.ledger.now_ns;
        let each_ns = elapsed_ns / (counts[0] + counts[1]).max(1);
        let tally = &mut self.ledger.measurements.tallies[Kind::Verify as usize];
        for (failed, status) in [Status::Ok, Status::UnexpectedState].into_iter().enumerate() {
            tally.returns[status as usize] += counts[failed];
            tally.actual[failed].record_many(each_ns, counts[failed]);
        }
    }

    /// Gives each operation its reply, moves those that continue to the front, and counts them.
    #[inline]
    fn settle(&mut self, session: &impl Session, old: usize, calls: usize, sent_ns: u64) -> usize {
        let (mut carried, mut errors) = (0, 0);
        for index in 0..calls {
            let operation = &mut self.pipeline[index];
            if index >= old {
                operation.whole.start_ns = sent_ns;
                operation.whole.cost = Cost::default();
            }
            match operation.advance(session.reply(index), session.cost(index), &mut self.ledger) {
                Outcome::Continues => {
                    self.pipeline.swap(carried, index);
                    carried += 1;
                }
                Outcome::Ended(status) => {
                    errors += usize::from(status == Status::Error);
                    if operation.kind == Kind::Insert && self.phase == Phase::Run {
                        self.shared.inserts.end(operation.position);
                    }
                }
            }
        }
        if errors < calls {
            self.answered_ns = self.ledger.now_ns;
        } else {
            // Each may have waited out a deadline, so the time is no longer roughly known.
            self.untimed = 0;
        }
        if errors > 0 && self.phase == Phase::Load {
            self.shared.abandon("an insert failed");
        } else if self.ledger.now_ns - self.answered_ns > OUTAGE_LIMIT_NS {
            self.shared.abandon("the store gave only errors for 30 seconds");
        }
        carried
    }
}
