//! Feeds the node what its sockets and transports report, and carries out what it decides.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    error::Error,
    io::{self, ErrorKind},
    sync::{
        Arc,
        mpsc::{Receiver, Sender, TryRecvError},
    },
    time::{Duration, Instant, SystemTime},
};

use fabric::{FenceEvent, Host, Region};
use layouts::{
    ClientId, Moment,
    control::{self, Answer, NodeStats, Opening, ToClient, Welcome},
};
use mio::{Events, Interest, Poll, Token};
use rustix::time::{ClockId, clock_gettime};

use super::{
    connection::{Arrival, Connection, Flow, Stage},
    doors::{Door, Doors},
};
use crate::node::{Action, Node};

pub const WAKER: Token = Token(0);
const BOTH_WAYS: Interest = Interest::READABLE.add(Interest::WRITABLE);
/// How long a connection may stay without becoming a session or a lane.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
/// How often to look for what no event announces: a stalled batch's end, a free descriptor.
const POLL_INTERVAL: Duration = Duration::from_millis(25);

/// Measuring a crashed client's segments takes milliseconds, and many may crash together.
const FENCES_PER_TURN: usize = 4;

/// What the loop's owner tells it. It ends when the sender is dropped.
#[derive(Debug)]
pub enum Order {
    Open,
    /// Fence all but the node's own client, and then answer.
    Close(Sender<()>),
}

pub struct EventLoop {
    poll: Poll,
    doors: Doors,
    /// Why the public is turned away, if it is.
    refusal: Option<&'static str>,
    /// Fences that are ordered and not yet in force, and who waits until there is none.
    fencing: (usize, Option<Sender<()>>),
    node: Node,
    host: Host,
    region: Arc<Region>,
    fences: VecDeque<FenceEvent>,
    connections: HashMap<Token, Connection>,
    sessions: HashMap<ClientId, Token>,
    last_token: Token,
    scratch: Vec<u8>,
    /// When it started, by both clocks. Keys expire by the steady one.
    started: (Instant, Duration),
}

impl EventLoop {
    pub fn new(poll: Poll, doors: Doors, node: Node, host: Host, region: Arc<Region>) -> Self {
        let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let since_1970 = since_1970.max(Moment(0).until(node.time()));
        Self {
            poll,
            doors,
            refusal: Some("it is loading its snapshot; try again shortly"),
            fencing: (0, None),
            node,
            host,
            region,
            fences: VecDeque::new(),
            connections: HashMap::new(),
            sessions: HashMap::new(),
            last_token: Doors::TOKEN,
            scratch: vec![0; 64 << 10],
            started: (Instant::now(), since_1970),
        }
    }

    /// Says at its end whether nothing can change the region any more.
    pub fn run(mut self, orders: &Receiver<Order>) -> io::Result<bool> {
        let mut events = Events::with_capacity(1024);
        let (mut stepped, mut swept) = (Instant::now(), Instant::now());
        while self.obey(orders) {
            let now = Instant::now();
            self.tell_time();
            let mut sleep = self.decide(now - stepped);
            stepped = now;
            if self.fencing.0 == 0 {
                self.fencing.1.take().map(|waiter| waiter.send(()));
            }
            if now - swept >= HANDSHAKE_LIMIT / 4 {
                swept = now;
                self.connections.retain(|_, connection| {
                    matches!(connection.stage, Stage::Session(_))
                        || now - connection.accepted < HANDSHAKE_LIMIT
                });
            }
            if self.doors.is_backlogged || self.host.needs_polling() {
                sleep = sleep.min(POLL_INTERVAL);
            }
            match self.poll.poll(&mut events, Some(sleep)) {
                // After a stop, what clients said meanwhile is read before they are judged.
                Err(error) if error.kind() == ErrorKind::Interrupted => {
                    _ = self.poll.poll(&mut events, Some(Duration::ZERO));
                }
                result => result?,
            }
            if !self.obey(orders) {
                break;
            }
            for event in &events {
                self.serve(event.token(), event.is_read_closed() || event.is_error());
            }
            if self.doors.is_backlogged || events.iter().any(|event| event.token() == Doors::TOKEN)
            {
                self.accept();
            }
        }
        Ok(self.host.close())
    }

    /// Says whether to go on.
    fn obey(&mut self, orders: &Receiver<Order>) -> bool {
        loop {
            match orders.try_recv() {
                Ok(Order::Open) => self.refusal = None,
                Ok(Order::Close(waiter)) => {
                    (self.refusal, self.fencing.1) = (Some("it is stopping"), Some(waiter));
                    for connection in self.connections.values().filter(|it| it.door == Door::Public)
                    {
                        if let Stage::Session(client) = connection.stage {
                            self.node.dismiss(client);
                        }
                    }
                }
                Err(error) => return error == TryRecvError::Empty,
            }
        }
    }

    fn tell_time(&mut self) {
        let (instant, since_1970) = self.started;
        self.node.set_time(Moment((since_1970 + instant.elapsed()).as_micros() as u64));
    }

