//! Two hosts in network namespaces, with a wire between them that can be cut.

use std::{env, net::Ipv4Addr, process::Command};

use anyhow::{Context, Result};

use super::{Process, programs};

/// A second host, for a process that has a network namespace of its own.
#[derive(Debug)]
pub struct Island {
    /// Holds its namespace.
    keeper: Process,
}

impl Island {
    /// This process's address.
    pub const NEAR: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 101);
    /// The island's.
    pub const FAR: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 102);
    const MARK: &str = "FARKV_TEST_ISOLATED";

    /// Has a program run in namespaces of its own, in which it may make an island.
    pub fn isolate(program: &std::path::Path) -> Command {
        let mut command = Command::new("unshare");
        command.args(["--net", "--map-root-user"]).arg(program).env(Self::MARK, "1");
        command
    }

    /// Whether this process was started so.
    pub fn is_isolated() -> bool {
        env::var_os(Self::MARK).is_some()
    }

    /// Makes it, and the wire.
    pub fn new() -> Result<Self> {
        Self::is_isolated().then_some(()).context("this would change the machine's own network")?;
        let keeper =
            Process::start(Command::new("unshare").args(["--net", "sh", "-c", "echo; exec cat"]))?;
        keeper.line()?;
        let (this, near, far) = (Self { keeper }, Self::NEAR, Self::FAR);
        let (id, inside) =
            (this.keeper.id(), format!("nsenter --net --target {}", this.keeper.id()));
        programs::shell(&format!(
            "PATH=$PATH:/usr/sbin; ip link set lo up; ip link add near type veth peer name far netns {id}
            ip address add {near}/24 dev near; ip link set near up
            {inside} ip address add {far}/24 dev far; {inside} ip link set far up; {inside} ip link set lo up"
        ))?;
        Ok(this)
    }

    /// `kv-server`, on the island.
    pub fn kv_server(&self) -> Command {
        let mut command = Command::new("nsenter");
        command
            .args(["--net", "--target", &self.keeper.id().to_string()])
            .arg(programs::kv_server_path());
        command
    }

    /// Without its address the island drops all that comes, and neither side is told.
    pub fn set_cut(&self, is_cut: bool) -> Result<()> {
        let (id, verb) = (self.keeper.id(), if is_cut { "del" } else { "add" });
        programs::shell(&format!(
            "PATH=$PATH:/usr/sbin; nsenter --net --target {id} ip address {verb} {}/24 dev far",
            Self::FAR
        ))
        .map(drop)
    }
}
