//! A full cache of large values: how much it holds, and which.

use std::ops::Range;

use anyhow::Result;
use farkv_tests::{
    data,
    harness::{Node, Target},
};
use kv_client::{Client, Transport};
use layouts::{Format, Shape};

use crate::{MIB, scaled, shaped_node};

over!([shm, tcp, rdma]:
    new_values_push_out_the_oldest_that_were_read_and_nothing_is_copied,
    what_was_just_written_or_touched_outlasts_a_tenth_of_the_store,
    values_in_steady_use_outlast_a_flood_of_unread_ones,
    memory_passes_between_all_sizes,
);

fn put(client: &Client, numbers: Range<u64>, value: &[u8]) -> Result<()> {
    Ok(numbers.into_iter().try_for_each(|it| client.put(data::key(it), value).map(drop))?)
}

fn present(client: &Client, numbers: Range<u64>) -> Result<Vec<u64>> {
    let all = numbers.map(|it| Ok(client.contains(data::key(it))?.then_some(it)));
    all.filter_map(Result::transpose).collect()
}

/// One store takes each size in turn. A node evicts further ahead of a faster writer, up to 1/32 of the store.
#[test]
#[cfg(target_os = "linux")]
fn a_full_cache_is_90_percent_payload() -> Result<()> {
    let node =
        Node::flagged(&["--when-full", "evict", "--format", "2"], Transport::Shm, 1024 * MIB)?;
    let (client, mut next) = (node.target.client()?, 0);
    let sizes = [(1024, 90), (2048, 90), (2560, 90), (64, 88), (65, 88), (333, 88), (16 << 10, 88)];
    for (bytes, least) in sizes.map(|(kibibytes, least)| (kibibytes << 10, least)) {
        let (first, value, mut payload) = (next, vec![7; bytes as usize], 0);
        // It evicts some segments at a time, so the figure is the mean of several moments.
        for (index, more) in [1200 * MIB].into_iter().chain([11 * MIB; 8]).enumerate() {
            put(&client, next..next + more.div_ceil(bytes), &value)?;
            next += more.div_ceil(bytes);
            payload +=
                if index > 0 { present(&client, first..next)?.len() as u64 * bytes / 8 } else { 0 };
        }
        let percent = 100.0 * payload as f64 / (1024 * MIB) as f64;
        println!("{bytes} bytes: {percent:.1}%");
        assert!(percent >= f64::from(least), "{bytes} bytes: {percent:.1}%");
    }
    Ok(())
}

fn cache(transport: Transport, format: Format) -> Result<(kv_server::Server, Target, u64)> {
    let bytes = scaled(transport, 128, 24) * MIB;
    let (node, target) =
        shaped_node(transport, Shape { format, evicts: true, ..Shape::new(bytes, 1) })?;
    Ok((node, target, bytes))
}

/// Writes until the first key is evicted, and returns how many were written.
fn fill(target: &Target, client: &Client, value: &[u8]) -> Result<u64> {
    let (step, mut count) = ((MIB / 4).div_ceil(value.len() as u64), 0);
    while target.stats()?.evicted_keys == 0 {
        put(client, count..count + step, value)?;
        count += step;
    }
    Ok(count)
}

fn new_values_push_out_the_oldest_that_were_read_and_nothing_is_copied(
    transport: Transport,
) -> Result<()> {
    for format in [Format::V1, Format::V2] {
        let (_node, target, bytes) = cache(transport, format)?;
        let (client, value) = (target.client()?, vec![7; scaled(transport, MIB, MIB / 4) as usize]);
        let count = fill(&target, &client, &value)?;
        (0..count).try_for_each(|it| client.get(data::key(it)).map(drop))?;
        let (new, before) =
            (count..count + bytes / 8 / value.len() as u64, target.stats()?.moved_bytes);
        put(&client, new.clone(), &value)?;
        assert_eq!(present(&client, new.clone())?, Vec::from_iter(new), "format {format}");
        let copied = target.stats()?.moved_bytes - before;
        println!("format {format}: {copied} bytes copied for {} written", bytes / 8);
        assert!(copied < bytes / 80, "format {format}: {copied}");
        let old = present(&client, 0..count)?;
        assert!(
            old.iter().filter(|&&it| it >= count / 2).count() as u64 == count - count / 2,
            "{old:?}"
        );
    }
    Ok(())
}

