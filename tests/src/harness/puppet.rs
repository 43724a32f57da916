//! Drives the clients of [`crate::workers::puppet`].

use std::{
    fs,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use kv_client::Transport;
use tempfile::TempDir;

use super::{PATIENCE, Process};
use crate::{
    history::History,
    workers::puppet::{Order, Status},
};

/// A client's process.
#[derive(Debug)]
pub struct Puppet {
    /// For signals.
    pub process: Process,
}

impl Puppet {
    /// Starts one, given the command for `soak`.
    pub fn start(mut soak: Command) -> Result<Self> {
        Ok(Self { process: Process::start(soak.arg("puppet"))? })
    }

    /// Has it connect a client, with no fallback if a transport is named.
    pub fn connected(
        mut self,
        address: &str,
        transport: Option<Transport>,
        lanes: usize,
    ) -> Result<Self> {
        self.obey(Order::Connect { address: address.to_owned(), transport, lanes }).map(|_| self)
    }

    /// Has it take a step, which must succeed.
    pub fn obey(&mut self, order: Order) -> Result<Status> {
        let answer = self.process.ask(&serde_json::to_string(&order)?)?;
        serde_json::from_str::<Result<_, String>>(&answer)?.map_err(|it| anyhow!("{order:?}: {it}"))
    }

    /// Has it put a value of so many bytes, and get it back.
    pub fn put_and_get(&mut self, bytes: usize) -> Result<Status> {
        self.obey(Order::Put(bytes))?;
        self.obey(Order::Get(bytes))
    }

    /// Repeats a step until the answer passes a test.
    pub fn until(
        &mut self,
        step: impl Fn() -> Order,
        mut holds: impl FnMut(&Status) -> Result<bool>,
    ) -> Result<Status> {
        let began = Instant::now();
        loop {
            let status = self.obey(step())?;
            if holds(&status)? {
                return Ok(status);
            }
            ensure!(began.elapsed() < PATIENCE, "gave up waiting, at {status:?}");
            // Asking more often would take an emulated CPU from the calls.
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    /// Waits until its session is on `rdma`.
    pub fn await_rdma(&mut self) -> Result<Status> {
        self.until(|| Order::Report, |it| Ok(it.transport == Transport::Rdma))
    }

    /// Under a [`Load`]: waits for so many more answered calls over a transport, or over any.
    /// Returns how long that took.
    pub fn await_calls(&mut self, over: Option<Transport>, calls: u64) -> Result<Duration> {
        let (began, before) = (Instant::now(), self.obey(Order::Report)?.answered(over));
        self.until(|| Order::Report, |it| Ok(it.answered(over) >= before + calls))
            .with_context(|| format!("for {calls} calls over {over:?}"))?;
        Ok(began.elapsed())
    }
}

/// Workload A from some clients, on one store that had none of its keys.
#[derive(Debug)]
pub struct Load {
    /// They work until the load is judged.
    pub clients: Vec<Puppet>,
    logs: TempDir,
}

impl Load {
    /// Starts so many threads in each client.
    pub fn start(mut clients: Vec<Puppet>, threads: usize) -> Result<Self> {
        let (logs, mut numbers) = (tempfile::tempdir()?, 1..);
        for client in &mut clients {
            for number in numbers.by_ref().take(threads) {
                client.obey(Order::Work { log: logs.path().join(number.to_string()), number })?;
            }
        }
        Ok(Self { clients, logs })
    }

    /// Waits until every client has had so many more calls answered.
    pub fn await_calls(&mut self, calls: u64) -> Result<()> {
        let counts = self.clients.iter_mut().map(|it| Ok(it.obey(Order::Report)?.answered(None)));
        for (before, client) in counts.collect::<Result<Vec<_>>>()?.iter().zip(&mut self.clients) {
            client.until(|| Order::Report, |it| Ok(it.answered(None) >= before + calls))?;
        }
        Ok(())
    }

    /// Ends it, and prints its figures after a title. Fails unless the history is linearizable, no
    /// call was refused, and no thread went without an answer for longer than `within`.
    pub fn judge(&mut self, title: &str, within: Duration) -> Result<()> {
        self.clients.iter_mut().try_for_each(|it| it.obey(Order::Rest).map(drop))?;
        let mut history = History::default();
        fs::read_dir(&self.logs)?.try_for_each(|log| history.read(&log?.path()))?;
        history.judge()?;
        let History { calls, in_doubt, not_applied, longest_gap, .. } = history;
        println!(
            "{title} (emulated): {calls} calls are linearizable, {in_doubt} of them in doubt; the longest wait was {longest_gap:.2?}"
        );
        ensure!(not_applied == 0, "{not_applied} calls failed");
        ensure!(longest_gap <= within, "that wait is too long");
        Ok(())
    }
}
