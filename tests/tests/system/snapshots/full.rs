//! A node loads whatever a node of its size saved.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result};
use farkv_tests::{
    data,
    harness::{Node, programs},
};
use kv_client::{Client, Error, Transport};
use rustix::process::Signal;

use crate::MIB;

const HOUR: Duration = Duration::from_secs(3600);

over!([tcp, rdma]: a_full_store_of_mixed_sizes_comes_back_and_goes_on);

/// The length of each key's value.
type Sizes = fn(u64) -> usize;

/// As many between 16 and 32 bytes as between half of `most` and `most`.
fn mixed(number: u64, most: f64) -> usize {
    (16.0 * (most / 16.0).powf(fastrand::Rng::with_seed(number).f64())) as usize
}

fn values(sizes: Sizes) -> impl Fn(u64) -> Vec<u8> + Copy {
    move |number| data::value(number, 0, sizes(number))
}

/// Puts keys from `first` up until 20 are refused, each third with a time to live.
fn fill(client: &Client, first: u64, sizes: Sizes) -> Result<Vec<u64>> {
    let (mut stored, mut numbers) = (Vec::new(), first..);
    for _ in 0..20 {
        for number in numbers.by_ref() {
            let client = client.with_ttl((number % 3 == 0).then_some(HOUR));
            match client.put(data::key(number), values(sizes)(number)) {
                Err(Error::Full) => break,
                outcome => outcome.map(|_| stored.push(number))?,
            }
        }
    }
    Ok(stored)
}

fn holds(node: &Node, stored: &[u64], sizes: Sizes) -> Result<()> {
    let client = node.target.client()?;
    assert_eq!((node.origin()?, client.stats()?.keys), ("snapshot", stored.len() as u64));
    data::verify(&client, stored.iter().copied(), values(sizes))?;
    assert_eq!(node.target.stats()?.lost_segments, 0);
    node.target.check()
}

fn with_snapshot(path: &Path, transport: Transport, bytes: u64) -> Result<Node> {
    Node::keeping("--snapshot", path, transport, bytes)
}

fn a_full_store_of_mixed_sizes_comes_back_and_goes_on(transport: Transport) -> Result<()> {
    let (folder, sizes): (_, Sizes) = (tempfile::tempdir()?, |it| mixed(it, 131_072.0));
    let mut node = with_snapshot(&folder.path().join("snapshot"), transport, 4 * MIB)?;
    let mut stored = fill(&node.target.client()?, 0, sizes)?;
    node.restart(Signal::TERM)?;
    holds(&node, &stored, sizes)?;

    let client = node.target.client()?;
    for &number in &stored {
        let ttl = client.metadata(data::key(number))?.context("it is there")?.ttl();
        assert_eq!(ttl.is_some_and(|it| it <= HOUR), number % 3 == 0);
    }
    data::delete(&client, stored.extract_if(.., |it| *it % 2 == 0))?;
    let added = fill(&client, 1 << 20, sizes)?;
    assert!(added.iter().map(|&it| sizes(it) as u64).sum::<u64>() > MIB / 2);
    stored.extend(added);
    drop(client);
    node.restart(Signal::TERM)?;
    holds(&node, &stored, sizes)
}

#[test]
fn a_node_of_256_mib_that_was_filled_with_values_of_up_to_2_mib_starts_again() -> Result<()> {
    let (folder, sizes): (_, Sizes) = (tempfile::tempdir()?, |it| mixed(it, 2.0 * MIB as f64));
    let mut node = with_snapshot(&folder.path().join("snapshot"), Transport::Tcp, 256 * MIB)?;
    let stored = fill(&node.target.client()?, 0, sizes)?;
    node.restart(Signal::TERM)?;
    let stats = node.target.client()?.stats()?;
    assert_eq!((node.origin()?, stats.keys), ("snapshot", stored.len() as u64));
    Ok(())
}

/// The node's own snapshot says how its keys were packed, and one from `kv dump` does not.
#[test]
fn each_kind_of_full_store_loads_from_its_own_snapshot_and_from_a_dump() -> Result<()> {
    let kinds: [(u64, Sizes); 4] = [
        (32 * MIB, |it| mixed(it, 262_144.0)),
        // These fill a segment only in the order in which they were written.
        (16 * MIB, |it| [28_000, 20_000, 16_000][it as usize % 3]),
        (16 * MIB, |it| 60_000 + mixed(it, 2.0 * MIB as f64)),
        (8 * MIB, |it| mixed(it + (1 << 30), 40_000.0)),
    ];
    for (bytes, sizes) in kinds {
        let folder = tempfile::tempdir()?;
        let [own, dump] = ["snapshot", "dump"].map(|it| folder.path().join(it));
        let mut node = with_snapshot(&own, Transport::Tcp, bytes)?;
        let stored = fill(&node.target.client()?, 0, sizes)?;
        programs::output_of(node.target.kv().arg("dump").arg(&dump))?;
        node.restart(Signal::TERM)?;
        holds(&node, &stored, sizes)?;
        holds(&with_snapshot(&dump, Transport::Tcp, bytes)?, &stored, sizes)?;
    }
    Ok(())
}

