//! Feeds the node what its sockets and transports report, and carries out what it decides.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    io::{self, ErrorKind},
    sync::{
        Arc,
        mpsc::{Receiver, Sender, TryRecvError},
    },
    time::{Duration, Instant, SystemTime},
};

use fabric::{FenceEvent, Host, Region, TroubleProbe, control::Stream};
use layouts::{ClientId, Moment, control::ToClient, metrics::Metrics};
use mio::{Events, Poll, Token, Waker};

use super::{
    auth::Auth,
    connection::{Connection, Stage},
    listeners::{ListenerKind, Listeners},
};
use crate::node::{Action, Node};

pub const WAKER: Token = Token(0);
/// How often to look for what no event announces: a stalled batch's end, a free descriptor.
const POLL_INTERVAL: Duration = Duration::from_millis(25);

/// Measuring a crashed client's segments takes milliseconds, and many may crash together.
const FENCES_PER_TURN: usize = 4;

/// The heap is trimmed once this many clients have left, and seven in eight.
const CROWD: usize = 64;

/// Where the connections go on which clients follow the cluster's map, and what wakes their thread.
pub type Entrance = (Sender<Stream>, Arc<Waker>);

/// What the loop's owner tells it. It ends when the sender is dropped.
#[derive(Debug)]
pub enum Command {
    Open,
    /// The cluster has a map of this number.
    #[cfg_attr(not(feature = "cluster"), expect(dead_code))]
    Map(u64),
    /// Whether the node is a serving member of its cluster, or why not.
    #[cfg_attr(not(feature = "cluster"), expect(dead_code))]
    Membership(Result<(), String>),
    #[cfg_attr(not(feature = "cluster"), expect(dead_code))]
    Followers(Entrance),
    /// Go on with this node, and then answer. No client may have been admitted yet.
    Replace(Box<Node>, Sender<()>),
    /// Fence all but the node's own client, and then answer.
    Close(Sender<()>),
}

pub struct EventLoop {
    pub(super) poll: Poll,
    pub(super) listeners: Listeners,
    pub(super) auth: Auth,
    /// Why clients are turned away for now, if they are.
    pub(super) pause: Option<&'static str>,
    /// Why it is no serving member of its cluster, if so. It is then not ready, but takes clients.
    pub(super) exclusion: Option<String>,
    pub(super) followers: Option<Entrance>,
    pub(super) trouble: TroubleProbe,
    pub(super) node: Node,
    pub(super) host: Host,
    pub(super) connections: BTreeMap<Token, Connection>,
    /// The connections that are no session, oldest first.
    pub(super) handshakes: BTreeSet<Token>,
    /// Those that wait for a fence.
    pub(super) successors: Vec<Token>,
    /// Those that are due a turn with no event, and whether their peers have closed.
    pub(super) unfinished: Vec<(Token, bool)>,
    pub(super) sessions: BTreeMap<ClientId, Token>,
    pub(super) last_token: Token,
    pub(super) scratch: Vec<u8>,
    /// The sum of all that clients have reported.
    pub(super) metrics: Metrics,
    /// How many tokens have been wrong, and when that was last logged.
    pub(super) denials: (u64, Option<Instant>),
    /// Fences that are ordered and not yet in force, and who waits until there is none.
    fencing: (usize, Option<Sender<()>>),
    fences: VecDeque<FenceEvent>,
    region: Arc<Region>,
    /// When it started, by both clocks. Keys expire by the steady one.
    pub(super) started: (Instant, Duration),
}

impl EventLoop {
    pub fn new(
        poll: Poll,
        listeners: Listeners,
        auth: Auth,
        node: Node,
        host: Host,
        region: Arc<Region>,
    ) -> Self {
        let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let since_1970 = since_1970.max(Moment(0).until(node.time()));
        Self {
            exclusion: auth.member.map(|_| "it has not yet joined its cluster".to_owned()),
            followers: None,
            poll,
            listeners,
            auth,
            handshakes: BTreeSet::new(),
            successors: Vec::new(),
            unfinished: Vec::new(),
            metrics: Metrics::default(),
            denials: (0, None),
            pause: Some("it is loading its snapshot; try again shortly"),
            fencing: (0, None),
            node,
            trouble: host.trouble_probe(),
            host,
            region,
            fences: VecDeque::new(),
            connections: BTreeMap::new(),
            sessions: BTreeMap::new(),
            last_token: Listeners::TOKEN,
            scratch: vec![0; 64 << 10],
            started: (Instant::now(), since_1970),
        }
    }

