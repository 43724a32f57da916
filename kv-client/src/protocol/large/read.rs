//! Reads a bulk value, and checks it against its manifest.

use fabric::hooks::reached;
use layouts::{
    Address, Geometry,
    index::Slot,
    record::{Header, Manifest, Sum},
};

use super::{
    stream::{Chain, pull},
    transfer::{Progress, Transfer},
};
use crate::{
    Error,
    protocol::engine::{Pinned, SessionLane, Stop},
};

/// A value that has no buffer of its own gets its memory this much at a time, so that zeroing it
/// brings it into the CPU's cache and costs no more.
const GROWTH_BYTES: u32 = 256 << 10;

/// Where a value is read to.
pub enum Destination<'a, 'b> {
    /// The caller's buffers, which have room for it.
    Buffers(&'a mut [&'b mut [u8]]),
    /// The end of a vector. After a pause, a suspension or an error, the vector is as it was.
    Vector(&'a mut Vec<u8>),
}

/// Where the pieces of a bulk value are.
pub struct Layout {
    pub header: Header,
    record: Address,
    manifest: Manifest,
    /// The front, and then a share of each whole segment.
    pieces: Vec<(Address, u32)>,
}

impl Layout {
    /// Of the record that a transfer holds, which `word` names.
    pub fn new(
        transfer: &Transfer,
        word: Slot,
        key_bytes: usize,
        geometry: Geometry,
    ) -> Result<Self, Error> {
        let (header, body) = transfer.record.as_ref().expect("the record was read");
        let damaged = || Error::bad_record(word.address());
        let size =
            header.size().filter(|_| header.class() == Some(word.class())).ok_or_else(damaged)?;
        let manifest = Manifest::parse(body, key_bytes, size, &geometry).ok_or_else(damaged)?;
        let front = (word.address() + header.covered_end() as u32, size.front_bytes(&geometry));
        let pieces = [front].into_iter().chain(size.shares(&manifest.segments, geometry)).collect();
        Ok(Self { header: *header, record: word.address(), manifest, pieces })
    }

    /// Reads the pieces that the transfer still lacks.
    pub async fn read(
        &self,
        section: &mut Pinned<impl SessionLane>,
        transfer: &mut Transfer,
        destination: Destination<'_, '_>,
    ) -> Result<Progress, Stop> {
        match destination {
            Destination::Buffers(buffers) => {
                let done = self.bytes_of(transfer.pieces_done);
                let chain = &mut Chain::new(buffers.iter_mut().map(|it| &mut **it), done);
                self.read_pieces(section, transfer, async |section, (address, bytes), sum| {
                    pull(section, address, bytes, chain, sum).await
                })
                .await
            }
            Destination::Vector(values) => {
                let start = values.len();
                values.try_reserve(self.header.value_bytes()).map_err(Error::not_applied)?;
                values.append(&mut transfer.partial_value);
                let result = self.read_pieces(section, transfer, async |section, piece, sum| {
                    append(section, piece, values, sum).await
                });
                let result = result.await;
                match result {
                    Ok(Progress::Done) => {}
                    Ok(Progress::Paused) | Err(Stop::Suspended) => {
                        values.truncate(start + self.bytes_of(transfer.pieces_done));
                        transfer.partial_value = values.split_off(start);
                    }
                    Err(_) => values.truncate(start),
                }
                result
            }
        }
    }

    async fn read_pieces<L: SessionLane>(
        &self,
        section: &mut Pinned<L>,
        transfer: &mut Transfer,
        mut read_piece: impl AsyncFnMut(&mut Pinned<L>, (Address, u32), &mut Sum) -> Result<(), Stop>,
    ) -> Result<Progress, Stop> {
        for &piece in &self.pieces[transfer.pieces_done..] {
            if section.should_pause() {
                reached("a long read paused");
                return Ok(Progress::Paused);
            }
            // A suspension may cut the piece short, and the sum must then be as it was.
            let mut sum = transfer.rest_sum.clone();
            read_piece(section, piece, &mut sum).await?;
            if transfer.pieces_done == 0 {
                self.check(section, sum.finish(), self.manifest.front_sum).await?;
            } else if transfer.pieces_done + 1 == self.pieces.len() {
                self.check(section, sum.finish(), self.manifest.rest_sum).await?;
            } else {
                transfer.rest_sum = sum;
            }
            transfer.pieces_done += 1;
        }
        section.deadline.renew();
        Ok(Progress::Done)
    }

    /// A card may finish a long READ after a suspension, from memory that has been reused. It refuses
    /// the next, so a value counts as damaged only if one more READ is answered.
    async fn check(
        &self,
        section: &mut Pinned<impl SessionLane>,
        found: u64,
        expected: u64,
    ) -> Result<(), Stop> {
        if found == expected {
            return Ok(());
        }
        section.batch.clear();
        section.batch.read(self.record, 8);
        section.final_round_trip().await?;
        Err(Error::bad_record(self.record).into())
    }

    /// The bytes of the first so many pieces.
    fn bytes_of(&self, pieces: usize) -> usize {
        self.pieces[..pieces].iter().map(|it| it.1 as usize).sum()
    }
}

async fn append(
    section: &mut Pinned<impl SessionLane>,
    (address, bytes): (Address, u32),
    values: &mut Vec<u8>,
    sum: &mut Sum,
) -> Result<(), Stop> {
    for at in (0..bytes).step_by(GROWTH_BYTES as usize) {
        let (end, step) = (values.len(), GROWTH_BYTES.min(bytes - at));
        values.resize(end + step as usize, 0);
        pull(section, address + at, step, &mut Chain::new([&mut values[end..]], 0), sum).await?;
    }
    Ok(())
}
