//! Writes a value's bytes ahead of the start of its record, which has the checksums and goes with the CAS (I2).

use std::sync::Arc;

use fabric::Batch;
use layouts::{
    Geometry, Run, Stamp, Version,
    control::WholeGrant,
    index::{KeyHash, Slot},
    record::{Division, Head, Header, Manifest, Size, Spread, Sum, Summing},
};

use super::{
    chain::{gather, slices},
    step::{Part, Share, Step},
};
use crate::{
    Call,
    protocol::engine::{Pinned, SessionLane, Shortage, Stop},
    state::Allocation,
};

/// So many runs have their owners written in the batch of the CAS. Any others take round trips before it.
const RUNS_WITH_SWAP: usize = 32;

/// The memory outside its record that a value has been given, until a slot has named it.
#[derive(Debug, Default)]
pub enum Memory {
    #[default]
    None,
    Segments(WholeGrant),
    Blocks(Vec<Run>),
}

/// What keeps a write out of a step.
#[derive(Clone, Copy, Debug)]
pub enum Lack {
    /// Its blocks, or its whole segments.
    Memory,
    Record(Shortage),
}

/// A record that is allocated, and has bytes of the value that go before its start does.
#[derive(Debug)]
pub struct Staged {
    pub record: Allocation,
    pub word: Slot,
    pub header: Header,
    pub version: Version,
    /// Of those bytes, once they are written.
    pub sum: Option<u64>,
}

#[derive(Debug, Default)]
pub struct Writing {
    pub memory: Memory,
    pub staged: Option<Staged>,
    /// Where in that memory the value goes, and how far it has got.
    spread: Option<Arc<Spread>>,
    summing: Summing,
    sums: Vec<u64>,
    /// How many of its runs have had their owners written.
    owned_runs: usize,
}

impl Writing {
    /// The version by which the node knows its whole segments.
    pub fn granted_version(&self) -> Option<Version> {
        if let Memory::Segments(grant) = &self.memory { Some(grant.version) } else { None }
    }

    fn runs(&self) -> &[Run] {
        if let Memory::Blocks(runs) = &self.memory { runs } else { &[] }
    }

    /// Whether all that goes outside the record has been written.
    pub fn has_filled_memory(&self) -> bool {
        self.spread.as_ref().is_some_and(|it| it.bytes() == self.summing.at)
    }

    /// Whether it has too many runs for the batch of its CAS, and needs [`Self::write_owners`].
    pub fn lacks_owners(&self) -> bool {
        self.runs().len() > self.owned_runs + RUNS_WITH_SWAP
    }

    pub async fn write_owners(
        &mut self,
        hash: KeyHash,
        section: &mut Pinned<impl SessionLane>,
    ) -> Result<(), Stop> {
        write_owners(self.runs(), hash, section).await?;
        self.owned_runs = self.runs().len();
        Ok(())
    }

    /// Adds the next bytes for its memory to a step. Says whether those are the last.
    pub fn add_memory<'a>(
        &mut self,
        (index, call): (usize, &'a Call<'a>),
        size: Size,
        (step, buffers): (&mut Step, &mut Vec<&'a [u8]>),
        geometry: &Geometry,
    ) -> bool {
        let spread = self.spread.get_or_insert_with(|| {
            Arc::new(match &self.memory {
                Memory::Segments(grant) => Spread::whole(size.shares(&grant.segments, *geometry)),
                Memory::Blocks(runs) => division(call, geometry).spread(runs, geometry),
                Memory::None => unreachable!("its memory was checked"),
            })
        });
        let own = step.add((index, Part::Resumable), spread, &self.summing, spread.bytes());
        let front = if size.is_in_blocks() { 0 } else { size.front_bytes(geometry) as usize };
        buffers
            .extend(slices(call.value.parts().iter().copied(), front + own.start..front + own.end));
        own.end == spread.bytes()
    }

