//! Leaves a victim of eviction where it is, if nearly all of it is in use.
//!
//! Copying such a segment would free next to nothing. Its reference bytes are cleared instead, as those of
//! the copies would have been. That of a large value stays: the value has jobs of its own, which would take
//! it for unread.

use fabric::{Batch, hooks::reached};
use layouts::{
    Address,
    control::Extent,
    record::{self, Header, Mark},
    references::{BYTES_PER_REFERENCE, Reference, TOUCHABLE_BYTES},
};

use super::{chunk::Chunk, victim::read_references};
use crate::protocol::engine::{Pinned, SessionLane, Stop, Worker};

/// Where too many records are in use for each to be read, so many stand for the rest.
const SAMPLES: usize = 64;
/// Up to so many bytes are cleared one by one. A WRITE of them all undoes what was set since they were read.
const MOST_SINGLE_BYTES: usize = 512;

/// Says whether it has spared the victim.
pub async fn spare(worker: &mut Worker<impl SessionLane>, victim: Extent) -> Result<bool, Stop> {
    let (geometry, generation) =
        (worker.session().geometry, worker.session().epochs.generation(victim.segment));
    let mut chunk = Chunk::new(generation);
    chunk.start = geometry.segment_start(victim.segment);
    read_references(worker, victim.used, &mut chunk).await?;
    let offsets = (0..victim.used).step_by(BYTES_PER_REFERENCE as usize);
    let in_use =
        Vec::from_iter(offsets.filter(|&it| chunk.uses(it, TOUCHABLE_BYTES, &geometry).is_any()));
    if in_use.is_empty() {
        return Ok(false);
    }
    worker
        .pinned(async |section| {
            let step = if in_use.len() > MOST_SINGLE_BYTES { in_use.len() / SAMPLES } else { 1 };
            let sample = Vec::from_iter(in_use.iter().copied().step_by(step));
            let (bytes, large) = measure(section, &chunk, &sample, victim.used).await?;
            // A sample cannot tell which of the other records are of large values.
            if bytes * (in_use.len() as u64) < u64::from(victim.used / 8 * 7) * sample.len() as u64
                || step > 1 && !large.is_empty()
            {
                return Ok(false);
            }
            reached("a victim was spared");
            section.batch.clear();
            let reference = |offset| Reference::of(chunk.start + offset, generation, &geometry);
            let small = Vec::from_iter(in_use.iter().copied().filter(|it| !large.contains(it)));
            if small.is_empty() {
                return Ok(true);
            }
            clear_reads(&chunk, &small, victim.used, reference, &mut section.batch);
            section.slow_round_trip().await.map(|()| true)
        })
        .await
}

/// Posts what clears the reference bytes that stand for these offsets.
fn clear_reads(
    chunk: &Chunk,
    offsets: &[u32],
    used: u32,
    reference: impl Fn(u32) -> Reference,
    batch: &mut Batch,
) {
    if offsets.len() <= MOST_SINGLE_BYTES {
        return offsets.iter().for_each(|&it| batch.touch((reference(it).address, 0)));
    }
    let (first, bytes) = (reference(0), (used / BYTES_PER_REFERENCE).next_multiple_of(8));
    let cleared = chunk.references.iter().map(|&it| if it == first.read { 0 } else { it });
    batch.write(first.address, bytes).iter_mut().zip(cleared).for_each(|it| *it.0 = it.1);
}

/// The room of the records whose reference bytes stand for these offsets, and which of those are of large values.
async fn measure(
    section: &mut Pinned<impl SessionLane>,
    chunk: &Chunk,
    offsets: &[u32],
    used: u32,
) -> Result<(u64, Vec<u32>), Stop> {
    let (geometry, most_bytes) =
        (section.cx.geometry, BYTES_PER_REFERENCE + record::transfer_bytes(record::OPTIONAL_BYTES));
    section.batch.clear();
    let read = |&offset: &u32| {
        (offset, section.batch.read(chunk.start + offset, most_bytes.min(used - offset)))
    };
    let samples = Vec::from_iter(offsets.iter().map(read));
    section.slow_round_trip().await?;
    let (mut sum, mut large) = (0, Vec::new());
    for &(offset, span) in &samples {
        for start in (0..BYTES_PER_REFERENCE.min(span.bytes)).step_by(Address::ALIGN as usize) {
            let stamp = chunk.stamp(offset + start, &geometry);
            let header = Header::read(&section.batch.data(span)[start as usize..]);
            let header = header.filter(|it| it.is_sound(stamp) && it.mark(stamp) != Mark::Unnamed);
            sum += header.and_then(|it| it.class()).map_or(0, |it| u64::from(it.bytes()));
            large.extend(header.filter(Header::is_large).map(|_| offset));
        }
    }
    Ok((sum, large))
}

#[cfg(test)]
mod tests {
    use layouts::Epoch;

    use super::*;

    /// A WRITE of all the bytes would undo a touch that landed after they were read.
    #[test]
    fn sparing_a_few_records_writes_their_bytes_and_no_other() {
        let (chunk, mut batch) = (Chunk::new(Epoch(0)), Batch::default());
        let reference =
            |offset| Reference { address: Address(0) + offset / BYTES_PER_REFERENCE, read: 1 };
        clear_reads(&chunk, &[0, 6400], 12_800, reference, &mut batch);
        let cleared = Vec::from_iter(batch.touches().iter().map(|it| (it.address.0, it.byte)));
        assert_eq!((batch.verbs().len(), cleared), (0, vec![(0, 0), (100, 0)]));
    }
}
