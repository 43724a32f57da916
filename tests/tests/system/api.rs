//! What each call of the client promises.

use std::{collections::HashSet, thread};

use anyhow::Result;
use farkv_tests::{
    data,
    harness::{Node, Target},
};
use kv_client::{Call, Client, Conditional::*, Error, Replies, Reply, Transport, Version};

use crate::{MIB, scaled, value_of};

over!([shm, tcp, rdma]:
    keys_and_values_are_any_bytes,
    what_is_at_a_limit_is_taken_and_what_is_past_it_refused,
    a_miss_is_a_value_and_a_deleted_key_can_return,
    conditional_writes_apply_only_when_their_condition_holds,
    increment_works_on_decimal_text,
    a_batch_has_a_result_for_each_call,
    random_batches_on_few_keys_match_a_map_that_is_changed_in_order,
    a_cached_address_never_gives_a_stale_value,
    threads_share_one_client,
    stats_and_scan_account_for_what_is_stored,
);

fn start(transport: Transport) -> Result<(Node, Client)> {
    let node = Node::start(transport, 16 * MIB)?;
    let client = node.target.client()?;
    assert_eq!(client.transport(), transport);
    Ok((node, client))
}

/// Where a test of the calls runs: on a new node of a transport, or on a store that is there.
pub trait Venue: Copy {
    /// An empty store, what keeps it running, and a client.
    fn open(self) -> Result<(Target, Option<Node>, Client)>;
}

impl Venue for Transport {
    fn open(self) -> Result<(Target, Option<Node>, Client)> {
        start(self).map(|(node, client)| (node.target.clone(), Some(node), client))
    }
}

impl Venue for &Target {
    fn open(self) -> Result<(Target, Option<Node>, Client)> {
        let client = self.client()?;
        client.scan("").try_for_each(|key| client.delete(key?).map(drop))?;
        Ok((self.clone(), None, client))
    }
}

pub fn keys_and_values_are_any_bytes(venue: impl Venue) -> Result<()> {
    let (target, _node, writer) = venue.open()?;
    let every_byte: Vec<u8> = (0..=255).collect();
    let mut pairs = vec![(every_byte.clone(), every_byte), (vec![255], vec![])];
    // Keys that differ only in their length, with values on both sides of each rounding.
    let lengths = (0..48).chain(950..1010).chain([4095, 4096, 30_000]);
    pairs.extend((1..).zip(lengths).map(|(key, bytes)| (vec![0; key], data::value(0, 0, bytes))));
    for (key, value) in &pairs {
        writer.put(key, value)?;
    }
    let mut buffer = b"left over".to_vec();
    for client in [writer, target.client()?] {
        for (key, value) in &pairs {
            let entry = client.get(key)?.unwrap();
            assert_eq!(client.get_into(key, &mut buffer)?, Some(entry.version));
            assert_eq!((&entry.value, &buffer), (value, value));
            assert!(client.contains(key)?);
        }
    }
    Ok(())
}

fn what_is_at_a_limit_is_taken_and_what_is_past_it_refused(transport: Transport) -> Result<()> {
    let (_node, client) = start(transport)?;
    let (key, limit) = ([7; 4096], client.node_stats()?.segments as usize / 4 * 3 * (64 << 10));
    let too_large = Error::ValueTooLarge { bytes: limit + 1, limit };
    assert_eq!(client.put(key, vec![0; limit + 1]), Err(too_large));
    let largest = data::value(0, 0, limit);
    client.put(key, &largest)?;
    assert!(crate::value_of(&client, key)? == Some(largest));

    let too_long = Error::KeyTooLarge { bytes: 4097, limit: 4096 };
    for (key, error) in [(&[7; 4097][..], too_long), (&[], Error::EmptyKey)] {
        assert_eq!(client.put(key, "value"), Err(error.clone()));
        assert_eq!(client.get(key), Err(error.clone()));
        assert_eq!(client.delete(key), Err(error.clone()));
        assert!(!error.may_have_been_applied());
    }

    Ok(())
}

pub fn a_miss_is_a_value_and_a_deleted_key_can_return(venue: impl Venue) -> Result<()> {
    let (_, _node, client) = venue.open()?;
    let mut versions = HashSet::new();
    for _ in 0..3 {
        let mut buffer = b"left over".to_vec();
        assert_eq!((client.get_into("key", &mut buffer)?, buffer.len()), (None, 0));
        assert_eq!(client.get("key")?, None);
        assert!(!client.contains("key")? && !client.delete("key")?);

        let version = client.put("key", "")?;
        assert!(versions.insert(version));
        assert_eq!(client.get_into("key", &mut buffer)?, Some(version));
        assert!(client.contains("key")? && client.delete("key")?);
    }
    Ok(())
}