    /// Steps the node until it has nothing more to do. Returns how long it may sleep.
    fn decide(&mut self, mut elapsed: Duration) -> Duration {
        loop {
            self.fences.extend(self.host.poll());
            for event in self.fences.drain(..FENCES_PER_TURN.min(self.fences.len())) {
                self.fencing.0 -= usize::from(matches!(event, FenceEvent::Fenced { .. }));
                self.node.fence_progressed(event, &self.region);
            }
            let sleep = self.node.step(std::mem::take(&mut elapsed));
            self.node.commit(&mut |address, bytes| {
                self.region.write(address, bytes).expect("the books lie in their region");
                if self.region.flushes() {
                    self.region.write_back([(address, bytes.len() as u64)]);
                }
            });
            let mut frames = BTreeMap::<_, Vec<ToClient>>::new();
            let mut settled = true;
            for action in self.node.take_actions() {
                match action {
                    Action::Send(client, message) => {
                        frames.entry(client).or_default().push(message)
                    }
                    Action::Fence(client) => {
                        self.host.fence(client);
                        self.fencing.0 += 1;
                        self.sessions.remove(&client).map(|token| self.connections.remove(&token));
                        settled = false;
                    }
                }
            }
            for (client, messages) in frames {
                let token = self.sessions.get(&client);
                let Some(connection) = token.and_then(|it| self.connections.get_mut(it)) else {
                    continue;
                };
                control::encode_frame(&messages, &mut connection.output);
                if connection.flush().is_err() {
                    self.node.dismiss(client);
                    settled = false;
                }
            }
            if settled {
                return if self.fences.is_empty() { sleep } else { Duration::ZERO };
            }
        }
    }

    fn accept(&mut self) {
        self.doors.accept(|door, mut stream| {
            self.last_token.0 += 1;
            let (registry, token) = (self.poll.registry(), self.last_token);
            match stream.set_nodelay(true).and(registry.register(&mut stream, token, BOTH_WAYS)) {
                Ok(()) => _ = self.connections.insert(token, Connection::new(stream, door)),
                Err(error) => tracing::debug!("dropping a new connection: {error}"),
            }
        });
    }

    fn serve(&mut self, token: Token, peer_closed: bool) {
        let Some(mut connection) = self.connections.remove(&token) else { return };
        match self.converse(token, &mut connection, peer_closed) {
            Ok(None) => _ = self.connections.insert(token, connection),
            Ok(Some(Opening::Lane(ticket, request))) => {
                let deregistered = self.poll.registry().deregister(&mut connection.stream);
                let stream = std::net::TcpStream::from(connection.stream);
                if deregistered.and(stream.set_nonblocking(false)).is_ok() {
                    self.host.open_lane(ticket, request, stream);
                }
            }
            ending => {
                tracing::debug!("a connection ends: {ending:?}");
                if let Stage::Session(client) = connection.stage {
                    self.node.dismiss(client);
                }
            }
        }
    }

    /// Reads and answers. Returns an opening that a transport must answer instead.
    fn converse(
        &mut self,
        token: Token,
        connection: &mut Connection,
        peer_closed: bool,
    ) -> Result<Option<Opening>, Box<dyn Error>> {
        let flow = connection.fill(&mut self.scratch, peer_closed);
        // The greeting goes first, so that a peer of another version learns why it is dropped.
        let flushed = connection.flush();
        while let Some(arrival) = connection.arrival()? {
            match arrival {
                Arrival::Messages(client, messages) => {
                    messages.into_iter().for_each(|message| self.node.receive(client, message));
                }
                Arrival::Opening(_)
                    if connection.door == Door::Public && self.refusal.is_some() =>
                {
                    let why = self.refusal.unwrap_or_default().to_owned();
                    control::encode_frame(&Answer::<()>::Err(why), &mut connection.output);
                    connection.stage = Stage::Answered;
                }
                Arrival::Opening(Opening::Session) => {
                    self.tell_time();
                    let (client, admission) = self.node.admit();
                    let (ticket, offers) = (self.host.admit(client), self.host.offers());
                    let welcome = Answer::Ok(Welcome { ticket, offers, admission });
                    control::encode_frame(&welcome, &mut connection.output);
                    connection.stage = Stage::Session(client);
                    self.sessions.insert(client, token);
                }
                Arrival::Opening(Opening::Stats) => {
                    control::encode_frame(&Answer::Ok(self.stats()), &mut connection.output);
                    connection.stage = Stage::Answered;
                }
                Arrival::Opening(lane) => return Ok(Some(lane)),
            }
        }
        flushed.and_then(|()| connection.flush())?;
        match flow {
            Flow::Drained => {}
            Flow::More => {
                self.poll.registry().reregister(&mut connection.stream, token, BOTH_WAYS)?
            }
            Flow::Ended => return Err("the peer closed it".into()),
        }
        Ok(None)
    }

    fn stats(&self) -> NodeStats {
        let own = clock_gettime(ClockId::ThreadCPUTime);
        let own_micros = own.tv_sec as u64 * 1_000_000 + own.tv_nsec as u64 / 1000;
        let mut stats = self.node.stats();
        stats.cpu_micros = own_micros + self.host.cpu_micros();
        stats
    }
}
