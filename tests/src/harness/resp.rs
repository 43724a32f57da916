//! A Redis client that shows a reply as it was sent. Real ones hide the differences that tests look for.

use std::{
    fmt,
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
};

use anyhow::{Context, Result, ensure};

use super::PATIENCE;

/// One reply.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Frame {
    /// Its first byte, which says its type.
    pub mark: u8,
    /// The bytes of a string, or the rest of any other's first line.
    pub bytes: Vec<u8>,
    /// Those of an array, a set or a map.
    pub items: Vec<Frame>,
}

/// As in `*[$a, :1, $-1]`.
impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.items[..] {
            [] => write!(f, "{}{}", char::from(self.mark), String::from_utf8_lossy(&self.bytes)),
            items => write!(f, "{}{items:?}", char::from(self.mark)),
        }
    }
}

impl fmt::Debug for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A connection.
#[derive(Debug)]
pub struct Resp(pub BufReader<TcpStream>);

impl Resp {
    /// To `HOST:PORT`.
    pub fn connect(address: &str) -> Result<Self> {
        let stream = TcpStream::connect(address)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_nodelay(true)?;
        Ok(Self(BufReader::new(stream)))
    }

    /// The bytes of a request.
    pub fn encode(words: &[impl AsRef<[u8]>]) -> Vec<u8> {
        let mut command = redis::Cmd::new();
        words.iter().for_each(|it| _ = command.arg(it.as_ref()));
        command.get_packed_command()
    }

    /// Sends any bytes.
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) -> Result<()> {
        Ok(self.0.get_mut().write_all(bytes.as_ref())?)
    }

    /// Sends a request, and reads its reply.
    pub fn call(&mut self, words: &[impl AsRef<[u8]>]) -> Result<Frame> {
        self.send(Self::encode(words)).and_then(|()| self.read())
    }

    /// Likewise for an inline command, with the reply as text.
    pub fn ask(&mut self, line: &str) -> Result<String> {
        self.send(format!("{line}\r\n")).and_then(|()| Ok(self.read()?.to_string()))
    }

    /// The next reply. A null of RESP2 reads as `$-1`.
    pub fn read(&mut self) -> Result<Frame> {
        let mut line = Vec::new();
        self.0.read_until(b'\n', &mut line)?;
        let (&mark, bytes) = line
            .strip_suffix(b"\r\n")
            .and_then(<[u8]>::split_first)
            .context("the connection has ended")?;
        let mut frame = Frame { mark, bytes: bytes.to_vec(), items: Vec::new() };
        match (mark, str::from_utf8(bytes).ok().and_then(|it| it.parse::<usize>().ok())) {
            (b'$' | b'=', Some(length)) => {
                frame.bytes.resize(length + 2, 0);
                self.0.read_exact(&mut frame.bytes)?;
                ensure!(frame.bytes.drain(length..).eq(*b"\r\n"), "a string has no end of line");
            }
            (b'*' | b'~' | b'%', Some(count)) => {
                frame.items = (0..count << u8::from(mark == b'%'))
                    .map(|_| self.read())
                    .collect::<Result<_>>()?;
            }
            _ => {}
        }
        Ok(frame)
    }

    /// Whether the server has closed it, with no further reply.
    pub fn is_closed(&mut self) -> bool {
        self.0
            .fill_buf()
            .map_or_else(|it| it.kind() == std::io::ErrorKind::ConnectionReset, <[u8]>::is_empty)
    }
}
