//! The node's time, as a client knows it.
//!
//! Each message with the time took a while to come, so the estimate is a little behind. The best
//! sample is kept, and is marked down as fast as two clocks can drift apart.

use std::{
    fmt,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use layouts::Moment;

/// Clocks differ by no more than one part in this many.
const DRIFT: u64 = 4096;

/// Reads a steady clock of the client's, in microseconds from any start.
pub type Ticks = Box<dyn Fn() -> u64 + Send + Sync>;

pub struct Clock {
    ticks: Ticks,
    /// The node's time less the ticks.
    offset: AtomicU64,
    sampled_at: AtomicU64,
}

impl Clock {
    pub fn new(ticks: Ticks, now: Moment) -> Self {
        let at = ticks();
        Self { ticks, offset: now.0.wrapping_sub(at).into(), sampled_at: at.into() }
    }

    pub fn now(&self) -> Moment {
        Moment((self.ticks)().wrapping_add(self.offset.load(Relaxed)))
    }

    /// Takes a time that the node sent. Only one thread at a time may.
    pub fn correct(&self, sample: Moment) {
        let at = (self.ticks)();
        let drift = (at - self.sampled_at.swap(at, Relaxed)) / DRIFT;
        let own = at.wrapping_add(self.offset.load(Relaxed)).saturating_sub(drift);
        self.offset.store(own.max(sample.0).wrapping_sub(at), Relaxed);
    }
}

impl fmt::Debug for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.now().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn it_follows_the_node_whatever_its_own_start_and_rate_and_ignores_a_late_sample() {
        for (start, rate) in [(0, 10_000), (1 << 60, 10_002), (77, 9_998)] {
            let own = Arc::new(AtomicU64::new(start));
            let reader = own.clone();
            let clock = Clock::new(Box::new(move || reader.load(Relaxed)), Moment(1_000_000));
            for second in 2..10_000 {
                own.fetch_add(100 * rate, Relaxed);
                let delay = if second % 100 == 0 { 900_000 } else { 0 };
                clock.correct(Moment(second * 1_000_000 - delay));
                assert!(
                    (0..500).contains(&(second * 1_000_000 - clock.now().0)),
                    "{rate} {second}"
                );
            }
        }
    }
}
