//! Clients that are slow or stopped, and the others that must not wait for them.

use std::{
    ops::Range,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::Args;
use kv_client::{Client, Transport};

use super::{crowd::allow_many_files, percent};
use crate::{
    data,
    harness::{Node, Process, Target},
};

/// A node whose keys take a fiftieth of it.
#[derive(Args, Debug)]
pub struct Store {
    /// The size of the node
    #[arg(long, default_value = "64MiB")]
    pub size: ByteSize,
    /// The size of each value
    #[arg(long, default_value_t = 4000)]
    pub value_bytes: usize,
    /// The node's lease
    #[arg(long, default_value = "2s")]
    pub lease: humantime::Duration,
}

impl Store {
    fn start(&self, transport: Transport) -> Result<Node> {
        let node = Node::with_lease(transport, self.size.as_u64(), *self.lease)?;
        data::put(&node.target.client()?, self.keys(), data::sized(self.value_bytes))?;
        Ok(node)
    }

    /// How many values it would take to fill it.
    fn capacity(&self) -> u64 {
        self.size.as_u64() / self.value_bytes as u64
    }

    fn keys(&self) -> Range<u64> {
        0..self.capacity().div_ceil(50)
    }

    /// Overwrites random keys with the values that they have, for as long as `goes_on` says.
    fn overwrite(&self, client: &Client, mut goes_on: impl FnMut(u64) -> bool) -> Result<Puts> {
        let pair = |it| (data::key(it), data::value(it, 0, self.value_bytes));
        let (pairs, mut puts) = (Vec::from_iter(self.keys().map(pair)), Puts::default());
        while goes_on(puts.count) {
            let ((key, value), began) = (&pairs[fastrand::usize(..pairs.len())], Instant::now());
            client.put(key, value)?;
            puts = Puts { count: puts.count + 1, worst: puts.worst.max(began.elapsed()) };
        }
        Ok(puts)
    }

    /// Likewise, with a get before each put.
    fn read_and_overwrite(&self, client: &Client, is_over: &AtomicBool) -> Result<Puts> {
        let mut read = Ok(());
        let puts = self.overwrite(client, |_| {
            read = self.verify(client, [fastrand::u64(self.keys())]);
            read.is_ok() && !is_over.load(Relaxed)
        });
        read.and(puts)
    }

    fn steady(&self, target: &Target, number: usize) -> Result<Process> {
        target.worker(&["steady", &number.to_string(), &self.value_bytes.to_string()])
    }

    fn verify(&self, client: &Client, keys: impl IntoIterator<Item = u64>) -> Result<()> {
        data::verify(client, keys, data::sized(self.value_bytes)).map(drop)
    }
}

/// What one thread's puts came to.
#[derive(Clone, Copy, Debug, Default)]
struct Puts {
    count: u64,
    worst: Duration,
}

/// While an idle reader is stopped, a writer goes round a store that is 2% full, and never waits long
#[derive(Args, Debug)]
pub struct StoppedReader {
    #[command(flatten)]
    #[allow(missing_docs)]
    pub store: Store,
    /// How often to stop it
    #[arg(long, default_value_t = 20)]
    pub stops: u32,
    /// The longest that a put may take
    #[arg(long, default_value = "150ms")]
    pub within: humantime::Duration,
}

impl StoppedReader {
    /// Runs it.
    pub fn run(&self, transport: Transport) -> Result<()> {
        let Node { target, .. } = &self.store.start(transport)?;
        let (client, mut reader) = (target.client()?, target.worker(&["obey"])?);
        let (round, mut worst) = (self.store.capacity(), Duration::ZERO);
        for stop in 0..self.stops {
            client.put("stop", stop.to_string())?;
            ensure!(reader.ask("get stop")? == stop.to_string(), "the reader is out of date");
            reader.stop()?;
            // The reader has this key's address, and the memory there is about to be reused.
            client.put("stop", "over")?;
            worst = worst.max(self.store.overwrite(&client, |count| count < round * 3 / 2)?.worst);
            reader.tell("get stop")?;
            reader.resume()?;
            let answer = reader.line()?;
            ensure!(answer == "over", "the reader woke to {answer:?}");
        }
        println!(
            "stopped-reader over {transport}: in {} stops the worst put took {worst:.2?}, and {} clients were fenced",
            self.stops,
            target.stats()?.fenced_clients
        );
        ensure!(worst <= *self.within, "that is too long");
        self.store.verify(&client, self.store.keys())?;
        target.check()
    }
}

/// Beside a writer that runs for 20 ms in each 1.5 s, another keeps most of its speed
#[derive(Args, Debug)]
pub struct SlowClient {
    #[command(flatten)]
    #[allow(missing_docs)]
    pub store: Store,
    /// How often to measure the writer alone, and then beside the slow one
    #[arg(long, default_value_t = 8)]
    pub rounds: u32,
    /// How long the slow one runs at a time
    #[arg(long, default_value = "20ms")]
    pub runs: humantime::Duration,
    /// How long it is then stopped
    #[arg(long, default_value = "1480ms")]
    pub rests: humantime::Duration,
    /// The least speed beside it, as a percentage of that alone
    #[arg(long, default_value_t = 80.0)]
    pub least: f64,
}

impl SlowClient {
    /// Each round has this many of the slow writer's turns.
    const TURNS: u32 = 2;

    /// Runs it.
    pub fn run(&self, transport: Transport) -> Result<()> {
        let Node { target, .. } = &self.store.start(transport)?;
        let client = target.client()?;
        let during = |work: &mut dyn FnMut() -> Result<()>| {
            let (is_over, began) = (AtomicBool::new(false), Instant::now());
            thread::scope(|scope| {
                let writer =
                    scope.spawn(|| self.store.overwrite(&client, |_| !is_over.load(Relaxed)));
                let worked = work();
                is_over.store(true, Relaxed);
                let puts = worked.and(writer.join().expect("the writer panicked"))?;
                anyhow::Ok(
                    puts.count as f64 / began.elapsed().as_secs_f64() / f64::from(self.rounds),
                )
            })
        };
        let (mut alone, mut beside) = (0.0, 0.0);
        for round in 0..self.rounds {
            alone += during(&mut || {
                thread::sleep(Self::TURNS * (*self.runs + *self.rests));
                Ok(())
            })?;
            let mut slow = self.store.steady(target, round as usize)?;
            beside += during(&mut || {
                (0..Self::TURNS).try_for_each(|_| {
                    thread::sleep(*self.runs);
                    slow.stop()?;
                    thread::sleep(*self.rests);
                    slow.resume()
                })
            })?;
            let errors = errors_of(slow)?;
            ensure!(errors.is_empty(), "the slow client got errors: {errors:?}");
        }
        let share = percent(beside, alone);
        println!(
            "slow-client over {transport}: {alone:.0} puts a second alone, and {beside:.0} beside the slow client: {share:.0}%"
        );
        ensure!(target.stats()?.fenced_clients == 0, "a client was fenced");
        ensure!(share >= self.least, "that is too slow");
        target.check()
    }
}

/// Ends a `steady` worker, and returns the errors that it got.
fn errors_of(mut worker: Process) -> Result<Vec<String>> {
    worker.tell("end")?;
    let mut errors = Vec::new();
    loop {
        match worker.line()? {
            line if line == "ended" => return worker.finish().map(|()| errors),
            error => errors.push(error),
        }
    }
}

/// Among many clients, some are stopped at random. No call of the others fails, and the node's memory stays flat
#[derive(Args, Debug)]
pub struct Fleet {
    #[command(flatten)]
    #[allow(missing_docs)]
    pub store: Store,
    /// How many clients there are in all
    #[arg(long, default_value_t = 1000)]
    pub clients: usize,
    /// How many of them read and write without a pause, and are never stopped
    #[arg(long, default_value_t = 50)]
    pub busy: usize,
    /// How many do so too, and are stopped and resumed at random
    #[arg(long, default_value_t = 20)]
    pub stopped: usize,
    /// The longest stop
    #[arg(long, default_value = "3s")]
    pub longest_stop: humantime::Duration,
    /// How long to go on
    #[arg(long, default_value = "5m")]
    pub time: humantime::Duration,
    /// The deadline of each call of the others
    #[arg(long, default_value = "5s")]
    pub deadline: humantime::Duration,
}

impl Fleet {
    /// How much the node's own memory may grow after the first fifth of the time.
    const ALLOWANCE: ByteSize = ByteSize::mib(4);

    /// Runs it.
    pub fn run(&self, transport: Transport) -> Result<()> {
        allow_many_files()?;
        let Node { target, process, .. } = &self.store.start(transport)?;
        let others = self.clients.checked_sub(self.stopped).filter(|&it| it >= self.busy);
        let connect = |_| target.client_with(|it| it.timeout(*self.deadline).cache_bytes(64 << 10));
        let others = (0..others.context("--clients is too few")?).map(connect);
        let others = others.collect::<Result<Vec<_>>>()?;
        let (busy, idle) = others.split_at(self.busy);

        let is_over = AtomicBool::new(false);
        let (puts, (stops, memory, errors)) = thread::scope(|scope| {
            let threads = busy
                .iter()
                .map(|client| scope.spawn(|| self.store.read_and_overwrite(client, &is_over)));
            let threads = Vec::from_iter(threads);
            let disturbed = self.disturb(target, process);
            is_over.store(true, Relaxed);
            let puts = threads.into_iter().map(|it| it.join().expect("a thread panicked"));
            anyhow::Ok((puts.collect::<Result<Vec<_>>>()?, disturbed?))
        })?;
        for client in idle {
            self.store.verify(client, [fastrand::u64(self.store.keys())])?;
        }

        let (count, worst) = (puts.iter().map(|it| it.count), puts.iter().map(|it| it.worst).max());
        let reconnections: u64 = others.iter().map(|it| it.metrics().reconnections).sum();
        println!(
            "fleet over {transport}: {} puts and as many gets, none failed, and the worst put took {:.2?}; \
             {stops} stops gave {errors} errors to the stopped; {} clients were fenced, {reconnections} of them never stopped; \
             the node's memory went from {} to {}",
            count.sum::<u64>(),
            worst.unwrap_or_default(),
            target.stats()?.fenced_clients,
            memory[0],
            memory[1]
        );
        ensure!(memory[1] <= memory[0] + Self::ALLOWANCE, "the node's memory has grown");
        target.check()
    }

    /// Returns the count of stops, the node's memory early and late, and the stopped clients' count of errors.
    fn disturb(&self, target: &Target, node: &Process) -> Result<(u64, [ByteSize; 2], usize)> {
        let start = |number: usize| Ok((self.store.steady(target, number)?, Instant::now(), false));
        let mut victims = (0..self.stopped).map(start).collect::<Result<Vec<_>>>()?;
        let (began, mut stops, mut early) = (Instant::now(), 0, None);
        while began.elapsed() < *self.time {
            thread::sleep(Duration::from_millis(10));
            for (process, due, is_stopped) in victims.iter_mut().filter(|it| it.1 <= Instant::now())
            {
                if *is_stopped { process.resume() } else { process.stop() }?;
                (*is_stopped, stops) = (!*is_stopped, stops + u64::from(!*is_stopped));
                *due = Instant::now() + self.longest_stop.mul_f64(fastrand::f64());
            }
            if early.is_none() && began.elapsed() >= *self.time / 5 {
                early = Some(node.own_memory()?);
            }
        }
        let (memory, mut errors) =
            ([early.context("the time is too short")?, node.own_memory()?], 0);
        victims.iter_mut().try_for_each(|it| it.0.resume())?;
        for (process, ..) in victims {
            errors += errors_of(process)?.len();
        }
        Ok((stops, memory, errors))
    }
}
