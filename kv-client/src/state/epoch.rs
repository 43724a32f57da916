//! Epoch-based reclamation of the node's segments (I4), as one session sees it.
//!
//! The hazard: a lane reads an address from the index and stalls, the segment at that address is
//! cleaned and reused, and the lane's late CAS or READ meets another key's data.
//!
//! The remedy: the node numbers its retirements of segments, and that number is the **epoch**. A lane
//! stores the current epoch in its [`EpochSlot`] before it takes any address, and clears the slot
//! when its last verb has completed. The session acknowledges no epoch beyond its oldest slot, and
//! the node reuses a segment only when every session has acknowledged it or has been fenced.

use std::sync::atomic::{AtomicU64, Ordering};

use layouts::{Epoch, SegmentId};

/// What an [`EpochSlot`] holds while its lane is not pinned.
const UNPINNED: u64 = u64::MAX;

/// The latest retirement that a session has heard of, and each segment's generation, which is the
/// epoch that last retired it.
#[derive(Debug)]
pub struct Epochs {
    current: AtomicU64,
    generations: Box<[AtomicU64]>,
}

impl Epochs {
    pub fn new(current: Epoch, generations: impl Iterator<Item = Epoch>) -> Self {
        Self { current: current.0.into(), generations: generations.map(|it| it.0.into()).collect() }
    }

    #[inline]
    pub fn current(&self) -> Epoch {
        Epoch(self.current.load(Ordering::SeqCst))
    }

    #[inline]
    pub fn generation(&self, segment: SegmentId) -> Epoch {
        Epoch(self.generations[segment.index()].load(Ordering::Relaxed))
    }

    /// Gives a segment a new generation. Says whether there is such a segment.
    pub fn retire(&self, segment: SegmentId, epoch: Epoch) -> bool {
        let generation = self.generations.get(segment.index());
        generation.inspect(|it| it.store(epoch.0, Ordering::Relaxed)).is_some()
    }

    /// Publishes an epoch, after all of its generations. Says whether it is later than the last.
    pub fn advance(&self, epoch: Epoch) -> bool {
        self.current.swap(epoch.0, Ordering::SeqCst) < epoch.0
    }
}

/// What one lane publishes, so that the session can answer the node for it.
#[derive(Debug)]
#[repr(align(128))]
pub struct EpochSlot {
    pinned_at: AtomicU64,
    recalls_obeyed: AtomicU64,
}

impl EpochSlot {
    pub fn new(recalls_obeyed: u64) -> Self {
        Self { pinned_at: UNPINNED.into(), recalls_obeyed: recalls_obeyed.into() }
    }

    /// The caller must then check that the epoch is still current. The session advances the epoch
    /// and then reads the slots, and all four accesses are `SeqCst`, so either the lane sees the
    /// new epoch or the session sees the pin.
    #[inline]
    pub fn pin(&self, epoch: Epoch) {
        self.pinned_at.store(epoch.0, Ordering::SeqCst);
    }

    #[inline]
    pub fn unpin(&self) {
        self.pinned_at.store(UNPINNED, Ordering::Release);
    }

    /// The epoch at which the lane's pinned section began, if it is in one.
    #[inline]
    pub fn pinned_at(&self) -> Option<Epoch> {
        Some(Epoch(self.pinned_at.load(Ordering::SeqCst))).filter(|it| it.0 != UNPINNED)
    }

    /// How many of the node's recalls the lane has given its segments back for.
    pub fn recalls_obeyed(&self) -> u64 {
        self.recalls_obeyed.load(Ordering::Acquire)
    }

    pub fn set_recalls_obeyed(&self, count: u64) {
        self.recalls_obeyed.store(count, Ordering::Release);
    }
}
