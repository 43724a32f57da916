//! The calls as futures, under tokio.

use std::{
    pin::pin,
    task::{Context, Waker},
    time::{Duration, Instant},
};

use anyhow::Result;
use farkv_tests::{
    data,
    harness::{Node, PATIENCE, Target},
};
use kv_client::{AsyncClient, Call, Conditional, Error, Options, Reply, Transport};
use tokio::task::JoinSet;

use crate::{MIB, scaled};

over!([shm, tcp, rdma]:
    every_call_works_in_a_spawned_task,
    thousands_of_tasks_lose_no_update,
    futures_may_be_dropped_midway,
);
over!([shm, rdma]: writes_that_wait_for_memory_hold_back_no_other_call);

#[cfg(feature = "tls")]
mod outside {
    use farkv_tests::scenarios::FrozenNode;

    use super::*;

    over!([tcp, rdma]: calls_on_other_nodes_keys_do_not_wait_for_a_frozen_node);

    fn calls_on_other_nodes_keys_do_not_wait_for_a_frozen_node(transport: Transport) -> Result<()> {
        let (time, within) = (Duration::from_millis(500).into(), PATIENCE.into());
        let (replicas, tasks) = scaled(transport, (2, 150), (1, 45));
        FrozenNode { replicas, tasks, time, within }.run(transport)
    }
}

/// Spawning proves that the future is `Send`.
fn run<F>(target: &Target, test: impl FnOnce(AsyncClient) -> F) -> Result<()>
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let options = Options::default().transport(target.transport).timeout(PATIENCE);
    tokio::runtime::Runtime::new()?.block_on(async {
        tokio::spawn(test(AsyncClient::connect_with(&target.address, options).await?)).await?
    })
}

fn every_call_works_in_a_spawned_task(transport: Transport) -> Result<()> {
    let node = Node::start(transport, 8 * MIB)?;
    run(&node.target, |client| async move {
        let hour = Duration::from_secs(3600);
        let Conditional::Applied(first) = client.put_if_absent("key", "1").await? else { panic!() };
        assert!(client.with_ttl(hour).compare_and_swap("key", first, "2").await?.is_applied());
        assert!(!client.delete_version("key", first).await?.is_applied());
        assert_eq!(client.increment("key", 5).await?, 7);
        assert!(client.metadata("key").await?.unwrap().ttl().is_some());
        assert!(client.expire("key", None).await? && client.contains("key").await?);
        assert_eq!(client.get("key").await?.unwrap().value, b"7");
        assert_eq!(client.get("").await, Err(Error::EmptyKey));
        for calls in [&[Call::get(b"key")][..], &[Call::get(b"key"), Call::put(b"other", b"")]] {
            assert!(matches!(
                client.batch(calls).await.get(0),
                Ok(Reply::Value { value: b"7", .. })
            ));
        }
        assert!(client.delete("key").await?);
        let mut keys = client.scan("");
        assert_eq!((keys.next().await, keys.next().await), (Some(Ok(b"other".to_vec())), None));

        let value = data::value(0, 0, 300_000);
        let mut source =
            client.blocking().register([&value[..], &vec![0; value.len()]].concat())?;
        let target = source.split_off(value.len());
        let version = client.put_from("large", source).await.0?;
        let (found, target) = client.get_into("large", target).await;
        assert!(found? == Some((value.len(), version)) && *target == value);
        assert!(client.get("large").await?.unwrap().value == value);
        assert_eq!(client.run(|client| client.stats()).await?.keys, 2);
        Ok(())
    })
}

fn thousands_of_tasks_lose_no_update(transport: Transport) -> Result<()> {
    let node = Node::start(transport, 4 * MIB)?;
    let (tasks, rounds) = (scaled(transport, 5000, 1000), scaled(transport, 10, 1));
    run(&node.target, |client| async move {
        let mut all = JoinSet::new();
        for task in 0..tasks {
            let client = client.clone();
            all.spawn(async move {
                for round in 0..rounds {
                    let value = data::value(task, round, 200);
                    client.put(data::key(task), &value).await?;
                    assert_eq!(client.get(data::key(task)).await?.unwrap().value, value);
                    client.increment(format!("count:{}", task % 100), 1).await?;
                }
                anyhow::Ok(())
            });
        }
        all.join_all().await.into_iter().collect::<Result<()>>()?;
        for counter in 0..100 {
            assert_eq!(
                client.increment(format!("count:{counter}"), 0).await? as u64,
                tasks * rounds / 100
            );
        }
        Ok(())
    })
}

