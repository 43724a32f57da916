//! What one release's client writes, the other's reads. Today's client is in this process.

use std::{iter, time::Duration};

use anyhow::{Result, ensure};
use farkv_tests::{
    harness::{Process, Release, Target, eventually, programs::output_of},
    workers::{COUNTERS, judge_race},
};
use kv_client::Client;

use crate::{scaled, value_of};

/// The lengths of keys and values. They reach each algorithm of the hash, and a large value that has
/// segments of its own.
const LENGTHS: [(usize, usize); 7] =
    [(4, 0), (16, 20), (17, 100), (129, 50), (241, 1000), (4096, 20_000), (20, 200_000)];
const HOUR: Duration = Duration::from_secs(3600);

/// Takes both clients through every kind of call. Returns the values that are left.
pub fn share_keys(releases: &[Release; 2], target: &Target) -> Result<Written> {
    let mut written = Written::new(&releases[0], target)?;
    // In the second turn, each client replaces the other's record.
    for _ in 0..2 {
        written.overwrite()?;
        written.verify()?;
    }
    expiry_and_versions_carry_over(&releases[0], target, &mut written)?;

    let each = scaled(target.transport, 100, 10);
    let start = |name: usize| {
        let role = ["race", &name.to_string(), &(each * COUNTERS).to_string()];
        releases[name % 2].worker(target, &role)
    };
    let racers = 0..scaled(target.transport, 4, 2);
    judge_race(&written.today, &mut racers.map(start).collect::<Result<Vec<_>>>()?, each)?;
    check(releases, target).map(|()| written)
}

/// Fails unless each release's `kv check` finds the store sound.
pub fn check(releases: &[Release; 2], target: &Target) -> Result<()> {
    releases.iter().try_for_each(|it| output_of(it.kv(target).arg("check")).map(drop))
}

/// Two keys of each length, which the two clients take turns to write.
pub struct Written {
    last: Process,
    today: Client,
    pairs: Vec<(String, String)>,
    turn: usize,
}

impl Written {
    pub fn new(last: &Release, target: &Target) -> Result<Self> {
        let (last, today) = (last.worker(target, &["obey"])?, target.client()?);
        Ok(Self { last, today, pairs: Vec::new(), turn: 0 })
    }

    pub fn overwrite(&mut self) -> Result<()> {
        self.pairs.clear();
        self.turn += 1;
        for (key_bytes, value_bytes) in LENGTHS {
            for (writer, letter) in (self.turn..).zip(["a", "b"]) {
                let key = letter.repeat(key_bytes);
                let value =
                    String::from_iter(iter::repeat_with(fastrand::alphanumeric).take(value_bytes));
                if writer % 2 == 0 {
                    let answer = self.last.ask(&format!("put {key} {value}"))?;
                    ensure!(answer == "done", "the last release's put: {answer}");
                } else {
                    self.today.put(&key, &value)?;
                }
                self.pairs.push((key, value));
            }
        }
        Ok(())
    }

    /// Fails unless both clients read every value.
    pub fn verify(&mut self) -> Result<()> {
        for (key, value) in &self.pairs {
            let what = format!("{} bytes under a key of {}", value.len(), key.len());
            let answer = self.last.ask(&format!("get {key}"))?;
            ensure!(answer == *value, "the last release read {answer:.100} for {what}");
            let found = value_of(&self.today, key)?;
            ensure!(found.as_deref() == Some(value.as_bytes()), "today's client misread {what}");
        }
        Ok(())
    }
}

fn expiry_and_versions_carry_over(
    last: &Release,
    target: &Target,
    written: &mut Written,
) -> Result<()> {
    let kv = |line: &str| output_of(last.kv(target).args(line.split(' ')));
    let (today, about_an_hour) = (&written.today, HOUR * 3 / 4..HOUR * 5 / 4);

    let version = kv("put --ttl 1h --print-version old value")?;
    let found = today.metadata("old")?.expect("it has an hour to live");
    assert_eq!(found.version().to_string(), version.trim());
    assert!(found.ttl().is_some_and(|it| about_an_hour.contains(&it)), "{found:?}");
    assert!(today.expire("old", Duration::from_millis(1))?);
    eventually("the last release sees an expiry", || Ok(written.last.ask("get old")? == "absent"))?;

    let version = today.with_ttl(HOUR).put("new", "value")?;
    let left = Duration::from_secs_f64(kv("ttl new")?.trim().parse()?);
    assert!(about_an_hour.contains(&left), "{left:?}");
    kv(&format!("put --if-version {version} --ttl 1ms new other"))?;
    eventually("today's client sees an expiry", || Ok(!today.contains("new")?))?;

    today.put("deleted", "value")?;
    kv("del deleted")?;
    assert!(!today.contains("deleted")?);
    Ok(())
}
