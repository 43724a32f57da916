//! One session's control connection.

use std::{
    io::IoSlice,
    net::Shutdown,
    sync::{Arc, Condvar, Mutex},
    time::Duration,
};

use fabric::{Deadline, control::Stream, interrupt};
use layouts::control::{Ticket, ToNode};
use rustix::event::PollFlags;

use super::{figures::Inquiries, meters::Meters, router::Router};
use crate::{
    Error, Options,
    state::{Session, lock},
};

/// How long a closing client waits for the node to take its goodbye.
pub const GOODBYE_LIMIT: Duration = Duration::from_millis(500);

/// How long a full socket is given to take more.
const DRAIN_LIMIT: Duration = Duration::from_millis(50);

#[derive(Debug)]
pub struct Connection {
    pub session: Arc<Session>,
    /// The control thread reads it, and any thread writes.
    pub stream: Stream,
    pub ticket: Ticket,
    pub router: Router,
    pub meters: Arc<Meters>,
    pub inquiries: Inquiries,
    /// Why the cleaner could not start, if it last could not.
    pub cleaners_failure: Mutex<Option<Error>>,
    unsent: Mutex<Vec<u8>>,
    /// Whether the cleaner's thread runs. Whoever changes what a waiter looks at takes this before
    /// it notifies.
    pub has_cleaner: Mutex<bool>,
    pub changed: Condvar,
    /// Whether a mapping is to be used through batches alone, as a card would be.
    pub as_card: bool,
}

impl Connection {
    pub fn new(
        session: Session,
        stream: Stream,
        ticket: Ticket,
        router: Router,
        meters: Arc<Meters>,
        options: &Options,
    ) -> Self {
        Self {
            session: Arc::new(session),
            stream,
            ticket,
            router,
            meters,
            inquiries: Inquiries::default(),
            cleaners_failure: Mutex::default(),
            unsent: Mutex::default(),
            has_cleaner: Mutex::new(false),
            changed: Condvar::new(),
            as_card: options.as_card,
        }
    }

    /// Says whether the session has ended, once it has or that time has passed.
    pub fn await_end(&self, time: Duration) -> bool {
        self.wait(|_| self.session.has_ended(), &mut Deadline::after(time))
    }

    /// Whether the session is suspended, or has been since it had resumed so many times. A queue pair
    /// that is opened meanwhile fails its proof.
    pub fn was_suspended_since(&self, resumptions: u64) -> bool {
        // In this order, since a resumption is counted before the session goes on.
        (self.session.is_halted() || self.session.resumptions() > resumptions)
            && !self.session.has_ended()
    }

    /// Has the node told what the client's calls have come to. Says whether there was any news.
    pub fn report(&self) -> bool {
        let news = (!self.session.has_ended()).then(|| self.meters.news()).flatten();
        news.map(|it| self.session.send(ToNode::Report(it))).is_some()
    }

    /// A job can come before the session has chosen its transport.
    pub fn await_connector(&self, deadline: &mut Deadline) {
        let is_over = || self.session.has_ended() || self.session.is_closing();
        self.wait(|_| self.router.has_chosen() || is_over(), deadline);
    }

    /// Sends what the session has to say, as far as the socket takes it. Says whether that was all.
    pub fn send_messages(&self) -> bool {
        let mut unsent = lock(&self.unsent);
        let was_stuck = !unsent.is_empty();
        self.stream.version().encode_messages(&self.session.outgoing(), &mut unsent);
        while !unsent.is_empty() && !self.session.has_ended() {
            match self.stream.send(&[IoSlice::new(&unsent)]) {
                // A running node soon takes the rest. A stopped one pings when it wakes, and then the
                // control thread sends it.
                Ok(0) if was_stuck => return false,
                Ok(0)
                    if self.stream.wait(PollFlags::OUT, Some(DRAIN_LIMIT)).is_ok_and(|it| !it) =>
                {
                    return false;
                }
                Ok(bytes) => _ = unsent.drain(..bytes),
                Err(error) => self.session.end(&format!("the control connection failed: {error}")),
            }
        }
        if self.session.has_ended() {
            // The node then fences this session at once, and the control thread wakes to end.
            self.stream.shut(Shutdown::Both);
        }
        true
    }

    /// Ends the session at once.
    pub fn abort(&self, reason: &str) {
        self.session.end(reason);
        self.router.close();
        self.send_messages();
        self.notify();
    }

    pub fn notify(&self) {
        drop(lock(&self.has_cleaner));
        self.changed.notify_all();
    }

    /// `is_ready` is told whether the cleaner runs. False if the deadline passes first.
    pub fn wait(&self, mut is_ready: impl FnMut(bool) -> bool, deadline: &mut Deadline) -> bool {
        loop {
            // Not under the lock: the check for an interruption may block, and the control thread
            // would then miss its lease.
            let left = deadline.remaining();
            let has_cleaner = lock(&self.has_cleaner);
            match (is_ready(*has_cleaner), left) {
                (false, Some(left)) => {
                    drop(self.changed.wait_timeout(has_cleaner, interrupt::slice(left)))
                }
                (is_ready, _) => return is_ready,
            }
        }
    }

    /// Lets the cleaner finish its victim, and leaves in good order.
    pub fn close(&self, limit: Duration) {
        self.session.begin_closing();
        self.notify();
        let is_idle = |has_cleaner: bool| !has_cleaner || self.session.has_ended();
        if self.wait(is_idle, &mut Deadline::after(limit)) {
            self.report();
            self.session.say_goodbye();
            self.send_messages();
            // Closing with bytes unread would reset the connection, and could lose the goodbye.
            self.await_end(GOODBYE_LIMIT.min(limit));
        }
        self.abort("the client was closed");
    }
}
