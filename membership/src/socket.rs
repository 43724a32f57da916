//! The HTTP client's connections to etcd, on sockets that the child of a fork does not keep.

use std::{
    io::{self, IoSliceMut},
    sync::{Arc, OnceLock},
    time::Duration,
};

use fabric::{
    Deadline,
    control::{Peer, Stream},
};
use ureq::{
    Agent, Error,
    config::Config,
    http::Uri,
    unversioned::{
        resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver},
        transport::{Buffers, ConnectionDetails, Connector, LazyBuffers, NextTimeout, Transport},
    },
};

/// What a [`ResolvedSocketAddrs`] holds.
const MOST_ADDRESSES: usize = 16;

/// Where a client puts its first connection, so that another thread can end a read by shutting it.
pub type Opened = Arc<OnceLock<Arc<Stream>>>;

/// An HTTP client with such connections.
pub fn agent(config: Config, opened: Option<Opened>) -> Agent {
    let connector = Dialler(opened);
    #[cfg(feature = "tls")]
    let connector = connector.chain(tls::Handshake::default());
    Agent::with_parts(config, connector, Dialler(None))
}

#[derive(Debug)]
struct Dialler(Option<Opened>);

#[derive(Debug)]
struct Socket {
    stream: Arc<Stream>,
    buffers: LazyBuffers,
}

fn deadline(timeout: NextTimeout) -> Deadline {
    Deadline::after(timeout.not_zero().map_or(Duration::MAX, |it| *it))
}

/// A timeout names the request's limit, and not the part of it that was left.
fn explain(error: io::Error, timeout: NextTimeout) -> Error {
    match error.kind() {
        io::ErrorKind::TimedOut => Error::Timeout(timeout.reason),
        _ => error.into(),
    }
}

impl Resolver for Dialler {
    fn resolve(
        &self,
        uri: &Uri,
        _: &Config,
        timeout: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, Error> {
        let parts = uri.scheme().zip(uri.authority());
        let name = parts.and_then(|(scheme, host)| DefaultResolver::host_and_port(scheme, host));
        let name = name.ok_or_else(|| Error::BadUri(uri.to_string()))?;
        let mut kept = self.empty();
        for address in
            Peer::resolve(&name, &mut deadline(timeout))?.into_iter().take(MOST_ADDRESSES)
        {
            kept.push(address);
        }
        if kept.is_empty() { Err(Error::HostNotFound) } else { Ok(kept) }
    }
}

impl Connector for Dialler {
    type Out = Socket;

    fn connect(&self, to: &ConnectionDetails, _: Option<()>) -> Result<Option<Socket>, Error> {
        let (mut deadline, mut failure) = (deadline(to.timeout), Error::HostNotFound);
        for (left, &address) in (1..=to.addrs.len() as u32).rev().zip(&to.addrs) {
            // An address that drops packets must leave time for the next.
            let mut share = Deadline::after(deadline.remaining().unwrap_or_default() / left);
            match Peer::from(address).connect(&mut share) {
                Ok(stream) => {
                    let stream = Arc::new(stream);
                    self.0.as_ref().map(|it| it.set(stream.clone()));
                    let (input, output) =
                        (to.config.input_buffer_size(), to.config.output_buffer_size());
                    return Ok(Some(Socket { stream, buffers: LazyBuffers::new(input, output) }));
                }
                Err(error) => failure = explain(error, to.timeout),
            }
        }
        Err(failure)
    }
}

impl Transport for Socket {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, bytes: usize, timeout: NextTimeout) -> Result<(), Error> {
        let output = &self.buffers.output()[..bytes];
        self.stream.send_all(output, &mut deadline(timeout)).map_err(|it| explain(it, timeout))
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        let room = self.buffers.input_append_buf();
        let bytes = match self.stream.receive_some(room, &mut deadline(timeout)) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => 0,
            received => received.map_err(|it| explain(it, timeout))?,
        };
        self.buffers.input_appended(bytes);
        Ok(bytes > 0)
    }

    /// Between requests, any byte is as bad as the end.
    fn is_open(&mut self) -> bool {
        matches!(self.stream.receive(&mut [IoSliceMut::new(&mut [0])]), Ok(0))
    }
}

#[cfg(feature = "tls")]
mod tls {
    use ureq::unversioned::transport::RustlsConnector;

    use super::{ConnectionDetails, Connector, Error, Socket};

    /// A handshake takes the process-wide locks of the cryptographic library, so a fork waits for it.
    #[derive(Debug, Default)]
    pub struct Handshake(RustlsConnector);

    impl Connector<Socket> for Handshake {
        type Out = <RustlsConnector as Connector<Socket>>::Out;

        fn connect(
            &self,
            to: &ConnectionDetails,
            socket: Option<Socket>,
        ) -> Result<Option<Self::Out>, Error> {
            fabric::fork::postponed_briefly(|| self.0.connect(to, socket))
        }
    }
}
