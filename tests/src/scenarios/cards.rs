//! Cards that fail, pin their queues, are slow to set up, or come in pairs. Each scenario needs a
//! guest, in which it makes a [`Rack`]. Control connections and `tcp` go over loopback, as over a
//! management network.

use std::{
    net::Ipv4Addr,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::Args;
use kv_client::Transport::{Rdma, Tcp};

use crate::{
    harness::{Card, Cluster, Etcd, Habit, Host, Load, Puppet, Rack, eventually},
    workers::puppet::{Order, Status},
};

/// Enough to show that a client is being served.
const CALLS: u64 = 20;

/// A cluster with two replicas, and a node on each of these hosts.
fn cluster_on(hosts: &[Host], lease: Duration) -> Result<Cluster> {
    let mut cluster = Cluster::create(Etcd::start()?, Rdma, 2, lease)?;
    hosts.iter().try_for_each(|it| cluster.add_as(it.kv_server(), &[]))?;
    cluster.settle().map(|_| cluster)
}

/// Waits until a client has a queue pair to a card, and its calls go over `rdma` alone.
fn await_rdma(client: &mut Puppet, host: &Host, to: Card) -> Result<()> {
    let mut since = client.obey(Order::Report)?;
    let settled = client.until(
        || Order::Report,
        |status| {
            let (record, gids) = (host.record()?, to.gids()?);
            let reaches = |gid: &str| gid.parse().is_ok_and(|it| gids.contains(&it));
            let has_pair = record.live_pairs().iter().any(|it| reaches(it.text("dgid")));
            if !has_pair || status.transport != Rdma || status.over_others > since.over_others {
                since = status.clone();
            }
            Ok(status.over_rdma >= since.over_rdma + CALLS)
        },
    );
    settled.map(drop).context("for calls over rdma alone")
}

/// In a guest, a node's port goes down, its address changes and its device is deleted, under rdma and tcp clients
#[derive(Args, Debug)]
pub struct CardFaults {
    /// Make the node one of a cluster of two; this needs etcd
    #[arg(long)]
    pub cluster: bool,
    /// How often to go through the faults
    #[arg(long, default_value_t = 3)]
    pub rounds: u8,
    /// How long each fault lasts, at least
    #[arg(long, default_value = "4s")]
    pub hold: humantime::Duration,
    /// The lease of a cluster's nodes
    #[arg(long, default_value = "10s")]
    pub lease: humantime::Duration,
    /// The longest that a client may go without an answer
    #[arg(long, default_value = "3s")]
    pub within: humantime::Duration,
}

impl CardFaults {
    /// Runs it.
    pub fn run(&self) -> Result<()> {
        let rack = Rack::new()?;
        let [faulty, sound, other] = rack.cards;
        let node_hosts = [Host::with(&[faulty])?, Host::with(&[other])?];
        let (cluster, node);
        let target = if self.cluster {
            cluster = cluster_on(&node_hosts, *self.lease)?;
            &cluster.target
        } else {
            node = node_hosts[0].node()?;
            &node.target
        };
        // One client has a card of its own, and one shares the node's.
        let hosts = [Host::with(&[sound])?, Host::with(&[faulty])?];
        let mut clients =
            hosts.iter().map(|it| it.client(&target.address)).collect::<Result<Vec<_>>>()?;
        let cardless = Host::with(&[])?;
        clients.push(cardless.puppet()?.connected(&target.address, Some(Tcp), 1)?);
        let mut load = Load::start(clients, 1)?;
        let all_on_rdma = |load: &mut Load| {
            let mut automatic = load.clients.iter_mut().zip(&hosts);
            automatic.try_for_each(|(client, host)| await_rdma(client, host, faulty))
        };
        all_on_rdma(&mut load)?;

        type Step<'a> = &'a dyn Fn() -> Result<()>;
        for round in 0..self.rounds {
            let address = Ipv4Addr::new(198, 51, 100, 1 + round % 40);
            let faults: [(&str, Step<'_>, Step<'_>); 4] = [
                ("port down", &|| faulty.set_up(false), &|| faulty.set_up(true)),
                ("address changed", &|| faulty.remove_addresses(), &|| faulty.add_address(address)),
                // As when a bond fails over. The address comes back at another index.
                (
                    "address removed and added",
                    &|| faulty.remove_addresses().and_then(|()| faulty.add_address(address)),
                    &|| Ok(()),
                ),
                ("device deleted", &|| faulty.delete(), &|| faulty.add()),
            ];
            for (name, strike, mend) in faults {
                let mut suffer = || {
                    strike()?;
                    thread::sleep(*self.hold);
                    load.await_calls(CALLS)?;
                    mend()?;
                    let mended = Instant::now();
                    all_on_rdma(&mut load)?;
                    println!("{name}: all on rdma {:.2?} after its end", mended.elapsed());
                    anyhow::Ok(())
                };
                suffer().context(name)?;
            }
        }
        load.await_calls(CALLS)?;
        load.judge(
            if self.cluster { "card faults in a cluster" } else { "card faults" },
            *self.within,
        )?;
        if self.cluster {
            // A write in doubt may be on some replicas only. The first check finishes it.
            target.client()?.check()?;
        }
        target.check()
    }
}

/// In a guest, every memlock limit gives a working client, which names the limit if that keeps it on tcp
#[derive(Args, Debug)]
pub struct Memlock {
    /// The limits, with commas between them
    #[arg(long, value_delimiter = ',', default_value = "0,4KiB,16KiB,64KiB,256KiB,1MiB,8MiB")]
    pub limits: Vec<ByteSize>,
    /// The size of the largest value
    #[arg(long, default_value_t = 4 << 20)]
    pub value_bytes: usize,
}

impl Memlock {
    /// Runs it.
    pub fn run(&self) -> Result<()> {
        let rack = Rack::new()?;
        let node_host = Host::with(&rack.cards[..1])?;
        let size = (16 << 20) + 8 * self.value_bytes;
        let node = node_host.node_with(&format!("--size {size} --transport rdma,tcp"))?;
        for pins_queues in [false, true] {
            for &limit in &self.limits {
                let host = Host::with(&rack.cards[1..2])?.memlock(limit.as_u64());
                let host = if pins_queues { host.habit(Habit::PinsQueues) } else { host };
                let title = format!(
                    "memlock {limit}, queues {}",
                    ["free", "pinned"][usize::from(pins_queues)]
                );
                let used = self
                    .try_out(&host, &node.target.address, limit >= ByteSize::mib(1))
                    .context(title.clone())?;
                println!(
                    "{title}: after small, middling, large and registered values, it was on {used:?}"
                );
                let least = ByteSize::kib(if pins_queues { 128 } else { 4 });
                ensure!(limit >= least || used == [Tcp.name(); 4], "the limit had no effect");
            }
        }
        node.target.check()
    }

    /// Returns the transport that the client was on after each kind of value.
    fn try_out(&self, host: &Host, address: &str, has_room: bool) -> Result<Vec<&'static str>> {
        let mut client = host.client(address)?;
        if has_room {
            client.await_rdma()?;
        }
        let mut used = Vec::new();
        let mut note = |client: &mut Puppet| {
            // On a busy machine, the first reason can be that the node was late.
            let is_explained =
                |it: &Status| Ok(it.transport == Rdma || it.reason.contains("memlock"));
            client.until(|| Order::Report, is_explained).map(|it| used.push(it.transport.name()))
        };
        for bytes in [10, 100_000, self.value_bytes] {
            client.put_and_get(bytes)?;
            note(&mut client)?;
        }
        client.obey(Order::Register(self.value_bytes))?;
        client.obey(Order::Transfer(self.value_bytes))?;
        note(&mut client)?;
        Ok(used)
    }
}

