//! Copies between the region and the caller's buffers: directly where the lane can reach those, and
//! elsewhere through the batch.

use fabric::{Buffers, Direct, Piece, Watcher};
use layouts::Address;

use crate::protocol::engine::{Pinned, SessionLane, Stop};

/// Carries out a copy, whose WRITEs start on words and may spoil the rest of their last. A batch carries
/// no more than `batch_bytes` of it, since a card pins that much. Returns the round trips of
/// the batches, or none if it went directly.
pub async fn copy(
    section: &mut Pinned<impl SessionLane>,
    mut direct: Direct<'_, '_>,
    batch_bytes: u32,
    watcher: &mut Watcher<'_>,
) -> Result<Option<u64>, Stop> {
    if section.copy_directly(&mut direct, watcher).await? {
        return Ok(None);
    }
    let cut = |&(address, bytes): &(Address, u32)| {
        let starts = (0..bytes).step_by(batch_bytes as usize);
        starts.map(move |at| (address + at, batch_bytes.min(bytes - at)))
    };
    let extents = Vec::from_iter(direct.extents.iter().flat_map(cut));
    let mut direct = Direct { extents: &extents, ..direct };
    let (mut pieces, mut left, mut round_trips) =
        (direct.pieces(usize::MAX).into_iter(), &extents[..], 0);
    while !left.is_empty() {
        let sums = left.iter().scan(0, |sum, it| Some(*sum + it.1).inspect(|&it| *sum = it));
        let own;
        (own, left) = left.split_at(sums.take_while(|&it| it <= batch_bytes).count());
        section.deadline.remaining().ok_or(Stop::TimedOut)?;
        round_trips += through_batch(section, own, (&mut direct, &mut pieces), watcher).await?;
    }
    Ok(Some(round_trips))
}

/// Moves some extents, whose pieces come next, with one verb for each.
async fn through_batch(
    section: &mut Pinned<impl SessionLane>,
    extents: &[(Address, u32)],
    (direct, pieces): (&mut Direct<'_, '_>, &mut impl Iterator<Item = Piece>),
    watcher: &mut Watcher<'_>,
) -> Result<u64, Stop> {
    let mut next = || pieces.next().expect("the pieces cover the extents");
    section.batch.clear();
    match &mut direct.buffers {
        Buffers::Write(buffers) => {
            for &(address, bytes) in extents {
                let out = section.batch.write(address, bytes.next_multiple_of(8));
                let (mut rest, padding) = out.split_at_mut(bytes as usize);
                padding.fill(0);
                while !rest.is_empty() {
                    let Piece { buffer, range, .. } = next();
                    let part = rest.split_off_mut(..range.len()).expect("it is in its extent");
                    part.copy_from_slice(&buffers[buffer][range]);
                    watcher(part);
                }
            }
            Ok(1 + section.round_trip().await?)
        }
        Buffers::Read(buffers) => {
            let spans = Vec::from_iter(extents.iter().map(|&(Address(start), bytes)| {
                let skipped = start as u32 % 8;
                let span =
                    section.batch.read(Address(start & !7), (skipped + bytes).next_multiple_of(8));
                (span, skipped as usize..(skipped + bytes) as usize)
            }));
            section.round_trip().await?;
            for (span, wanted) in spans {
                let mut rest = &section.batch.data(span)[wanted];
                while !rest.is_empty() {
                    let Piece { buffer, range, .. } = next();
                    let part = rest.split_off(..range.len()).expect("it is in its extent");
                    buffers[buffer][range].copy_from_slice(part);
                    watcher(part);
                }
            }
            Ok(1)
        }
    }
}

/// Fills a buffer, which is not empty, from one segment or from the reference bytes.
pub async fn read_into(
    section: &mut Pinned<impl SessionLane>,
    address: Address,
    buffer: &mut [u8],
) -> Result<(), Stop> {
    let bytes = buffer.len() as u32;
    let (extents, buffers) = (&[(address, bytes)], Buffers::Read(&mut [buffer]));
    copy(section, Direct::new(extents, buffers), bytes, &mut |_| {}).await.map(drop)
}
