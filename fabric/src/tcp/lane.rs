//! The client's end of a `tcp` lane. It sends from the batch's buffer and receives into it.

use std::{
    io::{self, IoSlice, IoSliceMut},
    iter,
    net::Shutdown,
    ops::Range,
    time::Duration,
};

use layouts::{
    control::{Opening, Ticket},
    lane::LaneRequest,
    tcp::{HEADER_BYTES, Reply, Request, WireVerb, padded},
};
use rustix::event::PollFlags;

use crate::{
    Batch, Deadline, LaneError, Span, Spinner, Touch, Verb,
    control::{self, OpenError, Peer, Stream},
};

/// The most separate stretches of memory in one system call.
pub(super) const SLICES: usize = 128;
/// How much of a late reply is thrown away at a time.
const DISCARD_BYTES: usize = 64 << 10;

#[derive(Debug)]
pub(crate) struct TcpLane {
    pub(super) stream: Stream,
    pub(super) spinner: Spinner,
    state: State,
    changes_region: bool,
    /// The request is these bytes, then the `writes` of the batch's buffer.
    head: Vec<u8>,
    head_sent: usize,
    writes: IoRanges,
    /// The reply is this header, then the `results` of the batch's buffer.
    header: [u8; HEADER_BYTES],
    header_received: usize,
    results: IoRanges,
    /// The header of a reply that says that the batch was carried out.
    expected: Reply,
    /// How much of the data of a stream that was given up has yet to come, before that header.
    stream_left: usize,
}

#[derive(Debug)]
enum State {
    Idle,
    /// The batch has gone back to its caller. `head` holds all that is unsent.
    TimedOut,
    Ended(LaneError),
}

/// The parts of a batch's buffer that are still to be sent or received, in order.
#[derive(Debug, Default)]
struct IoRanges {
    ranges: Vec<Range<usize>>,
    done: usize,
}

impl IoRanges {
    fn clear(&mut self) {
        self.ranges.clear();
        self.done = 0;
    }

    fn push(&mut self, span: Span) {
        let range = span.offset as usize..span.offset as usize + padded(span.bytes);
        match self.ranges.last_mut() {
            Some(last) if last.end == range.start => last.end = range.end,
            _ => self.ranges.push(range),
        }
    }

    fn left(&self) -> &[Range<usize>] {
        &self.ranges[self.done..]
    }

    fn bytes(&self) -> usize {
        self.left().iter().map(Range::len).sum()
    }

    fn advance(&mut self, mut bytes: usize) {
        while bytes > 0 {
            let range = &mut self.ranges[self.done];
            let step = bytes.min(range.len());
            (range.start, bytes) = (range.start + step, bytes - step);
            self.done += usize::from(range.start == range.end);
        }
    }
}

impl TcpLane {
    pub(crate) fn open(
        node: &Peer,
        ticket: Ticket,
        request: LaneRequest,
        deadline: &mut Deadline,
    ) -> Result<Self, OpenError> {
        let (stream, ()) = control::open(node, &Opening::Lane(ticket, request), deadline)?;
        Ok(Self {
            stream,
            spinner: Spinner::default(),
            state: State::Idle,
            changes_region: false,
            head: Vec::new(),
            head_sent: 0,
            writes: IoRanges::default(),
            header: [0; HEADER_BYTES],
            header_received: 0,
            results: IoRanges::default(),
            expected: Reply::Done(0),
            stream_left: 0,
        })
    }

    pub(crate) fn run(
        &mut self,
        batch: &mut Batch,
        deadline: &mut Deadline,
    ) -> Result<(), LaneError> {
        self.prepare(batch, deadline)?;
        self.resume(batch, deadline)
    }

    /// Sends as much of a batch as the socket takes at once. [`Self::resume`] does the rest.
    pub(crate) fn post(&mut self, batch: &mut Batch) -> Result<(), LaneError> {
        let at_once = &mut Deadline::after(Duration::ZERO);
        self.prepare(batch, at_once)?;
        let buffer = batch.parts().1;
        let outcome = self.send(buffer, at_once).and(Err(LaneError::TimedOut));
        self.keep_unsent(buffer, outcome)
    }

