//! One segment that is divided into blocks. Each block is free, lent, used, or being retired.
//!
//! ```text
//! free <──> lent ──> used ──> retired ──> free
//! ```

use std::time::Duration;

use layouts::{BlockSet, Moment};

use crate::node::state::age::{Age, WriteClock};

/// Blocks that were written within this share of the store's size count as equally old.
const COHORT_SPAN: f64 = 1.0 / 128.0;

#[derive(Debug, Default)]
pub struct Divided {
    pub free: BlockSet,
    pub lent: BlockSet,
    /// Their writes have ended, and a slot may name them.
    pub used: BlockSet,
    /// Lent blocks that another client has already reported as dead.
    pub died_early: BlockSet,
    /// Lent or used blocks that may have died unreported, or expired.
    pub doubted: BlockSet,
    /// The used blocks that no job is evicting, in groups of one age.
    pub cohorts: Vec<(Age, BlockSet)>,
    /// When the first of its values expires, and the earliest time at which that is to be looked into.
    pub expiry: Option<Moment>,
    pub quiet_until: Moment,
    /// Whether it is being evacuated, so that its free blocks are not lent.
    pub is_draining: bool,
    /// After an evacuation has failed, when another may be tried.
    pub rests_until: Duration,
}

impl Divided {
    /// The free blocks that may be lent.
    pub fn holes(&self) -> BlockSet {
        if self.is_draining { BlockSet::NONE } else { self.free }
    }

    pub fn suspects(&self) -> BlockSet {
        self.doubted & self.used
    }

    pub fn timer(&self) -> Option<Moment> {
        self.expiry.map(|it| it.max(self.quiet_until))
    }

    pub fn note_expiry(&mut self, expiry: Moment) {
        self.expiry =
            self.expiry.into_iter().chain((expiry != Moment::NEVER).then_some(expiry)).min();
    }

    /// The time of its oldest cohort that eviction has kept, or has not.
    pub fn oldest(&self, was_kept: bool) -> Option<u64> {
        self.cohorts.iter().filter(|it| it.0.was_kept == was_kept).map(|it| it.0.sealed_at).min()
    }

    pub fn add_to_cohort(&mut self, set: BlockSet, age: Age, clock: &WriteClock) {
        let is_near =
            |it: Age| (clock.since(it.sealed_at) - clock.since(age.sealed_at)).abs() < COHORT_SPAN;
        match self.cohorts.iter_mut().find(|it| it.0.was_kept == age.was_kept && is_near(it.0)) {
            Some((_, all)) => *all = *all | set,
            None => self.cohorts.extend((!set.is_empty()).then_some((age, set))),
        }
    }

    /// Takes some blocks out of use. They are free only after a retirement.
    pub fn remove(&mut self, set: BlockSet) {
        (self.used, self.doubted) = (self.used - set, self.doubted - set);
        self.cohorts.retain_mut(|(_, all)| {
            *all = *all - set;
            !all.is_empty()
        });
        self.expiry.take_if(|_| self.used.is_empty());
    }
}
