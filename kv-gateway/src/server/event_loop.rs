//! A thread that serves some connections. Each takes a turn, and then the round that they have filled runs.

use std::{
    collections::VecDeque,
    io,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use fabric::Spinner;
use mio::{Events, Interest, Poll, Token, Waker, unix::SourceFd};
use slab::Slab;

use super::{
    connection::{Connection, Turn},
    pool::Pools,
    round::Round,
};
use crate::{commands::Done, gateway::Gateway};

const WAKER: Token = Token(usize::MAX);
/// How often it looks for connections that are past their deadlines.
const SWEEP: Duration = Duration::from_secs(1);
/// It looks for events at least this often while its connections are busy.
const STINT: Duration = Duration::from_micros(200);
/// How long it goes on after [`Event::Stop`], for work that is under way and replies that are unread.
const GRACE: Duration = Duration::from_secs(5);

pub enum Event {
    Accepted(Box<Connection>),
    /// A pool has done the work of the connection with this token.
    Finished(usize, Done),
    Stop,
}

/// How other threads reach an event loop.
#[derive(Clone)]
pub struct Inbox(mpsc::Sender<Event>, Arc<Waker>);

impl Inbox {
    /// It is dropped if the loop has ended.
    pub fn send(&self, event: Event) {
        _ = self.0.send(event);
        _ = self.1.wake();
    }
}

/// What a connection needs of its event loop.
pub struct Helpers {
    pub pools: Pools,
    pub inbox: Inbox,
    pub is_stopping: bool,
}

pub struct EventLoop {
    gateway: Arc<Gateway>,
    number: usize,
    poll: Poll,
    events: mpsc::Receiver<Event>,
    helpers: Helpers,
    connections: Slab<Box<Connection>>,
    /// The connections that have something to do.
    queue: VecDeque<usize>,
    round: Round,
}

impl EventLoop {
    pub fn new(gateway: Arc<Gateway>, number: usize, pools: Pools) -> io::Result<Self> {
        let (poll, (sender, events)) = (Poll::new()?, mpsc::channel());
        let inbox = Inbox(sender, Waker::new(poll.registry(), WAKER)?.into());
        let (helpers, (connections, queue, round)) =
            (Helpers { pools, inbox, is_stopping: false }, Default::default());
        Ok(Self { gateway, number, poll, events, helpers, connections, queue, round })
    }

    pub fn inbox(&self) -> Inbox {
        self.helpers.inbox.clone()
    }

    pub fn run(mut self) -> io::Result<()> {
        let (mut events, mut next_sweep, mut end) =
            (Events::with_capacity(1024), Instant::now(), None);
        let mut spinner = Spinner::default();
        loop {
            let may_sleep = self.queue.is_empty() && !spinner.spin();
            match self.poll.poll(&mut events, Some(if may_sleep { SWEEP } else { Duration::ZERO }))
            {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                result => result?,
            }
            for event in &events {
                spinner.arrived();
                match self.connections.get_mut(event.token().0) {
                    Some(connection) => {
                        connection.socket.note_event(event);
                        self.enqueue(event.token().0);
                    }
                    None => self.take_events(),
                }
            }
            let now = Instant::now();
            if now > next_sweep {
                let late = self
                    .connections
                    .iter_mut()
                    .filter_map(|(token, it)| it.give_up_if_late(now).then_some(token));
                Vec::from_iter(late).into_iter().for_each(|it| self.enqueue(it));
                next_sweep = now + SWEEP;
            }
            while self.serve() && now.elapsed() < STINT {}
            if self.helpers.is_stopping
                && (now > *end.get_or_insert(now + GRACE)
                    || self.connections.iter().all(|it| it.1.is_at_rest()))
            {
                return Ok(());
            }
        }
    }

    fn enqueue(&mut self, token: usize) {
        if !std::mem::replace(&mut self.connections[token].is_queued, true) {
            self.queue.push_back(token);
        }
    }

    fn take_events(&mut self) {
        while let Ok(event) = self.events.try_recv() {
            match event {
                Event::Accepted(connection) => {
                    let (entry, socket) =
                        (self.connections.vacant_entry(), connection.socket.descriptor());
                    let both = Interest::READABLE | Interest::WRITABLE;
                    match self.poll.registry().register(
                        &mut SourceFd(&socket),
                        Token(entry.key()),
                        both,
                    ) {
                        Ok(()) => _ = entry.insert(connection),
                        Err(error) => tracing::warn!("cannot serve a connection: {error}"),
                    }
                }
                Event::Finished(token, done) => {
                    self.connections[token].finish(done);
                    self.enqueue(token);
                }
                Event::Stop => self.helpers.is_stopping = true,
            }
        }
    }

    /// Gives connections one turn each until the round is full, and runs that. Says whether any has more to do.
    fn serve(&mut self) -> bool {
        for _ in 0..self.queue.len() {
            let Some(token) = self.queue.pop_front_if(|_| !self.round.is_full()) else { break };
            match self.connections[token].take_turn(token, &mut self.round, &self.helpers) {
                Turn::Again => self.queue.push_back(token),
                Turn::Idle => self.connections[token].is_queued = false,
                Turn::Ended => drop(self.connections.remove(token)),
            }
        }
        if !self.round.is_empty() {
            self.gateway.counters[self.number].rounds.add_one();
            self.round.run(&self.gateway, &mut self.connections);
        }
        !self.queue.is_empty()
    }
}
