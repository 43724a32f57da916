//! The round trips and verbs of clients that have just connected. They are counts, so they hold for any
//! card.

use std::thread;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use clap::Args;
use kv_client::{Call, Client, Cost, Replies, Reply, Transport};
use layouts::Format;

use crate::{
    data,
    harness::{self, Node, Target},
};

const VALUE_BYTES: usize = 100;
/// The room of a record, and of its slot.
const BYTES_A_KEY: u64 = 160;
const BATCH: usize = 32;
const SHARERS: u64 = 4;
/// The bytes of a GET with no cache: two buckets and a record.
const UNCACHED_BYTES: f64 = 256.0 + 144.0;

/// A new client needs about one round trip for a GET, and on format 2 about one verb
#[derive(Args, Debug)]
pub struct Verbs {
    /// How many records to load. A quarter as many calls are counted, and a tenth as many are shared
    #[arg(long, default_value_t = 4_000_000)]
    pub records: u64,
    /// The `cache_bytes` of each client
    #[arg(long, default_value = "64MiB")]
    pub cache: ByteSize,
    /// Leave out the shared workloads and the cleaning
    #[arg(long)]
    pub alone: bool,
}

/// What some calls cost together.
#[derive(Clone, Copy, Debug, Default)]
struct Tally {
    calls: u64,
    cost: Cost,
}

impl Tally {
    fn add(&mut self, other: Self) {
        (self.calls, self.cost) = (self.calls + other.calls, self.cost + other.cost);
    }

    fn each(self, count: impl Fn(Cost) -> u64) -> f64 {
        count(self.cost) as f64 / self.calls as f64
    }

    fn trips(self) -> f64 {
        self.each(|it| it.round_trips)
    }

    fn verbs(self) -> f64 {
        self.each(|it| it.verbs)
    }
}

/// Makes calls in batches: a key's number, and whether to put it. Returns the tallies of the gets and of
/// the puts. Only keys from `records` up may be absent.
fn run(
    client: &Client,
    records: u64,
    calls: impl Iterator<Item = (u64, bool)>,
) -> Result<[Tally; 2]> {
    let (mut tallies, mut replies, value) =
        ([Tally::default(); 2], Replies::default(), [7; VALUE_BYTES]);
    let mut calls = calls.map(|(number, puts)| (number, data::key(number), puts)).peekable();
    while calls.peek().is_some() {
        let some: Vec<_> = calls.by_ref().take(BATCH).collect();
        let batch = some.iter().map(|(_, key, puts)| match puts {
            true => Call::put(key.as_bytes(), &value),
            false => Call::get(key.as_bytes()),
        });
        client.batch(&Vec::from_iter(batch), &mut replies);
        for (index, &(number, _, puts)) in some.iter().enumerate() {
            let is_missing = replies.get(index).map_err(Clone::clone)? == Reply::Missing;
            ensure!(is_missing == (!puts && number >= records), "key {number} gave a wrong reply");
            tallies[usize::from(puts)].add(Tally { calls: 1, cost: replies.cost(index) });
        }
    }
    Ok(tallies)
}

