//! Starts nodes, clients and guests as processes, and ends them when they are dropped.

mod cluster;
mod etcd;
mod gateway;
mod guests;
mod host;
mod network;
mod node;
mod process;
pub mod programs;
mod puppet;
mod rack;
mod record;
mod relay;
mod release;
mod resp;

use std::{
    path::Path,
    sync::OnceLock,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
pub use cluster::Cluster;
pub use etcd::Etcd;
pub use gateway::Gateway;
pub use guests::{between_guests, in_guest, is_guest};
pub use host::{Habit, Host};
use layouts::Format;
pub use network::Island;
pub use node::{Node, Target, field};
pub use process::Process;
pub use puppet::{Load, Puppet};
pub use rack::{Card, Rack};
pub use record::{Entry, Record};
pub use relay::{Way, relay};
pub use release::Release;
pub use resp::{Frame, Resp};

/// How long to wait for what must happen. It is far beyond what a busy emulated guest needs.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// What nodes log. Their output is not captured, so it is only errors unless `FARKV_TEST_LOG` says more.
fn log_level() -> String {
    std::env::var("FARKV_TEST_LOG").unwrap_or_else(|_| "error".into())
}

/// Set it before any node starts, or it is `FARKV_TEST_FORMAT`, or else 2.
pub static FORMAT: OnceLock<Format> = OnceLock::new();

/// The format of the nodes whose test names none.
pub fn format() -> Format {
    let given =
        || Some(std::env::var("FARKV_TEST_FORMAT").ok()?.parse().expect("FARKV_TEST_FORMAT"));
    *FORMAT.get_or_init(|| given().unwrap_or(Format::V2))
}

/// Adds that format to a node's flags, unless they have one or name a region that has. Format 1 is the
/// default, and release 0.1 has no such flag, so that is left out.
fn with_format(mut flags: Vec<String>) -> Vec<String> {
    let is_there = |it: &[String]| it[0] == "--region" && Path::new(&it[1]).is_file();
    if !flags.iter().any(|it| it == "--format") && !flags.windows(2).any(is_there) {
        flags.extend(["--format".to_owned(), format().to_string()]);
    }
    if let Some(at) = flags.windows(2).position(|it| it == ["--format", "1"]) {
        flags.drain(at..at + 2);
    }
    flags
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
