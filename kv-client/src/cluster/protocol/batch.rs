//! What one step of a window asks of one node, and that node's replies.

use std::{mem::take, rc::Rc, sync::atomic::Ordering::Relaxed};

use fabric::{Cost, hooks::reached};
use layouts::{
    control::Contents,
    record::{Division, HEADER_BYTES, OPTIONAL_BYTES, Size},
};

use super::{
    replica::{Action, CasToken, Observation, ReplicaOperation},
    transport::ReplicaTransport,
};
use crate::{
    Call, Error,
    protocol::{
        engine::{SessionLane, Shortage, Stop, Worker},
        op::{CallResult, Holdup, OnShortage, Outcome, Sink, check_limits, run_machines},
    },
    state::MapHold,
    types::Value,
};

/// A value of this size is worth moving whole, and not copying.
pub const MOVED_BYTES: usize = 16 << 10;

/// What one task asks of one node.
#[derive(Clone, Debug)]
pub struct Request<'a> {
    pub call: Call<'a>,
    /// A value of the task's own, which takes the place of the call's.
    pub value: Option<Rc<Vec<u8>>>,
    /// With none, it asks only for the token that the address cache has for the call's key.
    pub action: Option<Action>,
    /// A write that the node must be able to take later.
    pub upcoming_write: Option<Call<'a>>,
    /// Whether it is a write on the head. None begins under an outdated map, because the write
    /// might not reach its backups before that map ends, and would be left in doubt.
    pub begins_write: bool,
}

impl<'a> Request<'a> {
    pub fn new(call: Call<'a>, action: Action) -> Self {
        Self { call, value: None, action: Some(action), upcoming_write: None, begins_write: false }
    }
}

/// What came of a request.
#[derive(Debug)]
pub struct Reply {
    /// Pending only if the request had no action.
    pub outcome: Outcome,
    pub observation: Observation,
    pub value: Vec<u8>,
    pub cost: Cost,
    pub may_write: bool,
    /// Why the node could not take the upcoming write.
    pub refusal: Option<Error>,
}

/// One node's part in one step.
#[derive(Debug, Default)]
pub struct NodeBatch<'a, 'b> {
    pub requests: Vec<Request<'a>>,
    /// The caller's buffers that the requests name, on loan.
    pub buffers: Vec<&'b mut [u8]>,
    /// One for each request, once the batch has run.
    pub replies: Vec<Reply>,
    /// The window's hold on the map at this node.
    pub hold: Option<MapHold>,
}

impl NodeBatch<'_, '_> {
    pub async fn send(
        &mut self,
        transport: &impl ReplicaTransport,
        node: u16,
        map: u64,
        keeps_hold: bool,
        on_shortage: OnShortage,
    ) {
        self.replies.resize_with(self.requests.len(), || Reply {
            outcome: Outcome::Pending,
            observation: Observation::NONE,
            value: Vec::new(),
            cost: Cost::default(),
            may_write: true,
            refusal: None,
        });
        let mut hold = self.hold.take();
        let sent = transport.with_lane(node, async |worker, _| {
            worker.under_map(map, &mut hold, async |it| self.carry_out(it, on_shortage).await).await
        });
        let result = sent.await;
        // A read loses nothing by starting over, and must not hold this node up while it waits for another.
        self.hold = hold.filter(|_| keeps_hold);
        if let Err(error) = result {
            let pending = self.replies.iter_mut().filter(|it| it.outcome.is_pending());
            pending.for_each(|it| it.outcome = Outcome::Failed(error.clone()));
        }
    }

