//! The original's `CoreWorkload`: which operations, on which keys, with which values.

mod chooser;
mod inserts;
mod key;
mod lengths;
mod record;
mod zipf;

use std::ops::Range;

use anyhow::{Result, ensure};
pub use chooser::Chooser;
pub use inserts::Inserts;
pub use key::{Decimals, Key, Naming};
pub use record::{Records, Value};

use crate::config::{Phase, Properties};

/// The most records or operations. It keeps counts exact in an `f64`, and their sums in a `u64`.
pub const MAX_COUNT: u64 = 1_000_000_000_000_000;

/// A kind of operation, and so a section of the report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Read,
    Update,
    Insert,
    ReadModifyWrite,
    /// The check of what a read returned.
    Verify,
}

impl Kind {
    pub const ALL: [Self; 5] =
        [Self::Read, Self::Update, Self::Insert, Self::ReadModifyWrite, Self::Verify];

    pub fn name(self) -> &'static str {
        ["READ", "UPDATE", "INSERT", "READ-MODIFY-WRITE", "VERIFY"][self as usize]
    }
}

/// How often each kind of operation is chosen.
#[derive(Clone, Copy)]
pub struct Mix {
    /// Where the share of each of the first three kinds ends, out of 2^32.
    ends: [u64; 3],
}

impl Mix {
    /// The proportions are in the order of [`Kind::ALL`], and not all zero.
    fn new(proportions: [f64; 4]) -> Self {
        let sum = |kinds: usize| proportions[..kinds].iter().sum::<f64>();
        Self { ends: [1, 2, 3].map(|kinds| (sum(kinds) / sum(4) * 2f64.powi(32)) as u64) }
    }

    #[inline]
    pub fn choose(&self, random: u32) -> Kind {
        match self.ends.iter().filter(|&&end| u64::from(random) >= end).count() {
            0 => Kind::Read,
            1 => Kind::Update,
            2 => Kind::Insert,
            _ => Kind::ReadModifyWrite,
        }
    }
}

/// A workload's properties, checked.
pub struct Workload {
    pub record_count: u64,
    /// `None` is no limit.
    pub operation_count: Option<u64>,
    /// The records that a load inserts, and that most distributions choose from.
    pub range: Range<u64>,
    pub mix: Mix,
    /// The fraction of a run's operations that are inserts.
    pub insert_fraction: f64,
    /// Whether every operation is one call to the store.
    pub single_calls: bool,
    pub chooser: Chooser,
    pub naming: Naming,
    pub records: Records,
}

impl Workload {
    pub fn read(properties: &mut Properties, phase: Phase) -> Result<Self> {
        properties.parsed("workload", "core, or site.ycsb.workloads.CoreWorkload", |class| {
            let name = class.rsplit('.').next()?.to_ascii_lowercase();
            matches!(&*name, "core" | "coreworkload").then_some(())
        })?;
        for name in ["table", "fieldnameprefix"] {
            properties.unused(name, "a record is one value under its bare key");
        }
        for (name, actual) in [("readallfields", true), ("readallfieldsbyname", false)] {
            if properties.flag(name)? != actual {
                properties.unused(name, "a read always gets the whole record");
            }
        }
        for name in ["minscanlength", "maxscanlength", "scanlengthdistribution"] {
            properties.unused(name, "there are no scans");
        }

        let mut proportion = |name, default| properties.real(name, default, 1e9);
        let proportions @ [_, update, insert, read_modify_write] = [
            proportion("readproportion", 0.95)?,
            proportion("updateproportion", 0.05)?,
            proportion("insertproportion", 0.0)?,
            proportion("readmodifywriteproportion", 0.0)?,
        ];
        if proportion("scanproportion", 0.0)? > 0.0 {
            let reason = "workload E and other scans cannot run, because a hash index has no key \
                          order; use workload A, B, C, D or F";
            return Err(properties.error("scanproportion", reason));
        }
        let sum: f64 = proportions.iter().sum();
        ensure!(sum > 0.0, "readproportion and all other proportions are 0; raise one of them");

        let record_count = properties.whole("recordcount", 0, 0..=MAX_COUNT)?;
        let start = properties.whole("insertstart", 0, 0..=record_count.saturating_sub(1))?;
        let rest = record_count - start;
        let range = start..start + properties.whole("insertcount", rest, rest.min(1)..=rest)?;
        if record_count == 0 && (phase == Phase::Load || insert < sum) {
            let advice = "there are no records; name a workload (-P a) or set -p recordcount=N";
            return Err(properties.error("recordcount", advice));
        }
        let operation_count = properties.whole("operationcount", 0, 0..=MAX_COUNT)?;
        let expected_inserts = (operation_count as f64 * (insert / sum) * 2.0) as u64;
        let records = Records::read(properties)?;
        if phase == Phase::Run && insert == sum {
            properties.unused("requestdistribution", "every operation is an insert");
        }
        let reads_first = read_modify_write > 0.0 || (update > 0.0 && records.partial_updates);
        Ok(Self {
            single_calls: phase == Phase::Load || !reads_first,
            record_count,
            operation_count: (operation_count > 0).then_some(operation_count),
            mix: Mix::new(proportions),
            insert_fraction: insert / sum,
            chooser: Chooser::read(properties, &range, record_count, expected_inserts)?,
            range,
            naming: Naming::read(properties)?,
            records,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn proportions_are_normalised_and_a_zero_is_never_chosen() {
        let mix = Mix::new([0.0, 3.0, 1.0, 0.0]);
        let chosen = [0, (3 << 30) - 1, 3 << 30, u32::MAX].map(|random| mix.choose(random));
        assert_eq!(chosen, [Kind::Update, Kind::Update, Kind::Insert, Kind::Insert]);
    }
}
