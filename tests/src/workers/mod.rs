//! Clients in processes of their own. Each prints a line once it has connected, and ends when its
//! input does.

#[cfg(target_os = "linux")]
pub mod forking;
pub mod puppet;
mod race;
pub(crate) mod recorded;

use std::{io, path::PathBuf, thread, time::Duration};

use anyhow::{Result, bail, ensure};
use clap::{Parser, Subcommand};
use kv_client::{Client, Error};
use rustix::time::{ClockId, clock_gettime};

pub use self::{
    race::{COUNTERS, judge_race},
    recorded::{BALLAST, BALLAST_BYTES},
};
use crate::{data, harness::Target};

#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    target: Target,
    #[arg(long)]
    timeout: humantime::Duration,
    #[command(subcommand)]
    role: Role,
}

#[derive(Subcommand)]
enum Role {
    /// Answers each of the lines `put KEY VALUE`, `get KEY` and `cpu` with a line.
    Obey,
    /// Forks, as [`forking::obey`] describes.
    #[cfg(target_os = "linux")]
    Fork,
    /// On a line, races for counters and elections. Prints the sums that it got, then the
    /// elections that it won.
    Race { name: String, rounds: u64 },
    /// Makes random calls without pause, and logs them.
    Record { log: PathBuf, round: u64, number: u64 },
    /// Runs YCSB's workload A or F on the keys of a round, and logs the calls.
    Workload { log: PathBuf, round: u64, number: u64, name: char },
    /// Counts, puts and gets keys of its own without pause, and prints each error. On a line, it prints
    /// `ended`. It fails if it reads a wrong value.
    Steady { name: String, value_bytes: usize },
    /// Puts new keys with values of sizes between these without pause, and fails if a put does.
    Flood { name: String, least: usize, most: usize },
}

/// Does what the process's arguments say.
pub fn main() -> Result<()> {
    let Arguments { target, timeout, role } = Arguments::parse();
    let client = target.client_with(|options| options.timeout(*timeout))?;
    match role {
        Role::Obey => obey(&client),
        #[cfg(target_os = "linux")]
        Role::Fork => forking::obey(client, &target),
        Role::Race { name, rounds } => race::run(&client, &name, rounds),
        Role::Record { log, round, number } => recorded::work(&client, &log, round, number),
        Role::Workload { log, round, number, name } => {
            let input = thread::spawn(|| io::stdin().lines().count());
            println!("ready");
            recorded::workload(&client, &log, round, number, name == 'f', || input.is_finished())
        }
        Role::Steady { name, value_bytes } => steady(&client, &name, value_bytes),
        Role::Flood { name, least, most } => flood(&client, &name, least, most),
    }
}

fn obey(client: &Client) -> Result<()> {
    println!("ready");
    for line in io::stdin().lines() {
        let answer = match line?.split(' ').collect::<Vec<_>>()[..] {
            ["put", key, value] => client.put(key, value).map(|_| "done".to_owned()),
            ["delete", key] => client.delete(key).map(|_| "done".to_owned()),
            ["get", key] => client.get(key).map(|entry| match entry {
                Some(entry) => entry.value.escape_ascii().to_string(),
                None => "absent".to_owned(),
            }),
            ["hurry", key] => {
                // Each call has too little time to open a lane.
                let hasty = client.with_timeout(Duration::from_micros(100));
                (0..20).for_each(|_| _ = hasty.get(key));
                client.get(key).map(|_| format!("{} reconnections", client.metrics().reconnections))
            }
            ["cpu"] => {
                let used = Duration::try_from(clock_gettime(ClockId::ProcessCPUTime))?;
                Ok(used.as_micros().to_string())
            }
            ref other => bail!("{other:?} is no order"),
        };
        println!("{}", answer.unwrap_or_else(|error| error.to_string()));
    }
    Ok(())
}

fn steady(client: &Client, name: &str, value_bytes: usize) -> Result<()> {
    let input = thread::spawn(|| io::stdin().lines().next());
    let (counter, key) = (format!("count:{name}"), format!("steady:{name}"));
    // The last sum, unless an increment has failed since.
    let mut last = None;
    println!("ready");
    while !input.is_finished() {
        let mut step = || {
            let (before, sum) = (last.take(), client.increment(&counter, 1)?);
            ensure!(before.is_none_or(|it| sum == it + 1), "{sum} came after {before:?}");
            last = Some(sum);
            let value = data::value(sum as u64, 0, value_bytes);
            client.put(&key, &value)?;
            ensure!(client.get(&key)?.is_some_and(|it| it.value == value), "a value is wrong");
            Ok(())
        };
        match step() {
            Err(error)
                if matches!(
                    error.downcast_ref(),
                    Some(Error::NotApplied(_) | Error::MaybeApplied(_))
                ) =>
            {
                println!("{error}")
            }
            result => result?,
        }
    }
    println!("ended");
    Ok(())
}

/// Each doubling of the size gets as many values as any other. A line tells of each MiB written.
fn flood(client: &Client, name: &str, least: usize, most: usize) -> Result<()> {
    let (source, mut written) = (data::value(0, 0, most), 0);
    println!("ready");
    for number in 0u64.. {
        let bytes = (least as f64 * (most as f64 / least as f64).powf(fastrand::f64())) as usize;
        client.put(format!("{name}:{number}"), &source[..bytes.min(most)])?;
        written += bytes;
        if written >= 1 << 20 {
            println!("{}", std::mem::take(&mut written));
        }
    }
    Ok(())
}
