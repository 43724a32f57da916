//! The checks that a node makes of itself and the others before it enters its cluster.

use std::{net::SocketAddr, thread, time::Duration};

use kv_client::{Client, Options};
use layouts::region::Partitions;
use membership::{Map, NodeId, Registration};

const PROBE_LIMIT: Duration = Duration::from_secs(5);

fn connect(node: &Registration, options: &Options) -> Result<Client, kv_client::Error> {
    Client::connect_with(&node.address, options.clone().timeout(PROBE_LIMIT))
}

fn reach(node: &Registration, options: &Options) -> Result<(), kv_client::Error> {
    connect(node, options).map(drop)
}

/// The partitions that this node has keys of.
pub fn list(
    own: &Registration,
    map: &Map,
    options: &Options,
) -> Result<Partitions, membership::Error> {
    tracing::info!("listing the store's keys, since some partitions have no node that is up");
    let scan = |client: Client| client.scan("").map(|key| Ok(map.partition(&key?))).collect();
    connect(own, options).and_then(scan).map_err(|why| {
        membership::Error::Refused(format!("this node cannot list its own keys: {why}"))
    })
}

/// Writes wait for a node as soon as it has joined, so one that others could not use stays out.
pub fn vet(
    own: &Registration,
    peers: &[Registration],
    options: &Options,
) -> Result<(), membership::Error> {
    let refused = |why: String| membership::Error::Setting(format!("this node cannot join: {why}"));
    let is_local = |it: &Registration| {
        it.address.starts_with("localhost:")
            || it.address.parse::<SocketAddr>().is_ok_and(|it| it.ip().is_loopback())
    };
    if let Some(peer) = peers.iter().find(|it| is_local(it) != is_local(own)) {
        return Err(refused(format!(
            "only one of {} and {} is on loopback; see --advertise",
            own.address, peer.address
        )));
    }
    reach(own, options).map_err(|why| {
        refused(format!("it cannot use itself at the address that it advertises: {why}"))
    })?;
    let any = peers.iter().take(3).fold(None, |so_far, it| match so_far {
        Some(Ok(())) => so_far,
        _ => Some(reach(it, options)),
    });
    any.unwrap_or(Ok(())).map_err(|why| refused(format!("it cannot use the other nodes: {why}")))
}

/// The peers at whose addresses a node answers. All are tried at once, since a dead one is slow.
pub fn answering(peers: &[Registration], options: &Options) -> Vec<NodeId> {
    let probes = Vec::from_iter(peers.iter().cloned().filter_map(|peer| {
        let (thread, options) =
            (thread::Builder::new().name("farkv-probe".into()), options.clone());
        fabric::fork::spawn(thread, move || reach(&peer, &options).ok().map(|()| peer.id)).ok()
    }));
    probes.into_iter().filter_map(|it| it.join().ok().flatten()).collect()
}
