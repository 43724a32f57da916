//! Values beyond one batch, and the caller's own buffers.

pub mod batches;
mod caches;
pub mod ranges;

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use anyhow::Result;
use farkv_tests::{
    data,
    harness::{Node, eventually},
};
use kv_client::{Call, Error, Replies, Reply, Transport};
use layouts::Shape;

use crate::{MIB, scaled, shaped_node, value_of};

over!([shm, tcp, rdma]:
    values_around_every_boundary_come_back,
    lists_of_buffers_work_in_batches_registered_or_not,
    a_reader_sees_one_whole_value_or_another,
    a_batch_of_new_expiries_reads_each_record_twice_at_most,
    a_bulk_put_is_not_starved_by_a_longer_record_of_its_batch,
    a_writer_that_is_killed_leaks_nothing,
    cleaning_moves_bulk_records_and_a_full_store_refuses_a_large_value,
);

/// The bulk value's record is short, so the node gives it a segment with little room. The next put
/// must not close that segment before the bulk value has been written.
fn a_bulk_put_is_not_starved_by_a_longer_record_of_its_batch(transport: Transport) -> Result<()> {
    let node = Node::evicting(transport, 4 * MIB)?;
    let (client, mut replies) = (node.target.client()?, Replies::default());
    let values = [65_536 + 3000, 60_000, 45_000].map(|bytes| data::value(0, 0, bytes));
    for round in 0..scaled(transport, 100, 30) {
        let keys = [0, 1, 2].map(|it| data::key(3 * round + it));
        let calls = [0, 1, 2].map(|it| Call::put(keys[it].as_bytes(), &values[it]));
        client.batch(&calls, &mut replies);
        assert!(replies.iter().all(|it| it.is_ok()), "round {round}: {replies:?}");
    }
    node.target.check()
}

fn with_segments(segment_bytes: u64, region_bytes: u64) -> Shape {
    Shape { segment_bytes: segment_bytes as u32, ..Shape::new(region_bytes, 1) }
}

fn values_around_every_boundary_come_back(transport: Transport) -> Result<()> {
    let segment = scaled(transport, 4 * MIB, MIB / 2);
    let (_node, target) = shaped_node(transport, with_segments(segment, 32 * segment))?;
    let (client, mut replies) = (target.client()?, Replies::default());
    let source = data::value(0, 0, 3 * segment as usize);
    for boundary in [128 << 10, segment as usize, 2 * segment as usize] {
        for bytes in [-72, -65, -64, -33, -32, -1, 0, 1].map(|it| boundary.wrapping_add_signed(it))
        {
            let version = client.put("key", &source[..bytes])?;
            assert!(client.expire("key", Duration::from_secs(3600))?);
            client.batch(&[Call::metadata(b"key")], &mut replies);
            let Ok(Reply::Described(metadata)) = replies.get(0) else { panic!("{replies:?}") };
            assert_eq!((metadata.value_len(), metadata.version()), (bytes, version));
            assert!(replies.cost(0).bytes < 1000, "it read the value");
            assert!(value_of(&client, "key")?.unwrap() == source[..bytes], "{bytes}");
        }
    }
    assert_eq!(client.increment("key", 1), Err(Error::NotANumber));
    assert!(client.delete("key")?);
    eventually("its segments are freed", || Ok(target.stats()?.large_bytes == 0))?;
    target.check()
}

#[test]
fn the_longest_value_is_taken_and_one_byte_more_refused() -> Result<()> {
    let node = Node::start(
        if cfg!(target_os = "linux") { Transport::Shm } else { Transport::Tcp },
        1024 * MIB,
    )?;
    let (client, limit) = (node.target.client()?, 512 << 20);
    let block = data::value(0, 0, MIB as usize);
    let mut parts = vec![&block[..]; 512];
    client.put_slices([7; 4096], &parts)?;
    let value = value_of(&client, [7; 4096])?.unwrap();
    assert!(value.len() == limit && value.chunks(block.len()).all(|it| it == block));
    parts.push(b"!");
    assert_eq!(
        client.put_slices("key", &parts),
        Err(Error::ValueTooLarge { bytes: limit + 1, limit })
    );
    Ok(())
}