    /// Says at its end whether nothing can change the region any more.
    pub fn run(mut self, commands: &Receiver<Command>) -> io::Result<bool> {
        let mut events = Events::with_capacity(1024);
        let (mut stepped, mut most_sessions) = (Instant::now(), 0);
        while self.run_commands(commands) {
            let now = Instant::now();
            self.tell_time();
            let mut sleep = self.decide(now - stepped);
            stepped = now;
            if self.fencing.0 == 0 {
                self.fencing.1.take().map(|waiter| waiter.send(()));
                if most_sessions >= CROWD + 8 * self.sessions.len() {
                    most_sessions = 0;
                    fabric::trim_heap();
                }
            }
            most_sessions = most_sessions.max(self.sessions.len());
            self.wake_successors();
            sleep = sleep.min(self.limit_handshakes(now));
            if !self.unfinished.is_empty() {
                sleep = Duration::ZERO;
            }
            if self.listeners.is_backlogged || self.host.needs_polling() {
                sleep = sleep.min(POLL_INTERVAL);
            }
            match self.poll.poll(&mut events, Some(sleep)) {
                // After a stop, what clients said meanwhile is read before they are judged.
                Err(error) if error.kind() == ErrorKind::Interrupted => {
                    _ = self.poll.poll(&mut events, Some(Duration::ZERO));
                }
                result => result?,
            }
            if !self.run_commands(commands) {
                break;
            }
            let mut due = BTreeMap::from_iter(self.unfinished.drain(..));
            for event in &events {
                *due.entry(event.token()).or_default() |=
                    event.is_read_closed() || event.is_error();
            }
            due.into_iter().for_each(|(token, peer_closed)| self.serve(token, peer_closed));
            if self.listeners.is_backlogged
                || events.iter().any(|event| event.token() == Listeners::TOKEN)
            {
                self.accept();
            }
        }
        Ok(self.host.close())
    }

    /// Says whether to go on.
    fn run_commands(&mut self, commands: &Receiver<Command>) -> bool {
        loop {
            match commands.try_recv() {
                Ok(Command::Open) => self.pause = None,
                Ok(Command::Map(number)) => self.node.learn_map(number),
                Ok(Command::Membership(state)) => self.exclusion = state.err(),
                Ok(Command::Followers(entrance)) => self.followers = Some(entrance),
                Ok(Command::Replace(node, waiter)) => {
                    self.node = *node;
                    _ = waiter.send(());
                }
                Ok(Command::Close(waiter)) => {
                    (self.pause, self.fencing.1) = (Some("it is stopping"), Some(waiter));
                    for connection in
                        self.connections.values().filter(|it| it.via != ListenerKind::Own)
                    {
                        if let Stage::Session(client, _) = connection.stage {
                            self.node.dismiss(client);
                        }
                    }
                }
                Err(error) => return error == TryRecvError::Empty,
            }
        }
    }

    /// Why it is not ready, although it takes clients.
    pub(super) fn why_not_ready(&self) -> Option<String> {
        (self.trouble)().or_else(|| self.exclusion.clone())
    }

    pub(super) fn tell_time(&mut self) {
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
                self.region.write(address, bytes).expect("the segment table lies in its region");
                if self.region.flushes() {
                    self.region.write_back([(address, bytes.len() as u64)]);
                }
            });
            let mut frames = BTreeMap::<_, Vec<ToClient>>::new();
            if self.host.has_card_changed() {
                for connection in self.connections.values() {
                    if let Stage::Session(client, access) = connection.stage {
                        frames.insert(client, vec![ToClient::Card(self.host.card_state(access))]);
                    }
                }
            }
            let (mut settled, mut suspended) = (true, Vec::new());
            for action in self.node.take_actions() {
                match action {
                    Action::Send(client, message) => {
                        frames.entry(client).or_default().push(message)
                    }
                    Action::Suspend(client) => suspended.push(client),
                    Action::Resume(client) => {
                        self.host.resume(client);
                        settled = false;
                    }
                    Action::Fence(client) => {
                        suspended.retain(|&it| it != client);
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
                connection.stream.version().encode_messages(&messages, &mut connection.output);
                if connection.write_queued().is_err() {
                    self.node.dismiss(client);
                    settled = false;
                }
            }
            // After the messages, so that a client whose new lane is refused can know why.
            settled &= suspended.is_empty();
            suspended.into_iter().for_each(|client| self.host.suspend(client));
            if settled {
                return if self.fences.is_empty() { sleep } else { Duration::ZERO };
            }
        }
    }
}
