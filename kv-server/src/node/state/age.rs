//! The order in which a store evicts. Its time is counted in what is written, and not in seconds.

use layouts::{Geometry, references::Tick};

/// What eviction has kept lives this much longer than what is fresh. More suits skewed keys, and
/// less suits prefix caches that have room for most of a conversation's pauses.
const KEPT_LIFE: f64 = 1.5;
/// Data is young until this share of the store has been written after it.
const YOUTH: f64 = 1.0 / 6.0;
/// The clock counts in units of so many bytes.
const UNIT_BYTES: u64 = 16;

/// How much new data a store has been given.
#[derive(Clone, Copy, Debug)]
pub struct WriteClock {
    pub now: u64,
    /// How far it moves while as much is written as the store holds.
    turn: u64,
}

impl WriteClock {
    pub fn new(geometry: &Geometry) -> Self {
        Self {
            now: 0,
            turn: u64::from(geometry.segments()) * u64::from(geometry.segment_bytes()) / UNIT_BYTES,
        }
    }

    /// Counts new bytes, which may be none. Returns a time that is later than all before.
    pub fn advance(&mut self, bytes: u64) -> u64 {
        self.now += 1 + bytes / UNIT_BYTES;
        self.now
    }

    /// The share of the store that has been written since a time.
    pub fn since(&self, time: u64) -> f64 {
        (self.now - time) as f64 / self.turn as f64
    }

    pub fn tick(&self) -> Tick {
        Tick((self.now / self.turn.div_ceil(Tick::PER_STORE) % u64::from(Tick::CYCLE)) as u8)
    }
}

/// Which data is looked at first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// What is old, then what has been kept lately, and last what is new.
    OldFirst,
    /// What was kept some time ago, because all that was old lately has turned out to be in use.
    KeptFirst,
    /// Even what has only just been kept, and so has had no time to be read again.
    KeptAtOnce,
}

/// The greatest is evicted first.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub struct Claim {
    rank: u8,
    age: f64,
}

impl Claim {
    /// The least that may share a job with this. New data goes only when nothing else is left.
    pub fn floor(self) -> Self {
        Self { rank: self.rank.min(1), age: 0.0 }
    }

    pub fn max(self, other: Self) -> Self {
        if other > self { other } else { self }
    }
}

/// How long some data has been waiting for eviction.
#[derive(Clone, Copy, Debug, Default)]
pub struct Age {
    pub sealed_at: u64,
    pub was_kept: bool,
}

impl Age {
    pub fn claim(self, clock: &WriteClock, order: Order) -> Claim {
        let age = clock.since(self.sealed_at);
        let rank = match (self.was_kept, age < YOUTH) {
            (true, _) if order == Order::KeptAtOnce => 3,
            (true, false) if order == Order::KeptFirst => 3,
            (_, false) => 2,
            (was_kept, true) => was_kept.into(),
        };
        Claim { rank, age: age / if self.was_kept { KEPT_LIFE } else { 1.0 } }
    }
}
