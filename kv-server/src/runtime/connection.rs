//! One connection's bytes, in both directions. Nothing here blocks.

use std::{
    error::Error,
    io::{self, IoSlice, IoSliceMut},
    time::Instant,
};

use fabric::control::{Identity, Stream};
use layouts::{
    ClientId,
    control::{
        self, Access, Challenge, Greeting, Hello, MAX_FRAME_BYTES, MAX_OPENING_BYTES,
        MAX_READERS_FRAME_BYTES, Membership, ToNode, WireError,
    },
};

use super::{http, listeners::ListenerKind};

/// The most that is read from one connection before the others get their turn.
const TURN_BYTES: usize = 256 << 10;
/// What a frame counts for beyond its size, so that tiny ones end a turn too.
const FRAME_BYTES: usize = 1 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Greeting,
    Hello,
    /// It is to be a session, once the fence of this one is in force.
    Succeeding(ClientId, Access, Option<Membership>),
    Session(ClientId, Access),
    Request,
    /// It has had its answer, and the peer is to close it.
    Answered,
}

#[derive(Debug)]
pub enum Arrival {
    Hello(Hello),
    Messages(ClientId, Vec<ToNode>),
    Request(http::Request),
}

/// How far one turn of reading has got.
#[derive(Debug)]
pub struct Turn {
    bytes: usize,
    /// Whether a short read shows that nothing more has come. No later event would tell of an end.
    trusts_short_read: bool,
    pub is_drained: bool,
}

impl Turn {
    pub fn new(peer_closed: bool) -> Self {
        Self { bytes: 0, trusts_short_read: !peer_closed, is_drained: false }
    }
}

#[derive(Debug)]
pub struct Connection {
    pub stream: Stream,
    /// The listener that accepted it.
    pub via: ListenerKind,
    pub stage: Stage,
    pub accepted: Instant,
    pub nonce: [u8; 16],
    pub output: Vec<u8>,
    input: Vec<u8>,
    /// For TLS, which begins after the greeting.
    identity: Option<Identity>,
}

impl Connection {
    pub fn new(
        stream: Stream,
        via: ListenerKind,
        identity: Option<Identity>,
        pause: Option<&str>,
        not_ready: Option<&str>,
    ) -> Self {
        let (nonce, mut stage, mut output) = (fabric::control::nonce(), Stage::Request, Vec::new());
        if via != ListenerKind::Web {
            let mut challenge = Challenge {
                nonce,
                tls: identity.is_some(),
                pause: pause.map(str::to_owned),
                more: Vec::new(),
            };
            not_ready.inspect(|why| challenge.set_not_ready(why));
            (stage, output) = (Stage::Greeting, Greeting::ours());
            control::encode_frame(&challenge, &mut output);
        }
        Self {
            stream,
            via,
            stage,
            accepted: Instant::now(),
            nonce,
            output,
            input: Vec::new(),
            identity,
        }
    }

    /// The next whole thing that the peer has said, unless that is all or its turn is over.
    pub fn arrival(
        &mut self,
        scratch: &mut [u8],
        turn: &mut Turn,
    ) -> Result<Option<Arrival>, Box<dyn Error>> {
        loop {
            if turn.bytes >= TURN_BYTES {
                turn.is_drained = false;
                return Ok(None);
            } else if let Some(arrival) = self.parse()? {
                turn.bytes += FRAME_BYTES;
                return Ok(Some(arrival));
            } else if turn.is_drained {
                if self.input.is_empty() {
                    self.input.shrink_to(4096);
                }
                return Ok(None);
            }
            let room = if self.stage == Stage::Greeting {
                Greeting::BYTES - self.input.len()
            } else {
                scratch.len()
            };
            let bytes = self.stream.receive(&mut [IoSliceMut::new(&mut scratch[..room])])?;
            self.input.extend_from_slice(&scratch[..bytes]);
            turn.bytes += bytes;
            turn.is_drained =
                bytes == 0 || bytes < room && turn.trusts_short_read && !self.stream.is_encrypted();
        }
    }

    fn parse(&mut self) -> Result<Option<Arrival>, Box<dyn Error>> {
        Ok(match self.stage {
            Stage::Greeting => {
                let Some(greeting) = self.input.first_chunk() else { return Ok(None) };
                self.stream.settle(greeting)?;
                self.input.clear();
                self.stage = Stage::Hello;
                self.identity.take().map(|it| self.stream.accept_tls(&it)).transpose()?;
                None
            }
            Stage::Hello => {
                control::take_frame(&mut self.input, MAX_OPENING_BYTES)?.map(Arrival::Hello)
            }
            Stage::Session(client, access) => {
                let limit =
                    if access == Access::Read { MAX_READERS_FRAME_BYTES } else { MAX_FRAME_BYTES };
                control::take_frame(&mut self.input, limit)?.map(|it| Arrival::Messages(client, it))
            }
            Stage::Request => http::take_request(&mut self.input).map(Arrival::Request),
            Stage::Succeeding(..) | Stage::Answered if self.input.is_empty() => None,
            Stage::Succeeding(..) | Stage::Answered => return Err(WireError::Malformed.into()),
        })
    }

    /// Writes as much as the socket takes.
    pub fn write_queued(&mut self) -> io::Result<()> {
        while !self.output.is_empty() {
            match self.stream.send(&[IoSlice::new(&self.output)])? {
                0 => break,
                bytes => _ = self.output.drain(..bytes),
            }
        }
        match self.output.len() {
            0 => self.output.shrink_to(4096),
            waiting if waiting > MAX_FRAME_BYTES => return Err(io::Error::other("it never reads")),
            _ => {}
        }
        if self.output.is_empty() && (self.via, self.stage) == (ListenerKind::Web, Stage::Answered)
        {
            self.stream.shut(std::net::Shutdown::Write);
        }
        Ok(())
    }
}
