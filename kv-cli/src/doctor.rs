//! Finds out whether a host and a node are fit for use.

use std::{fs, io::Write, path::Path, time::Instant};

use anyhow::Result;
use bytesize::ByteSize;
use fabric::{Finding, Verdict};
use kv_client::{Client, Error, Transport};

use crate::{Status, arguments::NodeFlags, unless_closed};

/// What the lanes of a client may pin.
const CLIENT_BYTES: u64 = 8 << 20;
const READS: usize = 101;

pub fn examine(
    node: &NodeFlags,
    size: Option<ByteSize>,
    region: Option<&Path>,
    out: &mut impl Write,
) -> Result<Status> {
    let existing =
        region.and_then(|it| fs::metadata(it).ok()).map(|it| it.len()).filter(|&it| it > 0);
    let usual = if node.server.is_some() { CLIENT_BYTES } else { kv_server::Config::DEFAULT_SIZE };
    let settings = node.rdma.settings();
    let mut findings =
        fabric::diagnose(&settings, size.map(|it| it.0).or(existing).unwrap_or(usual), region);
    let lacks_rdma = findings.iter().any(|it| it.verdict == Verdict::Absent);
    if node.server.is_some() {
        findings.extend(try_node(node, lacks_rdma));
    }
    // A host with no RDMA at all is sound, unless that is what was asked for.
    let least_fault =
        if node.transport == Some(Transport::Rdma) { Verdict::Absent } else { Verdict::Broken };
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

fn try_node(node: &NodeFlags, lacks_rdma: bool) -> Vec<Finding> {
    let served = match (node.transport, node.connect()) {
        (Some(only), _) => vec![only],
        (None, Ok(client)) => client.node_transports(),
        (None, Err(error)) => {
            let is_away = matches!(error.downcast_ref(), Some(Error::NotApplied(_)));
            let advice = if is_away {
                "; check that kv-server runs there, its --listen, and any firewall"
            } else {
                ""
            };
            return vec![Finding::new(Verdict::Broken, "node", format_args!("{error}{advice}"))];
        }
    };
    let try_one = |transport: Transport| match time_a_read(node, transport) {
        Ok(text) => Finding::new(Verdict::Fine, transport.name(), text),
        Err(error) => {
            let is_elsewhere =
                transport == Transport::Shm || transport == Transport::Rdma && lacks_rdma;
            let verdict = if is_elsewhere && node.transport.is_none() {
                Verdict::Slow
            } else {
                Verdict::Broken
            };
            Finding::new(verdict, transport.name(), error)
        }
    };
    served.into_iter().map(try_one).collect()
}

/// Looking up an absent key is one round trip of READs.
fn time_a_read(node: &NodeFlags, transport: Transport) -> Result<String, Error> {
    let client = Client::connect_with(node.address(), node.options().transport(transport))?;
    let once = |_| {
        let began = Instant::now();
        client.contains("\0kv doctor").map(|_| began.elapsed())
    };
    let mut times = (0..READS).map(once).collect::<Result<Vec<_>, _>>()?;
    times.sort_unstable();
    Ok(format!("a READ takes {:.1?}, the median of {READS}", times[READS / 2]))
}
