//! The mapped fast path. On `shm`, building a batch costs more than the loads that it stands for.
//!
//! A machine's first two rounds are nearly always its buckets and then one record, so here it is fed
//! those straight from the mapping. It decides as it always does, and asks for anything else in a batch.
//!
//! The hazard: the node may have fenced this client and reused the memory, and a plain load does not
//! fail as a READ would. So the lane's revoked flag is checked after the loads, and if it is set,
//! all that the machines concluded is retracted (I5).

use std::sync::atomic::{Ordering, fence};

use fabric::{Lane, Region, hooks::reached};
use layouts::{
    Address,
    index::{MAX_BUCKET_SLOTS, Slot},
};

use super::mask::{WINDOW, indices};
use crate::{state::Context, types::Usage};

const BUCKET_BYTES: usize = MAX_BUCKET_SLOTS * 8;
/// Everything is prefetched twice: in a burst, so that the TLB misses overlap, and again this many
/// machines before its use, because a CPU drops the prefetches of a burst that it has no room for.
const BUCKETS_AHEAD: usize = 3;
const RECORDS_AHEAD: usize = 6;

/// Machines that can be fed without a batch.
pub trait FastPath {
    /// The buckets that a machine reads first, if it may start and their page is cached.
    fn aim(&mut self, index: usize, cx: &mut Context) -> Option<[Address; 2]>;

    fn see_buckets(&mut self, index: usize, bytes: [&[u8]; 2], cx: &mut Context) -> AfterBuckets;

    /// Takes the range that [`AfterBuckets::Record`] named. Says whether the machine has finished.
    fn see_record(&mut self, _index: usize, _bytes: &[u8], _cx: &mut Context) -> bool {
        false
    }

    /// What its read of that record counts as.
    fn usage(&self, _index: usize) -> Usage {
        Usage::None
    }

    /// Undoes all that these machines have concluded.
    fn retract(&mut self, machines: u64);
}

/// What a machine makes of its buckets.
#[derive(Clone, Copy, Debug)]
pub enum AfterBuckets {
    Finished,
    /// It reads so much of this word's record next.
    Record(Slot, u32),
    Batch,
}

#[derive(Debug)]
#[repr(C, align(64))]
pub struct Scratch {
    /// What one machine is fed. For a larger record, a batch's cost does not matter.
    bytes: [u8; 4096],
    buckets: [[Address; 2]; WINDOW],
    records: [(Slot, u32); WINDOW],
}

impl Scratch {
    pub fn new() -> Box<Self> {
        let (buckets, records) = ([[Address(0); 2]; _], [(Slot::EMPTY, 0); _]);
        Box::new(Self { bytes: [0; _], buckets, records })
    }

    /// Feeds the machines in `active`, if the lane has a mapping. Returns those that are not finished.
    #[inline(always)]
    pub async fn feed(
        &mut self,
        lane: &impl Lane,
        machines: &mut impl FastPath,
        active: u64,
        cx: &mut Context,
    ) -> u64 {
        let Some(hazards) = lane.mapping() else { return active };
        lane.pause().await;
        let (mut finished, reading) = self.feed_buckets(hazards.region(), machines, active, cx);
        // Slots are loaded before their records, and records before the revoked flag.
        fence(Ordering::Acquire);
        lane.pause().await;
        finished |= self.feed_records(hazards.region(), machines, reading, cx);
        fence(Ordering::Acquire);
        if hazards.is_revoked() {
            // The machines start over, and their first batch is refused.
            reached("what was loaded from a mapping was retracted");
            machines.retract(active);
            return active;
        }
        active & !finished
    }

    /// Returns the machines that have finished, and those that read a record next.
    #[inline(always)]
    fn feed_buckets(
        &mut self,
        region: &Region,
        machines: &mut impl FastPath,
        mut active: u64,
        cx: &mut Context,
    ) -> (u64, u64) {
        let prefetch = |buckets: [Address; 2]| {
            for address in buckets {
                region.prefetch(address, 1);
                region.prefetch(address + 64, 1);
            }
        };
        for index in indices(active) {
            match machines.aim(index, cx) {
                Some(buckets) => {
                    self.buckets[index] = buckets;
                    prefetch(buckets);
                }
                None => active &= !(1 << index),
            }
        }
        let (mut finished, mut reading) = (0, 0);
        let size = BUCKET_BYTES.min(cx.geometry.bucket_bytes() as usize);
        let (first, second) = self.bytes[..2 * BUCKET_BYTES].split_at_mut(BUCKET_BYTES);
        for index in indices(active) {
            if active >> index >> BUCKETS_AHEAD != 0 {
                prefetch(self.buckets[(index + BUCKETS_AHEAD) % WINDOW]);
            }
            let [a, b] = self.buckets[index];
            if region.load(a, first).is_err() || region.load(b, second).is_err() {
                continue;
            }
            match machines.see_buckets(index, [&first[..size], &second[..size]], cx) {
                AfterBuckets::Finished => finished |= 1 << index,
                AfterBuckets::Record(word, bytes) => {
                    self.records[index] = (word, bytes);
                    reading |= 1 << index;
                }
                AfterBuckets::Batch => {}
            }
        }
        (finished, reading)
    }

    /// Returns the machines that have finished.
    #[inline(always)]
    fn feed_records(
        &mut self,
        region: &Region,
        machines: &mut impl FastPath,
        reading: u64,
        cx: &mut Context,
    ) -> u64 {
        for index in indices(reading) {
            region.prefetch(self.records[index].0.address(), self.records[index].1);
        }
        if cx.references.are_kept {
            for index in indices(reading) {
                let set = |(address, byte)| region.touch(address, byte);
                cx.references.set(machines.usage(index), self.records[index].0, set);
            }
        }
        let mut finished = 0;
        for index in indices(reading) {
            if reading >> index >> RECORDS_AHEAD != 0 {
                let (word, bytes) = self.records[(index + RECORDS_AHEAD) % WINDOW];
                region.prefetch(word.address(), bytes);
            }
            let (word, bytes) = self.records[index];
            if let Some(out) = self.bytes.get_mut(..bytes as usize)
                && region.load(word.address(), out).is_ok()
            {
                finished |= u64::from(machines.see_record(index, out, cx)) << index;
            }
        }
        finished
    }
}
