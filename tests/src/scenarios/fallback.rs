//! The RDMA path between two guests drops packets: all of them, or only the large ones.

use std::{net::SocketAddr, process::Command, time::Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;
use kv_client::Transport::{Rdma, Tcp};

use crate::{
    harness::{
        Card, Host, Load, PATIENCE, Puppet, Target, between_guests, eventually,
        programs::{shell, soak_path},
    },
    workers::puppet::Order,
};

/// Within the client's guest: its card, and the node once that answers.
fn reach(server: SocketAddr) -> Result<(Card, Target)> {
    let (card, target) =
        (Card::of_guest()?, Target { address: server.to_string(), transport: Rdma });
    eventually("the node answers", || Ok(target.stats().is_ok()))?;
    Ok((card, target))
}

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
        let (card, target) = reach(server)?;
        let client = Puppet::start(Command::new(soak_path()))?;
        let mut load = Load::start(vec![client.connected(&target.address, None, 2)?], 2)?;
        let client = &mut load.clients[0];
        for _ in 0..self.rounds {
            client.await_calls(Some(Rdma), 200)?;
            card.drop_packets(0, &["ingress"])?;
            let away = client.await_calls(Some(Tcp), 1)?;
            client.await_calls(Some(Tcp), 200)?;
            card.pass_packets()?;
            let back = client.await_calls(Some(Rdma), 1)?;
            println!("on tcp {away:.2?} after the drop, and on rdma {back:.2?} after its end");
            ensure!(away <= *self.within, "that is too long");
        }
        shell("tc qdisc add dev eth0 root netem loss 1%")?;
        for _ in 0..self.lossy_calls.div_ceil(500) {
            client.await_calls(None, 500)?;
        }
        shell("tc qdisc delete dev eth0 root")?;

        let status = client.obey(Order::Report)?;
        load.judge("fallback", PATIENCE)?;
        println!("{} fallbacks, {} returns", status.fallbacks, status.returns);
        ensure!(status.fallbacks.min(status.returns) >= self.rounds, "a move was not counted");
        target.check()
    }
}

/// Between two guests, which this boots, a path that drops packets above 1,500 bytes gives rdma at a smaller MTU
#[derive(Args, Debug)]
pub struct NarrowPath {
    /// The size of the value that is put and got
    #[arg(long, default_value_t = 4 << 20)]
    pub value_bytes: usize,
    /// Within the client's guest: the node
    #[arg(long, hide = true)]
    pub server: Option<SocketAddr>,
}

impl NarrowPath {
    /// Runs it.
    pub fn run(&self) -> Result<()> {
        let Some(server) = self.server else {
            let words = ["narrow-path", "--value-bytes", &self.value_bytes.to_string()];
            print!("{}", between_guests((8 << 20) + 8 * self.value_bytes as u64, &words)?);
            return Ok(());
        };
        let (card, target) = reach(server)?;
        // Returns the largest MTU of the lanes that moved the value.
        let move_over_rdma = |client: &mut Puppet, host: &Host| {
            // The first calls after a return may still take a lane on `tcp`.
            eventually("a put and a get go over rdma", || {
                let before = client.obey(Order::Report)?.over_rdma;
                Ok(client.put_and_get(self.value_bytes)?.over_rdma == before + 2)
            })?;
            let record = host.record()?;
            record
                .live_pairs()
                .iter()
                .map(|it| it.number("path_mtu"))
                .max()
                .context("no lane is left")
        };
        for direction in ["ingress", "egress"] {
            card.drop_packets(1500, &[direction])?;
            let host = Host::with(&[card])?;
            let (client, began) = (host.puppet()?, Instant::now());
            let mut client = client.connected(&target.address, None, 1)?;
            let reason = client.await_rdma()?.reason;
            let waited = began.elapsed();
            let mtu = move_over_rdma(&mut client, &host)?;
            println!(
                "narrow at {direction} (emulated): on rdma after {waited:.2?}, with an MTU of {mtu}"
            );
            ensure!(mtu <= 1024 && reason.contains("drops large packets"), "{reason}");
            card.pass_packets()?;
        }

        let host = Host::with(&[card])?;
        let mut client = host.client(&target.address)?;
        client.await_rdma()?;
        ensure!(move_over_rdma(&mut client, &host)? > 1024, "a wide path got a small MTU");
        card.drop_packets(1500, &["ingress", "egress"])?;
        let (began, before) = (Instant::now(), client.obey(Order::Report)?.over_rdma);
        client.until(|| Order::Get(self.value_bytes), |it| Ok(it.over_rdma > before))?;
        let (waited, mtu) = (began.elapsed(), move_over_rdma(&mut client, &host)?);
        println!(
            "narrowed under a client (emulated): on rdma after {waited:.2?}, with an MTU of {mtu}"
        );
        ensure!(mtu <= 1024, "the filter had no effect");
        target.check()
    }
}
