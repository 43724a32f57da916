//! A node in a process of its own, and the ways to reach one.

use std::{process::Command, time::Duration};

use anyhow::{Context, Result};
use clap::Args;
use kv_client::{Client, NodeStats, Options, Transport};
use layouts::control::Opening;

use super::{PATIENCE, Process, programs};

/// Where a node is, and how to reach it.
#[derive(Args, Clone, Debug)]
pub struct Target {
    /// The node's address.
    #[arg(long = "server", value_name = "HOST:PORT")]
    pub address: String,
    /// The transport, with no fallback.
    #[arg(long)]
    pub transport: Transport,
}

impl Target {
    /// The same node over another transport.
    pub fn over(&self, transport: Transport) -> Self {
        Self { address: self.address.clone(), transport }
    }

    /// A client in this process, whose calls wait as long as a busy machine may need.
    pub fn client(&self) -> Result<Client> {
        self.client_with(|options| options)
    }

    /// Like [`Target::client`], with some options changed.
    pub fn client_with(&self, change: impl FnOnce(Options) -> Options) -> Result<Client> {
        let options = Options::default().transport(self.transport).timeout(PATIENCE);
        Ok(Client::connect_with(&self.address, change(options))?)
    }

    /// The node's figures, without becoming its client.
    pub fn stats(&self) -> Result<NodeStats> {
        let deadline = &mut fabric::Deadline::after(PATIENCE);
        Ok(fabric::control::open(self.address.parse()?, &Opening::Stats, deadline)?.1)
    }

    fn command(&self, program: &str, first: &[&str]) -> Command {
        let mut command = programs::named(program);
        command.args(first).args(["--server", &self.address, "--transport", self.transport.name()]);
        command.args(["--timeout", &format!("{}s", PATIENCE.as_secs())]);
        command
    }

    /// `kv`, still without its subcommand.
    pub fn kv(&self) -> Command {
        self.command("kv", &[])
    }

    /// `ycsb load` or `ycsb run`.
    pub fn ycsb(&self, phase: &str) -> Command {
        self.command("ycsb", &[phase])
    }

    /// Starts a [worker](crate::workers), and waits until it has connected.
    pub fn worker(&self, role: &[&str]) -> Result<Process> {
        let worker = Process::start(self.command("worker", &[]).args(role))?;
        worker.line()?;
        Ok(worker)
    }

    /// Fails unless `kv check` finds the store sound.
    pub fn check(&self) -> Result<()> {
        programs::output_of(self.kv().arg("check")).map(drop)
    }
}

/// A `kv-server` on loopback.
#[derive(Debug)]
pub struct Node {
    /// For signals.
    pub process: Process,
    /// For clients.
    pub target: Target,
}

impl Node {
    /// Starts a node that serves a transport and `tcp`. Its lease is so long that a busy machine
    /// gets nobody fenced.
    pub fn start(transport: Transport, bytes: u64) -> Result<Self> {
        Self::with_lease(transport, bytes, 30 * PATIENCE)
    }

    /// Like [`Node::start`], with a lease.
    pub fn with_lease(transport: Transport, bytes: u64, lease: Duration) -> Result<Self> {
        Self::at("127.0.0.1:0", transport, bytes, lease)
    }

    /// Like [`Node::with_lease`], at an address.
    pub fn at(listen: &str, transport: Transport, bytes: u64, lease: Duration) -> Result<Self> {
        Self::with_flags(&["--listen", listen], transport, bytes, lease)
    }

    /// Like [`Node::start`], for a store that evicts.
    pub fn evicting(transport: Transport, bytes: u64) -> Result<Self> {
        let flags = ["--listen", "127.0.0.1:0", "--when-full", "evict"];
        Self::with_flags(&flags, transport, bytes, 30 * PATIENCE)
    }

    fn with_flags(
        flags: &[&str],
        transport: Transport,
        bytes: u64,
        lease: Duration,
    ) -> Result<Self> {
        let mut command = programs::kv_server();
        command.args(flags).args(["--log", "error", "--size", &bytes.to_string()]);
        command.args(["--transport", &format!("{transport},tcp")]);
        command.args(["--lease", &humantime::format_duration(lease).to_string()]);
        let process = Process::start(&mut command)?;
        let address = field(&process.line()?, "address")?.to_owned();
        Ok(Self { process, target: Target { address, transport } })
    }
}

/// The value of `name=value` in a node's ready line.
pub fn field<'a>(line: &'a str, name: &str) -> Result<&'a str> {
    let mut fields = line.strip_prefix("ready ").into_iter().flat_map(str::split_whitespace);
    let value = fields.find_map(|field| field.strip_prefix(name)?.strip_prefix('='));
    value.with_context(|| format!("{line:?} is no ready line with {name}"))
}
