//! The floor: the least that a checked read of mapped memory can cost.
//!
//! It hashes the key, reads two buckets, copies the record, and checks its xxh3 and its key. Alone,
//! each read depends on the last value. A batch prefetches all its buckets, then all its records.
//! The memory has the size and the pages of a node's, and buckets and records have FarKV's sizes,
//! but there is no directory, fence or epoch. So it is loaded first, and then only read.

use std::{
    hint::black_box,
    sync::{Mutex, OnceLock, PoisonError},
};

use anyhow::{Context, Result, bail, ensure};
use layouts::xxh3;
use layouts::{
    Address,
    index::{BucketScan, Slot},
    record::{HEADER_BYTES, SizeClass},
};

use super::{Answer, Answers, Peer, mapped::Memory};
use crate::{
    Plan,
    store::{Call, Options, Session, Store, farkv::node_size},
};

const LINE_BYTES: usize = 64;
const BUCKET_BYTES: usize = 128;
const FINGERPRINT_MASK: u16 = 0xfff;
/// Of 16 slots, as in an index that grows by splitting.
const KEYS_PER_BUCKET: u64 = 11;
/// A record is the checksum of the rest, two 32-bit lengths, padding, the key and the value.
const CHECKSUM_BYTES: usize = 8;
const ONLY_READS: &str = "the floor takes no write once it has been read; use workload C";

pub struct Floor {
    loading: Mutex<Option<Table>>,
    loaded: OnceLock<Table>,
}

struct Table {
    /// The buckets, then the records.
    memory: Memory,
    buckets: u64,
    used: usize,
}

/// Where a key may be.
#[derive(Clone, Copy)]
struct Place {
    buckets: [usize; 2],
    fingerprint: u16,
}

impl Floor {
    pub fn new(options: &Options, plan: &Plan) -> Result<Self> {
        let size = options.size.unwrap_or_else(|| node_size(plan));
        let buckets = plan.footprint().0 / KEYS_PER_BUCKET + 16;
        let memory = Memory::new(size.as_u64()).with_context(|| format!("cannot map {size}"))?;
        let used = buckets as usize * BUCKET_BYTES;
        ensure!(used < memory.len(), "{size} cannot hold the index; raise --size");
        Ok(Self {
            loading: Mutex::new(Some(Table { memory, buckets, used })),
            loaded: OnceLock::new(),
        })
    }

