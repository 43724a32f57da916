//! A store that evicts takes any amount of writing, and keeps what is worth keeping.

use std::{
    collections::{BTreeMap, HashMap},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use clap::Args;
use kv_client::{Call, Replies, Reply, Transport};

use super::percent;
use crate::{
    data,
    harness::{Node, PATIENCE},
};

/// A store that evicts takes many times its size in new keys of mixed sizes while clients are killed
#[derive(Args, Debug)]
pub struct Flood {
    /// The node's size; the largest value is a sixteenth of it
    #[arg(long, default_value = "256MiB")]
    pub size: ByteSize,
    /// How many times its size to write
    #[arg(long, default_value_t = 50)]
    pub times: u64,
}

impl Flood {
    /// Runs it.
    pub fn run(&self, transport: Transport) -> Result<()> {
        let Node { target, .. } = &Node::evicting(transport, self.size.0)?;
        // Large values would be nearly all of the bytes, so each writer has a range of its own.
        let ranges = [(1, 4096), (1024, self.size.0 / 512), (1, self.size.0 / 16)];
        let start = |place: usize, kills: u64| {
            let (least, most) = ranges[place];
            target.worker(&[
                "flood",
                &format!("{place}.{kills}"),
                &least.to_string(),
                &most.to_string(),
            ])
        };
        let mut writers =
            (0..ranges.len()).map(|place| start(place, 0)).collect::<Result<Vec<_>>>()?;
        let (began, mut progressed) = (Instant::now(), Instant::now());
        let (mut written, mut kills, mut next_kill) = (0, 0, 0);
        while written < self.size.0 * self.times {
            thread::sleep(Duration::from_micros(fastrand::u64(..5000)));
            for line in writers.iter().flat_map(|writer| writer.lines_so_far()) {
                (written, progressed) = (written + line.parse::<u64>()?, Instant::now());
            }
            ensure!(progressed.elapsed() < PATIENCE, "the writers are stuck: {:?}", target.stats());
            if written >= next_kill {
                // A writer whose put has failed has ended, and cannot be killed.
                let place = fastrand::usize(..writers.len());
                writers[place].kill()?;
                (kills, next_kill) = (kills + 1, written + self.size.0 / 4);
                writers[place] = start(place, kills)?;
            }
        }
        writers.iter_mut().try_for_each(|writer| writer.kill())?;
        let stats = target.client()?.stats()?;
        println!(
            "flood over {transport}: {} into {} in {:.1?} with {kills} clients killed, and no write \
             failed; {} keys evicted, {} left, which take {:.1}%",
            ByteSize(written),
            self.size,
            began.elapsed(),
            stats.node.evicted_keys,
            stats.keys,
            percent(stats.live_bytes as f64, self.size.0 as f64),
        );
        target.check()
    }
}

/// With room for a tenth of the keys, true Zipf 0.99 hits within a point of exact LRU, or better
#[derive(Args, Debug)]
pub struct HitRate {
    /// The node's size
    #[arg(long, default_value = "64MiB")]
    pub size: ByteSize,
    /// The length of a value
    #[arg(long, default_value_t = 100)]
    pub value_bytes: usize,
    /// How many reads to make for each key that the store has room for; the first half warm it up
    #[arg(long, default_value_t = 60)]
    pub reads: u64,
}

impl HitRate {
    /// Runs it.
    pub fn run(&self, transport: Transport) -> Result<()> {
        let room = self.room(transport)?;
        let Node { target, .. } = &Node::evicting(transport, self.size.0)?;
        let (client, mut replies, mut lru) = (target.client()?, Replies::default(), Lru::default());
        let weights = (1..=10 * room).map(|rank| (rank as f64).powf(-0.99));
        let sums: Vec<_> =
            weights.scan(0.0, |sum, it| Some(*sum + it).inspect(|it| *sum = *it)).collect();
        let (mut rng, batches) = (fastrand::Rng::with_seed(1), room * self.reads / 16);
        let (mut hits, mut lru_hits, mut reads) = (0, 0, 0);
        for batch in 0..batches {
            let draw = |_| {
                let point = rng.f64() * sums[sums.len() - 1];
                sums.partition_point(|&sum| sum < point) as u64
            };
            let numbers: Vec<_> = (0..16).map(draw).collect();
            let keys: Vec<_> = numbers.iter().map(|&it| data::key(it)).collect();
            client.batch(
                &keys.iter().map(|it| Call::get(it.as_bytes())).collect::<Vec<_>>(),
                &mut replies,
            );
            let mut misses = Vec::new();
            for (&number, reply) in numbers.iter().zip(replies.iter()) {
                misses.extend((reply.map_err(Clone::clone)? == Reply::Missing).then_some(number));
            }
            let found = numbers.iter().filter(|&&number| lru.touch(number, room)).count();
            if batch >= batches / 2 {
                (hits, lru_hits, reads) = (hits + 16 - misses.len(), lru_hits + found, reads + 16);
            }
            data::put(&client, misses, data::sized(self.value_bytes))?;
        }
        let [ours, exact] = [hits, lru_hits].map(|it| percent(it as f64, reads as f64));
        println!(
            "hit-rate over {transport}: room for {room} of {} keys with {} bytes; {ours:.2}% of \
             {reads} reads hit, and {exact:.2}% with exact LRU",
            10 * room,
            self.value_bytes
        );
        ensure!(ours >= exact - 1.0, "it is over a point below LRU");
        Ok(())
    }

    /// How many keys such a store holds when it first evicts.
    fn room(&self, transport: Transport) -> Result<u64> {
        let Node { target, .. } = &Node::evicting(transport, self.size.0)?;
        let (client, step) =
            (target.client()?, self.size.0 / 512 / (self.value_bytes as u64 + 40) + 1);
        let mut keys = 0;
        while target.stats()?.evicted_keys == 0 {
            data::put(&client, keys..keys + step, data::sized(self.value_bytes))?;
            keys += step;
        }
        Ok(keys - step)
    }
}

#[derive(Default)]
struct Lru {
    last_use: HashMap<u64, u64>,
    by_use: BTreeMap<u64, u64>,
    clock: u64,
}

impl Lru {
    /// Says whether the key was there, and makes it the newest.
    fn touch(&mut self, key: u64, room: u64) -> bool {
        self.clock += 1;
        let last = self.last_use.insert(key, self.clock);
        last.and_then(|it| self.by_use.remove(&it));
        self.by_use.insert(self.clock, key);
        if self.by_use.len() as u64 > room {
            self.by_use.pop_first().and_then(|(_, oldest)| self.last_use.remove(&oldest));
        }
        last.is_some()
    }
}
