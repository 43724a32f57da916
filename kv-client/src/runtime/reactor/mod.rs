//! The async reactor: the few threads behind any number of futures.
//!
//! A future owns nothing that a lane uses: it queues a copy of its call, or work that owns its
//! buffers, and waits for the answer. So dropping it is always safe, and needs no waiting.
//!
//! Calls wait in the `queue` to share a window. Work has a thread to itself. Each kind has a `backlog`,
//! which bounds its threads and keeps the jobs that wait from taking them all.

mod backlog;
mod queue;
mod work;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

use futures_channel::oneshot::{self, Receiver, Sender};

use self::work::{Work, WorkQueues};
pub use self::{
    queue::{Queue, Window},
    work::Needs,
};
use super::threads::spawn;
use crate::{
    Call, Error, Replies,
    protocol::op::{CallResult, Holdup, Hurry, Outcome},
    state::lock,
    types::OwnedCall,
};

/// How many windows are under way at once, unless the client has asked for more lanes.
const WIDTH: usize = 4;
/// The timer looks for late calls no more often than this, and rests several times as long as that took.
const TIMER_PAUSE: Duration = Duration::from_millis(1);

/// A call's outcome, and the value that it read.
pub type Answer = Result<(Outcome, Vec<u8>), Error>;

/// The blocking client that carries out a reactor's calls.
pub trait Backend: Send + Sync + 'static {
    /// Makes one attempt at a window. Each call then has ended, or is put off.
    fn attempt_window(&self, window: &Window, hurry: Option<Hurry<'_>>) -> Replies;

    /// A node that would hold up calls on these keys. It is `first` if that is such a node.
    fn laggard(&self, keys: &[Vec<u8>], first: Option<Holdup>) -> Option<Holdup>;

    /// The error of a call whose time ran out while it waited.
    fn too_late(&self, timeout: Duration, holdup: Option<Holdup>) -> Error;

    /// Whether this process is the child of a fork, in which the reactor's threads do not exist.
    fn is_inherited(&self) -> bool;
}

struct State {
    calls: Queue<Sender<Answer>>,
    work: WorkQueues,
    threads: usize,
    sleeping: usize,
    /// Whether a thread has been woken or started, and has yet to look for a job.
    is_summoning: bool,
    /// When the timer wakes by itself.
    timer: Option<Duration>,
    /// It looks for late calls no sooner than this.
    next_look: Duration,
    has_timer: bool,
    is_closed: bool,
}

impl State {
    fn next_start(&self) -> Option<Duration> {
        earliest(self.calls.next_start(), self.work.next_start())
    }

    fn alarm(&self) -> Option<Duration> {
        earliest(self.calls.alarm, self.work.alarm).map(|it| it.max(self.next_look))
    }

    /// When the timer has something to do.
    fn next_tick(&self, now: Duration) -> Option<Duration> {
        earliest(self.alarm(), self.next_start().filter(|&it| it > now))
    }
}

fn earliest(first: Option<Duration>, second: Option<Duration>) -> Option<Duration> {
    first.into_iter().chain(second).min()
}

struct Shared<B> {
    client: B,
    origin: Instant,
    state: Mutex<State>,
    filled: Condvar,
    alarm_changed: Condvar,
}

pub struct Reactor<B: Backend>(Option<Arc<Shared<B>>>);

impl<B: Backend> Reactor<B> {
    pub fn new(client: B, lanes: usize) -> Self {
        let width = lanes.max(WIDTH);
        let state = Mutex::new(State {
            calls: Queue::new(width),
            work: WorkQueues::new(width - 1),
            threads: 0,
            sleeping: 0,
            is_summoning: false,
            timer: None,
            next_look: Duration::ZERO,
            has_timer: false,
            is_closed: false,
        });
        let (origin, (filled, alarm_changed)) = (Instant::now(), Default::default());
        Self(Some(Arc::new(Shared { client, origin, state, filled, alarm_changed })))
    }

    fn shared(&self) -> &Arc<Shared<B>> {
        self.0.as_ref().expect("only dropping takes it")
    }

    pub fn client(&self) -> &B {
        &self.shared().client
    }

    /// Has a call carried out in one window with the others that are waiting.
    pub fn request(&self, call: &Call<'_>, timeout: Duration) -> Receiver<Answer> {
        let (call, (answer, receiver)) = (OwnedCall::new(call), oneshot::channel());
        match self.client().is_inherited() {
            false => self.submit(|state, now| state.calls.add(None, call, answer, timeout, now)),
            true => _ = answer.send(Err(Error::Inherited)),
        }
        receiver
    }

    /// Has some work begun on a thread within `timeout`, unless the receiver is dropped first.
    pub fn work<T: Send + 'static>(
        &self,
        needs: Needs,
        timeout: Duration,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Receiver<thread::Result<T>> {
        let (answer, receiver) = oneshot::channel();
        let work = move || {
            if !answer.is_canceled() {
                _ = answer.send(catch_unwind(AssertUnwindSafe(work)));
            }
        };
        if self.client().is_inherited() {
            // The threads stayed in the parent, and the work's calls fail at once.
            work();
        } else {
            self.submit(|state, now| state.work.add(needs, Box::new(work), timeout, now));
        }
        receiver
    }

