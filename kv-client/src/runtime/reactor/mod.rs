//! The async reactor: the few threads behind any number of futures.
//!
//! A future owns nothing that a lane uses: it queues a copy of its call, or work that owns its
//! buffers, and waits for the answer. So dropping it is always safe, and needs no waiting.

mod queue;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

use futures_channel::oneshot::{self, Receiver};

pub use self::queue::Answer;
use self::queue::Queue;
use super::threads::spawn;
use crate::{Call, Error, state::lock, types::OwnedCall};

/// How many threads there may be, unless the client has asked for more lanes.
const THREADS: usize = 4;
/// The timer rests at least this long, and several times as long as it last held the queue.
const TIMER_PAUSE: Duration = Duration::from_millis(1);

#[derive(Default)]
struct State {
    queue: Queue,
    threads: usize,
    /// Threads that are asleep, and that nobody has woken yet.
    sleeping: usize,
    wakeups: usize,
    /// Threads that are doing work. One is always left for windows.
    working: usize,
    has_timer: bool,
    is_closed: bool,
}

/// The blocking client that carries out a reactor's calls.
pub trait Backend: Send + Sync + 'static {
    /// Carries out a window of calls within this time, and answers each.
    fn answer_window(&self, calls: &[OwnedCall], timeout: Duration) -> Vec<Answer>;

    /// The error of a call whose time ran out while it waited.
    fn too_late(&self, timeout: Duration) -> Error;

    /// Whether this process is the child of a fork, in which the reactor's threads do not exist.
    fn is_inherited(&self) -> bool;
}

struct Shared<B> {
    client: B,
    state: Mutex<State>,
    filled: Condvar,
    alarm_changed: Condvar,
    most_threads: usize,
}

pub struct Reactor<B: Backend>(Option<Arc<Shared<B>>>);

impl<B: Backend> Reactor<B> {
    pub fn new(client: B, lanes: usize) -> Self {
        let most_threads = lanes.max(THREADS);
        let (state, filled, alarm_changed) = Default::default();
        Self(Some(Arc::new(Shared { client, state, filled, alarm_changed, most_threads })))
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
            false => self.submit(|queue| queue.add_request(call, timeout, answer)),
            true => _ = answer.send(Err(Error::Inherited)),
        }
        receiver
    }

    /// Has some work begun on a thread within `timeout`, unless the receiver is dropped first.
    pub fn work<T: Send + 'static>(
        &self,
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
            self.submit(|queue| queue.add_work(Box::new(work), timeout));
        }
        receiver
    }

    fn submit(&self, add: impl FnOnce(&mut Queue)) {
        let shared = self.shared();
        let mut state = lock(&shared.state);
        let alarm = state.queue.alarm;
        add(&mut state.queue);
        if !state.has_timer {
            let own = shared.clone();
            state.has_timer = spawn("farkv-timer", move || own.keep_time()).is_ok();
        } else if state.queue.alarm != alarm {
            shared.alarm_changed.notify_one();
        }
        shared.summon(state);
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
    /// Wakes or starts a thread, if the queue needs one more.
    fn summon(self: &Arc<Self>, mut state: MutexGuard<'_, State>) {
        // A thread that is about to wake takes a whole window.
        if state.queue.demand() <= state.wakeups {
            return;
        }
        if state.sleeping > 0 {
            (state.sleeping, state.wakeups) = (state.sleeping - 1, state.wakeups + 1);
            drop(state);
            self.filled.notify_one();
        } else if state.threads < self.most_threads {
            let (own, number) = (self.clone(), state.threads);
            state.threads += usize::from(spawn("farkv-async", move || own.serve(number)).is_ok());
            assert!(state.threads > 0, "cannot start a thread");
        }
    }

    fn serve(self: &Arc<Self>, number: usize) {
        let (mut calls, mut waiters, mut state) = (Vec::new(), Vec::new(), lock(&self.state));
        loop {
            if state.working + 1 < self.most_threads
                && let Some(work) = state.queue.take_work()
            {
                state.working += 1;
                drop(state);
                work();
                state = lock(&self.state);
                state.working -= 1;
            } else if let Some(timeout) = state.queue.take_window(number, &mut calls) {
                self.summon(state);
                // A panic drops the senders, and so reaches the tasks that wait.
                let answers =
                    catch_unwind(AssertUnwindSafe(|| self.client.answer_window(&calls, timeout)));
                calls.clear();
                lock(&self.state).queue.end_window(number, &mut waiters);
                for (waiter, answer) in waiters.drain(..).zip(answers.unwrap_or_default()) {
                    waiter.map(|it| it.answer.send(answer));
                }
                state = lock(&self.state);
            } else if state.is_closed {
                return;
            } else {
                state.sleeping += 1;
                let woken = self.filled.wait_while(state, |it| it.wakeups == 0 && !it.is_closed);
                state = woken.unwrap_or_else(PoisonError::into_inner);
                state.wakeups = state.wakeups.saturating_sub(1);
            }
        }
    }

    /// Ends each call that has changed nothing by its deadline, whatever it waits behind.
    fn keep_time(&self) {
        let mut state = lock(&self.state);
        while !state.is_closed {
            let now = Instant::now();
            let left = state.queue.alarm.map_or(Duration::MAX, |it| it - now);
            if !left.is_zero() {
                let woken = self.alarm_changed.wait_timeout(state, left);
                state = woken.unwrap_or_else(PoisonError::into_inner).0;
                continue;
            }
            let (waiters, work) = state.queue.take_late(now);
            drop(state);
            let pause = TIMER_PAUSE.max(now.elapsed() * 8);
            for waiter in waiters {
                _ = waiter.answer.send(Err(self.client.too_late(waiter.timeout)));
            }
            // With no time left its calls fail at once, but it is the user's code, and may block.
            if !work.is_empty() {
                _ = spawn("farkv-late", move || work.into_iter().for_each(|work| work()));
            }
            thread::sleep(pause);
            state = lock(&self.state);
        }
    }
}
