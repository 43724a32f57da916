//! Many clients come and go, and leave nothing behind in the node.

use std::{fs, net::TcpStream};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use clap::Args;
use kv_client::Transport;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::harness::{Node, eventually};

/// What the allocator may keep of memory that has been freed.
const ALLOWANCE: ByteSize = ByteSize::mib(4);

/// Raises the limit on descriptors, for this process and the nodes that it starts.
pub(super) fn allow_many_files() -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}

/// Many clients at once, and many in turn, leave the node's memory and descriptors where they began
#[derive(Args, Debug)]
pub struct Crowd {
    /// How many clients are connected at once
    #[arg(long, default_value_t = 1000)]
    pub clients: u64,
    /// How many connections are opened and closed afterwards; every other one is a whole client
    #[arg(long, default_value_t = 10_000)]
    pub connections: u64,
}

impl Crowd {
    /// Runs it.
    pub fn run(&self, transport: Transport) -> Result<()> {
        allow_many_files()?;
        let Node { target, process, .. } = &Node::start(transport, 64 << 20)?;
        let visit = || {
            let client = target.client_with(|it| it.cache_bytes(0))?;
            Ok(client.increment("visits", 1).map(|_| client)?)
        };
        let count =
            |folder| anyhow::Ok(fs::read_dir(format!("/proc/{}/{folder}", process.id()))?.count());
        let memory = || process.own_memory();
        let (files, threads, at_first) = (count("fd")?, count("task")?, memory()?);

        let all = (0..self.clients).map(|_| visit()).collect::<Result<Vec<_>>>()?;
        ensure!(target.stats()?.clients == self.clients, "some are not connected");
        let (most_files, most) = (count("fd")?, memory()?);
        drop(all);
        for _ in 0..self.connections / 2 {
            drop((TcpStream::connect(&target.address)?, visit()?));
        }
        eventually("its descriptors and threads are as at first", || {
            Ok((count("fd")?, count("task")?) == (files, threads))
        })?;
        let at_last = memory()?;
        println!(
            "crowd over {transport}: the node had {files} descriptors and {at_first}; with {} clients {most_files} and {most}; \
             after {} more connections {files} and {at_last}",
            self.clients, self.connections
        );
        ensure!(at_last <= at_first + ALLOWANCE, "it has kept too much memory");
        target.check()
    }
}
