//! The requests for segments that wait, the next version, and the count of recalls.

use std::time::Duration;

use layouts::{ClientId, control::SegmentRequest};

/// The free segments that one cleaner may need: one for records and one for pages.
pub const SEGMENTS_PER_CLEANER: usize = 2;
/// A large value is granted its segments only if these are left for records and pages.
pub const LEFT_BY_WHOLE: usize = 1;

/// A request that has no answer yet.
#[derive(Clone, Copy, Debug)]
pub struct Waiting {
    pub client: ClientId,
    pub request: SegmentRequest,
    /// For a large value: its version, and how many segments it needs.
    pub whole: Option<(u64, usize)>,
    /// Only a recall with a higher number than this can justify refusing the request.
    pub recalls_before: u64,
}

#[derive(Debug, Default)]
pub struct Allocator {
    pub waiting: Vec<Waiting>,
    pub next_version: u64,
    pub recalls_started: u64,
    pub recalls_done: u64,
    /// Recalls up to this number can justify no refusal. See [`Self::outdate_recalls`].
    recalls_outdated: u64,
    pub next_recall: Duration,
    /// In a store that evicts, the count of seals at which to recall next.
    pub next_idle_recall: u64,
}

impl Allocator {
    pub fn new(first_version: u64) -> Self {
        Self { next_version: first_version, ..Self::default() }
    }

    /// How many segments the next large value waits for.
    pub fn whole_segments_needed(&self) -> usize {
        self.waiting.iter().find_map(|it| it.whole).map_or(0, |(_, count)| count + LEFT_BY_WHOLE)
    }

    pub fn forget(&mut self, client: ClientId) {
        self.waiting.retain(|waiting| waiting.client != client);
    }

    /// A fence or the end of a job may have left room or garbage that earlier recalls did not see, so
    /// those recalls no longer prove that the store is full.
    pub fn outdate_recalls(&mut self) {
        self.recalls_outdated = self.recalls_started;
    }

    pub fn waiting_clients(&self) -> impl Iterator<Item = ClientId> {
        self.waiting.iter().map(|waiting| waiting.client)
    }

    pub fn has_tried_recall(&self, waiting: &Waiting) -> bool {
        self.recalls_done > waiting.recalls_before.max(self.recalls_outdated)
    }
}
