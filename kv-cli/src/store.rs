//! The commands on the whole store.

use std::{io::Write, time::Duration};

use anyhow::Result;
use bytesize::ByteSize;
use kv_client::{CheckReport, Error, Stats};

use crate::{
    Status,
    arguments::{NodeFlags, Scan},
    complain,
    escape::Escaped,
    unless_closed,
};

/// The value of a node's `--when-full`.
pub fn policy(evicts: bool) -> &'static str {
    if evicts { "evict" } else { "refuse" }
}

pub fn scan(node: &NodeFlags, scan: &Scan, out: &mut impl Write) -> Result<Status> {
    let (prefix, mut status) = (scan.prefix()?, Status::Done);
    let mut leave_out = |why: String| {
        complain(format_args!("a key is left out: {why}"));
        status = Status::Failed;
    };
    for key in node.connect()?.scan(prefix) {
        match key {
            Ok(key) if !scan.null => writeln!(out, "{}", Escaped(&key))?,
            // It would pass for two keys.
            Ok(key) if key.contains(&0) => {
                leave_out(format!("{} holds a NUL; scan without --null", Escaped(&key)));
            }
            Ok(mut key) => {
                key.push(0);
                out.write_all(&key)?;
            }
            Err(error @ Error::Corrupt(_)) => leave_out(error.to_string()),
            Err(error) => return Err(error.into()),
        }
    }
    Ok(status)
}

pub fn check(node: &NodeFlags, out: &mut impl Write) -> Result<Status> {
    let CheckReport { keys, faults, damage, unfinished, .. } = node.connect()?.check()?;
    let mut print = || {
        damage.iter().try_for_each(|damage| writeln!(out, "{damage}"))?;
        if faults > damage.len() as u64 {
            writeln!(out, "and {} more", faults - damage.len() as u64)?;
        }
        let verdict = if faults == 0 { "sound" } else { "damaged" };
        let replicas = unfinished.map(|it| format!(" unfinished={it}")).unwrap_or_default();
        writeln!(out, "{verdict}: keys={keys} faults={faults}{replicas}")
    };
    unless_closed(print())?;
    Ok(if faults == 0 { Status::Done } else { Status::No })
}

pub fn stats(node: &NodeFlags, json: bool, out: &mut impl Write) -> Result<Status> {
    let mut stats = node.connect()?.stats()?;
    // Whoever asks means the others.
    stats.node.clients = stats.node.clients.saturating_sub(1);
    if json {
        writeln!(out, "{}", serde_json::to_string(&stats)?)?;
    } else {
        table(&stats).iter().try_for_each(|(name, text)| writeln!(out, "{name:<10}{text}"))?;
    }
    Ok(Status::Done)
}

fn table(stats: &Stats) -> [(&'static str, String); 15] {
    let node = &stats.node;
    let share = |bytes: u64| {
        format!("{} ({:.1}%)", ByteSize(bytes), 100.0 * bytes as f64 / node.region_bytes as f64)
    };
    let (segment, moved) = (ByteSize(node.segment_bytes), ByteSize(node.moved_bytes));
    let size = format!("{}, {} segments of {segment}", ByteSize(node.region_bytes), node.segments);
    let segments = format!(
        "{} free, {} open, {} being cleaned, {} retired, {} lost",
        node.free_segments,
        node.open_segments,
        node.cleaning_segments,
        node.retired_segments,
        node.lost_segments
    );
    let hit_rate = stats.hit_rate.map_or("no gets yet".to_owned(), |rate| {
        format!("{:.1}% ({} hits, {} misses)", 100.0 * rate, stats.hits, stats.misses)
    });
    let formats = stats.formats.iter().map(u32::to_string);
    let uptime = stats.uptime_seconds.map(|it| Duration::from_secs(it as u64));
    let or_unknown =
        |text: Option<String>| text.unwrap_or("unknown: a node is too old to say".into());
    [
        ("keys", stats.keys.to_string()),
        ("size", size),
        ("live", share(stats.live_bytes)),
        ("dead", share(stats.dead_bytes)),
        ("free", share(stats.free_bytes)),
        ("index", format!("{}, load {:.1}%", share(stats.index_bytes), 100.0 * stats.index_load)),
        ("segments", segments),
        ("clients", format!("{} connected, {} fenced so far", node.clients, node.fenced_clients)),
        (
            "cleaning",
            format!(
                "{} segments cleaned, {moved} moved, {} keys evicted",
                node.cleaned_segments, node.evicted_keys
            ),
        ),
        ("node cpu", format!("{:.3} s", node.cpu_micros as f64 / 1e6)),
        ("hit rate", hit_rate),
        ("policy", format!("{} when full", policy(stats.evicts))),
        ("format", or_unknown(formats.reduce(|all, next| format!("{all}, {next}")))),
        ("uptime", or_unknown(uptime.map(|it| humantime::format_duration(it).to_string()))),
        (
            "version",
            or_unknown(stats.version.as_ref().map(|it| Escaped(it.as_bytes()).to_string())),
        ),
    ]
}

pub fn transport(node: &NodeFlags, out: &mut impl Write) -> Result<Status> {
    let client = node.connect()?;
    writeln!(out, "{}\n{}", client.transport(), client.transport_reason())?;
    Ok(Status::Done)
}
