//! The stores that FarKV is compared with, each used in the fastest way that it offers.
//!
//! Like FarKV, each copies a value that it reads into a buffer that is used again. None has
//! versions, so an update must write all fields.

mod floor;
mod lmdb;
mod mapped;
mod maps;
mod memcached;
mod valkey;

use std::ops::Range;

use anyhow::{Context, Result};
use fabric::control::HostPort;

pub use self::{
    floor::Floor,
    lmdb::Lmdb,
    maps::{Dash, Papaya},
    memcached::Memcached,
    valkey::Valkey,
};
use super::{Call, Options, Reply, Session};

const NO_VERSIONS: &str = "this store has no versions; set fieldcount=1 or writeallfields=true";

/// One thread's way to a peer.
trait Peer {
    /// Gives each call an answer, in order. An error fails them all.
    fn answer<'a>(
        &mut self,
        calls: impl ExactSizeIterator<Item = Call<'a>> + Clone,
        answers: &mut Answers,
    ) -> Result<()>;
}

enum Answer {
    Value(Range<usize>),
    Missing,
    Written,
}

/// The answers to a batch.
#[derive(Default)]
struct Answers {
    list: Vec<Answer>,
    bytes: Vec<u8>,
}

impl Answers {
    #[inline]
    fn read(&mut self, value: Option<&[u8]>) {
        let start = self.bytes.len();
        self.list.push(value.map_or(Answer::Missing, |value| {
            self.bytes.extend_from_slice(value);
            Answer::Value(start..self.bytes.len())
        }));
    }

    #[inline]
    fn written(&mut self) {
        self.list.push(Answer::Written);
    }
}

/// A [`Peer`] as a [`Session`].
struct Answering<P> {
    peer: P,
    answers: Answers,
    failure: Option<String>,
}

fn session(peer: impl Peer) -> Result<impl Session> {
    Ok(Answering { peer, answers: Answers::default(), failure: None })
}

impl<P: Peer> Session for Answering<P> {
    #[inline]
    fn execute<'a>(&mut self, calls: impl ExactSizeIterator<Item = Call<'a>> + Clone) {
        self.answers.list.clear();
        self.answers.bytes.clear();
        let result = self.peer.answer(calls, &mut self.answers);
        self.failure = result.err().map(|error| format!("{error:#}"));
    }

    #[inline]
    fn reply(&self, index: usize) -> Reply<'_> {
        if let Some(failure) = &self.failure {
            return Reply::Failed(failure);
        }
        match &self.answers.list[index] {
            Answer::Value(range) => Reply::Value(&self.answers.bytes[range.clone()], 0),
            Answer::Missing => Reply::Missing,
            Answer::Written => Reply::Written,
        }
    }
}

/// Where a peer's server listens.
enum Endpoint {
    Tcp(String),
    Unix(String),
}

impl Endpoint {
    fn new(options: &Options, default_port: u16) -> Result<Self> {
        let server = options.server.clone();
        let server = server.context("this store needs --server HOST:PORT, or a socket's path")?;
        if server.contains('/') {
            return Ok(Self::Unix(server));
        }
        // Valkey's client takes `USER:PASSWORD@` before the host.
        let (login, host) = server.split_at(server.rfind('@').map_or(0, |at| at + 1));
        let host = HostPort::parse(host, default_port).context("--server is no HOST:PORT")?;
        Ok(Self::Tcp(format!("{login}{host}")))
    }

    fn transport(&self) -> String {
        if matches!(self, Self::Tcp(_)) { "tcp" } else { "unix" }.into()
    }
}