    fn loading<T>(&self, use_it: impl FnOnce(&mut Option<Table>) -> T) -> T {
        use_it(&mut self.loading.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Table {
    #[inline(always)]
    fn place(&self, key: &[u8], seed: u64) -> Place {
        let hash = xxh3::hash_key(key, seed);
        let bucket = |bits: u64| ((bits * self.buckets) >> 32) as usize * BUCKET_BYTES;
        let second = hash.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let fingerprint = (hash as u16 & FINGERPRINT_MASK).max(1);
        Place { buckets: [bucket(hash >> 32), bucket(second >> 32)], fingerprint }
    }

    #[inline(always)]
    fn scan(&self, place: Place) -> ([&[u8]; 2], BucketScan) {
        let buckets = place.buckets.map(|start| &self.memory[start..][..BUCKET_BYTES]);
        (buckets, BucketScan::of(buckets, place.fingerprint))
    }

    /// The records whose slots have the key's fingerprint.
    #[inline(always)]
    fn candidates(&self, place: Place) -> impl Iterator<Item = &[u8]> {
        let (buckets, BucketScan { mut matching, .. }) = self.scan(place);
        std::iter::from_fn(move || {
            let next = Some(matching.any()).filter(|next| !next.is_empty())?;
            matching = matching.without(next);
            let slot = next.word(buckets);
            Some(&self.memory[slot.address().0 as usize..][..slot.class().bytes() as usize])
        })
    }

    fn insert(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        let class = SizeClass::of(key.len(), value.len()).context("the record is too large")?;
        let place = self.place(key, 0);
        let empty = self.scan(place).1.empty.first_in_probe_order();
        ensure!(!empty.is_empty(), "the floor's index is full; it is sized by recordcount");
        let (start, end) = (self.used, self.used + class.bytes() as usize);
        let record = self.memory.get_mut(start..end).context("it is full; raise --size")?;
        let (checksum, rest) = record.split_at_mut(CHECKSUM_BYTES);
        rest[..8].copy_from_slice(&(key.len() as u64 | (value.len() as u64) << 32).to_le_bytes());
        let body = &mut rest[HEADER_BYTES - CHECKSUM_BYTES..];
        body[..key.len()].copy_from_slice(key);
        body[key.len()..][..value.len()].copy_from_slice(value);
        let checked = HEADER_BYTES - CHECKSUM_BYTES + key.len() + value.len();
        checksum.copy_from_slice(&xxh3::hash(&rest[..checked]).to_le_bytes());

        let (bucket, offset) = empty.locate();
        let slot = Slot::new(Address(start as u64), class, place.fingerprint);
        let word = &mut self.memory[place.buckets[bucket] + offset as usize..][..8];
        word.copy_from_slice(&slot.0.to_le_bytes());
        self.used = end;
        Ok(())
    }
}

/// Copies a record out, and makes its value the next answer if it is sound and the key's. Returns
/// its checksum, which takes all of the value to compute.
#[inline(always)]
fn take(record: &[u8], key: &[u8], answers: &mut Answers) -> Option<u64> {
    let start = answers.bytes.len();
    answers.bytes.extend_from_slice(record);
    let copy = &answers.bytes[start..];
    let [stored, lengths] = *copy.as_chunks().0.first_chunk()?;
    let lengths = u64::from_le_bytes(lengths);
    let key_end = HEADER_BYTES + lengths as u32 as usize;
    let end = key_end + (lengths >> 32) as usize;
    let checksum = xxh3::hash(copy.get(CHECKSUM_BYTES..end)?);
    (checksum.to_le_bytes() == stored && copy[HEADER_BYTES..key_end] == *key).then(|| {
        answers.list.push(Answer::Value(start + key_end..start + end));
        checksum
    })
}

#[inline(always)]
fn prefetch(bytes: &[u8]) {
    bytes.iter().step_by(LINE_BYTES).chain(bytes.last()).for_each(fabric::prefetch);
}

impl Store for Floor {
    const NAME: &str = "floor";

    fn session(&self) -> Result<impl Session> {
        let zero = black_box(0);
        super::session(Reader { floor: self, zero, last: 0, places: Vec::new() })
    }
}

struct Reader<'a> {
    floor: &'a Floor,
    /// Unknown to the compiler, so that a hash seeded with `last & zero` must wait for `last`.
    zero: u64,
    last: u64,
    /// For each call of a batch, with its first candidate.
    places: Vec<(Place, &'a [u8])>,
}

impl Peer for Reader<'_> {
    #[inline]
    fn answer<'a>(
        &mut self,
        mut calls: impl ExactSizeIterator<Item = Call<'a>> + Clone,
        answers: &mut Answers,
    ) -> Result<()> {
        let floor = self.floor;
        if calls.clone().any(|call| !matches!(call, Call::Get(_))) {
            return floor.loading(|table| {
                calls.try_for_each(|call| {
                    let (Call::Put(key, value), Some(table)) = (call, &mut *table) else {
                        bail!(ONLY_READS)
                    };
                    answers.written();
                    table.insert(key, value)
                })
            });
        }
        let table = floor.loaded.get_or_init(|| floor.loading(Option::take).expect("taken once"));
        let keys =
            calls.map(|(Call::Get(key) | Call::Put(key, _) | Call::CompareAndSwap(key, ..))| key);
        let search = |place, key, answers: &mut Answers| {
            let found = table.candidates(place).find_map(|record| take(record, key, answers));
            found.unwrap_or_else(|| {
                answers.read(None);
                0
            })
        };
        if keys.len() == 1 {
            keys.for_each(|key| {
                self.last = search(table.place(key, self.last & self.zero), key, answers)
            });
            return Ok(());
        }

        self.places.clear();
        self.places.extend(keys.clone().map(|key| {
            let place = table.place(key, 0);
            for start in place.buckets {
                fabric::prefetch(&table.memory[start]);
                fabric::prefetch(&table.memory[start + LINE_BYTES]);
            }
            (place, &[][..])
        }));
        for (place, record) in &mut self.places {
            *record = table.candidates(*place).next().unwrap_or_default();
            prefetch(record);
        }
        for (key, &(place, record)) in keys.zip(&self.places) {
            if take(record, key, answers).is_none() {
                search(place, key, answers);
            }
        }
        Ok(())
    }
}
