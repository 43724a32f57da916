//! Pauses between attempts, which grow, and differ from those of every other client.

use std::time::Duration;

use crate::state::random;

pub struct Backoff {
    next: Duration,
    longest: Duration,
}

impl Backoff {
    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { next: first, longest }
    }

    /// Between half and all of a time that doubles.
    pub fn next(&mut self) -> Duration {
        let most = self.next;
        self.next = self.longest.min(2 * most);
        jitter(most, random())
    }
}

/// The pauses of calls that keep losing their CAS. They start at the time that an attempt takes, and so
/// suit any transport and any load.
#[derive(Clone, Copy, Debug, Default)]
pub struct Contention(Duration);

impl Contention {
    const SHORTEST: Duration = Duration::from_micros(20);
    const LONGEST: Duration = Duration::from_millis(200);
    /// No pause takes more than one part in this many of a call's time left. So a call that has
    /// waited long tries more often than those that came later.
    const PARTS: u32 = 16;

    /// The pause after an attempt that took this long. It is between half and all of a time that doubles.
    pub fn pause(&mut self, attempt: Duration, left: Duration, dice: u64) -> Duration {
        self.0 = (2 * self.0).max(attempt).clamp(Self::SHORTEST, Self::LONGEST);
        jitter(self.0.min(left / Self::PARTS), dice)
    }

    /// For an attempt that has won.
    pub fn relax(&mut self) {
        self.0 /= 4;
    }
}

fn jitter(most: Duration, dice: u64) -> Duration {
    most.mul_f64(0.5 + 0.5 * dice as f64 / u64::MAX as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_grow_to_their_limit_and_no_two_clients_share_them() {
        let pauses = || {
            let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(4));
            [(); 4].map(|()| backoff.next().as_secs_f64())
        };
        assert!(
            pauses()
                .into_iter()
                .zip([1.0, 2.0, 4.0, 4.0])
                .all(|(it, most)| (most / 2.0..=most).contains(&it))
        );
        assert_ne!(pauses(), pauses());
    }
}
