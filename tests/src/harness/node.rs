//! A node in a process of its own, and the ways to reach one.

use std::{net::SocketAddr, path::Path, process::Command, time::Duration};

use anyhow::{Context, Result};
use clap::Args;
use kv_client::{Client, NodeStats, Options, Transport};
use layouts::control::Opening;
use rustix::process::Signal;

use super::{PATIENCE, Process, Release, log_level, programs};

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
        let options =
            Options::default().without_environment().transport(self.transport).timeout(PATIENCE);
        Ok(Client::connect_with(&self.address, change(options))?)
    }

    /// The node's figures, without becoming its client.
    pub fn stats(&self) -> Result<NodeStats> {
        let deadline = &mut fabric::Deadline::after(PATIENCE);
        Ok(fabric::control::open(
            &self.address.parse::<SocketAddr>()?.into(),
            &Opening::Stats,
            deadline,
        )?
        .1)
    }

    /// Adds the flags that lead a client's program here.
    pub(super) fn given_to(&self, mut command: Command) -> Command {
        command.args(["--server", &self.address, "--transport", self.transport.name()]);
        command.args(["--timeout", &format!("{}s", PATIENCE.as_secs())]);
        command
    }

    /// `kv`, still without its subcommand.
    pub fn kv(&self) -> Command {
        Release::today().kv(self)
    }

    /// `ycsb load` or `ycsb run`.
    pub fn ycsb(&self, phase: &str) -> Command {
        let mut command = programs::named("ycsb");
        command.arg(phase);
        self.given_to(command)
    }

    /// Starts a [worker](crate::workers), and waits until it has connected.
    pub fn worker(&self, role: &[&str]) -> Result<Process> {
        Release::today().worker(self, role)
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
    flags: Vec<String>,
    ready: String,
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
        Self::flagged(&["--when-full", "evict"], transport, bytes)
    }

    /// Like [`Node::with_lease`], with more flags. They must name an address.
    pub fn with_flags(
        flags: &[&str],
        transport: Transport,
        bytes: u64,
        lease: Duration,
    ) -> Result<Self> {
        let (size, lease) = (bytes.to_string(), humantime::format_duration(lease).to_string());
        let common = ["--log", &log_level(), "--size", &size, "--lease", &lease];
        let mut flags: Vec<_> = flags.iter().chain(&common).map(|&it| it.to_owned()).collect();
        flags.extend(["--transport".to_owned(), format!("{transport},tcp")]);
        Self::run(programs::kv_server(), super::with_format(flags), transport)
    }

    /// Like [`Node::start`], with more flags.
    pub fn flagged(flags: &[&str], transport: Transport, bytes: u64) -> Result<Self> {
        Self::with_flags(
            &[&["--listen", "127.0.0.1:0"], flags].concat(),
            transport,
            bytes,
            30 * PATIENCE,
        )
    }

    /// Like [`Node::start`], with its store or its snapshot in a file.
    pub fn keeping(flag: &str, path: &Path, transport: Transport, bytes: u64) -> Result<Self> {
        Self::flagged(&[flag, &path.to_string_lossy()], transport, bytes)
    }

    /// Starts a `kv-server` with just these flags.
    pub fn run(mut program: Command, flags: Vec<String>, transport: Transport) -> Result<Self> {
        let process = Process::start(program.args(&flags))?;
        let ready = process.line()?;
        let target = Target { address: field(&ready, "address")?.to_owned(), transport };
        Ok(Self { process, target, flags, ready })
    }

    /// Ends it with a signal, and at once starts another with the same flags and address.
    pub fn restart(&mut self, signal: Signal) -> Result<()> {
        self.process.signal(signal)?;
        if signal != Signal::KILL {
            self.process.finish()?;
        } else if !self.flags.iter().any(|it| it == "--region") {
            // Only a node with a region waits by itself for the last one to let go of the address.
            self.process.wait()?;
        }
        self.start_again()
    }

    /// Starts another with the same flags and address.
    pub fn start_again(&mut self) -> Result<()> {
        self.start_again_as(programs::kv_server())
    }

    /// Likewise, with any release's program.
    pub fn start_again_as(&mut self, program: Command) -> Result<()> {
        let mut flags = self.flags.clone();
        let listen = flags.iter().position(|it| it == "--listen").context("it has no address")?;
        flags[listen + 1].clone_from(&self.target.address);
        *self = Self::run(program, flags, self.target.transport)?;
        Ok(())
    }

    /// A field of its ready line.
    pub fn says(&self, name: &str) -> Result<&str> {
        field(&self.ready, name)
    }

    /// Where its store came from, as its ready line says.
    pub fn origin(&self) -> Result<&str> {
        self.says("store")
    }
}

/// The value of `name=value` in a node's ready line.
pub fn field<'a>(line: &'a str, name: &str) -> Result<&'a str> {
    let mut fields = line.strip_prefix("ready ").into_iter().flat_map(str::split_whitespace);
    let value = fields.find_map(|field| field.strip_prefix(name)?.strip_prefix('='));
    value.with_context(|| format!("{line:?} is no ready line with {name}"))
}
