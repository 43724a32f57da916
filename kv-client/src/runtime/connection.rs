//! One session's control connection, and the lanes that belong to it.

use std::{
    io::{ErrorKind, Write},
    net::{Shutdown, TcpStream},
    sync::{Arc, Condvar, Mutex, PoisonError},
    time::Duration,
};

use fabric::{AnyLane, Batch, Connector, Deadline, Direct, Lane, LaneError, Marks};
use layouts::{Address, control::encode_frame};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::{
    Error,
    protocol::{Conduit, Worker},
    state::{Session, lock},
};

/// How long a closing client waits for the node to take its goodbye.
const GOODBYE_LIMIT: Duration = Duration::from_millis(500);

/// How long a full socket is given to take more.
const DRAIN_LIMIT: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

pub type LaneWorker = Worker<Wired>;

#[derive(Debug)]
pub struct Connection {
    pub session: Arc<Session>,
    /// It never blocks. The control thread reads it, and any thread writes.
    pub socket: TcpStream,
    /// Set while the session lasts. On `shm` it holds the mapping.
    pub connector: Mutex<Option<Arc<Connector>>>,
    /// Why the cleaner could not start, if it last could not.
    pub cleaners_failure: Mutex<Option<Error>>,
    unsent: Mutex<Vec<u8>>,
    /// Whether the cleaner's thread runs. Whoever changes what a waiter looks at takes this before
    /// it notifies.
    pub has_cleaner: Mutex<bool>,
    pub changed: Condvar,
    as_card: bool,
}

impl Connection {
    pub fn new(session: Session, socket: TcpStream, as_card: bool) -> Self {
        Self {
            session: Arc::new(session),
            socket,
            connector: Mutex::default(),
            cleaners_failure: Mutex::default(),
            unsent: Mutex::default(),
            has_cleaner: Mutex::new(false),
            changed: Condvar::new(),
            as_card,
        }
    }

    pub fn worker(self: &Arc<Self>, lane: AnyLane, deadline: Deadline) -> LaneWorker {
        let wired = Wired { lane, as_card: self.as_card, connection: self.clone() };
        Worker::new(self.session.clone(), wired, deadline)
    }

    /// A job can come before the session has chosen its transport.
    pub fn await_connector(&self, deadline: &mut Deadline) {
        let is_over = || self.session.has_ended() || self.session.ledger().is_closing;
        self.wait(|_| lock(&self.connector).is_some() || is_over(), deadline);
    }

    pub fn open_worker(self: &Arc<Self>, deadline: &mut Deadline) -> Result<LaneWorker, Error> {
        let connector = lock(&self.connector).clone();
        let connector = connector.ok_or_else(|| Error::not_applied("the session has ended"))?;
        let failed = |error| Error::not_applied(format_args!("cannot open a lane: {error}"));
        Ok(self.worker(connector.open(deadline).map_err(failed)?, *deadline))
    }

    /// Sends what the session has to say, as far as the socket takes it. Says whether that was all.
    pub fn flush(&self) -> bool {
        let mut unsent = lock(&self.unsent);
        let was_stuck = !unsent.is_empty();
        let messages = self.session.outgoing();
        if !messages.is_empty() {
            encode_frame(&messages, &mut unsent);
        }
        while !unsent.is_empty() && !self.session.has_ended() {
            match (&self.socket).write(&unsent) {
                Ok(bytes) => _ = unsent.drain(..bytes),
                // A running node soon takes the rest. A stopped one pings when it wakes, and then the
                // control thread sends it.
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    let mut writable = [PollFd::new(&self.socket, PollFlags::OUT)];
                    if was_stuck || poll(&mut writable, Some(&DRAIN_LIMIT)) == Ok(0) {
                        return false;
                    }
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => self.session.end(&format!("the control connection failed: {error}")),
            }
        }
        if self.session.has_ended() {
            // The node then fences this session at once, and the control thread wakes to end.
            _ = self.socket.shutdown(Shutdown::Both);
        }
        true
    }

    /// Ends the session at once.
    pub fn abort(&self, reason: &str) {
        self.session.end(reason);
        *lock(&self.connector) = None;
        self.flush();
        self.notify();
    }

    pub fn notify(&self) {
        drop(lock(&self.has_cleaner));
        self.changed.notify_all();
    }

    /// `is_ready` is told whether the cleaner runs. False if the deadline passes first.
    fn wait(&self, mut is_ready: impl FnMut(bool) -> bool, deadline: &mut Deadline) -> bool {
        let mut has_cleaner = lock(&self.has_cleaner);
        while !is_ready(*has_cleaner) {
            let Some(left) = deadline.remaining() else { return false };
            let woken = self.changed.wait_timeout(has_cleaner, left);
            has_cleaner = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
        true
    }

    /// Lets the cleaner finish its victim, and leaves in good order.
    pub fn close(&self, limit: Duration) {
        self.session.begin_closing();
        self.notify();
        let is_idle = |has_cleaner: bool| !has_cleaner || self.session.has_ended();
        if self.wait(is_idle, &mut Deadline::after(limit)) {
            self.session.say_goodbye();
            self.flush();
            // Closing with bytes unread would reset the connection, and could lose the goodbye.
            self.wait(|_| self.session.has_ended(), &mut Deadline::after(GOODBYE_LIMIT.min(limit)));
        }
        self.abort("the client was closed");
    }
}

/// A real lane, with its session's connection.
#[derive(Debug)]
pub struct Wired {
    lane: AnyLane,
    as_card: bool,
    connection: Arc<Connection>,
}

impl Wired {
    pub fn register(&self, bytes: &[u8]) -> Result<(), Error> {
        self.lane.register(bytes).map_err(Error::not_applied)
    }
}

impl Lane for Wired {
    #[inline(always)]
    fn mapping(&self) -> Option<&Marks> {
        self.lane.mapping().filter(|_| !self.as_card)
    }

    #[inline(always)]
    fn run(
        &mut self,
        batch: &mut Batch,
        deadline: &mut Deadline,
    ) -> impl Future<Output = Result<(), LaneError>> {
        self.lane.run(batch, deadline)
    }

    fn run_direct(
        &mut self,
        address: Address,
        direct: Direct<'_, '_>,
        meanwhile: &mut dyn FnMut(),
        deadline: &mut Deadline,
    ) -> Option<Result<(), LaneError>> {
        self.lane.run_direct(address, direct, meanwhile, deadline)
    }

    fn settle(&mut self, deadline: &mut Deadline) -> impl Future<Output = Result<(), LaneError>> {
        self.lane.settle(deadline)
    }
}

impl Conduit for Wired {
    fn flush(&self) {
        self.connection.flush();
    }

    async fn wait_until(
        &mut self,
        mut is_ready: impl FnMut() -> bool,
        deadline: &mut Deadline,
    ) -> bool {
        self.connection.wait(|_| is_ready(), deadline)
    }
}
