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
        let (most, dice) = (self.next, random());
        self.next = self.longest.min(2 * most);
        most.mul_f64(0.5 + 0.5 * dice as f64 / u64::MAX as f64)
    }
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
