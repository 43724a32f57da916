//! The blocking end of a connection to a node: the greeting, the opening and its answer.

use std::{
    io::{self, Read, Write},
    net::{SocketAddr, TcpStream},
    time::Duration,
};

use layouts::control::{self, Answer, Greeting, MAX_FRAME_BYTES, Opening, WireError};
use serde::{Serialize, de::DeserializeOwned};

use crate::Deadline;

/// Why a connection could not be opened.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    /// The network failed, or the deadline passed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The peer is no node that this build can talk to.
    #[error(transparent)]
    Wire(#[from] WireError),
    /// The node said no.
    #[error("the node refused: {0}")]
    Refused(String),
}

impl OpenError {
    /// The reason is a peer's text, and may end up on a terminal.
    pub(crate) fn refused(why: String) -> Self {
        Self::Refused(why.replace(char::is_control, " "))
    }
}

/// Connects to a node, says what for, and reads its answer and not a byte more.
pub fn open<T: DeserializeOwned>(
    node: SocketAddr,
    opening: &Opening,
    deadline: &mut Deadline,
) -> Result<(TcpStream, T), OpenError> {
    let mut stream = TcpStream::connect_timeout(&node, time_left(deadline)?)?;
    stream.set_nodelay(true)?;
    keep_alive(&stream)?;
    let mut request = Greeting::ours();
    control::encode_frame(opening, &mut request);
    stream.write_all(&request)?;

    let mut greeting = [0; Greeting::BYTES];
    read_exact(&mut stream, &mut greeting, deadline)?;
    Greeting::settle(&greeting)?;

    let mut input = Vec::new();
    let answer: Answer<T> = loop {
        let had = input.len();
        input.resize(control::frame_bytes(&input, MAX_FRAME_BYTES)?, 0);
        read_exact(&mut stream, &mut input[had..], deadline)?;
        if let Some(answer) = control::take_frame(&mut input, MAX_FRAME_BYTES)? {
            break answer;
        }
    };
    stream.set_read_timeout(None)?;
    Ok((stream, answer.map_err(OpenError::refused)?))
}

/// The node's side: answers an opening without waiting. The answer is the first frame on its
/// connection, so the socket has room for it.
pub(crate) fn answer<T: Serialize>(mut stream: &TcpStream, answer: &Answer<T>) -> io::Result<()> {
    stream.set_nonblocking(true)?;
    stream.write_all(&frame(answer))
}

pub(crate) fn frame<T: Serialize>(message: &T) -> Vec<u8> {
    let mut frame = Vec::new();
    control::encode_frame(message, &mut frame);
    frame
}

/// A client may have nothing to send, and would then never learn that the node's host has vanished.
/// The kernel of a node that is merely stopped goes on answering these probes.
fn keep_alive(stream: &TcpStream) -> io::Result<()> {
    use rustix::net::sockopt;
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, Duration::from_secs(5))?;
    sockopt::set_tcp_keepintvl(stream, Duration::from_secs(1))?;
    sockopt::set_tcp_keepcnt(stream, 5)?;
    // No probe is sent while data is unacknowledged.
    #[cfg(target_os = "linux")]
    sockopt::set_tcp_user_timeout(stream, 10_000)?;
    Ok(())
}

fn read_exact(
    stream: &mut TcpStream,
    mut out: &mut [u8],
    deadline: &mut Deadline,
) -> io::Result<()> {
    use io::ErrorKind::{Interrupted, TimedOut, UnexpectedEof, WouldBlock};
    while !out.is_empty() {
        stream.set_read_timeout(Some(time_left(deadline)?))?;
        match stream.read(out) {
            Ok(0) => return Err(io::Error::new(UnexpectedEof, "the peer closed the connection")),
            Ok(bytes) => out = &mut out[bytes..],
            Err(error) if matches!(error.kind(), Interrupted | TimedOut | WouldBlock) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

pub(crate) fn time_left(deadline: &mut Deadline) -> io::Result<Duration> {
    let limit = deadline.limit();
    let late = || io::Error::new(io::ErrorKind::TimedOut, format!("no answer within {limit:?}"));
    deadline.remaining().ok_or_else(late)
}
