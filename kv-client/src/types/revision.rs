//! What a conditional write compares when a key's expiry counts too.

use fabric::hooks::{Mistake, planted};
use layouts::{Moment, Version};

/// Names a key's value together with its expiry. Unlike a [`Version`], it changes with `expire`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(hidden)]
pub struct Revision(u64);

impl Revision {
    /// The mix is a bijection, so two expiries under one version always differ. Two versions agree by a
    /// chance of one in 2^64. One word keeps a `Call` as small as it is with a version.
    pub(crate) fn of(version: Version, expiry: Moment) -> Self {
        let expiry = if planted(Mistake::IgnoreNewExpiry) { Moment::NEVER } else { expiry };
        let mix = |it: u64| (it ^ it >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Self(u64::from(version) ^ mix(mix(expiry.0)))
    }
}

/// What is done to a key that is still at a [`Revision`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Edit {
    Store,
    /// Only its expiry changes.
    Renew,
    Delete,
}
