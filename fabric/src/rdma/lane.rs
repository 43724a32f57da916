//! A lane over a reliable queue pair. To a [`SendQueue`], which is `unsafe` to use, it adds the
//! ownership of a late batch's buffer, and the failed state.
//!
//! The card may write into a batch's buffer until its requests complete or the queue pair is
//! destroyed. So no call returns with requests in flight unless the lane has taken the buffer.

use std::{fmt, mem, sync::Arc};

use layouts::{
    Address,
    rdma::{Endpoint, PortAddress, RemoteRegion, Rendezvous},
    region::{PROBE_ADDRESS, PROBE_VALUE},
};

use super::{
    Error,
    requests::{Buffer, Requests},
    send_queue::{Incomplete, SendQueue},
    verbs::{CompletionQueue, Domain, Manager, Path, QueuePair, Registration, Rights},
};
use crate::{Areas, Batch, Deadline, Direct, LaneError, control::Stream, tickets::lock};

/// The most requests in flight. A longer batch is fed to the card in turns.
const MAX_DEPTH: u32 = 256;

/// How to find the node's end of a lane.
pub(super) enum Remote {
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
        let device = domain.context().attributes()?;
        let depth = device.max_qp_wr.min(device.max_cqe).clamp(1, MAX_DEPTH as i32) as u32;
        let completions = CompletionQueue::new(domain.context(), depth)?;
        let queue_pair = QueuePair::new(domain, completions, path, depth)?;
        Ok(Self { queue_pair, message_bytes: path.limits.message_bytes, depth: depth as usize })
    }

    pub fn endpoint(&self) -> Endpoint {
        self.queue_pair.endpoint()
    }

    /// Joins the node's end, and proves that packets get there and, if it `swaps`, that atomics work.
    pub fn join(
        self,
        node: Remote,
        region: &RemoteRegion,
        swaps: bool,
        setup_stream: Option<Stream>,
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
        let mut probe = Batch::default();
        let found =
            if swaps { probe.cas(PROBE_ADDRESS, 0, 0) } else { probe.read(PROBE_ADDRESS, 8) };
        let mut queue = SendQueue {
            queue_pair,
            _manager,
            setup_stream,
            requests,
            depth,
            unposted: 0..0,
            registered: None,
        };
        // SAFETY: the send queue is declared after the probe, so that a failure drops it first.
        match unsafe { queue.run(&mut probe, deadline) } {
            Ok(()) if probe.word(found) == PROBE_VALUE => {
                Ok(RdmaLane { queue: Ok(queue), timed_out: None, has_lost_path: false })
            }
            Ok(()) => Err(Error::WrongProbe(probe.word(found))),
            Err(Incomplete::Unregistered(error)) => Err(error),
            Err(cause) => Err(Error::no_path(from, to, cause)),
        }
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
            Err(why) => return Err(LaneError::Refused(why.clone())),
        };
        outcome.map_err(|cause| match cause {
            Incomplete::Late => {
                self.timed_out = Some(mem::take(batch));
                LaneError::TimedOut
            }
            cause @ Incomplete::Unregistered(_) => {
                // Smaller batches may still fit, in a smaller buffer.
                *batch = Batch::default();
                LaneError::Declined(cause.to_string().into())
            }
            cause => self.finish(cause, batch.changes_region()),
        })
    }

    /// Registers the area that holds some bytes with this lane's card, unless none does.
    pub fn register(
        &self,
        areas: &Areas,
        bytes: &[u8],
    ) -> Option<Result<Arc<Registration>, Error>> {
        let (domain, area) = (self.queue.as_ref().ok()?.queue_pair.domain(), areas.holding(bytes)?);
        let mut known = lock(&area.registration);
        if let Some((_, own)) = known.iter().find(|it| it.1.is_in(domain)) {
            return Some(Ok(own.clone()));
        }
        // An earlier session's pages count against the memlock limit, so they go first.
        known.retain(|(session, _)| session.strong_count() > 0);
        let own = Registration::local(domain, area.bytes).map(Arc::new);
        Some(own.inspect(|it| known.push((Arc::downgrade(&areas.session), it.clone()))))
    }

    /// See [`Lane::run_direct`](crate::Lane::run_direct).
    pub fn run_direct(
        &mut self,
        address: Address,
        direct: Direct<'_, '_>,
        areas: &Areas,
        meanwhile: &mut dyn FnMut(),
        deadline: &mut Deadline,
    ) -> Option<Result<(), LaneError>> {
        let registrations = direct.buffers().map(|bytes| self.register(areas, bytes)?.ok());
        let registrations: Vec<_> = registrations.collect::<Option<_>>()?;
        let (writes, places): (_, Vec<_>) = match direct {
            Direct::Read(all) => {
                (false, all.iter_mut().map(|it| (it.as_mut_ptr().cast_const(), it.len())).collect())
            }
            Direct::Write(all) => (true, all.iter().map(|it| (it.as_ptr(), it.len())).collect()),
        };
        let buffers = places.iter().zip(&registrations).map(|(&(start, bytes), registration)| {
            let (start, key) = (start.expose_provenance() as u64, registration.local_key());
            (Buffer { start, key }, bytes as u32)
        });
        let queue = self.queue.as_mut().ok().filter(|_| self.timed_out.is_none())?;
        let count = queue.requests.prepare_direct(writes, address, &buffers.collect::<Vec<_>>())?;
        // Taken out, so that even a panic destroys the queue pair before the buffers are let go.
        let mut queue = mem::replace(&mut self.queue, Err("a copy was cut short".into())).ok()?;
        // SAFETY: the buffers are borrowed until this returns, and after an error the send queue is
        // gone.
        let outcome = unsafe { queue.post(count, meanwhile, deadline) };
        self.queue = Ok(queue);
        Some(outcome.map_err(|cause| {
            self.finish(
                if let Incomplete::Late = cause { Incomplete::failed(cause) } else { cause },
                writes,
            )
        }))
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
            Err(cause) => Err(self.finish(cause, changes_region)),
        }
    }

    /// Destroys the queue pair, after which the card leaves every buffer alone.
    #[cold]
    fn finish(&mut self, cause: Incomplete, changes_region: bool) -> LaneError {
        let why: Box<str> = format!("the RDMA lane failed: {cause}").into();
        (self.queue, self.has_lost_path) = (Err(why.clone()), matches!(cause, Incomplete::Lost(_)));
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
