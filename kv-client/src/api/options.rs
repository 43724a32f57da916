//! A client's settings.

use std::time::Duration;

use fabric::Transport;

/// The settings of a [`Client`](crate::Client). The defaults suit most uses.
#[derive(Clone, Debug)]
pub struct Options {
    pub(crate) transport: Option<Transport>,
    pub(crate) timeout: Duration,
    pub(crate) lanes: usize,
    pub(crate) cache_bytes: usize,
    pub(crate) as_card: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            transport: None,
            timeout: Self::DEFAULT_TIMEOUT,
            lanes: 1,
            cache_bytes: 64 << 20,
            as_card: false,
        }
    }
}

impl Options {
    /// The deadline of a call unless another is set.
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);

    /// Uses this transport and no other. With `None`, the default, it takes the best that works.
    pub fn transport(mut self, transport: impl Into<Option<Transport>>) -> Self {
        self.transport = transport.into();
        self
    }

    /// The deadline of connecting and of each call. In a batch it starts again after each 64 calls,
    /// and after each value of 128 KiB or more. Keep it above the node's lease, for which a stalled
    /// client can hold memory back.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Opens this many lanes at once, from 1 to 250. More are opened, up to 64, as threads contend.
    pub fn lanes(mut self, lanes: usize) -> Self {
        self.lanes = lanes.clamp(1, 250);
        self
    }

    /// Bounds the address cache, which takes 32 bytes a key and saves round trips on `rdma` and
    /// `tcp`. The default is 64 MiB, touched only as it fills. Zero turns it off.
    pub fn cache_bytes(mut self, bytes: usize) -> Self {
        self.cache_bytes = bytes;
        self
    }

    /// For measuring the client's own time: drives an `shm` lane as it would a card's, with the
    /// address cache and with every verb in a batch.
    #[doc(hidden)]
    pub fn like_a_card(mut self, as_card: bool) -> Self {
        self.as_card = as_card;
        self
    }
}
