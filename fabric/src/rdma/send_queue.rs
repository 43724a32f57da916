//! Feeds requests to a connected queue pair, and waits for their completions.
//!
//! To the bare queue pair it adds chains no longer than the queue is deep, and polling that turns
//! into sleeping.

use std::{
    cell::Cell,
    fmt, hint,
    ops::Range,
    os::fd::AsFd,
    time::{Duration, Instant},
};

use layouts::control::ToClient;
use rustix::event::{PollFd, PollFlags};

use super::{
    Error,
    requests::{Buffer, Requests},
    verbs::{Completion, Manager, QueuePair, Registration},
};
use crate::{Batch, Deadline, control::Stream, wait};

/// Polls between looks at the clock: about as long as a card's round trip.
const POLLS: u32 = 256;
/// How long to poll before sleeping. Waking costs an interrupt and some 10 µs.
const POLLING: Duration = Duration::from_micros(100);
/// A sleep counts for no more than this towards a lane's patience. A host that was paused then
/// finds the completion before it gives the path up.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);
/// A lane's patience is longer by a second for this much data in flight.
const BYTES_A_SECOND: f64 = (1 << 20) as f64;

/// Why a batch did not complete.
#[derive(Debug, thiserror::Error)]
pub(super) enum Incomplete {
    #[error("no answer came in time")]
    Late,
    #[error(transparent)]
    Unregistered(Error),
    #[error("{0}")]
    Invalid(Box<str>),
    #[error("{0}")]
    Failed(Box<str>),
    /// The card has given a request up, or the lane's patience has run out.
    #[error("{0}")]
    Lost(Box<str>),
    /// The node's card has refused a request, and with it so many compare-and-swaps.
    #[error("{1}")]
    Refused(usize, Box<str>),
}

impl Incomplete {
    #[cold]
    pub fn failed(cause: impl fmt::Display) -> Self {
        Self::Failed(cause.to_string().into())
    }
}

/// A connected queue pair, and the work requests of the batch in hand.
pub(super) struct SendQueue {
    pub queue_pair: QueuePair,
    pub _manager: Option<Manager>,
    /// The connection that opened the lane. The node keeps its queue pair while this is open, and
    /// closes it after destroying that, which ends a wait sooner than the card's retries would.
    pub setup_stream: Option<Stream>,
    pub requests: Requests,
    pub depth: usize,
    /// Those of the requests that the card has yet to be given.
    pub unposted: Range<usize>,
    pub registered: Option<Registered>,
    /// How long the path may be silent. A card's own least timeout can take seconds to fail.
    pub patience: Duration,
    /// How long this has slept for the chain in flight.
    pub silence: Cell<Duration>,
}

pub(super) struct Registered {
    buffer_id: u64,
    /// How much of the buffer is pinned.
    bytes: u32,
    key: u32,
    _registration: Registration,
}

impl SendQueue {
    /// # Safety
    ///
    /// After an error, the batch's buffer must be left alone until `wait` succeeds or this is dropped.
    #[inline]
    pub unsafe fn run(
        &mut self,
        batch: &mut Batch,
        deadline: &mut Deadline,
    ) -> Result<(), Incomplete> {
        self.unposted = 0..self.prepare(batch)?;
        // SAFETY: every span lies in the buffer, which the caller keeps as said above.
        unsafe { if self.post_chain()? { self.complete(deadline) } else { Ok(()) } }
    }

    /// Makes the requests of a batch, and counts them.
    #[inline(always)]
    pub fn prepare(&mut self, batch: &mut Batch) -> Result<usize, Incomplete> {
        let every_byte = batch.every_byte();
        let key = match &self.registered {
            Some(known) if known.buffer_id == batch.buffer_id() && batch.used() <= known.bytes => {
                known.key
            }
            _ if batch.cost().verbs == 0 => return Ok(0),
            _ => self.register(batch)?,
        };
        let (verbs, buffer) = batch.parts();
        let buffer = Buffer { start: buffer.as_mut_ptr().expose_provenance() as u64, key };
        self.requests.prepare(verbs, buffer, every_byte).map_err(|verb| {
            Incomplete::Invalid(format!("{verb:?} is misaligned or outside the region").into())
        })?;
        Ok(self.requests.add_touches(batch.touches(), buffer, every_byte))
    }

    /// Gives the card some of the prepared requests, for which it must have room.
    ///
    /// # Safety
    /// Their memory must be left alone until `wait` has succeeded for them, or the send queue is dropped.
    #[inline(always)]
    pub unsafe fn post_range(&mut self, range: Range<usize>) -> Result<(), Incomplete> {
        self.silence.set(Duration::ZERO);
        let chain = self.requests.chain(range);
        // SAFETY: the caller's promise.
        unsafe { self.queue_pair.post(chain) }.map_err(Incomplete::failed)
    }

