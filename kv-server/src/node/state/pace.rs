//! How fast the store is being written to.

use std::time::Duration;

/// Counts the bytes written in this period of time and in the last.
#[derive(Debug)]
pub struct Pace {
    period: Duration,
    began: Duration,
    current: u64,
    last: u64,
}

impl Pace {
    pub fn new(period: Duration) -> Self {
        Self { period, began: Duration::ZERO, current: 0, last: 0 }
    }

    pub fn add(&mut self, bytes: u64) {
        self.current += bytes;
    }

    /// The bytes written in a period. It rises with a burst at once, and falls within two periods.
    pub fn bytes(&mut self, now: Duration) -> u64 {
        if now - self.began >= self.period {
            // After a long sleep, what has been counted is spread over all of it.
            let share = self.period.div_duration_f64(now - self.began);
            (self.began, self.current, self.last) = (now, 0, (self.current as f64 * share) as u64);
        }
        self.current.max(self.last)
    }
}