    fn prepare(&mut self, batch: &Batch, deadline: &mut Deadline) -> Result<(), LaneError> {
        self.settle(deadline).or_else(|error| match error {
            LaneError::Suspended => Ok(()),
            LaneError::Broken(why) => Err(LaneError::Refused(why)),
            other => Err(other),
        })?;
        if batch.cost().verbs > Batch::MAX_VERBS as u64
            || batch.cost().bytes > Batch::MAX_BYTES as u64
        {
            let why = "the batch has more verbs or data than a tcp lane carries";
            return self.note(Err(LaneError::Refused(why.into())));
        }
        self.encode(batch);
        Ok(())
    }

    /// Goes on with the batch in hand, which must be as it was left.
    pub(crate) fn resume(
        &mut self,
        batch: &mut Batch,
        deadline: &mut Deadline,
    ) -> Result<(), LaneError> {
        let buffer = batch.parts().1;
        let outcome =
            self.send(buffer, deadline).and_then(|()| self.receive(Some(buffer), deadline));
        let outcome = self.keep_unsent(buffer, outcome);
        if let Err(LaneError::Suspended) = outcome {
            batch.refuse_last_swaps(usize::MAX);
        }
        outcome
    }

    fn keep_unsent(
        &mut self,
        buffer: &[u8],
        outcome: Result<(), LaneError>,
    ) -> Result<(), LaneError> {
        if outcome == Err(LaneError::TimedOut) {
            for range in self.writes.left() {
                self.head.extend_from_slice(&buffer[range.clone()]);
            }
            self.writes.clear();
        }
        self.note(outcome)
    }

    pub(crate) fn settle(&mut self, deadline: &mut Deadline) -> Result<(), LaneError> {
        match &self.state {
            State::Idle => Ok(()),
            State::Ended(error) => Err(error.clone()),
            State::TimedOut => {
                let outcome = self.send(&[], deadline).and_then(|()| self.receive(None, deadline));
                self.note(outcome)
            }
        }
    }

    pub(super) fn is_idle(&self) -> bool {
        matches!(self.state, State::Idle)
    }

    /// Takes over a stream that has timed out, of which `unsent` is still to go and `data_left` and the
    /// rest of `status` to come.
    pub(super) fn adopt_stream(
        &mut self,
        writes: bool,
        unsent: Vec<u8>,
        data_left: usize,
        status: &[u8],
    ) {
        self.writes.clear();
        self.results.clear();
        self.header[..status.len()].copy_from_slice(status);
        (self.head, self.head_sent, self.header_received) = (unsent, 0, status.len());
        (self.changes_region, self.stream_left) = (writes, data_left);
        (self.expected, self.state) = (Reply::Done(0), State::TimedOut);
    }

    pub(super) fn note(&mut self, outcome: Result<(), LaneError>) -> Result<(), LaneError> {
        self.state = match &outcome {
            Ok(()) | Err(LaneError::Suspended) => State::Idle,
            Err(LaneError::TimedOut) => State::TimedOut,
            Err(error) => {
                // Frees the node's thread, however long the caller keeps the lane.
                self.stream.shut(Shutdown::Both);
                State::Ended(error.clone())
            }
        };
        outcome
    }

    fn encode(&mut self, batch: &Batch) {
        self.head.clear();
        self.head.extend([0; HEADER_BYTES]);
        self.writes.clear();
        self.results.clear();
        for verb in batch.verbs() {
            let (wire, data) = match *verb {
                Verb::Read { address, span } => {
                    (WireVerb::Read { address, bytes: span.bytes }, &mut self.results)
                }
                Verb::Write { address, span } => {
                    (WireVerb::Write { address, bytes: span.bytes }, &mut self.writes)
                }
                Verb::Mark { address, byte } => {
                    WireVerb::Mark { address, byte }.encode(&mut self.head);
                    continue;
                }
                Verb::Cas { address, expected, new, .. } => {
                    (WireVerb::Cas { address, expected, new }, &mut self.results)
                }
            };
            wire.encode(&mut self.head);
            data.push(verb.target().1);
        }
        for &Touch { address, byte } in batch.touches() {
            WireVerb::Touch { address, byte }.encode(&mut self.head);
        }
        let list_bytes = (self.head.len() - HEADER_BYTES) as u32;
        let request = Request { list_bytes, data_bytes: self.writes.bytes() as u32 };
        self.head[..HEADER_BYTES].copy_from_slice(&request.encode());
        self.expected = Reply::Done(self.results.bytes() as u32);
        self.changes_region = batch.changes_region();
        (self.head_sent, self.header_received) = (0, 0);
    }

