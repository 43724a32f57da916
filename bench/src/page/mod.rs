//! Makes the page and its charts from the stored results, and from nothing else.

mod chart;
mod figure;
mod sections;
mod summary;
mod table;
mod targets;

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use self::table::Table;
use crate::{
    raw::{Raw, Results},
    row::Row,
};

/// Returns the page's path.
pub fn write(folder: &Path) -> Result<PathBuf> {
    let mut results = Results::new();
    for &row in Row::value_variants() {
        results.extend(Raw::load(folder, row)?.map(|raw| (row, raw)));
    }
    ensure!(!results.is_empty(), "{folder:?} has no results; run scripts/bench without --page");

    let text = include_str!("opening.md").to_owned() + "\n";
    let mut page = sections::Page { text, charts: Vec::new() };
    if results.values().any(|raw| raw.quick) {
        page.text +=
            "**Some rows come from `--quick`, a smoke test. Their figures mean little.**\n\n";
    }
    page.text += &summary::section(&results);
    results.iter().try_for_each(|(&row, raw)| page.row(row, raw))?;
    page.node_cpu(&results)?;
    page.text += &targets::section(&results);
    page.text += include_str!("method.md");
    page.text += &conditions(&results);

    let path = folder.join("README.md");
    let charts = page.charts.into_iter().map(|(name, svg)| (folder.join(name), svg));
    for (path, text) in charts.chain([(path.clone(), page.text)]) {
        fs::write(&path, text).with_context(|| format!("cannot write {path:?}"))?;
    }
    Ok(path)
}

/// Each set of conditions once, with the rows that were measured under it.
fn conditions(results: &Results) -> String {
    let mut groups = Vec::<([String; 3], Vec<String>)>::new();
    for (row, raw) in results {
        let emulated = if raw.emulated { "Emulated, with Soft-RoCE: " } else { "" };
        let (mut machine, mut runs) = (format!("{emulated}{}", raw.machine), raw.date.clone());
        // Neither pages nor time bear on a count of instructions.
        if *row != Row::Instructions {
            machine +=
                &format!("; nodes {} huge pages", if raw.huge_pages { "on" } else { "not on" });
            runs += &format!(", {} s each", raw.run_seconds);
        }
        let (key, link) =
            ([machine, runs, raw.versions.join(", ")], format!("[{row}](raw/{row}.json)"));
        match groups.iter_mut().find(|group| group.0 == key) {
            Some(group) => group.1.push(link),
            None => groups.push((key, vec![link])),
        }
    }
    let mut table = Table::new(["rows and their raw data", "machine", "runs", "versions"]);
    for (key, rows) in groups {
        table.row([rows.join(", ")].into_iter().chain(key));
    }
    format!("\n## Hardware and versions\n\n{table}")
}
