//! Kills, stops, adds, drains and cuts off the nodes of a cluster under load, and has the history judged.

use std::{net::Ipv4Addr, thread, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use kv_client::Transport;

use super::signals::judge_round;
use crate::{
    data,
    harness::{Cluster, Etcd, Island, Node, programs},
    workers::recorded::{BALLAST, BALLAST_BYTES},
};

/// What is done to a node in one round.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Event {
    /// SIGKILL, and once its copies are made again, an empty node at its address.
    Kill,
    /// SIGSTOP, and then SIGCONT with its old data.
    Stop,
    /// One more node.
    Add,
    /// One fewer, in good order.
    Drain,
    /// Its packets vanish for a while. It needs tcp.
    Cut,
}

/// Three nodes with two replicas lose no write and stay linearizable, whatever befalls one of them
#[derive(Args, Debug)]
pub struct Failover {
    /// What happens in each round, with commas between them
    #[arg(long, value_delimiter = ',', default_value = "kill,stop,add,drain,cut")]
    pub events: Vec<Event>,
    /// How often to go through them
    #[arg(long, default_value_t = 4)]
    pub times: usize,
    /// The nodes' lease; raise it to 10s in a guest
    #[arg(long, default_value = "2s")]
    pub lease: humantime::Duration,
    /// The longest that a client may go without an answer
    #[arg(long, default_value = "5s")]
    pub within: humantime::Duration,
}

impl Failover {
    /// Runs it. For a cut, this program is run again in a network namespace.
    pub fn run(&self, transport: Transport) -> Result<()> {
        let cuts = self.events.contains(&Event::Cut);
        ensure!(!cuts || transport == Transport::Tcp, "a cut needs --transport tcp");
        if cuts && !Island::is_isolated() {
            let events =
                Vec::from_iter(self.events.iter().map(|it| format!("{it:?}").to_lowercase()));
            let flags = format!(
                "failover --transport tcp --events {} --times {}",
                events.join(","),
                self.times
            );
            let mut command = Island::isolate(&programs::soak_path());
            command.args(flags.split(' ')).args([
                "--lease",
                &self.lease.to_string(),
                "--within",
                &self.within.to_string(),
            ]);
            return programs::output_of(&mut command).map(|it| print!("{it}"));
        }
        let island = cuts.then(Island::new).transpose()?;
        let host = if cuts { Island::NEAR } else { Ipv4Addr::LOCALHOST };
        let mut cluster =
            Cluster::create(Etcd::with(host.into(), 1, &[], &[])?, transport, 2, *self.lease)?;
        cluster.flags.push("--insecure".to_owned());
        for _ in 0..3 - usize::from(cuts) {
            add(&mut cluster, host)?;
        }
        if let Some(island) = &island {
            let flags = cluster.node_flags(&format!("{}:0", Island::FAR));
            cluster.nodes.insert(0, Node::run(island.kv_server(), flags, transport)?);
        }
        cluster.settle()?;
        let client = cluster.target.client()?;
        data::put(&client, BALLAST, data::sized(BALLAST_BYTES))?;

        let mut longest = Duration::ZERO;
        for (round, &event) in
            (0..).zip(self.events.iter().cycle().take(self.times * self.events.len()))
        {
            let logs = tempfile::Builder::new().prefix("farkv-history-").tempdir()?;
            let worker = |(number, name): (u64, &str)| {
                let (round, number) = (round.to_string(), (2 * round + number).to_string());
                cluster.target.worker(&[
                    "workload",
                    &logs.path().join(name).to_string_lossy(),
                    &round,
                    &number,
                    name,
                ])
            };
            let mut workers = [worker((1, "a"))?, worker((2, "f"))?];
            thread::sleep(Duration::from_millis(fastrand::u64(200..600)));
            strike(&mut cluster, event, host, island.as_ref())
                .with_context(|| format!("in {event:?}"))?;
            cluster.settle()?;
            workers.iter_mut().try_for_each(|it| it.finish())?;

            // A write in doubt may be on some replicas only. The first check finishes it.
            let left = client.check()?;
            let (history, _) =
                judge_round(&client, logs, round).with_context(|| format!("in {event:?}"))?;
            let verdict = programs::output_of(cluster.target.kv().arg("check"))?;
            println!(
                "{event:?} over {transport}: {} calls are linearizable, {} of them in doubt; the longest wait was {:.2?}; {}",
                history.calls,
                history.in_doubt,
                history.longest_gap,
                verdict.trim()
            );
            ensure!(
                left.faults == 0 && left.unfinished <= Some(2 * history.in_doubt),
                "the replicas differed: {left:?}"
            );
            ensure!(verdict.trim().ends_with("faults=0 unfinished=0"), "the replicas differ");
            longest = longest.max(history.longest_gap);
        }
        ensure!(longest <= *self.within, "service took {longest:?} to resume");
        Ok(())
    }
}

fn add(cluster: &mut Cluster, host: Ipv4Addr) -> Result<()> {
    let flags = cluster.node_flags(&format!("{host}:0"));
    cluster.nodes.push(Node::run(programs::kv_server(), flags, cluster.target.transport)?);
    Ok(())
}

fn strike(
    cluster: &mut Cluster,
    event: Event,
    host: Ipv4Addr,
    island: Option<&Island>,
) -> Result<()> {
    let index = if event == Event::Cut { 0 } else { fastrand::usize(1..cluster.nodes.len()) };
    let set_cut = |is_cut| island.context("there is no island")?.set_cut(is_cut);
    match event {
        Event::Add => return add(cluster, host),
        Event::Drain => return cluster.drain(index)?.process.kill(),
        Event::Kill => cluster.nodes[index].process.kill()?,
        Event::Stop => cluster.nodes[index].process.stop()?,
        Event::Cut => set_cut(true)?,
    }
    let mut node = cluster.nodes.remove(index);
    let status = cluster.settle()?;
    ensure!(status["state"] == "healthy", "the lost copies were not made again: {status}");
    match event {
        Event::Kill => node.start_again()?,
        Event::Stop => node.process.resume()?,
        _ => set_cut(false)?,
    }
    cluster.nodes.insert(index, node);
    Ok(())
}