fn futures_may_be_dropped_midway(transport: Transport) -> Result<()> {
    fn begin_and_drop(future: impl Future) {
        let mut future = pin!(future);
        _ = future.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        std::thread::sleep(Duration::from_micros(fastrand::u64(..300)));
    }
    let node = Node::start(transport, 4 * MIB)?;
    run(&node.target, |client| async move {
        let rounds = scaled(transport, 200, 20);
        for round in 0..rounds {
            begin_and_drop(client.increment("count", 1));
            begin_and_drop(client.put_from("large", vec![round; 200_000]));
            begin_and_drop(client.get_into("large", client.blocking().register(vec![0; 200_000])?));
        }
        assert!(client.increment("count", 0).await? <= rounds.into());
        let value = client.get("large").await?.map(|entry| entry.value).unwrap_or_default();
        assert!(value.iter().all(|&it| it == value[0]));
        client.put("last", vec![1; MIB as usize]).await?;
        assert_eq!(client.run(|it| it.node_stats()).await?.fenced_clients, 0);
        Ok(())
    })?;
    node.target.check()
}

/// Only the node has memory to give, and on these transports nothing else needs it.
fn writes_that_wait_for_memory_hold_back_no_other_call(transport: Transport) -> Result<()> {
    let mut node = Node::start(transport, 64 * MIB)?;
    run(&node.target.clone(), |_| async move {
        // A node that is stopped opens no lane.
        let client = AsyncClient::from(node.target.client_with(|it| it.lanes(12))?)
            .with_timeout(4 * PATIENCE);
        data::put(&client.blocking(), 0..20, data::sized(100))?;
        node.process.stop()?;
        let mut writes = JoinSet::new();
        for number in 0..100 {
            let (client, bytes) = (client.clone(), if number % 10 == 0 { 300_000 } else { 30_000 });
            writes.spawn(async move { client.put(format!("new:{number}"), vec![0; bytes]).await });
        }
        let others = async {
            for number in 0..20 {
                tokio::time::sleep(Duration::from_millis(10)).await;
                let (key, value) = (data::key(number), data::sized(100)(number));
                assert!(client.get_into(&key, vec![0; 100]).await.1 == value);
                assert!(client.get(&key).await?.unwrap().value == value);
                assert!(client.delete(&key).await?);
            }
            anyhow::Ok(())
        };
        tokio::time::timeout(PATIENCE, others).await??;
        while writes.try_join_next().transpose()?.transpose()?.is_some() {}
        assert!(writes.len() > 50, "too few writes waited");
        node.process.resume()?;
        writes.join_all().await.into_iter().try_for_each(|it| it.map(drop))?;
        Ok(())
    })
}

#[test]
fn calls_that_queue_behind_a_stopped_node_share_one_deadline() -> Result<()> {
    let mut node = Node::start(Transport::Tcp, 4 * MIB)?;
    run(&node.target.clone(), |client| async move {
        node.process.stop()?;
        // With a deadline for each batch in turn, these would outlast any patience.
        let (began, hasty) = (Instant::now(), client.with_timeout(Duration::from_secs(1)));
        let get = |task| {
            let client = hasty.clone();
            async move { client.get(data::key(task)).await }
        };
        let results = (0..50_000).map(get).collect::<JoinSet<_>>().join_all().await;
        assert!(results.iter().all(|it| matches!(it, Err(Error::NotApplied(_)))));
        assert!(began.elapsed() < PATIENCE);
        node.process.resume()?;
        assert_eq!(client.get("key").await?, None);
        Ok(())
    })
}

#[test]
fn each_call_keeps_its_own_deadline_whatever_it_waits_with() -> Result<()> {
    let mut node = Node::start(Transport::Tcp, 4 * MIB)?;
    run(&node.target.clone(), |client| async move {
        node.process.stop()?;
        let (hasty, mut patient) = (client.with_timeout(Duration::from_millis(20)), JoinSet::new());
        // In time these take every thread, with windows and with work.
        for round in 0..12 {
            let (first, second) = (client.clone(), client.clone());
            patient.spawn(async move { first.increment("count", 1).await.map(drop) });
            patient.spawn(async move { second.put_from(data::key(round), [1]).await.0.map(drop) });
            let (read, (filled, _)) = tokio::join!(hasty.get("key"), hasty.get_into("key", [0]));
            assert!(matches!(
                (read, filled),
                (Err(Error::NotApplied(_)), Err(Error::NotApplied(_)))
            ));
        }
        node.process.resume()?;
        patient.join_all().await.into_iter().collect::<Result<(), _>>()?;
        assert_eq!(client.increment("count", 0).await?, 12);
        Ok(())
    })
}
