//! Reads a key's two buckets, and asks the directory whether their page is still current.
//!
//! The hazard: the cached directory may name a page that has been replaced, whose slots no longer
//! change. Reading one would give a stale value or a false miss. A page is frozen before it is
//! replaced, so buckets with an empty slot and no frozen one are current. Any others are trusted
//! only if the directory still names their page after they were read (I3).

use fabric::{
    Batch, Span,
    hooks::{Mistake, planted, reached},
};
use layouts::{
    Address,
    index::{BucketScan, KeyHash, Leaf, Slot, SlotSet, TrieNode},
};

use super::directory::Path;
use crate::{Error, state::Context};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    /// The page is to be taken from the cached directory.
    Start,
    Resolve,
    Buckets,
    /// Reads all of the page in place of the buckets, for a copy.
    Page,
    Confirm,
}

/// What one round of a probe showed.
pub enum Probed<'a> {
    Nothing,
    /// The probe has turned to another page. What was learned of the last one is void.
    Moved,
    Buckets(Buckets<'a>),
    /// The page was still current after its buckets were read, so what they showed stands.
    Confirmed,
}

/// A key's two buckets, as they were read.
pub struct Buckets<'a> {
    pub scan: BucketScan,
    bytes: [&'a [u8]; 2],
}

impl Buckets<'_> {
    /// The first slot of `among` whose word passes a test, or else none and an empty word.
    #[inline(always)]
    pub fn find(&self, mut among: SlotSet, mut test: impl FnMut(Slot) -> bool) -> (SlotSet, Slot) {
        while !among.is_empty() {
            let slot = among.any();
            let word = slot.word(self.bytes);
            if test(word) {
                return (slot, word);
            }
            among = among.without(slot);
        }
        (among, Slot::EMPTY)
    }

    /// Whether the directory must be asked before any word is followed.
    #[inline]
    pub fn need_confirming(&self) -> bool {
        self.scan.frozen && !planted(Mistake::TrustFrozenSlots)
    }

    /// Whether the directory must be asked before a key is taken as absent. A replaced page need
    /// have no frozen slot here, if every one was dead.
    #[inline]
    pub fn leave_absence_in_doubt(&self) -> bool {
        self.scan.empty.is_empty() && !self.scan.frozen && !planted(Mistake::TrustFullBuckets)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Probe {
    pub hash: KeyHash,
    pub leaf: Leaf,
    /// Where the two buckets are in that page.
    addresses: [Address; 2],
    spans: [Span; 2],
    path: Path,
    step: Step,
}

impl Probe {
    #[inline(always)]
    pub const fn new(hash: KeyHash) -> Self {
        Self {
            hash,
            leaf: Leaf { node: TrieNode::ROOT, page: Address(0) },
            addresses: [Address(0); 2],
            spans: [Span::NONE; 2],
            path: Path::below(0),
            step: Step::Start,
        }
    }

    /// Takes the page from the cached directory and returns the buckets, or else sets
    /// out to read the directory.
    #[inline(always)]
    pub fn aim(&mut self, cx: &mut Context) -> Option<[Address; 2]> {
        let unknown =
            |&depth: &u8| (self.step, self.path) = (Step::Resolve, Path::wide_below(depth));
        let leaf = cx.view.leaf(self.hash).inspect_err(unknown).ok()?;
        Some(self.turn_to(leaf, cx))
    }

    #[inline(always)]
    fn turn_to(&mut self, leaf: Leaf, cx: &Context) -> [Address; 2] {
        let [first, second] = self.hash.buckets(&cx.geometry);
        let address = |bucket| cx.geometry.bucket_address(leaf.page, bucket);
        let addresses = [address(first), address(second)];
        (self.leaf, self.step, self.addresses) = (leaf, Step::Buckets, addresses);
        addresses
    }

    /// Has a probe that is aimed read the whole page next, and keep a copy.
    pub fn fetch_page(&mut self) {
        self.step = Step::Page;
    }

    /// Makes the next round ask the directory. Otherwise it reads the buckets again.
    pub fn confirm(&mut self) {
        (self.step, self.path) = (Step::Confirm, Path::below(self.leaf.node.depth()));
    }

    /// The bucket of a slot.
    #[inline]
    pub fn bucket(&self, slot: SlotSet, cx: &Context) -> u8 {
        self.hash.buckets(&cx.geometry)[slot.locate().0]
    }

    #[inline(always)]
    pub fn slot_address(&self, slot: SlotSet) -> Address {
        let (bucket, offset) = slot.locate();
        self.addresses[bucket] + offset
    }

    #[inline]
    pub fn post(&mut self, batch: &mut Batch, cx: &mut Context) {
        if self.step == Step::Start {
            self.aim(cx);
        }
        let size = cx.geometry.bucket_bytes();
        match self.step {
            Step::Start | Step::Resolve | Step::Confirm => self.path.post(self.hash, batch, cx),
            Step::Page => self.spans[0] = batch.read(self.leaf.page, cx.geometry.page_bytes()),
            Step::Buckets if cx.geometry.has_adjacent_buckets() => {
                let Span { offset, .. } = batch.read(self.addresses[0], 2 * size);
                self.spans = [offset, offset + size].map(|offset| Span { offset, bytes: size });
            }
            Step::Buckets => self.spans = self.addresses.map(|it| batch.read(it, size)),
        }
    }

    #[inline]
    pub fn absorb<'a>(&mut self, batch: &'a Batch, cx: &mut Context) -> Result<Probed<'a>, Error> {
        let bytes = match self.step {
            Step::Start | Step::Resolve | Step::Confirm => return self.absorb_path(batch, cx),
            Step::Page => self.absorb_page(batch.data(self.spans[0]), cx),
            Step::Buckets => std::array::from_fn(|bucket| {
                let bytes = batch.data(self.spans[bucket]);
                cx.note_bucket(self.leaf, self.addresses[bucket], bytes);
                bytes
            }),
        };
        Ok(Probed::Buckets(self.scan(bytes, cx)))
    }

    fn absorb_page<'a>(&mut self, page: &'a [u8], cx: &Context) -> [&'a [u8]; 2] {
        cx.keep_copy(self.leaf, page);
        self.step = Step::Buckets;
        let size = cx.geometry.bucket_bytes() as usize;
        self.addresses.map(|it| &page[(it.0 - self.leaf.page.0) as usize..][..size])
    }

    #[inline(always)]
    pub fn scan<'a>(&self, bytes: [&'a [u8]; 2], cx: &Context) -> Buckets<'a> {
        Buckets { scan: BucketScan::of(bytes, self.hash.fingerprint(&cx.geometry)), bytes }
    }

    #[cold]
    fn absorb_path(&mut self, batch: &Batch, cx: &mut Context) -> Result<Probed<'static>, Error> {
        let Some(leaf) = self.path.absorb(self.hash, batch, cx)? else {
            return Ok(Probed::Nothing);
        };
        let confirmed = self.step == Step::Confirm && leaf == self.leaf;
        self.turn_to(leaf, cx);
        reached(if confirmed {
            "a doubted page was current"
        } else {
            "a probe found another page"
        });
        Ok(if confirmed { Probed::Confirmed } else { Probed::Moved })
    }
}
