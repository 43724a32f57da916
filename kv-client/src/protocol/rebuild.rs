//! Replaces a page by one or two: get the memory, freeze, write, publish with one CAS.
//!
//! Nobody holds a lock. Anyone may do these steps for any page at any time, and the first to
//! publish wins.

use fabric::hooks::{Mistake, planted, reached};
use layouts::{
    control::Contents,
    index::{KeyHash, Leaf, Link, Slot, page},
};

use super::{
    Conduit, Stop, Worker,
    walk::{Page, Part, Reading},
};
use crate::Error;

/// A page with more than this share of its slots live is rebuilt as two.
const SPLIT_PERCENT: usize = 70;

/// Why a page is rebuilt.
#[derive(Clone, Copy, Debug)]
pub enum Cause {
    /// Both buckets of a new key are full.
    Crowded(KeyHash),
    /// Someone else has begun, and may never finish.
    Frozen,
    /// Its segment is being cleaned.
    Moving,
}

impl<C: Conduit> Worker<C> {
    /// In a call: sees to it that the directory names this page no longer. Says whether it still did.
    pub(super) async fn rebuild(&mut self, leaf: Leaf, cause: Cause) -> Result<bool, Stop> {
        let Some((mut page, link)) = self.read_if_current(leaf).await? else {
            reached("a page was already rebuilt");
            return Ok(false);
        };
        let geometry = self.cx.geometry;
        let size = geometry.page_bytes();
        let may_deepen = leaf.node.depth() < geometry.shape().depth_cap;
        let stays_crowded = |page: &Page| {
            let Cause::Crowded(hash) = cause else { return false };
            let mut buckets = hash.buckets(&geometry).into_iter();
            buckets.all(|it| page.bucket(it, &geometry).iter().all(|word| word.is_live()))
        };
        if !may_deepen && stays_crowded(&page) {
            reached("the directory was at its depth cap");
            return Err(Error::Full.into());
        }

        // Without memory for growth a helper rebuilds as one, so a full store can still delete.
        let may_grow =
            !matches!(cause, Cause::Moving) && self.cx.make_room(Contents::Pages, 2 * size);
        if !may_grow && matches!(cause, Cause::Crowded(_)) {
            return Err(Stop::Starved(Contents::Pages, 2 * size));
        }
        if !may_grow && !self.cx.make_room(Contents::MovedPages, size) {
            return Err(Stop::Starved(Contents::MovedPages, size));
        }

        self.freeze(&mut page).await?;
        let live: Vec<_> = page.slots_where(Slot::is_live).collect();
        let is_dense = live.len() * 100 > page.slots.len() * SPLIT_PERCENT;
        let halves = match may_grow && may_deepen && (is_dense || stays_crowded(&page)) {
            true => self.divide(leaf, &live).await?.into(),
            false => vec![(leaf.node, live)],
        };
        let contents = if may_grow { Contents::Pages } else { Contents::MovedPages };
        self.publish(leaf, link, &halves, contents).await.map(|()| true)
    }

    /// The page and the directory's word for it, if that word names it.
    async fn read_if_current(&mut self, leaf: Leaf) -> Result<Option<(Page, Link)>, Stop> {
        let geometry = self.cx.geometry;
        self.batch.clear();
        let nodes = [leaf.node, leaf.node.parent().unwrap_or(leaf.node)];
        let words = nodes.map(|node| self.batch.read(geometry.node_address(node), 8));
        let bytes = self.batch.read(leaf.page, geometry.page_bytes());
        self.slow_round().await?;
        let [link, parent] = words.map(|span| Link::from_word(self.batch.word(span)));
        let is_current = link.page(leaf.node, parent, &geometry) == Some(leaf.page)
            || planted(Mistake::HelperSkipsDirectory);
        Ok(is_current.then(|| (Page::new(leaf, self.batch.data(bytes), &self.cx), link)))
    }

    /// Freezes every slot that names a record, and the first unused one of each bucket. Slots are
    /// taken in order, so none can be taken after that.
    async fn freeze(&mut self, page: &mut Page) -> Result<(), Stop> {
        let geometry = self.cx.geometry;
        let bucket_slots = usize::from(geometry.shape().bucket_slots);
        let mut posted = Vec::new();
        loop {
            self.batch.clear();
            for (bucket, words) in page.slots.chunks(bucket_slots).enumerate() {
                let first_unused = words.iter().position(|word| word.is_unused());
                let first_unused =
                    first_unused.filter(|_| !planted(Mistake::LeaveEmptySlotsUnfrozen));
                for (index, word) in words.iter().enumerate() {
                    if !word.is_frozen() && (word.names_record() || Some(index) == first_unused) {
                        let position = bucket * bucket_slots + index;
                        let slot = geometry.slot_address(page.leaf.page, position as u32);
                        posted.push((position, self.batch.cas(slot, word.0, word.frozen().0)));
                    }
                }
            }
            if posted.is_empty() {
                return Ok(());
            }
            self.slow_round().await?;
            for (position, span) in posted.drain(..) {
                let (found, word) = (Slot(self.batch.word(span)), &mut page.slots[position]);
                *word = if found == *word { found.frozen() } else { found };
            }
        }
    }

    /// Shares the live slots out between the two children.
    async fn divide(&mut self, leaf: Leaf, live: &[(usize, Slot)]) -> Result<[Half; 2], Stop> {
        reached("a page was split");
        let (mut hashes, geometry) = (vec![None; live.len()], self.cx.geometry);
        self.read_records(leaf, live, Part::Key, |index, reading| {
            hashes[index] = match reading {
                Reading::Sound { hash, .. } => Some(hash),
                Reading::Damaged(key) => key.map(|key| KeyHash::of(&key, &geometry)),
            };
        })
        .await?;
        // A record whose key cannot be read goes to both, so that the key is not silently lost.
        Ok(leaf.node.children().map(|child| {
            let own =
                live.iter().zip(&hashes).filter(|(_, hash)| hash.is_none_or(|it| child.covers(it)));
            (child, own.map(|(slot, _)| *slot).collect())
        }))
    }

    async fn publish(
        &mut self,
        old: Leaf,
        expected: Link,
        halves: &[Half],
        contents: Contents,
    ) -> Result<(), Stop> {
        let geometry = self.cx.geometry;
        let size = geometry.page_bytes();
        let bytes = size * halves.len() as u32;
        let room = self.cx.allocate(contents, bytes).ok_or(Stop::Starved(contents, bytes))?;
        self.batch.clear();
        let mut leaves = Vec::new();
        for ((node, slots), address) in halves.iter().zip([room.address, room.address + size]) {
            let slots = slots.iter().map(|&(position, word)| (position, word.thawed()));
            let stamp = geometry.stamp(address, room.generation);
            page::encode(self.batch.write(address, size), *node, stamp, slots, &geometry);
            leaves.push((*node, Some(address)));
        }
        let new =
            if halves.len() == 1 { Link::Page(room.address) } else { Link::Split(room.address) };
        let found =
            self.batch.cas(geometry.node_address(old.node), expected.to_word(), new.to_word());
        self.last_slow_round().await?;
        if self.batch.word(found) == expected.to_word() {
            self.cx.note_dead(old.page, size);
            self.cx.learn(&leaves);
        } else {
            reached("a rebuild lost the race to publish");
            self.cx.note_dead(room.address, bytes);
        }
        Ok(())
    }
}

/// A new page's node, and its slots with their positions in the old page.
type Half = (layouts::index::Node, Vec<(usize, Slot)>);
