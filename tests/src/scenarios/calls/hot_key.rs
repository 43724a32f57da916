//! Many callers increment one key.

use std::{
    sync::Barrier,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use kv_client::{AsyncClient, Client, Error, Transport};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::task::JoinSet;

use crate::harness::{Cluster, Etcd, Node, PATIENCE, Target};

/// Many clients increment one key, and then many threads and many tasks of one client. None fails or is fenced
#[derive(Args, Debug)]
pub struct HotKey {
    /// Use a cluster of two nodes with two replicas, and not one node
    #[arg(long)]
    pub cluster: bool,
    /// How many increment at once
    #[arg(long, default_value_t = 200)]
    pub callers: usize,
    /// For how long
    #[arg(long, default_value = "20s")]
    pub time: humantime::Duration,
    /// The deadline of each call
    #[arg(long, default_value = "5s")]
    pub timeout: humantime::Duration,
    /// The node's lease
    #[arg(long, default_value = "2s")]
    pub lease: humantime::Duration,
    /// The fewest increments a second
    #[arg(long, default_value_t = 3700.0)]
    pub rate: f64,
}

/// The sum that each call of one caller returned, and how long it took.
type Log = Result<Vec<(i64, Duration)>, Error>;

impl HotKey {
    /// Runs it.
    pub fn run(&self, transport: Transport) -> Result<()> {
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
        if self.cluster {
            let cluster = Cluster::create(Etcd::start()?, transport, 2, *self.lease)?.grown(2)?;
            return self.run_on(&cluster.target);
        }
        self.run_on(&Node::with_lease(transport, 64 << 20, *self.lease)?.target)
    }

    fn run_on(&self, target: &Target) -> Result<()> {
        let connect =
            || Ok(target.client_with(|it| it.cache_bytes(1 << 16))?.with_timeout(*self.timeout));
        let clients = (0..self.callers).map(|_| connect()).collect::<Result<Vec<_>>>()?;
        let one = clients[0].clone();
        self.judge("clients", &one, |key| Ok(self.on_threads(key, &clients)))?;
        drop(clients);
        self.judge("threads", &one, |key| {
            Ok(self.on_threads(key, &vec![one.clone(); self.callers]))
        })?;
        self.judge("tasks", &one, |key| self.on_tasks(key, &one.clone().into()))?;
        target.check()
    }

    fn on_threads(&self, key: &str, clients: &[Client]) -> Vec<Log> {
        let together = Barrier::new(clients.len());
        let count = |client: &Client| {
            together.wait();
            let (end, mut log) = (Instant::now() + *self.time, Vec::new());
            while let Some(began) = Some(Instant::now()).filter(|&it| it < end || log.is_empty()) {
                log.push((client.increment(key, 1)?, began.elapsed()));
            }
            Ok(log)
        };
        thread::scope(|scope| {
            let threads = Vec::from_iter(clients.iter().map(|it| scope.spawn(|| count(it))));
            threads.into_iter().map(|it| it.join().expect("no thread panics")).collect()
        })
    }

    fn on_tasks(&self, key: &'static str, client: &AsyncClient) -> Result<Vec<Log>> {
        let end = Instant::now() + *self.time;
        let count = |client: AsyncClient| async move {
            let mut log = Vec::new();
            while let Some(began) = Some(Instant::now()).filter(|&it| it < end || log.is_empty()) {
                log.push((client.increment(key, 1).await?, began.elapsed()));
                // On `shm` a call ends at once.
                tokio::task::yield_now().await;
            }
            Ok(log)
        };
        let tasks = (0..self.callers).map(|_| count(client.clone()));
        Ok(super::runtime()?.block_on(async { tasks.collect::<JoinSet<_>>().join_all().await }))
    }

    /// Has some callers count on a key that is named after them.
    fn judge(
        &self,
        callers: &'static str,
        client: &Client,
        run: impl FnOnce(&'static str) -> Result<Vec<Log>>,
    ) -> Result<()> {
        let (began, logs) = (Instant::now(), run(callers)?);
        let seconds = began.elapsed().as_secs_f64();
        let logs = logs.into_iter().collect::<Result<Vec<_>, _>>().context("a call failed")?;
        let (mut sums, mut times): (Vec<_>, Vec<_>) = logs.iter().flatten().copied().unzip();
        let [median, slow, worst] = super::quantiles(&mut times, [0.5, 0.99, 1.0]);
        let (rate, client) = (sums.len() as f64 / seconds, client.with_timeout(PATIENCE));
        let fenced = client.node_stats()?.fenced_clients;
        println!(
            "{} {callers} over {}: {rate:.0} increments a second, and {fenced} fenced; a call takes \
             {median:.1?}, 99 in 100 within {slow:.1?}, and the slowest {worst:.1?}",
            self.callers,
            client.transport()
        );
        ensure!(
            logs.iter().all(|it| it.is_sorted_by_key(|it| it.0)),
            "a caller saw the count fall"
        );
        sums.sort_unstable();
        let count = client.increment(callers, 0)?;
        ensure!(sums.into_iter().eq(1..=count), "some sum was returned twice or never");
        ensure!(fenced == 0, "a running client was fenced");
        ensure!(rate >= self.rate, "that is too slow");
        Ok(())
    }
}