fn lists_of_buffers_work_in_batches_registered_or_not(transport: Transport) -> Result<()> {
    let (_node, target) = shaped_node(transport, with_segments(MIB / 4, 16 * MIB))?;
    let (client, mut replies) = (target.client()?, Replies::default());
    let source = data::value(0, 0, 900_000);
    let (mut plain, mut registered) = (vec![0; 2_000_000], client.register(vec![0; 2_000_000])?);
    for memory in [&mut plain[..], &mut registered[..]] {
        let (from, into) = memory.split_at_mut(source.len());
        from.copy_from_slice(&source);
        let (many, few): (Vec<_>, Vec<_>) =
            (from.chunks(999).collect(), from[..100].chunks(7).collect());
        let (first, second) = into.split_at_mut(1_000_001);
        let mut buffers: Vec<_> =
            first.chunks_mut(333_334).chain(second[..200].chunks_mut(99)).collect();
        let calls = [
            Call::put(b"large", b"").parts(&many),
            Call::put(b"small", b"").parts(&few),
            Call::get_into(b"large", 0..3),
            Call::get_into(b"small", 3..5),
            Call::get(b"large"),
            Call::get_into(b"absent", 5..6),
            Call::get_into(b"large", 5..6),
            Call::get_into(b"small", 9..10),
        ];
        client.batch_into(&calls, &mut buffers, &mut replies);
        assert!(matches!(replies.get(2), Ok(Reply::Filled { bytes: 900_000, .. })));
        assert!(matches!(replies.get(3), Ok(Reply::Filled { bytes: 100, .. })));
        assert!(matches!(replies.get(4), Ok(Reply::Value { value, .. }) if value == source));
        assert_eq!(replies.get(5), Ok(Reply::Missing));
        assert_eq!(replies.get(6), Err(&Error::BufferTooSmall { needed: 900_000, capacity: 2 }));
        assert_eq!(replies.get(7), Err(&Error::BufferTooSmall { needed: 100, capacity: 0 }));
        for (buffer, bytes) in [(first, 900_000), (second, 100)] {
            assert!(
                buffer[..bytes] == source[..bytes] && buffer[bytes..].iter().all(|&it| it == 0)
            );
        }
    }
    Ok(())
}

/// Going through the batch takes one verb for each step, and going direct one for each buffer.
#[test]
#[cfg(feature = "rdma")]
fn over_rdma_the_card_reaches_registered_memory_itself_even_in_a_new_session() -> Result<()> {
    let first = Node::start(Transport::Rdma, 8 * MIB)?;
    let (target, client) = (first.target.clone(), first.target.client()?);
    let (mut plain, mut registered) = (vec![1; 1 << 17], client.register(vec![1; 1 << 17])?);
    let verbs_of_least = |value: &[u8]| {
        let mut replies = Replies::default();
        (0..2).for_each(|_| {
            client.batch(
                &[Call::put(b"least", b"").parts(&Vec::from_iter(value.chunks(256)))],
                &mut replies,
            )
        });
        replies.cost(0).verbs >= 16
    };
    let verbs = |memory: &mut [u8]| {
        let (parts, mut replies): (Vec<_>, _) = (memory.chunks(1024).collect(), Replies::default());
        client.batch(&[Call::put(b"key", b"").parts(&parts)], &mut replies);
        let put = replies.cost(0).verbs;
        let mut buffers: Vec<_> = memory.chunks_mut(1024).collect();
        client.batch_into(&[Call::get_into(b"key", 0..128)], &mut buffers, &mut replies);
        assert!(matches!(replies.get(0), Ok(Reply::Filled { .. })), "{replies:?}");
        [put, replies.cost(0).verbs].map(|it| it >= 128)
    };
    assert_eq!((verbs(&mut plain), verbs(&mut registered)), ([false; 2], [true; 2]));
    let least = [&plain[..4096], &registered[..4095], &registered[..4096]];
    assert_eq!(least.map(verbs_of_least), [false, false, true]);
    drop(first);
    let _second = Node::at(&target.address, Transport::Rdma, 8 * MIB, Duration::from_secs(3600))?;
    eventually("it connects again", || Ok(client.contains("key") == Ok(false)))?;
    assert_eq!(verbs(&mut registered), [true; 2]);
    Ok(())
}

over!([shm, tcp, rdma]: nothing_writes_to_a_buffer_after_its_call_has_timed_out);

