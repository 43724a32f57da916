//! Reads a key's two buckets, and asks the directory whether their page is still current.

use fabric::{
    Batch, Span,
    hooks::{Mistake, planted, reached},
};
use layouts::{
    Address,
    index::{KeyHash, Leaf, Node, Places, Slot, Survey},
};

use super::path::Path;
use crate::{Error, state::Context};

#[derive(Clone, Copy, Debug)]
enum Step {
    /// The page is to be taken from the cached directory.
    Start,
    Resolve(Path),
    Buckets([Span; 2]),
    Confirm(Path),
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
    pub survey: Survey,
    bytes: [&'a [u8]; 2],
}

impl Buckets<'_> {
    #[inline]
    pub fn word(&self, place: Places) -> Slot {
        place.word(self.bytes)
    }

    /// The first slot of `among` whose word passes a test.
    #[inline]
    pub fn find(&self, mut among: Places, mut test: impl FnMut(Slot) -> bool) -> Option<Places> {
        while !among.is_empty() {
            let place = among.any();
            if test(self.word(place)) {
                return Some(place);
            }
            among = among.without(place);
        }
        None
    }

    /// Whether the directory must be asked before any word is followed.
    #[inline]
    pub fn look_frozen(&self) -> bool {
        self.survey.frozen && !planted(Mistake::TrustFrozenSlots)
    }

    /// Whether the directory must be asked before a key is taken as absent. A replaced page need
    /// have no frozen slot here, if every one was dead.
    #[inline]
    pub fn look_full(&self) -> bool {
        self.survey.empty.is_empty() && !self.survey.frozen && !planted(Mistake::TrustFullBuckets)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Probe {
    pub hash: KeyHash,
    pub leaf: Leaf,
    step: Step,
}

impl Probe {
    #[inline]
    pub fn new(hash: KeyHash) -> Self {
        Self { hash, leaf: Leaf { node: Node::ROOT, page: Address(0) }, step: Step::Start }
    }

    /// Makes the next round ask the directory. Otherwise it reads the buckets again.
    pub fn confirm(&mut self) {
        self.step = Step::Confirm(Path::below(self.leaf.node.depth()));
    }

    /// The bucket of a slot.
    #[inline]
    pub fn bucket(&self, place: Places, cx: &Context) -> u8 {
        self.hash.buckets(&cx.geometry)[place.locate().0]
    }

    #[inline]
    pub fn slot_address(&self, place: Places, cx: &Context) -> Address {
        cx.geometry.bucket_address(self.leaf.page, self.bucket(place, cx)) + place.locate().1
    }

    #[inline]
    pub fn post(&mut self, batch: &mut Batch, cx: &mut Context) {
        match &mut self.step {
            Step::Buckets(_) => {}
            Step::Resolve(path) | Step::Confirm(path) => return path.post(self.hash, batch, cx),
            Step::Start => match cx.leaf(self.hash) {
                Ok(leaf) => self.leaf = leaf,
                Err(depth) => return self.resolve(depth, batch, cx),
            },
        }
        let geometry = &cx.geometry;
        let [first, second] = self.hash.buckets(geometry);
        let mut read = |bucket| {
            batch.read(geometry.bucket_address(self.leaf.page, bucket), geometry.bucket_bytes())
        };
        self.step = Step::Buckets([read(first), read(second)]);
    }

    #[cold]
    fn resolve(&mut self, depth: u8, batch: &mut Batch, cx: &Context) {
        let mut path = Path::below(depth);
        path.post(self.hash, batch, cx);
        self.step = Step::Resolve(path);
    }

    #[inline]
    pub fn absorb<'a>(&mut self, batch: &'a Batch, cx: &mut Context) -> Result<Probed<'a>, Error> {
        let Step::Buckets([first, second]) = self.step else { return self.absorb_path(batch, cx) };
        let bytes = [batch.data(first), batch.data(second)];
        let survey = Survey::of(bytes, self.hash.fingerprint(&cx.geometry));
        Ok(Probed::Buckets(Buckets { survey, bytes }))
    }

    #[cold]
    fn absorb_path(&mut self, batch: &Batch, cx: &mut Context) -> Result<Probed<'static>, Error> {
        let (Step::Resolve(path) | Step::Confirm(path)) = &mut self.step else {
            return Ok(Probed::Nothing);
        };
        let Some(leaf) = path.absorb(self.hash, batch, cx)? else { return Ok(Probed::Nothing) };
        let confirmed = matches!(self.step, Step::Confirm(_)) && leaf == self.leaf;
        (self.leaf, self.step) = (leaf, Step::Buckets(Default::default()));
        reached(if confirmed {
            "a doubted page was current"
        } else {
            "a probe found another page"
        });
        Ok(if confirmed { Probed::Confirmed } else { Probed::Moved })
    }
}
