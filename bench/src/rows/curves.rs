//! The rows that vary one thing: the offered load, the size of values, or how full the store is.

use std::cell::Cell;

use anyhow::{Context, Result};
use ycsb::Section;

use super::names::*;
use crate::{
    lab::{Data, Driver, Lab, Subject},
    raw::{Case, Raw, Run, run},
};

/// Percentages of the most that the store does.
const LOADS: [u64; 6] = [10, 25, 40, 55, 70, 85];
const VALUE_BYTES: [u64; 6] = [16, 100, 1 << 10, 8 << 10, 64 << 10, 512 << 10];
const PERCENTS_FULL: [u64; 5] = [25, 50, 70, 80, 90];

pub fn latency(lab: &Lab, raw: &mut Raw) -> Result<()> {
    raw.records = 0;
    // A smaller node has smaller segments, so that the slower transport fills several in a run.
    for (transport, data) in [("shm", lab.data.part(4)), ("tcp", lab.data.part(20))] {
        // The inserts of all the runs must leave room.
        let node = lab.shm(data, 20)?.wrapped("uniform")?.server().clone();
        let flags = format!("--transport {transport} {}", data.warm_cache());
        let client = lab.client(&node, &flags, data)?.warmed()?;
        let records = Cell::new(data.records);
        let paced = |case: &Case, target: f64| {
            let (mut run, report) = client.count(&format!(
                "{} --target {target} -p recordcount={} -p measurement.interval=intended \
                 -p hdrhistogram.percentiles=50,99,99.9",
                client.timed(case),
                records.get(),
            ))?;
            let inserts = report.sections.get("INSERT").map_or(0, |it| it.returns.values().sum());
            records.set(records.get() + inserts);
            let mut all = Section::default();
            report.sections.into_values().for_each(|section| all.merge(section));
            let percentiles = all.latency.context("no operation was timed")?.percentiles_us;
            run.extend(percentiles.into_iter().map(|(p, us)| (format!("p{p}_us"), us)));
            run.insert("records".into(), records.get() as f64);
            run.insert("offered_a_second".into(), target);
            anyhow::Ok(run)
        };
        let case = Case::new("growth", "uniform", 32);
        // The first run at full speed starts the cleaner, which the second then keeps busy.
        paced(&case, 0.0)?;
        let peak = paced(&case, 0.0).map(|run| run["operations"] / run["seconds"])?;
        let at_level = |case: &Case| paced(case, (peak * case.level as f64 / 100.0).ceil());
        lab.alternate(raw, &LOADS.map(|load| case.at(load)), &[(transport, &at_level)])?;
    }
    Ok(())
}

pub fn sizes(lab: &Lab, raw: &mut Raw) -> Result<()> {
    // Each size has about the same bytes in all, and enough that the largest fits in a segment.
    let quarter = lab.data.part(4);
    let bytes = quarter.node_bytes(100).max(if lab.arguments.quick { 0 } else { 1 << 28 });
    raw.records = 0;
    for value_bytes in VALUE_BYTES {
        let record_bytes = u64::from(Data { records: 1, value_bytes }.record_bytes());
        let data = Data { records: (bytes / record_bytes).max(512), value_bytes };
        let farkv = lab.shm(data, 50)?.wrapped("uniform")?;
        let dashmap = lab.embedded("dashmap", data)?;
        let cases = ["GET", "PUT"].map(|work| Case::new(work, "uniform", 32).at(value_bytes));
        lab.alternate(raw, &cases, &[(FARKV, &farkv), (DASHMAP, &dashmap)])?;
        note_fullness(raw, &cases[0], &farkv)?;
    }
    Ok(())
}

pub fn fullness(lab: &Lab, raw: &mut Raw) -> Result<()> {
    let data = lab.data.part(4);
    raw.records = data.records;
    let (mut cases, mut stores) = (Vec::new(), Vec::new());
    for keys in KEYS {
        for percent in PERCENTS_FULL {
            let (case, store) = (Case::new("PUT", keys, 32).at(percent), lab.shm(data, percent)?);
            note_fullness(raw, &case, &store)?;
            cases.push(case);
            stores.push(store.wrapped(keys)?);
        }
    }
    let on_its_store = |case: &Case| -> Result<Run> {
        let store = cases.iter().zip(&stores).find(|(it, _)| *it == case);
        store.expect("each case has a store").1.measure(case)
    };
    lab.alternate(raw, &cases, &[(FARKV, &on_its_store)])
}

/// Records how much of a client's node its live records and index take.
pub fn note_fullness(raw: &mut Raw, case: &Case, client: &Driver) -> Result<()> {
    let node = client.server();
    let figures = [
        ("records", client.data.records as f64),
        ("live_bytes", node.live_bytes()?),
        ("region_bytes", node.node_stats()?.region_bytes as f64),
    ];
    raw.add(FULLNESS, case, run(figures));
    Ok(())
}
