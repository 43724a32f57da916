//! The blocking end of a connection to a node: the handshake, the opening and its answer.

mod host_port;
mod inputs;
mod peer;
mod stream;
#[cfg_attr(not(feature = "tls"), path = "no_tls.rs")]
mod tls;
mod token;

use std::{io, time::Duration};

use layouts::control::{
    self, Answer, Challenge, Greeting, Hello, MAX_FRAME_BYTES, MAX_OPENING_BYTES, Message, Opening,
    WireError,
};
use serde::{Serialize, de::DeserializeOwned};

#[cfg(target_os = "linux")]
pub(crate) use self::stream::{NO_SIGNAL, closed, nothing_yet};
pub use self::{
    host_port::{BadAddress, HostPort, NODE_PORT},
    inputs::{read_lines, read_text, text_variable, variable},
    peer::{Peer, Place},
    stream::Stream,
    tls::{Identity, Trust},
    token::{BadToken, Token},
};
use crate::Deadline;
#[cfg(feature = "tls")]
pub use tls::pem;

/// Why a connection could not be opened.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    /// The network failed, or the deadline passed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The peer is no node that this build can talk to.
    #[error(transparent)]
    Wire(#[from] WireError),
    /// The node said no, for now.
    #[error("the node refused: {0}")]
    Refused(String),
    /// The node answers, but says that it is not ready.
    #[error("alive but not ready: {0}")]
    NotReady(String),
    /// One side does not trust the other, and trying again will not help.
    #[error("{0}")]
    Denied(String),
}

impl OpenError {
    pub(crate) fn refused(why: String) -> Self {
        Self::Refused(printable(why))
    }
}

/// A peer's text may end up on a terminal.
pub(crate) fn printable(text: String) -> String {
    text.replace(char::is_control, " ")
}

/// Bytes that nobody can guess.
pub fn nonce() -> [u8; 16] {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).expect("the system has a source of random bytes");
    bytes
}

/// Connects to a node, and settles the stream's version. This needs no token, and succeeds with any
/// node that is alive.
pub fn hail(node: &Peer, deadline: &mut Deadline) -> Result<(Stream, Challenge), OpenError> {
    let mut stream = node.connect(deadline)?;
    // A node that has already said no may have closed.
    _ = stream.send_all(&Greeting::ours(), deadline);
    let mut greeting = [0; Greeting::BYTES];
    read_exact(&stream, &mut greeting, deadline)?;
    stream.settle(&greeting)?;
    let challenge = read_frame(&stream, MAX_OPENING_BYTES, deadline)?;
    Ok((stream, challenge))
}

/// Like [`hail`], but fails unless the node is ready.
pub fn greet(node: &Peer, deadline: &mut Deadline) -> Result<(Stream, Challenge), OpenError> {
    let (stream, challenge) = hail(node, deadline)?;
    match challenge.pause.as_deref().or(challenge.not_ready()) {
        Some(why) => Err(OpenError::NotReady(printable(why.to_owned()))),
        None => Ok((stream, challenge)),
    }
}

/// Connects to a node, says what for, and is let in.
pub(crate) fn enter(
    node: &Peer,
    opening: &Opening,
    deadline: &mut Deadline,
) -> Result<Stream, OpenError> {
    let (mut stream, Challenge { nonce, tls, pause, .. }) = hail(node, deadline)?;
    if let Some(why) = pause {
        return Err(OpenError::refused(why));
    } else if !stream.version().has(opening) {
        return Err(WireError::TooOld { spoken: stream.version(), needed: opening.since() }.into());
    }
    let denied = |why: &str| Err(OpenError::Denied(why.to_owned()));
    match (&node.tls, &node.place) {
        (None, _) if tls => {
            return denied("the node speaks TLS; name its authority with --tls-ca or FARKV_TLS_CA");
        }
        (Some(_), Place::Tcp(_)) if !tls => {
            return denied("the node does not speak TLS; give it --tls-cert and --tls-key");
        }
        (Some((trust, name)), _) if tls => match stream.connect_tls(trust, name, deadline) {
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                return denied(&printable(error.to_string()));
            }
            result => result?,
        },
        _ => {}
    }
    let proof = node.token.as_ref().map(|token| token.prove(&nonce));
    stream.send_all(&frame(&Hello { opening: opening.clone(), proof }), deadline)?;
    let verdict: Answer<()> = read_frame(&stream, MAX_OPENING_BYTES, deadline)?;
    verdict.map(|()| stream).map_err(|why| OpenError::Denied(printable(why)))
}

/// Connects to a node, says what for, and reads its answer and not a byte more.
pub fn open<T: DeserializeOwned>(
    node: &Peer,
    opening: &Opening,
    deadline: &mut Deadline,
) -> Result<(Stream, T), OpenError> {
    let stream = enter(node, opening, deadline)?;
    let answer: Answer<T> = read_frame(&stream, MAX_FRAME_BYTES, deadline)?;
    Ok((stream, answer.map_err(OpenError::refused)?))
}

/// Like [`open`], for an answer that the caller can do without: none if the node is too old to give it.
pub fn ask_if_spoken<T: DeserializeOwned>(
    node: &Peer,
    opening: &Opening,
    deadline: &mut Deadline,
) -> Result<Option<T>, OpenError> {
    match open(node, opening, deadline) {
        Err(OpenError::Wire(WireError::TooOld { .. })) => Ok(None),
        result => result.map(|(_, answer)| Some(answer)),
    }
}

/// The node's side: answers an opening without waiting. So little has been sent on its connection
/// that the socket has room.
pub(crate) fn answer<T: Serialize>(stream: &Stream, answer: &Answer<T>) -> io::Result<()> {
    stream.send_all(&frame(answer), &mut Deadline::after(Duration::ZERO))
}

pub(crate) fn frame<T: Serialize>(message: &T) -> Vec<u8> {
    let mut frame = Vec::new();
    control::encode_frame(message, &mut frame);
    frame
}

fn read_frame<T: DeserializeOwned>(
    stream: &Stream,
    limit: usize,
    deadline: &mut Deadline,
) -> Result<T, OpenError> {
    let mut input = Vec::new();
    loop {
        let had = input.len();
        input.resize(control::frame_bytes(&input, limit)?, 0);
        read_exact(stream, &mut input[had..], deadline)?;
        if let Some(message) = control::take_frame(&mut input, limit)? {
            return Ok(message);
        }
    }
}

fn read_exact(stream: &Stream, mut out: &mut [u8], deadline: &mut Deadline) -> io::Result<()> {
    while !out.is_empty() {
        let bytes = stream.receive_some(out, deadline)?;
        out = &mut out[bytes..];
    }
    Ok(())
}

pub(crate) fn time_left(deadline: &mut Deadline) -> io::Result<Duration> {
    let limit = deadline.limit();
    let late = || io::Error::new(io::ErrorKind::TimedOut, format!("no answer within {limit:?}"));
    deadline.remaining().ok_or_else(late)
}
