//! Writes a bulk value: its whole segments first, and then its record, which a CAS will name (I2).

use fabric::hooks::reached;
use layouts::{
    Version,
    record::{Header, Manifest, Size, Sum},
};

use super::{
    stream::{Chain, push},
    transfer::{Progress, Transfer},
};
use crate::{
    Call,
    protocol::engine::{Pinned, SessionLane, Stop},
    state::Allocation,
};

/// Writes the whole segments that the transfer still lacks. It pauses if none are granted yet.
pub async fn write_segments(
    section: &mut Pinned<impl SessionLane>,
    transfer: &mut Transfer,
    call: &Call<'_>,
    size: Size,
) -> Result<Progress, Stop> {
    let (geometry, Transfer { grant, pieces_done, rest_sum, .. }) = (section.cx.geometry, transfer);
    let segments = grant.as_ref().map_or(&[][..], |it| &it.segments);
    if segments.len() < size.segments as usize {
        return Ok(Progress::Paused);
    }
    // With no time left the record would be allocated and not written, which leaves a gap.
    section.deadline.remaining().ok_or(Stop::TimedOut)?;
    let written =
        size.front_bytes(&geometry) as usize + *pieces_done * geometry.segment_bytes() as usize;
    let rest = &mut Chain::new(call.value.parts().iter().copied(), written);
    for (address, bytes) in size.shares(segments, geometry).skip(*pieces_done) {
        if section.should_pause() {
            reached("a long write paused");
            return Ok(Progress::Paused);
        }
        // A suspension may cut the piece short, and the sum must then be as it was.
        let mut sum = rest_sum.clone();
        push(section, address, bytes, rest, &mut sum).await?;
        (*pieces_done, *rest_sum) = (*pieces_done + 1, sum);
    }
    Ok(if section.should_pause() { Progress::Paused } else { Progress::Done })
}

/// Writes the front of the value, and then the header of its record, which has the checksums.
pub async fn write_record(
    section: &mut Pinned<impl SessionLane>,
    transfer: &Transfer,
    call: &Call<'_>,
    (header, version): (Header, Version),
    record: Allocation,
) -> Result<(), Stop> {
    let geometry = section.cx.geometry;
    let front_bytes = header.size().expect("the value is bulk").front_bytes(&geometry);
    let (head_bytes, mut front_sum) = (header.covered_end() as u32, Sum::default());
    let front = &mut Chain::new(call.value.parts().iter().copied(), 0);
    push(section, record.address + head_bytes, front_bytes, front, &mut front_sum).await?;
    let manifest = Manifest {
        front_sum: front_sum.finish(),
        rest_sum: transfer.rest_sum.finish(),
        segments: transfer.grant.as_ref().map(|it| it.segments.clone()).unwrap_or_default(),
    };
    section.batch.clear();
    let out = section.batch.write(record.address, head_bytes);
    header.encode(
        out,
        call.key,
        &manifest.encode(call.key.len()),
        version,
        record.stamp(&geometry),
    );
    section.final_round_trip().await?;
    section.deadline.renew();
    Ok(())
}
