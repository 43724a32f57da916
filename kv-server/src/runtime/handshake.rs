//! Accepts connections, takes each through its handshake, and passes a session's messages to the
//! node.

use std::{
    error::Error,
    os::fd::{AsFd, AsRawFd},
    time::{Duration, Instant},
};

use fabric::control::Stream;
use layouts::control::{
    self, Access, Answer, Hello, Membership, NodeStats, Opening, Profile, ToClient, ToNode, Welcome,
};
use mio::{Interest, Token, unix::SourceFd};

use super::{
    connection::{Arrival, Connection, Stage, Turn},
    event_loop::EventLoop,
    http::{self, Request},
    listeners::ListenerKind,
    prometheus::Page,
};

const BOTH_WAYS: Interest = Interest::READABLE.add(Interest::WRITABLE);
/// How long a connection may stay without becoming a session or a lane.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(10);
/// How many may be doing that. One more displaces the oldest.
const MOST_HANDSHAKES: usize = 4096;
/// Wrong tokens are logged no more often than this.
const DENIAL_PAUSE: Duration = Duration::from_secs(10);

impl EventLoop {
    pub(super) fn accept(&mut self) {
        let not_ready = self.why_not_ready();
        self.listeners.accept(|via, socket| {
            self.last_token.0 += 1;
            let (registry, token) = (self.poll.registry(), self.last_token);
            let registered =
                registry.register(&mut SourceFd(&socket.as_raw_fd()), token, BOTH_WAYS);
            match registered.and_then(|()| Stream::new(socket)) {
                Ok(stream) => {
                    let identity =
                        self.auth.identity.clone().filter(|_| via == ListenerKind::Network);
                    let pause = self.pause.filter(|_| via != ListenerKind::Own);
                    let connection =
                        Connection::new(stream, via, identity, pause, not_ready.as_deref());
                    self.connections.insert(token, connection);
                    self.handshakes.insert(token);
                }
                Err(error) => tracing::debug!("dropping a new connection: {error}"),
            }
        });
    }

    /// Drops the handshakes that are too old or too many. Returns how soon to come back.
    pub(super) fn limit_handshakes(&mut self, now: Instant) -> Duration {
        while let Some(&oldest) = self.handshakes.first() {
            let left = (self.connections[&oldest].accepted + HANDSHAKE_LIMIT).duration_since(now);
            if !left.is_zero() && self.handshakes.len() <= MOST_HANDSHAKES {
                return left;
            }
            self.handshakes.remove(&oldest);
            self.connections.remove(&oldest);
        }
        Duration::MAX
    }

    pub(super) fn serve(&mut self, token: Token, peer_closed: bool) {
        let Some(mut connection) = self.connections.remove(&token) else { return };
        match self.converse(token, &mut connection, peer_closed) {
            Ok(None) => return drop(self.connections.insert(token, connection)),
            Ok(Some(opening)) => {
                let socket = connection.stream.as_fd().as_raw_fd();
                if self.poll.registry().deregister(&mut SourceFd(&socket)).is_ok() {
                    self.hand_over(opening, connection.stream);
                }
            }
            ending => {
                tracing::debug!("a connection ends: {:?}", ending.err());
                if let Stage::Session(client, _) = connection.stage {
                    self.node.dismiss(client);
                }
            }
        }
        self.handshakes.remove(&token);
    }

    /// Gives a connection to the part of the node that serves it from now on.
    fn hand_over(&mut self, opening: Opening, stream: Stream) {
        match (opening, &self.followers) {
            (Opening::Lane(ticket, request), _) => self.host.open_lane(ticket, request, stream),
            (_, Some((sender, waker))) => _ = sender.send(stream).map(|()| waker.wake()),
            (_, None) => {}
        }
    }

    /// Reads and answers. Returns the opening of a connection that is to be handed over.
    fn converse(
        &mut self,
        token: Token,
        connection: &mut Connection,
        peer_closed: bool,
    ) -> Result<Option<Opening>, Box<dyn Error>> {
        // The greeting goes first, so that a peer of another version learns why it is dropped.
        let (written, mut turn) = (connection.write_queued(), Turn::new(peer_closed));
        if let Stage::Succeeding(earlier, access, membership) = connection.stage
            && !self.node.is_fencing(earlier)
        {
            self.admit(token, connection, access, membership);
        }
        while let Some(arrival) = connection.arrival(&mut self.scratch, &mut turn)? {
            match arrival {
                Arrival::Messages(client, messages) => {
                    let mut asked = None;
                    for message in messages {
                        match message {
                            ToNode::AskFigures(number) => asked = Some(number),
                            ToNode::Report(news) => self.metrics.add(&news),
                            message => self.node.receive(client, message),
                        }
                    }
                    let Some(number) = asked else { continue };
                    let figures = (self.stats(), self.metrics.clone(), self.profile());
                    let answer = [ToClient::Figures(number, figures.into())];
                    connection.stream.version().encode_messages(&answer, &mut connection.output);
                }
                Arrival::Request(request) => {
                    (connection.output, connection.stage) = (self.respond(request), Stage::Answered)
                }
                Arrival::Hello(hello) => {
                    if let Some(lane) = self.answer(token, connection, hello) {
                        return Ok(connection.write_queued().map(|()| Some(lane))?);
                    }
                }
            }
            connection.write_queued()?;
        }
        written.and_then(|()| connection.write_queued())?;
        self.unfinished.extend((!turn.is_drained).then_some((token, peer_closed)));
        Ok(None)
    }

