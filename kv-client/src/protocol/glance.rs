//! A head start on mapped memory, where a batch costs more than the loads that it stands for.
//!
//! A machine's first two rounds are nearly always its buckets and then one record. Here it is fed
//! those straight from the mapping. It decides as it always does, and whatever else it needs, it
//! asks for in a batch.

use std::sync::atomic::{Ordering, fence};

use fabric::{Region, hooks::reached};
use layouts::{Address, index::MAX_BUCKET_SLOTS};

use super::{Conduit, WINDOW, Worker, window::members};
use crate::state::Context;

const BUCKET_BYTES: usize = MAX_BUCKET_SLOTS * 8;
/// Everything is prefetched twice: in a burst, so that the TLB misses overlap, and again this many
/// machines before its use, because a CPU drops the prefetches of a burst that it has no room for.
const BUCKETS_AHEAD: usize = 3;
const RECORDS_AHEAD: usize = 6;

/// Machines that can be fed without a batch.
pub trait Glancing {
    /// The buckets that a machine reads first, if it may start and their page is cached.
    fn aim(&mut self, index: usize, cx: &mut Context) -> Option<[Address; 2]>;

    fn see_buckets(&mut self, index: usize, bytes: [&[u8]; 2], cx: &mut Context) -> Next;

    /// Takes the range that [`Next::Record`] named. Says whether the machine has finished.
    fn see_record(&mut self, _index: usize, _bytes: &[u8], _cx: &mut Context) -> bool {
        false
    }

    /// Whether that record is to be signed as read.
    fn signs(&self, _index: usize) -> bool {
        false
    }

    /// Undoes all that these machines have concluded.
    fn retract(&mut self, machines: u64);
}

/// What a machine makes of its buckets.
#[derive(Clone, Copy, Debug)]
pub enum Next {
    Finished,
    /// It reads this range next.
    Record(Address, u32),
    Batch,
}

#[derive(Debug)]
#[repr(C, align(64))]
pub struct Scratch {
    /// What one machine is fed. For a larger record, a batch's cost does not matter.
    bytes: [u8; 4096],
    buckets: [[Address; 2]; WINDOW],
    records: [(Address, u32); WINDOW],
}

impl Scratch {
    pub fn new() -> Box<Self> {
        let (buckets, records) = ([[Address(0); 2]; _], [(Address(0), 0); _]);
        Box::new(Self { bytes: [0; _], buckets, records })
    }

    /// Returns the machines that have finished, and those that read a record next.
    #[inline(always)]
    fn feed_buckets(
        &mut self,
        region: &Region,
        machines: &mut impl Glancing,
        mut active: u64,
        cx: &mut Context,
    ) -> (u64, u64) {
        let prefetch = |buckets: [Address; 2]| {
            for address in buckets {
                region.prefetch(address, 1);
                region.prefetch(address + 64, 1);
            }
        };
        for index in members(active) {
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
        for index in members(active) {
            if active >> index >> BUCKETS_AHEAD != 0 {
                prefetch(self.buckets[(index + BUCKETS_AHEAD) % WINDOW]);
            }
            let [a, b] = self.buckets[index];
            if region.load(a, first).is_err() || region.load(b, second).is_err() {
                continue;
            }
            match machines.see_buckets(index, [&first[..size], &second[..size]], cx) {
                Next::Finished => finished |= 1 << index,
                Next::Record(address, bytes) => {
                    self.records[index] = (address, bytes);
                    reading |= 1 << index;
                }
                Next::Batch => {}
            }
        }
        (finished, reading)
    }

    /// Returns the machines that have finished.
    #[inline(always)]
    fn feed_records(
        &mut self,
        region: &Region,
        machines: &mut impl Glancing,
        reading: u64,
        cx: &mut Context,
    ) -> u64 {
        for index in members(reading) {
            region.prefetch(self.records[index].0, self.records[index].1);
        }
        if cx.signs {
            for index in members(reading).filter(|&index| machines.signs(index)) {
                let (sign, byte) = cx.sign(self.records[index].0);
                region.touch(sign, byte);
            }
        }
        let mut finished = 0;
        for index in members(reading) {
            if reading >> index >> RECORDS_AHEAD != 0 {
                let (address, bytes) = self.records[(index + RECORDS_AHEAD) % WINDOW];
                region.prefetch(address, bytes);
            }
            let (address, bytes) = self.records[index];
            if let Some(out) = self.bytes.get_mut(..bytes as usize)
                && region.load(address, out).is_ok()
            {
                finished |= u64::from(machines.see_record(index, out, cx)) << index;
            }
        }
        finished
    }
}

impl<C: Conduit> Worker<C> {
    /// In a call: feeds the machines in `active`, and returns those that are not finished.
    #[inline(always)]
    pub(super) async fn glance(&mut self, machines: &mut impl Glancing, active: u64) -> u64 {
        let Self { conduit, scratch, cx, .. } = self;
        let Some(marks) = conduit.mapping() else { return active };
        conduit.pause().await;
        let (mut finished, reading) = scratch.feed_buckets(marks.region(), machines, active, cx);
        // Slots are loaded before their records, and those before the flag.
        fence(Ordering::Acquire);
        conduit.pause().await;
        finished |= scratch.feed_records(marks.region(), machines, reading, cx);
        fence(Ordering::Acquire);
        if marks.is_revoked() {
            // What they read means nothing, and their first batch will be refused.
            reached("what was loaded from a mapping was retracted");
            machines.retract(active);
            return active;
        }
        active & !finished
    }
}
