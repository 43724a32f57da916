//! Reads whole pages and the records that they name. A walk takes pages in the order of their
//! hashes, and since pages only ever divide, it meets each hash exactly once.

use fabric::Span;
use layouts::{
    Geometry, Moment, Stamp,
    index::{KeyHash, Leaf, Slot, page},
    record::{self, Header, Record},
};

use super::directory::resolve;
use crate::{
    protocol::engine::{Pinned, SessionLane, Stop},
    state::Context,
};

/// What is read of a record at first when its key is wanted. A longer key takes a second round.
const HEAD_BYTES: u32 = 96;

/// Only records up to this size are read whole, so that one section reads no more than 16 MiB.
const SMALL_RECORD_BYTES: u32 = 16 << 10;

/// A page as it was read, one word at a time.
#[derive(Debug)]
pub struct Page {
    pub leaf: Leaf,
    pub slots: Vec<Slot>,
    pub has_bad_header: bool,
}

impl Page {
    pub fn new(leaf: Leaf, bytes: &[u8], cx: &Context) -> Self {
        let is_bad = |stamp| page::node(bytes, stamp, &cx.geometry) != Some(leaf.node);
        let slots = page::slots(bytes, &cx.geometry).collect();
        Self { leaf, slots, has_bad_header: cx.view.stamp(leaf.page).is_some_and(is_bad) }
    }

    pub fn bucket(&self, bucket: u8, geometry: &Geometry) -> &[Slot] {
        let size = usize::from(geometry.shape().bucket_slots);
        &self.slots[usize::from(bucket) * size..][..size]
    }

    /// The slots that pass a test, with their positions.
    pub fn slots_where(&self, test: impl Fn(Slot) -> bool) -> impl Iterator<Item = (usize, Slot)> {
        self.slots.iter().copied().enumerate().filter(move |&(_, word)| test(word))
    }
}

/// How much of a record to read and check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Key,
    /// All of a small record, and the key of any other.
    Whole,
}

impl Part {
    pub fn covers(self, word: Slot) -> bool {
        self == Self::Whole && word.class().bytes() <= SMALL_RECORD_BYTES && !word.is_large()
    }
}

/// What a slot's record turned out to be.
#[derive(Clone, Debug)]
pub enum Reading<'a> {
    /// It passes its checks, and its key belongs in that slot. The value is there if all was read.
    Sound { key: &'a [u8], hash: KeyHash, expiry: Moment, value: Option<&'a [u8]> },
    /// It does not. The key is given if it is good, or only one bit of it is not.
    Damaged(Option<Vec<u8>>),
}

/// The page that serves a hash. It holds every key of its prefix that is present
/// throughout the section, whether or not it is replaced meanwhile.
pub async fn read_page(
    section: &mut Pinned<impl SessionLane>,
    hash: KeyHash,
) -> Result<Page, Stop> {
    let leaf = resolve(section, hash).await?;
    section.batch.clear();
    let span = section.batch.read(leaf.page, section.cx.geometry.page_bytes());
    section.slow_round_trip().await?;
    Ok(Page::new(leaf, section.batch.data(span), &section.cx))
}

/// Reads the records of some of a page's slots. `visit` gets an index into `slots`
/// once for each, in no set order. False if it was not told of some, because their segment was
/// retired during the section: the slots have changed, and the page must be read again.
pub async fn read_records(
    section: &mut Pinned<impl SessionLane>,
    leaf: Leaf,
    slots: &[(usize, Slot)],
    part: Part,
    mut visit: impl FnMut(usize, Reading<'_>),
) -> Result<bool, Stop> {
    let mut is_current = true;
    let first_bytes = |word| if part.covers(word) { u32::MAX } else { HEAD_BYTES };
    let mut unread: Vec<_> = slots.iter().map(|&(_, word)| first_bytes(word)).enumerate().collect();
    let mut posted: Vec<(usize, Span)> = Vec::new();
    while !unread.is_empty() {
        section.batch.clear();
        while let Some((index, bytes)) = unread.pop_if(|_| !section.batch.is_full()) {
            let word = slots[index].1;
            let bytes = bytes.min(word.class().bytes());
            if section.cx.view.can_follow(word) {
                posted.push((index, section.batch.read(word.address(), bytes)));
            } else {
                visit(index, Reading::Damaged(None));
            }
        }
        if !posted.is_empty() {
            section.slow_round_trip().await?;
        }
        for (index, span) in posted.drain(..) {
            let Some(stamp) = section.cx.view.stamp(slots[index].1.address()) else {
                is_current = false;
                continue;
            };
            match judge(leaf, slots[index], stamp, section.batch.data(span), part, &section.cx) {
                Ok(reading) => visit(index, reading),
                Err(bytes) => unread.push((index, bytes)),
            }
        }
    }
    Ok(is_current)
}

/// What the first bytes of a slot's record show, or else how many are needed to tell.
fn judge<'a>(
    leaf: Leaf,
    (position, word): (usize, Slot),
    stamp: Stamp,
    bytes: &'a [u8],
    part: Part,
    cx: &Context,
) -> Result<Reading<'a>, u32> {
    let Some(header) = Header::read(bytes) else { return Ok(Reading::Damaged(None)) };
    let (needed, whole) = (header.key_end().next_multiple_of(8) as u32, word.class().bytes());
    if (bytes.len() as u32) < needed && needed <= whole {
        return Err(needed);
    }
    let bucket = page::bucket_of(position, &cx.geometry);
    let own_hash = |key: &[u8]| {
        let hash = KeyHash::of(key, &cx.geometry);
        page::could_own(hash, leaf.node, bucket, word, &cx.geometry).then_some(hash)
    };
    Ok(match header.key(bytes).and_then(|key| Some((key, own_hash(key)?))) {
        None if (bytes.len() as u32) < whole => return Err(whole),
        None => Reading::Damaged(record::recover_key(bytes, stamp, |it| own_hash(it).is_some())),
        Some((key, hash)) => match part.covers(word).then(|| Record::parse(bytes, stamp)) {
            Some(None) => Reading::Damaged(Some(key.to_vec())),
            record => {
                let value = record.flatten().filter(|_| header.size().is_none()).map(|it| it.body);
                Reading::Sound { key, hash, expiry: header.expiry(), value }
            }
        },
    })
}
