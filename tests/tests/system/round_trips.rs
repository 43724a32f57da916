//! What each call costs at the transport.

use anyhow::Result;
use kv_client::{Call, Client, Cost, Replies, Reply, Transport, Version};
use layouts::{Format, Shape};

use crate::{MIB, shaped_node};

over!([shm, tcp, rdma]: each_call_takes_its_documented_round_trips);

#[derive(Clone, Copy, PartialEq)]
enum Before {
    Present,
    Deleted,
    Unused,
}

/// A name, the key's state, the call, its round trips with the caches and without, and its verbs with the
/// caches on format 1 and on format 2.
type Row = (&'static str, Before, for<'a> fn(&'a [u8], Version) -> Call<'a>, [u64; 2], [u64; 2]);

#[rustfmt::skip]
const TABLE: [Row; 15] = [
    ("get", Before::Present, |key, _| Call::get(key), [1, 2], [2, 1]),
    ("get a deleted key", Before::Deleted, |key, _| Call::get(key), [1, 1], [2, 1]),
    ("get an absent key", Before::Unused, |key, _| Call::get(key), [1, 1], [1, 1]),
    ("put a new key", Before::Unused, |key, _| Call::put(key, b"2"), [1, 2], [2, 2]),
    ("put a known key", Before::Present, |key, _| Call::put(key, b"2"), [1, 3], [2, 3]),
    ("delete", Before::Present, |key, _| Call::delete(key), [1, 3], [2, 3]),
    ("contains", Before::Present, |key, _| Call::contains(key), [1, 2], [2, 1]),
    ("metadata", Before::Present, |key, _| Call::metadata(key), [1, 2], [2, 1]),
    ("expire", Before::Present, |key, _| Call::expire(key, None), [2, 3], [4, 4]),
    ("put_if_absent", Before::Unused, |key, _| Call::put_if_absent(key, b"2"), [1, 2], [2, 2]),
    ("put_if_absent, rejected", Before::Present, |key, _| Call::put_if_absent(key, b"2"), [1, 2], [2, 1]),
    ("compare_and_swap", Before::Present, |key, it| Call::compare_and_swap(key, it, b"2"), [2, 3], [4, 4]),
    ("delete_version", Before::Present, |key, it| Call::delete_version(key, it), [2, 3], [3, 3]),
    ("increment", Before::Present, |key, _| Call::increment(key, 1), [2, 3], [4, 4]),
    ("increment a new key", Before::Unused, |key, _| Call::increment(key, 1), [1, 2], [2, 2]),
];

/// Goes through the table. `watch` is given each call to make, which returns its cost.
fn pin_table(
    transport: Transport,
    shape: Shape,
    watch: impl Fn(&str, &mut dyn FnMut() -> Cost),
) -> Result<()> {
    for cache_bytes in [1 << 20, 0] {
        let (_node, target) = shaped_node(transport, shape)?;
        let client = target.client_with(|it| it.cache_bytes(cache_bytes))?;
        // A client's first write fetches a segment, and its third lookup a copy of the page.
        (0..3).try_for_each(|it| client.put([it], "").map(drop))?;
        // On mapped memory the buckets are as near as a cache would be, so shm has none.
        let is_cached = cache_bytes > 0 && transport != Transport::Shm;
        for (name, before, call, trips, verbs) in TABLE {
            // This swap takes along the second mark that the last row has left.
            client.put(format!("before {name}"), "")?;
            let (version, mut replies) = (prepare(&client, name, before)?, Replies::default());
            watch(name, &mut || {
                client.batch(&[call(name.as_bytes(), version)], &mut replies);
                replies.cost(0)
            });
            let (reply, cost) = (replies.get(0).map_err(Clone::clone)?, replies.cost(0));
            let case = format!("{name}, cached: {is_cached}, {cost:?}, {shape:?}");
            assert_eq!(
                matches!(reply, Reply::Rejected { .. }),
                name.contains("rejected"),
                "{case}"
            );
            assert_eq!(cost.round_trips, trips[usize::from(!is_cached)], "{case}");
            if is_cached && !shape.evicts {
                assert_eq!(cost.verbs, verbs[usize::from(shape.format == Format::V2)], "{case}");
            }
        }
    }
    Ok(())
}

fn shape(format: Format, evicts: bool) -> Shape {
    Shape { format, evicts, ..Shape::new(16 * MIB, 1) }
}

fn prepare(client: &Client, key: &str, before: Before) -> Result<Version> {
    let version = if before == Before::Unused { 0.into() } else { client.put(key, "1")? };
    if before == Before::Deleted {
        client.delete(key)?;
    }
    Ok(version)
}

fn each_call_takes_its_documented_round_trips(transport: Transport) -> Result<()> {
    for format in [Format::V1, Format::V2] {
        for evicts in [false, true] {
            pin_table(transport, shape(format, evicts), |_, call| _ = call())?;
        }
    }
    Ok(())
}

/// Each driver has counters of its own, so this runs on Soft-RoCE even where there is a card.
#[cfg(feature = "rdma")]
mod guests {
    use std::{env, process::Command, thread, time::Duration};

    use farkv_tests::{
        data,
        harness::programs::{self, output_of},
    };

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
    fn the_kernel_counts_each_verb_one_read_for_a_get_and_no_two_sided_send() -> Result<()> {
        if env::var_os("FARKV_IN_GUEST").is_none() {
            let mut guest = Command::new(programs::guest_script());
            guest.env("FARKV_IN_GUEST", "1").arg(env::current_exe()?);
            let report = output_of(guest.args(["--exact", thread::current().name().unwrap()]))?;
            assert!(report.contains("1 passed"), "{report}");
            return Ok(());
        }
        for format in [Format::V1, Format::V2] {
            pin_table(Transport::Rdma, shape(format, false), |name, call| {
                let (before, Cost { round_trips, verbs, .. }, after) =
                    (counters(), call(), counters());
                // Both ends are on one device. A verb is a packet, and at least the last of each round
                // trip is answered.
                let (packets, possible) = (after.0 - before.0, verbs + round_trips..=2 * verbs);
                assert!(possible.contains(&packets), "{name}: {packets} packets for {verbs} verbs");
                assert_eq!(after.1, 0, "{name}");
            })?;
        }
        a_get_of_a_key_that_was_never_seen_is_one_read()
    }

    fn a_get_of_a_key_that_was_never_seen_is_one_read() -> Result<()> {
        let (_node, target) = shaped_node(Transport::Rdma, shape(Format::V2, false))?;
        data::put(&target.client()?, 0..110, data::sized(100))?;
        let client = target.client()?;
        data::verify(&client, 100..110, data::sized(100))?;
        let before = counters().0;
        (0..100).try_for_each(|it| data::verify(&client, [it], data::sized(100)).map(drop))?;
        // A READ is a request and a response.
        assert_eq!(counters().0 - before, 2 * 100);
        Ok(())
    }
}
