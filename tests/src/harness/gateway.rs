//! A `kv-gateway` in a process of its own.

use std::process::Command;

use anyhow::Result;

use super::{Process, Resp, Target, field, log_level, programs};

/// It listens on loopback.
#[derive(Debug)]
pub struct Gateway {
    /// For signals.
    pub process: Process,
    /// For Redis clients.
    pub address: String,
    ready: String,
}

impl Gateway {
    /// One for a store, with more flags.
    pub fn start(target: &Target, flags: &[&str]) -> Result<Self> {
        Self::run(target.given_to(programs::kv_gateway()).args(flags))
    }

    /// One with a small node of its own.
    pub fn alone(flags: &[&str]) -> Result<Self> {
        Self::run(programs::kv_gateway().args(["--size", "32MiB", "--timeout", "2m"]).args(flags))
    }

    /// Starts this command.
    pub fn run(command: &mut Command) -> Result<Self> {
        let process =
            Process::start(command.args(["--listen", "127.0.0.1:0", "--log", &log_level()]))?;
        let ready = process.line()?;
        Ok(Self { address: field(&ready, "address")?.to_owned(), process, ready })
    }

    /// A field of its ready line.
    pub fn says(&self, name: &str) -> Result<&str> {
        field(&self.ready, name)
    }

    /// A new connection.
    pub fn connect(&self) -> Result<Resp> {
        Resp::connect(&self.address)
    }
}
