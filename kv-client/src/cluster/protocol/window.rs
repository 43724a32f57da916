//! The loop that steps a window of tasks together, with one batch for each node in each step.
//!
//! The hazard: a task decides on what it saw under one map, and acts under the next, where the key
//! has other holders. So the map is changed only when no task is between two of its steps.
//!
//! A write that the head has taken is in doubt if the map ends before its copies are made. So a window
//! that writes holds the map at each node that it has been to, until it pauses or ends.
//!
//! The calls of an async window have different callers, so that window is in a [`Hurry`]. It puts off a
//! call that would wait, unless the call may have changed its key, and goes on without a node that lags.

use std::{array, collections::BTreeMap, mem::take};

use fabric::{Cost, hooks::reached};
use membership::Map;

use super::{
    batch::{NodeBatch, Reply},
    flights::Flights,
    shortcut::{Shortcut, Unconfirmed},
    task::{Purpose, Task, Verdict},
    transport::ReplicaTransport,
};
use crate::{
    Call, Error,
    protocol::{
        engine::{WINDOW, indices},
        op::{CallResult, Holdup, Hurry, OnShortage, Outcome, Predecessors, Sink, Turn},
    },
    state::MapHold,
};

/// A write is put off once other writers have come first this often. With other calls in its window it
/// gets more tries, because [unlucky](Task::is_unlucky) tasks must first have taken turns.
const TRIES_ALONE: u32 = 2;
const TRIES: u32 = 6;

/// Carries out at most [`WINDOW`] calls. Calls on one key take effect in order. After an error none is
/// put off, and a call that is still pending has changed nothing.
pub async fn run_replicated(
    transport: &mut impl ReplicaTransport,
    calls: &[Call<'_>],
    results: &mut [CallResult],
    sink: Sink<'_, '_>,
    hurry: Option<Hurry<'_>>,
) -> Result<(), Error> {
    let map = transport.map();
    // A window in a hurry must be able to go on without a node, and only tasks can.
    let shortcut = hurry.is_none().then(|| Shortcut::plan(calls, &map, transport)).flatten();
    let (mut unconfirmed, mut error) = (Vec::new(), None);
    if let Some(shortcut) = &shortcut {
        reached("a window took the shortcut");
        (unconfirmed, error) = shortcut.run((transport, &map), calls, results, sink.values).await;
        if !results.iter().any(|it| it.outcome.is_pending()) {
            return Ok(());
        }
    }
    let mut window = Window { hurry, ..Window::new(Purpose::Call, calls, results, sink) };
    for (index, task) in window.tasks.iter_mut().enumerate() {
        if shortcut.as_ref().is_some_and(|it| it.has_peeked(index)) {
            task.forgo_peek();
        }
    }
    for Unconfirmed { call, node, content } in unconfirmed {
        reached("a shortcut's write waited for a lease");
        window.tasks[call].take_over_write(content, map.node(node).id, map.number);
    }
    if shortcut.is_some() && transport.is_late() {
        window.last_stall = error.map(|it| (Holdup::Map, it));
        return Err(window.give_up(transport));
    }
    Box::pin(window.run(transport)).await
}

/// Runs a task for each of some keys, `window` at a time, each window within a deadline of its own.
/// With [`Purpose::Call`], a task only looks whether its key is present.
pub async fn run_on_keys(
    transport: &mut impl ReplicaTransport,
    purpose: Purpose,
    keys: &[Vec<u8>],
    window: usize,
) -> Result<Vec<Outcome>, Error> {
    let mut outcomes = Vec::new();
    for keys in keys.chunks(window) {
        let calls: Vec<_> = keys.iter().map(|key| Call::contains(key)).collect();
        let mut results = vec![CallResult::PENDING; calls.len()];
        transport.renew_deadline();
        Window::new(purpose, &calls, &mut results, Sink::new(&mut Vec::new()))
            .run(transport)
            .await?;
        outcomes.extend(results.into_iter().map(|it| it.outcome));
    }
    Ok(outcomes)
}

struct Window<'a, 'b, 'c> {
    calls: &'a [Call<'a>],
    results: &'a mut [CallResult],
    sink: Sink<'b, 'c>,
    hurry: Option<Hurry<'a>>,
    tasks: Vec<Task>,
    predecessors: Vec<Predecessors>,
    /// The tasks that have not finished.
    active: u64,
    /// Those of them that start over after the next pause, and why the last of them did.
    stalled: u64,
    last_stall: Option<(Holdup, Error)>,
    /// The tasks that lacked memory when they could no longer be put off.
    starved: u64,
    /// The requests of the steps that are under way, task by task.
    sent: Vec<Sent>,
    /// By the node's index in the map.
    holds: BTreeMap<u16, MapHold>,
}

