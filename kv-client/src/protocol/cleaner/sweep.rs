//! Empties victims whose bytes cannot be trusted, by going through the whole index.
//!
//! A damaged record is moved as it is, so that its key goes on reading as corrupt.

use layouts::{
    Moment, SegmentId, Version,
    control::Contents,
    index::{KeyHash, Leaf, Slot},
    record::{self, Header, Record},
};

use super::relocation::successor;
use crate::protocol::{
    engine::{Abort, Pinned, SessionLane, Shortage, Stop, Worker},
    index::{Cause, read_page, rebuild},
};

/// Empties some victims in one pass. Returns how many bytes it moved.
pub async fn sweep(
    worker: &mut Worker<impl SessionLane>,
    victims: &[SegmentId],
) -> Result<u32, Stop> {
    let (mut cursor, mut moved_bytes) = (Some(KeyHash(0)), 0);
    while let Some(hash) = cursor {
        worker.deadline().renew();
        cursor = worker
            .pinned_with_memory(async |section| {
                sweep_page(section, hash, victims, &mut moved_bytes).await
            })
            .await?;
    }
    Ok(moved_bytes)
}

/// Returns the hash to go on from: the same, unless the page was seen to be free of the victims.
async fn sweep_page(
    section: &mut Pinned<impl SessionLane>,
    hash: KeyHash,
    victims: &[SegmentId],
    moved_bytes: &mut u32,
) -> Result<Option<KeyHash>, Abort> {
    let (page, geometry) = (read_page(section, hash).await?, section.cx.geometry);
    let in_victim = |address| geometry.segment_of(address).is_some_and(|it| victims.contains(&it));
    let named: Vec<_> =
        page.slots_where(|it| it.names_record() && in_victim(it.address())).collect();
    if in_victim(page.leaf.page) || named.iter().any(|(_, word)| word.is_frozen()) {
        rebuild(section, page.leaf, Cause::Moving).await?;
    } else if named.is_empty() {
        return Ok(page.leaf.node.next_hash());
    } else {
        for (position, word) in named {
            *moved_bytes += move_slot(section, page.leaf, position, word).await?;
        }
    }
    Ok(Some(hash))
}

async fn move_slot(
    section: &mut Pinned<impl SessionLane>,
    leaf: Leaf,
    position: usize,
    word: Slot,
) -> Result<u32, Abort> {
    let (geometry, bytes) = (section.cx.geometry, word.class().bytes());
    let (mut copy, mut has_sound_head) = (None, false);
    section.batch.clear();
    let is_worth_keeping = word.is_live() && section.cx.view.can_follow(word);
    if let Some(from) = section.cx.view.stamp(word.address()).filter(|_| is_worth_keeping) {
        let span = section.batch.read(word.address(), bytes);
        section.slow_round_trip().await?;
        let mut record = section.batch.data(span).to_vec();
        has_sound_head = Header::read(&record).is_some_and(|it| it.is_sound(from));
        // If this client dies, the node keeps its segment up to the last sound record. So a
        // damaged one is followed by a sound one that nothing names. That filler is not reported as garbage:
        // cleaning would only write another, and a full store would clean for ever.
        let expiry = Record::parse(&record, from).map(|it| it.header.expiry());
        let (is_damaged, expiry) = (expiry.is_none(), expiry.unwrap_or(Moment::NEVER));
        let filler_bytes = if is_damaged { record::MIN_BYTES } else { 0 };
        let total = geometry.segment_bytes().min(bytes + filler_bytes);
        let shortage = Shortage { contents: Contents::MovedRecords, bytes: total };
        let target =
            section.cx.allocate_record(Contents::MovedRecords, total, expiry).ok_or(shortage)?;
        record::restamp(&mut record, from, target.stamp(&geometry));
        if is_damaged {
            let at = total - filler_bytes;
            let stamp = geometry.stamp(target.address + at, target.generation);
            record.resize(total as usize, 0);
            let filler = Header::new(1, 0, Moment::NEVER, None);
            filler.encode(&mut record[at as usize..], b"-", b"", Version::NONE, stamp);
        }
        section.batch.clear();
        section.batch.write(target.address, total).copy_from_slice(&record);
        copy = Some(target.address);
    }
    let slot = geometry.slot_address(leaf.page, position as u32);
    let (new, Pinned { batch, cx, .. }) = (successor(word, copy), &mut *section);
    // A damaged word may name the middle of another record, which a mark would damage too. No reader
    // trusts a record whose head is not sound.
    let found = match has_sound_head {
        true => cx.marks.swap(slot, [word, new], cx.view.epoch(), batch),
        false => batch.cas(slot, word.0, new.0),
    };
    section.round_trip().await?;
    let Some(copy) = copy else {
        if word.is_live() && word.is_large() {
            section.cx.reports.add_uncounted_garbage();
        }
        return Ok(0);
    };
    if section.batch.word(found) == word.0 {
        return Ok(bytes);
    }
    section.cx.note_garbage(copy, bytes);
    Ok(0)
}
