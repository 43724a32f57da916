//! The worker that signals are sent to. Besides the calls that it logs, it keeps pages being
//! rebuilt and records being moved, so that signals land there too.

use std::{collections::HashMap, io, ops::Range, path::Path, thread};

use anyhow::Result;
use fastrand::Rng;
use kv_client::{Client, Error};

use crate::{
    data,
    history::{Recorder, Request},
};

/// Keys that always have the same value. Writing them again mixes live records into each segment.
pub const BALLAST: Range<u64> = 0..1000;
/// The length of their values.
pub const BALLAST_BYTES: usize = 1500;
const KEYS: u64 = 256;

/// The keys whose calls are logged in one round.
pub fn keys(round: u64) -> Range<u64> {
    let first = BALLAST.end + round * KEYS;
    first..first + KEYS
}

/// `number` is this process's alone.
pub fn work(client: &Client, log: &Path, round: u64, number: u64) -> Result<()> {
    let mut recorder = Recorder::create(log)?;
    let input = thread::spawn(|| io::stdin().lines().count());
    let (mut rng, mut seen, mut written) = (Rng::new(), HashMap::new(), number << 32);
    println!("ready");
    while !input.is_finished() {
        let mut requests = Vec::new();
        for _ in 0..1 << rng.u32(..4) {
            // A few keys are hot, and most are cold enough to be moved by cleaning.
            let spread = 1 << rng.u32(3..=KEYS.ilog2());
            let key = keys(round).start + rng.u64(..spread);
            written += 1;
            let request = match (rng.u8(..10), seen.get(&key)) {
                (0..4, _) => Request::Get,
                _ if key.is_multiple_of(8) => Request::Increment,
                (4, _) => Request::Delete,
                (5, _) => Request::PutIfAbsent(written),
                (6, Some(&(old, version))) => Request::Swap { old, version, new: written },
                (7, Some(&(old, version))) => Request::DeleteVersion { old, version },
                _ => Request::Put(written),
            };
            requests.push((key, request));
        }
        let read = recorder.call(client, &requests)?;
        seen.extend(read.into_iter().map(|(key, number, version)| (key, (number, version))));

        let (ballast, passing) = (rng.u64(BALLAST), format!("passing:{written}"));
        tolerate(client.put(data::key(ballast), data::value(ballast, 0, BALLAST_BYTES)))?;
        tolerate(client.put(&passing, ""))?;
        tolerate(client.delete(&passing))?;
    }
    Ok(())
}

/// Half reads, and half updates or else read-modify-writes, of keys that are skewed as YCSB's are.
pub fn workload(
    client: &Client,
    log: &Path,
    round: u64,
    number: u64,
    modifies: bool,
    is_over: impl Fn() -> bool,
) -> Result<()> {
    let mut recorder = Recorder::create(log)?;
    let (mut rng, mut written) = (Rng::new(), number << 32);
    while !is_over() {
        let key = keys(round).start + (KEYS as f64 + 1.0).powf(rng.f64()) as u64 - 1;
        written += 1;
        let write = if rng.bool() {
            Request::Get
        } else if modifies {
            match recorder.call(client, &[(key, Request::Get)])?[..] {
                [(_, old, version)] => Request::Swap { old, version, new: written },
                _ => Request::PutIfAbsent(written),
            }
        } else {
            Request::Put(written)
        };
        recorder.call(client, &[(key, write)])?;
    }
    Ok(())
}

/// A fence in the middle of a call may fail it.
fn tolerate<T>(result: Result<T, Error>) -> Result<(), Error> {
    match result {
        Ok(_) | Err(Error::MaybeApplied(_) | Error::NotApplied(_)) => Ok(()),
        Err(other) => Err(other),
    }
}
