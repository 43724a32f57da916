//! Combines the increments that a client's threads make on a contended key.
//!
//! An increment that has been put off opens a **line** for its key, and the later ones join that. The
//! first in line backs off, and then makes one attempt for a window of them, which are merged. The
//! line closes when it is empty, so a key without contention costs one load.
//!
//! The hazard: a thread gives up while another has its increment, reads the key, and finds the
//! increment applied afterwards. So only a call that is still in line can give up by itself. Any other
//! waits for its window, which [`Queue`] ends by that call's deadline.

use std::{
    collections::HashMap,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{
        Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use fabric::{Deadline, interrupt};

use super::{
    backoff::{Contention, Loss},
    reactor::{Backend, Queue, Window},
    threads::spawn,
};
use crate::{
    Call, Error,
    protocol::op::{Holdup, Outcome},
    state::lock,
    types::OwnedCall,
};

/// When one of its threads is interrupted, a window has this long to end in good order. The others'
/// increments are left in doubt only if the node is silent for all that time.
const INTERRUPTION_GRACE: Duration = Duration::from_millis(50);

/// How often a thread whose time is up looks whether its call is back in line.
const LATE_LOOK: Duration = Duration::from_millis(5);

/// One thread's place in a line.
#[derive(Default)]
struct Seat {
    woken: Condvar,
    outcome: OnceLock<Outcome>,
}

struct Line {
    queue: Queue<Arc<Seat>>,
    /// How many threads are interrupted, and wait for the window that has their calls.
    impatient: Arc<AtomicU32>,
}

type Lines = HashMap<Box<[u8]>, Line>;

pub struct HotKeys {
    /// Whether there is any line.
    has_any: AtomicBool,
    lines: Mutex<Lines>,
    /// For the calls that are in no line. A line starts from it, and leaves its own here.
    contention: Mutex<Contention>,
    origin: Instant,
}

impl Default for HotKeys {
    fn default() -> Self {
        let (has_any, lines, contention) = Default::default();
        Self { has_any, lines, contention, origin: Instant::now() }
    }
}

impl HotKeys {
    #[inline(always)]
    pub fn has_any(&self) -> bool {
        self.has_any.load(Relaxed)
    }

    pub fn has_line(&self, key: &[u8]) -> bool {
        self.has_any() && lock(&self.lines).contains_key(key)
    }

    /// How long a call backs off that is in no line.
    pub fn pause(&self, loss: Loss) -> Duration {
        lock(&self.contention).pause(loss, self.origin.elapsed())
    }

    /// For such a call that has then won.
    pub fn relax(&self) {
        lock(&self.contention).relax();
    }

    /// Carries out an increment in its key's line. `attempt` is how long its own attempt took, if it
    /// has made one.
    pub fn combine(
        self: &Arc<Self>,
        client: &(impl Backend + Clone),
        call: &Call<'_>,
        mut deadline: Deadline,
        attempt: Option<Duration>,
    ) -> Result<Outcome, Error> {
        let (key, seat) = (call.key, Arc::new(Seat::default()));
        let mut left = deadline.remaining();
        let mut lines = self.join(call, &seat, left, attempt);
        let mut impatience = None;
        while seat.outcome.get().is_none() {
            let line = lines.get_mut(key).expect("a line stays while it has a call");
            let (now, is_own) = (self.origin.elapsed(), |it: &Arc<Seat>| Arc::ptr_eq(it, &seat));
            if left.is_none() && !line.queue.withdraw(|it| is_own(&it.answer)).is_empty() {
                self.pass_on(&mut lines, key);
                return Err(Error::contended());
            }
            if left.is_none() && interrupt::has_happened() && impatience.is_none() {
                line.impatient.fetch_add(1, Relaxed);
                impatience = Some(Impatience(line.impatient.clone()));
            }
            let turn =
                line.queue.heads().find(|it| is_own(it.1)).and_then(|it| Some((it.0, it.2?)));
            match turn {
                Some((source, start)) if start <= now => {
                    let window = line.queue.take_from(source, now, |_| false);
                    let impatient = line.impatient.clone();
                    drop(lines);
                    self.start_window(client.clone(), window.expect("it has this call"), impatient);
                }
                _ => {
                    let until_turn = turn.map_or(Duration::MAX, |it| it.1 - now);
                    let wait = interrupt::slice(until_turn.min(left.unwrap_or(LATE_LOOK)));
                    drop(
                        seat.woken
                            .wait_timeout(lines, wait)
                            .unwrap_or_else(PoisonError::into_inner),
                    );
                }
            }
            if let Some(outcome) = seat.outcome.get() {
                return Ok(outcome.clone());
            }
            // Not under the lock: the check for an interruption may block.
            left = deadline.remaining();
            lines = lock(&self.lines);
        }
        Ok(seat.outcome.get().expect("it has come").clone())
    }

    fn join(
        &self,
        call: &Call<'_>,
        seat: &Arc<Seat>,
        left: Option<Duration>,
        attempt: Option<Duration>,
    ) -> MutexGuard<'_, Lines> {
        let (mut lines, left) = (lock(&self.lines), left.unwrap_or_default());
        self.has_any.store(true, Relaxed);
        let line = lines
            .entry(call.key.into())
            .or_insert_with(|| Line { queue: Queue::new(1), impatient: Arc::default() });
        let now = self.origin.elapsed();
        if line.queue.is_idle() {
            line.queue.contention = *lock(&self.contention);
            attempt
                .inspect(|&took| line.queue.back_off(Loss { was_retry: false, took, left }, now));
        } else if line.queue.cap_pause(left, now) {
            line.queue.heads().for_each(|it| it.1.woken.notify_one());
        }
        line.queue.add(Some(Holdup::Contention), OwnedCall::new(call), seat.clone(), left, now);
        lines
    }

    /// A thread that can be interrupted runs its caller's check, which may wait for the threads whose
    /// calls are in the window. Python's runs signal handlers. So such a thread leaves the window to another.
    fn start_window(
        self: &Arc<Self>,
        client: impl Backend + Clone,
        window: Window,
        impatient: Arc<AtomicU32>,
    ) {
        let (this, window) = (self.clone(), Arc::new(window));
        let lead = move || this.lead(client, &window, &impatient);
        if !interrupt::is_possible() || spawn("farkv-line", lead.clone()).is_err() {
            lead();
        }
    }

    /// Makes one attempt at a window of a line, and answers those that have ended.
    fn lead(&self, client: impl Backend, window: &Window, impatient: &AtomicU32) {
        let (key, mut since) = (window.calls[0].call().key, None);
        let should_stop = || {
            impatient.load(Relaxed) > 0
                && since.get_or_insert_with(Instant::now).elapsed() >= INTERRUPTION_GRACE
        };
        let attempt =
            || interrupt::interruptible(should_stop, || client.attempt_window(window, None));
        let replies = catch_unwind(AssertUnwindSafe(attempt));
        // The client is closed by its user's thread, and never by this one.
        drop(client);
        let outcomes = match &replies {
            Ok(replies) => Vec::from_iter(replies.outcomes().map(|it| match it {
                // It has changed nothing, and the interruption may be another thread's.
                Outcome::Failed(Error::NotApplied(_)) if since.is_some() => {
                    Outcome::PutOff(Holdup::Contention)
                }
                other => other.clone(),
            })),
            Err(_) => {
                let error = Error::MaybeApplied("the thread that carried it out panicked".into());
                vec![Outcome::Failed(error); window.calls.len()]
            }
        };
        let mut lines = lock(&self.lines);
        let line = lines.get_mut(key).expect("a line stays while it has a window");
        let answered = line.queue.end_window(window, outcomes.iter(), self.origin.elapsed());
        answered.iter().for_each(|(at, seat)| _ = seat.outcome.set(outcomes[*at].clone()));
        self.pass_on(&mut lines, key);
        drop(lines);
        answered.iter().for_each(|(_, seat)| seat.woken.notify_one());
        replies.map(drop).unwrap_or_else(|panic| resume_unwind(panic));
    }

    /// Wakes whoever is now first in a line, or closes the line.
    fn pass_on(&self, lines: &mut Lines, key: &[u8]) {
        let queue = &lines[key].queue;
        queue.heads().for_each(|it| it.1.woken.notify_one());
        if queue.is_idle() {
            *lock(&self.contention) = queue.contention;
            lines.remove(key);
            self.has_any.store(!lines.is_empty(), Relaxed);
        }
    }
}

impl std::fmt::Debug for HotKeys {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("HotKeys").field("has_any", &self.has_any()).finish_non_exhaustive()
    }
}

struct Impatience(Arc<AtomicU32>);

impl Drop for Impatience {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
