//! The schedule of one thread under `-target`, in nanoseconds from the start of the stage.
//!
//! The schedule never slips: after a stall, the operations that fell due are sent at once, and
//! their wait shows in the latency from the intended start.

use std::{thread, time::Duration};

use crate::config::Share;

/// A sleep can overrun by about this much, so the last of a wait is spent yielding.
const SLEEP_SLACK_NS: u64 = 200_000;
/// A waiting thread still looks this often at whether it should stop.
const LONGEST_SLEEP_NS: u64 = 20_000_000;

pub struct Pace {
    gap_ns: f64,
    threads: u64,
    /// The place of this thread's next operation among all threads'.
    turn: u64,
}

impl Pace {
    pub fn new(target: f64, thread: Share) -> Self {
        Self { gap_ns: 1e9 / target, threads: thread.of, turn: thread.index }
    }

    #[inline]
    fn next_ns(&self) -> u64 {
        (self.turn as f64 * self.gap_ns) as u64
    }

    /// Takes the next operation's time, if that has come.
    #[inline]
    pub fn take(&mut self, now_ns: u64) -> Option<u64> {
        let due_ns = Some(self.next_ns()).filter(|&due_ns| due_ns <= now_ns)?;
        self.turn += self.threads;
        Some(due_ns)
    }

    /// Passes some of the time until the next operation.
    pub fn wait(&self, now_ns: u64) {
        match self.next_ns().saturating_sub(now_ns + SLEEP_SLACK_NS) {
            0 => thread::yield_now(),
            ns => thread::sleep(Duration::from_nanos(ns.min(LONGEST_SLEEP_NS))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_take_turns_and_catch_up_after_a_stall() {
        let mut pace = Pace::new(1e6, Share { index: 1, of: 2 });
        let taken = [999, 1000, 1000, 6000, 6000, 6000].map(|now_ns| pace.take(now_ns));
        assert_eq!(taken, [None, Some(1000), None, Some(3000), Some(5000), None]);
    }
}
