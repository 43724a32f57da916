//! The node's end of `shm`: one thread that answers requests for the region and for lanes.

use std::{
    collections::VecDeque,
    io,
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use layouts::{control::Access, lane::ShmRequest};
use rustix::{
    event::{EventfdFlags, PollFd, PollFlags, eventfd},
    io::Errno,
    net::{SocketFlags, accept_with},
};

use super::{lender::Lender, socket};
use crate::{
    control::{OpenError, nonce},
    cpu::{CpuMeter, CpuTotal},
    fork::{self, CloseOnFork},
    tickets::{Tickets, lock},
    wait,
};

/// How long a connection may take to send its request.
const REQUEST_TIME: Duration = Duration::from_secs(5);
/// How many may be about to. One more displaces the oldest.
const MAX_WAITING: usize = 256;
/// The pause after the system has run out of descriptors or memory.
const RETRY_PAUSE: Duration = Duration::from_millis(20);

pub(crate) struct ShmHost {
    socket: String,
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    tickets: Tickets,
    lender: Arc<Mutex<Lender>>,
    listener: CloseOnFork<OwnedFd>,
    stop: CloseOnFork<OwnedFd>,
}

impl ShmHost {
    pub(crate) fn start(
        lender: Arc<Mutex<Lender>>,
        tickets: Tickets,
        cpu: &CpuTotal,
    ) -> io::Result<Self> {
        fork::postponed(|| lock(&lender).reopen(Access::Read).map(drop))
            .map_err(io::Error::other)?;
        let socket = format!("farkv-{:032x}", u128::from_ne_bytes(nonce()));
        let shared = Arc::new(Shared {
            tickets,
            lender,
            listener: socket::listen(&socket)?,
            stop: CloseOnFork::open(|| eventfd(0, EventfdFlags::CLOEXEC))?,
        });
        let (theirs, meter) = (shared.clone(), cpu.meter());
        let thread = thread::Builder::new().name("farkv-shm".into());
        Ok(Self { socket, shared, thread: Some(fork::spawn(thread, move || theirs.serve(meter))?) })
    }

    pub(crate) fn socket(&self) -> &str {
        &self.socket
    }

    /// Answers a request that came by another Unix socket.
    pub(crate) fn respond(&self, request: ShmRequest, socket: impl AsFd) -> io::Result<()> {
        self.shared.respond(request, socket)
    }
}

impl Drop for ShmHost {
    fn drop(&mut self) {
        if rustix::io::write(&self.shared.stop, &1u64.to_ne_bytes()).is_ok() {
            _ = self.thread.take().map(JoinHandle::join);
        }
    }
}

impl Shared {
    fn serve(&self, mut meter: CpuMeter) {
        let mut waiting = VecDeque::new();
        loop {
            meter.report();
            match self.turn(&mut waiting) {
                Ok(true) => {}
                Ok(false) => return,
                Err(error) => {
                    tracing::debug!("cannot take an shm connection: {error}");
                    thread::sleep(RETRY_PAUSE);
                }
            }
        }
    }

    /// Waits for something to do, and does it. Returns whether to go on.
    fn turn(&self, waiting: &mut VecDeque<(CloseOnFork<OwnedFd>, Instant)>) -> io::Result<bool> {
        let limit = waiting.front().map(|(_, since)| REQUEST_TIME.saturating_sub(since.elapsed()));
        let sockets =
            [&self.stop, &self.listener].into_iter().chain(waiting.iter().map(|(s, _)| s));
        let mut waits: Vec<_> = sockets.map(|socket| PollFd::new(socket, PollFlags::IN)).collect();
        wait::for_any(&mut waits, limit)?;
        let ready: Vec<_> = waits.iter().map(|wait| !wait.revents().is_empty()).collect();
        let (stop, called, mut ready) = (ready[0], ready[1], ready[2..].iter());
        if stop {
            return Ok(false);
        }
        waiting.retain(|(socket, since)| {
            if ready.next() != Some(&true) {
                return since.elapsed() < REQUEST_TIME;
            }
            if let Err(error) = self.answer(socket) {
                tracing::debug!("dropped an shm connection: {error}");
            }
            false
        });
        if called {
            match CloseOnFork::open(|| accept_with(&self.listener, SocketFlags::CLOEXEC)) {
                Err(Errno::AGAIN | Errno::INTR) => {}
                accepted => waiting.push_back((accepted?, Instant::now())),
            }
            if waiting.len() > MAX_WAITING {
                waiting.pop_front();
            }
        }
        Ok(true)
    }

    fn answer(&self, socket: &OwnedFd) -> Result<(), OpenError> {
        Ok(self.respond(socket::receive(socket)?.0, socket)?)
    }

    fn respond(&self, request: ShmRequest, socket: impl AsFd) -> io::Result<()> {
        // A child that kept the lent file would keep the lane's lock.
        fork::postponed(|| self.lend(request, socket))
    }

    fn lend(&self, request: ShmRequest, socket: impl AsFd) -> io::Result<()> {
        // The ticket is checked under this lock, so a fence cannot miss a new lane.
        let mut lender = lock(&self.lender);
        let answer = match request {
            ShmRequest::Region(ticket) => {
                self.tickets.check(&ticket).and_then(|it| Ok((0, lender.reopen(it)?)))
            }
            ShmRequest::Lane(ticket) => {
                self.tickets.check(&ticket).and_then(|it| lender.lend(ticket.client, it))
            }
        };
        drop(lender);
        let file = answer.as_ref().ok().map(|it| it.1.as_fd());
        socket::send(socket, &answer.as_ref().map(|it| it.0), file)
    }
}