/// One request of a task.
#[derive(Debug)]
struct Sent {
    task: usize,
    /// The holder's position in the task's placement, and its index in the map.
    holder: usize,
    node: u16,
    reply: Option<Reply>,
}

/// A node's batch, and where its replies and its buffers go back to.
#[derive(Default)]
struct Parcel<'a, 'b> {
    batch: NodeBatch<'a, 'b>,
    /// The task of each request.
    tasks: Vec<usize>,
    /// The place of each buffer among the caller's.
    loans: Vec<usize>,
}

impl<'a, 'b, 'c> Window<'a, 'b, 'c> {
    fn new(
        purpose: Purpose,
        calls: &'a [Call<'a>],
        results: &'a mut [CallResult],
        sink: Sink<'b, 'c>,
    ) -> Self {
        assert!(calls.len() <= WINDOW && calls.len() == results.len());
        let mut predecessors = vec![Predecessors::NONE; calls.len()];
        Predecessors::find_by_key(calls, &sink, |index, found| predecessors[index] = found);
        let tasks = calls.iter().map(|call| Task::new(call, purpose)).collect();
        let pending =
            (0..).zip(&*results).map(|(index, it)| u64::from(it.outcome.is_pending()) << index);
        Self {
            active: pending.sum(),
            calls,
            results,
            sink,
            hurry: None,
            tasks,
            predecessors,
            stalled: 0,
            last_stall: None,
            starved: 0,
            sent: Vec::new(),
            holds: BTreeMap::new(),
        }
    }

    async fn run(mut self, transport: &mut impl ReplicaTransport) -> Result<(), Error> {
        loop {
            self.advance(transport).await;
            if self.active == 0 {
                return Ok(());
            } else if transport.is_late() {
                return Err(self.give_up(transport));
            }
            self.holds.clear();
            self.report(self.last_stall.as_ref().map_or(Holdup::Map, |it| it.0));
            transport.pause().await;
            self.stalled = 0;
        }
    }

    /// Steps the tasks until each has finished or stalled, or the deadline has passed. No batch is in
    /// flight afterwards.
    async fn advance(&mut self, transport: &impl ReplicaTransport) {
        let (map, mut flights, mut is_late) = (transport.map(), Flights::new(), false);
        let writes = self.calls.iter().any(|it| it.kind.changes_key());
        let (number, is_hurried) = (map.number, self.hurry.is_some());
        loop {
            let stepping = if is_late { 0 } else { self.start_tasks(transport) };
            for (node, mut parcel) in self.pack(stepping) {
                let on_shortage = match self.hurry {
                    Some(hurry) if parcel.tasks.iter().all(|it| self.starved >> it & 1 == 0) => {
                        hurry.on_shortage(map.node(node).id.0)
                    }
                    _ => OnShortage::Wait,
                };
                flights.add(node, async move {
                    parcel.batch.send(transport, node, number, writes, on_shortage).await;
                    (node, parcel)
                });
            }
            match flights.first_node() {
                None if stepping == 0 => return,
                Some(node) if stepping == 0 => {
                    reached("a window went on without a node");
                    self.report(Holdup::Node(map.node(node).id.0));
                }
                _ => {}
            }
            for (node, parcel) in flights.land(|it| is_hurried && transport.is_lagging(it)).await {
                self.unpack(node, parcel);
            }
            self.absorb_steps(transport);
            is_late = self.active == 0 || transport.is_late();
        }
    }

    /// Before a wait, has the calls that have ended or are put off go their ways.
    fn report(&self, holdup: Holdup) {
        self.hurry.inspect(|it| (it.before_wait)(self.results, self.sink.values, holdup));
    }

    /// Starts the tasks whose turn has come. Returns all that take a step now.
    fn start_tasks(&mut self, transport: &impl ReplicaTransport) -> u64 {
        let (map, mut stepping) = (transport.map(), 0);
        let in_flight = self.sent.iter().fold(0, |all, it| all | 1 << it.task);
        for index in indices(self.active & !self.stalled & !in_flight) {
            let task = &self.tasks[index];
            let gives_way = task.is_unlucky()
                && !task.is_under_way()
                && indices(stepping).any(|it| self.tasks[it].is_unlucky());
            let verdict = match self.predecessors[index].turn(
                index,
                self.calls,
                self.results,
                &mut self.sink,
            ) {
                Turn::Answered(outcome) => Verdict::Finished(outcome),
                Turn::Go if !gives_way => {
                    self.tasks[index].start(&self.calls[index], &map, transport)
                }
                Turn::Go | Turn::Wait => continue,
            };
            let verdict = match verdict {
                Verdict::Going => self.laggard(index, &map, transport).map_or(verdict, put_off),
                other => other,
            };
            stepping |= u64::from(matches!(verdict, Verdict::Going)) << index;
            self.record_verdict(index, verdict, transport);
        }
        stepping
    }

    /// The node for which a task is put off rather than take its next step, if there is one.
    fn laggard(
        &self,
        index: usize,
        map: &Map,
        transport: &impl ReplicaTransport,
    ) -> Option<Holdup> {
        let (task, hurry) = (&self.tasks[index], self.hurry?);
        let asks = |holder| task.request(&self.calls[index], holder).is_some();
        let laggards = (0..).zip(task.holders());
        let laggards =
            laggards.filter(|&(holder, &node)| transport.is_lagging(node) && asks(holder));
        let holdups = laggards.map(|(_, &node)| Holdup::Node(map.node(node).id.0));
        // A call that two nodes hold up must not be passed to and fro between their queues.
        holdups.min_by_key(|&it| Some(it) != hurry.waits_for).filter(|&it| self.puts_off(index, it))
    }

    fn puts_off(&self, index: usize, holdup: Holdup) -> bool {
        self.hurry.is_some_and(|it| it.waits_for != Some(holdup))
            && !self.tasks[index].has_written()
    }

    /// Gathers the tasks' next requests by node.
    fn pack(&mut self, stepping: u64) -> BTreeMap<u16, Parcel<'a, 'c>> {
        let mut parcels = BTreeMap::<u16, Parcel<'_, '_>>::new();
        for task in indices(stepping) {
            for (holder, &node) in self.tasks[task].holders().iter().enumerate() {
                let Some(mut request) = self.tasks[task].request(&self.calls[task], holder) else {
                    continue;
                };
                let Parcel { batch, tasks, loans } = parcels.entry(node).or_default();
                batch.hold = batch.hold.take().or_else(|| self.holds.remove(&node));
                if let Some(own) = request.call.kind.buffers() {
                    let start = batch.buffers.len();
                    let lent = self.sink.buffers.get_mut(own.range()).unwrap_or_default();
                    loans.extend(own.range().take(lent.len()));
                    batch.buffers.extend(lent.iter_mut().map(take));
                    request.call.kind = request.call.kind.with_buffers(start..batch.buffers.len());
                }
                self.sent.push(Sent { task, holder, node, reply: None });
                tasks.push(task);
                batch.requests.push(request);
            }
        }
        parcels
    }

    fn unpack(&mut self, node: u16, Parcel { batch, tasks, loans }: Parcel<'a, 'c>) {
        self.holds.extend(batch.hold.map(|it| (node, it)));
        loans.into_iter().zip(batch.buffers).for_each(|(own, it)| self.sink.buffers[own] = it);
        let mut sent = self.sent.iter_mut();
        for (task, reply) in tasks.into_iter().zip(batch.replies) {
            let place = sent.find(|it| (it.task, it.node) == (task, node));
            place.expect("requests are noted in the order of their batch").reply = Some(reply);
        }
    }

    /// Ends each step whose replies have all come.
    fn absorb_steps(&mut self, transport: &impl ReplicaTransport) {
        let (mut sent, mut ended) = (take(&mut self.sent), 0u64);
        for step in sent.chunk_by_mut(|a, b| a.task == b.task) {
            if step.iter().all(|it| it.reply.is_some()) {
                ended |= 1 << step[0].task;
                self.absorb(step, transport);
            }
        }
        sent.retain(|it| ended >> it.task & 1 == 0);
        self.sent = sent;
    }

    /// Gives one task the replies to its requests.
    fn absorb(&mut self, step: &mut [Sent], transport: &impl ReplicaTransport) {
        let (index, mut own, mut cost) = (step[0].task, array::from_fn(|_| None), Cost::default());
        for Sent { holder, reply, .. } in step {
            let reply = reply.take().expect("each request has a reply");
            // The nodes work at the same time.
            let round_trips = cost.round_trips.max(reply.cost.round_trips);
            cost += reply.cost;
            cost.round_trips = round_trips;
            own[*holder] = Some(reply);
        }
        self.results[index].cost += cost;
        let (call, task) = (&self.calls[index], &mut self.tasks[index]);
        let tries = if self.calls.len() == 1 { TRIES_ALONE } else { TRIES };
        let verdict = match task.absorb(call, own, transport, &mut self.sink) {
            Verdict::Going if task.has_lost(call, tries) && !task.has_written() => {
                put_off(Holdup::Contention)
            }
            verdict => verdict,
        };
        self.record_verdict(index, verdict, transport);
    }

    fn record_verdict(
        &mut self,
        index: usize,
        verdict: Verdict,
        transport: &impl ReplicaTransport,
    ) {
        match verdict {
            Verdict::Going => {}
            Verdict::Stalled(holdup, _) if self.puts_off(index, holdup) => {
                self.record_verdict(index, put_off(holdup), transport)
            }
            Verdict::Stalled(holdup, error) => {
                self.stalled |= 1 << index;
                self.starved |= u64::from(matches!(holdup, Holdup::Memory(_))) << index;
                self.last_stall = Some((holdup, error));
            }
            Verdict::Finished(outcome) => {
                if matches!(outcome, Outcome::Failed(Error::MaybeApplied(_))) {
                    transport.doubts().add(self.calls[index].key);
                }
                self.results[index].outcome = outcome;
                self.active &= !(1 << index);
            }
        }
    }

    /// At the deadline: ends the tasks that may have changed their keys, and says why the rest are pending.
    fn give_up(&mut self, transport: &impl ReplicaTransport) -> Error {
        let why = self.last_stall.take().map(|it| it.1);
        let why = why.unwrap_or_else(|| Error::not_applied("the cluster did not answer in time"));
        for index in indices(self.active) {
            if self.tasks[index].has_written() {
                self.record_verdict(index, self.tasks[index].fail(why.clone()), transport);
            }
        }
        Holdup::resume_all(self.results);
        why
    }
}

fn put_off(holdup: Holdup) -> Verdict {
    Verdict::Finished(Outcome::PutOff(holdup))
}
