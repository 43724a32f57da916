//! A store gets its memory back, whatever is written to it and for however long.

use std::{thread, time::Instant};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use clap::Args;
use kv_client::{Call, Client, Replies, Reply, Stats, Transport};
use layouts::record::SizeClass;

use super::percent;
use crate::{data, harness::Node};

/// The percentage of the region that live records and the index take.
pub(super) fn occupancy(stats: &Stats) -> f64 {
    percent((stats.live_bytes + stats.index_bytes) as f64, stats.node.region_bytes as f64)
}

/// A store that is 80% full of live records takes many times its size in overwrites
#[derive(Args, Debug)]
pub struct Overwrite {
    /// The node's size
    #[arg(long, default_value = "256MiB")]
    pub size: ByteSize,
    /// How many times its size to write
    #[arg(long, default_value_t = 50)]
    pub times: u64,
    /// The length of a value
    #[arg(long, default_value_t = 1000)]
    pub value_bytes: usize,
    /// Clients, each with a share of the keys, which it writes uniformly at random
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u64).range(1..))]
    pub clients: u64,
}

impl Overwrite {
    /// Runs it.
    pub fn run(&self, transport: Transport) -> Result<()> {
        let Node { target, .. } = &Node::start(transport, self.size.0)?;
        let room =
            SizeClass::of(data::KEY_BYTES, self.value_bytes).map_or(u32::MAX, |it| it.bytes());
        let keys = (self.size.0 * 4).div_ceil(5 * u64::from(room) * self.clients);
        let written_bytes = (data::KEY_BYTES + self.value_bytes) as u64;
        let writes = (self.size.0 * self.times).div_ceil(written_bytes * self.clients);
        let client = target.client()?;
        data::put(&client, 0..keys * self.clients, data::sized(self.value_bytes))?;

        let start = Instant::now();
        thread::scope(|scope| {
            let write = |index| self.write(&target.client()?, index * keys, keys, writes);
            let writers = (0..self.clients).map(|index| scope.spawn(move || write(index)));
            let writers: Vec<_> = writers.collect();
            writers.into_iter().try_for_each(|it| it.join().expect("a writer panicked"))
        })?;

        let (stats, writes) = (client.stats()?, writes * self.clients);
        let live = percent(stats.live_bytes as f64, self.size.0 as f64);
        println!(
            "overwrite over {transport}: {live:.1}% of {} live; {writes} writes, {} in {:.1?}, \
             with no error; {} segments cleaned, {:.2} bytes moved for each written",
            self.size,
            ByteSize(writes * written_bytes),
            start.elapsed(),
            stats.node.cleaned_segments,
            stats.node.moved_bytes as f64 / (writes * u64::from(room)) as f64
        );
        ensure!(live >= 80.0 && stats.keys == keys * self.clients, "keys are missing: {stats:?}");
        target.check()
    }

    fn write(&self, client: &Client, first: u64, keys: u64, writes: u64) -> Result<()> {
        let rounds = vec![std::cell::Cell::new(0); keys as usize];
        let round = |number: u64| &rounds[(number - first) as usize];
        let latest = |number| data::value(number, round(number).get(), self.value_bytes);
        let numbers = (0..writes).map(|_| first + fastrand::u64(..keys));
        data::put(client, numbers.inspect(|&it| round(it).update(|count| count + 1)), latest)?;
        data::verify(client, first..first + keys, latest).map(drop)
    }
}

/// Filled with small values, large ones and small ones again, a store is 85% used each time
#[derive(Args, Debug)]
pub struct Refill {
    /// The node's size
    #[arg(long, default_value = "256MiB")]
    pub size: ByteSize,
    /// The length of a small value
    #[arg(long, default_value_t = 100)]
    pub small_bytes: usize,
    /// The length of a large value
    #[arg(long, default_value_t = 64 << 10)]
    pub large_bytes: usize,
}

impl Refill {
    /// Runs it.
    pub fn run(&self, transport: Transport) -> Result<()> {
        let Node { target, .. } = &Node::start(transport, self.size.0)?;
        let client = target.client()?;
        for (fill, bytes) in (0..).zip([self.small_bytes, self.large_bytes, self.small_bytes]) {
            let start = Instant::now();
            let stored = data::fill(&client, fill << 36, data::sized(bytes))?;
            let stats = client.stats()?;
            println!(
                "refill over {transport}: {} values of {bytes} bytes in {:.1?}; records and index \
                 take {:.1}% of {} (target 85%), the index {}, bare keys and values {:.1}%",
                stored.len(),
                start.elapsed(),
                occupancy(&stats),
                self.size,
                ByteSize(stats.index_bytes),
                percent((stored.len() * (data::KEY_BYTES + bytes)) as f64, self.size.0 as f64)
            );
            ensure!(stats.keys == stored.len() as u64, "the index has {} keys", stats.keys);
            ensure!(occupancy(&stats) >= 85.0, "the store was full too soon: {stats:?}");
            data::verify(&client, stored.iter().copied(), data::sized(bytes))?;
            data::delete(&client, stored)?;
        }
        target.check()
    }
}

/// Putting and deleting one key again and again, or ever new keys, leaves the index tiny
#[derive(Args, Debug)]
pub struct Churn {
    /// The node's size
    #[arg(long, default_value = "64MiB")]
    pub size: ByteSize,
    /// How many times to put and delete, in each of the two ways
    #[arg(long, default_value_t = 10_000_000)]
    pub times: u64,
}

impl Churn {
    const MOST_INDEX_BYTES: u64 = 32 << 10;

    /// Runs it.
    pub fn run(&self, transport: Transport) -> Result<()> {
        let Node { target, .. } = &Node::start(transport, self.size.0)?;
        let (client, mut replies) = (target.client()?, Replies::default());
        for (name, stride) in [("one key", 0), ("distinct keys", 1)] {
            let start = Instant::now();
            for first in (0..self.times).step_by(32) {
                let numbers = first..self.times.min(first + 32);
                let keys: Vec<_> = numbers.map(|it| data::key(it * stride).into_bytes()).collect();
                let calls = keys.iter().flat_map(|key| [Call::put(key, key), Call::delete(key)]);
                client.batch(&calls.collect::<Vec<_>>(), &mut replies);
                for (index, reply) in replies.iter().enumerate() {
                    let is_due = matches!(
                        (index % 2, reply),
                        (0, Ok(Reply::Written(_))) | (1, Ok(Reply::Deleted))
                    );
                    ensure!(is_due, "a call after {first} puts came to {reply:?}");
                }
            }
            let Stats { keys, index_bytes, node, .. } = client.stats()?;
            println!(
                "churn over {transport}: {} puts and deletes of {name} in {:.1?} leave an index of \
                 {index_bytes} bytes (target {}); {} segments cleaned so far",
                self.times,
                start.elapsed(),
                Self::MOST_INDEX_BYTES,
                node.cleaned_segments
            );
            ensure!(keys == 0, "{keys} keys are left");
            ensure!(index_bytes <= Self::MOST_INDEX_BYTES, "the index has grown");
        }
        target.check()
    }
}