    async fn carry_out(
        &mut self,
        worker: &mut Worker<impl SessionLane>,
        on_shortage: OnShortage,
    ) -> Result<(), Stop> {
        self.reserve_for_upcoming_writes(worker, on_shortage).await?;
        let session = worker.session();
        let (epoch, is_outdated) = (session.epochs.current(), session.is_outdated.load(Relaxed));
        let count = self.requests.len();
        let (mut calls, mut machines, mut replies) =
            (Vec::with_capacity(count), Vec::with_capacity(count), Vec::with_capacity(count));
        for (request, reply) in self.requests.iter().zip(&mut self.replies) {
            if !reply.outcome.is_pending() {
                continue;
            } else if request.begins_write && is_outdated {
                reached("a write waited for a new map");
                reply.outcome =
                    Outcome::Failed(Error::not_applied("the cluster is changing its map"));
            } else if let Some(action) = request.action {
                let value =
                    request.value.as_ref().map_or(request.call.value, |it| Value::Whole(it));
                calls.push(Call { value, ..request.call });
                machines.push(ReplicaOperation::new(action));
                replies.push(reply);
            } else if let Some(token) = CasToken::cached(request.call.key, session) {
                reply.observation.token = token;
            }
        }
        if calls.is_empty() {
            return Ok(());
        }
        let (mut results, mut values) = (vec![CallResult::PENDING; calls.len()], Vec::new());
        let sink = Sink { values: &mut values, buffers: &mut self.buffers };
        let window =
            run_machines(worker, &mut machines, &calls, &mut results, sink, on_shortage).await;
        let all = calls.iter().zip(&machines).zip(results).zip(replies);
        for (((call, machine), CallResult { outcome, cost }), reply) in all {
            reply.observation = machine.observation(call, &outcome, epoch, worker.session());
            if let Outcome::Value(range, ..) = &outcome {
                reply.value = match range.len() == values.len() && range.len() >= MOVED_BYTES {
                    true => take(&mut values),
                    false => values.get(range.clone()).unwrap_or_default().to_vec(),
                };
            }
            (reply.outcome, reply.cost) = (outcome, cost);
        }
        window.map(drop)
    }

    /// A write that the head has taken and a backup refuses is in doubt. So each backup is first
    /// asked whether it would take the write, and has its lane hold the memory.
    async fn reserve_for_upcoming_writes(
        &mut self,
        worker: &mut Worker<impl SessionLane>,
        on_shortage: OnShortage,
    ) -> Result<(), Stop> {
        let session = worker.session();
        let (geometry, mut sum, mut largest, mut blocks) = (session.geometry, 0, 0, Vec::new());
        for (request, reply) in self.requests.iter().zip(&mut self.replies) {
            reply.may_write = session.may_write;
            let Some(write) = request.upcoming_write else { continue };
            reply.refusal = check_limits(&write, session).err();
            if reply.refusal.is_none() && write.kind.writes_record() {
                let (key_bytes, mut body_bytes) = (write.key.len(), write.value.len());
                if Size::of(key_bytes, body_bytes, &geometry).is_some_and(Size::is_in_blocks) {
                    let division = Division::of(key_bytes, body_bytes, &geometry);
                    blocks.extend(division.fits_anywhere().then_some(division.blocks));
                    body_bytes = body_bytes - division.stored_bytes + 16 * division.blocks as usize;
                }
                let bytes = most_record_bytes(key_bytes + body_bytes);
                (sum, largest) = (sum + bytes, largest.max(bytes));
            }
        }
        if sum == 0 || session.geometry.shape().evicts {
            return Ok(());
        }
        let segment = session.geometry.segment_bytes() as usize;
        let bytes = sum.min(segment / 8).max(largest.min(segment)).next_multiple_of(16) as u32;
        let contents = Contents::Records;
        let reserved = worker.pinned_with_memory(async |section| {
            match section.cx.segments.reserve(contents, bytes) {
                true => Ok(true),
                false if on_shortage == OnShortage::PutOff => Ok(false),
                false => Err(Shortage { contents, bytes }.into()),
            }
        });
        let reserved = match reserved.await {
            Ok(true) if !blocks.is_empty() => {
                worker.reserve_blocks(&blocks, on_shortage == OnShortage::Wait).await
            }
            other => other,
        };
        match reserved {
            Err(Stop::Failed(error)) => {
                reached("a backup was full beforehand");
                self.replies.iter_mut().for_each(|it| _ = it.refusal.get_or_insert(error.clone()));
                Ok(())
            }
            Ok(false) => {
                for (request, reply) in self.requests.iter().zip(&mut self.replies) {
                    if request.upcoming_write.is_some_and(|it| it.kind.writes_record()) {
                        reply.outcome = Outcome::PutOff(Holdup::Memory(0));
                    }
                }
                Ok(())
            }
            result => result.map(drop),
        }
    }
}

/// A size class rounds a record up by 16 bytes or a sixteenth.
fn most_record_bytes(key_and_body_bytes: usize) -> usize {
    (HEADER_BYTES + OPTIONAL_BYTES + 16 + key_and_body_bytes) / 16 * 17
}
