//! The thread that serves one `tcp` lane.
//!
//! A request is checked whole before any of it is carried out. One buffer holds it and, after it,
//! the reply, so data is copied only between that buffer and the region or the socket.

use std::{
    io::{self, IoSlice, IoSliceMut},
    net::{Shutdown, TcpStream},
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use layouts::{
    Address,
    tcp::{HEADER_BYTES, MAX_VERB_BYTES, Refusal, Reply, Request, WireVerb, padded},
};
use rustix::event::PollFlags;

use super::{
    Atomics,
    socket::{self, Spinner},
};
use crate::{Batch, Region, Span, Verb, control, cpu::CpuMeter, wait};

const MAX_LIST_BYTES: usize = Batch::MAX_VERBS * MAX_VERB_BYTES;
/// The most data of a request and its reply together, with their padding.
const MAX_DATA_BYTES: usize = Batch::MAX_BYTES + Batch::MAX_VERBS * 8;
const FIRST_BUFFER_BYTES: usize = 16 << 10;
/// How many verbs ahead the region's memory is fetched.
const PREFETCH_VERBS: usize = 16;
/// A thread that never sleeps reports its CPU time after this many batches.
const REPORT_BATCHES: u32 = 64;

/// What a lane's thread and the host tell each other. Each sets its flag, then reads the other's.
#[derive(Default)]
pub(super) struct Flags {
    /// Host: start no more batches.
    pub(super) revoked: AtomicBool,
    /// Thread: waiting for a peer that does not read.
    pub(super) sending: AtomicBool,
    /// Thread: done with the region for good.
    pub(super) ended: AtomicBool,
}

impl Flags {
    /// Makes the thread end. Unless its peer is not reading, it can still send its last replies,
    /// so the client learns exactly which batches were carried out.
    pub(super) fn revoke(&self, stream: Option<&TcpStream>) {
        self.revoked.store(true, SeqCst);
        let sides = if self.sending.load(SeqCst) { Shutdown::Both } else { Shutdown::Read };
        // This fails only on a connection that is over, which wakes the thread just as well.
        _ = stream.map(|stream| stream.shutdown(sides));
    }
}

/// What all the responders of a host share.
pub(super) struct Service {
    pub(super) region: Arc<Region>,
    pub(super) atomics: Arc<dyn Atomics>,
    pub(super) wake: Arc<dyn Fn() + Send + Sync>,
}

#[derive(Debug, thiserror::Error)]
enum End {
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// Part of a batch or of its reply may be left over, so nothing more can be said to the peer.
    #[error(transparent)]
    Lost(#[from] io::Error),
}

pub(super) struct Responder {
    service: Arc<Service>,
    stream: Arc<TcpStream>,
    flags: Arc<Flags>,
    meter: CpuMeter,
    spinner: Spinner,
    verbs: Vec<Verb>,
    touches: Vec<(Address, u8)>,
    buffer: Vec<u8>,
}

impl Responder {
    pub(super) fn new(
        service: Arc<Service>,
        stream: Arc<TcpStream>,
        flags: Arc<Flags>,
        meter: CpuMeter,
    ) -> Self {
        let (spinner, buffer) = (Spinner::default(), vec![0; FIRST_BUFFER_BYTES]);
        Self {
            service,
            stream,
            flags,
            meter,
            spinner,
            verbs: Vec::new(),
            touches: Vec::new(),
            buffer,
        }
    }

    /// Answers the opening, then serves batches until the lane ends.
    pub(super) fn run(mut self) {
        let Err(end) = self.serve();
        tracing::debug!("a tcp lane ended: {end}");
        if let End::Refused(why) = end {
            _ = socket::send(&self.stream, &[IoSlice::new(&Reply::Refused(why).encode())]);
        }
        self.meter.report();
    }

    fn serve(&mut self) -> Result<std::convert::Infallible, End> {
        self.stream.set_nodelay(true)?;
        control::answer(&self.stream, &Ok(()))?;
        loop {
            for _ in 0..REPORT_BATCHES {
                let request = self.receive()?;
                let reply = self.parse(request).ok_or(Refusal::Malformed)?;
                self.carry_out()?;
                self.send(reply)?;
            }
            self.meter.report();
        }
    }

    /// Reads one request into the start of the buffer.
    fn receive(&mut self) -> Result<Request, End> {
        let (mut filled, mut worth_a_try) = (0, false);
        loop {
            if !worth_a_try && !self.spinner.spin() {
                self.meter.report();
                wait::for_one(&*self.stream, PollFlags::IN, None)?;
            }
            let room = IoSliceMut::new(&mut self.buffer[filled..]);
            let received = socket::receive(&self.stream, &mut [room]);
            if self.flags.revoked.load(SeqCst) {
                return Err(Refusal::Fenced.into());
            }
            let received = received?;
            (filled, worth_a_try) = (filled + received, received > 0);
            if worth_a_try {
                self.spinner.arrived();
            }
            let Some(&header) = self.buffer[..filled].first_chunk() else { continue };
            let request = Request::decode(header);
            // A lane has one batch in flight, so nothing may follow a request.
            if request.list_bytes as usize > MAX_LIST_BYTES
                || request.data_bytes as usize > MAX_DATA_BYTES
                || filled > request.data().end
            {
                return Err(Refusal::Malformed.into());
            }
            if filled == request.data().end {
                return Ok(request);
            }
            self.make_room(request.data().end.min(2 * filled));
        }
    }

    /// Lists a request's verbs, starts its reply, and returns where in the buffer that is.
    fn parse(&mut self, request: Request) -> Option<Range<usize>> {
        let data = request.data();
        let first_result = (data.end + HEADER_BYTES).next_multiple_of(64);
        let (mut written, mut results) = (data.start..data.start, first_result..first_result);
        let mut list = &self.buffer[request.list()];
        self.verbs.clear();
        self.touches.clear();
        while !list.is_empty() {
            let take = |part: &mut Range<usize>, bytes| {
                let span = Span { offset: part.end as u32, bytes };
                part.end += padded(bytes);
                span
            };
            self.verbs.push(match WireVerb::take(&mut list)? {
                WireVerb::Read { address, bytes } => {
                    Verb::Read { address, span: take(&mut results, bytes) }
                }
                WireVerb::Write { address, bytes } => {
                    Verb::Write { address, span: take(&mut written, bytes) }
                }
                WireVerb::Cas { address, expected, new } => {
                    Verb::Cas { address, span: take(&mut results, 8), expected, new }
                }
                WireVerb::Touch { address, byte } => {
                    self.touches.push((address, byte));
                    continue;
                }
            });
            if self.verbs.len() > Batch::MAX_VERBS || written.len() + results.len() > MAX_DATA_BYTES
            {
                return None;
            }
        }
        if written != data {
            return None;
        }
        self.make_room(results.end);
        let start = first_result - HEADER_BYTES;
        self.buffer[start..first_result]
            .copy_from_slice(&Reply::Done(results.len() as u32).encode());
        Some(start..results.end)
    }

    fn carry_out(&mut self) -> Result<(), End> {
        let Service { region, atomics, .. } = &*self.service;
        region.check(&self.verbs).map_err(|_| Refusal::OutOfRange)?;
        let prefetch = |verb: &Verb| region.prefetch(verb.target().0, verb.target().1.bytes);
        let mut ahead = self.verbs.iter();
        ahead.by_ref().take(PREFETCH_VERBS).for_each(prefetch);
        for verb in &self.verbs {
            ahead.next().inspect(|verb| prefetch(verb));
            if let Verb::Cas { address, span, expected, new } = *verb {
                let found = atomics.cas(address, expected, new)?;
                self.buffer[span.range()].copy_from_slice(&found.to_le_bytes());
            } else {
                region.carry_out(&[*verb], &mut self.buffer).map_err(io::Error::other)?;
            }
        }
        region.flush(&self.verbs);
        self.touches.iter().for_each(|&(address, byte)| region.touch(address, byte));
        Ok(())
    }

    fn send(&mut self, mut reply: Range<usize>) -> io::Result<()> {
        loop {
            reply.start +=
                socket::send(&self.stream, &[IoSlice::new(&self.buffer[reply.clone()])])?;
            if reply.is_empty() {
                return Ok(());
            }
            self.flags.sending.store(true, SeqCst);
            if self.flags.revoked.load(SeqCst) {
                return Err(io::Error::other(Refusal::Fenced));
            }
            self.meter.report();
            wait::for_one(&*self.stream, PollFlags::OUT, None)?;
            self.flags.sending.store(false, SeqCst);
        }
    }

    fn make_room(&mut self, bytes: usize) {
        if self.buffer.len() < bytes {
            self.buffer.resize(bytes, 0);
        }
    }
}

/// However the thread ends, a fence must not wait for it for ever.
impl Drop for Responder {
    fn drop(&mut self) {
        self.flags.ended.store(true, SeqCst);
        if self.flags.revoked.load(SeqCst) {
            (self.service.wake)();
        }
    }
}
