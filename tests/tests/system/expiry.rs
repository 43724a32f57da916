//! Keys with a time to live.

use std::{thread, time::Duration};

use anyhow::Result;
use farkv_tests::{
    data,
    harness::{Node, eventually},
};
use kv_client::{Call, Conditional, Replies, Reply, Transport};

use crate::{Ended, MIB, scaled, value_of};

over!([shm, tcp, rdma]:
    an_expired_key_is_absent_to_every_call,
    a_time_to_live_is_read_kept_and_changed,
    a_window_is_set_by_its_first_increment_and_ends_the_count,
    memory_comes_back_though_nobody_asks_for_the_keys,
);

const HOUR: Duration = Duration::from_secs(3600);
/// More than a client's idea of the node's time is behind, even in a busy guest.
const LAG: Duration = Duration::from_secs(1);

fn an_expired_key_is_absent_to_every_call(transport: Transport) -> Result<()> {
    let node = Node::start(transport, 8 * MIB)?;
    // The writer has every slot cached, and the other client none.
    let (writer, other) = (node.target.client()?, node.target.client()?);
    let brief = writer.with_ttl(Duration::from_millis(1));
    let mut cases = Vec::new();
    for client in [&writer, &other] {
        for bytes in [1, 100_000] {
            let keys: Vec<_> = (0..10).map(|it| format!("{}:{it}", cases.len())).collect();
            let versions = keys.iter().map(|key| brief.put(key, vec![b'7'; bytes]));
            cases.push((client, versions.collect::<Result<Vec<_>, _>>()?, keys));
        }
    }
    thread::sleep(LAG);

    for (client, versions, keys) in &cases {
        assert_eq!(client.get(&keys[0])?, None);
        assert_eq!(client.metadata(&keys[1])?, None);
        assert!(!client.contains(&keys[2])? && !client.delete(&keys[3])?);
        assert!(!client.expire(&keys[4], HOUR)?);
        let swap = client.compare_and_swap(&keys[5], versions[5], "no")?;
        assert_eq!(swap, Conditional::Rejected { current: None });
        assert!(!client.delete_version(&keys[6], versions[6])?.is_applied());
        assert!(client.put_if_absent(&keys[7], "new")?.is_applied());
        assert_eq!(client.increment(&keys[8], 1)?, 1);
        assert_eq!(client.metadata(&keys[8])?.unwrap().ttl(), None);
    }
    let mut left = other.scan("").collect::<Result<Vec<_>, _>>()?;
    left.sort();
    assert_eq!(
        left,
        cases.iter().flat_map(|it| &it.2[7..9]).map(String::as_bytes).collect::<Vec<_>>()
    );
    // It has spare blocks.
    drop(cases);
    drop((brief, writer));
    eventually("large values are freed", || Ok(node.target.stats()?.large_bytes == 0))?;
    node.target.check()
}

fn a_time_to_live_is_read_kept_and_changed(transport: Transport) -> Result<()> {
    let node = Node::start(transport, 8 * MIB)?;
    let client = node.target.client()?;
    let hours = |key| {
        Ok::<_, anyhow::Error>(
            client.metadata(key)?.unwrap().ttl().map(|it| it.div_duration_f64(HOUR).round()),
        )
    };
    for value in [b"41".to_vec(), data::value(0, 0, 300_000)] {
        let version = client.with_ttl(HOUR).put("key", &value)?;
        assert_eq!(hours("key")?, Some(1.0));
        for (ttl, left) in [(Some(5 * HOUR), Some(5.0)), (None, None), (Some(Duration::MAX), None)]
        {
            assert!(client.with_ttl(HOUR).expire("key", ttl)?);
            let entry = client.get("key")?.unwrap();
            assert!(hours("key")? == left && entry.version == version && entry.value == value);
        }
    }

    let (counter, mut replies) = (b"counter", Replies::default());
    let calls = [Call::put_if_absent(counter, b"0").ttl(3 * HOUR), Call::put(b"key", b"")];
    client.with_ttl(2 * HOUR).batch(&calls, &mut replies);
    assert!(replies.iter().all(|reply| matches!(reply, Ok(Reply::Written(_)))));
    client.increment(counter, 1)?;
    assert_eq!((hours("counter")?, hours("key")?), (Some(3.0), Some(2.0)));
    client.batch(&[Call::put(b"key", b"").ttl(Duration::ZERO), Call::get(b"key")], &mut replies);
    assert_eq!(replies.get(1), Ok(Reply::Missing));
    client.put("key", "for ever")?;
    assert_eq!((hours("key")?, value_of(&client, counter)?.unwrap()), (None, b"1".to_vec()));
    Ok(())
}

fn a_window_is_set_by_its_first_increment_and_ends_the_count(transport: Transport) -> Result<()> {
    let node = Node::start(transport, 4 * MIB)?;
    let client = node.target.client()?;
    client.put("permanent", "5")?;
    for (key, first) in [("new", 1), ("permanent", 6)] {
        assert_eq!(client.increment_within(key, 1, HOUR)?, first);
        assert_eq!(client.with_ttl(9 * HOUR).increment_within(key, 1, 5 * HOUR)?, first + 1);
        Ended::of(node.target.kv().args(["incr", key, "--within", "3h"]))
            .is(0, format!("{}\n", first + 2));
        let left = client.metadata(key)?.unwrap().ttl().unwrap();
        assert!(HOUR / 2 < left && left <= HOUR + LAG, "{left:?}");
    }
    client.increment_within("brief", 100, LAG)?;
    eventually("it starts again", || Ok(client.increment_within("brief", 1, HOUR)? == 1))?;
    assert!(client.metadata("brief")?.unwrap().ttl().is_some_and(|it| it > HOUR / 2));
    Ok(())
}

fn memory_comes_back_though_nobody_asks_for_the_keys(transport: Transport) -> Result<()> {
    let node = Node::start(transport, 8 * MIB)?;
    let (idle, bytes) = (node.target.client()?, scaled(transport, 1000, 8000));
    let brief = node.target.client()?.with_ttl(LAG);
    data::put(&brief, 0..4 * MIB / bytes as u64, data::sized(bytes))?;
    brief.put("large", vec![1; MIB as usize])?;
    drop(brief);
    // A segment or two may be left that were not worth cleaning.
    eventually("all is gone", || Ok(idle.stats()?.live_bytes <= 128 << 10))?;
    eventually("it is free", || Ok(node.target.stats()?.used_bytes < MIB / 2))?;
    node.target.check()
}
