//! Hazard pointers: the segments that one `shm` lane may still change after it is fenced (I5).
//!
//! The node cannot take a mapping away from a client. A lane that stalls between the check of its
//! revoked flag and its next store could therefore wake up and change a segment that the node has
//! reused. To prevent that, the lane publishes the segments of its next few changes, and the node
//! neither seals nor reuses a published segment.
//!
//! The lane stores its pointers and then loads the flag; the node stores the flag and then loads the
//! pointers. All four accesses are `SeqCst`, so at least one side sees the other's store. Either
//! the lane changes nothing, or the node knows every segment that the lane may change or point to.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use layouts::{
    Address, Geometry, SegmentId,
    lane::{HazardPointer, HazardWords},
};

use crate::{Region, Verb};

/// The values of the revoked flag other than zero.
const FENCED: u64 = 1;
const SUSPENDED: u64 = 2;

/// One lane's hazard pointers in a region.
///
/// For a batch that changes the region, the client calls [`publish`](Self::publish), then
/// [`is_revoked`](Self::is_revoked), carries out the verbs that were covered, and repeats that for
/// the rest. Then it calls [`clear`](Self::clear). After any batch it calls `is_revoked` again.
#[derive(Clone, Debug)]
pub struct HazardPointers {
    region: Arc<Region>,
    /// Where the words are. They all lie in the region.
    address: Address,
    geometry: Geometry,
}

impl HazardPointers {
    /// A compare-and-swap needs one pointer for its target, and one for each of its two words: if
    /// the segment that a word points to were reused, a late CAS could match another record's word,
    /// or make a slot point to reused memory.
    const MOST_FOR_A_VERB: usize = 3;

    /// The hazard pointers of a lane, if the region has that lane.
    pub fn new(region: Arc<Region>, geometry: Geometry, lane: u32) -> Option<Self> {
        let address = geometry.hazard_pointers(lane)?;
        region.words::<{ HazardWords::ALL }>(address).ok()?;
        Some(Self { region, address, geometry })
    }

    /// Client: publishes the segments that a prefix of `verbs` changes or points to, in place of the
    /// earlier pointers. Returns the length of that prefix, which is zero only if `verbs` is empty.
    #[inline(always)]
    pub fn publish(&self, verbs: &[Verb]) -> usize {
        let words = self.words();
        let (mut count, mut covered, mut latest) = (0, 0, None);
        for verb in verbs {
            if count + Self::MOST_FOR_A_VERB > HazardWords::CAPACITY {
                break;
            }
            let mut add = |pointer: Option<HazardPointer>| {
                if let Some(new) = pointer.filter(|_| pointer != latest) {
                    // The node takes an overwritten pointer as withdrawn. `Release` makes the changes
                    // under that pointer visible to the node first.
                    words[HazardWords::FIRST + count].store(new.0, Ordering::Release);
                    (count, latest) = (count + 1, pointer);
                }
            };
            match *verb {
                Verb::Read { .. } => {}
                Verb::Write { address, span } => add(self.pointer_to_range(address, span.bytes)),
                Verb::Mark { address, .. } => add(self.pointer_to(address)),
                Verb::Cas { address, expected, new, .. } => {
                    // A mark comes just before, so its pointer serves the expected word too.
                    for address in [Address::in_word(expected), address, Address::in_word(new)] {
                        add(self.pointer_to(address));
                    }
                }
            }
            covered += 1;
        }
        words[HazardWords::COUNT].store(count as u64, Ordering::SeqCst);
        covered
    }

    /// Client: whether the node has fenced or suspended the lane.
    #[inline]
    pub fn is_revoked(&self) -> bool {
        let word = &self.words()[HazardWords::REVOKED];
        if self.region.is_writable() {
            return word.load(Ordering::SeqCst) != 0;
        }
        // Only `Relaxed` loads are defined on read-only memory. That is enough: a read-only lane
        // publishes no pointer, and a memory fence orders its READs before this load.
        word.load(Ordering::Relaxed) != 0
    }

    /// Client: whether a lane that was found revoked may go on later.
    pub fn is_suspended(&self) -> bool {
        self.words()[HazardWords::REVOKED].load(Ordering::Relaxed) == SUSPENDED
    }

    /// Client: withdraws the pointers, once the batch has made its last change.
    #[inline]
    pub fn clear(&self) {
        self.words()[HazardWords::COUNT].store(0, Ordering::Release);
    }

    /// Node: revokes the lane, and returns in order the segments that a batch under way may still
    /// change or point to. The node must keep those segments until the pointers are clear, or the
    /// lane's process has ended. A client wrote the words, so their count and ranges are clamped.
    pub fn revoke(&self) -> Vec<SegmentId> {
        self.words()[HazardWords::REVOKED].store(FENCED, Ordering::SeqCst);
        self.published()
    }

    /// Node: like [`Self::revoke`], but only until [`Self::resume`].
    pub fn suspend(&self) -> Vec<SegmentId> {
        self.change_flag(0, SUSPENDED);
        self.published()
    }

    /// Node: ends a suspension. The client must have said that no call of the lane is under way: one
    /// that had loaded from the region during the suspension would find the flag clear.
    pub fn resume(&self) {
        self.change_flag(SUSPENDED, 0);
    }