pub fn conditional_writes_apply_only_when_their_condition_holds(venue: impl Venue) -> Result<()> {
    let (target, _node, one) = venue.open()?;
    let (other, never) = (target.client()?, Version::from(0));
    assert_eq!(one.compare_and_swap("key", never, "no")?, Rejected { current: None });
    assert_eq!(one.delete_version("key", never)?, Rejected { current: None });

    let Applied(first) = one.put_if_absent("key", "same")? else { panic!("it was absent") };
    assert_eq!(other.put_if_absent("key", "no")?, Rejected { current: Some(first) });
    let Applied(second) = other.compare_and_swap("key", first, "same")? else { panic!("it held") };

    // The bytes are the same, and the version is not.
    assert_eq!(one.compare_and_swap("key", first, "no")?, Rejected { current: Some(second) });
    assert_eq!(one.delete_version("key", first)?, Rejected { current: Some(second) });
    assert_eq!(value_of(&one, "key")?.unwrap(), b"same");
    assert_eq!(one.delete_version("key", second)?, Applied(()));

    assert_eq!(other.compare_and_swap("key", second, "no")?, Rejected { current: None });
    assert_eq!(other.delete_version("key", second)?, Rejected { current: None });
    assert!(other.put_if_absent("key", "back")?.is_applied());
    assert_eq!(value_of(&one, "key")?.unwrap(), b"back");
    Ok(())
}

pub fn increment_works_on_decimal_text(venue: impl Venue) -> Result<()> {
    let (_, _node, client) = venue.open()?;
    assert_eq!((client.increment("n", 5)?, client.increment("n", -12)?), (5, -7));
    assert_eq!(value_of(&client, "n")?.unwrap(), b"-7");
    client.delete("n")?;
    assert_eq!(client.increment("n", i64::MIN)?, i64::MIN);
    assert_eq!(client.increment("n", -1), Err(Error::Overflow));
    client.put("n", i64::MAX.to_string())?;
    assert_eq!(client.increment("n", 1), Err(Error::Overflow));
    assert_eq!(client.increment("n", 0)?, i64::MAX);
    for text in [&b""[..], b"1.5", b" 1", b"1\n", b"0x1", b"\xff", b"9223372036854775808"] {
        client.put("n", text)?;
        assert_eq!(client.increment("n", 1), Err(Error::NotANumber));
        assert_eq!(value_of(&client, "n")?.unwrap(), text);
    }
    Ok(())
}

pub fn a_batch_has_a_result_for_each_call(venue: impl Venue) -> Result<()> {
    let ((_, _node, client), mut replies) = (venue.open()?, Replies::default());
    let (version, huge) = (client.put("text", "words")?, vec![0; 16 * MIB as usize]);
    let calls = [
        Call::get(b""),
        Call::put(b"huge", &huge),
        Call::increment(b"text", 1),
        Call::get(b"text"),
        Call::get(b"huge"),
        Call::increment(b"number", 2),
    ];
    client.batch(&calls, &mut replies);
    assert_eq!(replies.len(), calls.len());
    assert_eq!(replies.get(0), Err(&Error::EmptyKey));
    assert!(matches!(replies.get(1), Err(Error::ValueTooLarge { .. })));
    assert_eq!(replies.get(2), Err(&Error::NotANumber));
    assert_eq!(replies.get(3), Ok(Reply::Value { value: b"words", version }));
    assert_eq!(replies.get(4), Ok(Reply::Missing));
    assert!(matches!(replies.get(5), Ok(Reply::Counted { value: 2, .. })));
    client.batch(&[], &mut replies);
    assert!(replies.is_empty());
    Ok(())
}

pub fn random_batches_on_few_keys_match_a_map_that_is_changed_in_order(
    venue: impl Venue,
) -> Result<()> {
    let ((_, _node, client), mut replies) = (venue.open()?, Replies::default());
    let (mut rng, keys) = (fastrand::Rng::with_seed(1), [b"a", b"b", b"c", b"d", b"e", b"f"]);
    let (mut map, mut versions) = ([None::<(i64, Version)>; 6], HashSet::new());
    for _ in 0..scaled(client.transport(), 300, 30) {
        let known = map.map(|entry| entry.map_or(Version::from(0), |(_, version)| version));
        let length = 1 << rng.u32(..9);
        let plan = (0..rng.usize(..=length)).map(|_| (rng.u8(..8), rng.usize(..6), rng.i64(..999)));
        let plan: Vec<_> = plan.map(|(kind, key, it)| (kind, key, it, it.to_string())).collect();
        let calls = plan.iter().map(|&(kind, key, _, ref text)| match kind {
            0 => Call::get(keys[key]),
            1 => Call::contains(keys[key]),
            2 => Call::put(keys[key], text.as_bytes()),
            3 => Call::put_if_absent(keys[key], text.as_bytes()),
            4 => Call::compare_and_swap(keys[key], known[key], text.as_bytes()),
            5 => Call::delete(keys[key]),
            6 => Call::delete_version(keys[key], known[key]),
            _ => Call::increment(keys[key], 1),
        });
        client.batch(&calls.collect::<Vec<_>>(), &mut replies);

        for (&(kind, key, number, _), reply) in plan.iter().zip(replies.iter()) {
            let (reply, current) = (reply.map_err(Clone::clone)?, map[key].map(|it| it.1));
            let (old, holds) = (map[key].map_or(0, |it| it.0), current == Some(known[key]));
            let (text, mut fresh) = (old.to_string(), known[key]);
            if let Reply::Written(version) | Reply::Counted { version, .. } = reply {
                assert!(versions.insert(version), "two writes have one version");
                fresh = version;
            }
            let written = (Reply::Written(fresh), Some((number, fresh)));
            let expected;
            (expected, map[key]) = match (kind, current) {
                (0 | 1 | 5, None) => (Reply::Missing, None),
                (0, Some(version)) => (Reply::Value { value: text.as_bytes(), version }, map[key]),
                (1, Some(version)) => (Reply::Present(version), map[key]),
                (2, _) | (3, None) => written,
                (4, _) if holds => written,
                (5, _) => (Reply::Deleted, None),
                (6, _) if holds => (Reply::Deleted, None),
                (7, _) => {
                    (Reply::Counted { value: old + 1, version: fresh }, Some((old + 1, fresh)))
                }
                _ => (Reply::Rejected { current }, map[key]),
            };
            assert_eq!(reply, expected);
        }
    }
    Ok(())
}

