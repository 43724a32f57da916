//! The scenarios of `soak`, small.

use std::{process::Command, time::Duration};

use anyhow::Result;
use bytesize::ByteSize;
use farkv_tests::{
    harness::programs,
    scenarios::{Churn, Flood, Grow, HitRate, Overwrite, Refill, Signals, Workloads},
};
use kv_client::Transport;

use crate::{Ended, scaled};

over!([shm, tcp, rdma]:
    workloads_pass_with_every_value_checked,
    histories_under_sigkill_and_sigstop_are_linearizable,
    a_store_that_is_80_percent_live_takes_overwrites,
    small_and_large_values_each_fill_85_percent,
    the_index_grows_under_readers_with_flat_round_trips,
    putting_and_deleting_leaves_a_tiny_index,
    a_cache_takes_a_flood_while_its_clients_are_killed,
);

over!([shm, tcp]: a_cache_hits_about_as_often_as_lru);

over!([tcp, rdma]: a_new_client_needs_few_verbs);

fn a_new_client_needs_few_verbs(transport: Transport) -> Result<()> {
    let in_full = ["--format 1 verbs --records 400000", "--format 2 verbs --records 400000"];
    for words in scaled(transport, &in_full[..], &["--format 2 verbs --records 20000 --alone"]) {
        let mut soak = Command::new(programs::soak_path());
        soak.args(["--transport", transport.name()]).args(words.split(' '));
        let ended = Ended::of(soak.args(["--cache", "8MiB"]));
        assert!(ended.status == Some(0), "{}{}", ended.text(), ended.errors);
    }
    Ok(())
}

fn workloads_pass_with_every_value_checked(transport: Transport) -> Result<()> {
    Workloads { records: scaled(transport, 1000, 200), server: None }.run(transport)
}

#[test]
#[cfg(feature = "rdma")]
fn workloads_pass_between_two_guests() -> Result<()> {
    farkv_tests::scenarios::Guests { records: 200 }.run()
}

fn histories_under_sigkill_and_sigstop_are_linearizable(transport: Transport) -> Result<()> {
    let lease = Duration::from_millis(scaled(transport, 300, 1000)).into();
    Signals { signals: scaled(transport, 20, 10), clients: 4, lease }.run(transport)
}

fn a_store_that_is_80_percent_live_takes_overwrites(transport: Transport) -> Result<()> {
    let (size, times) = (ByteSize::mib(8), scaled(transport, 5, 1));
    Overwrite { size, times, value_bytes: scaled(transport, 1000, 4000), clients: 2 }.run(transport)
}

fn small_and_large_values_each_fill_85_percent(transport: Transport) -> Result<()> {
    let small_bytes = scaled(transport, 100, 900);
    Refill { size: ByteSize::mib(8), small_bytes, large_bytes: 4096 }.run(transport)
}

fn the_index_grows_under_readers_with_flat_round_trips(transport: Transport) -> Result<()> {
    let keys = scaled(transport, 100_000, 5000);
    Grow { keys, readers: 2, cache: ByteSize::kib(64), no_memory: true }.run(transport)
}

fn putting_and_deleting_leaves_a_tiny_index(transport: Transport) -> Result<()> {
    // Calls on one key take a round trip each. Only the quickest transport gets round the store.
    let times = if transport == Transport::Shm { 100_000 } else { 5000 };
    Churn { size: ByteSize::mib(4), times }.run(transport)
}

fn a_cache_takes_a_flood_while_its_clients_are_killed(transport: Transport) -> Result<()> {
    Flood { size: ByteSize::mib(8), times: scaled(transport, 20, 3) }.run(transport)
}

fn a_cache_hits_about_as_often_as_lru(transport: Transport) -> Result<()> {
    HitRate { size: ByteSize::mib(16), value_bytes: 1000, reads: 20 }.run(transport)
}

#[cfg(target_os = "linux")]
over!([shm, tcp, rdma]: histories_across_kills_of_the_node_are_linearizable, an_upgrade_under_load_loses_no_write);

#[cfg(target_os = "linux")]
fn histories_across_kills_of_the_node_are_linearizable(transport: Transport) -> Result<()> {
    let pace = Duration::from_millis(scaled(transport, 400, 2000)).into();
    farkv_tests::scenarios::Restarts { rounds: 6, pace, other_release: None }.run(transport)
}

#[cfg(target_os = "linux")]
fn an_upgrade_under_load_loses_no_write(transport: Transport) -> Result<()> {
    let pace = Duration::from_millis(scaled(transport, 400, 2000)).into();
    let other_release = Some(farkv_tests::harness::programs::kv_server_path());
    farkv_tests::scenarios::Restarts { rounds: scaled(transport, 6, 2), pace, other_release }
        .run(transport)
}

#[test]
#[cfg(feature = "rdma")]
fn persistent_memory_outlasts_its_guests() -> Result<()> {
    farkv_tests::scenarios::PowerCut { keys: 2500, stage: None }.run()
}

#[test]
#[cfg(feature = "rdma")]
fn a_client_falls_back_and_returns_between_two_guests() -> Result<()> {
    let within = farkv_tests::harness::PATIENCE.into();
    farkv_tests::scenarios::Fallback { rounds: 1, within, lossy_calls: 1000, server: None }.run()
}

#[test]
#[cfg(feature = "rdma")]
fn a_narrow_path_between_two_guests_gets_a_smaller_mtu() -> Result<()> {
    farkv_tests::scenarios::NarrowPath { value_bytes: 300_000, server: None }.run()
}

#[cfg(target_os = "linux")]
over!([shm, tcp, rdma]: a_crowd_leaves_nothing_behind);

#[cfg(target_os = "linux")]
fn a_crowd_leaves_nothing_behind(transport: Transport) -> Result<()> {
    farkv_tests::scenarios::Crowd {
        clients: scaled(transport, 50, 10),
        connections: scaled(transport, 200, 20),
    }
    .run(transport)
}