/// Long values leave most of each segment to tiny ones, and no segment to the index. Its pages then
/// fill to the last slot, as they would under no other seed.
#[test]
fn a_store_whose_index_is_full_comes_back() -> Result<()> {
    let (folder, sizes): (_, Sizes) =
        (tempfile::tempdir()?, |it| if it < 1000 { 33_000 } else { 0 });
    let mut node = with_snapshot(&folder.path().join("snapshot"), Transport::Tcp, 4 * MIB)?;
    let client = node.target.client()?;
    let mut stored = fill(&client, 0, sizes)?;
    for round in 1..=10 {
        stored.extend(data::fill(&client, round << 20, values(sizes))?);
    }
    drop(client);
    node.restart(Signal::TERM)?;
    holds(&node, &stored, sizes)
}

#[test]
fn a_store_full_of_tiny_values_loads_under_its_own_seed_and_another() -> Result<()> {
    let (folder, sizes): (_, Sizes) = (tempfile::tempdir()?, |_| 8);
    let [own, dump] = ["snapshot", "dump"].map(|it| folder.path().join(it));
    let mut node = with_snapshot(&own, Transport::Tcp, 4 * MIB)?;
    let stored = data::fill(&node.target.client()?, 0, values(sizes))?;
    programs::output_of(node.target.kv().arg("dump").arg(&dump))?;
    node.restart(Signal::TERM)?;
    holds(&node, &stored, sizes)?;
    holds(&with_snapshot(&dump, Transport::Tcp, 4 * MIB)?, &stored, sizes)
}

#[test]
fn a_cache_evicts_nothing_as_it_loads() -> Result<()> {
    let (folder, sizes): (_, Sizes) = (tempfile::tempdir()?, |it| mixed(it, 131_072.0));
    let path = folder.path().join("snapshot");
    let flags = ["--when-full", "evict", "--snapshot", path.to_str().unwrap()];
    let mut node = Node::flagged(&flags, Transport::Tcp, 16 * MIB)?;
    data::put(&node.target.client()?, 0..2500, values(sizes))?;
    node.process.signal(Signal::TERM)?;
    node.process.finish()?;
    let saved = kv_client::snapshot::verify(std::fs::File::open(&path)?)?.keys;
    node.start_again()?;
    assert!((500..2500).contains(&saved), "{saved}");
    assert_eq!(node.target.client()?.stats()?.keys, saved);
    node.target.check()
}

#[test]
fn a_cache_that_is_smaller_than_its_snapshot_loads_what_it_can() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (path, larger) = (folder.path().join("snapshot"), Node::start(Transport::Tcp, 8 * MIB)?);
    data::put(&larger.target.client()?, 0..1000, data::sized(5000))?;
    programs::output_of(larger.target.kv().arg("dump").arg(&path))?;
    let flags = ["--when-full", "evict", "--snapshot", path.to_str().unwrap()];
    let smaller = Node::flagged(&flags, Transport::Tcp, 4 * MIB)?;
    assert!((300..1000).contains(&smaller.target.client()?.stats()?.keys));
    smaller.target.check()
}

#[test]
#[cfg(target_os = "linux")]
fn a_region_that_has_been_used_and_emptied_takes_a_full_snapshot() -> Result<()> {
    let (folder, sizes): (_, Sizes) = (tempfile::tempdir()?, |it| mixed(it, 131_072.0));
    let [region, path] = ["region", "snapshot"].map(|it| folder.path().join(it));
    let mut saver = with_snapshot(&path, Transport::Shm, 4 * MIB)?;
    let mut user = Node::keeping("--region", &region, Transport::Shm, 4 * MIB)?;
    let stored = fill(&saver.target.client()?, 0, sizes)?;
    data::delete(&user.target.client()?, fill(&user.target.client()?, 1 << 20, sizes)?)?;
    for node in [&mut saver, &mut user] {
        node.process.signal(Signal::TERM)?;
        node.process.finish()?;
    }
    let flags = ["--region", region.to_str().unwrap(), "--snapshot", path.to_str().unwrap()];
    let mut node = Node::flagged(&flags, Transport::Shm, 4 * MIB)?;
    holds(&node, &stored, sizes)?;
    node.restart(Signal::KILL)?;
    assert_eq!(node.origin()?, "reopened");
    data::verify(&node.target.client()?, stored, values(sizes))?;
    node.target.check()
}

#[cfg(target_os = "linux")]
mod last_release {
    use farkv_tests::harness::Release;

    use super::*;

    #[test]
    #[ignore = "needs the last release, which `scripts/test release` builds"]
    fn a_full_store_that_it_saved_is_loaded() -> Result<()> {
        let ([last, _], folder) = (Release::both()?, tempfile::tempdir()?);
        let sizes: Sizes = |it| mixed(it, 2.0 * MIB as f64);
        let path = folder.path().join("snapshot");
        let flags = ["--format", "1", "--snapshot", &path.to_string_lossy()];
        let mut node = Node::flagged(&flags, Transport::Tcp, 256 * MIB)?;
        node.process.kill()?;
        node.start_again_as(last.kv_server())?;
        let stored = fill(&node.target.client()?, 0, sizes)?;
        node.restart(Signal::TERM)?;
        holds(&node, &stored, sizes)
    }
}
