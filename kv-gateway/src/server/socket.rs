//! A connection's socket and its replies. Events come only on a change, so it keeps what the last one said.

use std::{
    io::{self, ErrorKind, IoSlice, IoSliceMut},
    mem,
    net::Shutdown,
    os::fd::{AsFd, AsRawFd, RawFd},
};

use fabric::control::Stream;

use crate::resp::Parser;

/// Its output keeps this much memory while it is empty.
const KEPT_BYTES: usize = 128 << 10;

pub struct Socket {
    stream: Stream,
    /// The replies, of which some bytes at the start may have been sent.
    pub output: Vec<u8>,
    sent: usize,
    may_read: bool,
    may_write: bool,
    /// Whether the end of the input is on its way, so that no event follows a short read.
    is_draining: bool,
    pub has_input_ended: bool,
    pub is_abandoned: bool,
}

impl Socket {
    pub fn new(stream: Stream) -> Self {
        let (output, sent, may_read, is_draining, has_input_ended, is_abandoned) =
            Default::default();
        Self {
            stream,
            output,
            sent,
            may_read,
            may_write: true,
            is_draining,
            has_input_ended,
            is_abandoned,
        }
    }

    pub fn descriptor(&self) -> RawFd {
        self.stream.as_fd().as_raw_fd()
    }

    pub fn note_event(&mut self, event: &mio::event::Event) {
        self.is_draining |= event.is_read_closed() || event.is_error();
        // TLS may have to write before it can read.
        self.may_read |= event.is_readable() || self.is_draining || self.stream.is_encrypted();
        self.may_write = true;
    }

    #[inline]
    pub fn unsent(&self) -> usize {
        self.output.len() - self.sent
    }

    /// Sends what there is room for.
    pub fn send(&mut self) -> io::Result<()> {
        // TLS would count bytes of the replies that were thrown away as sent.
        if self.is_abandoned {
            return Err(ErrorKind::ConnectionAborted.into());
        }
        while self.may_write && self.unsent() > 0 {
            let bytes = self.stream.send(&[IoSlice::new(&self.output[self.sent..])])?;
            (self.sent, self.may_write) = (self.sent + bytes, bytes > 0);
        }
        // At most one byte is moved up for each that has been sent.
        if self.sent > self.unsent() {
            self.output.drain(..mem::take(&mut self.sent));
            self.output.shrink_to(KEPT_BYTES.max(2 * self.output.len()));
        }
        Ok(())
    }

    /// Reads once, if anything may have come. Says whether anything had.
    pub fn receive(&mut self, input: &mut Parser) -> io::Result<bool> {
        if !mem::take(&mut self.may_read) {
            return Ok(false);
        }
        match input.fill(|room| self.stream.receive(&mut [IoSliceMut::new(room)])) {
            Ok(0) => return Ok(false),
            Ok(_) => {
                self.may_read =
                    self.is_draining || self.stream.is_encrypted() || input.may_have_left_bytes()
            }
            // A client may end its side, and still read its replies.
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => self.has_input_ended = true,
            Err(error) => return Err(error),
        }
        Ok(!self.has_input_ended)
    }

    /// Tells the client that no more replies come.
    pub fn end_output(&self) {
        self.stream.shut(Shutdown::Write);
    }

    /// Throws its replies away, and ends it.
    pub fn abandon(&mut self) {
        self.stream.shut(Shutdown::Both);
        (self.output, self.sent, self.is_abandoned) = (Vec::new(), 0, true);
    }
}
