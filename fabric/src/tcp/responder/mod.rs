//! The thread that serves one `tcp` lane.
//!
//! A request is checked whole before any of it is carried out. One buffer holds it and, after it,
//! the reply, so data is copied only between that buffer and the region or the socket.

mod stream;

use std::{
    io::{self, IoSlice, IoSliceMut},
    net::Shutdown,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use layouts::{
    control::Access,
    tcp::{HEADER_BYTES, Refusal, Reply, Request},
};
use memmap2::MmapMut;
use rustix::event::PollFlags;

use super::{Plan, request::StreamPlan};
use crate::{
    Region, Spinner, Verb,
    atomics::Atomics,
    control::{self, Stream},
    cpu::CpuMeter,
};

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
    /// Host: refuse every batch for now.
    pub(super) suspended: AtomicBool,
    /// Thread: a batch may be running.
    pub(super) busy: AtomicBool,
    /// Thread: waiting for a peer that does not read.
    pub(super) sending: AtomicBool,
    /// Thread: done with the region for good.
    pub(super) ended: AtomicBool,
}

impl Flags {
    /// Makes the thread end. Unless its peer is not reading, it can still send its last replies,
    /// so the client learns exactly which batches were carried out.
    pub(super) fn revoke(&self, stream: Option<&Stream>) {
        self.revoked.store(true, SeqCst);
        let sides = if self.sending.load(SeqCst) { Shutdown::Both } else { Shutdown::Read };
        stream.inspect(|stream| stream.shut(sides));
    }
}

/// What all the responders of a host share.
pub(super) struct Service {
    pub(super) region: Arc<Region>,
    pub(super) atomics: Arc<Atomics>,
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
    stream: Arc<Stream>,
    flags: Arc<Flags>,
    meter: CpuMeter,
    spinner: Spinner,
    access: Access,
    plan: Plan,
    /// Mapped, so that it goes back to the kernel when the lane ends, which a heap need not do.
    buffer: MmapMut,
}

impl Responder {
    pub(super) fn new(
        service: Arc<Service>,
        stream: Arc<Stream>,
        flags: Arc<Flags>,
        meter: CpuMeter,
        access: Access,
    ) -> io::Result<Self> {
        let (spinner, buffer) = (Spinner::default(), MmapMut::map_anon(FIRST_BUFFER_BYTES)?);
        Ok(Self { service, stream, flags, meter, spinner, access, plan: Plan::default(), buffer })
    }

    /// Answers the opening, then serves batches until the lane ends.
    pub(super) fn run(mut self) {
        #[cfg(target_os = "linux")]
        super::splice::block_sigpipe();
        let Err(end) = self.serve();
        tracing::debug!("a tcp lane ended: {end}");
        if let End::Refused(why) = end {
            _ = self.stream.send(&[IoSlice::new(&Reply::Refused(why).encode())]);
        }
        self.meter.report();
    }

    fn serve(&mut self) -> Result<std::convert::Infallible, End> {
        control::answer(&self.stream, &Ok(()))?;
        loop {
            for _ in 0..REPORT_BATCHES {
                let reply = match self.receive()? {
                    (request, filled) if request.is_stream() => self.stream(request, filled)?,
                    (request, _) => {
                        let reply = self.parse(request)?;
                        self.carry_out_unless_suspended(reply)?
                    }
                };
                self.send(reply)?;
            }
            self.meter.report();
        }
    }

    fn await_data(&mut self) -> io::Result<()> {
        if !self.spinner.spin() {
            self.meter.report();
            self.stream.wait(PollFlags::IN, None)?;
        }
        Ok(())
    }

    /// Reads one request into the start of the buffer, or of a stream at least its list. Returns how much
    /// has come.
    fn receive(&mut self) -> Result<(Request, usize), End> {
        let (mut filled, mut worth_a_try) = (0, false);
        loop {
            if !worth_a_try {
                self.await_data()?;
            }
            let room = IoSliceMut::new(&mut self.buffer[filled..]);
            let received = self.stream.receive(&mut [room]);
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
            let end = if Plan::admits(request) && filled <= request.data().end {
                request.data().end
            } else if StreamPlan::admits(request) && self.stream.carries_streams() {
                request.list().end
            } else {
                return Err(Refusal::Malformed.into());
            };
            if filled >= end {
                return Ok((request, filled));
            }
            self.make_room(end.min(2 * filled))?;
        }
    }