/// In a guest whose cards are slow to make and destroy queue pairs, a change of map stalls nobody; this needs etcd
#[derive(Args, Debug)]
pub struct SlowSetup {
    /// How many lanes the clients have to each node
    #[arg(long, default_value_t = 500)]
    pub lanes: usize,
    /// The time to make or destroy a queue pair
    #[arg(long, default_value = "1ms")]
    pub pair_time: humantime::Duration,
    /// The nodes' lease
    #[arg(long, default_value = "2s")]
    pub lease: humantime::Duration,
    /// The longest that a client may go without an answer
    #[arg(long, default_value = "500ms")]
    pub within: humantime::Duration,
}

impl SlowSetup {
    /// Runs it.
    pub fn run(&self) -> Result<()> {
        let rack = Rack::new()?;
        let slow = |card| anyhow::Ok(Host::with(&[card])?.habit(Habit::SlowPairs(*self.pair_time)));
        let [first, second, third] = rack.cards;
        let node_hosts = [slow(first)?, slow(second)?, slow(third)?];
        let mut cluster = cluster_on(&node_hosts[..2], *self.lease)?;
        let (client_host, count) = (slow(third)?, self.lanes.div_ceil(250).max(2));
        let connect = |_| {
            let lanes = self.lanes.div_ceil(count);
            client_host.puppet()?.connected(&cluster.target.address, Some(Rdma), lanes)
        };
        let mut clients = (0..count).map(connect).collect::<Result<Vec<_>>>()?;
        clients.iter_mut().try_for_each(|it| it.put_and_get(10).map(drop))?;
        for host in &node_hosts[..2] {
            eventually("the lanes are open", || {
                Ok(host.record()?.live_pairs().len() >= self.lanes)
            })?;
        }
        let fenced = |cluster: &Cluster| -> Result<u64> {
            cluster.nodes.iter().map(|it| Ok(it.target.stats()?.fenced_clients)).sum()
        };
        let destroyed = || anyhow::Ok(client_host.record()?.of("destroy").count());
        let (fenced_before, destroyed_before) = (fenced(&cluster)?, destroyed()?);

        let mut load = Load::start(clients, 1)?;
        load.await_calls(CALLS)?;
        cluster.add_as(node_hosts[2].kv_server(), &[])?;
        cluster.settle()?;
        load.await_calls(CALLS)?;

        let (fenced, destroyed) =
            (fenced(&cluster)? - fenced_before, destroyed()? - destroyed_before);
        println!(
            "adding a node fenced {fenced} clients, and they destroyed {destroyed} queue pairs"
        );
        load.judge(&format!("a change of map under {} lanes", self.lanes), *self.within)?;
        // A first lane to the new node may be tried twice. A session that ends loses all of its own.
        ensure!(fenced == 0 && destroyed < self.lanes / count, "the lanes did not outlast the map");
        Ok(())
    }
}

