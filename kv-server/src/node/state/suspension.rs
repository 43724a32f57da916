//! Whether a client is suspended, and how long the node waits for it before that.

use std::time::Duration;

use layouts::Epoch;

/// The stages of a suspension, in order. The client has been told in all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Its verbs may still run, so it still owes what it owed. It may already have asked to resume.
    Ordered {
        has_answered: bool,
    },
    InForce,
    /// Its verbs are about to be taken again.
    Lifting,
}

#[derive(Clone, Copy, Debug)]
pub struct Suspension {
    pub stage: Stage,
    pub began: Duration,
    /// The latest retirement that the client has been told of.
    pub epoch: Epoch,
    /// Whether the garbage that the client cannot report has been counted as lost.
    pub is_counted: bool,
}

/// A suspension costs a client its segments and the call in hand. One that is slow and not stopped
/// might never finish a call, so the node waits twice as long for it after each suspension that it
/// answered soon, and said that a call was set back.
#[derive(Clone, Copy, Debug, Default)]
pub struct Patience {
    doublings: u32,
    /// When the doublings lapse.
    until: Duration,
}

impl Patience {
    /// An answer within this many times the patience shows that the client was running.
    const SOON: u32 = 4;
    const MOST_DOUBLINGS: u32 = 4;

    /// How long to wait for a client, given that for one which has never been suspended.
    pub fn at(self, now: Duration, least: Duration) -> Duration {
        least * (1 << if now < self.until { self.doublings } else { 0 })
    }

    /// Notes the answer to a suspension. What it learns lasts for a lease.
    pub fn learn(&mut self, began: Duration, now: Duration, least: Duration, lease: Duration) {
        let was_running = now - began < Self::SOON * self.at(began, least);
        let before = if began < self.until { self.doublings } else { 0 };
        let doublings = if was_running { Self::MOST_DOUBLINGS.min(before + 1) } else { 0 };
        *self = Self { doublings, until: now + lease };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patience_doubles_for_a_slow_client_and_not_for_a_stopped_one() {
        let [least, lease] = [30, 2000].map(Duration::from_millis);
        let (mut patience, mut now) = (Patience::default(), Duration::ZERO);
        let waits = [1, 1, 1, 1, 1, 1950, 1].map(|answer| {
            let began = now;
            now += Duration::from_millis(answer);
            patience.learn(began, now, least, lease);
            patience.at(now, least).as_millis()
        });
        assert_eq!(waits, [60, 120, 240, 480, 480, 30, 60]);
        assert_eq!(patience.at(now + lease, least), least);
    }
}
