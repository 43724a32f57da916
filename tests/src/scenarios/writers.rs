//! Many writers, and the memory that each holds.

use std::{
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::Args;
use kv_client::{Client, Transport};
use layouts::record::SizeClass;

use super::{capacity::occupancy, crowd::allow_many_files, percent};
use crate::{
    data,
    harness::{Node, Target},
};

/// Fills this percentage of a store with records, under the first keys. Returns how many there are.
fn fill(target: &Target, size: ByteSize, percentage: u64, value_bytes: usize) -> Result<u64> {
    let class = SizeClass::of(data::KEY_BYTES, value_bytes).context("the value is too long")?;
    let keys = (size.0 * percentage).div_ceil(100 * u64::from(class.bytes()));
    data::put(&target.client()?, 0..keys, data::sized(value_bytes))?;
    Ok(keys)
}

/// Threads that put without a pause.
#[derive(Default)]
struct Load {
    puts: AtomicU64,
    longest_micros: AtomicU64,
    is_over: AtomicBool,
}

impl Load {
    /// Runs a thread on each client until `meanwhile` has ended. `key` is given the count of puts.
    fn run<T>(
        &self,
        clients: &[Client],
        key: impl Fn(u64) -> u64 + Sync,
        value_bytes: usize,
        meanwhile: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let write = |client: &Client| {
            while !self.is_over.load(Relaxed) {
                let number = key(self.puts.fetch_add(1, Relaxed));
                let (key, value) = (data::key(number), data::value(number, 0, value_bytes));
                let began = Instant::now();
                client.put(key, value).inspect_err(|_| self.is_over.store(true, Relaxed))?;
                self.longest_micros.fetch_max(began.elapsed().as_micros() as u64, Relaxed);
            }
            anyhow::Ok(())
        };
        thread::scope(|scope| {
            let writers: Vec<_> = clients.iter().map(|it| scope.spawn(|| write(it))).collect();
            let result = meanwhile();
            self.is_over.store(true, Relaxed);
            let mut ends = writers.into_iter().map(|it| it.join().expect("a writer panicked"));
            ends.try_for_each(|it| it.context("a writer's put failed"))?;
            result
        })
    }

    /// Waits until so many puts have begun.
    fn await_puts(&self, puts: u64) -> Result<()> {
        while self.puts.load(Relaxed) < puts {
            ensure!(!self.is_over.load(Relaxed), "the writers have ended");
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    fn longest(&self) -> Duration {
        Duration::from_micros(self.longest_micros.load(Relaxed))
    }
}

/// Many clients each put one byte in a half-full cache and stay connected, and no key is evicted
#[derive(Args, Debug)]
pub struct LightWriters {
    /// The node's size
    #[arg(long, default_value = "256MiB")]
    pub size: ByteSize,
    /// How many clients there are
    #[arg(long, default_value_t = 1000)]
    pub clients: u64,
    /// The length of the values that the cache holds
    #[arg(long, default_value_t = 1000)]
    pub value_bytes: usize,
}

impl LightWriters {
    /// Runs it.
    pub fn run(&self, transport: Transport) -> Result<()> {
        allow_many_files()?;
        let Node { target, .. } = &Node::evicting(transport, self.size.0)?;
        let keys = fill(target, self.size, 50, self.value_bytes)?;
        let (mut clients, mut longest) = (Vec::new(), Duration::ZERO);
        for number in keys..keys + self.clients {
            let client = target.client_with(|it| it.cache_bytes(0))?;
            let began = Instant::now();
            client.put(data::key(number), data::value(number, 0, 1))?;
            longest = longest.max(began.elapsed());
            clients.push(client);
        }
        let stats = target.stats()?;
        println!(
            "light-writers over {transport}: {} clients put a byte each beside {keys} keys in {}; \
             {} keys were evicted (target 0), {} of {} segments are open, and the longest put took \
             {longest:.1?}",
            stats.clients, self.size, stats.evicted_keys, stats.open_segments, stats.segments
        );

        // The room that they hold must also come back for a value that needs whole segments.
        let reader = target.client()?;
        reader.put("large", data::value(0, 0, self.size.0 as usize / 4))?;
        let evicted = target.stats()?.evicted_keys;
        println!("after a put of a quarter of the cache, {evicted} keys were evicted (target 0)");
        ensure!(evicted == 0, "keys were evicted");
        data::verify(&reader, 0..keys, data::sized(self.value_bytes))?;
        data::verify(&reader, keys..keys + self.clients, data::sized(1))?;
        target.check()
    }
}

/// Many threads put new keys in a cache; no put fails, and it stays 80% full
#[derive(Args, Debug)]
pub struct BusyWriters {
    /// The node's size
    #[arg(long, default_value = "64MiB")]
    pub size: ByteSize,
    /// How many threads there are: first of one client, and then with a client each
    #[arg(long, default_value_t = 256)]
    pub threads: usize,
    /// How many times its size they write
    #[arg(long, default_value_t = 20, value_parser = clap::value_parser!(u64).range(1..))]
    pub times: u64,
    /// The length of a value
    #[arg(long, default_value_t = 1000)]
    pub value_bytes: usize,
    /// How long a put may take
    #[arg(long, default_value = "5s")]
    pub timeout: humantime::Duration,
}

impl BusyWriters {
    /// How often the store is measured while they write its size.
    const SAMPLES: u64 = 4;

    /// Runs it.
    pub fn run(&self, transport: Transport) -> Result<()> {
        allow_many_files()?;
        [1, self.threads].into_iter().try_for_each(|clients| self.run_with(clients, transport))
    }

    fn run_with(&self, clients: usize, transport: Transport) -> Result<()> {
        let Node { target, .. } = &Node::evicting(transport, self.size.0)?;
        let keys = fill(target, self.size, 100, self.value_bytes)?;
        let connect = |_| target.client_with(|it| it.cache_bytes(0).timeout(self.timeout.into()));
        let own = (0..clients).map(connect).collect::<Result<Vec<_>>>()?;
        let own: Vec<_> = own.iter().cycle().take(self.threads).cloned().collect();
        let (load, began) = (Load::default(), Instant::now());
        let least = load.run(
            &own,
            |count| keys + count,
            self.value_bytes,
            || {
                let mut least = f64::MAX;
                for sample in 1..=self.times * Self::SAMPLES {
                    load.await_puts(keys * sample / Self::SAMPLES)?;
                    least = least.min(Self::fullness(target)?);
                }
                Ok(least)
            },
        )?;
        let (took, puts) = (began.elapsed(), load.puts.load(Relaxed));
        let stats = target.client()?.stats()?;
        println!(
            "busy-writers over {transport}: {} threads of {clients} client(s) made {puts} puts into \
             {} in {took:.1?}, and none failed; the longest took {:.1?}; it was never under \
             {least:.1}% full, and keys and index now take {:.1}% (target 80%); the node \
             used {:.1?} of CPU",
            self.threads,
            self.size,
            load.longest(),
            occupancy(&stats),
            Duration::from_micros(stats.node.cpu_micros),
        );
        ensure!(least.min(occupancy(&stats)) >= 80.0, "too many keys went: {stats:?}");
        target.check()
    }

    /// By the node's count, which is of one moment. It leaves out what is in open segments.
    fn fullness(target: &Target) -> Result<f64> {
        target.stats().map(|it| percent(it.used_bytes as f64, it.region_bytes as f64))
    }
}

/// Beside busy writers of small values, in a refusing store that is 80% live, a large value is served
#[derive(Args, Debug)]
pub struct LargeInTurn {
    /// The node's size
    #[arg(long, default_value = "256MiB")]
    pub size: ByteSize,
    /// The length of the large value
    #[arg(long, default_value = "8MiB")]
    pub large: ByteSize,
    /// How many times it is put
    #[arg(long, default_value_t = 20)]
    pub times: u64,
    /// How many clients overwrite small values
    #[arg(long, default_value_t = 4)]
    pub writers: usize,
    /// The length of a small value
    #[arg(long, default_value_t = 1000)]
    pub value_bytes: usize,
    /// How long a put may take
    #[arg(long, default_value = "5s")]
    pub timeout: humantime::Duration,
}

impl LargeInTurn {
    /// Runs it.
    pub fn run(&self, transport: Transport) -> Result<()> {
        let Node { target, .. } = &Node::start(transport, self.size.0)?;
        let keys = fill(target, self.size, 80, self.value_bytes)?;
        let connect = || target.client_with(|it| it.timeout(self.timeout.into()));
        let writers = (0..self.writers).map(|_| connect()).collect::<Result<Vec<_>>>()?;
        let (client, load, mut longest) = (connect()?, Load::default(), Duration::ZERO);
        let refusal = load.run(
            &writers,
            |_| fastrand::u64(..keys),
            self.value_bytes,
            || {
                for round in 0..self.times {
                    // By then the small writers have taken all the room that there was.
                    load.await_puts(load.puts.load(Relaxed) + keys / 4)?;
                    let value = data::value(0, round, self.large.0 as usize);
                    let began = Instant::now();
                    client.put("large", &value).context("the large put failed")?;
                    longest = longest.max(began.elapsed());
                    ensure!(
                        client.get("large")?.is_some_and(|it| it.value == value),
                        "it is not there"
                    );
                    client.delete("large")?;
                }
                // One that cannot fit must not keep the others waiting.
                let (value, began) = (vec![0; self.size.0 as usize / 4], Instant::now());
                let result = client.put("too large", value);
                ensure!(result == Err(kv_client::Error::Full), "too large a put gave {result:?}");
                Ok(began.elapsed())
            },
        )?;
        println!(
            "large-in-turn over {transport}: {} puts of {} beside {} small ones in {}, and none \
             failed; the longest took {longest:.1?}, and the longest small one {:.1?}; a value that \
             cannot fit was refused in {refusal:.1?}",
            self.times,
            self.large,
            load.puts.load(Relaxed),
            self.size,
            load.longest(),
        );
        data::verify(&client, 0..keys, data::sized(self.value_bytes))?;
        target.check()
    }
}