    /// Adds the bytes for its staged record to a step.
    pub fn add_record<'a>(
        &self,
        (index, call): (usize, &'a Call<'a>),
        (step, buffers): (&mut Step, &mut Vec<&'a [u8]>),
    ) {
        let Staged { record, header, version, .. } = *self.staged.as_ref().expect("it is staged");
        let (mut summing, mut start) = (Summing::default(), header.covered_end());
        let mut skipped = 0;
        if header.size().is_none() {
            let front = plain_front(header, call, version).1;
            summing.partial.insert(Sum::default()).add(&front[8..]);
            (start, skipped) = (front.len(), front.len() - header.key_end());
        }
        let bytes = header.end() - start;
        let spread = Arc::new(Spread::whole([(record.address + start as u32, bytes as u32)]));
        step.add((index, Part::InRecord), &spread, &summing, bytes);
        buffers.extend(slices(call.value.parts().iter().copied(), skipped..skipped + bytes));
    }

    /// Takes what a step has written for it.
    pub fn absorb(&mut self, mut share: Share) {
        match (share.part, &mut self.staged) {
            (Part::InRecord, Some(staged)) => staged.sum = share.sums.pop(),
            _ => {
                self.summing = share.summing;
                self.sums.append(&mut share.sums);
            }
        }
    }

    /// The body of its head.
    pub fn head(&self, call: &Call<'_>, geometry: &Geometry) -> Vec<u8> {
        let remainder = &gather(call.value.parts(), self.summing.at..call.value.len());
        Head { runs: self.runs().to_vec(), sums: self.sums.clone(), remainder }.encode(geometry)
    }

    /// Posts what is left of the owner table.
    pub fn post_owners(&self, hash: KeyHash, batch: &mut Batch, geometry: &Geometry) {
        self.runs()[self.owned_runs..]
            .iter()
            .for_each(|&it| post_owners(it, hash, batch, geometry));
    }

    /// Posts the start of a staged record, whose other bytes have been written.
    pub fn post_start(&self, staged: &Staged, call: &Call<'_>, stamp: Stamp, batch: &mut Batch) {
        let &Staged { record, header, version, sum, .. } = staged;
        let empty = || Sum::default().finish();
        if header.size().is_none() {
            let (header, front) = plain_front(header, call, version);
            let out = batch.write(record.address, front.len() as u32);
            out.copy_from_slice(&front);
            return header.seal(out, sum.unwrap_or_else(empty), stamp);
        }
        let manifest = Manifest {
            front_sum: sum.unwrap_or_else(empty),
            rest_sum: self.sums.first().copied().unwrap_or_else(empty),
            segments: if let Memory::Segments(it) = &self.memory {
                it.segments.clone()
            } else {
                Vec::new()
            },
        };
        let out = batch.write(record.address, header.covered_end() as u32);
        header.encode(out, call.key, &manifest.encode(call.key.len()), version, stamp);
    }
}

fn division(call: &Call<'_>, geometry: &Geometry) -> Division {
    Division::of(call.key.len(), call.value.len(), geometry)
}

/// A plain record up to the first whole word of its value, without its checksum.
fn plain_front(header: Header, call: &Call<'_>, version: Version) -> (Header, Vec<u8>) {
    let bytes = header.key_end().wrapping_neg() % 8;
    header.front(call.key, &gather(call.value.parts(), 0..bytes), version)
}

/// Posts a run's part of the owner table. It must land before a slot names the run.
fn post_owners(run: Run, hash: KeyHash, batch: &mut Batch, geometry: &Geometry) {
    let (address, bytes) = geometry.owners_of(run);
    batch.write(address, bytes).as_chunks_mut().0.fill(hash.0.to_le_bytes());
}

/// Writes the owners of any number of runs.
pub async fn write_owners(
    mut runs: &[Run],
    hash: KeyHash,
    section: &mut Pinned<impl SessionLane>,
) -> Result<(), Stop> {
    while !runs.is_empty() {
        section.batch.clear();
        while let Some(&run) = (!section.batch.is_full()).then(|| runs.split_off_first()).flatten()
        {
            post_owners(run, hash, &mut section.batch, &section.cx.geometry);
        }
        section.slow_round_trip().await?;
    }
    Ok(())
}
