//! A client that fails fast, while its store is absent, frozen and killed.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Args;
use kv_client::{AsyncClient, Client, Error, Transport};
use rustix::process::Signal;

use crate::{
    data,
    harness::{Cluster, Etcd, Node, PATIENCE, Target, eventually},
};

/// Makes a call on a key, and returns its error.
type Attempt<'a> = &'a dyn Fn(&str) -> Option<Error>;

/// A client that fails fast starts without its store, and no call waits while that is absent, frozen or killed
#[derive(Args, Debug)]
pub struct StoreDown {
    /// Use an evicting cluster of two nodes, and not one node
    #[arg(long)]
    pub cluster: bool,
    /// How many calls of each kind are timed in each outage
    #[arg(long, default_value_t = 10_000)]
    pub calls: u64,
    /// The deadline of the calls that find the outage out
    #[arg(long, default_value = "100ms")]
    pub timeout: humantime::Duration,
    /// The most that 999 calls in 1,000 may take
    #[arg(long, default_value = "1ms")]
    pub within: humantime::Duration,
}

/// The keys that calls go round. In a cluster, some are on each node.
const KEYS: u64 = 16;

impl StoreDown {
    /// Runs it.
    pub fn run(&self, transport: Transport) -> Result<()> {
        if !self.cluster {
            let mut node = Node::start(transport, 16 << 20)?;
            node.process.kill()?;
            let client = self.start(&node.target)?;
            node.start_again()?;
            return self.disturb(&client, &mut [node], |nodes| nodes[0].start_again());
        }
        let mut cluster = Cluster::create(Etcd::start()?, transport, 1, PATIENCE / 15)?;
        cluster.flags = vec!["--when-full".into(), "evict".into()];
        let client = self.start(&cluster.target)?;
        let mut cluster = cluster.grown(2)?;
        self.disturb(&client, &mut cluster.nodes, |nodes| {
            nodes.iter_mut().try_for_each(Node::start_again)
        })
    }

    fn start(&self, target: &Target) -> Result<Client> {
        let client = target.client_with(|it| it.fail_fast(true).timeout(*self.timeout))?;
        self.time_calls("absent", &client).map(|()| client)
    }

    fn disturb(
        &self,
        client: &Client,
        nodes: &mut [Node],
        start_again: impl FnOnce(&mut [Node]) -> Result<()>,
    ) -> Result<()> {
        await_recovery(client)?;
        nodes.iter_mut().try_for_each(|it| it.process.stop())?;
        self.time_calls("frozen", client)?;
        nodes.iter_mut().try_for_each(|it| it.process.resume())?;
        await_recovery(client)?;
        for node in &mut *nodes {
            node.process.signal(Signal::KILL)?;
            node.process.wait()?;
        }
        self.time_calls("killed", client)?;
        start_again(nodes)?;
        await_recovery(client)
    }

    fn time_calls(&self, state: &str, client: &Client) -> Result<()> {
        // The memory of a frozen node goes on answering on `shm` and `rdma`, until a write needs more.
        let (began, value) = (Instant::now(), vec![0; 50_000]);
        eventually("the outage is known", || {
            let puts = Vec::from_iter((0..KEYS).map(|it| client.put(data::key(it), &value)));
            Ok(puts.iter().all(|it| matches!(it, Err(Error::Unavailable(_)))))
        })?;
        let known_after = began.elapsed();

        // A call that waited would now outlast the run.
        let client = client.with_timeout(30 * PATIENCE);
        let (tasks, runtime) = (AsyncClient::from(client.clone()), super::runtime()?);
        let calls: [Attempt<'_>; 3] =
            [&|key| client.get(key).err(), &|key| client.put(key, "value").err(), &|key| {
                runtime
                    .block_on(async { tokio::time::timeout(PATIENCE, tasks.get(key)).await })
                    .ok()?
                    .err()
            }];
        let mut times = Vec::<Duration>::new();
        for number in 0..self.calls {
            for call in calls {
                let (key, began) = (data::key(number % KEYS), Instant::now());
                let error = call(&key);
                times.push(began.elapsed());
                ensure!(matches!(error, Some(Error::Unavailable(_))), "{state}: {error:?}");
            }
        }
        let [median, slow, worst] = super::quantiles(&mut times, [0.5, 0.999, 1.0]);
        println!(
            "store {state}: known after {known_after:.1?}; a call then fails in {median:.1?}, 999 in \
             1,000 within {slow:.1?}, and the slowest in {worst:.1?}"
        );
        ensure!(slow < *self.within, "calls waited");
        Ok(())
    }
}

fn await_recovery(client: &Client) -> Result<()> {
    let (began, client) = (Instant::now(), client.with_timeout(PATIENCE));
    eventually("calls go on", || {
        let is_stored = |key: String| {
            client.put(&key, "back").is_ok()
                && client.get(&key).is_ok_and(|it| it.is_some_and(|it| it.value == b"back"))
        };
        Ok((0..KEYS).map(data::key).all(is_stored))
    })?;
    println!("calls go on over {} after {:.1?}", client.transport(), began.elapsed());
    Ok(())
}
