//! Runs programs on the stand-in for a card, `stand_in.c`, as if they had a host of their own.

use std::{
    fs,
    net::Ipv4Addr,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::{Result, ensure};
use kv_client::Transport;
use tempfile::TempDir;

use super::{Card, Node, Puppet, Record, programs};

/// What a card does that Soft-RoCE does not.
#[derive(Clone, Copy, Debug)]
pub enum Habit<'a> {
    /// Making or destroying a queue pair takes this long, one at a time.
    SlowPairs(Duration),
    /// Deregistering memory takes this long.
    SlowDeregistration(Duration),
    /// Queues count against memlock, as mlx5's do.
    PinsQueues,
    /// Every queue pair gets this ACK timeout: 4.096 µs times two to this power.
    AckTimeout(u8),
    /// Making a reliable queue pair fails, as on EFA.
    NoReliablePairs,
    /// The device says that no READ can be in flight, as EFA does.
    NoReadDepth,
    /// The device says that it has so many queue pairs, and makes no more.
    MaxPairs(u32),
    /// Once this file is made, the next queue pair to be destroyed stays alive, with EBUSY.
    Sticks(&'a Path),
    /// Each port has this table of partition keys.
    Partitions(&'a [u16]),
    /// The GID table begins with this address of another network namespace.
    Neighbour(Ipv4Addr),
    /// A failed completion has this `vendor_err`.
    VendorError(u32),
}

/// Some cards with their habits, and the record of what programs have asked of them.
#[derive(Debug)]
pub struct Host {
    folder: TempDir,
    variables: Vec<(String, String)>,
    /// Programs that set a limit, and then run the rest of their arguments.
    wrappers: Vec<String>,
}

impl Host {
    /// The index of the GID of [`Habit::Neighbour`].
    pub const NEIGHBOUR_GID_INDEX: u64 = 99;

    /// One that sees only these cards.
    pub fn with(cards: &[Card]) -> Result<Self> {
        let library = env!("STAND_IN");
        ensure!(fs::exists(library)?, "{library} is missing; build with `--features rdma`");
        let this = Self { folder: tempfile::tempdir()?, variables: vec![], wrappers: vec![] };
        let (record, devices) = (this.record_path(), cards.iter().map(|it| it.device()));
        fs::write(&record, "")?;
        Ok(this
            .variable("LD_PRELOAD", library)
            .variable("FARKV_CARD_RECORD", record.display())
            .variable("FARKV_CARD_DEVICES", Vec::from_iter(devices).join(" ")))
    }

    /// Sets a variable for its programs.
    pub fn variable(mut self, name: &str, value: impl ToString) -> Self {
        self.variables.push((name.to_owned(), value.to_string()));
        self
    }

    /// Gives its cards a habit.
    pub fn habit(self, habit: Habit<'_>) -> Self {
        let (name, value) = match habit {
            Habit::SlowPairs(time) => ("PAIR_US", time.as_micros().to_string()),
            Habit::SlowDeregistration(time) => ("DEREGISTER_US", time.as_micros().to_string()),
            Habit::PinsQueues => ("PINS_QUEUES", String::new()),
            Habit::AckTimeout(power) => ("ACK_TIMEOUT", power.to_string()),
            Habit::NoReliablePairs => ("NO_RELIABLE_PAIRS", String::new()),
            Habit::NoReadDepth => ("NO_READ_DEPTH", String::new()),
            Habit::MaxPairs(count) => ("MAX_PAIRS", count.to_string()),
            Habit::Sticks(file) => ("STICKS", file.display().to_string()),
            Habit::Partitions(keys) => {
                ("PARTITIONS", Vec::from_iter(keys.iter().map(u16::to_string)).join(" "))
            }
            Habit::Neighbour(address) => ("NEIGHBOUR", address.to_ipv6_mapped().to_string()),
            Habit::VendorError(code) => ("VENDOR_ERROR", code.to_string()),
        };
        self.variable(&format!("FARKV_CARD_{name}"), value)
    }

    /// Puts a card on a NUMA node, beside some CPUs. Each of its cards needs this, or none.
    pub fn placing(self, card: Card, numa_node: u32, cpus: &str) -> Result<Self> {
        let root = self.folder.path().to_owned();
        let own = root.join(card.device());
        fs::create_dir_all(own.join("device"))?;
        fs::write(own.join("device/numa_node"), format!("{numa_node}\n"))?;
        fs::write(own.join("device/local_cpulist"), format!("{cpus}\n"))?;
        symlink(card.sysfs().join("ports"), own.join("ports"))?;
        Ok(self.variable("FARKV_CARD_SYSFS", root.display()))
    }

    /// Sets its programs' memlock limit, and takes away root's exemption from it.
    pub fn memlock(self, bytes: u64) -> Self {
        self.wrapped(&format!("prlimit --memlock={bytes} setpriv --bounding-set -ipc_lock"))
    }

    /// Keeps its programs on one CPU.
    pub fn on_cpu(self, cpu: u32) -> Self {
        self.wrapped(&format!("taskset --cpu-list {cpu}"))
    }

    fn wrapped(mut self, words: &str) -> Self {
        self.wrappers.extend(words.split(' ').map(str::to_owned));
        self
    }

    fn command(&self, program: PathBuf) -> Command {
        let mut words = self.wrappers.iter().map(PathBuf::from).chain([program]);
        let mut command = Command::new(words.next().expect("the program is there"));
        command.args(words).envs(self.variables.iter().cloned());
        command
    }

    /// `kv-server`.
    pub fn kv_server(&self) -> Command {
        self.command(programs::kv_server_path())
    }

    /// Starts a node of 16 MiB that serves `rdma` and `tcp`.
    pub fn node(&self) -> Result<Node> {
        self.node_with("--size 16MiB --transport rdma,tcp")
    }

    /// Starts a node on loopback, with a long lease and these flags.
    pub fn node_with(&self, flags: &str) -> Result<Node> {
        let flags = format!("--listen 127.0.0.1:0 --lease 1h --log warn {flags}");
        Node::run(self.kv_server(), flags.split(' ').map(str::to_owned).collect(), Transport::Tcp)
    }

    /// Starts a client's process, which has not yet connected.
    pub fn puppet(&self) -> Result<Puppet> {
        Puppet::start(self.command(programs::soak_path()))
    }

    /// Starts a client with one lane, which chooses its own transport.
    pub fn client(&self, address: &str) -> Result<Puppet> {
        self.puppet()?.connected(address, None, 1)
    }

    /// Starts one that insists on `rdma`. On a busy machine, one that chooses may begin on `tcp`.
    pub fn rdma_client(&self, address: &str) -> Result<Puppet> {
        self.puppet()?.connected(address, Some(Transport::Rdma), 1)
    }

    /// What its programs have asked of their cards so far.
    pub fn record(&self) -> Result<Record> {
        Ok(Record::parse(&fs::read_to_string(self.record_path())?))
    }

    fn record_path(&self) -> PathBuf {
        self.folder.path().join("record")
    }
}
