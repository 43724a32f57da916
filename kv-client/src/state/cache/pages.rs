//! Copies of index pages, patched with every word that the session sees.
//!
//! A copy is never current for sure. But each of its words was in its slot at some time, and by I1
//! that says where a key is or would go. No copy has a frozen word: one that left out a frozen empty
//! slot would offer a later slot of a page that has been replaced.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use fabric::hooks::{Mistake, planted, reached};
use layouts::{
    Address, Epoch, Geometry,
    index::{BucketScan, Leaf, MAX_BUCKET_SLOTS, Slot, SlotSet, page},
};

use super::{
    copied_word::WordCodec,
    frames::{Frame, Frames, Label, Locked},
    placement::Placement,
};
use crate::state::epoch::Epochs;

/// A key's two buckets in a copy.
pub struct CopiedBuckets<'a> {
    bytes: [[[u8; 8]; MAX_BUCKET_SLOTS]; 2],
    epoch: Epoch,
    copies: &'a PageCopies,
}

impl CopiedBuckets<'_> {
    #[inline(always)]
    fn bytes(&self) -> [&[u8]; 2] {
        let slots = MAX_BUCKET_SLOTS.min(self.copies.geometry.shape().bucket_slots.into());
        [self.bytes[0][..slots].as_flattened(), self.bytes[1][..slots].as_flattened()]
    }

    #[inline(always)]
    pub fn scan(&self, fingerprint: u16) -> BucketScan {
        BucketScan::of(self.bytes(), fingerprint)
    }

    /// The word of one slot that names a record, unless a retirement has voided it.
    #[inline(always)]
    pub fn word(&self, slot: SlotSet, epochs: &Epochs) -> Option<Slot> {
        self.copies.codec.decode(slot.word(self.bytes()).0, self.epoch, epochs)
    }
}

#[derive(Debug)]
pub struct PageCopies {
    geometry: Geometry,
    codec: WordCodec,
    frames: Frames,
    pub placement: Placement,
}

impl PageCopies {
    /// Copies that can grow to `bytes`, if that can be had.
    pub fn new(geometry: Geometry, bytes: usize) -> Option<Self> {
        let placement = Placement::new(bytes, Frames::bytes_for(geometry.page_slots()))?;
        let frames = Frames::new(placement.most_frames(), geometry.page_slots())?;
        Some(Self { geometry, codec: WordCodec::new(geometry), frames, placement })
    }

