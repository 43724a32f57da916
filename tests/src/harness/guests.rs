//! Scenarios that boot their own guests.

use std::{ffi::OsStr, path::Path, process::Command};

use anyhow::{Context, Result, ensure};

use super::{Process, field, programs};

/// In the first guest, on the network that only the two have.
const NODE: &str = "192.0.2.1:7420";

/// Whether this process runs in a guest, where it may change devices and links.
pub fn is_guest() -> bool {
    Path::new("/run/job/command").exists()
}

/// Boots a guest, and runs a program there that must succeed. Its output is this process's.
pub fn in_guest(program: &Path, words: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<()> {
    let mut guest = Command::new(programs::guest_script());
    let status = guest.env("CPUS", "2").env("NUMA_NODES", "2").arg(program).args(words).status()?;
    ensure!(status.success(), "{guest:?} ended with {status}");
    Ok(())
}

/// Boots a node's guest and another, runs `soak` with these words and the node's address, and returns what it printed.
pub fn between_guests(node_bytes: u64, words: &[&str]) -> Result<String> {
    let folder = tempfile::tempdir()?;
    let guest = |number| {
        let mut command = Command::new(programs::guest_script());
        command.env("LINK", folder.path().join("link")).env("NODE", number).env("CPUS", "1");
        command
    };
    // The link is down until both are there, so they boot together.
    let (mut node, mut driver) = (guest("1"), guest("2"));
    node.arg(programs::kv_server_path()).args([
        "--listen",
        NODE,
        "--size",
        &node_bytes.to_string(),
    ]);
    let node = Process::start(node.args(["--insecure", "--lease", "1m", "--log", "error"]))?
        .ended_gently();
    let report =
        programs::output_of(driver.arg(programs::soak_path()).args(words).args(["--server", NODE]));

    let ready = node.line().context("the node did not start")?;
    ensure!(field(&ready, "transports")? == "rdma,tcp", "by default it served: {ready}");
    report
}
