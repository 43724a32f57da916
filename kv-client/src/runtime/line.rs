//! The threads that wait for a lane, in the order in which they came.
//!
//! A thread that has a lane takes it again at once for its next call, and a thread that waits would
//! almost never find it idle. So once the first in line has waited too long, idle lanes are reserved
//! for the line, and every other thread joins its end. Until then threads keep their lanes, and do not
//! pay for a wake-up with each call.

use std::{
    collections::VecDeque,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, Thread, ThreadId},
    time::{Duration, Instant},
};

use crate::state::lock;

/// How long others may go ahead of a thread that waits.
pub const PATIENCE: Duration = Duration::from_millis(20);

#[derive(Debug, Default)]
pub struct Line {
    waiters: Mutex<VecDeque<(Thread, Instant)>>,
    has_priority: AtomicBool,
}

/// A thread's place in the line. Dropping it wakes the next, if it was first.
#[derive(Debug)]
pub struct Place<'a>(&'a Line, ThreadId);

impl Line {
    /// Whether idle lanes are reserved for the line.
    #[inline]
    pub fn has_priority(&self) -> bool {
        self.has_priority.load(Relaxed)
    }

    /// Joins it as a thread that has already waited so long.
    pub fn join(&self, waited: Duration) -> Place<'_> {
        let (mut waiters, now) = (lock(&self.waiters), Instant::now());
        let since = now.checked_sub(waited).unwrap_or(now);
        let place = waiters.partition_point(|it| it.1 <= since);
        waiters.insert(place, (thread::current(), since));
        Place(self, thread::current().id())
    }

    fn review(&self, waiters: &VecDeque<(Thread, Instant)>) {
        let is_overdue = waiters.front().is_some_and(|(_, since)| since.elapsed() >= PATIENCE);
        self.has_priority.store(is_overdue, Relaxed);
    }
}

impl Place<'_> {
    pub fn is_first(&self) -> bool {
        let waiters = lock(&self.0.waiters);
        self.0.review(&waiters);
        waiters.front().is_some_and(|(thread, _)| thread.id() == self.1)
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut waiters = lock(&self.0.waiters);
        let place = waiters.iter().position(|(thread, _)| thread.id() == self.1);
        place.map(|it| waiters.remove(it));
        self.0.review(&waiters);
        let next = waiters.front().filter(|_| place == Some(0)).map(|(thread, _)| thread.clone());
        drop(waiters);
        next.inspect(Thread::unpark);
    }
}
