//! The stored results: for each row, a JSON file with what every run counted.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::row::Row;

/// The stored results of each row that has any.
pub type Results = BTreeMap<Row, Raw>;

/// What one run counted, by name. A name ends with its unit, unless it is a count.
pub type Run = BTreeMap<String, f64>;

pub fn run<const N: usize>(figures: [(&str, f64); N]) -> Run {
    figures.into_iter().map(|(name, figure)| (name.to_owned(), figure)).collect()
}

/// Some work, whoever does it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Case {
    pub work: String,
    /// Their distribution, if the case has one.
    pub keys: String,
    /// Calls at a time.
    pub pipeline: u16,
    /// The place on a chart's horizontal axis, if the case has one.
    pub level: u64,
}

impl Case {
    pub fn new(work: &str, keys: &str, pipeline: u16) -> Self {
        Self { work: work.into(), keys: keys.into(), pipeline, level: 0 }
    }

    /// Every combination.
    pub fn all(works: &[&str], keys: &[&str], pipelines: &[u16]) -> Vec<Self> {
        let mut cases = Vec::new();
        for work in works {
            for &pipeline in pipelines {
                cases.extend(keys.iter().map(|keys| Self::new(work, keys, pipeline)));
            }
        }
        cases
    }

    pub fn at(&self, level: u64) -> Self {
        Self { level, ..self.clone() }
    }

    pub fn doing(&self, work: &str) -> Self {
        Self { work: work.into(), ..self.clone() }
    }
}

/// The runs of one subject on one case, in the order of their rounds.
#[derive(Debug, Serialize, Deserialize)]
pub struct Series {
    pub subject: String,
    #[serde(flatten)]
    pub case: Case,
    pub runs: Vec<Run>,
}

/// The results of a row, and the conditions that they were measured under.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Raw {
    pub date: String,
    pub machine: String,
    pub versions: Vec<String>,
    pub quick: bool,
    /// Whether the RDMA device was Soft-RoCE.
    pub emulated: bool,
    /// Whether every node's region was on huge pages.
    pub huge_pages: bool,
    /// Zero where it varies within the row.
    pub records: u64,
    pub run_seconds: f64,
    pub series: Vec<Series>,
}

impl Raw {
    pub fn add(&mut self, subject: &str, case: &Case, run: Run) {
        match self.series.iter_mut().find(|it| it.subject == subject && it.case == *case) {
            Some(series) => series.runs.push(run),
            None => self.series.push(Series {
                subject: subject.into(),
                case: case.clone(),
                runs: vec![run],
            }),
        }
    }

    pub fn save(&self, results: &Path, row: Row) -> Result<()> {
        let path = path(results, row);
        fs::create_dir_all(results.join("raw"))?;
        // A line for each series.
        let text = serde_json::to_string(self)?.replace(r#"{"subject""#, "\n{\"subject\"") + "\n";
        fs::write(&path, text).with_context(|| format!("cannot write {path:?}"))
    }

    /// A row that was never measured has none.
    pub fn load(results: &Path, row: Row) -> Result<Option<Self>> {
        let path = path(results, row);
        let parsed = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            read => read.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)),
        };
        parsed.with_context(|| format!("cannot read {path:?}; remake it with --only {row}"))
    }
}

fn path(results: &Path, row: Row) -> PathBuf {
    results.join(format!("raw/{row}.json"))
}
