//! The fence of an `shm` lane, in steps between which either side may stall.
//!
//! The client publishes and then looks for the flag; the node sets the flag and then looks at what
//! is published. All four accesses are `SeqCst`, so one of the two sees the other: either the
//! batch changes nothing, or the node knows every segment that it may still change or name.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use layouts::{
    Address, Geometry, SegmentId,
    lane::{Mark, MarkWords},
};

use crate::{Region, Verb};

/// One lane's marks in a region.
///
/// For a batch that changes the region, the client calls [`publish`](Self::publish), then
/// [`is_revoked`](Self::is_revoked), carries out the verbs that were covered, and repeats that for
/// the rest. Then it calls [`clear`](Self::clear). After any batch it calls `is_revoked` again.
#[derive(Clone, Debug)]
pub struct Marks {
    region: Arc<Region>,
    /// Where the words are. They all lie in the region.
    address: Address,
    geometry: Geometry,
}

impl Marks {
    /// A compare-and-swap needs a mark for its target and for each of its words.
    const MOST_FOR_A_VERB: usize = 3;

    /// The marks of a lane, if the region has that lane.
    pub fn new(region: Arc<Region>, geometry: Geometry, lane: u32) -> Option<Self> {
        let address = geometry.lane_marks(lane)?;
        region.words::<{ MarkWords::ALL }>(address).ok()?;
        Some(Self { region, address, geometry })
    }

    /// Client: publishes the segments that the first of these verbs change or name, in place of
    /// any published before. Returns how many verbs that covers: at least one, if there is any.
    #[inline]
    pub fn publish(&self, verbs: &[Verb]) -> usize {
        let words = self.words();
        let (mut count, mut covered, mut latest) = (0, 0, None);
        for verb in verbs {
            if count + Self::MOST_FOR_A_VERB > MarkWords::CAPACITY {
                break;
            }
            let mut add = |mark: Option<Mark>| {
                if let Some(new) = mark.filter(|_| mark != latest) {
                    // A node that sees this in place of an earlier mark sees that batch's changes.
                    words[MarkWords::FIRST + count].store(new.0, Ordering::Release);
                    (count, latest) = (count + 1, mark);
                }
            };
            match *verb {
                Verb::Read { .. } => {}
                Verb::Write { address, span } => add(self.mark_range(address, span.bytes)),
                Verb::Cas { address, expected, new, .. } => {
                    for address in [address, Address::in_word(expected), Address::in_word(new)] {
                        add(self.geometry.segment_of(address).map(|one| Mark::new(one, one)));
                    }
                }
            }
            covered += 1;
        }
        words[MarkWords::COUNT].store(count as u64, Ordering::SeqCst);
        covered
    }

    /// Client: whether the node has revoked the lane.
    #[inline]
    pub fn is_revoked(&self) -> bool {
        self.words()[MarkWords::REVOKED].load(Ordering::SeqCst) != 0
    }

    /// Client: says that the batch has made every change that it will.
    #[inline]
    pub fn clear(&self) {
        self.words()[MarkWords::COUNT].store(0, Ordering::Release);
    }

    /// Node: revokes the lane, and returns in order the segments that a batch under way may still
    /// change or name. They stay pinned until the marks are clear or their holder has ended.
    pub fn revoke(&self) -> Vec<SegmentId> {
        let words = self.words();
        words[MarkWords::REVOKED].store(1, Ordering::SeqCst);
        let count = words[MarkWords::COUNT].load(Ordering::SeqCst).min(MarkWords::CAPACITY as u64);
        let mut runs: Vec<_> = words[MarkWords::FIRST..][..count as usize]
            .iter()
            .map(|word| Mark(word.load(Ordering::Acquire)).segments())
            .collect();
        runs.sort_unstable_by_key(|run| *run.start());
        let mut pinned = Vec::new();
        for run in runs {
            let unseen = pinned.last().map_or(0, |last: &SegmentId| last.0 + 1);
            let last = (*run.end()).min(self.geometry.segments() - 1);
            pinned.extend((unseen.max(*run.start())..=last).map(SegmentId));
        }
        pinned
    }

    /// Node: whether nothing is published. Once that is seen of a revoked lane, it changes nothing
    /// more.
    pub fn is_clear(&self) -> bool {
        self.words()[MarkWords::COUNT].load(Ordering::SeqCst) == 0
    }

    /// Node: readies the marks for another lane. Their last holder must have let go for good, or
    /// it would wake to find itself no longer revoked.
    pub fn reset(&self) {
        self.clear();
        self.words()[MarkWords::REVOKED].store(0, Ordering::SeqCst);
    }

    /// The region that they are in.
    #[inline]
    pub fn region(&self) -> &Region {
        &self.region
    }

    /// The segments that a range overlaps.
    #[inline]
    fn mark_range(&self, address: Address, bytes: u32) -> Option<Mark> {
        let geometry = &self.geometry;
        let log = geometry.segment_start(SegmentId(0)).0;
        let log_end = geometry.segment_start(SegmentId(geometry.segments())).0;
        let end = address.0.saturating_add(bytes.into()).min(log_end);
        let first = geometry.segment_of(Address(address.0.max(log)))?;
        Some(Mark::new(first, geometry.segment_of(Address(end.checked_sub(1)?))?))
    }

    #[inline(always)]
    fn words(&self) -> &[AtomicU64; MarkWords::ALL] {
        // SAFETY: `new` had the region vouch for these words, and `self` keeps it mapped.
        unsafe { &*self.region.as_ptr().add(self.address.0 as usize).cast() }
    }
}
