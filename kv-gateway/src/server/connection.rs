//! One client: starts each of its requests when the last has ended, and keeps it within its limits.

use std::{
    io, mem,
    sync::atomic::Ordering::Relaxed,
    time::{Duration, Instant},
};

use fabric::control::Stream;
use kv_client::{Error, Reply as Answer, Transport};

use super::{
    event_loop::Helpers,
    pool::Pool,
    round::{Job, Round},
    socket::Socket,
};
use crate::{
    commands::{Context, Done, Fault, LARGE_BYTES, Outcome, Plain, Plan, Session, Work},
    passwords::Access,
    resp::{Args, Parser, Reply},
};

/// How many of a pipeline's GETs go in one round.
const MOST_GETS: usize = 64;
/// Once a turn has made so many bytes of replies, they are sent, and other connections have their turns.
const TURN_BYTES: usize = 64 << 10;
/// A connection whose buffers take less is never closed for what the others' take.
const MODEST_BYTES: usize = 512 << 10;
/// For a client to give its password, and to close once it has had its last reply.
const PATIENCE: Duration = Duration::from_secs(10);

enum State {
    Ready,
    /// The next round carries this out.
    Updating(Work),
    /// A pool has its work, which takes so much memory. It must not be dropped before that has ended.
    Pooled(usize),
    /// It runs nothing more. Closing at once with input unread would reset the connection, and could lose
    /// the last replies. So it sends them, ends its own side, and discards input until the client's ends or
    /// this time has come.
    Closing(Option<Instant>),
}

/// What a connection's turn came to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// It has more to do, or something in the round.
    Again,
    /// It waits for an event.
    Idle,
    Ended,
}

pub struct Connection {
    pub socket: Socket,
    session: Session,
    input: Parser,
    state: State,
    /// Whether it is in its event loop's queue.
    pub is_queued: bool,
    /// Whether its next read is likely to be of a large value.
    pub expects_large: bool,
    /// When it is closed, unless it has logged in.
    login_deadline: Option<Instant>,
    /// Its part of the gateway's count of buffered bytes.
    buffered: usize,
}

impl Connection {
    pub fn new(stream: Stream, session: Session) -> Self {
        Self {
            socket: Socket::new(stream),
            session,
            input: Parser::default(),
            state: State::Ready,
            is_queued: false,
            expects_large: false,
            login_deadline: Some(Instant::now() + PATIENCE),
            buffered: 0,
        }
    }

    /// Gives up on it if it is past a deadline. Says whether it has.
    pub fn give_up_if_late(&mut self, now: Instant) -> bool {
        self.login_deadline.take_if(|_| self.session.access != Access::None);
        let deadline =
            if let State::Closing(Some(it)) = self.state { Some(it) } else { self.login_deadline };
        deadline.filter(|&it| it < now).inspect(|_| self.socket.abandon()).is_some()
    }

    /// Whether the gateway can stop with nothing of this connection's left undone.
    pub fn is_at_rest(&self) -> bool {
        matches!(self.state, State::Ready) && !self.is_queued && self.socket.unsent() == 0
    }

    pub fn take_turn(&mut self, token: usize, round: &mut Round, helpers: &Helpers) -> Turn {
        let has_more = !self.socket.is_abandoned && self.start_requests(token, round, helpers);
        let is_busy = has_more && self.socket.unsent() < TURN_BYTES;
        let result = if is_busy { Ok(false) } else { self.transfer(!has_more) };
        let has_read = match result.and_then(|it| self.check_buffers().map(|()| it)) {
            Ok(has_read) => has_read,
            Err(error) => {
                tracing::debug!("connection {} has ended: {error}", self.session.id);
                self.socket.abandon();
                false
            }
        };
        let Socket { is_abandoned, has_input_ended, .. } = self.socket;
        match self.state {
            // The round may name it.
            _ if has_more || has_read => Turn::Again,
            State::Pooled(_) => Turn::Idle,
            _ if is_abandoned || has_input_ended && self.socket.unsent() == 0 => Turn::Ended,
            _ => Turn::Idle,
        }
    }

