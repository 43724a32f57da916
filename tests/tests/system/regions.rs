//! A store in a file: what it outlasts, and what is refused.

use std::{fs, path::Path, time::Duration};

use anyhow::Result;
use farkv_tests::{
    data,
    fixtures::reboot,
    harness::{self, Node, eventually, programs},
};
use kv_client::Transport;
use rustix::process::Signal;
use tempfile::tempdir_in;

use crate::{Ended, MIB, scaled, value_of};

over!([shm, tcp, rdma]: everything_outlasts_the_node_and_its_clients_come_back);
over!([shm, tcp]: a_file_on_a_disk_needs_no_audit_after_a_clean_stop);

const MEMORY: &str = "/dev/shm";
const DISK: &str = "/var/tmp";

fn everything_outlasts_the_node_and_its_clients_come_back(transport: Transport) -> Result<()> {
    let folder = tempdir_in(MEMORY)?;
    let mut node = Node::keeping("--region", &folder.path().join("region"), transport, 8 * MIB)?;
    let (client, large) = (node.target.client()?, data::value(0, 0, 500_000));
    let (keys, hour) = (0..scaled(transport, 5000, 500), Duration::from_secs(3600));
    assert_eq!(node.origin()?, "new");
    data::put(&client, keys.clone(), data::sized(100))?;
    let mut versions = vec![client.with_ttl(hour).put("large", &large)?];
    for signal in [Signal::TERM, Signal::KILL, Signal::KILL] {
        client.with_ttl(Duration::from_secs(1)).put("brief", &large)?;
        node.restart(signal)?;
        assert_eq!(node.origin()?, "reopened");
        data::verify(&client, keys.clone(), data::sized(100))?;
        let metadata = client.metadata("large")?.unwrap();
        assert!(metadata.version() == versions[0] && metadata.ttl().is_some_and(|it| it < hour));
        assert!(value_of(&client, "large")?.unwrap() == large);
        let version = client.put("key", "value")?;
        assert!(!versions.contains(&version));
        versions.push(version);
    }
    assert!(client.delete("large")?);
    eventually("large values are freed", || Ok(node.target.stats()?.large_bytes == 0))?;
    let stored = data::fill(&client, keys.end, data::sized(8000))?;
    assert!(stored.len() as u64 * 8000 > 6 * MIB, "memory was lost: {}", stored.len());
    node.target.check()
}

#[test]
fn a_client_that_slept_through_a_restart_with_the_region_mapped_harms_nothing() -> Result<()> {
    let folder = tempdir_in(MEMORY)?;
    let mut node =
        Node::keeping("--region", &folder.path().join("region"), Transport::Shm, 4 * MIB)?;
    let mut sleeper = node.target.worker(&["obey"])?;
    assert_eq!(sleeper.ask("put key old")?, "done");
    sleeper.stop()?;
    node.restart(Signal::KILL)?;
    let client = node.target.client()?;
    client.put("key", "new")?;
    data::put(&client, (0..100).cycle().take(1000), data::sized(20_000))?;
    sleeper.tell("put other value")?;
    sleeper.resume()?;
    assert_eq!((sleeper.line()?, sleeper.ask("get key")?), ("done".into(), "new".into()));
    data::verify(&client, 0..100, data::sized(20_000))?;
    node.target.check()
}

fn a_file_on_a_disk_needs_no_audit_after_a_clean_stop(transport: Transport) -> Result<()> {
    let folder = tempdir_in(DISK)?;
    let path = folder.path().join("region");
    let mut node = Node::keeping("--region", &path, transport, 8 * MIB)?;
    let client = node.target.client()?;
    data::put(&client, 0..5000, data::sized(100))?;
    data::put(&client, 5000..5003, data::sized(200_000))?;
    for (signal, origin) in [(Signal::TERM, "reopened"), (Signal::KILL, "audited")] {
        node.process.signal(signal)?;
        node.process.wait()?;
        reboot(&path)?;
        node.start_again()?;
        assert_eq!(node.origin()?, origin);
        data::verify(&client, 0..5000, data::sized(100))?;
        data::verify(&client, 5000..5003, data::sized(200_000))?;
    }
    node.target.check()
}