    /// The node acts only on a whole request, so a failure here has changed nothing.
    fn send(&mut self, buffer: &[u8], deadline: &mut Deadline) -> Result<(), LaneError> {
        let failed = |error| LaneError::Refused(lost(error).into());
        while self.head_sent < self.head.len() || !self.writes.left().is_empty() {
            let head = &self.head[self.head_sent..];
            let writes = self.writes.left().iter().map(|range| &buffer[range.clone()]);
            let mut slices = [IoSlice::new(&[]); SLICES];
            let parts = iter::once(head).chain(writes).map(IoSlice::new);
            let count = fill(&mut slices, parts);
            let sent = self.stream.send(&slices[..count]).map_err(failed)?;
            self.writes.advance(sent.saturating_sub(head.len()));
            self.head_sent += sent.min(head.len());
            if sent == 0 {
                let left = deadline.remaining().ok_or(LaneError::TimedOut)?;
                self.stream.wait(PollFlags::OUT, Some(left)).map_err(failed)?;
            }
        }
        Ok(())
    }

    /// Receives the reply into the batch's buffer, or with none, throws it away.
    fn receive(
        &mut self,
        mut buffer: Option<&mut [u8]>,
        deadline: &mut Deadline,
    ) -> Result<(), LaneError> {
        let changes_region = self.changes_region;
        let failed = |error| LaneError::midway(changes_region, lost(error));
        // No reply can be there just after its request was sent.
        let mut worth_a_try = buffer.is_none();
        while self.header_received < HEADER_BYTES || !self.results.left().is_empty() {
            let left = (!worth_a_try).then(|| deadline.remaining());
            if let Some(Some(left)) = left
                && !self.spinner.spin()
            {
                self.stream.wait(PollFlags::IN, Some(left)).map_err(failed)?;
            }
            // It looks even when it is late: this process may have been stopped, not the node.
            worth_a_try = self.receive_some(buffer.as_deref_mut()).map_err(failed)? > 0;
            if worth_a_try {
                self.spinner.arrived();
            } else if left == Some(None) {
                return Err(LaneError::TimedOut);
            }
            if self.header_received == HEADER_BYTES {
                judge(self.header, self.expected, changes_region)?;
            }
        }
        Ok(())
    }

    fn receive_some(&mut self, buffer: Option<&mut [u8]>) -> io::Result<usize> {
        if self.stream_left > 0 {
            let mut waste = vec![0; self.stream_left.min(DISCARD_BYTES)];
            let received = self.stream.receive(&mut [IoSliceMut::new(&mut waste)])?;
            self.stream_left -= received;
            return Ok(received);
        }
        let header = &mut self.header[self.header_received..];
        let header_bytes = header.len();
        let received = if let Some(mut rest) = buffer {
            let mut passed = 0;
            let results = self.results.left().iter().map_while(|range| {
                rest.split_off_mut(..range.start - passed)?;
                passed = range.end;
                rest.split_off_mut(..range.len())
            });
            let mut slices: [_; SLICES] = std::array::from_fn(|_| IoSliceMut::new(&mut []));
            let count = fill(&mut slices, iter::once(header).chain(results).map(IoSliceMut::new));
            self.stream.receive(&mut slices[..count])?
        } else {
            let mut waste = vec![0; self.results.bytes().min(DISCARD_BYTES)];
            self.stream.receive(&mut [header, &mut waste].map(IoSliceMut::new))?
        };
        self.header_received += received.min(header_bytes);
        self.results.advance(received.saturating_sub(header_bytes));
        Ok(received)
    }
}

/// What the header of a reply comes to.
#[inline]
pub(super) fn judge(
    header: [u8; HEADER_BYTES],
    expected: Reply,
    changes_region: bool,
) -> Result<(), LaneError> {
    match Reply::decode(header) {
        Some(Reply::Refused(why)) => Err(LaneError::Refused(why.to_string().into())),
        Some(Reply::Suspended) => Err(LaneError::Suspended),
        Some(done) if done == expected => Ok(()),
        _ => Err(LaneError::midway(changes_region, lost(io::Error::other("a reply is malformed")))),
    }
}

/// Puts as many items as fit into `slots`, and counts them.
pub(super) fn fill<T>(slots: &mut [T], items: impl Iterator<Item = T>) -> usize {
    slots.iter_mut().zip(items).fold(0, |count, (slot, item)| {
        *slot = item;
        count + 1
    })
}

pub(super) fn lost(error: io::Error) -> String {
    format!("the tcp lane to the node was lost: {error}")
}