fn nothing_writes_to_a_buffer_after_its_call_has_timed_out(transport: Transport) -> Result<()> {
    let bytes = scaled(transport, 48, 24) * MIB;
    let (_node, target) = shaped_node(transport, with_segments(MIB, 4 * bytes))?;
    let client = target.client()?;
    let mut buffer = client.register(vec![1; bytes as usize])?;
    client.put("key", &buffer)?;
    // Some of these deadlines pass in the middle of the value, however fast the machine is.
    let mut cut_short = 0;
    for micros in (0..).map(|doublings| 20 << doublings) {
        buffer.fill(0);
        let hasty = client.with_timeout(Duration::from_micros(micros));
        let Err(error) = hasty.get_into_slices("key", &mut [&mut buffer]) else { break };
        assert!(matches!(error, Error::NotApplied(_)), "{error}");
        cut_short += usize::from(buffer[0] == 1);
        buffer.fill(0);
        // This waits for whatever the lane still had in flight.
        assert!(client.contains("key")?);
        assert!(!buffer.contains(&1), "after {micros} µs");
    }
    assert!(cut_short > 0 && !buffer.contains(&0));
    Ok(())
}

fn a_batch_of_new_expiries_reads_each_record_twice_at_most(transport: Transport) -> Result<()> {
    let (_node, target) = shaped_node(transport, with_segments(MIB, 48 * MIB))?;
    let (client, mut replies, count) =
        (target.client()?, Replies::default(), scaled(transport, 16, 8));
    data::put(&client, 0..count, data::sized(900_000))?;
    let keys: Vec<_> = (0..count).map(data::key).collect();
    client.batch(
        &keys.iter().map(|it| Call::expire(it.as_bytes(), None)).collect::<Vec<_>>(),
        &mut replies,
    );
    assert!(replies.iter().all(|it| matches!(it, Ok(Reply::Present(_)))));
    let bytes: u64 = (0..keys.len()).map(|index| replies.cost(index).bytes).sum();
    assert!(bytes < 4 * count * MIB, "{bytes}");
    Ok(())
}

fn a_reader_sees_one_whole_value_or_another(transport: Transport) -> Result<()> {
    let node = Node::start(transport, 4 * MIB)?;
    let (reader, is_over) = (node.target.client()?, AtomicBool::new(false));
    let value = |round: u8| vec![round; 150_000 + 1000 * usize::from(round)];
    reader.put("key", value(0))?;
    thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let write = |client: kv_client::Client| {
                (1..scaled(transport, 250, 40))
                    .try_for_each(|round| client.put("key", value(round)).map(drop))
            };
            let result = node.target.client().and_then(|client| Ok(write(client)?));
            is_over.store(true, Ordering::Relaxed);
            result
        });
        let mut latest = 0;
        while !is_over.load(Ordering::Relaxed) {
            let found = value_of(&reader, "key")?.unwrap();
            assert!(found[0] >= latest && found == value(found[0]));
            latest = found[0];
        }
        writer.join().unwrap()
    })
}

fn a_writer_that_is_killed_leaks_nothing(transport: Transport) -> Result<()> {
    let Node { target, .. } = &Node::start(transport, scaled(transport, 256, 64) * MIB)?;
    let (client, bytes) = (target.client()?, 4 * MIB);
    for round in 0..scaled(transport, 8, 2) {
        let mut writer = target.worker(&[
            "flood",
            &round.to_string(),
            &bytes.to_string(),
            &bytes.to_string(),
        ])?;
        while target.stats()?.large_bytes == 0 {}
        // It may have filled the store and ended, if this thread was slow.
        _ = writer.kill();
        eventually("it is fenced", || Ok(target.stats()?.clients == 1))?;
        eventually("only whole values hold segments", || {
            let stats = client.stats()?;
            Ok(stats.node.large_bytes == stats.keys * bytes)
        })?;
        target.check()?;
        client.scan("").try_for_each(|key| client.delete(key?).map(drop))?;
        eventually("all is freed", || Ok(target.stats()?.large_bytes == 0))?;
    }
    Ok(())
}

fn cleaning_moves_bulk_records_and_a_full_store_refuses_a_large_value(
    transport: Transport,
) -> Result<()> {
    let (_node, target) = shaped_node(transport, with_segments(MIB / 2, 12 * MIB))?;
    let client = target.client()?;
    let value = |number: u64| data::value(number, 0, 140_000 + (number as usize % 2) * (1 << 19));
    // Each shares its segment with records that soon die.
    for number in 0..10 {
        data::put(&client, [number], value)?;
        (0..2).try_for_each(|_| client.put("brief", value(0)).map(drop))?;
    }
    let filler = data::fill(&client, 100, data::sized(60_000))?;
    assert!(target.stats()?.moved_bytes >= 10 * 140_000);
    assert_eq!(client.put("more", vec![0; 2 * MIB as usize]), Err(Error::Full));
    data::delete(&client, filler)?;
    client.put("more", vec![0; 2 * MIB as usize])?;
    data::verify(&client, 0..10, value)?;
    target.check()
}
