//! The index grows under readers, and neither round trips nor a client's memory grow with it.

use std::{
    fs,
    sync::atomic::{AtomicBool, AtomicU64, Ordering},
    thread,
};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::Args;
use kv_client::{Client, Transport};

use crate::{
    data,
    harness::{Node, Target},
};

const VALUE_BYTES: usize = 8;
const STEPS: u64 = 10;
/// A step is at least a page of keys. The inserts of a batch race for slots while the pages are few,
/// so two steps on the first page would differ only by the luck of the hash.
const STEP_KEYS: u64 = 1000;
/// A record, its share of the index, and room for the pages that splitting leaves behind.
const NODE_BYTES_PER_KEY: u64 = 80;
/// What a client may use besides its caches: directory, lanes, cleaner, and this scenario.
const ALLOWANCE: ByteSize = ByteSize::mib(8);
/// How far round trips may be above those at the first step.
const FLAT: f64 = 1.05;
/// The most round trips of an insert at the last step, since those races pad a small first one.
const LAST_INSERT: f64 = 2.3;

/// The index grows under readers with no wrong miss, flat round trips and bounded client memory
#[derive(Args, Debug)]
pub struct Grow {
    /// How many keys to end with; figures are taken in up to ten steps
    #[arg(long, default_value_t = 50_000_000, value_parser = clap::value_parser!(u64).range(5 * STEP_KEYS..))]
    pub keys: u64,
    /// Clients that read meanwhile
    #[arg(long, default_value_t = 2)]
    pub readers: u64,
    /// Each client's `cache_bytes`
    #[arg(long, default_value = "16MiB")]
    pub cache: ByteSize,
    /// Do not measure memory, as where this process does other work too
    #[arg(long)]
    pub no_memory: bool,
}

impl Grow {
    /// Runs it.
    pub fn run(&self, transport: Transport) -> Result<()> {
        let bytes = (self.keys * NODE_BYTES_PER_KEY).max(8 << 20);
        let Node { target, .. } = &Node::start(transport, bytes)?;
        let connect = || target.client_with(|it| it.cache_bytes(self.cache.0 as usize));
        let (written, is_over) = (AtomicU64::new(0), AtomicBool::new(false));

        let reads = thread::scope(|scope| {
            let reader = || read(&connect()?, &written, &is_over);
            let readers: Vec<_> = (0..self.readers).map(|_| scope.spawn(reader)).collect();
            let result = connect().and_then(|client| self.write(target, &client, &written));
            is_over.store(true, Ordering::Relaxed);
            let reads = readers.into_iter().map(|it| it.join().expect("a reader panicked"));
            reads.sum::<Result<u64>>().and_then(|reads| result.map(|()| reads))
        })?;

        let report = connect()?.check()?;
        println!("grow over {transport}: {reads} reads meanwhile, and no wrong miss");
        ensure!((report.keys, report.faults) == (self.keys, 0), "{report:?}");
        Ok(())
    }

    fn write(&self, target: &Target, client: &Client, written: &AtomicU64) -> Result<()> {
        let bound = ByteSize((self.cache.0 + ALLOWANCE.0) * (self.readers + 1));
        let mut at_first = None;
        let steps = STEPS.min(self.keys / STEP_KEYS);
        for step in 0..steps {
            let (from, to) = (self.keys * step / steps, self.keys * (step + 1) / steps);
            let mut put_trips = 0;
            for first in (from..to).step_by(256) {
                let end = to.min(first + 256);
                put_trips += data::put(client, first..end, data::sized(VALUE_BYTES))?.round_trips;
                written.store(end, Ordering::Release);
            }
            let put = put_trips as f64 / (to - from) as f64;

            // With no cache, since its share of hits must fall as the keys outgrow it.
            // No key comes twice, or the batch would answer some reads for nothing while keys are few.
            let (bare, samples) = (target.client_with(|it| it.cache_bytes(0))?, to.min(100_000));
            let trips = || {
                let sample = (0..samples).map(|index| index * to / samples);
                let cost = data::verify(&bare, sample, data::sized(VALUE_BYTES))?;
                anyhow::Ok(cost.round_trips as f64 / samples as f64)
            };
            // A new client pays once for each page, to learn where it is.
            let (new, get) = (trips()?, trips()?);

            println!(
                "{to} keys: {put:.3} round trips an insert, {get:.3} an uncached get \
                 ({new:.3} in a new client's first {samples})"
            );
            // An insert takes two round trips once the index has outgrown the client's copies.
            let (first_put, first_get) = *at_first.get_or_insert((put.max(2.0), get));
            ensure!(put <= first_put * FLAT && get <= first_get * FLAT, "round trips have grown");
            ensure!(to < self.keys || put <= LAST_INSERT, "inserts take too many round trips");
            if !self.no_memory {
                let memory = private_memory()?;
                println!("{to} keys: {} clients use {memory} (bound {bound})", self.readers + 1);
                ensure!(memory <= bound, "the clients are over their bound");
            }
        }
        Ok(())
    }
}

/// Reads keys whose writes have returned: the newest, and any. Returns how many.
fn read(client: &Client, written: &AtomicU64, is_over: &AtomicBool) -> Result<u64> {
    let mut reads = 0;
    while !is_over.load(Ordering::Relaxed) {
        let end = written.load(Ordering::Acquire);
        let newest = end.saturating_sub(16)..end;
        let numbers = newest.chain((0..end.min(48)).map(|_| fastrand::u64(..end)));
        data::verify(client, numbers.inspect(|_| reads += 1), data::sized(VALUE_BYTES))?;
        thread::yield_now();
    }
    Ok(reads)
}

/// This process's resident memory, less files and the node's region.
fn private_memory() -> Result<ByteSize> {
    let status = fs::read_to_string("/proc/self/status").context("this needs Linux")?;
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:"));
    Ok(ByteSize::kib(line.context("no RssAnon")?.trim_end_matches("kB").trim().parse()?))
}