    /// Starts requests until one needs the store. Says whether it has more to do with no event.
    fn start_requests(&mut self, token: usize, round: &mut Round, helpers: &Helpers) -> bool {
        let full = self.socket.unsent() + TURN_BYTES;
        loop {
            match self.state {
                State::Updating(_) if self.expects_large => {
                    let State::Updating(work) = mem::replace(&mut self.state, State::Ready) else {
                        unreachable!()
                    };
                    self.hand_over(
                        &helpers.pools.values,
                        (helpers, token),
                        work.weight(),
                        move |cx| work.run(cx),
                    );
                }
                State::Updating(_) => round.updates.push(token),
                State::Ready if self.socket.unsent() < full => {
                    match self.input.peek(0, self.session.bounds()) {
                        Ok(None) => return false,
                        _ if helpers.is_stopping => self.close(None),
                        Ok(Some(args)) => match self.session.plain(args) {
                            Some((command, plain)) => self.start_plain(
                                Job { token, ahead: 0, command, plain },
                                round,
                                helpers,
                            ),
                            None => {
                                self.start_other(token, helpers);
                                continue;
                            }
                        },
                        Err(why) => self
                            .close(Some(Reply::Error(format!("ERR Protocol error: {why}").into()))),
                    }
                }
                State::Ready => {}
                State::Pooled(_) | State::Closing(_) => return false,
            }
            return true;
        }
    }

    #[inline]
    fn start_plain(&mut self, mut job: Job, round: &mut Round, helpers: &Helpers) {
        let Job { token, command, plain, .. } = job;
        if plain == Plain::Get && self.expects_large || plain.writes_large_value(self.args(0)) {
            self.session.counters().commands[command].add_one();
            let request = self.input.take();
            return self.hand_over(
                &helpers.pools.values,
                (helpers, token),
                request.weight(),
                move |cx| Done::Replied(plain.run(cx, request.args())),
            );
        }
        round.jobs.push(job);
        while plain == Plain::Get
            && job.ahead + 1 < MOST_GETS
            && let Ok(Some(next)) = self.input.peek(job.ahead + 1, self.session.bounds())
            && next.count() == 2
            && next.is(0, "get")
        {
            job.ahead += 1;
            round.jobs.push(job);
        }
    }

    fn start_other(&mut self, token: usize, helpers: &Helpers) {
        let work = match self.session.plan(self.input.take()) {
            Plan::Reply(outcome) => return self.reply(outcome),
            Plan::Close(reply) => return self.close(reply),
            Plan::Work(work) => work,
        };
        let cx = self.session.context();
        let pool = match work.small_update() {
            _ if work.is_walk() => &helpers.pools.walks,
            Some(_) if work.is_small() => return self.state = State::Updating(work),
            // A few calls take less time than it takes to wake a thread, except over tcp.
            None if work.is_quick() && cx.gateway.client.transport() != Transport::Tcp => {
                return self.finish(work.run(cx));
            }
            _ => &helpers.pools.values,
        };
        self.hand_over(pool, (helpers, token), work.weight(), move |cx| work.run(cx));
    }

    fn hand_over(
        &mut self,
        pool: &Pool,
        (helpers, token): (&Helpers, usize),
        weight: usize,
        work: impl FnOnce(Context<'_>) -> Done + Send + 'static,
    ) {
        pool.run(&self.session, (&helpers.inbox, token), work);
        self.state = State::Pooled(weight);
    }

    #[inline]
    pub fn args(&self, ahead: usize) -> Args<'_> {
        self.input.args(ahead)
    }

    /// Its work, if it is among a round's updates.
    pub fn work(&self) -> (&Work, Context<'_>) {
        let State::Updating(work) = &self.state else { unreachable!("it has no update") };
        (work, self.session.context())
    }

