//! The load that a cluster's clients and nodes put on etcd.

use std::{
    fs,
    net::Ipv4Addr,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use kv_client::{Client, Transport};
use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};

use crate::{
    data,
    harness::{Cluster, Etcd, eventually},
};

const NODES: usize = 3;
const KEYS: u64 = 64;
/// A node renews its registration up to three times a second, and reads the map four times.
const MOST_FOR_A_NODE: f64 = 10.0;

/// Clients ask etcd next to nothing, whether they are idle, in use or waiting for a failover
#[derive(Args, Debug)]
pub struct EtcdLoad {
    /// How many clients each round has, with commas between them
    #[arg(long, value_delimiter = ',', default_value = "10,1000")]
    pub clients: Vec<usize>,
    /// How long a client that is in use waits between its calls
    #[arg(long, default_value = "1s")]
    pub think: humantime::Duration,
    /// How long the clients are left alone before they count as idle
    #[arg(long, default_value = "13s")]
    pub rest: humantime::Duration,
    /// How long requests are counted for
    #[arg(long, default_value = "15s")]
    pub window: humantime::Duration,
    /// The nodes' lease; raise it to 10s in a guest
    #[arg(long, default_value = "2s")]
    pub lease: humantime::Duration,
    /// Stop the node with SIGTERM, so that the failover does not wait for its lease
    #[arg(long)]
    pub gently: bool,
    /// The most requests that a client may make of etcd in a second
    #[arg(long, default_value_t = 0.05)]
    pub most: f64,
}

/// What happened in a second of one phase.
struct Rates {
    from_clients: f64,
    from_nodes: f64,
}

/// A cluster whose nodes use one member of etcd and whose clients another, so that each member's
/// metrics count the requests of one side.
struct Rig {
    cluster: Cluster,
    for_clients: String,
}

impl Rig {
    fn new(transport: Transport, lease: Duration) -> Result<Self> {
        let election = (lease / 2).as_millis().clamp(1000, 10_000).to_string();
        let mut etcd =
            Etcd::with(Ipv4Addr::LOCALHOST.into(), 2, &["--election-timeout", &election], &[])?;
        let for_clients = etcd.endpoint(1).to_owned();
        etcd.endpoints = etcd.endpoint(0).to_owned();
        let cluster = Cluster::create(etcd, transport, 2, lease)?;
        // In a cluster that evicts, every call needs a lease on the map.
        let flags = ["--when-full", "evict"].map(str::to_owned).into();
        Ok(Self { cluster: Cluster { flags, ..cluster }.grown(NODES)?, for_clients })
    }

    fn count(&mut self, phase: impl FnOnce(&mut Cluster) -> Result<()>) -> Result<Rates> {
        let endpoints = [self.for_clients.clone(), self.cluster.etcd.endpoints.clone()];
        let read = || {
            anyhow::Ok([Etcd::requests(&endpoints[0], None)?, Etcd::requests(&endpoints[1], None)?])
        };
        let (began, before) = (Instant::now(), read()?);
        phase(&mut self.cluster)?;
        let (after, seconds) = (read()?, began.elapsed().as_secs_f64());
        let [from_clients, from_nodes] = [0, 1].map(|it| (after[it] - before[it]) as f64 / seconds);
        Ok(Rates { from_clients, from_nodes })
    }

    /// The CPU time that the nodes have spent on passing maps and leases to clients.
    fn lease_cpu(&self) -> Result<Duration> {
        let mut nanos = Vec::new();
        for node in &self.cluster.nodes {
            for task in fs::read_dir(format!("/proc/{}/task", node.process.id()))? {
                let path = task?.path();
                if fs::read_to_string(path.join("comm")).is_ok_and(|it| it == "farkv-leases\n") {
                    let times = fs::read_to_string(path.join("schedstat"))?;
                    nanos.push(times.split(' ').next().unwrap_or_default().parse::<u64>()?);
                }
            }
        }
        ensure!(nanos.len() == NODES, "a node has no thread for leases");
        Ok(Duration::from_nanos(nanos.into_iter().sum()))
    }
}

