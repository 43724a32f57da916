//! One control connection's bytes, in both directions. Nothing here blocks.

use std::{
    io::{self, ErrorKind, Read, Write},
    time::Instant,
};

use layouts::{
    ClientId,
    control::{self, Greeting, MAX_FRAME_BYTES, MAX_OPENING_BYTES, Opening, ToNode, WireError},
};
use mio::net::TcpStream;

use super::doors::Door;

/// The most that is read from one connection before the others get their turn.
const TURN_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Greeting,
    Opening,
    Session(ClientId),
    /// It has had its answer, and the peer is to close it.
    Answered,
}

/// How a turn of reading ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Drained,
    More,
    Ended,
}

#[derive(Debug)]
pub enum Arrival {
    Opening(Opening),
    Messages(ClientId, Vec<ToNode>),
}

#[derive(Debug)]
pub struct Connection {
    pub stream: TcpStream,
    pub door: Door,
    pub stage: Stage,
    pub accepted: Instant,
    pub output: Vec<u8>,
    input: Vec<u8>,
}

impl Connection {
    pub fn new(stream: TcpStream, door: Door) -> Self {
        let (stage, accepted) = (Stage::Greeting, Instant::now());
        Self { stream, door, stage, accepted, output: Greeting::ours(), input: Vec::new() }
    }

    /// Reads what has come. A short read saves the call that would find nothing, unless the peer
    /// has closed, of which no later event would tell.
    pub fn fill(&mut self, scratch: &mut [u8], peer_closed: bool) -> Flow {
        for _ in 0..TURN_BYTES / scratch.len() {
            match self.stream.read(scratch) {
                Ok(0) => return Flow::Ended,
                Ok(bytes) => {
                    self.input.extend_from_slice(&scratch[..bytes]);
                    if bytes < scratch.len() && !peer_closed {
                        return Flow::Drained;
                    }
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Flow::Drained,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(_) => return Flow::Ended,
            }
        }
        Flow::More
    }

    /// The next whole thing that the peer has said.
    pub fn arrival(&mut self) -> Result<Option<Arrival>, WireError> {
        match self.stage {
            Stage::Greeting => {
                let Some(greeting) = self.input.first_chunk() else { return Ok(None) };
                Greeting::settle(greeting)?;
                self.input.drain(..Greeting::BYTES);
                self.stage = Stage::Opening;
                self.arrival()
            }
            Stage::Opening => {
                Ok(control::take_frame(&mut self.input, MAX_OPENING_BYTES)?.map(Arrival::Opening))
            }
            Stage::Session(client) => {
                let messages = control::take_frame(&mut self.input, MAX_FRAME_BYTES)?;
                Ok(messages.map(|messages| Arrival::Messages(client, messages)))
            }
            Stage::Answered if self.input.is_empty() => Ok(None),
            Stage::Answered => Err(WireError::Malformed),
        }
    }

    /// Writes as much as the socket takes.
    pub fn flush(&mut self) -> io::Result<()> {
        while !self.output.is_empty() {
            match self.stream.write(&self.output) {
                Ok(bytes) => _ = self.output.drain(..bytes),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        match self.output.len() {
            0 => self.output.shrink_to(4096),
            waiting if waiting > MAX_FRAME_BYTES => return Err(io::Error::other("it never reads")),
            _ => {}
        }
        Ok(())
    }
}
