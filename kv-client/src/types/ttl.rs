//! When the record that a call writes expires.

use std::time::Duration;

use layouts::Moment;

/// A call's time to live.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ttl {
    /// None was given. The record never expires, except that an increment keeps the key's expiry.
    Unset,
    /// This many microseconds after the write. A time that the clock cannot hold is never.
    After(u64),
    /// At this time on the node's clock, for a copy of a record that has an expiry already.
    At(Moment),
}

impl Ttl {
    #[inline]
    pub(crate) fn new(ttl: Option<Duration>) -> Self {
        let micros = |ttl: Duration| ttl.as_nanos().div_ceil(1000).try_into().unwrap_or(u64::MAX);
        ttl.map_or(Self::Unset, |ttl| Self::After(micros(ttl)))
    }

    /// The expiry of a record that is written now.
    #[inline(always)]
    pub(crate) fn expiry(self, now: impl FnOnce() -> Moment) -> Moment {
        match self {
            Self::Unset => Moment::NEVER,
            Self::After(micros) => now().after(micros),
            Self::At(expiry) => expiry,
        }
    }
}
