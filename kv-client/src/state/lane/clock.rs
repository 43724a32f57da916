//! The node's time, read at most once in a pinned section.

use std::sync::Arc;

use layouts::Moment;

use crate::state::session::Session;

#[derive(Debug)]
pub struct SectionClock {
    session: Arc<Session>,
    /// [`Moment::NEVER`] until the section needs the time. Most never do.
    now: Moment,
}

impl SectionClock {
    pub fn new(session: Arc<Session>) -> Self {
        Self { session, now: Moment::NEVER }
    }

    /// Starts a section.
    #[inline]
    pub fn reset(&mut self) {
        self.now = Moment::NEVER;
    }

    /// The node's time at some moment of this section.
    pub fn now(&mut self) -> Moment {
        if self.now == Moment::NEVER {
            self.now = self.session.clock.now();
        }
        self.now
    }

    #[inline(always)]
    pub fn has_passed(&mut self, expiry: Moment) -> bool {
        expiry != Moment::NEVER && expiry <= self.now()
    }
}
