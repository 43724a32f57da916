//! Async calls on the keys of a cluster's other nodes, while one node is frozen.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use kv_client::{AsyncClient, Transport};
use tokio::task::JoinSet;

use crate::{
    data,
    harness::{Cluster, Etcd, PATIENCE},
};

/// One of three nodes is frozen under async calls on all keys. Those on the other nodes' keys do not wait
#[derive(Args, Debug)]
pub struct FrozenNode {
    /// How many copies there are of each key
    #[arg(long, default_value_t = 1)]
    pub replicas: u8,
    /// How many keys there are, each with a task of its own
    #[arg(long, default_value_t = 300)]
    pub tasks: u64,
    /// For how long the node is frozen, at least
    #[arg(long, default_value = "5s")]
    pub time: humantime::Duration,
    /// The most that a call on another node's key may take
    #[arg(long, default_value = "250ms")]
    pub within: humantime::Duration,
}

/// The most threads that an async client starts, apart from its timer.
const MOST_THREADS: usize = 31;
/// Every task of another node's key makes at least this many calls while the node is frozen.
const ROUNDS: u64 = 5;

/// How far a run has come.
#[derive(Default)]
struct Stage {
    is_frozen: AtomicBool,
    is_over: AtomicBool,
}

impl FrozenNode {
    /// Runs it.
    pub fn run(&self, transport: Transport) -> Result<()> {
        ensure!(self.replicas < 3, "with three replicas, no key is on other nodes only");
        // With this lease the cluster never drops the node, so a call that waited for it would never end.
        let mut cluster = Cluster::create(Etcd::start()?, transport, self.replicas, 4 * PATIENCE)?;
        // Its card would otherwise answer for it.
        cluster.flags.extend(
            ["--atomics", "node"]
                .map(String::from)
                .into_iter()
                .filter(|_| transport == Transport::Rdma),
        );
        let mut cluster = cluster.grown(3)?;
        let client = cluster.target.client()?.with_timeout(4 * PATIENCE);
        data::put(&client, 0..self.tasks, data::sized(100))?;
        let held = cluster.nodes[0].target.client()?.scan("").collect::<Result<Vec<_>, _>>()?;
        ensure!(!held.is_empty() && (held.len() as u64) < self.tasks, "the keys are not spread");

        let (client, stage) = (AsyncClient::from(client), Arc::new(Stage::default()));
        let (mut times, threads) = super::runtime()?.block_on(async {
            let (mut waiting, mut others) = (JoinSet::new(), JoinSet::new());
            for number in 0..self.tasks {
                let is_held = held.contains(&data::key(number).into_bytes());
                let set = if is_held { &mut waiting } else { &mut others };
                set.spawn(keep_calling(client.clone(), number, stage.clone()));
            }
            tokio::time::sleep(*self.time / 5).await;
            cluster.nodes[0].process.stop()?;
            stage.is_frozen.store(true, Relaxed);
            tokio::time::sleep(*self.time).await;
            stage.is_over.store(true, Relaxed);
            let others = tokio::time::timeout(PATIENCE, others.join_all()).await;
            let others = others.context("calls on other nodes' keys waited for the frozen node")?;
            let threads = async_threads()?;
            ensure!(waiting.try_join_next().is_none(), "a task on the frozen node's key has ended");
            cluster.nodes[0].process.resume()?;
            waiting.join_all().await.into_iter().try_for_each(|it| it.map(drop))?;
            anyhow::Ok((others.into_iter().collect::<Result<Vec<_>>>()?.concat(), threads))
        })?;
        let [median, slow, worst] = super::quantiles(&mut times, [0.5, 0.99, 1.0]);
        println!(
            "over {transport}, with {} of {} keys on the frozen node: {} calls on the others took {median:.1?}, \
             99 in 100 within {slow:.1?}, and the slowest {worst:.1?}, on {threads} threads",
            held.len(),
            self.tasks,
            times.len()
        );
        ensure!(threads <= MOST_THREADS, "there are too many threads");
        ensure!(worst < *self.within, "a call waited");
        cluster.target.check()
    }
}

/// Returns the time of each call that ended after the node froze.
async fn keep_calling(
    client: AsyncClient,
    number: u64,
    stage: Arc<Stage>,
) -> Result<Vec<Duration>> {
    let (key, mut value, mut times) = (data::key(number), data::sized(100)(number), Vec::new());
    for round in number.. {
        if stage.is_over.load(Relaxed) && times.len() as u64 >= ROUNDS {
            break;
        }
        let began = Instant::now();
        match round % ROUNDS {
            0 => {
                value = data::value(number, round, 100);
                client.put(&key, &value).await?;
            }
            1 => {
                let (found, buffer) = client.get_into(&key, vec![0; 100]).await;
                ensure!(found?.is_some() && buffer == value, "{key} has another value");
            }
            _ => ensure!(
                client.get(&key).await?.is_some_and(|it| it.value == value),
                "{key} has another value"
            ),
        }
        times.extend(stage.is_frozen.load(Relaxed).then(|| began.elapsed()));
    }
    Ok(times)
}

fn async_threads() -> Result<usize> {
    let names = fs::read_dir("/proc/self/task")?
        .flatten()
        .map(|it| fs::read_to_string(it.path().join("comm")));
    Ok(names.flatten().filter(|it| it.trim() == "farkv-async").count())
}
