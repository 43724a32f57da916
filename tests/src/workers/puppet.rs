//! A client's process that takes each step on an order, so that a test can give it a host of its
//! own. Orders and answers are lines of JSON. [`crate::harness::Puppet`] is the other end.

use std::{
    io,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, JoinHandle},
};

use anyhow::{Context, Result, ensure};
use kv_client::{Client, Options, Registered, Transport, metrics::Outcome};
use serde::{Deserialize, Serialize};

use super::recorded;
use crate::{data, harness::PATIENCE};

/// A step. Each but the first is for the client that connected last.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// Connects one more client.
    #[allow(missing_docs)]
    Connect { address: String, transport: Option<Transport>, lanes: usize },
    /// Does nothing, for the sake of the answer.
    Report,
    /// Puts a value of so many bytes.
    Put(usize),
    /// Gets that value, and checks it.
    Get(usize),
    /// Registers so many bytes.
    Register(usize),
    /// Puts so many of the registered bytes, and gets them back in place.
    Transfer(usize),
    /// Starts a thread that runs workload A and logs its calls. No other has its number.
    #[allow(missing_docs)]
    Work { log: PathBuf, number: u64 },
    /// Ends those threads.
    Rest,
    /// Connects a client amid other allocations, and forks a child that reads those.
    #[cfg(target_os = "linux")]
    Fork(String),
}

/// The answer to every order that succeeds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    /// The transport in use.
    pub transport: Transport,
    /// Why it is.
    pub reason: String,
    /// The calls that `rdma` has answered.
    pub over_rdma: u64,
    /// The calls that any other transport has.
    pub over_others: u64,
    /// The calls that failed, and changed nothing.
    pub failed: u64,
    /// The moves to `tcp`.
    pub fallbacks: u64,
    /// The moves back.
    pub returns: u64,
}

impl Status {
    /// The calls that a transport has answered, or that any has.
    pub fn answered(&self, over: Option<Transport>) -> u64 {
        match over {
            Some(Transport::Rdma) => self.over_rdma,
            Some(_) => self.over_others,
            None => self.over_rdma + self.over_others,
        }
    }

    fn of(client: &Client) -> Self {
        let metrics = client.metrics();
        let (mut over_rdma, mut over_others, mut failed) = (0, 0, 0);
        for (labels, series) in &metrics.series {
            match (labels.outcome, labels.transport) {
                (Outcome::InDoubt, _) => {}
                (Outcome::Failed, _) => failed += series.calls,
                (_, Transport::Rdma) => over_rdma += series.calls,
                _ => over_others += series.calls,
            }
        }
        let (transport, reason) = (client.transport(), client.transport_reason());
        let (fallbacks, returns) = (metrics.fallbacks, metrics.returns);
        Self { transport, reason, over_rdma, over_others, failed, fallbacks, returns }
    }
}

#[derive(Default)]
struct State {
    clients: Vec<Client>,
    memory: Option<Registered>,
    threads: Vec<JoinHandle<Result<()>>>,
    is_resting: Arc<AtomicBool>,
}

/// Obeys until its input ends.
pub fn main() -> Result<()> {
    let mut state = State::default();
    for line in io::stdin().lines() {
        let answer = state.obey(serde_json::from_str(&line?)?).map_err(|it| format!("{it:#}"));
        println!("{}", serde_json::to_string(&answer)?);
    }
    Ok(())
}

/// Its calls give up before the other end does, so that their error is what a test shows.
fn options() -> Options {
    Options::default().timeout(PATIENCE / 2)
}

impl State {
    fn client(&self) -> Result<Client> {
        self.clients.last().cloned().context("it has not connected")
    }

    fn obey(&mut self, order: Order) -> Result<Status> {
        let sized = |bytes: usize| (format!("sized:{bytes}"), data::value(0, 0, bytes));
        match order {
            Order::Connect { address, transport, lanes } => {
                let options = options().transport(transport).lanes(lanes);
                self.clients.push(Client::connect_with(address, options)?);
            }
            Order::Report => {}
            Order::Put(bytes) => {
                let (key, value) = sized(bytes);
                self.client()?.put(key, value)?;
            }
            Order::Get(bytes) => {
                let (key, value) = sized(bytes);
                let found = self.client()?.get(key)?.context("the value is absent")?;
                ensure!(found.value == value, "the value is wrong");
            }
            Order::Register(bytes) => self.memory = Some(self.client()?.register(vec![0; bytes])?),
            Order::Transfer(bytes) => {
                let (client, value) = (self.client()?, data::value(fastrand::u64(..), 0, bytes));
                let memory = &mut self.memory.as_mut().context("nothing is registered")?[..bytes];
                memory.copy_from_slice(&value);
                client.put("transfer", &*memory)?;
                memory.fill(0);
                client.get_into_slices("transfer", &mut [memory])?;
                ensure!(*memory == *value, "the value is wrong");
            }
            Order::Work { log, number } => {
                let (client, is_resting) = (self.client()?, self.is_resting.clone());
                self.threads.push(thread::spawn(move || {
                    recorded::workload(&client, &log, 0, number, false, || is_resting.load(Relaxed))
                }));
            }
            Order::Rest => {
                std::mem::take(&mut self.is_resting).store(true, Relaxed);
                self.threads.drain(..).try_for_each(|it| it.join().expect("a thread panicked"))?;
            }
            #[cfg(target_os = "linux")]
            Order::Fork(address) => self.clients.push(fork_amid_neighbours(&address)?),
        }
        if let Some(ended) = self.threads.iter().position(JoinHandle::is_finished) {
            self.threads.remove(ended).join().expect("a thread panicked")?;
        }
        Ok(Status::of(&self.client()?))
    }
}

/// After `ibv_fork_init`, a child lacks every page that holds a registered byte.
#[cfg(target_os = "linux")]
fn fork_amid_neighbours(address: &str) -> Result<Client> {
    // Every other block is freed, so the client's buffers land between those that are left.
    let mut blocks = Vec::from_iter((0..200).map(|it| vec![7u8; 1000 + it % 5 * 4000]));
    blocks.iter_mut().step_by(2).for_each(|it| *it = Vec::new());
    let client = Client::connect_with(address, options().transport(Transport::Rdma))?;
    client.put("small", [1; 5000])?;

    let (before, rest) = vec![7u8; 300_200].leak().split_at_mut(100);
    let (area, after) = rest.split_at_mut(300_000);
    let area = client.register(area)?;
    client.put("large", &*area)?;
    super::forking::in_child(|| {
        let mut neighbours = blocks.iter().map(Vec::as_slice).chain([&*before, &*after]);
        ensure!(neighbours.all(|it| it.iter().all(|&byte| byte == 7)), "a neighbour has changed");
        Ok(())
    })?;
    Ok(client)
}
