//! A cluster offers the calls of one node.

use std::{io::Cursor, ops::ControlFlow, thread, time::Duration};

use anyhow::Result;
use farkv_tests::{
    data,
    harness::{Cluster, Etcd, Node, PATIENCE, eventually, programs},
};
use kv_client::{AsyncClient, Call, Client, Error, Replies, Transport};

use super::steady;
use crate::{Ended, MIB, api, large, scaled, value_of};

mod outside {
    use super::*;

    over!([tcp, rdma]: every_call_works_on_three_replicas);
    over!([tcp]:
        large_values_move_together_and_a_deadline_bounds_them_all,
        keys_with_one_hash_tag_are_lost_or_kept_together,
        a_scan_gives_each_key_once_while_nodes_come_and_go,
        a_full_cluster_refuses_keeps_all_and_goes_on_after_deletes,
        the_fullest_of_eight_nodes_is_within_15_percent_of_the_mean,
    );
}

/// One cluster serves them all, since a guest is slow to start one.
fn every_call_works_on_three_replicas(transport: Transport) -> Result<()> {
    let cluster = steady(transport, 3, 3)?;
    let target = &cluster.target;
    api::keys_and_values_are_any_bytes(target)?;
    api::a_miss_is_a_value_and_a_deleted_key_can_return(target)?;
    api::conditional_writes_apply_only_when_their_condition_holds(target)?;
    api::increment_works_on_decimal_text(target)?;
    api::a_batch_has_a_result_for_each_call(target)?;
    api::random_batches_on_few_keys_match_a_map_that_is_changed_in_order(target)?;
    let (_, _, client) = api::Venue::open(target)?;
    assert_eq!(client.transport(), transport);
    round_trips_are_one_for_a_get_and_two_for_a_put(&client)?;
    large_values_and_expiry_work(&client)?;
    if transport != Transport::Rdma {
        large::ranges::ranges_are_slices(&client)?;
    }
    threads_and_tasks_lose_no_increment(&client)?;

    let mut snapshot = Vec::new();
    let keys = client.dump(&mut snapshot, |_| ControlFlow::Continue(()))?.keys;
    assert_eq!((client.stats()?.keys, client.check()?.keys), (keys, keys));
    api::Venue::open(target)?;
    assert_eq!(client.restore(Cursor::new(snapshot))?.keys, keys);
    assert!(client.metadata("lasting")?.unwrap().ttl().is_some());
    data::verify(&client, 0..32, data::sized(100))?;
    Ended::of(target.kv().arg("check"))
        .is(0, format!("sound: keys={keys} faults=0 unfinished=0\n"));

    let alone = cluster.nodes[0].target.client()?;
    assert!(alone.contains("lasting")? && matches!(alone.put("key", ""), Err(Error::Denied(_))));
    let workload =
        ["-P", "f", "-p", "recordcount=50", "-p", "operationcount=200", "-p", "dataintegrity=true"];
    ["load", "run"]
        .into_iter()
        .try_for_each(|it| programs::output_of(target.ycsb(it).args(workload)).map(drop))
}

fn round_trips_are_one_for_a_get_and_two_for_a_put(client: &Client) -> Result<()> {
    let value = data::sized(100);
    (0..2).try_for_each(|_| data::put(client, 0..32, value).map(drop))?;
    let (get, put) = (data::verify(client, 0..32, value)?, data::put(client, 0..32, value)?);
    // The cleaner may have moved a few.
    assert!(
        (32..40).contains(&get.round_trips) && (64..90).contains(&put.round_trips),
        "{get:?} {put:?}"
    );
    Ok(())
}

fn large_values_and_expiry_work(client: &Client) -> Result<()> {
    let value = data::value(1, 1, 300_000);
    let (mut from, mut into) =
        (client.register(value.clone())?, client.register(vec![0; 400_000])?);
    let version = client.put("large", &*from)?;
    let (front, back) = into.split_at_mut(150_000);
    assert_eq!(client.get_into_slices("large", &mut [front, back])?, Some((value.len(), version)));
    assert!(into[..value.len()] == value && value_of(client, "large")? == Some(value));
    let (calls, mut replies) =
        ([0, 0, 1].map(|at| Call::get_into(b"large", at..at + 1)), Replies::default());
    client.batch_into(&calls, &mut [&mut from, &mut [0; 9]], &mut replies);
    assert!(replies.get(0).is_ok() && replies.get(1).is_ok());
    assert!(client.touch("large")? && !client.touch("absent")?);
    assert!(client.get_range("large", 70_000..70_009)?.unwrap().value == from[70_000..70_009]);
    assert_eq!(replies.get(2), Err(&Error::BufferTooSmall { needed: 300_000, capacity: 9 }));

    client.with_ttl(Duration::from_secs(3600)).put("lasting", "value")?;
    assert!(client.expire("large", Duration::from_secs(3600))?);
    assert_eq!(
        client.metadata("large")?.map(|it| (it.version(), it.ttl().is_some())),
        Some((version, true))
    );
    assert!(client.expire("large", Duration::from_millis(1))?);
    eventually("it has expired", || Ok(!client.contains("large")?))?;
    eventually("its segments are back", || Ok(client.node_stats()?.large_bytes == 0))
}