/// In a guest, a client's traffic goes over both of its cards, and goes on when either is lost
#[derive(Args, Debug)]
pub struct TwoCards {
    /// How many calls the packets are counted over
    #[arg(long, default_value_t = 2000)]
    pub calls: u64,
    /// The longest that a thread may go without an answer
    #[arg(long, default_value = "3s")]
    pub within: humantime::Duration,
}

impl TwoCards {
    /// Runs it.
    pub fn run(&self) -> Result<()> {
        for (lost, is_deleted) in [(0, false), (1, true)] {
            let rack = Rack::new()?;
            let [nodes, own @ ..] = rack.cards;
            let (node_host, host) = (Host::with(&[nodes])?, Host::with(&own)?);
            let node = node_host.node()?;
            let client = host.puppet()?.connected(&node.target.address, None, 4)?;
            let mut load = Load::start(vec![client], 4)?;
            let client = &mut load.clients[0];

            // A card that is slow to be proven gets its lanes later. The proof has packets too, but few.
            eventually("both cards carry calls", || {
                let both = Self::packets_on(&own, client, self.calls)?;
                Ok(both.iter().all(|&it| it >= self.calls / 2))
            })?;
            let both = Self::packets_on(&own, client, self.calls)?;
            println!("{} calls took {both:?} packets on the two cards", self.calls);
            ensure!(both.iter().all(|&it| 10 * it >= both.iter().sum()), "one card is hardly used");

            if is_deleted { own[lost].delete() } else { own[lost].set_up(false) }?;
            await_rdma(client, &host, nodes)?;
            let left = Self::packets_on(&[own[1 - lost]], client, self.calls)?[0];
            let fault = if is_deleted { "deleted" } else { "down" };
            let title = format!("with {} {fault}, {left} packets on the other", own[lost].device());
            load.judge(&title, *self.within)?;
            ensure!(left >= self.calls, "the other card did not carry the calls");
            node.target.check()?;
        }
        Ok(())
    }

    fn packets_on(cards: &[Card], client: &mut Puppet, calls: u64) -> Result<Vec<u64>> {
        let before = cards.iter().map(|it| it.packets()).collect::<Result<Vec<_>>>()?;
        client.await_calls(Some(Rdma), calls)?;
        cards.iter().zip(before).map(|(card, before)| Ok(card.packets()? - before)).collect()
    }
}
