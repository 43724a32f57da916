//! Markdown tables.

use std::fmt::{self, Display};

use super::figure::{Figure, Metric};
use crate::raw::{Case, Raw};

pub struct Table(String);

impl Table {
    pub fn new<T: Display>(headings: impl IntoIterator<Item = T>) -> Self {
        let mut table = Self(String::new());
        table.row(headings);
        table.row(vec!["---"; table.0.matches('|').count() - 1]);
        table
    }

    pub fn row<T: Display>(&mut self, cells: impl IntoIterator<Item = T>) {
        cells.into_iter().for_each(|cell| self.0 += &format!("| {cell} "));
        self.0 += "|\n";
    }
}

impl Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0)
    }
}

/// The cases that any of these subjects did: by work, then by level and pipeline.
pub fn cases<'a>(raw: &'a Raw, subjects: &[&str]) -> Vec<&'a Case> {
    let mut cases: Vec<&Case> = Vec::new();
    for series in raw.series.iter().filter(|it| subjects.contains(&it.subject.as_str())) {
        if !cases.contains(&&series.case) {
            cases.push(&series.case);
        }
    }
    let first_of = |case: &Case| raw.series.iter().position(|it| it.case.work == case.work);
    cases.sort_by_key(|case| (first_of(case), case.level, case.pipeline));
    cases
}

pub fn label(Case { work, keys, pipeline, .. }: &Case) -> String {
    match keys.as_str() {
        "" => work.clone(),
        _ => format!("{work}, {pipeline} at a time, {keys}"),
    }
}

/// A column's heading, and whose figure it shows.
pub type Column<'a> = (&'a str, &'a str, Metric);

/// A column for each subject.
pub fn each<'a>(subjects: &[&'a str], metric: Metric) -> Vec<Column<'a>> {
    subjects.iter().map(|&subject| (subject, subject, metric)).collect()
}

/// A line for each case of the first column's subject.
pub fn figures(raw: &Raw, corner: &str, label: fn(&Case) -> String, columns: &[Column]) -> Table {
    let mut table = Table::new([corner].into_iter().chain(columns.iter().map(|column| column.0)));
    for case in cases(raw, &[columns[0].1]) {
        let cells = columns.iter().map(|&(_, subject, metric)| {
            Figure::of(raw, subject, case, metric).map(|it| it.to_string()).unwrap_or_default()
        });
        if cells.clone().any(|it| !it.is_empty()) {
            table.row([label(case)].into_iter().chain(cells));
        }
    }
    table
}
