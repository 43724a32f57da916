//! memcached over its text protocol. A batch is one round trip: its `set`s, then one `get` of all
//! its other keys. It is written out here so that both kinds share that round trip.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    os::unix::net::UnixStream,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};

use super::{Answer, Answers, Endpoint, NO_VERSIONS, Peer};
use crate::store::{Call, Options, Session, Store};

const BUFFER_BYTES: usize = 256 << 10;
const MOST_LINE_BYTES: u64 = 1024;

trait Stream: Read + Write {}
impl<S: Read + Write> Stream for S {}

pub struct Memcached {
    endpoint: Endpoint,
    timeout: Option<Duration>,
}

impl Memcached {
    pub fn new(options: &Options) -> Result<Self> {
        Ok(Self {
            endpoint: Endpoint::new(options, 11211)?,
            timeout: options.timeout.map(Into::into),
        })
    }

    fn connect(&self) -> Result<MemcachedClient> {
        const UNREACHABLE: &str = "cannot reach memcached at --server";
        let stream: Box<dyn Stream> = match &self.endpoint {
            Endpoint::Tcp(address) => {
                let stream = TcpStream::connect(address).context(UNREACHABLE)?;
                stream.set_nodelay(true)?;
                stream.set_read_timeout(self.timeout)?;
                Box::new(stream)
            }
            Endpoint::Unix(path) => {
                let stream = UnixStream::connect(path).context(UNREACHABLE)?;
                stream.set_read_timeout(self.timeout)?;
                Box::new(stream)
            }
        };
        let stream = BufReader::with_capacity(BUFFER_BYTES, stream);
        Ok(MemcachedClient { stream, request: Vec::new(), line: Vec::new(), is_midway: false })
    }
}

impl Store for Memcached {
    const NAME: &str = "memcached";

    fn session(&self) -> Result<impl Session> {
        super::session(self.connect()?)
    }

    fn transport(&self) -> String {
        self.endpoint.transport()
    }

    fn is_private(&self) -> bool {
        false
    }

    fn server_cpu(&self) -> Result<Option<Duration>> {
        let (mut client, mut seconds) = (self.connect()?, 0.0);
        client.stream.get_mut().write_all(b"stats\r\n")?;
        while let Some(stat) = str::from_utf8(client.next_line()?)?.strip_prefix("STAT ") {
            if let Some(("rusage_user" | "rusage_system", time)) = stat.split_once(' ') {
                seconds += time.parse::<f64>()?;
            }
        }
        Ok(Some(Duration::try_from_secs_f64(seconds)?))
    }
}

struct MemcachedClient {
    stream: BufReader<Box<dyn Stream>>,
    request: Vec<u8>,
    /// The last line read, without its end.
    line: Vec<u8>,
    /// Stays set after an error, which may have left replies unread.
    is_midway: bool,
}

impl MemcachedClient {
    fn next_line(&mut self) -> Result<&[u8]> {
        self.line.clear();
        (&mut self.stream).take(MOST_LINE_BYTES).read_until(b'\n', &mut self.line)?;
        ensure!(self.line.ends_with(b"\r\n"), "memcached's reply was cut short");
        self.line.truncate(self.line.len() - 2);
        Ok(&self.line)
    }

    fn expect(&self, line: &[u8]) -> Result<()> {
        ensure!(self.line == line, "memcached said: {}", self.line.escape_ascii());
        Ok(())
    }

    /// The length of the value that the last line announces, if it is this key's.
    fn announced(&self, key: &[u8]) -> Option<u32> {
        let rest = self.line.strip_prefix(b"VALUE ")?.strip_prefix(key)?.strip_prefix(b" 0 ")?;
        str::from_utf8(rest).ok()?.parse().ok()
    }
}

impl Peer for MemcachedClient {
    fn answer<'a>(
        &mut self,
        calls: impl ExactSizeIterator<Item = Call<'a>> + Clone,
        answers: &mut Answers,
    ) -> Result<()> {
        ensure!(!self.is_midway, "the connection failed earlier");
        let (request, mut puts) = (&mut self.request, 0);
        request.clear();
        for call in calls.clone() {
            match call {
                Call::Get(_) => {}
                Call::Put(key, value) => {
                    [b"set ", key].iter().for_each(|part| request.extend_from_slice(part));
                    write!(request, " 0 0 {}\r\n", value.len())?;
                    [value, b"\r\n"].iter().for_each(|part| request.extend_from_slice(part));
                    puts += 1;
                }
                Call::CompareAndSwap(..) => bail!(NO_VERSIONS),
            }
        }
        let reads = puts < calls.len();
        if reads {
            request.extend_from_slice(b"get");
            for call in calls.clone() {
                if let Call::Get(key) = call {
                    request.push(b' ');
                    request.extend_from_slice(key);
                }
            }
            request.extend_from_slice(b"\r\n");
        }

        self.is_midway = true;
        self.stream.get_mut().write_all(request)?;
        for _ in 0..puts {
            self.next_line()?;
            self.expect(b"STORED")?;
        }
        if reads {
            self.next_line()?;
        }
        // Values come in the order asked for, and an absent key is left out.
        for call in calls {
            match call {
                Call::Get(key) => match self.announced(key) {
                    Some(length) => {
                        let value = answers.bytes.len()..answers.bytes.len() + length as usize;
                        answers.bytes.resize(value.end + b"\r\n".len(), 0);
                        self.stream.read_exact(&mut answers.bytes[value.start..])?;
                        answers.list.push(Answer::Value(value));
                        self.next_line()?;
                    }
                    None => answers.read(None),
                },
                _ => answers.written(),
            }
        }
        if reads {
            self.expect(b"END")?;
        }
        self.is_midway = false;
        Ok(())
    }
}
