//! A client of each release makes random calls on the same keys, and their history is judged.

use std::fs;

use anyhow::Result;
use farkv_tests::{
    data,
    harness::{Process, Release, Target, eventually},
    scenarios::judge_round,
    workers::{BALLAST, BALLAST_BYTES},
};
use kv_client::Client;
use tempfile::TempDir;

use super::text;
use crate::scaled;

pub struct Load {
    client: Client,
    workers: Vec<Process>,
    logs: TempDir,
}

impl Load {
    /// Returns once both clients are making calls.
    pub fn start(releases: &[Release; 2], target: &Target) -> Result<Self> {
        let (client, logs) = (target.client()?, TempDir::with_prefix("farkv-history-")?);
        data::put(&client, BALLAST, data::sized(BALLAST_BYTES))?;
        let start = |(number, release): (&str, &Release)| {
            release.worker(target, &["record", text(&logs.path().join(number)), "0", number])
        };
        let workers = ["1", "2"].into_iter().zip(releases).map(start).collect::<Result<_>>()?;
        let this = Self { client, workers, logs };
        this.wait_for_more_calls().map(|()| this)
    }

    /// Waits until each client's log has grown by some dozens of calls, or some hundreds on a host.
    pub fn wait_for_more_calls(&self) -> Result<()> {
        let more = scaled(self.client.transport(), 8000, 1000);
        for log in fs::read_dir(&self.logs)? {
            let log = log?.path();
            let enough = fs::metadata(&log)?.len() + more;
            eventually("both clients go on", || Ok(fs::metadata(&log)?.len() >= enough))?;
        }
        Ok(())
    }

    /// Fails unless the calls are linearizable, and no write is lost.
    pub fn judge(mut self) -> Result<()> {
        self.workers.iter_mut().try_for_each(Process::finish)?;
        judge_round(&self.client, self.logs, 0).map(drop)
    }
}