    /// A lane that is fenced stays so.
    fn change_flag(&self, from: u64, to: u64) {
        let flag = &self.words()[HazardWords::REVOKED];
        _ = flag.compare_exchange(from, to, Ordering::SeqCst, Ordering::SeqCst);
    }

    fn published(&self) -> Vec<SegmentId> {
        let words = self.words();
        let count =
            words[HazardWords::COUNT].load(Ordering::SeqCst).min(HazardWords::CAPACITY as u64);
        let mut runs: Vec<_> = words[HazardWords::FIRST..][..count as usize]
            .iter()
            .map(|word| HazardPointer(word.load(Ordering::Acquire)).segments())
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

    /// Node: whether no pointer is published. A revoked lane that is once seen clear makes no more
    /// changes, because the lane checks the flag after each later `publish`.
    pub fn is_clear(&self) -> bool {
        self.words()[HazardWords::COUNT].load(Ordering::SeqCst) == 0
    }

    /// Node: readies the words for another lane. The earlier lane must be gone for good. If that lane
    /// were only stalled, it would wake to a cleared flag and go on writing after its fence.
    pub fn reset(&self) {
        self.clear();
        self.words()[HazardWords::REVOKED].store(0, Ordering::SeqCst);
    }

    /// The region that holds the pointers.
    #[inline]
    pub fn region(&self) -> &Region {
        &self.region
    }

    #[inline(always)]
    fn pointer_to(&self, address: Address) -> Option<HazardPointer> {
        self.geometry.segment_of(address).map(|one| HazardPointer::new(one, one))
    }

    /// The segments that a range overlaps.
    #[inline]
    fn pointer_to_range(&self, address: Address, bytes: u32) -> Option<HazardPointer> {
        let geometry = &self.geometry;
        let log = geometry.segment_start(SegmentId(0)).0;
        let log_end = geometry.segment_start(SegmentId(geometry.segments())).0;
        let end = address.0.saturating_add(bytes.into()).min(log_end);
        let first = geometry.segment_of(Address(address.0.max(log)))?;
        Some(HazardPointer::new(first, geometry.segment_of(Address(end.checked_sub(1)?))?))
    }

    #[inline(always)]
    fn words(&self) -> &[AtomicU64; HazardWords::ALL] {
        // SAFETY: `new` had the region vouch for these words, and `self` keeps it mapped.
        unsafe { &*self.region.as_ptr().add(self.address.0 as usize).cast() }
    }
}

#[cfg(test)]
mod tests {
    use layouts::{Shape, index::DirectoryWord};

    use super::*;
    use crate::Batch;

    fn hazards() -> (HazardPointers, impl Fn(u32) -> Address) {
        let geometry = Geometry::new(Shape::new(16 << 20, 1)).unwrap();
        let region = Arc::new(Region::private(16 << 20).unwrap());
        assert!(HazardPointers::new(region.clone(), geometry, geometry.shape().lanes).is_none());
        (HazardPointers::new(region, geometry, 3).unwrap(), move |n| {
            geometry.segment_start(SegmentId(n))
        })
    }

    #[test]
    fn a_batch_pins_its_targets_and_what_its_words_name_but_not_what_it_reads() {
        let ((hazards, segment), mut batch) = (hazards(), Batch::default());
        batch.read(segment(1), 8);
        batch.write(Address(segment(21).0 - 8), 16);
        batch.cas(segment(9), segment(4).to_word(), segment(20).to_word() | 0xfff << 48);
        batch.cas(Address(64), 0, DirectoryWord::Split(segment(30)).to_word());
        batch.write(Address(segment(0).0 - 8), 16);
        batch.write(Address(64), 16);
        assert_eq!(hazards.publish(batch.verbs()), 6);
        assert!(!hazards.is_revoked() && !hazards.is_clear());
        assert_eq!(hazards.revoke(), [0, 4, 9, 20, 21, 30].map(SegmentId));
        assert!(hazards.is_revoked());
        hazards.clear();
        assert!(hazards.is_clear() && hazards.is_revoked() && hazards.revoke().is_empty());
        hazards.reset();
        assert!(!hazards.is_revoked());
    }

    #[test]
    fn a_wide_batch_is_published_in_parts_that_each_pin_all_their_segments() {
        let ((hazards, segment), mut batch) = (hazards(), Batch::default());
        for n in 0..70 {
            batch.cas(segment(3 * n), segment(3 * n + 1).to_word(), segment(3 * n + 2).to_word());
        }
        let mut done = 0;
        while done < 70 {
            let end = done + hazards.publish(&batch.verbs()[done as usize..]) as u32;
            assert!(end > done && end - done < 70);
            assert_eq!(hazards.revoke(), (3 * done..3 * end).map(SegmentId).collect::<Vec<_>>());
            done = end;
        }
    }

    #[test]
    fn pointers_full_of_garbage_pin_only_segments_that_exist() {
        let (hazards, _) = hazards();
        hazards.words().iter().for_each(|word| word.store(u64::MAX, Ordering::Relaxed));
        hazards.words()[HazardWords::FIRST].store(u64::MAX << 32 | 5, Ordering::Relaxed);
        let pinned = hazards.revoke();
        assert_eq!(pinned, (5..hazards.geometry.segments()).map(SegmentId).collect::<Vec<_>>());
    }
}