#[test]
fn any_mix_of_old_and_new_blocks_is_audited_into_a_sound_store_and_its_losses_are_told()
-> Result<()> {
    use kv_server::{Config, Origin, Server};
    let folder = tempdir_in(DISK)?;
    let path = folder.path().join("region");
    let mut node = Node::keeping("--region", &path, Transport::Shm, 8 * MIB)?;
    let value =
        |number: u64, round| data::value(number, round, if number < 4 { 150_000 } else { 300 });
    let (client, mut images) = (node.target.client()?, Vec::new());
    for round in 0..5 {
        data::put(
            &client,
            (0..2000 * (round + 1)).filter(|it| it % 5 >= round || *it >= 2000 * round),
            |it| value(it, round),
        )?;
        images.push(fs::read(&path)?);
    }
    node.process.kill()?;
    let (mut lost_keys, mut lost_pages) = (0, 0);
    for seed in 0..12 {
        let (mut rng, mut mixed) = (fastrand::Rng::with_seed(seed), images[4].clone());
        for (at, block) in (0..).step_by(4096).zip(mixed.chunks_mut(4096)) {
            if rng.u64(..2 << (seed % 6)) == 0 {
                block.copy_from_slice(&images[rng.usize(..4)][at..][..4096]);
            }
        }
        fs::write(&path, mixed)?;
        reboot(&path)?;
        let server = Server::start(Config::default().region(&path).listen("127.0.0.1:0"))?;
        let Origin::Audited(audit) = server.origin() else { panic!("{:?}", server.origin()) };
        (lost_keys, lost_pages) = (lost_keys + audit.lost_keys, lost_pages + audit.lost_pages);
        let client = kv_client::Client::connect(server.address())?;
        let report = client.check()?;
        assert_eq!((report.keys, report.damage), (audit.kept_keys, Vec::new()), "seed {seed}");
        assert!(seed % 6 < 5 || audit.kept_keys > 5000, "{audit:?}");
        for number in 0..10_000 {
            let found = value_of(&client, data::key(number))?;
            assert!(found.is_none_or(|it| (0..5).any(|round| it == value(number, round))));
        }
        data::put(&client, (0..12_000).cycle().take(30_000), data::sized(300))?;
        data::verify(&client, 0..12_000, data::sized(300))?;
        assert_eq!(client.check()?.faults, 0, "seed {seed}");
    }
    assert!(lost_keys > 0 && lost_pages > 0);
    Ok(())
}

/// The log is saved with the marks of a later write, and the index without its swaps.
#[test]
fn a_mark_that_was_saved_without_its_swap_loses_no_key() -> Result<()> {
    let folder = tempdir_in(DISK)?;
    let path = folder.path().join("region");
    let flags = ["--format", "2", "--region", &path.to_string_lossy()];
    let mut node = Node::flagged(&flags, Transport::Shm, 4 * MIB)?;
    let client = node.target.client()?;
    data::put(&client, 0..100, data::sized(100))?;
    let mut mixed = fs::read(&path)?;
    data::put(&client, 0..100, data::sized(200))?;
    node.process.kill()?;
    let (later, mut changed) = (fs::read(&path)?, 0);
    for number in 0..100 {
        let record = [data::key(number).into_bytes(), data::sized(100)(number)].concat();
        let key = mixed.windows(record.len()).position(|it| it == record).unwrap();
        let mark = key - layouts::record::HEADER_BYTES + 7;
        changed += u32::from(std::mem::replace(&mut mixed[mark], later[mark]) != later[mark]);
    }
    assert_eq!(changed, 100);
    fs::write(&path, mixed)?;
    reboot(&path)?;
    node.start_again()?;
    assert_eq!(node.origin()?, "audited");
    data::delete(&client, data::fill(&client, 100, data::sized(1000))?)?;
    data::fill(&client, 100_000, data::sized(1000))?;
    data::verify(&client, 0..100, data::sized(100))?;
    node.target.check()
}

