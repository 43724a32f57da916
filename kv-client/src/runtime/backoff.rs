//! Pauses between attempts, which grow, and differ from those of every other client.

use std::time::Duration;

use crate::state::random;

#[derive(Debug)]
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

/// The pauses of a client's calls that lose their CAS. They start at a few times what an attempt takes,
/// and so suit any transport and any load.
///
/// They carry over from call to call. If each call began with short ones, every winner would soon be
/// back to collide with the rest.
#[derive(Clone, Copy, Debug, Default)]
pub struct Contention {
    span: Duration,
    /// When it last gave a pause, as a time since any fixed moment.
    last: Duration,
}

/// An attempt that has lost.
#[derive(Clone, Copy, Debug)]
pub struct Loss {
    /// Whether it came after a pause.
    pub was_retry: bool,
    /// How long it took.
    pub took: Duration,
    /// How long its call has left.
    pub left: Duration,
}

impl Contention {
    const SHORTEST: Duration = Duration::from_micros(20);
    const LONGEST: Duration = Duration::from_secs(2);

    /// The pause after a loss. It is between half and all of a span, which doubles with each retry that
    /// loses, and is forgotten once the losses have stopped.
    pub fn pause(&mut self, Loss { was_retry, took, left }: Loss, now: Duration) -> Duration {
        if now.saturating_sub(std::mem::replace(&mut self.last, now)) > 8 * self.span {
            self.span = Duration::ZERO;
        }
        let span = self.span * (1 + u32::from(was_retry));
        self.span = span.max(took.saturating_mul(4)).clamp(Self::SHORTEST, Self::LONGEST);
        if left <= took.saturating_mul(2) {
            // An attempt that the deadline cut short would leave the write in doubt.
            return left;
        }
        // A call that has waited long tries more often than those that came later. But slow attempts
        // show an overloaded node, which more of them would only slow further.
        let most = (left / 16).max(took.saturating_mul(128).min(left / 3));
        // No two clients agree on the time to the nanosecond.
        let dice = u64::from(now.subsec_nanos()).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        jitter(self.span.min(most), dice)
    }

    /// For a retry that has won.
    pub fn relax(&mut self) {
        self.span = self.span * 2 / 3;
    }
}

fn jitter(most: Duration, dice: u64) -> Duration {
    most.mul_f64(0.5 + 0.5 * dice as f64 / u64::MAX as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn contention_carries_over_from_call_to_call_until_the_losses_stop() {
        let (millis, mut contention) = (Duration::from_millis, Contention::default());
        let loss = |was_retry| Loss { was_retry, took: millis(1), left: millis(5000) };
        let pauses = [false, true, true, false].map(|it| contention.pause(loss(it), millis(1)));
        assert!(
            pauses
                .iter()
                .zip([4, 8, 16, 16])
                .all(|(it, most)| (millis(most / 2)..=millis(most)).contains(it))
        );
        assert!(contention.pause(loss(false), millis(1000)) <= millis(4));
    }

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
