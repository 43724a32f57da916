//! A lane over a reliable queue pair. To a [`SendQueue`], which is `unsafe` to use, it adds the
//! ownership of a late batch's buffer, and the failed state.
//!
//! The card may write into a batch's buffer until its requests complete or the queue pair is
//! destroyed. So no call returns with requests in flight unless the lane has taken the buffer.

use std::{fmt, mem, sync::Arc, time::Duration};

use layouts::rdma::{Endpoint, PortAddress, RemoteRegion, Rendezvous};

use super::{
    Error,
    requests::Requests,
    send_queue::{Incomplete, SendQueue},
    verbs::{CompletionQueue, Domain, Manager, Path, QueuePair, Rights},
};
use crate::{Batch, Deadline, LaneError, control::Stream};

/// The most requests in flight. A longer batch is fed to the card in turns.
const MAX_DEPTH: u32 = 256;

/// How to find the node's end of a lane.
#[derive(Clone, Copy, Debug)]
pub enum Remote {
    End(Endpoint),
    Managed(PortAddress, Rendezvous),
}

/// A lane whose other end is not yet known.
pub(super) struct UnconnectedLane {
    queue_pair: QueuePair,
    message_bytes: u32,
    depth: usize,
}

impl UnconnectedLane {
    pub fn new(domain: &Arc<Domain>, path: Path) -> Result<Self, Error> {
        let device = &domain.context().attributes;
        let depth = device.max_qp_wr.min(device.max_cqe).clamp(1, MAX_DEPTH as i32) as u32;
        let completions = CompletionQueue::new(domain.context(), depth)?;
        let queue_pair = QueuePair::new(domain, completions, path, depth)?;
        Ok(Self { queue_pair, message_bytes: path.limits.message_bytes, depth: depth as usize })
    }

    pub fn endpoint(&self) -> Endpoint {
        self.queue_pair.endpoint()
    }

    /// Joins the node's end. The lane gives up a path that is silent for its `patience`.
    pub fn join(
        self,
        node: Remote,
        region: &RemoteRegion,
        setup_stream: Option<Stream>,
        patience: Duration,
        deadline: &mut Deadline,
    ) -> Result<RdmaLane, Error> {
        let Self { queue_pair, message_bytes, depth } = self;
        let from = queue_pair.endpoint().address;
        let (to, _manager) = match node {
            Remote::End(node) => {
                queue_pair.connect(node, Rights::Read).map(|()| (node.address, None))?
            }
            Remote::Managed(to, at) => {
                let mut manager = Manager::new(from)?;
                manager
                    .connect(&queue_pair, to, at, deadline)
                    .map_err(|it| Error::no_path(from, to, it))?;
                (to, Some(manager))
            }
        };
        let requests = Requests::new(region.clone(), message_bytes, queue_pair.inline_bytes());
        let queue = Ok(SendQueue {
            queue_pair,
            _manager,
            setup_stream,
            requests,
            depth,
            unposted: 0..0,
            registered: None,
            patience,
            silence: Duration::ZERO.into(),
        });
        Ok(RdmaLane {
            queue,
            timed_out: None,
            has_lost_path: false,
            was_refused: false,
            ends: (from, to),
        })
    }
}

/// A lane over RDMA.
pub struct RdmaLane {
    /// Or why it is finished. Declared first, so that it is dropped before the memory that it uses.
    queue: Result<SendQueue, Box<str>>,
    /// The batch that is still in flight.
    timed_out: Option<Batch>,
    /// Whether it was the network that finished it, and not the node.
    pub has_lost_path: bool,
    /// Whether it was a suspension. Later batches then fail in the same way.
    was_refused: bool,
    ends: (PortAddress, PortAddress),
}

impl RdmaLane {
    /// See [`Lane::run`](crate::Lane::run).
    #[inline]
    pub fn run(&mut self, batch: &mut Batch, deadline: &mut Deadline) -> Result<(), LaneError> {
        // SAFETY: after an error, `drive` takes the batch or drops the send queue.
        self.drive(batch, |queue, batch| unsafe { queue.run(batch, deadline) })
    }

    /// See [`AnyLane::post`](crate::AnyLane::post).
    pub fn post(&mut self, batch: &mut Batch) -> Result<(), LaneError> {
        self.drive(batch, |queue, batch| {
            queue.unposted = 0..queue.prepare(batch)?;
            // SAFETY: every span lies in the buffer, which the lane takes if any is in flight.
            if unsafe { queue.post_chain() }? { Err(Incomplete::Late) } else { Ok(()) }
        })
    }

    /// See [`AnyLane::resume`](crate::AnyLane::resume).
    pub fn resume(&mut self, batch: &mut Batch, deadline: &mut Deadline) -> Result<(), LaneError> {
        *batch = self.timed_out.take().expect("a batch is in flight");
        // SAFETY: the requests are those of that batch, which the lane takes again if it is late.
        self.drive(batch, |queue, _| unsafe { queue.complete(deadline) })
    }

