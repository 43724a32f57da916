//! Redis clients of two gateways, and a native client, on the same keys.

use std::{
    collections::HashMap,
    path::Path,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use clap::Args;
use kv_client::{Client, Transport, Version};

use crate::{
    harness::{Gateway, Node, PATIENCE, Resp},
    history::{History, Recorder, Request},
};

/// The keys change after each kill, so that few writes on any are in doubt.
const KEYS: u64 = 6;
/// The first is the native client, and the others take turns with the gateways.
const CLIENTS: u64 = 7;

/// With a gateway killed now and then, each key's history is linearizable
#[derive(Args, Debug)]
pub struct Gateways {
    /// How many times a gateway is killed
    #[arg(long, default_value_t = 200)]
    pub kills: u64,
    /// How many calls are made between two kills
    #[arg(long, default_value_t = 3000)]
    pub calls: u64,
}

struct Stage {
    addresses: Mutex<[String; 2]>,
    calls: AtomicU64,
    /// Clients pause at this many calls, so that they cannot finish before the kills have.
    allowed: AtomicU64,
    each: u64,
    end: u64,
}

impl Stage {
    /// The next call of a client that has read these values. None once there have been enough.
    fn next(&self, seen: &HashMap<u64, (u64, Version)>) -> Option<(u64, Request)> {
        while self.calls.load(Relaxed) > self.allowed.load(Relaxed) {
            thread::sleep(Duration::from_millis(1));
        }
        let new = Some(self.calls.fetch_add(1, Relaxed)).filter(|&it| it < self.end)?;
        let key = new / self.each * KEYS + fastrand::u64(..KEYS);
        let request = match (fastrand::u8(..10), seen.get(&key)) {
            (0..4, _) => Request::Get,
            _ if key.is_multiple_of(3) => Request::Increment,
            (4, _) => Request::Delete,
            (5, _) => Request::PutIfAbsent(new),
            (6 | 7, Some(&(old, version))) => Request::Swap { old, version, new },
            (8, Some(&(old, version))) => Request::DeleteVersion { old, version },
            _ => Request::Put(new),
        };
        Some((key, request))
    }

    fn call_natively(&self, client: &Client, log: &Path) -> Result<()> {
        let (mut recorder, mut seen) = (Recorder::create(log)?, HashMap::new());
        while let Some(call) = self.next(&seen) {
            seen.extend(recorder.call(client, &[call])?.into_iter().map(|it| (it.0, (it.1, it.2))));
            // It would otherwise make nearly all the calls.
            thread::sleep(Duration::from_micros(20));
        }
        Ok(())
    }

    fn call_gateway(&self, which: usize, log: &Path) -> Result<()> {
        let (mut recorder, mut seen) = (Recorder::create(log)?, HashMap::new());
        loop {
            let address = self.addresses.lock().expect("nothing panics with it")[which].clone();
            let Ok(mut resp) = Resp::connect(&address) else { continue };
            loop {
                let Some((key, request)) = self.next(&seen) else { return Ok(()) };
                let Ok(read) = recorder.call_gateway(&mut resp, key, request)? else { break };
                seen.extend(read.map(|it| (key, (it, Version::default()))));
            }
        }
    }
}

impl Gateways {
    /// Runs it.
    pub fn run(&self, transport: Transport) -> Result<()> {
        let (Node { target, .. }, folder) =
            (&Node::start(transport, 32 << 20)?, tempfile::tempdir()?);
        let start = || Gateway::start(target, &["--threads", "2", "--script-timeout", "2m"]);
        let (mut gateways, client) = ([start()?, start()?], target.client()?);
        let addresses = gateways.each_ref().map(|it| it.address.clone()).into();
        let stage = &Stage {
            addresses,
            calls: 0.into(),
            allowed: 0.into(),
            each: self.calls,
            end: (self.kills + 1) * self.calls,
        };
        let log = |number: u64| folder.path().join(number.to_string());

        thread::scope(|scope| {
            let spawn = |number| {
                let (log, client) = (log(number), &client);
                scope.spawn(move || match number {
                    0 => stage.call_natively(client, &log),
                    _ => stage.call_gateway(number as usize % 2, &log),
                })
            };
            let clients = Vec::from_iter((0..CLIENTS).map(spawn));
            let killed = (0..self.kills).try_for_each(|kill| {
                let (which, next) = (fastrand::usize(..2), start()?);
                stage.allowed.store((kill + 1) * self.calls, Relaxed);
                let (due, began) = (kill * self.calls + self.calls / 2, Instant::now());
                while stage.calls.load(Relaxed) < due {
                    ensure!(began.elapsed() < PATIENCE, "the clients have stopped");
                    thread::sleep(Duration::from_micros(200));
                }
                stage.addresses.lock().expect("nothing panics with it")[which]
                    .clone_from(&next.address);
                std::mem::replace(&mut gateways[which], next).process.kill()
            });
            stage.allowed.store(u64::MAX, Relaxed);
            clients.into_iter().try_for_each(|it| it.join().expect("a client panicked")).and(killed)
        })?;

        let mut history = History::default();
        (0..CLIENTS).try_for_each(|it| history.read(&log(it)))?;
        println!(
            "gateways over {transport}: {} calls under {} kills, {} of them in doubt",
            history.calls, self.kills, history.in_doubt
        );
        ensure!(history.in_doubt > 0, "no kill cut a write short");
        history.judge().and_then(|()| target.check())
    }
}