#[test]
fn a_copy_that_was_taken_while_the_node_ran_is_audited_and_one_taken_after_its_death_is_not()
-> Result<()> {
    let folder = tempdir_in(MEMORY)?;
    let [path, early, late] = ["region", "early", "late"].map(|name| folder.path().join(name));
    let mut node = Node::keeping("--region", &path, Transport::Tcp, 4 * MIB)?;
    node.target.client()?.put("key", "value")?;
    fs::copy(&path, &early)?;
    refused(&early, &[], "take one while the node is stopped");
    node.process.kill()?;
    fs::copy(&path, &late)?;
    for (copy, origin) in [(early, "audited"), (late, "reopened")] {
        let node = Node::keeping("--region", &copy, Transport::Tcp, 4 * MIB)?;
        assert_eq!(node.origin()?, origin);
        assert_eq!(value_of(&node.target.client()?, "key")?.unwrap(), b"value");
    }
    Ok(())
}

fn refused(path: &Path, flags: &[&str], words: &str) {
    let before = fs::read(path).ok();
    let mut command = programs::kv_server();
    Ended::of(command.args(["--listen", "127.0.0.1:0", "--region"]).arg(path).args(flags))
        .failed_with(words);
    assert!(fs::read(path).ok() == before, "it changed the file, and said {words:?}");
}

#[test]
fn what_cannot_be_opened_is_refused_with_its_cause_and_left_as_it_was() -> Result<()> {
    let (memory, disk) = (tempdir_in(MEMORY)?, tempdir_in(DISK)?);
    let [path, other] = ["region", "other"].map(|name| memory.path().join(name));
    let mut node = Node::keeping("--region", &path, Transport::Tcp, 4 * MIB)?;
    node.target.client()?.put("key", "value")?;
    node.process.stop()?;
    refused(&path, &[], "another node is using it");
    node.process.kill()?;
    refused(&path, &["--size", "8MiB"], "its size is 4.0 MiB");
    refused(&path, &["--when-full", "evict"], "made to refuse");
    let other_format = (3 - harness::format() as u32).to_string();
    refused(&path, &["--format", &other_format], "move the keys to a new region");
    refused(&path, &["--format", "3"], "format is 1 or 2");
    refused(&path, &["--durability", "flush"], "needs a devdax device");

    let sound = fs::read(&path)?;
    let changed = |at: usize| [&sound[..at], &[sound[at] ^ 2], &sound[at + 1..]].concat();
    for (bytes, words) in [
        (b"some notes\n".to_vec(), "not a FarKV region"),
        (vec![0; 4 << 20], "not a FarKV region"),
        ([&sound[..8], &[9], &sound[9..]].concat(), "it has format 9"),
        (changed(24), "header is damaged"),
        (sound[..3 << 20].to_vec(), "cut short"),
    ] {
        fs::write(&other, bytes)?;
        refused(&other, &[], words);
    }
    refused(memory.path(), &[], "directory");
    refused("/dev/null".as_ref(), &[], "neither a regular file nor a devdax device");
    for folder in [&memory, &disk] {
        refused(&folder.path().join("new"), &["--size", "16TiB"], "choose a smaller size");
    }
    refused(&disk.path().join("new"), &["--transport", "rdma"], "tmpfs, hugetlbfs or devdax");
    refused(&disk.path().join("new"), &["--size", "4MiB", "--transport", "shm,rdma"], "tmpfs");
    refused(&memory.path().join("new"), &["--size", "4MiB", "--transport", "shm,rdma"], "together");

    node.start_again()?;
    assert_eq!(value_of(&node.target.client()?, "key")?.unwrap(), b"value");
    Ok(())
}
