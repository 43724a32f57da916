//! Replaces a page by one or two: get the memory, freeze, write, publish with one CAS.
//!
//! Nobody holds a lock. Anyone may do these steps for any page at any time, and the first to
//! publish wins. Freezing comes first because a write that landed in the old page after it was
//! copied would be lost (I3). The memory comes before that, because a section cannot wait for it.

use fabric::{
    hooks::{Mistake, planted, reached},
    invariant,
};
use layouts::{
    control::Contents,
    index::{DirectoryWord, KeyHash, Leaf, Slot, page},
};

use super::page::{Page, Part, Reading, read_records};
use crate::{
    Error,
    protocol::engine::{Abort, Pinned, SessionLane, Shortage, Stop},
};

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

/// Sees to it that the directory names this page no longer. Says whether it still did.
pub async fn rebuild(
    section: &mut Pinned<impl SessionLane>,
    leaf: Leaf,
    cause: Cause,
) -> Result<bool, Abort> {
    let Some((mut page, own_word)) = read_if_current(section, leaf).await? else {
        reached("a page was already rebuilt");
        return Ok(false);
    };
    let geometry = section.cx.geometry;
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
        !matches!(cause, Cause::Moving) && section.cx.segments.reserve(Contents::Pages, 2 * size);
    if !may_grow && matches!(cause, Cause::Crowded(_)) {
        return Err(Shortage { contents: Contents::Pages, bytes: 2 * size }.into());
    }
    if !may_grow && !section.cx.segments.reserve(Contents::MovedPages, size) {
        return Err(Shortage { contents: Contents::MovedPages, bytes: size }.into());
    }

    freeze(section, &mut page).await?;
    invariant!(
        page.slots.iter().all(|it| it.is_frozen() || !it.names_record()),
        "I3: a page is copied only once none of its keys can change"
    );
    let live: Vec<_> = page.slots_where(Slot::is_live).collect();
    let is_dense = live.len() * 100 > page.slots.len() * SPLIT_PERCENT;
    let halves = match may_grow && may_deepen && (is_dense || stays_crowded(&page)) {
        true => divide(section, leaf, &live).await?.into(),
        false => vec![(leaf.node, live)],
    };
    let contents = if may_grow { Contents::Pages } else { Contents::MovedPages };
    publish(section, leaf, own_word, &halves, contents).await.map(|()| true)
}

/// The page and the directory's word for it, if that word names it.
async fn read_if_current(
    section: &mut Pinned<impl SessionLane>,
    leaf: Leaf,
) -> Result<Option<(Page, DirectoryWord)>, Stop> {
    let geometry = section.cx.geometry;
    section.batch.clear();
    let nodes = [leaf.node, leaf.node.parent().unwrap_or(leaf.node)];
    let words = nodes.map(|node| section.batch.read(geometry.node_address(node), 8));
    let bytes = section.batch.read(leaf.page, geometry.page_bytes());
    section.slow_round_trip().await?;
    let [own_word, parent] = words.map(|span| DirectoryWord::from_word(section.batch.word(span)));
    let is_current = own_word.page(leaf.node, parent, &geometry) == Some(leaf.page)
        || planted(Mistake::HelperSkipsDirectory);
    Ok(is_current.then(|| (Page::new(leaf, section.batch.data(bytes), &section.cx), own_word)))
}

/// Freezes every slot that names a record, and the first unused one of each bucket. Slots are
/// taken in order, so none can be taken after that.
async fn freeze(section: &mut Pinned<impl SessionLane>, page: &mut Page) -> Result<(), Stop> {
    let geometry = section.cx.geometry;
    let bucket_slots = usize::from(geometry.shape().bucket_slots);
    let mut posted = Vec::new();
    loop {
        section.batch.clear();
        for (bucket, words) in page.slots.chunks(bucket_slots).enumerate() {
            let first_unused = words.iter().position(|word| word.is_unused());
            let first_unused = first_unused.filter(|_| !planted(Mistake::LeaveEmptySlotsUnfrozen));
            for (index, word) in words.iter().enumerate() {
                if !word.is_frozen() && (word.names_record() || Some(index) == first_unused) {
                    let position = bucket * bucket_slots + index;
                    let slot = geometry.slot_address(page.leaf.page, position as u32);
                    posted.push((position, section.batch.cas(slot, word.0, word.frozen().0)));
                }
            }
        }
        if posted.is_empty() {
            return Ok(());
        }
        section.slow_round_trip().await?;
        for (position, span) in posted.drain(..) {
            let (found, word) = (Slot(section.batch.word(span)), &mut page.slots[position]);
            *word = if found == *word { found.frozen() } else { found };
        }
    }
}

/// Shares the live slots out between the two children.
async fn divide(
    section: &mut Pinned<impl SessionLane>,
    leaf: Leaf,
    live: &[(usize, Slot)],
) -> Result<[Half; 2], Stop> {
    reached("a page was split");
    let (mut hashes, geometry) = (vec![None; live.len()], section.cx.geometry);
    read_records(section, leaf, live, Part::Key, |index, reading| {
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
    section: &mut Pinned<impl SessionLane>,
    old: Leaf,
    expected: DirectoryWord,
    halves: &[Half],
    contents: Contents,
) -> Result<(), Abort> {
    let geometry = section.cx.geometry;
    let size = geometry.page_bytes();
    let bytes = size * halves.len() as u32;
    let new_pages =
        section.cx.segments.allocate(contents, bytes).ok_or(Shortage { contents, bytes })?;
    section.batch.clear();
    let mut leaves = Vec::new();
    for ((node, slots), address) in halves.iter().zip([new_pages.address, new_pages.address + size])
    {
        let slots = slots.iter().map(|&(position, word)| (position, word.thawed()));
        let stamp = geometry.stamp(address, new_pages.generation);
        page::encode(section.batch.write(address, size), *node, stamp, slots, &geometry);
        leaves.push((*node, Some(address)));
    }
    let new = if halves.len() == 1 {
        DirectoryWord::Page(new_pages.address)
    } else {
        DirectoryWord::Split(new_pages.address)
    };
    let found =
        section.batch.cas(geometry.node_address(old.node), expected.to_word(), new.to_word());
    section.final_round_trip().await?;
    if section.batch.word(found) == expected.to_word() {
        section.cx.note_garbage(old.page, size);
        section.cx.view.learn_directory(&leaves);
    } else {
        reached("a rebuild lost the race to publish");
        section.cx.note_garbage(new_pages.address, bytes);
    }
    Ok(())
}

/// A new page's node, and its slots with their positions in the old page.
type Half = (layouts::index::TrieNode, Vec<(usize, Slot)>);
