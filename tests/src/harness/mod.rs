//! Starts nodes, clients and guests as processes, and ends them when they are dropped.

mod cluster;
mod etcd;
mod guests;
mod host;
mod network;
mod node;
mod process;
pub mod programs;
mod puppet;
mod rack;
mod record;
mod release;

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
pub use cluster::Cluster;
pub use etcd::Etcd;
pub use guests::{between_guests, in_guest, is_guest};
pub use host::{Habit, Host};
pub use network::Island;
pub use node::{Node, Target, field};
pub use process::Process;
pub use puppet::{Load, Puppet};
pub use rack::{Card, Rack};
pub use record::{Entry, Record};
pub use release::Release;

/// How long to wait for what must happen. It is far beyond what a busy emulated guest needs.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// What nodes log. Their output is not captured, so it is only errors unless `FARKV_TEST_LOG` says more.
fn log_level() -> String {
    std::env::var("FARKV_TEST_LOG").unwrap_or_else(|_| "error".into())
}

/// Waits until something holds.
pub fn eventually(what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !holds()? {
        ensure!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}