    #[inline(always)]
    fn drive(
        &mut self,
        batch: &mut Batch,
        work: impl FnOnce(&mut SendQueue, &mut Batch) -> Result<(), Incomplete>,
    ) -> Result<(), LaneError> {
        let outcome = match &mut self.queue {
            Ok(queue) if self.timed_out.is_none() => work(queue, batch),
            Ok(_) => Err(Incomplete::Invalid("a batch that timed out was never settled".into())),
            Err(_) if self.was_refused => {
                batch.refuse_last_swaps(usize::MAX);
                return Err(LaneError::Suspended);
            }
            Err(why) => return Err(LaneError::Refused(why.clone())),
        };
        outcome.map_err(|cause| match cause {
            Incomplete::Late => {
                self.timed_out = Some(mem::take(batch));
                LaneError::TimedOut
            }
            cause @ Incomplete::Unregistered(_) => LaneError::Declined(cause.to_string().into()),
            cause @ Incomplete::Refused(swaps, _) => {
                let error = self.finish(cause, false);
                batch.refuse_last_swaps(swaps);
                error
            }
            cause => self.finish(cause, batch.changes_region()),
        })
    }

    /// Runs a batch on a new lane, against the region or against `elsewhere`. A failure finishes it.
    pub(super) fn probe(
        &mut self,
        batch: &mut Batch,
        elsewhere: Option<&RemoteRegion>,
        patience: Duration,
        deadline: &mut Deadline,
    ) -> Result<(), Error> {
        let (from, to) = self.ends;
        let queue = mem::replace(&mut self.queue, Err("a probe failed".into()));
        let mut queue = queue.map_err(|why| Error::no_path(from, to, why))?;
        let usual_patience = mem::replace(&mut queue.patience, patience);
        let region = elsewhere.map(|it| queue.requests.retarget(it.clone()));
        // SAFETY: after an error the send queue is dropped, while the batch is still borrowed.
        unsafe { queue.run(batch, deadline) }.map_err(|cause| match cause {
            Incomplete::Unregistered(error) => error,
            Incomplete::Refused(_, cause) => Error::Refused { from, to, cause },
            cause => Error::no_path(from, to, cause),
        })?;
        queue.patience = usual_patience;
        region.map(|it| queue.requests.retarget(it));
        self.queue = Ok(queue);
        Ok(())
    }

    /// Its send queue, for a copy, unless it is finished or has a batch in flight.
    pub(super) fn lend_queue(&mut self) -> Option<SendQueue> {
        (self.queue.is_ok() && self.timed_out.is_none()).then_some(())?;
        mem::replace(&mut self.queue, Err(Box::default())).ok()
    }

    /// Nothing may be in flight on it.
    pub(super) fn take_queue_back(&mut self, queue: SendQueue) {
        self.queue = Ok(queue);
    }

    /// Whether it is finished, or the node has destroyed its end.
    pub(super) fn is_closed(&self) -> bool {
        self.queue.as_ref().map_or(true, SendQueue::is_closed)
    }

    /// See [`Lane::settle`](crate::Lane::settle).
    pub fn settle(&mut self, deadline: &mut Deadline) -> Result<(), LaneError> {
        let Some(batch) = &self.timed_out else { return Ok(()) };
        let changes_region = batch.changes_region();
        let queue = self.queue.as_ref().map_err(|why| LaneError::midway(changes_region, &**why))?;
        match queue.wait(deadline) {
            Ok(()) => {
                self.timed_out = None;
                Ok(())
            }
            Err(Incomplete::Late) => Err(LaneError::TimedOut),
            Err(cause @ Incomplete::Refused(..)) => {
                let error = self.finish(cause, false);
                self.timed_out = None;
                Err(error)
            }
            Err(cause) => Err(self.finish(cause, changes_region)),
        }
    }

    /// Destroys the queue pair, after which the card leaves every buffer alone.
    #[cold]
    pub(super) fn finish(&mut self, cause: Incomplete, changes_region: bool) -> LaneError {
        let why: Box<str> =
            format!("the RDMA lane from {} to {} failed: {cause}", self.ends.0, self.ends.1).into();
        (self.queue, self.has_lost_path) = (Err(why.clone()), matches!(cause, Incomplete::Lost(_)));
        if let Incomplete::Refused(..) = cause {
            self.was_refused = true;
            return LaneError::Suspended;
        }
        LaneError::midway(
            changes_region && matches!(cause, Incomplete::Failed(_) | Incomplete::Lost(_)),
            why,
        )
    }
}

impl fmt::Debug for RdmaLane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = self.queue.as_ref().map(|queue| queue.queue_pair.endpoint());
        f.debug_tuple("RdmaLane").field(&state).finish()
    }
}
