//! Three nodes on `tcp`: what each further replica costs, and what a failover looks like.

use std::{
    process::{Command, Stdio},
    rc::Rc,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use kv_client::{Call, Client, Replies};
use membership::{Location, Registry};

use super::names::*;
use crate::{
    lab::{Lab, Process, ROUNDS, Server, Subject, free_port},
    raw::{Case, Raw, run},
};

const PATIENCE: Duration = Duration::from_secs(60);
/// The failover's chart has a point for each of these, and its node is killed at this one.
pub const TICK: Duration = Duration::from_millis(250);
pub const KILLED_AT: u64 = 4;
const TICKS: u64 = 32;
const FAILOVER_KEYS: u64 = 50_000;

struct Etcd {
    endpoint: String,
    _process: Process,
    _data: tempfile::TempDir,
}

fn until(what: &str, mut holds: impl FnMut() -> bool) -> Result<()> {
    let began = Instant::now();
    while !holds() {
        ensure!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

impl Etcd {
    fn start() -> Result<Self> {
        let (endpoint, data) = (format!("127.0.0.1:{}", free_port()?), tempfile::tempdir()?);
        let flags = format!(
            "--listen-client-urls http://{endpoint} --advertise-client-urls http://{endpoint} --listen-peer-urls http://127.0.0.1:{} --data-dir",
            free_port()?
        );
        let process = Process::start(
            Command::new("etcd")
                .args(flags.split(' '))
                .arg(data.path().join("etcd"))
                .stderr(Stdio::null()),
        )?;
        Ok(Self { endpoint, _process: process, _data: data })
    }

    /// The address of a new cluster that has settled, and its nodes.
    fn cluster(
        &self,
        lab: &Lab,
        name: &str,
        [nodes, replicas]: [u8; 2],
        bytes: u64,
    ) -> Result<(String, Vec<Rc<Server>>)> {
        let location = Location::new(&self.endpoint, name)?;
        let mut registry = Registry::new(&location, &Default::default(), PATIENCE)?;
        until("etcd is up", || registry.create(replicas).is_ok())?;
        let flags = format!("--transport tcp --etcd {} --cluster {name}", self.endpoint);
        let count = usize::from(nodes);
        let nodes = (0..count).map(|_| lab.node(bytes, &flags)).collect::<Result<_>>()?;
        until("the cluster settles", || {
            registry.map().is_ok_and(|(_, it)| it.nodes.len() == count && it.is_settled())
        })?;
        Ok((location.to_string(), nodes))
    }
}

pub fn measure(lab: &Lab, raw: &mut Raw) -> Result<()> {
    let (etcd, data) = (Etcd::start()?, lab.data.part(20));
    // Each node's share of the cache must hold every key.
    let (flags, bytes) =
        (format!("--transport tcp --cache {}", data.records * 3 * 96), data.node_bytes(25));
    raw.records = data.records;
    {
        let single = lab
            .client(&lab.node(bytes, "--transport tcp")?, &flags, data)?
            .loaded()?
            .once_each("PUT")?;
        let mut clusters = Vec::new();
        for (number, size) in [[1, 1], [3, 1], [3, 2], [3, 3]].into_iter().enumerate() {
            let (address, nodes) = etcd.cluster(lab, &format!("number-{number}"), size, bytes)?;
            // Reads would not warm the caches of the heads.
            let client = lab.cluster_client(&address, &flags, data)?.loaded()?.once_each("PUT")?;
            clusters.push((client, nodes));
        }
        let mut subjects: Vec<(_, &dyn Subject)> = vec![(ONE_NODE, &single)];
        subjects.extend(
            [ONE_MEMBER]
                .into_iter()
                .chain(REPLICAS)
                .zip(clusters.iter().map(|it| &it.0 as &dyn Subject)),
        );
        lab.alternate(raw, &Case::all(&["GET", "PUT"], &["uniform"], &[1, 32]), &subjects)?;
    }
    for round in 0..if lab.arguments.quick { 1 } else { ROUNDS } {
        lab.check()?;
        let (address, nodes) = etcd.cluster(lab, &format!("failing-{round}"), [3, 2], bytes)?;
        for (tick, operations) in (0..).zip(fail_over(&address, nodes)?) {
            let counts = run([("operations", operations as f64), ("seconds", TICK.as_secs_f64())]);
            raw.add(FAILOVER, &Case::new("A", "uniform", 32).at(tick), counts);
        }
    }
    Ok(())
}

/// The calls that were answered in each tick.
fn fail_over(address: &str, mut nodes: Vec<Rc<Server>>) -> Result<Vec<u64>> {
    let (client, answered) = (Client::connect(address)?, AtomicU64::new(0));
    let batch = |numbers: [u64; 32], writes: fn() -> bool, replies: &mut Replies| {
        let keys = numbers.map(u64::to_le_bytes);
        client.batch(
            &keys
                .each_ref()
                .map(|key| if writes() { Call::put(key, &[0; 100]) } else { Call::get(key) }),
            replies,
        );
        replies.iter().flatten().count() as u64
    };
    let mut replies = Replies::default();
    // The second time mends what the growth of the index did to the caches.
    for first in (0..2).flat_map(|_| (0..FAILOVER_KEYS).step_by(32)) {
        ensure!(
            batch(std::array::from_fn(|it| first + it as u64), || true, &mut replies) == 32,
            "a key was not loaded"
        );
    }
    let began = Instant::now();
    thread::scope(|scope| {
        scope.spawn(|| {
            while began.elapsed() < TICK * TICKS as u32 {
                answered.fetch_add(
                    batch(
                        [(); 32].map(|()| fastrand::u64(..FAILOVER_KEYS)),
                        fastrand::bool,
                        &mut replies,
                    ),
                    Relaxed,
                );
            }
        });
        let tick = |number| {
            nodes.truncate(if number < KILLED_AT { 3 } else { 2 });
            thread::sleep((TICK * (number as u32 + 1)).saturating_sub(began.elapsed()));
            answered.swap(0, Relaxed)
        };
        Ok((0..TICKS).map(tick).collect())
    })
}
