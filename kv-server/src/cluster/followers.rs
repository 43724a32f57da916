//! The thread that serves the connections on which clients follow the map.
//!
//! It is apart from the node's event loop, so that neither a fence delays a lease, nor a new map for
//! a thousand clients a grant of memory. It is apart from the agent, so that it answers while etcd hangs.

use std::{
    collections::BTreeMap,
    error::Error,
    io::{self, IoSlice, IoSliceMut},
    os::fd::{AsFd, AsRawFd},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc::{self, Receiver, Sender},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use fabric::control::Stream;
use layouts::control::{encode_frame, take_frame};
use membership::{Asker, Lessor, Map, Outage, Settings, now};
use mio::{Events, Interest, Poll, Token, Waker, unix::SourceFd};

use super::Wake;
use crate::runtime::Entrance;

const WAKER: Token = Token(0);
/// A connection is closed once it has been silent for this long. An idle client closes its own.
const SILENCE_LIMIT: Duration = Duration::from_secs(10);
/// Deadlines that are this close together are met in one sweep of the connections.
const LEAST_SWEEP_PAUSE: Duration = Duration::from_millis(10);
const MOST_QUERY_BYTES: usize = 64;

/// The agent's end. Dropping it ends the thread, and closes the connections.
pub struct Followers {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    lessor: Mutex<Lessor>,
    waker: Arc<Waker>,
    /// Whether a query has had to wait since the last reading.
    is_wanted: AtomicBool,
    is_over: AtomicBool,
}

impl Shared {
    fn lessor(&self) -> MutexGuard<'_, Lessor> {
        self.lessor.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Followers {
    /// It serves no more than `most` connections at once.
    pub fn start(most: usize, agent: Sender<Wake>) -> io::Result<(Self, Entrance)> {
        let (poll, (sender, arrivals)) = (Poll::new()?, mpsc::channel());
        let waker = Arc::new(Waker::new(poll.registry(), WAKER)?);
        let (lessor, is_wanted, is_over) = Default::default();
        let shared = Arc::new(Shared { lessor, waker: waker.clone(), is_wanted, is_over });
        let server = Server {
            poll,
            shared: shared.clone(),
            agent,
            arrivals,
            most,
            connections: BTreeMap::new(),
            last_token: WAKER,
            next_sweep: Duration::MAX,
        };
        let run = move || {
            _ = server.run().inspect_err(|why| tracing::error!("cannot pass the map on: {why}"));
        };
        let thread = fabric::fork::spawn(thread::Builder::new().name("farkv-leases".into()), run)?;
        Ok((Self { shared, thread: Some(thread) }, (sender, waker)))
    }

    /// See [`Lessor::confirm`].
    pub fn confirm(&self, map: &Map, settings: Settings, began: Duration) {
        // A query that this reading does not answer sets the flag again, in the sweep that follows.
        self.shared.is_wanted.store(false, SeqCst);
        self.shared.lessor().confirm(map, settings, began);
        _ = self.shared.waker.wake();
    }

    pub fn set_outage(&self, outage: Option<Outage>) {
        if self.shared.lessor().set_outage(outage) {
            _ = self.shared.waker.wake();
        }
    }

    /// How soon the map must be read, if a client waits for that.
    pub fn until_reading(&self) -> Option<Duration> {
        let is_wanted = self.shared.is_wanted.load(SeqCst);
        is_wanted.then(|| self.shared.lessor().next_reading().saturating_sub(now()))
    }
}

impl Drop for Followers {
    fn drop(&mut self) {
        self.shared.is_over.store(true, SeqCst);
        _ = self.shared.waker.wake();
        self.thread.take().map(JoinHandle::join);
    }
}

struct Server {
    poll: Poll,
    shared: Arc<Shared>,
    agent: Sender<Wake>,
    arrivals: Receiver<Stream>,
    most: usize,
    connections: BTreeMap<Token, Connection>,
    last_token: Token,
    next_sweep: Duration,
}

impl Server {
    fn run(mut self) -> io::Result<()> {
        let mut events = Events::with_capacity(1024);
        while !self.shared.is_over.load(SeqCst) {
            let sleep = (self.next_sweep < Duration::MAX)
                .then(|| self.next_sweep.saturating_sub(now()).max(LEAST_SWEEP_PAUSE));
            match self.poll.poll(&mut events, sleep) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                result => result?,
            }
            events.iter().for_each(|it| self.serve(it.token(), true));
            self.admit();
            if now() >= self.next_sweep || events.iter().any(|it| it.token() == WAKER) {
                self.next_sweep = Duration::MAX;
                let all = Vec::from_iter(self.connections.keys().copied());
                all.into_iter().for_each(|it| self.serve(it, false));
            }
        }
        Ok(())
    }

    fn admit(&mut self) {
        for stream in self.arrivals.try_iter() {
            self.last_token.0 += 1;
            let (socket, both_ways) =
                (stream.as_fd().as_raw_fd(), Interest::READABLE | Interest::WRITABLE);
            let registry = self.poll.registry();
            if self.connections.len() < self.most
                && registry.register(&mut SourceFd(&socket), self.last_token, both_ways).is_ok()
            {
                let (asker, input, output) = Default::default();
                let connection = Connection { stream, asker, input, output, heard: now() };
                self.connections.insert(self.last_token, connection);
            }
        }
    }

    fn serve(&mut self, token: Token, may_have_input: bool) {
        let Some(connection) = self.connections.get_mut(&token) else { return };
        match connection.converse(&self.shared, may_have_input) {
            Ok(deadline) => {
                if deadline.is_some() && !self.shared.is_wanted.swap(true, SeqCst) {
                    _ = self.agent.send(Wake::Look);
                }
                let due = deadline.unwrap_or(connection.heard + SILENCE_LIMIT);
                self.next_sweep = self.next_sweep.min(due);
            }
            Err(why) => {
                tracing::debug!("a client no longer follows the map here: {why}");
                self.connections.remove(&token);
            }
        }
    }
}

struct Connection {
    stream: Stream,
    asker: Asker,
    input: Vec<u8>,
    output: Vec<u8>,
    /// When its last query arrived.
    heard: Duration,
}

impl Connection {
    /// Reads, and answers if that is due. Returns the deadline of a query that still waits.
    fn converse(
        &mut self,
        shared: &Shared,
        may_have_input: bool,
    ) -> Result<Option<Duration>, Box<dyn Error>> {
        if may_have_input {
            self.read()?;
        }
        let lessor = shared.lessor();
        let (news, deadline) =
            (lessor.answer(&mut self.asker, now()), lessor.deadline(&self.asker));
        drop(lessor);
        news.inspect(|it| encode_frame(it, &mut self.output));
        while !self.output.is_empty() {
            match self.stream.send(&[IoSlice::new(&self.output)])? {
                0 => break,
                bytes => self.output = self.output.split_off(bytes),
            }
        }
        if deadline.is_none() && now() >= self.heard + SILENCE_LIMIT {
            return Err("it has been silent".into());
        }
        Ok(deadline)
    }

    /// A client sends a query only when it has read the last answer. That bounds the work and the
    /// memory that one connection can take.
    fn read(&mut self) -> Result<(), Box<dyn Error>> {
        let mut scratch = [0; MOST_QUERY_BYTES];
        while let bytes @ 1.. = self.stream.receive(&mut [IoSliceMut::new(&mut scratch)])? {
            self.input.extend_from_slice(&scratch[..bytes]);
            if self.input.len() > MOST_QUERY_BYTES || !self.output.is_empty() {
                return Err("it did not wait for an answer".into());
            }
        }
        if let Some(query) = take_frame(&mut self.input, MOST_QUERY_BYTES)? {
            self.heard = now();
            self.asker.ask(query, self.heard);
        }
        Ok(())
    }
}