    /// Takes the answer to its next request, which was in the round.
    #[inline]
    pub fn take_answer(&mut self, job: Job, answer: Result<Answer<'_>, &Error>) {
        match (job.plain, answer) {
            // This GET and the later ones of the round are made again.
            (Plain::Get, _) if self.expects_large => return,
            (Plain::Get, Ok(Answer::Present(_))) => return self.expects_large = true,
            (_, Ok(Answer::Value { value, .. })) => {
                Reply::encode_bulk(value, &mut self.socket.output)
            }
            (_, Ok(Answer::Written(_))) => self.socket.output.extend_from_slice(b"+OK\r\n"),
            (plain, answer) => self.reply(answer.map(|it| plain.reply(it)).map_err(Fault::from)),
        }
        self.session.counters().commands[job.command].add_one();
        self.input.pop();
    }

    /// Takes what its work came to.
    pub fn finish(&mut self, done: Done) {
        self.state = State::Ready;
        let outcome = self.session.conclude(done);
        self.expects_large = matches!(&outcome, Ok(Reply::Bulk(it)) if it.len() >= LARGE_BYTES);
        self.reply(outcome);
    }

    fn reply(&mut self, outcome: Outcome) {
        let reply = match outcome {
            Ok(reply) => reply,
            Err(Fault::Refused(text)) => {
                self.session.counters().errors.add_one();
                Reply::Error(text)
            }
            Err(Fault::InDoubt(why)) => {
                tracing::warn!(
                    "closed connection {}, whose write may have been applied: {why}",
                    self.session.id
                );
                self.session.counters().doubts.add_one();
                return self.close(None);
            }
        };
        reply.encode(self.session.protocol, &mut self.socket.output);
    }

    fn close(&mut self, last: Option<Reply>) {
        last.inspect(|it| it.encode(self.session.protocol, &mut self.socket.output));
        self.state = State::Closing(None);
    }

    /// Sends replies, and reads if it wants more requests. Says whether anything came.
    fn transfer(&mut self, wants_more: bool) -> io::Result<bool> {
        self.socket.send()?;
        match &mut self.state {
            State::Ready if wants_more => self.input.compact(),
            State::Closing(deadline) if wants_more => {
                self.input = Parser::default();
                if self.socket.unsent() == 0 && deadline.is_none() {
                    self.socket.end_output();
                    *deadline = Some(Instant::now() + PATIENCE);
                }
            }
            _ => return Ok(false),
        }
        self.socket.receive(&mut self.input)
    }

    /// Counts its buffers, and fails if they are over a limit.
    fn check_buffers(&mut self) -> io::Result<()> {
        let (gateway, pooled) =
            (&self.session.gateway, if let State::Pooled(it) = self.state { it } else { 0 });
        let held =
            self.input.weight() + self.socket.output.capacity() + self.session.weight() + pooled;
        let before = mem::replace(&mut self.buffered, held);
        let total = (held != before).then(|| {
            gateway.buffered.fetch_add(held.wrapping_sub(before), Relaxed) - before + held
        });
        let limit = match self.socket.unsent() {
            unsent if unsent > TURN_BYTES && self.session.access == Access::None => {
                "the limit before a login"
            }
            unsent if unsent > gateway.limits.max_buffer => "--max-buffer",
            _ if held > before.max(MODEST_BYTES)
                && total > Some(gateway.limits.max_total_buffer) =>
            {
                "--max-total-buffer"
            }
            _ => return Ok(()),
        };
        tracing::warn!(
            "closed connection {}, whose requests and unread replies are over {limit}",
            self.session.id
        );
        self.session.counters().overflows.add_one();
        Err(io::ErrorKind::OutOfMemory.into())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.session.gateway.buffered.fetch_sub(self.buffered, Relaxed);
    }
}
