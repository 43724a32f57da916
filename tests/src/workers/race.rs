//! The worker that races for counters and elections, and the judge of a race.

use std::{collections::BTreeMap, io};

use anyhow::{Result, ensure};
use kv_client::Client;

use crate::harness::Process;

/// How many counters the racers share.
pub const COUNTERS: u64 = 3;

pub(super) fn run(client: &Client, name: &str, rounds: u64) -> Result<()> {
    println!("ready");
    io::stdin().read_line(&mut String::new())?;
    let (mut sums, mut won) = (Vec::new(), Vec::new());
    for round in 0..rounds {
        let sum = client.increment(format!("counter:{}", round % COUNTERS), 1)?;
        sums.push(sum);
        // The sum names the election, so that all who are running stand for the same few.
        if client.put_if_absent(format!("election:{}", sum / 4), name)?.is_applied() {
            won.push(sum / 4);
        }
    }
    println!("{}\n{}", serde_json::to_string(&sums)?, serde_json::to_string(&won)?);
    Ok(())
}

/// Sets off racers that are named by their index, and that add `each` to every counter. Fails if an
/// increment is lost or repeated, or unless each election has one winner.
pub fn judge_race(client: &Client, racers: &mut [Process], each: u64) -> Result<()> {
    racers.iter_mut().try_for_each(|racer| racer.tell("go"))?;
    let total = racers.len() as u64 * each;
    let (mut sums, mut winners) = (vec![Vec::new(); COUNTERS as usize], BTreeMap::new());
    for (name, racer) in racers.iter_mut().enumerate() {
        let numbers = || anyhow::Ok(serde_json::from_str::<Vec<u64>>(&racer.line()?)?);
        for (round, sum) in numbers()?.into_iter().enumerate() {
            sums[round % COUNTERS as usize].push(sum);
        }
        for election in numbers()? {
            ensure!(
                winners.insert(election, name).is_none(),
                "election {election} has two winners"
            );
        }
        racer.finish()?;
    }

    for (counter, mut sums) in sums.into_iter().enumerate() {
        sums.sort();
        ensure!(sums.into_iter().eq(1..=total), "counter {counter} skipped or repeated a sum");
        let stored = client.increment(format!("counter:{counter}"), 0)?;
        ensure!(stored == total as i64, "counter {counter} is {stored}, and not {total}");
    }
    ensure!(winners.keys().copied().eq(0..=total / 4), "an election has no winner");
    for (election, name) in winners {
        let stored = client.get(format!("election:{election}"))?.map(|entry| entry.value);
        ensure!(stored == Some(name.to_string().into()), "election {election} lost its winner");
    }
    Ok(())
}