/// Prints figures beside their bounds, and remembers those that are over.
#[derive(Default)]
struct Table(Vec<&'static str>);

impl Table {
    /// `bounds` are for format 1 and for format 2.
    fn row(&mut self, name: &'static str, figure: f64, bounds: [f64; 2]) {
        let bound = bounds[usize::from(harness::format() != Format::V1)];
        println!("{name:<56} {figure:>8.3}   at most {bound}");
        self.0.extend((figure > bound).then_some(name));
    }
}

impl Verbs {
    /// Runs it.
    pub fn run(&self, transport: Transport) -> Result<()> {
        ensure!(transport != Transport::Shm, "shm posts no verb for a lookup; use tcp or rdma");
        println!("{} records on format {}, over {transport}", self.records, harness::format());
        let mut table = Table::default();
        self.alone(transport, &mut table)?;
        if !self.alone {
            self.shared(transport, &mut table)?;
            self.with_cleaning(transport, &mut table)?;
        }
        ensure!(table.0.is_empty(), "over their bounds: {}", table.0.join("; "));
        Ok(())
    }

    fn client(&self, target: &Target) -> Result<Client> {
        target.client_with(|it| it.cache_bytes(self.cache.0 as usize))
    }

    /// A node that is half full with these records, and what loading them cost.
    fn loaded(&self, transport: Transport, records: u64) -> Result<(Node, Tally)> {
        let node = Node::start(transport, (2 * records * BYTES_A_KEY).max(4 << 20))?;
        let [_, load] = run(&self.client(&node.target)?, 0, (0..records).map(|it| (it, true)))?;
        Ok((node, load))
    }

    fn alone(&self, transport: Transport, table: &mut Table) -> Result<()> {
        let (records, calls) = (self.records, self.records / 4);
        let (Node { target, .. }, load) = &self.loaded(transport, records)?;
        table.row("load by one client: round trips", load.trips(), [1.2, 1.2]);
        let uniform = || (0..calls).map(|_| (fastrand::u64(..records), false));

        let (client, index_bytes) =
            (self.client(target)?, self.client(target)?.stats()?.index_bytes);
        run(&client, records, [(0, false)].into_iter())?;
        table.row("one GET: bytes of copies", client.cached_bytes()[0] as f64, [0.0, 0.0]);
        let [gets, _] = run(&client, records, uniform())?;
        table.row("uniform GETs: round trips", gets.trips(), [1.05, 1.05]);
        table.row("uniform GETs: verbs", gets.verbs(), [2.1, 1.1]);
        let [copies, addresses] = client.cached_bytes().map(|it| it as f64);
        table.row("the copies ÷ the index", copies / index_bytes as f64, [1.0, 1.0]);
        table.row(
            "both caches ÷ cache_bytes",
            (copies + addresses) / self.cache.0 as f64,
            [1.0, 1.0],
        );

        let [absent, _] =
            run(&self.client(target)?, records, (0..calls).map(|it| (records + it, false)))?;
        table.row("GETs of absent keys: verbs", absent.verbs(), [1.1, 1.1]);
        let small = target.client_with(|it| it.cache_bytes(index_bytes as usize / 10))?;
        let bytes = run(&small, records, uniform())?[0].each(|it| it.bytes);
        table.row(
            "an index of ten budgets: bytes ÷ those with no cache",
            bytes / UNCACHED_BYTES,
            [1.25, 1.25],
        );
        let [_, puts] = run(&self.client(target)?, records, (0..calls).map(|it| (it, true)))?;
        table.row("first PUT of an existing key: round trips", puts.trips(), [2.05, 2.05]);
        target.check()
    }

    /// YCSB's workloads B and A. A key's rank is log-uniform, which is a zipfian of exponent 1.
    fn shared(&self, transport: Transport, table: &mut Table) -> Result<()> {
        let records = self.records / 10;
        let (Node { target, .. }, _) = &self.loaded(transport, records)?;
        let together = |one_in: u32| {
            let call = move |_| {
                ((records as f64).powf(fastrand::f64()) as u64 - 1, fastrand::u32(..one_in) == 0)
            };
            let work = || run(&self.client(target)?, records, (0..records).map(call));
            let mut sum = [Tally::default(); 2];
            for tallies in thread::scope(|scope| {
                let threads = Vec::from_iter((0..SHARERS).map(|_| scope.spawn(work)));
                Vec::from_iter(threads.into_iter().map(|it| it.join().expect("it does not panic")))
            }) {
                sum.iter_mut().zip(tallies?).for_each(|(sum, it)| sum.add(it));
            }
            anyhow::Ok(sum)
        };
        table.row("workload B, four clients: verbs a GET", together(20)?[0].verbs(), [2.25, 1.5]);
        let [gets, puts] = together(2)?;
        table.row("workload A, four clients: round trips a GET", gets.trips(), [1.6, 1.6]);
        table.row("workload A, four clients: round trips an update", puts.trips(), [2.0, 2.0]);
        Ok(())
    }

    /// Uniform overwrites by one client of a store that is half full, once its log has wrapped.
    fn with_cleaning(&self, transport: Transport, table: &mut Table) -> Result<()> {
        let records = (self.records / 10).max(12_500);
        let (Node { target, .. }, _) = &self.loaded(transport, records)?;
        let client = self.client(target)?;
        let overwrite = |times| {
            run(&client, records, (0..times * records).map(|_| (fastrand::u64(..records), true)))
        };
        overwrite(3)?;
        let (before, [_, mut puts]) = (client.cleaning_cost(), overwrite(2)?);
        puts.cost += client.cleaning_cost() - before;
        table.row("a PUT with its cleaning: verbs", puts.verbs(), [4.6, 4.2]);
        table.row("a PUT with its cleaning: bytes", puts.each(|it| it.bytes), [800.0, 520.0]);
        Ok(())
    }
}
