//! The conditions of a measurement, and the rounds in which its subjects take turns.

use std::{
    cell::Cell,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::data::Data;
use crate::{
    arguments::Arguments,
    machine,
    raw::{Case, Raw, Run},
};

/// Each figure is the median of this many runs.
pub const ROUNDS: usize = 5;

/// Something that can do a case once.
pub trait Subject {
    fn measure(&self, case: &Case) -> Result<Run>;
}

impl<F: Fn(&Case) -> Result<Run>> Subject for F {
    fn measure(&self, case: &Case) -> Result<Run> {
        self(case)
    }
}

pub struct Lab<'a> {
    pub arguments: &'a Arguments,
    pub results: &'a Path,
    /// The records of a row that does not say otherwise.
    pub data: Data,
    /// The measured part of a run.
    pub run_time: Duration,
    /// Cleared when a node starts without them.
    pub huge_pages: Cell<bool>,
    interrupted: Arc<AtomicBool>,
}

impl<'a> Lab<'a> {
    /// Takes over the signals, so that an interrupted run still stops its servers.
    pub fn new(arguments: &'a Arguments, results: &'a Path) -> Result<Self> {
        let interrupted = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, interrupted.clone())?;
        }
        let (records, millis) = if arguments.quick { (100_000, 20) } else { (4_000_000, 600) };
        let data = Data { records, value_bytes: 100 };
        let run_time = Duration::from_millis(arguments.run_ms.unwrap_or(millis));
        Ok(Self { arguments, results, data, run_time, huge_pages: Cell::new(true), interrupted })
    }

    pub fn check(&self) -> Result<()> {
        ensure!(!self.interrupted.load(Ordering::Relaxed), "interrupted");
        Ok(())
    }

    /// The results of a row that is about to be measured.
    pub fn begin(&self) -> Raw {
        self.huge_pages.set(true);
        let date = humantime::format_rfc3339(SystemTime::now()).to_string();
        Raw {
            date: date.chars().take_while(|&c| c != 'T').collect(),
            machine: machine::describe(),
            versions: self.arguments.versions.lines().map(String::from).collect(),
            quick: self.arguments.quick,
            records: self.data.records,
            run_seconds: self.run_time.as_secs_f64(),
            ..Raw::default()
        }
    }

    /// In each round, has every subject do every case. A different subject starts each round.
    pub fn alternate(
        &self,
        raw: &mut Raw,
        cases: &[Case],
        subjects: &[(&str, &dyn Subject)],
    ) -> Result<()> {
        for round in 0..ROUNDS {
            for case in cases {
                for (name, subject) in subjects.iter().cycle().skip(round).take(subjects.len()) {
                    self.check()?;
                    let run = subject.measure(case).with_context(|| format!("{name}, {case:?}"))?;
                    raw.add(name, case, run);
                }
            }
        }
        Ok(())
    }
}