/// The touched keys are the oldest, and every other key has been read.
fn what_was_just_written_or_touched_outlasts_a_tenth_of_the_store(
    transport: Transport,
) -> Result<()> {
    let cases = [(Format::V1, 200_000), (Format::V2, 200_000), (Format::V2, 20_000)];
    for (format, value_bytes) in cases {
        let (_node, target, bytes) = cache(transport, format)?;
        let value = vec![7; value_bytes];
        // An eviction that is under way would pass a touch by. It ends with the client that has its job.
        let count = fill(&target, &target.client()?, &value)?;
        let client = target.client()?;
        let old = present(&client, 0..count)?;
        old.iter().try_for_each(|&it| client.get(data::key(it)).map(drop))?;
        let touched = &old[..old.len() / 16];
        for &number in touched {
            let is_present = match number % 2 {
                0 => client.touch(data::key(number))?,
                _ => !client.put_or_touch(data::key(number), "")?.is_applied(),
            };
            assert!(is_present, "{number} of {count}");
        }
        let new = count..count + bytes / 10 / value_bytes as u64;
        put(&client, new.clone(), &value)?;
        let left = present(&client, 0..new.end)?;
        for number in touched.iter().copied().chain(new.clone()) {
            assert!(
                left.contains(&number),
                "format {format}, {value_bytes} bytes: {number} has gone"
            );
        }
        assert!(left.len() < old.len() + new.count(), "nothing was evicted");
    }
    Ok(())
}

/// They are the oldest and lie together, so eviction passes many segments that are all in use.
fn values_in_steady_use_outlast_a_flood_of_unread_ones(transport: Transport) -> Result<()> {
    for (format, value_bytes) in
        [(Format::V1, 700_000), (Format::V2, 200_000), (Format::V2, 20_000)]
    {
        let (_node, target, bytes) = cache(transport, format)?;
        let (client, value) = (target.client()?, vec![7; value_bytes]);
        let share = |sixteenths: u64| bytes / 16 * sixteenths / value_bytes as u64;
        put(&client, 0..share(6), &value)?;
        for step in 6..scaled(transport, 40, 20) {
            for number in 0..share(6) {
                let found = client.get_range(data::key(number), 0..0)?;
                assert!(
                    found.is_some(),
                    "format {format}, {value_bytes} bytes: {number} at step {step}"
                );
            }
            put(&client, share(step)..share(step + 1), &value)?;
        }
        assert!(target.stats()?.evicted_keys > 0);
    }
    Ok(())
}

/// Deleting every other value leaves a hole in each segment, which only evacuation can give to records.
fn memory_passes_between_all_sizes(transport: Transport) -> Result<()> {
    let shape = Shape {
        format: Format::V2,
        segment_bytes: MIB as u32 / 4,
        ..Shape::new(scaled(transport, 64, 16) * MIB, 1)
    };
    let (_node, target) = shaped_node(transport, shape)?;
    let (client, large, small) = (target.client()?, data::sized(64 << 10), data::sized(4000));
    let (kept, deleted): (Vec<_>, _) =
        data::fill(&client, 0, large)?.into_iter().partition(|it| it % 2 == 0);
    let freed = deleted.len() << 16;
    data::delete(&client, deleted)?;
    let records = data::fill(&client, 1 << 20, small)?;
    assert!(records.len() * 4000 > freed / 10 * 8, "{} records in {freed} bytes", records.len());
    data::verify(&client, kept, large)?;
    data::delete(&client, records)?;
    client.put("large", vec![7; freed / 10 * 8])?;
    target.check()
}
