//! Sending and receiving on a socket that never blocks, for both ends of a lane.

use std::{
    io::{self, ErrorKind, IoSlice, IoSliceMut, Read},
    net::TcpStream,
    thread,
    time::{Duration, Instant},
};

use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg};

/// Apple has no such flag; there the standard library turns the signal off for the socket.
#[cfg(target_vendor = "apple")]
const NO_SIGNAL: SendFlags = SendFlags::empty();
#[cfg(not(target_vendor = "apple"))]
const NO_SIGNAL: SendFlags = SendFlags::NOSIGNAL;

/// Sends what there is room for, which may be nothing.
pub(super) fn send(stream: &TcpStream, data: &[IoSlice<'_>]) -> io::Result<usize> {
    let sent = sendmsg(stream, data, &mut SendAncillaryBuffer::default(), NO_SIGNAL);
    sent.map_err(io::Error::from).or_else(nothing_yet)
}

/// Receives what has arrived, which may be nothing. The end of the stream is an error.
pub(super) fn receive(mut stream: &TcpStream, room: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
    match stream.read_vectored(room) {
        Ok(0) => Err(io::Error::new(ErrorKind::UnexpectedEof, "the peer closed the connection")),
        received => received.or_else(nothing_yet),
    }
}

fn nothing_yet(error: io::Error) -> io::Result<usize> {
    match error.kind() {
        ErrorKind::WouldBlock | ErrorKind::Interrupted => Ok(0),
        _ => Err(error),
    }
}

/// Decides whether to try a socket again or to sleep on it.
///
/// Waking a sleeping thread can take longer than a whole round trip on loopback, so a wait starts
/// by spinning. Where that does not pay, because the peer is far or idle or the CPUs are busy, it
/// is tried ever more rarely.
#[derive(Debug, Default)]
pub(super) struct Spinner {
    /// When the spin of this wait began.
    since: Option<Instant>,
    /// Whether this wait has gone on to sleeping.
    asleep: bool,
    /// How many waits are still to go without a spin.
    skips: u32,
    /// How many to skip after the next spin that fails.
    penalty: u32,
}

impl Spinner {
    const LIMIT: Duration = Duration::from_micros(100);
    const MAX_PENALTY: u32 = 255;

    /// Called when nothing has arrived. Returns whether to try again without sleeping.
    pub(super) fn spin(&mut self) -> bool {
        if self.asleep {
            return false;
        }
        if self.skips > 0 {
            (self.skips, self.asleep) = (self.skips - 1, true);
            return false;
        }
        let since = *self.since.get_or_insert_with(Instant::now);
        // The peer may be waiting for this very CPU.
        thread::yield_now();
        if since.elapsed() > Self::LIMIT {
            (self.skips, self.asleep) = (self.penalty, true);
            self.penalty = (self.penalty * 2 + 1).min(Self::MAX_PENALTY);
        }
        true
    }

    /// Called when something has arrived.
    pub(super) fn arrived(&mut self) {
        if self.since.take().is_some() && !self.asleep {
            self.penalty /= 2;
        }
        self.asleep = false;
    }
}
