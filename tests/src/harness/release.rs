//! The programs of today's code or of the last release.

use std::{env, path::PathBuf, process::Command};

use anyhow::{Context, Result, ensure};

use super::{Process, Target, programs};

/// One release's `kv-server`, `kv` and workers.
#[derive(Clone, Debug)]
pub struct Release {
    kv_server: PathBuf,
    soak: PathBuf,
}

impl Release {
    /// The programs that were built with this one.
    pub fn today() -> Self {
        Self { kv_server: programs::kv_server_path(), soak: programs::soak_path() }
    }

    /// The last release's programs, and then today's.
    ///
    /// A build that was mistaken for the other would pass every test against itself. So the versions
    /// are checked: `scripts/unpack` adds a `+` and the commit to the last release's.
    pub fn both() -> Result<[Self; 2]> {
        let folder = env::var_os("FARKV_LAST_RELEASE").map(PathBuf::from);
        let folder = folder.context("FARKV_LAST_RELEASE is not set; run `scripts/test release`")?;
        let last = Self { kv_server: folder.join("kv-server"), soak: folder.join("soak") };
        for version in last.versions()? {
            ensure!(version.contains('+'), "{version:?} in {folder:?} is not the last release");
        }
        for version in Self::today().versions()? {
            ensure!(!version.contains('+'), "{version:?} has replaced today's build");
        }
        Ok([last, Self::today()])
    }

    fn versions(&self) -> Result<Vec<String>> {
        let both = [self.kv_server(), programs::acting_as(&self.soak, "kv")];
        both.into_iter().map(|mut it| programs::output_of(it.arg("--version"))).collect()
    }

    /// Its `kv-server`.
    pub fn kv_server(&self) -> Command {
        Command::new(&self.kv_server)
    }

    /// Its `kv`, still without a subcommand.
    pub fn kv(&self, target: &Target) -> Command {
        target.given_to(programs::acting_as(&self.soak, "kv"))
    }

    /// Starts one of its [workers](crate::workers), and waits until that has connected.
    pub fn worker(&self, target: &Target, role: &[&str]) -> Result<Process> {
        let mut command = target.given_to(programs::acting_as(&self.soak, "worker"));
        let worker = Process::start(command.args(role))?;
        worker.line()?;
        Ok(worker)
    }
}
