//! Many writers, and the memory that each holds.

use anyhow::Result;
use bytesize::ByteSize;
use farkv_tests::{
    data,
    harness::{Node, PATIENCE, eventually},
    scenarios::{BusyWriters, LargeInTurn, LightWriters},
};
use kv_client::Transport;

use crate::{MIB, scaled};

over!([shm, tcp, rdma]:
    a_client_holds_spares_only_once_it_has_filled_a_segment,
    clients_that_put_a_byte_each_cost_a_cache_no_key,
    a_cache_stays_full_under_more_writers_than_it_can_open_segments_for,
    a_large_value_is_served_in_its_turn_among_small_ones,
);

fn a_client_holds_spares_only_once_it_has_filled_a_segment(transport: Transport) -> Result<()> {
    let Node { target, .. } = &Node::start(transport, 4 * MIB)?;
    let client = target.client()?;
    data::put(&client, 0..10, data::sized(4000))?;
    assert_eq!(target.stats()?.open_segments, 1);
    data::put(&client, 10..20, data::sized(4000))?;
    eventually("it has spares", || Ok(target.stats()?.open_segments > 1))
}

fn clients_that_put_a_byte_each_cost_a_cache_no_key(transport: Transport) -> Result<()> {
    // It has about 60 segments, and 30 are free.
    let clients = scaled(transport, 100, 32);
    LightWriters { size: ByteSize::mib(4), clients, value_bytes: 4000 }.run(transport)
}

fn a_cache_stays_full_under_more_writers_than_it_can_open_segments_for(
    transport: Transport,
) -> Result<()> {
    let (threads, times) = scaled(transport, (64, 2), (32, 1));
    let (size, timeout) = (ByteSize::mib(16), PATIENCE.into());
    BusyWriters { size, threads, times, value_bytes: 8000, timeout }.run(transport)
}

fn a_large_value_is_served_in_its_turn_among_small_ones(transport: Transport) -> Result<()> {
    let (size, large, timeout) = (ByteSize::mib(8), ByteSize::kib(256), PATIENCE.into());
    let times = scaled(transport, 3, 1);
    LargeInTurn { size, large, times, writers: 4, value_bytes: 4000, timeout }.run(transport)
}
