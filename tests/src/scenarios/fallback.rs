//! A client loses its RDMA path under load, and gets it back.

use std::{
    fs,
    net::SocketAddr,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use clap::Args;
use kv_client::{Client, Transport, metrics::Outcome};

use crate::{
    harness::{Target, between_guests, eventually, programs::shell},
    history::{History, Recorder, Request},
};

const KEYS: u64 = 200;
const DROP_ROCE: &str = "tc qdisc add dev eth0 clsact
    tc filter add dev eth0 ingress prio 1 protocol ip u32 match ip protocol 17 0xff match ip dport 4791 0xffff action drop
    tc filter add dev eth0 ingress prio 2 protocol ipv6 u32 match ip6 protocol 17 0xff match ip6 dport 4791 0xffff action drop";

/// Between two guests, which this boots, a client moves to tcp and back, and stays linearizable
#[derive(Args, Debug)]
pub struct Fallback {
    /// How often to drop the RoCE packets and allow them again
    #[arg(long, default_value_t = 5)]
    pub rounds: u64,
    /// How long the move to tcp may take
    #[arg(long, default_value = "2s")]
    pub within: humantime::Duration,
    /// How many calls to make afterwards, with 1% of all packets lost
    #[arg(long, default_value_t = 20_000)]
    pub lossy_calls: u64,
    /// Within the client's guest: the node
    #[arg(long, hide = true)]
    pub server: Option<SocketAddr>,
}

impl Fallback {
    /// Runs it.
    pub fn run(&self) -> Result<()> {
        let Some(server) = self.server else {
            let [rounds, calls] = [self.rounds, self.lossy_calls].map(|it| it.to_string());
            let words = [
                "fallback",
                "--rounds",
                &rounds,
                "--lossy-calls",
                &calls,
                "--within",
                &self.within.to_string(),
            ];
            print!("{}", between_guests(8 << 20, &words)?);
            return Ok(());
        };
        ensure!(
            fs::exists("/run/job/command")?,
            "--server changes the network, and is only for a guest"
        );
        let target = Target { address: server.to_string(), transport: Transport::Rdma };
        eventually("the node answers", || Ok(target.stats().is_ok()))?;
        let (client, logs) =
            (target.client_with(|it| it.transport(None).lanes(2))?, tempfile::tempdir()?);
        let (is_over, done) = (AtomicBool::new(false), AtomicU64::new(0));
        thread::scope(|scope| {
            // Workload A: half reads and half updates, of skewed keys.
            let work = |thread: u64| {
                let mut recorder = Recorder::create(&logs.path().join(thread.to_string()))?;
                for number in (thread << 32..).take_while(|_| !is_over.load(Relaxed)) {
                    let key = (KEYS as f64).powf(fastrand::f64()) as u64;
                    recorder.call(
                        &client,
                        &[(
                            key,
                            if fastrand::bool() { Request::Get } else { Request::Put(number) },
                        )],
                    )?;
                    done.fetch_add(1, Relaxed);
                }
                anyhow::Ok(())
            };
            let threads = [1, 2].map(|number| scope.spawn(move || work(number)));
            let result = self.disturb(&client, &done);
            is_over.store(true, Relaxed);
            threads.into_iter().try_for_each(|it| it.join().expect("a thread panicked")).and(result)
        })?;

        let (mut history, metrics) = (History::default(), client.metrics());
        fs::read_dir(&logs)?.try_for_each(|log| history.read(&log?.path()))?;
        history.judge()?;
        println!(
            "fallback (emulated): {} calls are linearizable, {} of them in doubt; {} fallbacks, {} returns",
            history.calls, history.in_doubt, metrics.fallbacks, metrics.returns
        );
        ensure!(
            metrics.series.keys().all(|it| it.outcome != Outcome::Failed),
            "a call failed: {:?}",
            metrics.series.keys()
        );
        ensure!(
            metrics.fallbacks >= self.rounds && metrics.returns >= self.rounds,
            "a move was not counted"
        );
        target.check()
    }

    fn disturb(&self, client: &Client, done: &AtomicU64) -> Result<()> {
        let answered = |transport| {
            let series = client.metrics().series.into_iter();
            series
                .filter(|it| it.0.transport == transport && it.0.outcome == Outcome::Ok)
                .map(|it| it.1.calls)
                .sum::<u64>()
        };
        let time_until = |transport, calls| {
            let (began, before) = (Instant::now(), answered(transport));
            eventually(&format!("calls go over {transport}"), || {
                Ok(answered(transport) >= before + calls)
            })
            .map(|()| began.elapsed())
        };
        for _ in 0..self.rounds {
            time_until(Transport::Rdma, 200)?;
            shell(DROP_ROCE)?;
            let away: Duration = time_until(Transport::Tcp, 1)?;
            time_until(Transport::Tcp, 200)?;
            shell("tc qdisc delete dev eth0 clsact")?;
            println!(
                "on tcp {away:.2?} after the drop, and on rdma {:.2?} after its end",
                time_until(Transport::Rdma, 1)?
            );
            ensure!(away <= *self.within, "that is too long");
        }
        shell("tc qdisc add dev eth0 root netem loss 1%")?;
        let (first, mut seen) = (done.load(Relaxed), 0);
        while seen < self.lossy_calls {
            eventually("calls go on", || Ok(done.load(Relaxed) - first > seen))?;
            seen += 100;
        }
        shell("tc qdisc delete dev eth0 root").map(drop)
    }
}
