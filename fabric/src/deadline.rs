//! A time limit that reads the clock only when someone has to wait.

use std::{
    io,
    panic::resume_unwind,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use crate::{fork, interrupt};

/// A time limit. It starts when it is first consulted, so a call that never waits reads no clock.
#[derive(Clone, Copy, Debug)]
pub struct Deadline {
    limit: Duration,
    start: Option<Instant>,
}

impl Deadline {
    /// A deadline that passes `limit` after it is first consulted.
    #[inline]
    pub fn after(limit: Duration) -> Self {
        Self { limit, start: None }
    }

    /// The whole time allowed.
    pub fn limit(&self) -> Duration {
        self.limit
    }

    /// The time left, which is never zero, or none once the deadline has passed or the thread is
    /// interrupted. See [`interrupt::poll`] for the locks that may be held.
    pub fn remaining(&mut self) -> Option<Duration> {
        let now = Instant::now();
        let spent = now - *self.start.get_or_insert(now);
        self.limit.checked_sub(spent).filter(|left| !left.is_zero() && !interrupt::poll(|| now))
    }

    /// The time since it started, which it does now unless it has.
    pub fn spent(&mut self) -> Duration {
        self.start.get_or_insert_with(Instant::now).elapsed()
    }

    /// Sleeps for `time`, or until the deadline passes.
    pub fn sleep(&mut self, time: Duration) {
        let mut pause = Self::after(time);
        while let Some((left, rest)) = self.remaining().zip(pause.remaining()) {
            thread::sleep(interrupt::slice(left.min(rest)));
        }
    }

    /// Runs work that takes no time limit on a new thread. None if the deadline passes first; the
    /// thread is then left behind.
    pub fn run_on_thread<T: Send + 'static>(
        &mut self,
        name: &str,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<Option<T>> {
        let (sender, receiver) = mpsc::channel();
        let thread = thread::Builder::new().name(name.into());
        let thread = fork::spawn(thread, move || _ = sender.send(work()))?;
        while let Some(left) = self.remaining() {
            match receiver.recv_timeout(interrupt::slice(left)) {
                Ok(output) => return Ok(Some(output)),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => {
                    resume_unwind(thread.join().expect_err("only a panic sends nothing"))
                }
            }
        }
        Ok(receiver.try_recv().ok())
    }

    /// Has it start now, unless it has. Copies that are made afterwards pass together.
    pub fn start(&mut self) {
        self.start.get_or_insert_with(Instant::now);
    }

    /// Of two copies that have started, whether this one passes later.
    pub fn outlasts(&self, other: &Self) -> bool {
        self.start > other.start
    }

    /// Allows the whole time again.
    #[inline]
    pub fn renew(&mut self) {
        self.start = None;
    }
}
