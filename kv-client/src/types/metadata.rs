//! A key without its value.

use std::time::Duration;

use layouts::{Moment, Version};

/// What is known of a key without reading its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Metadata {
    pub(crate) version: Version,
    pub(crate) bytes: u32,
    pub(crate) expiry: Moment,
    /// When it was looked up, unless it never expires.
    pub(crate) seen: Moment,
}

impl Metadata {
    pub(crate) fn new(
        version: Version,
        bytes: usize,
        expiry: Moment,
        now: impl FnOnce() -> Moment,
    ) -> Self {
        let seen = if expiry == Moment::NEVER { expiry } else { now() };
        Self { version, bytes: bytes as u32, expiry, seen }
    }

    /// The version of the write that stored the value.
    pub fn version(&self) -> Version {
        self.version
    }

    /// The length of the value.
    pub fn value_len(&self) -> usize {
        self.bytes as usize
    }

    /// The time that the key had left to live, unless it lives for ever.
    pub fn ttl(&self) -> Option<Duration> {
        (self.expiry != Moment::NEVER).then(|| self.seen.until(self.expiry))
    }
}
