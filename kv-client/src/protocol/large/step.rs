//! One step of a window's transfers: the next bytes of several values, moved by one copy and hashed as
//! they go by.

use std::{ops::Range, sync::Arc};

use fabric::{Buffers, Cost, Direct};
use layouts::{
    Address,
    record::{Spread, Summing},
};

use super::copy::copy;
use crate::protocol::engine::{Pinned, SessionLane, Stop};

/// The bytes in flight. A step is long beside a round trip, and short beside a lease.
const STEP_BYTES: usize = 8 << 20;
/// A mapping has no round trip, and a short step stays in the CPU's cache.
const LEAST_STEP_BYTES: usize = 256 << 10;
/// How much a batch carries of a step of one value, and of several.
const BATCH_BYTES: [u32; 2] = [1 << 20, 4 << 20];

/// Which bytes of its value a share has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// Any number of steps can take turns with these.
    Resumable,
    /// These are in a new record, which does not outlast its pinned section. One step moves them all.
    InRecord,
}

/// What a step moves of one value.
#[derive(Debug)]
pub struct Share {
    /// The index of its call.
    pub call: usize,
    pub part: Part,
    /// After the step: how far the value has got, and the checksums that were completed.
    pub summing: Summing,
    pub sums: Vec<u64>,
    pub cost: Cost,
    spread: Arc<Spread>,
    end: usize,
    /// In how many pieces its bytes were shown.
    pieces: u64,
}

#[derive(Debug)]
pub struct Step {
    extents: Vec<(Address, u32)>,
    shares: Vec<Share>,
    room: usize,
    /// Whether its buffers have just been zeroed, and so are in the CPU's cache.
    pub(super) is_cached: bool,
}

impl Step {
    /// Each suspension that has cut a step of these transfers short halves it, so that one gets through.
    pub fn new(section: &Pinned<impl SessionLane>, setbacks: u32) -> Self {
        let room = match section.cx.geometry.segment_bytes() as usize {
            // Only tests have such segments, and their values must take several steps too.
            bytes @ ..0x1_0000 => 2 * bytes,
            _ if section.is_mapped() => LEAST_STEP_BYTES,
            _ => STEP_BYTES.unbounded_shr(setbacks).max(LEAST_STEP_BYTES),
        };
        Self { extents: Vec::new(), shares: Vec::new(), room, is_cached: false }
    }

    pub fn is_empty(&self) -> bool {
        self.shares.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.room == 0 || self.extents.len() + 1 >= Direct::MAX_EXTENTS
    }

    /// Adds a value's bytes from where `summing` is, and up to `end` if it has room. Returns those.
    pub(super) fn add(
        &mut self,
        (call, part): (usize, Part),
        spread: &Arc<Spread>,
        summing: &Summing,
        end: usize,
    ) -> Range<usize> {
        let (start, before) = (summing.at, self.extents.len());
        let end = if part == Part::InRecord { end } else { end.min(start + self.room / 8 * 8) };
        let most_extents = Direct::MAX_EXTENTS - before - usize::from(part == Part::Resumable);
        self.extents.extend(spread.extents(start..end).take(most_extents));
        let own = &self.extents[before..];
        let bytes: usize = own.iter().map(|it| it.1 as usize).sum();
        self.room = self.room.saturating_sub(bytes) / 8 * 8;
        if bytes > 0 {
            let (cost, end) = (Cost::new(0, own.len() as u64, bytes as u64), start + bytes);
            let (summing, spread) = (summing.clone(), spread.clone());
            self.shares.push(Share {
                call,
                part,
                summing,
                sums: Vec::new(),
                cost,
                spread,
                end,
                pieces: 0,
            });
        }
        start..start + bytes
    }

    /// Carries it out. After an error, no transfer has got any further.
    pub async fn run(
        self,
        section: &mut Pinned<impl SessionLane>,
        buffers: Buffers<'_, '_>,
    ) -> Result<Vec<Share>, Stop> {
        let (Self { extents, mut shares, is_cached, .. }, mut current) = (self, 0);
        let Some(first) = shares.first() else { return Ok(shares) };
        let batch_bytes = BATCH_BYTES[usize::from(shares.iter().any(|it| it.call != first.call))];
        let watcher = &mut |mut bytes: &[u8]| {
            while !bytes.is_empty() {
                let Share { summing, sums, spread, end, pieces, .. } = &mut shares[current];
                *pieces += 1;
                let own;
                (own, bytes) = bytes.split_at(bytes.len().min(*end - summing.at));
                summing.add(own, spread, sums);
                current += usize::from(summing.at == *end);
            }
        };
        let direct = Direct { extents: &extents, buffers, is_cached };
        let is_registered = section.are_registered(direct.buffers());
        let batches = copy(section, direct, batch_bytes, watcher).await?;
        // A card that reaches the buffers itself takes a verb for each piece.
        for share in shares.iter_mut().filter(|_| is_registered && batches.is_none()) {
            share.cost.verbs = share.pieces;
        }
        let mut last_call = None;
        for share in shares.iter_mut().filter(|it| last_call.replace(it.call) != Some(it.call)) {
            share.cost.round_trips = if section.is_mapped() { 0 } else { batches.unwrap_or(1) };
        }
        Ok(shares)
    }
}
