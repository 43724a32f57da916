//! The loop that steps a window of tasks together, with one batch for each node in each step.
//!
//! The hazard: a task decides on what it saw under one map, and acts under the next, where the key
//! has other holders. So the map is changed only when no task is between two of its steps.
//!
//! A write that the head has taken is in doubt if the map ends before its copies are made. So a window
//! that writes holds the map at each node that it has been to, until it pauses or ends.

use std::{array, collections::BTreeMap, mem::take};

use fabric::Cost;

use super::{
    batch::{NodeBatch, Reply},
    task::{Purpose, Task, Verdict},
    transport::{ReplicaTransport, join},
};
use crate::{
    Call, Error,
    protocol::{
        engine::{WINDOW, first, indices},
        op::{CallResult, Outcome, Predecessors, Sink, Turn},
    },
    state::MapHold,
    types::Kind,
};

/// Carries out at most [`WINDOW`] calls. Calls on one key take effect in order. After an error, a
/// call that is still pending has changed nothing.
pub async fn run_replicated(
    transport: &mut impl ReplicaTransport,
    calls: &[Call<'_>],
    results: &mut [CallResult],
    sink: Sink<'_, '_>,
) -> Result<(), Error> {
    Window::new(Purpose::Call, calls, results, sink).run(transport).await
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
    tasks: Vec<Task>,
    predecessors: Vec<Predecessors>,
    /// The tasks that have not finished.
    active: u64,
    /// Those of them that start over after the next pause, and why the last of them did.
    stalled: u64,
    last_stall: Option<Error>,
    /// By the node's index in the map.
    holds: BTreeMap<u16, MapHold>,
}

/// Where one request of a task went.
#[derive(Clone, Copy, Debug)]
struct Sent {
    task: usize,
    /// The holder's position in the task's placement, and its index in the map.
    holder: usize,
    node: u16,
    /// The request's position in that node's batch.
    request: usize,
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
        // Keys tend to differ at their ends.
        let hash = |index: usize| calls[index].key.last().map_or(0, |&it| it.into());
        Predecessors::find(calls, hash, &sink, |index, found| predecessors[index] = found);
        let tasks = calls.iter().map(|call| Task::new(call, purpose)).collect();
        Self {
            calls,
            results,
            sink,
            tasks,
            predecessors,
            active: first(calls.len()),
            stalled: 0,
            last_stall: None,
            holds: BTreeMap::new(),
        }
    }

    async fn run(mut self, transport: &mut impl ReplicaTransport) -> Result<(), Error> {
        loop {
            let stepping = self.start_tasks(transport);
            let (sent, mut replies) = self.send_requests(stepping, transport).await;
            for sent in sent.chunk_by(|a, b| a.task == b.task) {
                self.absorb(sent, &mut replies, transport);
            }
            if self.active == 0 {
                return Ok(());
            } else if transport.is_late() {
                return Err(self.give_up(transport));
            } else if stepping == 0 {
                self.holds.clear();
                transport.pause().await;
                self.stalled = 0;
            }
        }
    }

    /// Starts the tasks whose turn has come. Returns all that take a step now.
    fn start_tasks(&mut self, transport: &impl ReplicaTransport) -> u64 {
        let (map, mut stepping) = (transport.map(), 0);
        for index in indices(self.active & !self.stalled) {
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
            stepping |= u64::from(matches!(verdict, Verdict::Going)) << index;
            self.record_verdict(index, verdict, transport);
        }
        stepping
    }

    /// Sends the tasks' requests to all of their nodes at once. Returns each node's replies.
    async fn send_requests(
        &mut self,
        stepping: u64,
        transport: &impl ReplicaTransport,
    ) -> (Vec<Sent>, BTreeMap<u16, Vec<Option<Reply>>>) {
        let mut batches = BTreeMap::<u16, NodeBatch<'_, '_>>::new();
        let (mut sent, mut loans) = (Vec::new(), Vec::new());
        for task in indices(stepping) {
            for (holder, &node) in self.tasks[task].holders().iter().enumerate() {
                let Some(mut request) = self.tasks[task].request(&self.calls[task], holder) else {
                    continue;
                };
                let batch = batches.entry(node).or_insert_with(|| NodeBatch {
                    hold: self.holds.remove(&node),
                    ..NodeBatch::default()
                });
                if let Kind::GetInto(own) = request.call.kind {
                    let start = batch.buffers.len();
                    let lent = self.sink.buffers.get_mut(own.range()).unwrap_or_default();
                    loans.extend(
                        (0..lent.len()).map(|it| (own.range().start + it, node, start + it)),
                    );
                    batch.buffers.extend(lent.iter_mut().map(take));
                    request.call = Call::get_into(request.call.key, start..batch.buffers.len());
                }
                sent.push(Sent { task, holder, node, request: batch.requests.len() });
                batch.requests.push(request);
            }
        }
        let (map, writes) =
            (transport.map().number, self.calls.iter().any(|it| it.kind.changes_key()));
        join(batches.iter_mut().map(|(&node, it)| it.send(transport, node, map, writes))).await;
        self.holds
            .extend(batches.iter_mut().filter_map(|(&node, it)| Some((node, it.hold.take()?))));
        for (own, node, lent) in loans {
            batches
                .entry(node)
                .and_modify(|it| self.sink.buffers[own] = take(&mut it.buffers[lent]));
        }
        let replies = |batch: NodeBatch<'_, '_>| batch.replies.into_iter().map(Some).collect();
        (sent, batches.into_iter().map(|(node, batch)| (node, replies(batch))).collect())
    }

    /// Gives one task the replies to its requests.
    fn absorb(
        &mut self,
        sent: &[Sent],
        replies: &mut BTreeMap<u16, Vec<Option<Reply>>>,
        transport: &impl ReplicaTransport,
    ) {
        let (index, mut own, mut cost) = (sent[0].task, array::from_fn(|_| None), Cost::default());
        for &Sent { holder, node, request, .. } in sent {
            let reply = replies.get_mut(&node).and_then(|it| it[request].take());
            let reply = reply.expect("each request has a reply");
            // The nodes work at the same time.
            let round_trips = cost.round_trips.max(reply.cost.round_trips);
            cost += reply.cost;
            cost.round_trips = round_trips;
            own[holder] = Some(reply);
        }
        self.results[index].cost += cost;
        let verdict = self.tasks[index].absorb(&self.calls[index], own, transport, &mut self.sink);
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
            Verdict::Stalled(error) => {
                self.stalled |= 1 << index;
                self.last_stall = Some(error);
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
        let why = self.last_stall.take();
        let why = why.unwrap_or_else(|| Error::not_applied("the cluster did not answer in time"));
        for index in indices(self.active) {
            if self.tasks[index].has_written() {
                self.record_verdict(index, self.tasks[index].fail(why.clone()), transport);
            }
        }
        why
    }
}
