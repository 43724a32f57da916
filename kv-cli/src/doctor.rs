//! Finds out whether a host and a node are fit for use.

use std::{env::consts, fs, io::Write, path::Path};

use anyhow::{Result, anyhow};
use bytesize::ByteSize;
use fabric::{Finding, Verdict};
use kv_client::{Client, Error, Options, Transport};

use crate::{Status, arguments::NodeFlags, unless_closed};

/// What the lanes of a client may pin.
const CLIENT_BYTES: u64 = 8 << 20;

pub fn examine(
    node: &NodeFlags,
    size: Option<ByteSize>,
    region: Option<&Path>,
    out: &mut impl Write,
) -> Result<Status> {
    let existing =
        region.and_then(|it| fs::metadata(it).ok()).map(|it| it.len()).filter(|&it| it > 0);
    let usual = if node.store.named_address().is_some() {
        CLIENT_BYTES
    } else {
        kv_server::Config::DEFAULT_SIZE
    };
    let settings = node.store.rdma.settings();
    let bytes = size.map(|it| it.0).or(existing).unwrap_or(usual);
    let mut findings = vec![versions()];
    findings.extend(fabric::diagnose(&settings, bytes, region));
    let lacks_rdma = findings.iter().any(|it| it.verdict == Verdict::Absent);
    if node.store.named_address().is_some() {
        findings.extend(try_node(node, lacks_rdma));
    }
    // A host with no RDMA at all is sound, unless that is what was asked for.
    let least_fault = if node.store.transport == Some(Transport::Rdma) {
        Verdict::Absent
    } else {
        Verdict::Broken
    };
    unless_closed(findings.iter().try_for_each(|Finding { verdict, subject, text }| {
        let word = if *verdict >= least_fault {
            "FAIL"
        } else if *verdict == Verdict::Fine {
            "ok"
        } else {
            "warn"
        };
        writeln!(out, "{word:<5}{subject:<12}{text}")
    }))?;
    Ok(if findings.iter().any(|it| it.verdict >= least_fault) { Status::No } else { Status::Done })
}

fn versions() -> Finding {
    let (own, system) = (env!("CARGO_PKG_VERSION"), [consts::OS, consts::ARCH].join(" "));
    let release = fs::read_to_string("/proc/sys/kernel/osrelease");
    let kernel = release.map(|it| format!(", kernel {}", it.trim())).unwrap_or_default();
    Finding::new(Verdict::Fine, "version", format_args!("kv {own} on {system}{kernel}"))
}

fn try_node(node: &NodeFlags, lacks_rdma: bool) -> Vec<Finding> {
    // The node is described even if the transport that was named is what fails.
    let client = node.connect().or_else(|error| match node.store.transport {
        Some(_) => Client::connect_with(node.store.address(), node.options().transport(None))
            .or(Err(error)),
        None => Err(error),
    });
    let (mut findings, served) = match (client, node.store.transport) {
        (Ok(client), Some(only)) => (vec![describe(&client)], vec![only]),
        (Ok(client), None) => (vec![describe(&client), choice(&client)], client.node_transports()),
        (Err(error), _) => {
            let is_away = matches!(error.downcast_ref(), Some(Error::NotApplied(_)));
            let advice = if is_away {
                "; check that kv-server runs there, its --listen, and any firewall"
            } else {
                ""
            };
            return vec![Finding::new(Verdict::Broken, "node", format_args!("{error}{advice}"))];
        }
    };
    for transport in served {
        let mut paths = try_paths(node, transport);
        // Another host cannot have `shm`, and a host may have cards on several fabrics.
        let is_elsewhere =
            transport == Transport::Shm || transport == Transport::Rdma && lacks_rdma;
        if is_elsewhere && node.store.transport.is_none()
            || paths.iter().any(|it| it.verdict == Verdict::Fine)
        {
            paths.iter_mut().for_each(|it| it.verdict = it.verdict.min(Verdict::Slow));
        }
        findings.extend(paths);
    }
    findings
}

fn describe(client: &Client) -> Finding {
    let served = Vec::from_iter(client.node_transports().iter().map(|it| it.name())).join(",");
    match client.node_version() {
        Ok(version) => {
            let version = version.as_deref().unwrap_or("too old to say");
            Finding::new(Verdict::Fine, "node", format_args!("version {version}, serving {served}"))
        }
        Err(error) => Finding::new(Verdict::Slow, "node", format_args!("no version: {error}")),
    }
}

/// What a client that names no transport takes, and why.
fn choice(client: &Client) -> Finding {
    let (chosen, reason) = (client.transport(), client.transport_reason());
    let is_best = client.node_transports().first() == Some(&chosen);
    let verdict = if is_best { Verdict::Fine } else { Verdict::Slow };
    Finding::new(verdict, "auto", format_args!("takes {chosen}: {reason}"))
}

/// Measures a transport: `rdma` over each card in turn, so that no two share the node's link.
fn try_paths(node: &NodeFlags, transport: Transport) -> Vec<Finding> {
    let options = node.options().transport(transport);
    let try_one = |options, over: &str| match measure(&node.store.address(), options) {
        Ok(text) => Finding::new(Verdict::Fine, transport.name(), format_args!("{text}{over}")),
        Err(why) => Finding::new(Verdict::Broken, transport.name(), format_args!("{why}{over}")),
    };
    let cards = match transport {
        Transport::Rdma => fabric::rdma_devices(&node.store.rdma.settings()),
        _ => Vec::new(),
    };
    if cards.is_empty() {
        return vec![try_one(options, "")];
    }
    let try_card = |card: &String| {
        // Only Soft-RoCE names the network interface that it runs on.
        let is_emulated = Path::new("/sys/class/infiniband").join(card).join("parent").exists();
        let mark = if is_emulated { ", emulated" } else { "" };
        try_one(options.clone().rdma_device(card), &format!(" (over {card}{mark})"))
    };
    cards.iter().map(try_card).collect()
}

fn measure(address: &str, options: Options) -> Result<String> {
    let client = Client::connect_with(address, options)?;
    let (median, count) = client.measure_latency()?;
    let latency = format!("a READ takes {median:.1?}, the median of {count}");
    let rate = client
        .measure_bandwidth()
        .map_err(|why| anyhow!("{latency}, but large READs fail: {why}"))?;
    let (scale, unit) = if rate < 1.25e8 { (8e-6, "Mb/s") } else { (8e-9, "Gb/s") };
    Ok(format!("{latency}; large READs move {:.1} {unit}", rate * scale))
}