    fn answer(
        &mut self,
        token: Token,
        connection: &mut Connection,
        Hello { opening, proof }: Hello,
    ) -> Option<Opening> {
        let verdict = self.auth.authenticate(connection.via, &connection.nonce, proof);
        let out = &mut connection.output;
        control::encode_frame(&verdict.map(drop), out);
        connection.stage = Stage::Answered;
        let access = verdict.inspect_err(|why| self.note_denial(why)).ok()?;
        match opening {
            Opening::Stats => control::encode_frame(&Answer::Ok(self.stats()), out),
            Opening::Metrics => control::encode_frame(&Answer::Ok(&self.metrics), out),
            Opening::Profile => control::encode_frame(&Answer::Ok(self.profile()), out),
            Opening::Session => self.admit(token, connection, access, None),
            Opening::Member(it, None) => self.admit(token, connection, access, Some(it)),
            Opening::Successor(ticket) | Opening::Member(_, Some(ticket)) => {
                if self.host.honours(&ticket) {
                    self.node.dismiss(ticket.client);
                }
                let membership = if let Opening::Member(it, _) = opening { Some(it) } else { None };
                connection.stage = Stage::Succeeding(ticket.client, access, membership);
                self.successors.push(token);
            }
            Opening::Maps if self.followers.is_none() => {
                control::encode_frame(&Answer::<()>::Err("it is in no cluster".into()), out)
            }
            Opening::Maps => {
                control::encode_frame(&Answer::Ok(()), out);
                return Some(opening);
            }
            lane @ Opening::Lane(..) => return Some(lane),
        }
        None
    }

    /// Has the connections served whose earlier sessions have been fenced.
    pub(super) fn wake_successors(&mut self) {
        self.successors.retain(|token| match self.connections.get(token).map(|it| it.stage) {
            Some(Stage::Succeeding(earlier, ..)) if self.node.is_fencing(earlier) => true,
            _ => {
                self.unfinished.push((*token, false));
                false
            }
        });
    }

    fn admit(
        &mut self,
        token: Token,
        connection: &mut Connection,
        access: Access,
        membership: Option<Membership>,
    ) {
        let most = self.auth.max_clients;
        let crowded = (self.sessions.len() >= most)
            .then(|| format!("it has {most} clients, which is its --max-clients"));
        let format = self.node.format();
        let too_old = (connection.stream.version() < format.least_wire()).then(|| {
            format!(
                "its region has format {format}, which this client's release cannot use; upgrade \
                 the client, or move the store to a node with --format 1"
            )
        });
        let mismatch = match (membership, self.auth.member) {
            (Some(it), Some(own)) if it.node == own => self.node.check_map(it.map, access).err(),
            (Some(_), _) => Some("it is not the node that the cluster's map has at this address"),
            (None, _) => None,
        };
        let refusal = too_old.or(self.pause.or(mismatch).map(str::to_owned)).or(crowded);
        if let Some(why) = refusal.filter(|_| connection.via != ListenerKind::Own) {
            connection.stage = Stage::Answered;
            return control::encode_frame(&Answer::<()>::Err(why), &mut connection.output);
        }
        self.tell_time();
        // A write to one replica alone would be undone, or taken for the cluster's.
        let allowed =
            if self.auth.member.is_some() && membership.is_none() { Access::Read } else { access };
        let (client, admission) = self.node.admit(allowed, membership.map(|it| it.map));
        self.node.introduce(client, connection.stream.peer(), connection.stream.version());
        let (ticket, offers) = (self.host.admit(client, access), self.host.offers(access));
        control::encode_frame(
            &Answer::Ok(Welcome { ticket, offers, admission }),
            &mut connection.output,
        );
        let card = [ToClient::Card(self.host.card_state(access))];
        connection.stream.version().encode_messages(&card, &mut connection.output);
        connection.stage = Stage::Session(client, access);
        self.sessions.insert(client, token);
        self.handshakes.remove(&token);
    }

    fn respond(&self, request: Request) -> Vec<u8> {
        match (request, self.pause.or(self.why_not_ready().as_deref())) {
            (Request::Metrics, _) => {
                let serves_rdma = self.host.offers(Access::Write).rdma.is_some();
                let page = Page {
                    node: self.stats(),
                    serves_rdma,
                    clients: &self.metrics,
                    stragglers: self.node.stragglers(),
                };
                http::response("200 OK", &page.to_string())
            }
            (Request::Alive, _) => http::response("200 OK", "alive\n"),
            (Request::Ready, None) => http::response("200 OK", "ready\n"),
            (Request::Ready, Some(why)) => http::response("503 Service Unavailable", why),
            (Request::Wrong(status), _) => {
                http::response(status, "try GET /metrics, /alive or /ready\n")
            }
        }
    }

    fn note_denial(&mut self, why: &str) {
        self.denials.0 += 1;
        if self.denials.1.is_none_or(|it| it.elapsed() >= DENIAL_PAUSE) {
            self.denials.1 = Some(Instant::now());
            tracing::warn!(so_far = self.denials.0, "turned a client away: {why}");
        }
    }

    fn profile(&self) -> Profile {
        let uptime_micros = self.started.0.elapsed().as_micros() as u64;
        Profile {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            uptime_micros,
            format: self.node.format() as u32,
        }
    }

    fn stats(&self) -> NodeStats {
        let mut stats = self.node.stats();
        (stats.cpu_micros, stats.denied_connections) =
            (fabric::thread_cpu_micros() + self.host.cpu_micros(), self.denials.0);
        stats
    }
}
