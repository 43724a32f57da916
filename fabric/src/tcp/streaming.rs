//! The client's end of a stream: a copy that goes straight between the caller's buffers and the socket.

use std::io::{self, IoSlice, IoSliceMut};

use layouts::tcp::{HEADER_BYTES, Reply, Request, WireVerb};
use rustix::event::PollFlags;

use super::lane::{SLICES, TcpLane, fill, judge, lost};
use crate::{Buffers, Deadline, Direct, LaneError, Watcher};

/// The most that one system call moves, so that the watcher finds it in the CPU's cache.
const SEND_BYTES: usize = 512 << 10;
const RECEIVE_BYTES: usize = 256 << 10;

/// If it is dropped before its end, the lane finishes it as it does a batch that has timed out.
#[derive(Debug)]
pub(crate) struct Streaming<'a, 'b, 'c> {
    lane: &'a mut TcpLane,
    direct: &'a mut Direct<'b, 'c>,
    /// What is left to send of the header and the list.
    request: Vec<u8>,
    /// The next byte to move: its buffer, its offset there, and how many are left.
    buffer: usize,
    offset: usize,
    data_left: usize,
    status: [u8; HEADER_BYTES],
    status_received: usize,
    has_ended: bool,
}

impl<'a, 'b, 'c> Streaming<'a, 'b, 'c> {
    /// None unless the node takes streams.
    pub(crate) fn new(lane: &'a mut TcpLane, direct: &'a mut Direct<'b, 'c>) -> Option<Self> {
        (lane.stream.carries_streams() && lane.is_idle()).then_some(())?;
        let mut request = vec![0; HEADER_BYTES];
        for &(address, bytes) in direct.extents {
            match direct.writes() {
                true => WireVerb::Write { address, bytes }.encode(&mut request),
                false => WireVerb::Read { address, bytes }.encode(&mut request),
            }
        }
        let header = Request::stream((request.len() - HEADER_BYTES) as u32);
        request[..HEADER_BYTES].copy_from_slice(&header.encode());
        let (buffer, offset, status, status_received, has_ended) = Default::default();
        let data_left = direct.bytes();
        Some(Self {
            lane,
            direct,
            request,
            buffer,
            offset,
            data_left,
            status,
            status_received,
            has_ended,
        })
    }

    /// See [`Copying::advance`](crate::Copying::advance).
    pub(crate) fn advance(
        &mut self,
        watcher: &mut Watcher<'_>,
        deadline: &mut Deadline,
    ) -> Result<(), LaneError> {
        let writes = self.direct.writes();
        let outcome = match self.run(watcher, deadline) {
            Ok(false) => return Err(LaneError::TimedOut),
            Ok(true) => judge(self.status, Reply::Done(0), writes),
            Err(error) => Err(LaneError::midway(writes, lost(error))),
        };
        self.has_ended = true;
        self.lane.note(outcome)
    }

    /// False if the deadline passes first.
    fn run(&mut self, watcher: &mut Watcher<'_>, deadline: &mut Deadline) -> io::Result<bool> {
        while self.status_received < HEADER_BYTES {
            let sends = !self.request.is_empty() || self.direct.writes() && self.data_left > 0;
            if let Some(data_bytes) = if sends { self.send()? } else { self.receive()? } {
                self.lane.spinner.arrived();
                self.pass(data_bytes, watcher);
                continue;
            }
            let Some(left) = deadline.remaining() else { return Ok(false) };
            if !self.lane.spinner.spin() {
                let what = if sends { PollFlags::OUT } else { PollFlags::IN };
                self.lane.stream.wait(what, Some(left))?;
            }
        }
        Ok(true)
    }

    /// The data that is still to be sent.
    fn unsent(&self) -> impl Iterator<Item = &[u8]> {
        let all =
            if let Buffers::Write(all) = self.direct.buffers { &all[self.buffer..] } else { &[] };
        all.iter().scan(self.offset, |skip, it| Some(&it[std::mem::take(skip)..]))
    }

    /// Returns how much of the data has gone, if anything has.
    fn send(&mut self) -> io::Result<Option<usize>> {
        let data = self.unsent().scan(SEND_BYTES, |room, it| {
            let part = &it[..it.len().min(*room)];
            (*room > 0).then(|| *room -= part.len()).map(|()| part)
        });
        let mut slices = [IoSlice::new(&[]); SLICES];
        let count = fill(&mut slices, [&*self.request].into_iter().chain(data).map(IoSlice::new));
        let sent = self.lane.stream.send(&slices[..count])?;
        let own = self.request.drain(..sent.min(self.request.len())).len();
        Ok((sent > 0).then_some(sent - own))
    }

    /// Returns how much of the data has come, if anything has.
    fn receive(&mut self) -> io::Result<Option<usize>> {
        let all = match &mut self.direct.buffers {
            Buffers::Read(all) if self.data_left > 0 => &mut all[self.buffer..],
            _ => &mut [],
        };
        let data = all.iter_mut().scan((self.offset, RECEIVE_BYTES), |(skip, room), it| {
            let rest = &mut it[std::mem::take(skip)..];
            let bytes = rest.len().min(*room);
            (*room > 0).then(|| *room -= bytes).map(|()| &mut rest[..bytes])
        });
        // The status must not take bytes of the data that this call has no room for.
        let status =
            (self.data_left <= RECEIVE_BYTES).then_some(&mut self.status[self.status_received..]);
        let mut slices: [_; SLICES] = std::array::from_fn(|_| IoSliceMut::new(&mut []));
        let count = fill(&mut slices, data.chain(status).map(IoSliceMut::new));
        let received = self.lane.stream.receive(&mut slices[..count])?;
        self.status_received += received.saturating_sub(self.data_left);
        Ok((received > 0).then_some(received.min(self.data_left)))
    }

    /// Moves past some of the data, and shows it to the watcher.
    fn pass(&mut self, mut bytes: usize, watcher: &mut Watcher<'_>) {
        self.data_left -= bytes;
        while bytes > 0 {
            let rest = &self.direct.buffer(self.buffer)[self.offset..];
            let part = &rest[..rest.len().min(bytes)];
            watcher(part);
            (self.offset, bytes) = (self.offset + part.len(), bytes - part.len());
            if part.len() == rest.len() {
                (self.buffer, self.offset) = (self.buffer + 1, 0);
            }
        }
    }
}

impl Drop for Streaming<'_, '_, '_> {
    fn drop(&mut self) {
        if !self.has_ended {
            let (writes, mut unsent) = (self.direct.writes(), std::mem::take(&mut self.request));
            self.unsent().for_each(|it| unsent.extend_from_slice(it));
            let data_left = if writes { 0 } else { self.data_left };
            self.lane.adopt_stream(writes, unsent, data_left, &self.status[..self.status_received]);
        }
    }
}
