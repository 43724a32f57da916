//! A window of calls: checks them, steps an [`Operation`] for each, and records their results.

#![expect(clippy::manual_async_fn, reason = "`inline` on an async fn does not reach its body")]

mod bulk;

use fabric::{
    Batch, Cost,
    hooks::{Mistake, planted, reached},
};
use layouts::{Address, index::KeyHash};

use self::bulk::Blocked;
use super::{
    holdup::{Holdup, OnShortage},
    limits::check_limits,
    operation::{Obstacle, Operation, RecordOrigin, Stepped},
    order::{Predecessors, Turn},
    outcome::{CallResult, Outcome, Sink},
};
use crate::{
    Call, Error,
    protocol::{
        engine::{
            Abort, AfterBuckets, FastPath, Machines, Overcome, Pinned, Posted, SessionLane, Stop,
            WINDOW, Worker, indices, run_window,
        },
        index::{Needs, rebuild},
    },
    state::Context,
    types::Usage,
};

/// Carries out those of at most [`WINDOW`] calls whose outcome is pending. Calls on one key take
/// effect in order. Says whether any was put off for contention or memory. After an error none is put
/// off, and a call that is still pending has changed nothing.
///
/// `operations` is only memory, which the caller keeps so that a warm call allocates nothing.
#[inline(always)]
pub fn attempt_calls(
    worker: &mut Worker<impl SessionLane>,
    operations: &mut Vec<Operation>,
    calls: &[Call<'_>],
    results: &mut [CallResult],
    sink: Sink<'_, '_>,
    on_shortage: OnShortage,
) -> impl Future<Output = Result<bool, Stop>> {
    if operations.len() < calls.len() {
        operations.resize_with(calls.len(), || Operation::BLANK);
    }
    run_machines(worker, &mut operations[..calls.len()], calls, results, sink, on_shortage)
}

/// Like [`attempt_calls`], for the client's own purposes. A call that is put off goes on at once, in a
/// new pinned section.
pub async fn run_calls(
    worker: &mut Worker<impl SessionLane>,
    operations: &mut Vec<Operation>,
    calls: &[Call<'_>],
    results: &mut [CallResult],
    Sink { values, buffers }: Sink<'_, '_>,
) -> Result<(), Stop> {
    loop {
        let sink = Sink { values, buffers };
        if !attempt_calls(worker, operations, calls, results, sink, OnShortage::Wait).await? {
            return Ok(());
        }
        Holdup::resume_all(results);
    }
}

/// Carries out one call that returns no value, for the client's own purposes.
pub(crate) async fn run_alone(
    worker: &mut Worker<impl SessionLane>,
    call: Call<'_>,
) -> Result<(Outcome, RecordOrigin), Stop> {
    let (mut operations, mut results) = (Vec::new(), [CallResult::PENDING]);
    Box::pin(run_calls(worker, &mut operations, &[call], &mut results, Sink::new(&mut Vec::new())))
        .await?;
    let [CallResult { outcome, .. }] = results;
    Ok((outcome, operations[0].origin()))
}

/// The state machine of one call: an [`Operation`], or one that is built around an operation and
/// takes some of its steps in another way. The mapped fast path goes straight to the operation.
pub trait CallMachine {
    fn operation(&mut self) -> &mut Operation;

    fn post(&mut self, call: &Call<'_>, batch: &mut Batch, cx: &mut Context) -> Posted<Obstacle>;

    /// Takes the results of any verbs but a CAS that has won.
    fn absorb(
        &mut self,
        call: &Call<'_>,
        batch: &Batch,
        sink: &mut Sink<'_, '_>,
        cx: &mut Context,
    ) -> Stepped;
}

impl CallMachine for Operation {
    #[inline(always)]
    fn operation(&mut self) -> &mut Operation {
        self
    }

    #[inline(always)]
    fn post(&mut self, call: &Call<'_>, batch: &mut Batch, cx: &mut Context) -> Posted<Obstacle> {
        self.post(call, Needs::of(call.kind), batch, cx)
    }

    #[inline(always)]
    fn absorb(
        &mut self,
        call: &Call<'_>,
        batch: &Batch,
        sink: &mut Sink<'_, '_>,
        cx: &mut Context,
    ) -> Stepped {
        self.absorb(call, Needs::of(call.kind), batch, sink, cx)
    }
}

/// Like [`attempt_calls`], with a machine for each call.
#[inline(always)]
pub fn run_machines(
    worker: &mut Worker<impl SessionLane>,
    machines: &mut [impl CallMachine],
    calls: &[Call<'_>],
    results: &mut [CallResult],
    sink: Sink<'_, '_>,
    on_shortage: OnShortage,
) -> impl Future<Output = Result<bool, Stop>> {
    #[inline(always)]
    async move {
        assert!(
            calls.len() <= WINDOW && calls.len() == results.len() && calls.len() == machines.len()
        );
        if worker.session().unsettled.has_any() && !planted(Mistake::OvertakeUnsettledWrite) {
            let geometry = &worker.session().geometry;
            let keys: Vec<_> = calls.iter().map(|it| KeyHash::of(it.key, geometry)).collect();
            Box::pin(worker.await_unsettled_writes(&keys)).await?;
        }
        let (unfinished, in_doubt, blocked) = Default::default();
        let mut window =
            Calls { calls, machines, results, sink, on_shortage, unfinished, in_doubt, blocked };
        let result = run_window(worker, &mut window).await;
        if window.unfinished != 0 && window.has_left_anything_open() {
            return window.end(result, worker);
        }
        result.map(|()| false)
    }
}

struct Calls<'a, 'b, 'c, M> {
    calls: &'a [Call<'a>],
    machines: &'a mut [M],
    results: &'a mut [CallResult],
    sink: Sink<'b, 'c>,
    on_shortage: OnShortage,
    /// The calls that the fast path did not finish. No other can have anything to [end](Self::end).
    unfinished: u64,
    /// The writes whose CAS may or may not have run.
    in_doubt: u64,
    blocked: Blocked,
}

impl<M: CallMachine> Calls<'_, '_, '_, M> {
    /// Readies an operation for each call. Returns the calls that are to run.
    #[inline(always)]
    fn prepare(&mut self, section: &mut Pinned<impl SessionLane>) -> u64 {
        let mut active = 0;
        let all = self.calls.iter().zip(&mut *self.results).zip(&mut *self.machines);
        for (index, ((call, result), machine)) in all.enumerate() {
            if let Err(error) = check_limits(call, &section.cx.session) {
                // A call that ended in an earlier session keeps its outcome, whatever this one allows.
                if result.outcome.is_pending() {
                    result.outcome = Outcome::Failed(error);
                }
                *machine.operation() = Operation::BLANK;
                continue;
            }
            machine.operation().reset(call, section);
            active |= u64::from(result.outcome.is_pending()) << index;
        }
        if self.calls.len() > 1 {
            self.order();
        }
        if section.has_registered_memory() {
            self.spare_copies(active, section);
        }
        active
    }

    fn order(&mut self) {
        let mut hashes = [0; WINDOW];
        for (hash, machine) in hashes.iter_mut().zip(&mut *self.machines) {
            *hash = machine.operation().lookup.hash().0;
        }
        Predecessors::find(
            self.calls,
            |it| hashes[it % WINDOW],
            &self.sink,
            |index, found| {
                self.machines[index].operation().predecessors = found;
            },
        );
    }

    #[inline(always)]
    fn has_left_anything_open(&mut self) -> bool {
        let is_open = |index: usize| {
            let operation = self.machines[index].operation();
            operation.commit.transfer.is_some() || operation.tries_left == 0
        };
        self.in_doubt != 0 || indices(self.unfinished).any(is_open)
    }

    /// After the last section: tells the session and the node what the calls have left open. Says
    /// whether any is put off.
    #[cold]
    fn end(
        &mut self,
        result: Result<(), Stop>,
        worker: &mut Worker<impl SessionLane>,
    ) -> Result<bool, Stop> {
        for index in indices(self.in_doubt) {
            worker.note_unsettled_write(self.machines[index].operation().lookup.hash());
        }
        self.compact_values();
        for index in indices(self.unfinished) {
            let commit = &mut self.machines[index].operation().commit;
            commit.end_transfer(&self.results[index].outcome, worker.reports());
        }
        worker.hand_over_what_is_due();
        result.inspect_err(|_| _ = Holdup::resume_all(self.results))?;
        Ok(self.results.iter().any(|it| it.outcome.holdup().is_some()))
    }

    /// Puts off a call that would wait for memory, if the window is not to wait.
    #[cold]
    fn puts_off(&mut self, index: usize, cx: &mut Context) -> bool {
        if self.on_shortage == OnShortage::PutOff {
            reached("a call was put off for memory");
            self.machines[index].operation().tries_left = 0;
            self.finish(index, Ok(Outcome::PutOff(Holdup::Memory(0))), cx);
        }
        self.on_shortage == OnShortage::PutOff
    }

    fn finish(&mut self, index: usize, result: Result<Outcome, Error>, cx: &mut Context) {
        record_outcome(
            result.map(Some),
            self.machines[index].operation(),
            &mut self.results[index],
            cx,
        );
    }
}

/// Takes what a pending call's last step came to. Says whether the call has finished.
#[inline(always)]
fn record_outcome(
    stepped: Stepped,
    operation: &mut Operation,
    result: &mut CallResult,
    cx: &mut Context,
) -> bool {
    let outcome = match stepped {
        Ok(None) => return false,
        Ok(Some(outcome)) => outcome,
        Err(error) => Outcome::Failed(error),
    };
    // `Pending` owns nothing, and with no drop to run first the outcome is built in place.
    std::mem::forget(std::mem::replace(&mut result.outcome, outcome));
    operation.commit.discard_record(cx);
    true
}

impl<M: CallMachine> FastPath for Calls<'_, '_, '_, M> {
    #[inline(always)]
    fn aim(&mut self, index: usize, cx: &mut Context) -> Option<[Address; 2]> {
        let operation = self.machines[index].operation();
        if operation.predecessors == Predecessors::NONE {
            operation.lookup.probe.aim(cx)
        } else {
            None
        }
    }

    #[inline(always)]
    fn see_buckets(&mut self, index: usize, bytes: [&[u8]; 2], cx: &mut Context) -> AfterBuckets {
        let (operation, result) = (self.machines[index].operation(), &mut self.results[index]);
        let call = &self.calls[index];
        result.cost += Cost::new(1, 2, (bytes[0].len() + bytes[1].len()) as u64);
        match record_outcome(operation.see_buckets(call, bytes, cx), operation, result, cx) {
            true => AfterBuckets::Finished,
            false => operation.after_buckets(call, cx),
        }
    }

    #[inline(always)]
    fn see_record(&mut self, index: usize, bytes: &[u8], cx: &mut Context) -> bool {
        let (operation, result) = (self.machines[index].operation(), &mut self.results[index]);
        result.cost += Cost::new(1, 1, bytes.len() as u64);
        let stepped = operation.see_record(&self.calls[index], bytes, &mut self.sink, cx);
        record_outcome(stepped, operation, result, cx)
    }

    #[inline]
    fn usage(&self, index: usize) -> Usage {
        self.calls[index].kind.usage()
    }

    fn retract(&mut self, machines: u64) {
        for index in indices(machines) {
            self.machines[index].operation().restart();
            if let Outcome::Value(range, ..) = std::mem::take(&mut self.results[index].outcome) {
                self.sink.values.truncate(range.start);
            }
        }
    }
}