impl EtcdLoad {
    /// Runs it.
    pub fn run(&self, transport: Transport) -> Result<()> {
        ensure!(transport != Transport::Shm, "a cluster needs --transport tcp or rdma");
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
        let mut rig = Rig::new(transport, *self.lease)?;
        let target = Cluster::target_at(&rig.for_clients, transport);
        for &count in &self.clients {
            rig.cluster = {
                let missing = NODES - rig.cluster.nodes.len();
                rig.cluster.grown(missing)?
            };
            data::put(&rig.cluster.target.client()?, 0..KEYS, data::sized(10))?;
            let mut clients = Vec::new();
            let connect = || target.client_with(|it| it.lanes(1).cache_bytes(0));
            let starting =
                rig.count(|_| (0..count).try_for_each(|_| connect().map(|it| clients.push(it))))?;
            ensure!(starting.from_clients > 0.0, "the clients' member of etcd counts nothing");
            thread::sleep(*self.rest);
            self.watch(&mut rig, "idle", count)?;
            self.in_use(&clients, |await_calls| {
                await_calls()?;
                self.watch(&mut rig, "in use", count)?;
                let rates = rig.count(|it| self.fail_over(it).and_then(|()| await_calls()))?;
                self.judge("in a failover", count, &rates, "")
            })?;
        }
        Ok(())
    }

    /// Counts while the map stays as it is.
    fn watch(&self, rig: &mut Rig, phase: &str, clients: usize) -> Result<()> {
        let before = rig.lease_cpu()?;
        let rates = rig.count(|_| {
            thread::sleep(*self.window);
            Ok(())
        })?;
        let cpu = (rig.lease_cpu()? - before).div_duration_f64(*self.window);
        let more = format!("; leases take {:.2}% of a core on all nodes together", 100.0 * cpu);
        self.judge(phase, clients, &rates, &more)?;
        ensure!(rates.from_nodes <= MOST_FOR_A_NODE * NODES as f64, "the nodes ask too often");
        Ok(())
    }

    fn judge(&self, phase: &str, clients: usize, rates: &Rates, more: &str) -> Result<()> {
        let Rates { from_clients, from_nodes } = rates;
        println!(
            "{clients} clients {phase}: in a second, etcd gets {from_clients:.2} requests from all \
             of them, and {from_nodes:.1} from the nodes and `kv`{more}"
        );
        ensure!(*from_clients <= self.most * clients as f64, "the clients ask too often");
        Ok(())
    }

    fn fail_over(&self, cluster: &mut Cluster) -> Result<()> {
        let mut node = cluster.nodes.remove(0);
        node.process.signal(if self.gently { Signal::TERM } else { Signal::KILL })?;
        node.process.wait()?;
        cluster.settle().map(drop)
    }

    /// Does some work while each client reads keys from a thread of its own. No read may fail. The work
    /// is given a way to wait until each client has begun and finished another.
    fn in_use(
        &self,
        clients: &[Client],
        work: impl FnOnce(&dyn Fn() -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        let calls = Vec::from_iter(clients.iter().map(|_| AtomicU64::new(0)));
        let is_over = AtomicBool::new(false);
        let read = |client: &Client, calls: &AtomicU64| {
            while !is_over.load(Relaxed) {
                thread::sleep(self.think.mul_f64(2.0 * fastrand::f64()));
                let key = fastrand::u64(..KEYS);
                data::verify(client, key..key + 1, data::sized(10))
                    .inspect_err(|_| is_over.store(true, Relaxed))?;
                calls.fetch_add(1, Relaxed);
            }
            anyhow::Ok(())
        };
        let await_calls = || {
            let before = Vec::from_iter(calls.iter().map(|it| it.load(Relaxed)));
            eventually("every client has read a key", || {
                ensure!(!is_over.load(Relaxed), "a read has failed");
                Ok(calls.iter().zip(&before).all(|(now, before)| now.load(Relaxed) > before + 1))
            })
        };
        thread::scope(|scope| {
            let readers =
                Vec::from_iter(clients.iter().zip(&calls).map(|(a, b)| scope.spawn(|| read(a, b))));
            let result = work(&await_calls);
            is_over.store(true, Relaxed);
            readers
                .into_iter()
                .try_for_each(|it| it.join().ok().context("a reader panicked")?)?;
            result
        })
    }
}
