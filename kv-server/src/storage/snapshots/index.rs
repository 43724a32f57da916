//! Builds the smallest index that holds some keys under one seed.
//!
//! A client splits a page as soon as a key's two buckets are full, so the size of its index depends
//! on the order of the keys. Here other keys first move to their second buckets, as in cuckoo
//! hashing, and a page splits only if no arrangement holds its keys. Every index of these keys with
//! this seed has then split that page too.

use std::collections::{BTreeMap, VecDeque};

use layouts::{
    Address, SegmentId,
    control::Contents,
    index::{DirectoryWord, KeyHash, Leaf, MAX_BUCKET_SLOTS, Slot, TrieNode, page},
    record::{self, Header},
};

use super::space::{Full, Space};

pub struct Index {
    /// By the lowest hash that each serves.
    leaves: BTreeMap<KeyHash, Leaf>,
    /// The segment that takes the next page.
    segment: SegmentId,
    /// The hashes of the keys of one page, by their records, so that each is read only once.
    hashes: (Address, BTreeMap<Address, KeyHash>),
}

/// A slot's address, and its word.
type Place = (Address, Slot);

impl Index {
    /// Empties the directory, and makes the first page.
    pub fn new(space: &mut Space<'_>) -> Result<Self, Full> {
        space.geometry.directory_words().for_each(|it| space.write(it, &[0; 8]));
        let segment = space.take(Contents::Pages)?;
        let mut this =
            Self { leaves: BTreeMap::new(), segment, hashes: (Address(0), BTreeMap::new()) };
        let page = this.allocate(space)?;
        this.publish(space, Leaf { node: TrieNode::ROOT, page }, Vec::new());
        Ok(this)
    }

    /// Has a key's slot name a record. Returns the word that it had, if the key was there.
    pub fn insert(
        &mut self,
        space: &mut Space<'_>,
        key: &[u8],
        hash: KeyHash,
        word: Slot,
    ) -> Result<Option<Slot>, Full> {
        loop {
            let (_, &leaf) =
                self.leaves.range(..=hash).next_back().expect("the leaves tile the hashes");
            let [first, second] = hash.buckets(&space.geometry).map(|it| bucket(space, leaf, it));
            let in_probe_order = first.zip(second).flat_map(<[Place; 2]>::from);
            let mut empty = None;
            for (address, old) in in_probe_order {
                if old.fingerprint() == word.fingerprint() && key_of(space, old) == key {
                    space.write(address, &word.0.to_le_bytes());
                    return Ok(Some(old));
                }
                empty = empty.or((old == Slot::EMPTY).then_some(address));
            }
            match empty.or_else(|| self.vacate(space, leaf, hash)) {
                Some(address) => {
                    space.write(address, &word.0.to_le_bytes());
                    return Ok(None);
                }
                None => self.split(space, leaf)?,
            }
        }
    }

    /// Frees a slot in one of a hash's two full buckets, along the shortest augmenting path.
    fn vacate(&mut self, space: &Space<'_>, leaf: Leaf, hash: KeyHash) -> Option<Address> {
        let own = hash.buckets(&space.geometry);
        // For each bucket that was reached: the key that can move into it, and that key's bucket.
        let mut movers = BTreeMap::<u8, Option<(Place, u8)>>::from(own.map(|it| (it, None)));
        let mut unvisited = VecDeque::from(own);
        while let Some(full) = unvisited.pop_front() {
            for place in bucket(space, leaf, full) {
                let [first, second] = self.hash_of(space, leaf, place.1).buckets(&space.geometry);
                let mut other = if first == full { second } else { first };
                if movers.contains_key(&other) {
                    continue;
                }
                movers.insert(other, Some((place, full)));
                unvisited.push_back(other);
                if let Some((mut free, _)) =
                    bucket(space, leaf, other).find(|it| it.1 == Slot::EMPTY)
                {
                    while let Some(((address, word), from)) = movers[&other] {
                        space.write(free, &word.0.to_le_bytes());
                        (free, other) = (address, from);
                    }
                    return Some(free);
                }
            }
        }
        None
    }

    /// Shares a page's keys out between it and a new one.
    fn split(&mut self, space: &mut Space<'_>, leaf: Leaf) -> Result<(), Full> {
        let geometry = space.geometry;
        (leaf.node.depth() < geometry.shape().depth_cap).then_some(()).ok_or(Full)?;
        let mut bytes = vec![0; geometry.page_bytes() as usize];
        space.read(leaf.page, &mut bytes);
        let [low, high] = leaf.node.children();
        let live = page::slots(&bytes, &geometry).enumerate().filter(|it| it.1.is_live());
        let (lower, higher) = live.partition(|it| low.covers(self.hash_of(space, leaf, it.1)));
        let page = self.allocate(space)?;
        self.publish(space, Leaf { node: low, ..leaf }, lower);
        self.publish(space, Leaf { node: high, page }, higher);
        // Each child has a word of its own, so nobody looks for a pair of pages at this address.
        let word = DirectoryWord::Split(leaf.page).to_word();
        space.write(geometry.node_address(leaf.node), &word.to_le_bytes());
        self.hashes.1.clear();
        Ok(())
    }

    fn allocate(&mut self, space: &mut Space<'_>) -> Result<Address, Full> {
        loop {
            match space.append(self.segment, space.geometry.page_bytes()) {
                Some(page) => return Ok(page),
                None => self.segment = space.take(Contents::Pages)?,
            }
        }
    }

    fn publish(&mut self, space: &Space<'_>, leaf: Leaf, slots: Vec<(usize, Slot)>) {
        let (geometry, word) = (&space.geometry, DirectoryWord::Page(leaf.page).to_word());
        let mut bytes = vec![0; geometry.page_bytes() as usize];
        page::encode(&mut bytes, leaf.node, space.stamp(leaf.page), slots.into_iter(), geometry);
        space.write(leaf.page, &bytes);
        space.write(geometry.node_address(leaf.node), &word.to_le_bytes());
        self.leaves.insert(leaf.node.first_hash(), leaf);
    }

    fn hash_of(&mut self, space: &Space<'_>, leaf: Leaf, word: Slot) -> KeyHash {
        if self.hashes.0 != leaf.page {
            self.hashes = (leaf.page, BTreeMap::new());
        }
        let hash = || KeyHash::of(&key_of(space, word), &space.geometry);
        *self.hashes.1.entry(word.address()).or_insert_with(hash)
    }
}

fn bucket(space: &Space<'_>, leaf: Leaf, number: u8) -> impl Iterator<Item = Place> + use<> {
    let start = space.geometry.bucket_address(leaf.page, number);
    let (mut words, count) = ([[0; 8]; MAX_BUCKET_SLOTS], space.geometry.shape().bucket_slots);
    space.read(start, words[..count.into()].as_flattened_mut());
    let place = move |(index, word)| (start + index * 8, Slot(u64::from_le_bytes(word)));
    (0..u32::from(count)).zip(words).map(place)
}

fn key_of(space: &Space<'_>, word: Slot) -> Vec<u8> {
    let mut head = [0; (record::HEADER_BYTES + record::OPTIONAL_BYTES).next_multiple_of(8)];
    space.read(word.address(), &mut head);
    let header = Header::read(&head).expect("all of a header was read");
    let mut key = vec![0; header.key_end() - header.key_start()];
    space.read(word.address() + header.key_start() as u32, &mut key);
    key
}
