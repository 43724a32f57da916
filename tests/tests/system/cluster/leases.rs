//! Clients learn maps and leases from the nodes.

use std::{net::Ipv4Addr, thread, time::Duration};

use anyhow::Result;
use fabric::{Deadline, control};
use farkv_tests::{
    data,
    harness::{Cluster, Etcd, Node, PATIENCE, eventually, programs},
    scenarios::EtcdLoad,
};
use kv_client::Transport;
use layouts::control::{MapNews, MapQuery, Opening, encode_frame, take_frame};
use membership::Map;
use rustix::process::Signal;

use super::{registry, short_lease};
use crate::{Ended, scaled};

mod outside {
    use super::*;

    over!([tcp, rdma]:
        clients_leave_etcd_alone_when_idle_in_use_and_in_a_failover,
        a_cache_that_was_made_so_serves_without_etcd,
    );
    over!([tcp]:
        a_client_without_etcd_gets_past_a_frozen_node,
        an_idle_client_asks_nothing_and_wakes_to_the_current_map,
        a_node_helps_only_its_own_cluster_and_drops_a_client_that_floods_it,
    );
}

fn clients_leave_etcd_alone_when_idle_in_use_and_in_a_failover(transport: Transport) -> Result<()> {
    EtcdLoad {
        clients: vec![scaled(transport, 8, 2)],
        think: Duration::from_millis(scaled(transport, 20, 200)).into(),
        rest: Duration::ZERO.into(),
        window: Duration::from_secs(1).into(),
        lease: (PATIENCE / 15).into(),
        gently: true,
        // A busy machine can keep every node from answering in time. Polling made 4 to 25.
        most: 1.5,
    }
    .run(transport)
}

fn evicting(cluster: Cluster) -> Cluster {
    Cluster { flags: ["--when-full", "evict"].map(str::to_owned).into(), ..cluster }
}

fn a_cache_that_was_made_so_serves_without_etcd(transport: Transport) -> Result<()> {
    let flags = ["--replicas", "1", "--serve-without-etcd"];
    let cluster = Cluster::create_with(Etcd::start()?, transport, &flags, PATIENCE)?;
    if transport == Transport::Tcp {
        let create = |flags| Ended::of(cluster.target.kv().args(["cluster", "create"]).args(flags));
        assert!(create(&flags[..]).text().starts_with("exists"));
        create(&flags[..2]).failed_with("there already, with --serve-without-etcd");
        Ended::of(programs::kv_server().args(cluster.node_flags("127.0.0.1:0")))
            .failed_with("--when-full evict");
    }
    let mut cluster = evicting(cluster).grown(scaled(transport, 2, 1))?;
    assert_eq!(cluster.status()?["serves_without_etcd"], true);
    let client = cluster.target.client()?;
    // First etcd hangs, and then it refuses connections.
    for (signal, bytes) in [(Signal::STOP, 10), (Signal::KILL, 20)] {
        cluster.etcd.members[0].signal(signal)?;
        thread::sleep(Map::LEASE * 5 / 4);
        data::put(&client, 0..20, data::sized(bytes))?;
        data::verify(&client, 0..20, data::sized(bytes))?;
    }
    Ok(())
}

fn a_client_without_etcd_gets_past_a_frozen_node(transport: Transport) -> Result<()> {
    let mut etcd = Etcd::with(Ipv4Addr::LOCALHOST.into(), 3, &[], &[])?;
    let for_clients = Cluster::target_at(etcd.endpoint(2), transport);
    etcd.endpoints = [etcd.endpoint(0), etcd.endpoint(1)].join(",");
    let mut cluster =
        evicting(Cluster::create(etcd, transport, 2, short_lease(transport))?).grown(3)?;
    // Some of them are all but sure to follow the node that freezes.
    let clients = (0..12).map(|_| for_clients.client()).collect::<Result<Vec<_>>>()?;
    cluster.etcd.members[2].kill()?;
    data::put(&clients[0], 0..20, data::sized(10))?;
    cluster.nodes[0].process.stop()?;
    data::put(&clients[0], 20..40, data::sized(10))?;
    clients.iter().try_for_each(|it| data::verify(it, 20..40, data::sized(10)).map(drop))
}

fn an_idle_client_asks_nothing_and_wakes_to_the_current_map(transport: Transport) -> Result<()> {
    let cluster = evicting(Cluster::create(Etcd::start()?, transport, 1, PATIENCE)?);
    // With leases this short, a client is idle after 1.6 s.
    let mut registry = registry(&cluster.etcd.endpoints)?;
    let (revision, map) = registry.map()?;
    assert!(registry.publish(revision, &Map { lease_micros: 100_000, ..map })?);
    let mut cluster = cluster.grown(1)?;
    let (reader, counter) = (cluster.target.client()?, cluster.target.client()?);
    data::put(&reader, 0..50, data::sized(10))?;
    // A client that follows has the node read the map, so neither client does, and no node polls.
    eventually("nobody reads etcd", || {
        let reads = || Etcd::requests(&cluster.etcd.endpoints, Some("Range"));
        let before = reads()?;
        thread::sleep(Duration::from_millis(500));
        Ok(reads()? == before)
    })?;

    // Every node that they know is replaced.
    cluster.add(&[])?;
    cluster.settle()?;
    cluster.drain(0)?.process.kill()?;
    cluster.settle()?;
    assert_eq!(counter.stats()?.keys, 50);
    data::verify(&reader, 0..50, data::sized(10)).map(drop)
}

fn a_node_helps_only_its_own_cluster_and_drops_a_client_that_floods_it(
    transport: Transport,
) -> Result<()> {
    let cluster = super::steady(transport, 1, 1)?;
    let deadline = &mut Deadline::after(PATIENCE);
    let open = |node: &Node| {
        let peer = node.target.address.parse::<std::net::SocketAddr>()?.into();
        anyhow::Ok(control::open::<()>(&peer, &Opening::Maps, &mut Deadline::after(PATIENCE))?.0)
    };
    let refusal = open(&Node::start(transport, 16 << 20)?).unwrap_err().to_string();
    assert!(refusal.contains("in no cluster"), "{refusal}");

    let (stream, map) = (open(&cluster.nodes[0])?, registry(&cluster.etcd.endpoints)?.map()?.1);
    let mut ask = |query: MapQuery| {
        let (mut bytes, mut scratch) = (Vec::new(), [0; 4096]);
        encode_frame(&query, &mut bytes);
        stream.send_all(&std::mem::take(&mut bytes), deadline)?;
        loop {
            let count = stream.receive_some(&mut scratch, deadline)?;
            bytes.extend(&scratch[..count]);
            if let Some(news) = take_frame::<MapNews>(&mut bytes, usize::MAX)? {
                return anyhow::Ok(news);
            }
        }
    };
    let older = Map { number: map.number - 1, ..map.clone() };
    let update = older.update(&ask(older.query())?, Duration::ZERO);
    assert!(update.and_then(|it| it.map).as_ref() == Some(&map));
    assert_eq!(ask(MapQuery { seed: !map.seed, number: 0 })?, MapNews::default());
    assert_eq!(ask(MapQuery { number: u64::MAX, ..map.query() })?, MapNews::default());

    stream.send_all(&[0xff; 1000], deadline)?;
    let end = stream.receive_some(&mut [0], deadline).unwrap_err();
    assert_ne!(end.kind(), std::io::ErrorKind::TimedOut);
    data::put(&cluster.target.client()?, 0..1, data::sized(10)).map(drop)
}
