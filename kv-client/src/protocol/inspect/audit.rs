//! Counts what the index holds, and checks it, a page at a time while others work.

use std::collections::HashMap;

use layouts::{
    Address,
    index::{KeyHash, Slot},
};

use crate::{
    Damage,
    protocol::{
        engine::{Pinned, SessionLane, Stop, Worker},
        index::{Page, Part, Reading, read_page, read_records},
    },
};

/// How closely an audit looks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    /// It counts the slots, and reads no record.
    Count,
    /// It also checks the record of each slot.
    Check,
}

/// What some pages hold.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Audit {
    pub keys: u64,
    pub live_bytes: u64,
    pub index_bytes: u64,
    pub slots: u64,
    pub damage: Vec<Damage>,
    /// The keys and addresses of live records too large to check with their page.
    pub unchecked: Vec<(Vec<u8>, u64)>,
}

/// Adds the page that serves `hash` to an audit. Returns the hash
/// to go on from. After an error, it has added nothing.
pub async fn audit_page(
    worker: &mut Worker<impl SessionLane>,
    hash: KeyHash,
    depth: Depth,
    audit: &mut Audit,
) -> Result<Option<KeyHash>, Stop> {
    worker
        .pinned(async |section| {
            let page = loop {
                let page = read_page(section, hash).await?;
                if depth == Depth::Count || check(section, &page, audit).await? {
                    break page;
                }
            };
            for (_, word) in page.slots_where(Slot::is_live) {
                audit.keys += 1;
                audit.live_bytes += u64::from(word.class().bytes());
            }
            audit.index_bytes += u64::from(section.cx.geometry.page_bytes());
            audit.slots += page.slots.len() as u64;
            Ok(page.leaf.node.next_hash())
        })
        .await
}

/// Adds the damage in a page to an audit, or else says that it must be read again.
async fn check(
    section: &mut Pinned<impl SessionLane>,
    page: &Page,
    audit: &mut Audit,
) -> Result<bool, Stop> {
    let named: Vec<_> = page.slots_where(Slot::names_record).collect();
    let (mut damage, mut unchecked) = (Vec::new(), Vec::new());
    let (mut positions, mut pairs) = (HashMap::new(), Vec::new());
    damage.extend(page.has_bad_header.then_some(Damage::Page(page.leaf.page.0)));
    let visit = |index: usize, reading: Reading<'_>| {
        let (position, word) = named[index];
        match reading {
            // Nothing depends on a deleted record but the key that it names.
            Reading::Damaged(key) if word.is_live() || key.is_none() => {
                let Address(address) = word.address();
                damage.push(Damage::Record { address, key });
            }
            Reading::Damaged(_) => {}
            Reading::Sound { key, .. } => {
                if word.is_live() && !Part::Whole.covers(word) {
                    unchecked.push((key.to_vec(), word.address().0));
                }
                let other = positions.insert(key.to_vec(), position);
                pairs.extend(other.map(|other| (key.to_vec(), [other, position])));
            }
        }
    };
    let is_current = read_records(section, page.leaf, &named, Part::Whole, visit).await?;

    // A READ is no snapshot: the key may have left one slot for good and taken the other.
    for (key, pair) in pairs {
        section.batch.clear();
        let address = |position| section.cx.geometry.slot_address(page.leaf.page, position as u32);
        let words = pair.map(|position| section.batch.read(address(position), 8));
        section.slow_round_trip().await?;
        if words.iter().all(|&span| Slot(section.batch.word(span)).names_record()) {
            damage.push(Damage::DuplicateKey(key));
        }
    }
    if is_current {
        audit.damage.append(&mut damage);
        audit.unchecked.append(&mut unchecked);
    }
    Ok(is_current)
}