    #[inline(always)]
    fn frame(&self, leaf: Leaf) -> Option<Frame<'_>> {
        self.placement.frame_of(leaf.node).map(|number| self.frames.get(number))
    }

    #[inline(always)]
    fn bucket<'a>(&self, slots: &'a [AtomicU64], bucket: u8) -> &'a [AtomicU64] {
        let size = usize::from(self.geometry.shape().bucket_slots);
        &slots[usize::from(bucket) * size..][..size]
    }

    /// Starts to load two buckets, so that the misses of a batch overlap. False if there is no copy.
    #[inline(always)]
    pub fn prefetch(&self, leaf: Leaf, buckets: [u8; 2]) -> bool {
        let Some(frame) = self.frame(leaf) else { return false };
        frame.prefetch_header();
        for bucket in buckets {
            self.bucket(frame.slots, bucket).iter().step_by(8).for_each(fabric::prefetch);
        }
        true
    }

    /// Whether a frame has this very page. After a retirement its address may hold another.
    #[inline(always)]
    fn is_of(&self, label: Label, leaf: Leaf, epochs: &Epochs) -> bool {
        let is_unretired = |it| epochs.generation(it) <= label.epoch;
        label.page == leaf.page && self.geometry.segment_of(leaf.page).is_some_and(is_unretired)
    }

    #[inline(always)]
    pub fn buckets(
        &self,
        leaf: Leaf,
        buckets: [u8; 2],
        epochs: &Epochs,
    ) -> Option<CopiedBuckets<'_>> {
        let mut bytes = [[[0; 8]; MAX_BUCKET_SLOTS]; 2];
        let label = self.frame(leaf)?.read(|slots| {
            for (out, bucket) in bytes.iter_mut().zip(buckets) {
                let load = |(out, word): (&mut [u8; 8], &AtomicU64)| {
                    *out = word.load(Relaxed).to_le_bytes()
                };
                // With its length known, the loop is unrolled.
                match <&[_; MAX_BUCKET_SLOTS]>::try_from(self.bucket(slots, bucket)) {
                    Ok(full) => out.iter_mut().zip(full).for_each(load),
                    Err(_) => out.iter_mut().zip(self.bucket(slots, bucket)).for_each(load),
                }
            }
        })?;
        self.is_of(label, leaf, epochs).then_some(CopiedBuckets {
            bytes,
            epoch: label.epoch,
            copies: self,
        })
    }

    /// The word that the copy has for one slot, if that names a record and no retirement has voided it.
    #[inline(always)]
    pub fn word_at(&self, leaf: Leaf, slot: Address, epochs: &Epochs) -> Option<Slot> {
        let (frame, mut copied) = (self.frame(leaf)?, 0);
        let slot = self.slots_from(frame, leaf, slot)?.first()?;
        let label = frame.read(|_| copied = slot.load(Relaxed))?;
        (Slot(copied).names_record() && self.is_of(label, leaf, epochs)).then_some(())?;
        self.codec.decode(copied, label.epoch, epochs)
    }

    /// The slots of a frame from the one that has this address in the page, if any has.
    #[inline(always)]
    fn slots_from<'a>(
        &self,
        frame: Frame<'a>,
        leaf: Leaf,
        first: Address,
    ) -> Option<&'a [AtomicU64]> {
        let position = first.0.wrapping_sub(self.geometry.slot_address(leaf.page, 0).0) / 8;
        frame.slots.get(usize::try_from(position).ok()?..)
    }

    /// Keeps a page that was read in a section pinned at `seen`, in one of the first `share` frames.
    pub fn insert(&self, leaf: Leaf, bytes: &[u8], seen: Epoch, share: usize) {
        let words = || page::slots(bytes, &self.geometry);
        let is_frozen = words().fold(false, |any, it| any | it.is_frozen());
        if is_frozen && !planted(Mistake::CopyFrozenPage) {
            return self.placement.note_fetched(leaf.node);
        }
        self.placement.assign(leaf.node, share, &self.frames, |frame| {
            self.frames.refill(frame, Label { page: leaf.page, epoch: seen }, |slots| {
                for (slot, word) in slots.iter().zip(words()) {
                    slot.store(self.codec.encode_fresh(word), Relaxed);
                }
            });
        });
    }

    /// Gives up the frames beyond the first `share`.
    pub fn shrink(&self, share: usize) {
        self.placement.shrink(share, &self.frames);
    }

    /// Patches a copy with the words of some slots, from `first` on, that a section pinned at `seen` saw.
    #[inline]
    pub fn patch(
        &self,
        leaf: Leaf,
        first: Address,
        words: impl Iterator<Item = Slot>,
        seen: Epoch,
        epochs: &Epochs,
    ) {
        let Some(frame) = self.frame(leaf) else { return };
        let Some(slots) = self.slots_from(frame, leaf, first) else { return };
        let mut locked = None;
        for (slot, word) in slots.iter().zip(words) {
            if self.codec.word(slot.load(Relaxed)) == word && !word.is_frozen() {
                continue;
            }
            if locked.is_none() {
                locked = frame.lock_filled().filter(|it| self.is_of(it.label(), leaf, epochs));
            }
            let Some(locked) = &mut locked else { return };
            if word.is_frozen() && !planted(Mistake::CopyFrozenPage) {
                reached("a copy's page was found frozen");
                return locked.empty();
            }
            let copied = match self.codec.encode(word, seen, locked.label().epoch, epochs) {
                Some(copied) => copied,
                None => self.renew(locked, word, seen, epochs),
            };
            slot.store(copied, Relaxed);
        }
    }

    /// Moves a copy's epoch on, because a word's age would not fit. Returns that word's form.
    #[cold]
    fn renew(&self, frame: &mut Locked<'_>, word: Slot, seen: Epoch, epochs: &Epochs) -> u64 {
        reached("a copy ran out of ages");
        let old = frame.label();
        self.frames.refill(frame, Label { epoch: seen, ..old }, |slots| {
            for slot in slots {
                slot.store(self.codec.renew(slot.load(Relaxed), old.epoch, seen, epochs), Relaxed);
            }
        });
        self.codec.encode(word, seen, seen, epochs).expect("its generation is no later than that")
    }
}
