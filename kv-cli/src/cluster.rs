//! The commands that manage a cluster. They talk to etcd alone.

use std::{collections::BTreeSet, io::Write, thread, time::Duration};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use membership::{
    Location, Map, NodeId, NodeInfo, Progress, Registration, Registry, Settings, Stage,
};
use serde_json::{Value, json};

use crate::{
    Status,
    arguments::{Cluster, NodeFlags},
    store::policy,
    unless_closed,
};

const POLL_PAUSE: Duration = Duration::from_millis(200);

pub fn run(node: &NodeFlags, command: &Cluster, out: &mut impl Write) -> Result<Status> {
    let location = Location::parse(&node.store.address())
        .context("name the cluster with --server etcd://HOST:PORT/NAME")??;
    let registry = &mut Registry::new(&location, &node.store.etcd, *node.store.timeout)?;
    match *command {
        Cluster::Create { replicas, serve_without_etcd, hash_tags } => {
            let settings =
                Settings { serves_without_etcd: serve_without_etcd, has_hash_tags: hash_tags };
            let verb = if registry.create_with(replicas, settings)? { "created" } else { "exists" };
            writeln!(out, "{verb}: cluster={} replicas={replicas}", location.name())?;
        }
        Cluster::Status { json } => return status(registry, json, out),
        Cluster::Drain { ref node, discard, no_wait } => {
            let id = registry.drain(node, discard)?;
            if !no_wait {
                await_drained(registry, id)?;
            }
            writeln!(out, "{}: node={id}", if no_wait { "draining" } else { "drained" })?;
        }
        Cluster::Undrain { ref node } => {
            writeln!(out, "undrained: node={}", registry.undrain(node)?)?;
        }
    }
    Ok(Status::Done)
}

/// Waits until a node holds nothing. One that restarts meanwhile is in the map under a new id, still
/// draining, and must not be taken as gone.
fn await_drained(registry: &mut Registry, id: NodeId) -> Result<()> {
    // The other nodes that were draining while this one still had its id.
    let mut others = Vec::new();
    // The ids that this one has had.
    let mut own = BTreeSet::from([id]);
    loop {
        let (_, map) = registry.map()?;
        let draining = map.nodes.iter().filter(|it| it.is_draining).map(|it| it.id);
        if map.find(id).is_some() {
            others = draining.clone().filter(|&it| it != id).collect();
        }
        own.extend(draining.filter(|it| !others.contains(it)));
        let is_own = |node: &NodeInfo| own.contains(&node.id);
        anyhow::ensure!(
            map.nodes.iter().all(|it| it.is_draining || !is_own(it)),
            "the drain was undone, so the node keeps its share"
        );
        if !map.placements.iter().flat_map(|it| &it.holders).any(|&it| is_own(map.node(it))) {
            return Ok(());
        }
        anyhow::ensure!(
            !map.is_crowded,
            "the other nodes have no room for its keys; it stays marked, so add a node, or undo it with `kv cluster undrain`"
        );
        thread::sleep(POLL_PAUSE);
    }
}

fn describe_node(map: &Map, index: u16, registrations: &[Registration]) -> Value {
    let node = map.node(index);
    let count = |test: &dyn Fn(&membership::Placement) -> bool| {
        map.placements.iter().filter(|it| test(it)).count()
    };
    let (held, joining) =
        (count(&|it| it.members().contains(&index)), count(&|it| it.joiners().contains(&index)));
    let state = match (node.is_up, node.is_draining) {
        (false, _) => "down",
        (true, true) if held == 0 => "drained",
        (true, true) => "draining",
        (true, false) if joining > 0 => "joining",
        (true, false) => "up",
    };
    let trouble = match registrations
        .iter()
        .find(|it| it.id == node.id)
        .and_then(|it| it.progress.as_ref())
    {
        Some((number, Progress::Failed(why))) if *number == map.number => Some(why.as_str()),
        Some((number, Progress::Crowded | Progress::Stuck(_))) if *number == map.number => {
            Some("a node has no room for a copy")
        }
        _ => None,
    };
    json!({
        "address": node.address, "id": node.id.to_string(), "state": state, "bytes": node.bytes,
        "heads": count(&|it| it.members().first() == Some(&index)), "holds": held, "joining": joining,
        "trouble": trouble,
    })
}

fn status(registry: &mut Registry, as_json: bool, out: &mut impl Write) -> Result<Status> {
    let ((_, map), registrations) = (registry.map()?, registry.registrations()?);
    let count = |test: &dyn Fn(&membership::Placement) -> bool| {
        map.placements.iter().filter(|it| test(it)).count()
    };
    let (lost, short) =
        (count(&|it| it.members == 0 || map.is_lost(it)), count(&|it| it.members < map.replicas));
    let moving = count(&|it| it.stage != Stage::Settled && !map.is_lost(it));
    let is_changing =
        moving > 0 || map.has_notice || map.next(&registrations, Duration::ZERO).is_some();
    let state = match () {
        () if lost > 0 => "unavailable",
        () if map.is_crowded => "crowded",
        () if short > 0 => "degraded",
        () if is_changing => "moving",
        () => "healthy",
    };
    let nodes: Vec<_> =
        (0..map.nodes.len() as u16).map(|it| describe_node(&map, it, &registrations)).collect();
    let Settings { serves_without_etcd, has_hash_tags } = registry.settings(&map)?;
    let policy = map.evicts.map(policy);
    let mut print = || {
        if as_json {
            let all = json!({
                "state": state, "map": map.number, "replicas": map.replicas, "when_full": policy, "is_changing": is_changing,
                "partitions": map.placements.len(), "unavailable": lost, "short": short, "moving": moving, "nodes": nodes,
                "serves_without_etcd": serves_without_etcd, "hash_tags": has_hash_tags,
            });
            return writeln!(out, "{all}");
        }
        writeln!(
            out,
            "{state}: replicas={} partitions={} unavailable={lost} short={short} moving={moving}{}{}",
            map.replicas,
            map.placements.len(),
            if serves_without_etcd { " serves_without_etcd=true" } else { "" },
            if has_hash_tags { " hash_tags=true" } else { "" }
        )?;
        let width = map.nodes.iter().map(|it| it.address.len()).max().unwrap_or(0).max(7);
        writeln!(
            out,
            "{:width$}  {:16}  {:8}  {:>10}  heads  holds  joining",
            "address", "id", "state", "size"
        )?;
        for (node, it) in map.nodes.iter().zip(&nodes) {
            let [heads, holds, joining] =
                ["heads", "holds", "joining"].map(|name| it[name].to_string());
            let (address, state) =
                (node.address.escape_debug().to_string(), it["state"].as_str().unwrap_or_default());
            let trouble = it["trouble"]
                .as_str()
                .map(|it| format!("  {}", it.escape_debug()))
                .unwrap_or_default();
            let size = ByteSize(node.bytes).to_string();
            writeln!(
                out,
                "{address:width$}  {}  {state:8}  {size:>10}  {heads:>5}  {holds:>5}  {joining:>7}{trouble}",
                node.id
            )?;
        }
        for it in registrations.iter().filter(|it| map.evicts == Some(!it.evicts)) {
            writeln!(
                out,
                "{} is left out: its --when-full is not the cluster's",
                it.address.escape_debug()
            )?;
        }
        Ok(())
    };
    unless_closed(print())?;
    Ok(if lost + short == 0 { Status::Done } else { Status::No })
}