impl<M: CallMachine> Machines for Calls<'_, '_, '_, M> {
    type Obstacle = Obstacle;

    #[inline(always)]
    fn begin(&mut self, section: &mut Pinned<impl SessionLane>) -> impl Future<Output = u64> {
        #[inline(always)]
        async move {
            let active = self.prepare(section);
            self.unfinished = section.fast_path(self, active).await;
            self.unfinished
        }
    }

    #[inline(always)]
    fn post(&mut self, index: usize, batch: &mut Batch, cx: &mut Context) -> Posted<Obstacle> {
        let predecessors = &mut self.machines[index].operation().predecessors;
        if *predecessors != Predecessors::NONE {
            match predecessors.turn(index, self.calls, self.results, &mut self.sink) {
                Turn::Wait => return Posted::Nothing,
                Turn::Go => *predecessors = Predecessors::NONE,
                Turn::Answered(outcome) => {
                    self.finish(index, Ok(outcome), cx);
                    return Posted::Finished;
                }
            }
        }
        let before = batch.cost();
        let posted = self.machines[index].post(&self.calls[index], batch, cx);
        match posted {
            Posted::Verbs => self.results[index].cost += Cost::TRIP + (batch.cost() - before),
            Posted::Starved(_) | Posted::Blocked(Obstacle::BulkWrite)
                if self.puts_off(index, cx) =>
            {
                return Posted::Finished;
            }
            Posted::Blocked(Obstacle::BulkRead) => self.blocked.reads |= 1 << index,
            Posted::Blocked(Obstacle::BulkWrite) => self.blocked.writes |= 1 << index,
            _ => {}
        }
        posted
    }

    #[inline(always)]
    fn absorb(&mut self, index: usize, batch: &Batch, cx: &mut Context) -> bool {
        let (machine, result) = (&mut self.machines[index], &mut self.results[index]);
        let (call, operation) = (&self.calls[index], machine.operation());
        // Apart from the rest, so that a write's outcome goes from registers to its place.
        if operation.has_won(batch) {
            return record_outcome(
                Ok(Some(operation.absorb_win(call, batch, cx))),
                operation,
                result,
                cx,
            );
        }
        record_outcome(
            machine.absorb(call, batch, &mut self.sink, cx),
            machine.operation(),
            result,
            cx,
        )
    }

    fn has_swapped(&mut self, index: usize, batch: &Batch) -> bool {
        let operation = self.machines[index].operation();
        operation.has_won(batch) || operation.has_healed(batch)
    }

    async fn overcome(
        &mut self,
        index: usize,
        obstacle: Obstacle,
        section: &mut Pinned<impl SessionLane>,
    ) -> Result<Overcome, Abort> {
        match obstacle {
            Obstacle::Page(leaf, cause) => match rebuild(section, leaf, cause).await {
                Err(Abort::Starved(_)) if self.puts_off(index, &mut section.cx) => {
                    Ok(Overcome::Finished(1 << index))
                }
                result => result.map(|_| Overcome::RestartAll),
            },
            Obstacle::BulkRead => self.read_bulk(section).await,
            Obstacle::BulkWrite => self.write_bulk(section).await,
        }
    }

    async fn wait(&mut self, _: usize, worker: &mut Worker<impl SessionLane>) -> Result<(), Stop> {
        self.await_large_memory(worker).await
    }

    fn restart(&mut self, index: usize) {
        self.machines[index].operation().restart();
        self.blocked.reads &= !(1 << index);
        self.blocked.writes &= !(1 << index);
    }

    fn discard_record(&mut self, index: usize, cx: &mut Context) {
        self.machines[index].operation().commit.discard_record(cx);
    }

    fn charge(&mut self, index: usize, cost: Cost) {
        self.results[index].cost += cost;
    }

    #[cold]
    fn fail(&mut self, index: usize, error: Error, cx: &mut Context) {
        self.finish(index, Err(error), cx);
    }

    /// A CAS whose outcome is unknown is never sent again: it may have won, and been overwritten.
    fn lose_track(&mut self, index: usize, cx: &mut Context) {
        if self.machines[index].operation().is_deciding() {
            self.in_doubt |= 1 << index;
            let why = cx.session.end_reason().unwrap_or("the node did not answer in time");
            self.fail(index, Error::MaybeApplied(why.into()), cx);
        }
    }
}
