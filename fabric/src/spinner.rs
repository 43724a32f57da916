//! How a thread waits for a socket that is often ready again at once.

use std::{
    thread,
    time::{Duration, Instant},
};

/// Decides whether to try a socket again or to sleep on it.
///
/// Waking a sleeping thread can take longer than a whole round trip on loopback, so a wait starts
/// by spinning. Where that does not pay, because the peer is far or idle or the CPUs are busy, it
/// is tried ever more rarely.
#[derive(Debug, Default)]
pub struct Spinner {
    /// When the spin of this wait began.
    since: Option<Instant>,
    /// Whether this wait has gone on to sleeping.
    asleep: bool,
    /// How many waits are still to go without a spin.
    skips: u32,
    /// How many to skip after the next spin that fails.
    penalty: u32,
}

impl Spinner {
    const LIMIT: Duration = Duration::from_micros(100);
    const MAX_PENALTY: u32 = 255;

    /// Called when nothing has arrived. Returns whether to try again without sleeping.
    pub fn spin(&mut self) -> bool {
        if self.asleep {
            return false;
        }
        if self.skips > 0 {
            (self.skips, self.asleep) = (self.skips - 1, true);
            return false;
        }
        let since = *self.since.get_or_insert_with(Instant::now);
        // The peer may be waiting for this very CPU.
        thread::yield_now();
        if since.elapsed() > Self::LIMIT {
            (self.skips, self.asleep) = (self.penalty, true);
            self.penalty = (self.penalty * 2 + 1).min(Self::MAX_PENALTY);
        }
        true
    }

    /// Called when something has arrived.
    pub fn arrived(&mut self) {
        if self.since.take().is_some() && !self.asleep {
            self.penalty /= 2;
        }
        self.asleep = false;
    }
}
