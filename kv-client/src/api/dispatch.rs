//! The few threads behind any number of futures.
//!
//! A future owns nothing that a lane uses: it queues a copy of its call, or work that owns its
//! buffers, and waits for the answer. So dropping it is always safe, and needs no waiting.

use std::{
    collections::VecDeque,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Condvar, Mutex, PoisonError},
    thread,
    time::{Duration, Instant},
};

use futures_channel::oneshot::{self, Receiver, Sender};

use super::call::OwnedCall;
use crate::{
    Call, Client, Error,
    protocol::{Ending, Outcome, Sink, WINDOW},
    state::lock,
};

/// How many threads there may be, unless the client has asked for more lanes.
const THREADS: usize = 4;

/// A call's outcome, and the value that it read.
pub type Answer = Result<(Outcome, Vec<u8>), Error>;
type Work = Box<dyn FnOnce() + Send>;

struct Request {
    call: OwnedCall,
    since: Instant,
    timeout: Duration,
    answer: Sender<Answer>,
}

impl Request {
    fn time_left(&self, now: Instant) -> Duration {
        self.timeout.saturating_sub(now - self.since)
    }
}

#[derive(Default)]
struct Queue {
    requests: VecDeque<Request>,
    work: VecDeque<Work>,
    threads: usize,
    /// Threads that are asleep, and that nobody has woken yet.
    sleeping: usize,
    wakeups: usize,
    /// Threads that are doing [`Work`]. One is always left for requests.
    working: usize,
    is_closed: bool,
}

struct Shared {
    client: Client,
    queue: Mutex<Queue>,
    filled: Condvar,
    most_threads: usize,
}

pub struct Dispatcher(Option<Arc<Shared>>);

impl Dispatcher {
    pub fn new(client: Client) -> Self {
        let most_threads = client.runtime.lanes().max(THREADS);
        let (queue, filled) = Default::default();
        Self(Some(Arc::new(Shared { client, queue, filled, most_threads })))
    }

    fn shared(&self) -> &Arc<Shared> {
        self.0.as_ref().expect("only dropping takes it")
    }

    pub fn client(&self) -> &Client {
        &self.shared().client
    }

    /// Has a call carried out in one window with the others that are waiting.
    pub fn request(&self, call: &Call<'_>, timeout: Duration) -> Receiver<Answer> {
        let (answer, receiver) = oneshot::channel();
        let request =
            Request { call: OwnedCall::new(call), since: Instant::now(), timeout, answer };
        self.submit(|queue| queue.requests.push_back(request));
        receiver
    }

    /// Has some work done on a thread, unless the receiver is dropped before it begins.
    pub fn work<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Receiver<thread::Result<T>> {
        let (answer, receiver) = oneshot::channel();
        let work = move || {
            if !answer.is_canceled() {
                _ = answer.send(catch_unwind(AssertUnwindSafe(work)));
            }
        };
        self.submit(|queue| queue.work.push_back(Box::new(work)));
        receiver
    }

    fn submit(&self, add: impl FnOnce(&mut Queue)) {
        let shared = self.shared();
        let mut queue = lock(&shared.queue);
        add(&mut queue);
        // A thread that is about to wake takes a whole window.
        if queue.work.len() + queue.requests.len().div_ceil(WINDOW) <= queue.wakeups {
            return;
        }
        if queue.sleeping > 0 {
            (queue.sleeping, queue.wakeups) = (queue.sleeping - 1, queue.wakeups + 1);
            drop(queue);
            shared.filled.notify_one();
        } else if queue.threads < shared.most_threads {
            let own = shared.clone();
            match thread::Builder::new().name("farkv-async".into()).spawn(move || own.serve()) {
                Ok(_) => queue.threads += 1,
                Err(error) if queue.threads == 0 => panic!("cannot start a thread: {error}"),
                Err(_) => {}
            }
        }
    }
}

impl Drop for Dispatcher {
    fn drop(&mut self) {
        let Some(shared) = self.0.take() else { return };
        lock(&shared.queue).is_closed = true;
        shared.filled.notify_all();
        // Closing a client waits for the node, which a task must not.
        _ = thread::Builder::new().name("farkv-closer".into()).spawn(move || drop(shared));
    }
}

impl Shared {
    fn serve(&self) {
        let (mut window, mut queue) = (Vec::new(), lock(&self.queue));
        loop {
            if queue.working + 1 < self.most_threads
                && let Some(work) = queue.work.pop_front()
            {
                queue.working += 1;
                drop(queue);
                work();
                queue = lock(&self.queue);
                queue.working -= 1;
            } else if !queue.requests.is_empty() {
                let count = queue.requests.len().min(WINDOW);
                window.extend(queue.requests.drain(..count));
                drop(queue);
                // A panic drops the senders, and so reaches the tasks that wait.
                _ = catch_unwind(AssertUnwindSafe(|| self.perform(&mut window)));
                window.clear();
                queue = lock(&self.queue);
            } else if queue.is_closed {
                return;
            } else {
                queue.sleeping += 1;
                let woken = self.filled.wait_while(queue, |it| it.wakeups == 0 && !it.is_closed);
                queue = woken.unwrap_or_else(PoisonError::into_inner);
                queue.wakeups = queue.wakeups.saturating_sub(1);
            }
        }
    }

    /// Answers every request of a window, each by its own deadline.
    fn perform(&self, window: &mut Vec<Request>) {
        loop {
            let now = Instant::now();
            window.retain(|request| !request.answer.is_canceled());
            for late in window.extract_if(.., |request| request.time_left(now).is_zero()) {
                _ = late.answer.send(Err(self.client.runtime.too_late(late.timeout)));
            }
            let Some(timeout) = window.iter().map(|it| it.time_left(now)).min() else { return };
            let calls: Vec<_> = window.iter().map(|request| request.call.call()).collect();
            let (mut endings, mut values) = (vec![Ending::PENDING; calls.len()], Vec::new());
            let client = self.client.with_timeout(timeout);
            let result = client.perform(&calls, &mut endings, Sink::new(&mut values));
            let (is_alone, has_timed_out) = (calls.len() == 1, now.elapsed() >= timeout);
            for (request, Ending { outcome, .. }) in std::mem::take(window).into_iter().zip(endings)
            {
                let value = match outcome {
                    Outcome::Pending
                        if has_timed_out && !request.time_left(Instant::now()).is_zero() =>
                    {
                        window.push(request);
                        continue;
                    }
                    Outcome::Value(..) if is_alone => std::mem::take(&mut values),
                    Outcome::Value(ref range, _) => values[range.clone()].to_vec(),
                    _ => Vec::new(),
                };
                _ = request
                    .answer
                    .send(client.conclude(outcome, result.clone()).map(|it| (it, value)));
            }
        }
    }
}
