//! A store outlives its node, and on persistent memory its host.

use std::{
    path::PathBuf,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::Args;
use kv_client::Transport;
use rustix::process::Signal;

use super::signals::judge_round;
use crate::{
    data,
    harness::{Node, PATIENCE, Process, programs},
    workers::recorded::{BALLAST, BALLAST_BYTES},
};

/// A node that is killed under writers, growth and cleaning loses no acknowledged write
#[derive(Args, Debug)]
pub struct Restarts {
    /// How often to kill it
    #[arg(long, default_value_t = 200)]
    pub rounds: u64,
    /// The longest that the writers run before and after each kill; raise it to 2s in a guest
    #[arg(long, default_value = "200ms")]
    pub pace: humantime::Duration,
    /// Upgrade and roll back instead: stop it cleanly, and take turns with this kv-server
    #[arg(long, value_name = "PROGRAM")]
    pub other_release: Option<PathBuf>,
}

impl Restarts {
    /// Runs it.
    pub fn run(&self, transport: Transport) -> Result<()> {
        let (folder, bytes) =
            (tempfile::tempdir_in("/dev/shm")?, (4 << 20) + self.rounds * (256 << 10));
        let mut node = Node::keeping("--region", &folder.path().join("region"), transport, bytes)?;
        let (target, client) = (node.target.clone(), node.target.client()?);
        data::put(&client, BALLAST, data::sized(BALLAST_BYTES))?;
        let (mut calls, mut in_doubt, mut cleaned, mut left) = (0, 0, 0, Vec::new());
        let first_index = client.stats()?.index_bytes;
        for round in 0..self.rounds {
            let logs = tempfile::Builder::new().prefix("farkv-history-").tempdir()?;
            let start = |number: u64| {
                let (round, number) = (round.to_string(), (4 * round + number).to_string());
                target.worker(&[
                    "record",
                    &logs.path().join(&number).to_string_lossy(),
                    &round,
                    &number,
                ])
            };
            let mut writers = (1..=4).map(start).collect::<Result<Vec<_>>>()?;
            thread::sleep(self.pace.mul_f64(fastrand::f64()));
            cleaned += target.stats()?.cleaned_segments;
            match &self.other_release {
                None => node.restart(Signal::KILL)?,
                Some(other) => {
                    node.process.signal(Signal::TERM)?;
                    node.process.finish()?;
                    let programs = [other, &programs::kv_server_path()];
                    node.start_again_as(Command::new(programs[round as usize % 2]))?;
                }
            }
            ensure!(node.origin()? == "reopened", "the store was {}", node.origin()?);
            thread::sleep(self.pace.mul_f64(fastrand::f64()));
            writers.iter_mut().try_for_each(Process::finish)?;
            let (history, present) =
                judge_round(&client, logs, round).with_context(|| format!("in round {round}"))?;
            target.check()?;
            let refused = history.not_applied;
            ensure!(refused == 0, "{refused} calls did not wait for the new node");
            (calls, in_doubt) = (calls + history.calls, in_doubt + history.in_doubt);
            left.extend(present);
        }
        for &(key, _, version) in &left {
            let found = client.get(data::key(key))?.map(|entry| entry.version);
            ensure!(found == Some(version), "{} has changed since its round", data::key(key));
        }
        let index = client.stats()?.index_bytes;
        println!(
            "restarts over {transport}: {} ends of the node; {calls} calls are linearizable, \
             {in_doubt} of them cut short; {cleaned} segments cleaned; the index grew from {} to {}",
            self.rounds,
            ByteSize(first_index),
            ByteSize(index)
        );
        ensure!(
            self.other_release.is_some() || cleaned > 0 && index > first_index,
            "it did not both clean and grow; run more rounds"
        );
        Ok(())
    }
}

/// A full region serves again within 2 s of its node's death
#[derive(Args, Debug)]
pub struct Reopen {
    /// The node's size
    #[arg(long, default_value = "8GiB")]
    pub size: ByteSize,
    /// A folder on tmpfs or hugetlbfs with that much room
    #[arg(long, default_value = "/dev/shm")]
    pub folder: PathBuf,
}

impl Reopen {
    /// Runs it.
    pub fn run(&self, transport: Transport) -> Result<()> {
        let folder = tempfile::tempdir_in(&self.folder)?;
        let mut node =
            Node::keeping("--region", &folder.path().join("region"), transport, self.size.0)?;
        let client = node.target.client()?;
        let keys = data::fill(&client, 0, data::sized(200))?;
        for (name, signal) in [("SIGKILL", Signal::KILL), ("SIGTERM", Signal::TERM)] {
            let began = Instant::now();
            node.restart(signal)?;
            data::verify(&client, keys.last().copied(), data::sized(200))?;
            let time = began.elapsed();
            println!(
                "reopen over {transport}: {} with {} keys served a get {time:.1?} after {name}",
                self.size,
                keys.len()
            );
            ensure!(time < Duration::from_secs(2), "that is too long");
        }
        data::verify(&client, keys.iter().copied().step_by(10), data::sized(200)).map(drop)
    }
}

/// A store written over rdma to devdax is whole after its guest is killed, which this boots twice
#[derive(Args, Debug)]
pub struct PowerCut {
    /// How many keys to have acknowledged first
    #[arg(long, default_value_t = 10_000)]
    pub keys: u64,
    /// What to do within the guest
    #[arg(long, hide = true, value_parser = ["write", "verify"])]
    pub stage: Option<String>,
}

impl PowerCut {
    const STEP: u64 = 64;
    /// Keys that are written again and again, so that the store is cleaned.
    const CHURN: std::ops::Range<u64> = 1 << 30..(1 << 30) + 8;
    const LARGE: u64 = 1 << 31;

    /// Runs it.
    pub fn run(&self) -> Result<()> {
        match self.stage.as_deref() {
            Some("write") => return Self::write(),
            Some(_) => return self.verify(),
            None => {}
        }
        let folder = tempfile::tempdir()?;
        let guest = |stage, keys: u64| {
            let mut command = Command::new(programs::guest_script());
            command.env("PMEM", folder.path().join("nvdimm")).arg(programs::soak_path());
            command.args(["power-cut", "--stage", stage, "--keys", &keys.to_string()]);
            command
        };
        let (writer, mut keys) = (Process::start(&mut guest("write", 0))?.ended_gently(), 0);
        while keys < self.keys {
            let line = writer.line()?;
            keys = line.trim().parse().with_context(|| line.clone())?;
        }
        drop(writer);
        print!("{}", programs::output_of(&mut guest("verify", keys))?);
        Ok(())
    }

    fn node(transport: Transport) -> Result<Node> {
        let flags = ["--listen", "127.0.0.1:0", "--region", "/dev/dax0.0", "--durability", "flush"];
        Node::with_flags(&flags, transport, 8 << 20, 30 * PATIENCE)
    }

    fn write() -> Result<()> {
        let node = Self::node(Transport::Rdma)?;
        let client = node.target.client()?;
        data::put(&client, [Self::LARGE], data::sized(300_000))?;
        for first in (0..).step_by(Self::STEP as usize) {
            data::put(&client, first..first + Self::STEP, data::sized(100))?;
            data::put(&client, Self::CHURN, data::sized(30_000))?;
            println!("{}", first + Self::STEP);
        }
        Ok(())
    }

    /// The other transports flush with the CPU, so each goes on from the last.
    fn verify(&self) -> Result<()> {
        let mut keys = self.keys;
        for transport in [Transport::Rdma, Transport::Shm, Transport::Tcp] {
            let node = Self::node(transport)?;
            ensure!(node.origin()? == "reopened", "the store was {}", node.origin()?);
            let client = node.target.client()?;
            data::verify(&client, 0..keys, data::sized(100))?;
            data::verify(&client, Self::CHURN, data::sized(30_000))?;
            data::verify(&client, [Self::LARGE], data::sized(300_000))?;
            node.target.check()?;
            data::put(&client, [Self::LARGE], data::sized(300_000))?;
            for client in [client, node.target.over(Transport::Tcp).client()?] {
                data::put(&client, keys..keys + Self::STEP, data::sized(100))?;
                keys += Self::STEP;
            }
        }
        println!(
            "power-cut (emulated): all {} acknowledged keys are there, and the store is sound",
            self.keys
        );
        Ok(())
    }
}