    /// Lists a request's verbs, starts its reply, and returns where in the buffer that is.
    fn parse(&mut self, request: Request) -> Result<Range<usize>, End> {
        let results =
            self.plan.read(request, &self.buffer[request.list()]).ok_or(Refusal::Malformed)?;
        self.make_room(results.end)?;
        let start = results.start - HEADER_BYTES;
        self.buffer[start..results.start]
            .copy_from_slice(&Reply::Done(results.len() as u32).encode());
        Ok(start..results.end)
    }

    /// Returns where the reply is, given where that of a batch which has run would be.
    fn carry_out_unless_suspended(&mut self, done: Range<usize>) -> Result<Range<usize>, End> {
        self.while_busy(|this, is_suspended| {
            if !is_suspended {
                return this.carry_out().map(|()| done);
            }
            let header = done.start..done.start + HEADER_BYTES;
            this.buffer[header.clone()].copy_from_slice(&Reply::Suspended.encode());
            Ok(header)
        })
    }

    /// A suspension is not in force until `work` has ended, unless `work` is told of it.
    fn while_busy<T>(&mut self, work: impl FnOnce(&mut Self, bool) -> T) -> T {
        self.flags.busy.store(true, SeqCst);
        let output = work(self, self.flags.suspended.load(SeqCst));
        self.flags.busy.store(false, SeqCst);
        if self.flags.suspended.load(SeqCst) {
            (self.service.wake)();
        }
        output
    }

    fn carry_out(&mut self) -> Result<(), End> {
        let Service { region, atomics, .. } = &*self.service;
        if self.access == Access::Read && !self.plan.only_reads() {
            return Err(Refusal::ReadOnly.into());
        }
        region.check(&self.plan.verbs).map_err(|_| Refusal::OutOfRange)?;
        let prefetch = |verb: &Verb| region.prefetch(verb.target().0, verb.target().1.bytes);
        // It lasts until the swaps are flushed, since a card's READ would not flush the CPU's (I7).
        let mut atomics = atomics.for_batch();
        let mut ahead = self.plan.verbs.iter();
        ahead.by_ref().take(PREFETCH_VERBS).for_each(prefetch);
        for verb in &self.plan.verbs {
            ahead.next().inspect(|verb| prefetch(verb));
            if let Verb::Cas { address, span, expected, new } = *verb {
                let found = atomics.cas(address, expected, new)?;
                self.buffer[span.range()].copy_from_slice(&found.to_le_bytes());
            } else {
                region.carry_out(&[*verb], &mut self.buffer).map_err(io::Error::other)?;
            }
        }
        region.flush(&self.plan.verbs);
        self.plan.touches.iter().for_each(|&(address, byte)| region.touch(address, byte));
        Ok(())
    }

    fn send(&mut self, mut reply: Range<usize>) -> io::Result<()> {
        loop {
            let sent = self.stream.send(&[IoSlice::new(&self.buffer[reply.clone()])])?;
            reply.start += sent;
            if reply.is_empty() {
                return Ok(());
            } else if sent == 0 {
                self.await_room()?;
            }
        }
    }

    fn await_room(&mut self) -> io::Result<()> {
        self.flags.sending.store(true, SeqCst);
        if self.flags.revoked.load(SeqCst) {
            return Err(io::Error::other(Refusal::Fenced));
        }
        self.meter.report();
        self.stream.wait(PollFlags::OUT, None)?;
        self.flags.sending.store(false, SeqCst);
        Ok(())
    }

    fn make_room(&mut self, bytes: usize) -> io::Result<()> {
        if self.buffer.len() < bytes {
            let mut larger = MmapMut::map_anon(bytes.next_power_of_two())?;
            larger[..self.buffer.len()].copy_from_slice(&self.buffer);
            self.buffer = larger;
        }
        Ok(())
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
