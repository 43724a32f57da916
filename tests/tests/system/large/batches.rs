//! The large values of a batch move together.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
};

use anyhow::Result;
use farkv_tests::{
    data,
    harness::{Way, relay},
};
use kv_client::{AsyncClient, Call, Transport};
use layouts::{Format, Shape};

use crate::{MIB, shaped_node};

const VALUE_BYTES: usize = 256 << 10;

/// It counts on the wire, and on the session's connection too: each time that a client sends after the node has.
#[test]
fn over_tcp_32_values_take_6_round_trips_to_get_and_12_to_put() -> Result<()> {
    for format in [Format::V1, Format::V2] {
        let shape = Shape { format, evicts: true, ..Shape::new(1024 * MIB, 1) };
        let ((_node, target), trips) =
            (shaped_node(Transport::Tcp, shape)?, Arc::new(AtomicU64::new(0)));
        let total = trips.clone();
        let target = relay(&target, move || {
            let (total, was_answered) = (total.clone(), AtomicBool::new(true));
            move |way, _: &[u8]| {
                if was_answered.swap(way == Way::ToClient, SeqCst) && way == Way::ToNode {
                    total.fetch_add(1, SeqCst);
                }
            }
        })?;
        let count = |work: &dyn Fn() -> Result<()>| {
            trips.store(0, SeqCst);
            work().map(|()| trips.load(SeqCst))
        };
        let (writer, reader, value) =
            (target.client()?, target.client()?, data::sized(VALUE_BYTES));
        // Each opens its lane.
        [&writer, &reader].iter().try_for_each(|it| it.contains("absent").map(drop))?;
        let put = count(&|| data::put(&writer, 0..32, value).map(drop))?;
        let replace = count(&|| data::put(&reader, 0..32, value).map(drop))?;
        let get = count(&|| data::verify(&writer, 0..32, value).map(drop))?;
        let keys = Vec::from_iter((0..32).map(data::key));
        let calls = Vec::from_iter(keys.iter().map(|it| Call::get(it.as_bytes())));
        let (tasks, runtime) = (AsyncClient::from(reader), tokio::runtime::Runtime::new()?);
        runtime.block_on(tasks.batch(&[Call::contains(b"absent"); 2]));
        let get_async = count(&|| {
            let replies = runtime.block_on(tasks.batch(&calls));
            Ok(replies.iter().try_for_each(|it| it.map(drop).map_err(Clone::clone))?)
        })?;
        let all =
            format!("format {format}: {put} and {replace} to put, {get} and {get_async} to get");
        println!("{all}");
        assert!(put.max(replace) <= 12 && (2..=6).contains(&get.max(get_async)), "{all}");
    }
    Ok(())
}

over!([tcp, rdma]: each_value_of_a_batch_has_few_round_trips);

fn each_value_of_a_batch_has_few_round_trips(transport: Transport) -> Result<()> {
    for format in [Format::V1, Format::V2] {
        let shape = Shape { format, segment_bytes: MIB as u32, ..Shape::new(64 * MIB, 1) };
        let (_node, target) = shaped_node(transport, shape)?;
        move_together(&target.client()?)?;
    }
    Ok(())
}

/// Puts and gets a batch from registered memory, and bounds the round trips of each of its calls.
pub fn move_together(client: &kv_client::Client) -> Result<()> {
    let (source, keys) =
        (data::value(0, 0, 32 * VALUE_BYTES), Vec::from_iter((0..32).map(data::key)));
    let (mut memory, mut replies) =
        (client.register(source.clone())?, kv_client::Replies::default());
    let most = |replies: &kv_client::Replies| {
        assert!(replies.iter().all(|it| it.is_ok()), "{replies:?}");
        (0..32).map(|it| replies.cost(it).round_trips).max()
    };
    let puts =
        keys.iter().zip(memory.chunks(VALUE_BYTES)).map(|(key, it)| Call::put(key.as_bytes(), it));
    client.batch(&Vec::from_iter(puts), &mut replies);
    let put = most(&replies);
    memory.fill(0);
    let gets = (0..).zip(&keys).map(|(at, key)| Call::get_into(key.as_bytes(), at..at + 1));
    client.batch_into(
        &Vec::from_iter(gets),
        &mut Vec::from_iter(memory.chunks_mut(VALUE_BYTES)),
        &mut replies,
    );
    assert!(
        put <= Some(12) && most(&replies) <= Some(6),
        "{put:?} to put, {:?} to get",
        most(&replies)
    );
    assert!(*memory == *source);
    Ok(())
}
