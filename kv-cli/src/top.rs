//! Shows a node's metrics as they change.

use std::{
    collections::BTreeMap,
    io::{self, IsTerminal, Write},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use bytesize::ByteSize;
use kv_client::{
    NodeStats,
    metrics::{Histogram, Labels, Metrics, Outcome, Series},
};

use crate::{Status, arguments::NodeFlags};

pub fn show(
    node: &NodeFlags,
    interval: Duration,
    count: Option<u64>,
    out: &mut impl Write,
) -> Result<Status> {
    let client = node.connect()?;
    let read = || anyhow::Ok((Instant::now(), client.node_stats()?, client.node_metrics()?));
    let mut before = read()?;
    for _ in 0..count.unwrap_or(u64::MAX) {
        thread::sleep(interval);
        let now = read()?;
        let seconds = (now.0 - before.0).as_secs_f64();
        write!(out, "{}", if io::stdout().is_terminal() { "\x1b[H\x1b[2J" } else { "" })?;
        store(&now.1, &before.1, &now.2, seconds, out)?;
        calls(&now.2.since(&before.2), seconds, out)?;
        out.flush()?;
        before = now;
    }
    Ok(Status::Done)
}

fn store(
    now: &NodeStats,
    before: &NodeStats,
    totals: &Metrics,
    seconds: f64,
    out: &mut impl Write,
) -> io::Result<()> {
    let rate =
        |part: fn(&NodeStats) -> u64| part(now).saturating_sub(part(before)) as f64 / seconds;
    writeln!(
        out,
        "node     {} of {} used, {} segments free, cpu {:.1}%\n\
         cleaning {:.1} segments/s, {}/s moved, {:.0} keys/s evicted\n\
         clients  {} connected; so far {} fenced, {} reconnections, {} fallbacks, {} returns\n",
        ByteSize(now.used_bytes),
        ByteSize(now.region_bytes),
        now.free_segments,
        rate(|it| it.cpu_micros) / 1e4,
        rate(|it| it.cleaned_segments),
        ByteSize(rate(|it| it.moved_bytes) as u64),
        rate(|it| it.evicted_keys),
        now.clients.saturating_sub(1),
        now.fenced_clients,
        totals.reconnections,
        totals.fallbacks,
        totals.returns,
    )
}

fn calls(news: &Metrics, seconds: f64, out: &mut impl Write) -> io::Result<()> {
    let mut rows = BTreeMap::<_, (Series, f64, f64)>::new();
    for (&Labels { operation, transport, outcome, .. }, series) in &news.series {
        let (all, misses, errors) = rows.entry((operation, transport)).or_default();
        all.add(series);
        match outcome {
            Outcome::Miss | Outcome::Rejected => *misses += series.calls as f64,
            Outcome::Failed | Outcome::InDoubt => *errors += series.calls as f64,
            _ => {}
        }
    }
    let mut line = |[operation, transport, rest @ ..]: [String; 9]| {
        writeln!(
            out,
            "{operation:<17}{transport:<5}{}",
            rest.map(|it| format!("{it:>10}")).concat()
        )
    };
    line(
        ["operation", "over", "calls/s", "missed", "errors/s", "p50", "p99", "wire p50", "own p50"]
            .map(Into::into),
    )?;
    for ((operation, transport), (all, misses, errors)) in rows {
        let time =
            |it: &Histogram, share| it.quantile(share).map_or("-".into(), |it| format!("{it:.1?}"));
        line([
            operation.name().into(),
            transport.name().into(),
            format!("{:.0}", all.calls as f64 / seconds),
            format!("{:.1}%", 100.0 * misses / all.calls.max(1) as f64),
            format!("{:.0}", errors / seconds),
            time(&all.total, 0.5),
            time(&all.total, 0.99),
            time(&all.on_wire, 0.5),
            time(&all.in_client, 0.5),
        ])?;
    }
    writeln!(out)
}
