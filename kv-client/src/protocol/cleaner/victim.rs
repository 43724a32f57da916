//! Empties a **victim**, a sealed segment that the node wants back: goes through its records or pages,
//! and has each moved that is still named.

use fabric::hooks::reached;
use layouts::{
    Address,
    control::{Extent, Keep},
    index::{Leaf, page},
    record::Found,
};

use super::{
    chunk::Chunk,
    relocation::{Relocations, Totals},
};
use crate::protocol::{
    engine::{SessionLane, Stop, Worker},
    index::{Cause, rebuild},
    large::read_into,
};

/// How much of a victim is read at a time, or half of a small one. It stays in the CPU's cache while it is worked on.
const CHUNK_BYTES: u32 = 128 << 10;
/// How much is read after a bulk record, since the next is likely to be one too.
const HEAD_BYTES: u32 = 8 << 10;

/// The result of going through a victim from its start.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cleaned {
    pub moved_bytes: u32,
    pub evicted_keys: u32,
    /// Some bytes were no sound record or page. The index may name them all the same.
    pub has_gap: bool,
}

/// Sees to it that nothing names any sound record or page in a victim.
pub async fn clean(
    worker: &mut Worker<impl SessionLane>,
    victim: Extent,
    keep: Keep,
) -> Result<Cleaned, Stop> {
    match victim.contents.is_pages() {
        true => clean_pages(worker, victim).await,
        false => clean_records(worker, victim, keep).await,
    }
}

async fn clean_pages(
    worker: &mut Worker<impl SessionLane>,
    victim: Extent,
) -> Result<Cleaned, Stop> {
    let geometry = worker.session().geometry;
    let start = geometry.segment_start(victim.segment);
    let generation = worker.session().epochs.generation(victim.segment);
    let (mut cleaned, mut header) = (Cleaned::default(), Vec::new());
    for number in 0..victim.used / geometry.page_bytes() {
        let page = start + number * geometry.page_bytes();
        read_victim(worker, page, page::HEADER_BYTES, &mut header).await?;
        match page::node(&header, geometry.stamp(page, generation), &geometry) {
            Some(node) => cleaned.moved_bytes += move_page(worker, Leaf { node, page }).await?,
            None => cleaned.has_gap = true,
        }
    }
    Ok(cleaned)
}

/// Rebuilds a page if it is current. Returns how many bytes that moved.
async fn move_page(worker: &mut Worker<impl SessionLane>, leaf: Leaf) -> Result<u32, Stop> {
    let was_current = worker
        .pinned_with_memory(async |section| rebuild(section, leaf, Cause::Moving).await)
        .await?;
    Ok(if was_current { worker.session().geometry.page_bytes() } else { 0 })
}

/// The node retires a victim only when this cleaner has reported it empty. So what is read of a
/// victim stays true after the section ends.
pub(super) async fn read_victim(
    worker: &mut Worker<impl SessionLane>,
    at: Address,
    bytes: u32,
    out: &mut Vec<u8>,
) -> Result<(), Stop> {
    worker.deadline().renew();
    out.resize(bytes as usize, 0);
    worker.pinned(async |section| read_into(section, at, out).await).await
}

/// Reads the reference bytes of a stretch of the log, from the start of a chunk.
pub(super) async fn read_references(
    worker: &mut Worker<impl SessionLane>,
    bytes: u32,
    chunk: &mut Chunk,
) -> Result<(), Stop> {
    let geometry = worker.session().geometry;
    let [first, last] = [0, bytes].map(|it| geometry.reference_address(chunk.start + it).0);
    let (first, end) = (first & !7, (last + 2).next_multiple_of(8));
    (chunk.references_start, chunk.tick) = (Address(first), worker.session().tick());
    read_victim(worker, Address(first), (end - first) as u32, &mut chunk.references).await
}

async fn clean_records(
    worker: &mut Worker<impl SessionLane>,
    victim: Extent,
    keep: Keep,
) -> Result<Cleaned, Stop> {
    let geometry = worker.session().geometry;
    let start = geometry.segment_start(victim.segment);
    let mut chunk = Chunk::new(worker.session().epochs.generation(victim.segment));
    let (mut relocations, mut cleaned) = (Relocations::new(keep), Cleaned::default());
    let chunk_bytes = CHUNK_BYTES.min(geometry.segment_bytes() / 2);
    let (mut offset, mut next_bytes) = (0, chunk_bytes);
    while offset < victim.used {
        let (first, bytes) = (offset, next_bytes.min(victim.used - offset));
        chunk.start = start + first;
        read_victim(worker, chunk.start, bytes, &mut chunk.bytes).await?;
        if geometry.shape().evicts {
            read_references(worker, bytes, &mut chunk).await?;
        }
        let (now, mut needed) = (worker.session().clock.now(), None);
        while offset < first + bytes && needed.is_none() {
            while offset < first + bytes && needed.is_none() && !relocations.is_full() {
                if let Some(room) =
                    chunk.unnamed_at(offset - first, victim.used - offset, &geometry)
                {
                    reached("the cleaner skipped an unnamed record");
                    offset += room;
                    continue;
                }
                match chunk.record_at(offset - first, victim.used - offset, &geometry) {
                    Found::Record(record, room) => {
                        relocations.add(&chunk, offset - first, (record, room), now, &geometry);
                        offset += room;
                    }
                    Found::Cut(bytes) => needed = Some(bytes.next_multiple_of(Address::ALIGN)),
                    Found::Gap => (cleaned.has_gap, offset) = (true, offset + Address::ALIGN),
                }
            }
            worker.deadline().renew();
            let Totals { moved_bytes, evicted_keys } = relocations.run(worker, &mut chunk).await?;
            cleaned.moved_bytes += moved_bytes;
            cleaned.evicted_keys += evicted_keys;
        }
        let ends_in_bulk = offset > first + bytes + geometry.plain_bytes() / 2;
        next_bytes = if ends_in_bulk { HEAD_BYTES } else { chunk_bytes.max(needed.unwrap_or(0)) };
    }
    Ok(cleaned)
}
