//! The node's clock, and a summary of when a segment's records expire.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A time on the node's clock, in microseconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Moment(pub u64);

impl Moment {
    /// The expiry of a key that has none.
    pub const NEVER: Self = Self(u64::MAX);

    /// This many microseconds later, or never.
    #[inline]
    pub fn after(self, micros: u64) -> Self {
        Self(self.0.saturating_add(micros))
    }

    /// The time from this until a later one, or zero.
    pub fn until(self, later: Self) -> Duration {
        Duration::from_micros(later.0.saturating_sub(self.0))
    }
}

/// By which times, how many bytes of some records will have expired. It errs on the late side.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Expiries(pub Vec<(Moment, u32)>);

impl Expiries {
    /// The most entries that there are.
    pub const MOST: usize = 32;

    /// Counts a record. Times to live that differ by under an eighth share an entry.
    pub fn add(&mut self, expiry: Moment, bytes: u32, now: Moment) {
        let class = |at: Moment| {
            let left = at.0.saturating_sub(now.0) | 8;
            (left.ilog2(), left >> (left.ilog2() - 3))
        };
        let (own, is_full) = (class(expiry), self.0.len() >= Self::MOST);
        let similar = self.0.iter().rposition(|&(at, _)| class(at) == own);
        let nearest = || (0..self.0.len()).min_by_key(|&it| self.0[it].0.0.abs_diff(expiry.0));
        match similar.or_else(|| is_full.then(nearest)?).map(|index| &mut self.0[index]) {
            Some(entry) => *entry = (entry.0.max(expiry), entry.1.saturating_add(bytes)),
            None => self.0.push((expiry, bytes)),
        }
    }

    /// The same in at most `count` entries, in order. Under one part in `count` is ever late.
    pub(crate) fn merged(&self, count: usize) -> Vec<(Moment, u32)> {
        let mut all = self.0.clone();
        all.sort_unstable();
        if all.len() > count {
            let share = all.iter().map(|it| u64::from(it.1)).sum::<u64>() / count as u64;
            all.dedup_by(|next, last| {
                let has_room = u64::from(last.1) <= share;
                if has_room {
                    *last = (next.0, last.1.saturating_add(next.1));
                }
                has_room
            });
        }
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_summary_is_small_counts_every_byte_and_is_never_early() {
        let (mut expiries, mut rng) = (Expiries::default(), fastrand::Rng::with_seed(1));
        let times: Vec<_> = (0..5000).map(|now| now + (rng.u64(..) >> rng.u32(20..64))).collect();
        (0..).zip(&times).for_each(|(now, &at)| expiries.add(Moment(at), 1, Moment(now)));
        assert!(expiries.0.len() <= Expiries::MOST);
        let by = |time| expiries.0.iter().filter(|it| it.0.0 <= time).map(|it| it.1).sum::<u32>();
        assert_eq!(by(u64::MAX), 5000);
        for &time in &times {
            assert!(by(time) as usize <= times.iter().filter(|&&it| it <= time).count());
        }
    }

    #[test]
    fn merging_keeps_every_byte_and_does_not_hold_much_up_for_little() {
        let mut timers: Vec<_> = (2..30).map(|at| (Moment(at), 100)).collect();
        assert_eq!(
            Expiries(timers.clone()).merged(6).iter().map(|it| it.1).collect::<Vec<_>>(),
            [500, 500, 500, 500, 500, 300]
        );
        timers.push((Moment(1), 90_000));
        assert_eq!(Expiries(timers).merged(6), [(Moment(1), 90_000), (Moment(29), 2800)]);
    }

    #[test]
    fn short_and_long_lives_are_kept_apart() {
        let mut expiries = Expiries::default();
        for now in 0..100 {
            expiries.add(Moment(now + 1_000_000), 1, Moment(now));
            expiries.add(Moment(now + 1_300_000), 2, Moment(now));
        }
        assert_eq!(expiries.0, [(Moment(1_000_099), 100), (Moment(1_300_099), 200)]);
    }
}
