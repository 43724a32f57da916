//! The calls that are counted. Each case makes one call for each key, after one uncounted pass.

use std::{fmt, time::Duration};

use anyhow::{Result, ensure};
use kv_client::{Call, Client, Options, Replies, Reply, Transport};
use kv_server::{Config, Server};
use layouts::Shape;

/// The symbol of [`counted`].
pub const COUNTED: &str = "farkv_instructions::cases::counted";
pub const KEYS: usize = 20_480;
/// Room for every record that is ever written, so that the cleaner moves none.
const NODE_BYTES: u64 = 512 << 20;
/// The store's seed decides which keys share a bucket or a fingerprint.
const SEED: u64 = 1;
/// A lease and a timeout that callgrind's slowness cannot reach.
const PATIENCE: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy, PartialEq)]
enum Lane {
    Shm,
    /// `shm` driven as a card's lane is: with the address cache, and every verb in a batch.
    Instant,
}

#[derive(Clone, Copy, PartialEq)]
enum Work {
    Get,
    Put,
}

#[derive(Clone, Copy)]
pub struct Case {
    lane: Lane,
    work: Work,
    value_bytes: usize,
    batch: usize,
}

impl fmt::Display for Case {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let lane = if self.lane == Lane::Shm { "shm" } else { "instant" };
        let work = if self.work == Work::Get { "GET" } else { "PUT" };
        write!(out, "{lane}\t{work}\t{}\t{}", self.value_bytes, self.batch)
    }
}

/// Every case, in the order in which they run.
pub fn all() -> Vec<Case> {
    let mut cases = Vec::new();
    for value_bytes in [16, 100, 1000] {
        for lane in [Lane::Shm, Lane::Instant] {
            for work in [Work::Get, Work::Put] {
                cases.extend([1, 32].map(|batch| Case { lane, work, value_bytes, batch }));
            }
        }
    }
    cases
}

/// This program is also built against releases that have only format 1. A method of `Config`'s own
/// takes precedence over this one.
#[allow(dead_code)]
trait OneFormat: Sized {
    fn format(self, _: u32) -> Self {
        self
    }
}

impl OneFormat for Config {}

pub fn run_all() -> Result<()> {
    let keys = Vec::from_iter((0..KEYS).map(|number| format!("user{number:012}").into_bytes()));
    for cases in all().chunk_by(|one, next| one.value_bytes == next.value_bytes) {
        let config = Config::new(NODE_BYTES).shape(Shape::new(NODE_BYTES, SEED)).lease(PATIENCE);
        let config = config.format("2".parse()?);
        let node = Server::start(config.listen("127.0.0.1:0").transports(&[Transport::Shm]))?;
        let value = vec![7; cases[0].value_bytes];
        for cases in cases.chunk_by(|one, next| one.lane == next.lane) {
            let options = Options::default().without_environment().transport(Transport::Shm);
            let options = options.timeout(PATIENCE).like_a_card(cases[0].lane == Lane::Instant);
            let client = Client::connect_with(node.address(), options)?;
            let caller = Caller { client: &client, keys: &keys, value: &value };
            caller.pass(Case { work: Work::Put, batch: 32, ..cases[0] })?;
            for &case in cases {
                caller.pass(case)?;
                counted(&caller, case)?;
            }
        }
    }
    Ok(())
}

/// Callgrind counts from this function's entry to its return, and then writes a dump.
#[inline(never)]
fn counted(caller: &Caller, case: Case) -> Result<()> {
    // As a tail call, the pass would leave this function no frame to return from.
    std::hint::black_box(caller.pass(case))
}

struct Caller<'a> {
    client: &'a Client,
    keys: &'a [Vec<u8>],
    value: &'a [u8],
}

impl Caller<'_> {
    #[inline(never)]
    fn pass(&self, case: Case) -> Result<()> {
        match (case.work, case.batch) {
            (Work::Get, 1) => self.get_singly(),
            (Work::Put, 1) => self.put_singly(),
            (Work::Get, batch) => self.in_batches(batch, Call::get),
            (Work::Put, batch) => self.in_batches(batch, |key| Call::put(key, self.value)),
        }
    }

    fn get_singly(&self) -> Result<()> {
        let mut buffer = Vec::new();
        for key in self.keys {
            let found = self.client.get_into(key, &mut buffer)?;
            ensure!(found.is_some() && buffer.len() == self.value.len(), "a value is lost");
        }
        Ok(())
    }

    fn put_singly(&self) -> Result<()> {
        for key in self.keys {
            self.client.put(key, self.value)?;
        }
        Ok(())
    }

    fn in_batches<'a>(&'a self, batch: usize, call: impl Fn(&'a [u8]) -> Call<'a>) -> Result<()> {
        let (mut calls, mut replies) = (Vec::new(), Replies::default());
        for keys in self.keys.chunks(batch) {
            calls.clear();
            calls.extend(keys.iter().map(|key| call(key)));
            self.client.batch(&calls, &mut replies);
            for index in 0..keys.len() {
                let reply = replies.get(index).map_err(Clone::clone)?;
                ensure!(matches!(reply, Reply::Value { .. } | Reply::Written(_)), "a key is lost");
            }
        }
        Ok(())
    }
}