/// Each step of the large value would be in time, and no machine moves all of it in time.
fn large_values_move_together_and_a_deadline_bounds_them_all(transport: Transport) -> Result<()> {
    let cluster = Cluster::create(Etcd::start()?, transport, 2, PATIENCE)?;
    let cluster = Cluster { node_bytes: 256 * MIB, ..cluster }.grown(2)?;
    let client = cluster.target.client()?;
    // New keys of one window would vie for the empty slots of so small an index.
    data::put(&client, 0..32, data::sized(1))?;
    large::batches::move_together(&client)?;
    let mut memory = client.register(vec![7; 128 * MIB as usize])?;
    client.put("large", &memory)?;
    memory.fill(0);
    let found =
        client.with_timeout(Duration::from_millis(5)).get_into_slices("large", &mut [&mut memory]);
    assert!(matches!(found, Err(Error::NotApplied(_))) && memory.last() == Some(&0), "{found:?}");
    assert!(client.get_into_slices("large", &mut [&mut memory])?.is_some() && !memory.contains(&0));
    Ok(())
}

fn keys_with_one_hash_tag_are_lost_or_kept_together(transport: Transport) -> Result<()> {
    let flags = ["--replicas", "1", "--hash-tags"];
    let cluster = Cluster::create_with(Etcd::start()?, transport, &flags, PATIENCE)?;
    let flags = ["--when-full", "evict"].map(String::from).into();
    let mut cluster = Cluster { flags, ..cluster }.grown(3)?;
    assert_eq!(cluster.status()?["hash_tags"], true);
    Ended::of(cluster.target.kv().args(["cluster", "create", "--replicas", "1"]))
        .failed_with("there already, with --hash-tags");
    let (client, key) = (cluster.target.client()?, |chat, block| format!("kv:{{{chat}}}:{block}"));
    (0..64 * 8).try_for_each(|it| client.put(key(it / 8, it % 8), "block").map(drop))?;
    let mut lost = cluster.nodes.remove(0);
    lost.process.signal(rustix::process::Signal::TERM)?;
    lost.process.finish()?;
    cluster.settle()?;
    let kept = |chat| (0..8).filter(|&it| client.contains(key(chat, it)).unwrap()).count();
    assert_eq!(std::collections::BTreeSet::from_iter((0..64).map(kept)), [0, 8].into());
    Ok(())
}

fn threads_and_tasks_lose_no_increment(client: &Client) -> Result<()> {
    let rounds = scaled(client.transport(), 100, 10);
    thread::scope(|scope| {
        (0..3).for_each(|_| {
            _ = scope.spawn(|| (0..rounds).for_each(|_| _ = client.increment("count", 1).unwrap()))
        });
    });
    let tasks = AsyncClient::from(client.clone());
    assert_eq!(
        tokio::runtime::Runtime::new()?.block_on(tasks.increment("count", 1))?,
        3 * rounds + 1
    );
    Ok(())
}

fn a_scan_gives_each_key_once_while_nodes_come_and_go(transport: Transport) -> Result<()> {
    let mut cluster = steady(transport, 2, 2)?;
    let client = cluster.target.client()?;
    data::put(&client, 0..6000, data::sized(10))?;
    let mut scan = client.scan("key:");
    let mut keys = scan.by_ref().take(1000).collect::<Result<Vec<_>, _>>()?;
    cluster = cluster.grown(1)?;
    keys.extend(scan.by_ref().take(2000).collect::<Result<Vec<_>, _>>()?);
    drop(cluster.drain(0)?);
    keys.extend(scan.collect::<Result<Vec<_>, _>>()?);
    keys.sort();
    assert!(keys.into_iter().eq((0..6000).map(|it| data::key(it).into_bytes())));
    data::verify(&client, 0..6000, data::sized(10)).map(drop)
}

fn a_full_cluster_refuses_keeps_all_and_goes_on_after_deletes(transport: Transport) -> Result<()> {
    let cluster = Cluster {
        node_bytes: 4 * MIB,
        ..Cluster::create(Etcd::start()?, transport, 2, super::PATIENCE)?
    }
    .grown(2)?;
    let (client, value) = (cluster.target.client()?, data::sized(3000));
    let mut count = 0;
    let refusal = loop {
        match client.put(data::key(count), value(count)) {
            Ok(_) => count += 1,
            Err(error) => break error,
        }
    };
    assert!(refusal == Error::Full && count > 1000, "{refusal} after {count}");
    data::verify(&client, 0..count, value)?;
    data::delete(&client, 0..count / 2)?;
    data::put(&client, count..count + count / 4, value)?;
    cluster.target.check()
}

fn the_fullest_of_eight_nodes_is_within_15_percent_of_the_mean(transport: Transport) -> Result<()> {
    let cluster = steady(transport, 1, 8)?;
    data::put(&cluster.target.client()?, 0..80_000, data::sized(1))?;
    let keys = |node: &Node| Ok(node.target.client()?.stats()?.keys);
    let counts = cluster.nodes.iter().map(keys).collect::<Result<Vec<_>>>()?;
    println!("keys on each node: {counts:?}");
    assert!(
        counts.iter().sum::<u64>() == 80_000 && counts.iter().all(|&it| it <= 11_500),
        "{counts:?}"
    );
    Ok(())
}
