//! What each call costs at the transport.

use anyhow::Result;
use farkv_tests::harness::Target;
use kv_client::{Call, Client, Cost, Replies, Reply, Transport, Version};
use layouts::Shape;

use crate::{MIB, shaped_node};

over!([shm, tcp, rdma]: each_call_takes_its_documented_round_trips);

#[derive(Clone, Copy, PartialEq)]
enum Before {
    Present,
    Deleted,
    Unused,
}

/// A name, the key's state, the call, and its round trips with the slot cached and not.
type Row = (&'static str, Before, for<'a> fn(&'a [u8], Version) -> Call<'a>, [u64; 2]);

const TABLE: [Row; 15] = [
    ("get", Before::Present, |key, _| Call::get(key), [1, 2]),
    ("get a deleted key", Before::Deleted, |key, _| Call::get(key), [1, 1]),
    ("get an absent key", Before::Unused, |key, _| Call::get(key), [1, 1]),
    ("put a new key", Before::Unused, |key, _| Call::put(key, b"2"), [2, 2]),
    ("put a known key", Before::Present, |key, _| Call::put(key, b"2"), [1, 3]),
    ("delete", Before::Present, |key, _| Call::delete(key), [1, 3]),
    ("contains", Before::Present, |key, _| Call::contains(key), [1, 2]),
    ("metadata", Before::Present, |key, _| Call::metadata(key), [1, 2]),
    ("expire", Before::Present, |key, _| Call::expire(key, None), [2, 3]),
    ("put_if_absent", Before::Unused, |key, _| Call::put_if_absent(key, b"2"), [2, 2]),
    ("put_if_absent, rejected", Before::Present, |key, _| Call::put_if_absent(key, b"2"), [1, 2]),
    ("compare_and_swap", Before::Present, |key, it| Call::compare_and_swap(key, it, b"2"), [2, 3]),
    ("delete_version", Before::Present, |key, it| Call::delete_version(key, it), [2, 3]),
    ("increment", Before::Present, |key, _| Call::increment(key, 1), [2, 3]),
    ("increment a new key", Before::Unused, |key, _| Call::increment(key, 1), [2, 2]),
];

/// Goes through the table. `watch` is given each call to make, which returns its cost.
fn pin_table(target: &Target, watch: impl Fn(&str, &mut dyn FnMut() -> Cost)) -> Result<()> {
    let (cached, bare) = (target.client()?, target.client_with(|it| it.cache_bytes(0))?);
    // A client's first write fetches a segment.
    [&cached, &bare].iter().try_for_each(|client| client.put("warm", "").map(drop))?;
    // On mapped memory the buckets are as near as a cache would be, so shm has none.
    let with_cache = usize::from(target.transport == Transport::Shm);

    for (name, before, call, trips) in TABLE {
        let clients = [(&cached, "cached", trips[with_cache]), (&bare, "not cached", trips[1])];
        for (client, how, expected) in clients {
            let key = format!("{name}, {how}");
            let (version, mut replies) = (prepare(client, &key, before)?, Replies::default());
            watch(&key, &mut || {
                client.batch(&[call(key.as_bytes(), version)], &mut replies);
                replies.cost(0)
            });
            let reply = replies.get(0).map_err(Clone::clone)?;
            assert_eq!(matches!(reply, Reply::Rejected { .. }), name.contains("rejected"), "{key}");
            assert_eq!(replies.cost(0).round_trips, expected, "{key}");
        }
    }
    Ok(())
}

fn prepare(client: &Client, key: &str, before: Before) -> Result<Version> {
    let version = if before == Before::Unused { 0.into() } else { client.put(key, "1")? };
    if before == Before::Deleted {
        client.delete(key)?;
    }
    Ok(version)
}

fn each_call_takes_its_documented_round_trips(transport: Transport) -> Result<()> {
    let (_node, target) = shaped_node(transport, Shape::new(16 * MIB, 1))?;
    pin_table(&target, |_, call| _ = call())?;
    let (_node, target) =
        shaped_node(transport, Shape { evicts: true, ..Shape::new(16 * MIB, 1) })?;
    pin_table(&target, |_, call| _ = call())
}

/// Each driver has counters of its own, so this runs on Soft-RoCE even where there is a card.
#[cfg(feature = "rdma")]
mod guests {
    use std::{env, process::Command, thread, time::Duration};

    use farkv_tests::harness::programs::{self, output_of};

    use super::*;

    /// Packets received, and two-sided sends and receives.
    fn counters() -> (u64, u64) {
        // The kernel keeps each reading for some milliseconds.
        thread::sleep(Duration::from_millis(30));
        let json = output_of(Command::new("rdma").args(["-j", "statistic", "show"])).unwrap();
        let links: serde_json::Value = serde_json::from_str(&json).unwrap();
        let count = |name| links[0][name].as_u64().unwrap_or_else(|| panic!("no {name} in {json}"));
        (count("rcvd_pkts"), count("rdma_sends") + count("rdma_recvs"))
    }

    #[test]
    fn the_kernel_counts_packets_for_each_verb_and_no_two_sided_send() -> Result<()> {
        if env::var_os("FARKV_IN_GUEST").is_none() {
            let mut guest = Command::new(programs::guest_script());
            guest.env("FARKV_IN_GUEST", "1").arg(env::current_exe()?);
            let report = output_of(guest.args(["--exact", thread::current().name().unwrap()]))?;
            assert!(report.contains("1 passed"), "{report}");
            return Ok(());
        }
        let (_node, target) = shaped_node(Transport::Rdma, Shape::new(16 * MIB, 1))?;
        pin_table(&target, |name, call| {
            let (before, Cost { round_trips, verbs, .. }, after) = (counters(), call(), counters());
            // Both ends are on one device. A verb is a packet, and at least the last of each round
            // trip is answered.
            let (packets, possible) = (after.0 - before.0, verbs + round_trips..=2 * verbs);
            assert!(possible.contains(&packets), "{name}: {packets} packets for {verbs} verbs");
            assert_eq!(after.1, 0, "{name}");
        })
    }
}