    fn submit(&self, add: impl FnOnce(&mut State, Duration)) {
        let shared = self.shared();
        let (now, mut state) = (shared.now(), lock(&shared.state));
        add(&mut state, now);
        if !state.has_timer {
            let own = shared.clone();
            state.has_timer = spawn("farkv-timer", move || own.keep_time()).is_ok();
        }
        shared.summon(state, now);
    }
}

impl<B: Backend> Drop for Reactor<B> {
    fn drop(&mut self) {
        // In the child of a fork, the queue's lock may be held by a thread that is not there.
        let Some(shared) = self.0.take().filter(|it| !it.client.is_inherited()) else { return };
        lock(&shared.state).is_closed = true;
        shared.filled.notify_all();
        shared.alarm_changed.notify_one();
        // Closing a client waits for the node, which a task must not.
        _ = spawn("farkv-closer", move || drop(shared));
    }
}

impl<B: Backend> Shared<B> {
    fn now(&self) -> Duration {
        self.origin.elapsed()
    }

    fn set_timer(&self, state: &mut State, now: Duration) {
        let tick = earliest(state.timer, state.next_tick(now));
        if std::mem::replace(&mut state.timer, tick) != tick {
            self.alarm_changed.notify_one();
        }
    }

    /// Follows every change of the state. It wakes or starts a thread if a job may start, and that
    /// thread summons the next.
    fn summon(self: &Arc<Self>, mut state: MutexGuard<'_, State>, now: Duration) {
        self.set_timer(&mut state, now);
        if state.is_summoning || state.next_start().is_none_or(|it| it > now) {
            return;
        }
        if state.sleeping > 0 {
            state.is_summoning = true;
            drop(state);
            self.filled.notify_one();
        } else if state.threads <= state.calls.windows() + state.work.running() {
            // Any further thread is answering its last job, and will then look for the next.
            let own = self.clone();
            state.is_summoning = spawn("farkv-async", move || own.serve()).is_ok();
            state.threads += usize::from(state.is_summoning);
            assert!(state.threads > 0, "cannot start a thread");
        }
    }

    fn serve(self: &Arc<Self>) {
        let mut state = lock(&self.state);
        state.is_summoning = false;
        loop {
            let now = self.now();
            if let Some(window) = state.calls.take_window(now, Sender::is_canceled) {
                self.summon(state, now);
                state = self.run_window(&window);
            } else if let Some(work) = state.work.take(now) {
                self.summon(state, now);
                state = self.run_work(work);
            } else if state.is_closed {
                return;
            } else {
                self.set_timer(&mut state, now);
                state.sleeping += 1;
                let woken = self.filled.wait(state);
                state = woken.unwrap_or_else(PoisonError::into_inner);
                (state.sleeping, state.is_summoning) = (state.sleeping - 1, false);
            }
        }
    }

    fn run_window(self: &Arc<Self>, window: &Window) -> MutexGuard<'_, State> {
        let before_wait = |results: &[CallResult], values: &[u8], holdup| {
            let mut state = lock(&self.state);
            let outcomes = results.iter().map(|it| &it.outcome);
            let answered = state.calls.note_wait(window, outcomes, holdup);
            self.summon(state, self.now());
            for (at, answer) in answered {
                _ = answer.send(results[at].outcome.to_answer(values));
            }
        };
        let hurry = Hurry { waits_for: window.holdup, before_wait: &before_wait };
        let attempt = || self.client.attempt_window(window, Some(hurry));
        let replies = catch_unwind(AssertUnwindSafe(attempt)).unwrap_or_default();
        let answered = lock(&self.state).calls.end_window(window, replies.outcomes(), self.now());
        // After a panic the senders are dropped, and so it reaches the tasks that wait.
        for (at, answer) in answered.into_iter().filter(|it| it.0 < replies.len()) {
            _ = answer.send(replies.answer(at));
        }
        lock(&self.state)
    }

    fn run_work(&self, work: Work) -> MutexGuard<'_, State> {
        let holdup = self.client.laggard(work.keys(), work.holdup());
        let ended = work.run_unless(holdup);
        let mut state = lock(&self.state);
        state.work.end(ended);
        state
    }

    /// Ends each call that has changed nothing by its deadline, whatever it waits behind, and starts
    /// the jobs whose time has come.
    fn keep_time(self: &Arc<Self>) {
        let mut state = lock(&self.state);
        while !state.is_closed {
            let (now, mut late) = (self.now(), Vec::new());
            if state.alarm().is_some_and(|it| it <= now) {
                late = state.calls.take_late(now);
                state.work.hasten_late(now);
                state.next_look = now + TIMER_PAUSE.max((self.now() - now) * 8);
            }
            state.timer = state.next_tick(now);
            self.summon(state, now);
            for (holdup, waiter) in late {
                _ = waiter.answer.send(Err(self.client.too_late(waiter.timeout, holdup)));
            }
            state = lock(&self.state);
            let left = state.timer.map_or(Duration::MAX, |it| it.saturating_sub(self.now()));
            if !state.is_closed {
                let woken = self.alarm_changed.wait_timeout(state, left);
                state = woken.unwrap_or_else(PoisonError::into_inner).0;
            }
        }
    }
}
