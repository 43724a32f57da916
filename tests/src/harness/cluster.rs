//! A cluster of real processes.

use std::{
    process::Command,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use kv_client::Transport;
use serde_json::Value;

use super::{Etcd, Node, Target, eventually, log_level, programs};

/// Nodes that share an etcd.
#[derive(Debug)]
pub struct Cluster {
    /// Those that are meant to be up.
    pub nodes: Vec<Node>,
    /// After the nodes, so that it stops last.
    pub etcd: Etcd,
    /// For clients.
    pub target: Target,
    /// The size of each new node.
    pub node_bytes: u64,
    /// Its lease, after which it counts as down.
    pub lease: Duration,
    /// More flags for it.
    pub flags: Vec<String>,
}

impl Cluster {
    const NAME: &str = "pool";

    /// One with no nodes yet.
    pub fn create(etcd: Etcd, transport: Transport, replicas: u8, lease: Duration) -> Result<Self> {
        Self::create_with(etcd, transport, &["--replicas", &replicas.to_string()], lease)
    }

    /// Likewise, with these flags for `kv cluster create`.
    pub fn create_with(
        etcd: Etcd,
        transport: Transport,
        flags: &[&str],
        lease: Duration,
    ) -> Result<Self> {
        let target = Self::target_at(&etcd.endpoints, transport);
        programs::output_of(target.kv().args(["cluster", "create"]).args(flags))?;
        Ok(Self { nodes: Vec::new(), etcd, target, node_bytes: 16 << 20, lease, flags: Vec::new() })
    }

    /// For clients that know only these endpoints of its etcd.
    pub fn target_at(endpoints: &str, transport: Transport) -> Target {
        Target { address: format!("etcd://{endpoints}/{}", Self::NAME), transport }
    }

    /// Starts some more nodes on loopback, and waits until they have their shares.
    pub fn grown(mut self, nodes: usize) -> Result<Self> {
        (0..nodes).try_for_each(|_| self.add(&[]))?;
        self.settle().map(|_| self)
    }

    /// The flags of a node that listens at an address.
    pub fn node_flags(&self, listen: &str) -> Vec<String> {
        let (size, lease) =
            (self.node_bytes.to_string(), humantime::format_duration(self.lease).to_string());
        let (transports, log) = (format!("{},tcp", self.target.transport), log_level());
        let flags = [
            "--listen",
            listen,
            "--log",
            &log,
            "--size",
            &size,
            "--lease",
            &lease,
            "--transport",
            &transports,
            "--etcd",
            &self.etcd.endpoints,
            "--cluster",
            Self::NAME,
        ];
        flags.into_iter().map(str::to_owned).chain(self.flags.clone()).collect()
    }

    /// Starts a node on loopback, with some flags of its own.
    pub fn add(&mut self, own: &[&str]) -> Result<()> {
        let flags = super::with_format(own.iter().map(|&it| it.to_owned()).collect());
        self.add_as(programs::kv_server(), &Vec::from_iter(flags.iter().map(String::as_str)))
    }

    /// Likewise, with this command for `kv-server`.
    pub fn add_as(&mut self, program: Command, own: &[&str]) -> Result<()> {
        let mut flags = self.node_flags("127.0.0.1:0");
        flags.extend(own.iter().map(|&it| it.to_owned()));
        self.nodes.push(Node::run(program, flags, self.target.transport)?);
        Ok(())
    }

    /// What `kv cluster status --json` says.
    pub fn status(&self) -> Result<Value> {
        let output = self.target.kv().args(["cluster", "status", "--json"]).output()?;
        serde_json::from_slice(&output.stdout).with_context(|| format!("{output:?}"))
    }

    /// Waits until the map has just its nodes up, and has come to rest. Returns the status.
    pub fn settle(&self) -> Result<Value> {
        let (mut status, mut pause) = (Value::Null, Duration::ZERO);
        let settled = eventually("the cluster settles", || {
            // In a guest, asking without a pause would take half of the nodes' CPU time.
            thread::sleep(pause);
            let asked = Instant::now();
            status = self.status()?;
            pause = asked.elapsed();
            let up = Vec::from_iter(
                status["nodes"].as_array().into_iter().flatten().filter(|it| it["state"] != "down"),
            );
            let is_up = |node: &Node| up.iter().any(|it| it["address"] == *node.target.address);
            Ok(status["is_changing"] == false
                && up.len() == self.nodes.len()
                && self.nodes.iter().all(is_up))
        });
        settled.with_context(|| status.to_string()).map(|()| status)
    }

    /// Empties a node with `kv cluster drain`, and hands it over.
    pub fn drain(&mut self, index: usize) -> Result<Node> {
        programs::output_of(self.target.kv().args([
            "cluster",
            "drain",
            &self.nodes[index].target.address,
        ]))?;
        Ok(self.nodes.remove(index))
    }
}