    /// Gives the card as many more requests as it has room for. Says whether there were any.
    ///
    /// # Safety
    /// As for [`Self::post_range`].
    #[inline(always)]
    pub unsafe fn post_chain(&mut self) -> Result<bool, Incomplete> {
        let Range { start, end } = self.unposted;
        if start < end {
            self.unposted.start = end.min(start + self.depth);
            // SAFETY: the caller's promise.
            unsafe { self.post_range(start..self.unposted.start) }?;
        }
        Ok(start < end)
    }

    /// Waits for the chain in flight, and carries out the rest.
    ///
    /// # Safety
    /// As for [`Self::post_range`].
    #[inline(always)]
    pub unsafe fn complete(&mut self, deadline: &mut Deadline) -> Result<(), Incomplete> {
        loop {
            self.wait(deadline)?;
            // SAFETY: the caller's promise.
            if !unsafe { self.post_chain() }? {
                return Ok(());
            }
        }
    }

    #[cold]
    fn register(&mut self, batch: &mut Batch) -> Result<u32, Incomplete> {
        // The old pages stay pinned even if they were freed, and count against the memlock limit.
        self.registered = None;
        // Only what this batch needs, so that small ones still fit after a large one has not.
        let bytes = Batch::buffer_bytes_for(batch.used().into());
        let pinned = (&mut batch.parts().1[..bytes]).into();
        let registration = Registration::on_heap(self.queue_pair.domain(), pinned)
            .map_err(Incomplete::Unregistered)?;
        let (buffer_id, bytes, key) = (batch.buffer_id(), bytes as u32, registration.local_key());
        self.registered = Some(Registered { buffer_id, bytes, key, _registration: registration });
        Ok(key)
    }

    /// Waits for the chain in flight.
    #[inline]
    pub fn wait(&self, deadline: &mut Deadline) -> Result<(), Incomplete> {
        if self.poll(POLLS)? { Ok(()) } else { self.wait_longer(deadline) }
    }

    #[inline]
    fn poll(&self, times: u32) -> Result<bool, Incomplete> {
        for _ in 0..times {
            match self.queue_pair.completions().poll() {
                Completion::None => hint::spin_loop(),
                Completion::Success => return Ok(true),
                Completion::Failure(cause) => return Err(Incomplete::Lost(cause)),
                Completion::Refusal(id, cause) => return Err(self.refusal(id, cause)),
            }
        }
        Ok(false)
    }

    /// A node of wire protocol 1 suspends nobody, so its refusal is a failure like any other.
    #[cold]
    fn refusal(&self, id: u64, cause: Box<str>) -> Incomplete {
        match self.setup_stream.as_ref().is_some_and(|it| it.version().has(&ToClient::Suspended)) {
            true => Incomplete::Refused(self.requests.swaps_from(id), cause),
            false => Incomplete::Lost(cause),
        }
    }

    #[inline(never)]
    fn wait_longer(&self, deadline: &mut Deadline) -> Result<(), Incomplete> {
        let start = Instant::now();
        let polling = POLLING.min(deadline.remaining().unwrap_or_default());
        while start.elapsed() < polling {
            if self.poll(POLLS)? {
                return Ok(());
            }
        }
        loop {
            let channel = self.queue_pair.completions().arm().map_err(Incomplete::failed)?;
            // The clock comes first: a thread that was stalled past its deadline still takes a
            // completion that came meanwhile.
            let left = deadline.remaining();
            if self.poll(1)? {
                return Ok(());
            }
            let setup_stream = self.setup_stream.as_ref().map(AsFd::as_fd);
            let mut files = [channel, setup_stream.unwrap_or(channel)]
                .map(|file| PollFd::from_borrowed_fd(file, PollFlags::IN));
            let (began, limit) = (Instant::now(), left.unwrap_or_default().min(LONGEST_SLEEP));
            wait::for_any(&mut files, Some(limit)).map_err(Incomplete::failed)?;
            self.silence.set(self.silence.get() + began.elapsed().min(LONGEST_SLEEP));
            let [notified, hung_up] = files.map(|file| !file.revents().is_empty());
            if notified {
                self.queue_pair.completions().take_event();
            }
            if self.poll(1)? {
                return Ok(());
            } else if hung_up && setup_stream.is_some() {
                return Err(Incomplete::failed("the node closed the lane"));
            } else if self.is_out_of_patience() {
                let why = format!("no packet came back for {:.1?}", self.silence.get());
                return Err(Incomplete::Lost(why.into()));
            } else if left.is_none() {
                return Err(Incomplete::Late);
            }
        }
    }

    fn is_out_of_patience(&self) -> bool {
        let overdue = self.silence.get().checked_sub(self.patience);
        overdue.is_some_and(|it| it.as_secs_f64() * BYTES_A_SECOND >= self.requests.bytes() as f64)
    }

    /// Whether the node has destroyed its end.
    pub fn is_closed(&self) -> bool {
        // Nothing but its end makes the stream readable.
        let has_ended = |it: &Stream| it.wait(PollFlags::IN, Some(Duration::ZERO)).unwrap_or(true);
        self.setup_stream.as_ref().is_some_and(has_ended)
    }
}
