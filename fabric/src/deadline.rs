//! A time limit that reads the clock only when someone has to wait.

use std::time::{Duration, Instant};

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

    /// The time left, which is never zero, or none once the deadline has passed.
    pub fn remaining(&mut self) -> Option<Duration> {
        let now = Instant::now();
        let spent = now - *self.start.get_or_insert(now);
        self.limit.checked_sub(spent).filter(|left| !left.is_zero())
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
