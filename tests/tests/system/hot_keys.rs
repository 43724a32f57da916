//! Increments of one key back off and share a CAS, and each keeps its own answer.

use std::{
    collections::BTreeSet,
    sync::{
        Barrier,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use farkv_tests::{
    harness::{Node, PATIENCE},
    scenarios::HotKey,
};
use kv_client::{Call, Error, Replies, Reply, Transport};

use crate::{MIB, scaled, value_of};

over!([shm, tcp, rdma]:
    clients_threads_and_tasks_lose_no_increment,
    increments_of_a_batch_share_their_round_trips_and_keep_their_own_results,
);

#[cfg(feature = "tls")]
mod outside {
    use super::*;

    over!([tcp, rdma]: a_cluster_loses_no_increment);
}

fn hot_key(transport: Transport, cluster: bool) -> Result<()> {
    let (callers, time) = (scaled(transport, 24, 4), Duration::from_millis(300).into());
    let (timeout, lease) = (PATIENCE.into(), PATIENCE.into());
    HotKey { cluster, callers, time, timeout, lease, rate: 0.0 }.run(transport)
}

fn clients_threads_and_tasks_lose_no_increment(transport: Transport) -> Result<()> {
    hot_key(transport, false)
}

#[cfg(feature = "tls")]
fn a_cluster_loses_no_increment(transport: Transport) -> Result<()> {
    hot_key(transport, true)
}

fn increments_of_a_batch_share_their_round_trips_and_keep_their_own_results(
    transport: Transport,
) -> Result<()> {
    let node = Node::start(transport, 4 * MIB)?;
    let (client, mut replies) = (node.target.client()?, Replies::default());
    let sums = |replies: &Replies| {
        Vec::from_iter(replies.iter().map(|it| match it {
            Ok(Reply::Counted { value, .. }) => Ok(value),
            Ok(Reply::Value { value, .. }) => Ok(str::from_utf8(value).unwrap().parse().unwrap()),
            other => Err(other.unwrap_err().clone()),
        }))
    };
    let add = |by| Call::increment(b"count", by);
    client.put("count", "10")?;

    client.batch(&[add(1); 64], &mut replies);
    assert_eq!(sums(&replies), Vec::from_iter((11..75).map(Ok)));
    let verbs: u64 = (0..64).map(|it| replies.cost(it).verbs).sum();
    assert!(verbs < 10, "{verbs}");
    let version = |at| match replies.get(at) {
        Ok(Reply::Counted { version, .. }) => version,
        other => panic!("{other:?}"),
    };
    assert_eq!(BTreeSet::from_iter((0..64).map(|it| u64::from(version(it)))).len(), 64);
    assert!(!client.compare_and_swap("count", version(62), "0")?.is_applied());
    assert!(client.compare_and_swap("count", version(63), "0")?.is_applied());

    client.batch(&[add(5), add(-7), Call::get(b"count"), add(1), add(2)], &mut replies);
    assert_eq!(sums(&replies), [5, -2, -2, -1, 1].map(Ok));

    // The steps add up to nothing, but the second alone overflows.
    client.put("count", (i64::MAX - 1).to_string())?;
    client.batch(&[add(1), add(1), add(-2), Call::get(b"count")], &mut replies);
    assert_eq!(
        sums(&replies),
        [Ok(i64::MAX), Err(Error::Overflow), Ok(i64::MAX - 2), Ok(i64::MAX - 2)]
    );
    Ok(())
}

/// The node freezes under a line of threads, some of which are in a hurry or are interrupted.
#[test]
fn each_thread_keeps_its_own_deadline_and_is_told_the_truth() -> Result<()> {
    let mut node = Node::start(Transport::Tcp, 4 * MIB)?;
    let client = node.target.client_with(|it| it.lanes(8))?;
    let (frozen, together) = (AtomicBool::new(false), Barrier::new(17));
    let is_frozen = || frozen.load(Ordering::Relaxed);
    // Returns how many of its increments were applied, and how many may have been.
    let count = |increment: &dyn Fn() -> Result<i64, Error>| {
        together.wait();
        let (mut applied, mut in_doubt) = (0, 0);
        loop {
            match increment() {
                Ok(_) => applied += 1,
                Err(Error::MaybeApplied(_)) => in_doubt += 1,
                Err(error) => assert!(matches!(error, Error::NotApplied(_)), "{error}"),
            }
            if is_frozen() {
                return (applied, in_doubt);
            }
        }
    };
    let hasty = client.with_timeout(Duration::from_millis(200));
    let (applied, in_doubt) = thread::scope(|scope| {
        let patient =
            Vec::from_iter((0..8).map(|_| scope.spawn(|| count(&|| client.increment("count", 1)))));
        let mut impatient =
            Vec::from_iter((0..6).map(|_| scope.spawn(|| count(&|| hasty.increment("count", 1)))));
        let interrupted = || kv_client::interruptible(is_frozen, || client.increment("count", 1));
        impatient.extend((0..2).map(|_| scope.spawn(move || count(&interrupted))));
        together.wait();
        thread::sleep(Duration::from_millis(300));
        node.process.stop()?;
        frozen.store(true, Ordering::Relaxed);
        let began = Instant::now();
        let mut counts = Vec::from_iter(impatient.into_iter().map(|it| it.join().unwrap()));
        assert!(began.elapsed() < PATIENCE / 2, "a call waited for another's deadline");
        node.process.resume()?;
        counts.extend(patient.into_iter().map(|it| it.join().unwrap()));
        anyhow::Ok(counts.into_iter().fold((0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1)))
    })?;
    let count: i64 = String::from_utf8(value_of(&client, "count")?.unwrap())?.parse()?;
    assert!((applied..=applied + in_doubt).contains(&count), "{applied} {in_doubt} {count}");
    Ok(())
}