/// Meanwhile pages split, and every segment is used several times.
fn a_cached_address_never_gives_a_stale_value(transport: Transport) -> Result<()> {
    let node = Node::start(transport, 4 * MIB)?;
    let clients = [node.target.client()?, node.target.client()?];
    let rounds = scaled(transport, 60, 20);
    for round in 0..rounds {
        let (writer, reader) = (&clients[round as usize % 2], &clients[1 - round as usize % 2]);
        let distinct = |number| data::value(number, round, scaled(transport, 2000, 4000));
        data::put(writer, 0..100, distinct)?;
        data::put(writer, (round + 1) * 100..(round + 1) * 100 + 60, data::sized(8))?;
        data::verify(reader, 0..100, distinct)?;
        data::delete(writer, [round])?;
        assert_eq!(reader.get(data::key(round))?, None);
    }
    let stats = clients[0].stats()?;
    assert!(stats.node.cleaned_segments > stats.node.segments && stats.index_bytes > 8192);
    Ok(())
}

fn threads_share_one_client(transport: Transport) -> Result<()> {
    let ((node, client), rounds) = (start(transport)?, scaled(transport, 40, 10));
    let work = move |client: Client, thread: u64| -> Result<()> {
        for round in 0..rounds {
            let own = |number| data::value(number, round, 100);
            data::put(&client, [thread], own)?;
            client.increment("incremented", 1)?;
            let pair = format!("swapped by pair {}", thread / 2);
            _ = client.put_if_absent(&pair, "0")?;
            while {
                let entry = client.get(&pair)?.unwrap();
                let next = str::from_utf8(&entry.value)?.parse::<u64>()? + 1;
                !client.compare_and_swap(&pair, entry.version, next.to_string())?.is_applied()
            } {}
            data::verify(&client, [thread], own)?;
        }
        Ok(())
    };
    // More threads than a client opens lanes by itself.
    let count = scaled(transport, 80, 12);
    let clones = (0..count).zip(std::iter::repeat(client.clone()));
    let threads: Vec<_> = clones.map(|(n, it)| thread::spawn(move || work(it, n))).collect();
    threads.into_iter().try_for_each(|thread| thread.join().unwrap())?;
    assert_eq!(client.increment("incremented", 0)?, (count * rounds) as i64);
    for pair in 0..count / 2 {
        assert_eq!(client.increment(format!("swapped by pair {pair}"), 0)?, 2 * rounds as i64);
    }
    assert_eq!(node.target.stats()?.clients, 1);
    Ok(())
}

fn stats_and_scan_account_for_what_is_stored(transport: Transport) -> Result<()> {
    let (node, writer) = start(transport)?;
    assert_eq!(writer.scan("").count(), 0);
    // With its header and key, each record takes 128 bytes.
    data::put(&writer, 0..1500, data::sized(91))?;
    data::delete(&writer, 0..500)?;
    drop(writer);

    let client = node.target.client()?;
    let (stats, report) = (client.stats()?, client.check()?);
    assert_eq!((stats.keys, stats.live_bytes), (1000, 128_000));
    assert_eq!((report.keys, report.faults), (1000, 0));
    assert!(stats.dead_bytes >= 64_000 && stats.free_bytes > 15 * MIB, "{stats:?}");
    assert!((0.2..0.6).contains(&stats.index_load), "{stats:?}");
    assert_eq!((stats.node.clients, stats.node.fenced_clients), (1, 0));

    for (prefix, numbers) in [("", 500..1500), ("key:0000000007", 700..800), ("kex", 0..0)] {
        let mut keys = client.scan(prefix).collect::<Result<Vec<_>, _>>()?;
        keys.sort();
        assert!(keys.into_iter().eq(numbers.map(|it| data::key(it).into_bytes())), "{prefix}");
    }
    Ok(())
}
