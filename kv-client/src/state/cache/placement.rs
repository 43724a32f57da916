//! Which frame has the copy of which page, and which pages have been missed.

use std::sync::{
    Mutex,
    atomic::{AtomicU8, AtomicU32, AtomicUsize, Ordering::Relaxed},
};

use fabric::hooks::reached;
use layouts::index::TrieNode;
use zerocopy::FromZeros;

use super::frames::{Frames, Locked};
use crate::state::sync::lock;

/// The nodes of an index that fits lie at two depths, whose numbers span three times its pages. So with
/// this many places for each frame, no two of them share one.
const PLACES_PER_FRAME: usize = 4;
/// What the tables take for each frame, once the number of places has been rounded up.
const TABLE_BYTES: usize = 2 * PLACES_PER_FRAME * 5 + 8;
/// A count of misses from here up says that the page is being fetched. If that fails, the count wraps.
const FETCHING: u8 = 128;

#[derive(Debug, Default)]
struct Owners {
    /// The node of each frame that has been touched, unless it is free.
    nodes: Vec<Option<TrieNode>>,
    free: Vec<usize>,
    /// The frame to be replaced next.
    hand: usize,
}

#[derive(Debug)]
pub struct Placement {
    /// By a node's number: its frame's number plus one, or zero. The frame may hold another page.
    places: Box<[AtomicU32]>,
    misses: Box<[AtomicU8]>,
    owners: Mutex<Owners>,
    /// How many frames have been touched, and how many of those are free.
    touched: AtomicUsize,
    free: AtomicUsize,
    most_frames: usize,
    frame_bytes: usize,
}

impl Placement {
    /// For as many frames of this size as fit in `bytes`, with its own tables.
    pub fn new(bytes: usize, frame_bytes: usize) -> Option<Self> {
        let frame_bytes = frame_bytes + TABLE_BYTES;
        let most_frames = (bytes / frame_bytes).min(1 << 28);
        let places = (PLACES_PER_FRAME * most_frames).next_power_of_two();
        Some(Self {
            places: FromZeros::new_box_zeroed_with_elems(places).ok()?,
            misses: FromZeros::new_box_zeroed_with_elems(places).ok()?,
            owners: Mutex::default(),
            touched: 0.into(),
            free: 0.into(),
            most_frames,
            frame_bytes,
        })
    }

    pub fn most_frames(&self) -> usize {
        self.most_frames
    }

    /// How many frames so many bytes are room for.
    pub fn frames_in(&self, bytes: usize) -> usize {
        self.most_frames.min(bytes / self.frame_bytes)
    }

    /// The memory that the copies use.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes_of(self.touched.load(Relaxed))
    }

    pub fn bytes_of(&self, frames: usize) -> usize {
        frames * self.frame_bytes
    }

    #[inline(always)]
    fn place(&self, node: TrieNode) -> usize {
        node.number() as usize & (self.places.len() - 1)
    }

    #[inline(always)]
    pub fn frame_of(&self, node: TrieNode) -> Option<usize> {
        (self.places[self.place(node)].load(Relaxed) as usize).checked_sub(1)
    }

    /// Whether a copy for this node would push no other out of the first `share` frames.
    pub fn has_room(&self, node: TrieNode, share: usize) -> bool {
        self.touched.load(Relaxed) < share
            || self.free.load(Relaxed) > 0
            || [Some(node), node.parent()]
                .into_iter()
                .flatten()
                .any(|it| self.frame_of(it).is_some())
                && self.places.len() as u64 > node.number()
    }

    /// Counts a lookup that a fresh copy would have served. Returns how many there have been since the
    /// page was last fetched, or zero while it is being fetched.
    pub fn note_miss(&self, node: TrieNode) -> u8 {
        let misses = &self.misses[self.place(node)];
        let count = match misses.load(Relaxed) {
            most if most == FETCHING - 1 => most,
            count => count.wrapping_add(1),
        };
        misses.store(count, Relaxed);
        if count < FETCHING { count } else { 0 }
    }

    pub fn note_fetching(&self, node: TrieNode) {
        self.misses[self.place(node)].store(FETCHING, Relaxed);
    }

    pub fn note_fetched(&self, node: TrieNode) {
        self.misses[self.place(node)].store(0, Relaxed);
    }

    /// Finds a node one of the first `share` frames, and has that filled.
    pub fn assign(
        &self,
        node: TrieNode,
        share: usize,
        frames: &Frames,
        fill: impl FnOnce(&mut Locked<'_>),
    ) {
        self.note_fetched(node);
        let owners = &mut *lock(&self.owners);
        // Whichever node has this place loses it. So do the pages that were split to make this one.
        self.frame_of(node).inspect(|&number| self.vacate(number, owners));
        for earlier in std::iter::successors(node.parent(), |it| it.parent()) {
            let number = self.frame_of(earlier).filter(|&it| owners.nodes[it] == Some(earlier));
            number.inspect(|&number| self.vacate(number, owners));
        }
        if owners.free.is_empty() && owners.nodes.len() < share {
            owners.free.push(owners.nodes.len());
            owners.nodes.push(None);
        } else if owners.free.is_empty() && !owners.nodes.is_empty() {
            reached("a copy took another's frame");
            owners.hand = (owners.hand + 1) % owners.nodes.len();
            self.vacate(owners.hand, owners);
        }
        if let Some(mut frame) = owners.free.last().and_then(|&it| frames.get(it).lock())
            && let Some(number) = owners.free.pop()
        {
            fill(&mut frame);
            owners.nodes[number] = Some(node);
            self.places[self.place(node)].store(number as u32 + 1, Relaxed);
        }
        self.publish(owners);
    }

    /// Gives up the frames beyond the first `share`.
    pub fn shrink(&self, share: usize, frames: &Frames) {
        let owners = &mut *lock(&self.owners);
        let surplus = share..owners.nodes.len();
        if !surplus.is_empty() {
            surplus.clone().for_each(|number| self.vacate(number, owners));
            owners.nodes.truncate(share);
            owners.free.retain(|&it| it < share);
            frames.release(surplus);
            self.publish(owners);
        }
    }

    fn vacate(&self, number: usize, owners: &mut Owners) {
        if let Some(node) = owners.nodes[number].take() {
            self.places[self.place(node)].store(0, Relaxed);
            owners.free.push(number);
        }
    }

    fn publish(&self, owners: &Owners) {
        self.touched.store(owners.nodes.len(), Relaxed);
        self.free.store(owners.free.len(), Relaxed);
    }
}
