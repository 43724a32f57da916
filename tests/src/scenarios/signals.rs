//! Kills and stops clients at random moments, and has their history judged.
//!
//! It goes in rounds on one store, each with keys of its own, so that the judge's work and the
//! number of writes in doubt on a key stay small however long it runs.

use std::{
    fs,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use kv_client::{Client, Transport};
use tempfile::TempDir;

use crate::{
    data,
    harness::{Node, Process, Target, eventually},
    history::{History, Recorder, Request, Seen},
    workers::recorded::{BALLAST, BALLAST_BYTES, keys},
};

const SIGNALS_PER_ROUND: u64 = 10;
const NODE_BYTES: u64 = 8 << 20;

/// Processes under SIGKILL and SIGSTOP are linearizable, lose no write, and leave the store sound
#[derive(Args, Debug)]
pub struct Signals {
    /// How many to send
    #[arg(long, default_value_t = 1000)]
    pub signals: u64,
    /// How many clients run at a time
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u8).range(1..))]
    pub clients: u8,
    /// The node's lease, which also sets the pace; raise it to 1s in a guest
    #[arg(long, default_value = "150ms")]
    pub lease: humantime::Duration,
}

#[derive(Default)]
struct Tally {
    started: u64,
    kills: u64,
    stops: u64,
    calls: u64,
    in_doubt: u64,
}

struct Victim {
    process: Process,
    wakes: Option<Instant>,
}

impl Signals {
    /// Runs it.
    pub fn run(&self, transport: Transport) -> Result<()> {
        let Node { target, .. } = &Node::with_lease(transport, NODE_BYTES, *self.lease)?;
        let (client, mut tally) = (target.client()?, Tally::default());
        undisturbed(|| data::put(&client, BALLAST, data::sized(BALLAST_BYTES)))?;

        for round in 0..self.signals.div_ceil(SIGNALS_PER_ROUND) {
            let logs = tempfile::Builder::new().prefix("farkv-history-").tempdir()?;
            self.disturb(target, logs.path(), round, &mut tally)?;
            let (history, present) =
                judge_round(&client, logs, round).with_context(|| format!("in round {round}"))?;
            tally.calls += history.calls;
            tally.in_doubt += history.in_doubt;
            present
                .iter()
                .try_for_each(|&(key, ..)| undisturbed(|| Ok(client.delete(data::key(key))?)))?;
            target.check()?;
        }

        let (Tally { kills, stops, calls, in_doubt, .. }, node) = (tally, target.stats()?);
        println!(
            "signals over {transport}: {kills} kills, {stops} stops, {} fences; {calls} calls are \
             linearizable, {in_doubt} of them cut short; {} segments cleaned, {} bytes moved",
            node.fenced_clients, node.cleaned_segments, node.moved_bytes
        );
        ensure!(node.fenced_clients > kills, "no stop outlasted the lease; send more signals");
        ensure!(node.cleaned_segments > 0, "nothing was cleaned; send more signals");
        Ok(())
    }

    fn disturb(&self, target: &Target, logs: &Path, round: u64, tally: &mut Tally) -> Result<()> {
        let start = |tally: &mut Tally| -> Result<Victim> {
            tally.started += 1;
            let (round, number) = (round.to_string(), tally.started.to_string());
            let log = logs.join(&number);
            let process = target.worker(&["record", &log.to_string_lossy(), &round, &number])?;
            Ok(Victim { process, wakes: None })
        };
        let mut victims = (0..self.clients).map(|_| start(tally)).collect::<Result<Vec<_>>>()?;
        let mut left = SIGNALS_PER_ROUND.min(self.signals - round * SIGNALS_PER_ROUND);
        let some_of = |time: Duration| time.mul_f64(fastrand::f64());

        while left > 0 || victims.iter().any(|it| it.wakes.is_some()) {
            thread::sleep(some_of(*self.lease / 3));
            for victim in &mut victims {
                if victim.wakes.take_if(|wakes| *wakes <= Instant::now()).is_some() {
                    victim.process.resume()?;
                }
            }
            let victim = &mut victims[fastrand::usize(..usize::from(self.clients))];
            let pause = match left % 3 {
                _ if left == 0 => continue,
                0 => {
                    victim.process.kill()?;
                    *victim = start(tally)?;
                    (tally.kills, left) = (tally.kills + 1, left - 1);
                    continue;
                }
                _ if victim.wakes.is_some() => continue,
                // Up to the very moment of the fence, and well past it.
                1 => some_of(*self.lease * 3 / 2),
                _ => *self.lease * 2 + some_of(*self.lease),
            };
            victim.process.stop()?;
            victim.wakes = Some(Instant::now() + pause);
            (tally.stops, left) = (tally.stops + 1, left - 1);
        }
        thread::sleep(*self.lease / 3);
        victims.iter_mut().try_for_each(|victim| victim.process.finish())
    }
}

/// Reads every key last of all, so that a lost write shows, and judges the round. Returns what that
/// read found. The logs are kept if it fails.
pub fn judge_round(client: &Client, mut logs: TempDir, round: u64) -> Result<(History, Vec<Seen>)> {
    let judge = || {
        let reads: Vec<_> = keys(round).map(|key| (key, Request::Get)).collect();
        let present = Recorder::create(&logs.path().join("last"))?.call(client, &reads)?;
        data::verify(client, BALLAST, data::sized(BALLAST_BYTES))?;
        let mut history = History::default();
        fs::read_dir(&logs)?.try_for_each(|log| history.read(&log?.path()))?;
        history.judge().map(|()| (history, present))
    };
    let result = judge().with_context(|| format!("logged in {:?}", logs.path()));
    logs.disable_cleanup(result.is_err());
    result
}

/// The lease is so short that a busy machine can get any client fenced in the middle of a write.
fn undisturbed<T>(mut write: impl FnMut() -> Result<T>) -> Result<()> {
    eventually("a write meets no fence", || match write() {
        Err(it) if it.downcast_ref().is_some_and(kv_client::Error::may_have_been_applied) => {
            Ok(false)
        }
        result => result.map(|_| true),
    })
}
