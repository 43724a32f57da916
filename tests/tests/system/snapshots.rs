//! `kv dump`, `kv restore`, and a node's own snapshot.

mod full;
#[cfg(target_os = "linux")]
mod saving;

use std::{
    fs,
    ops::ControlFlow,
    process::{Command, Stdio},
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use anyhow::Result;
use farkv_tests::{
    data,
    harness::{Node, PATIENCE, Target, eventually, programs},
};
use kv_client::{Transport, snapshot};
use rustix::process::Signal;

use crate::{Ended, MIB, scaled, value_of};

over!([shm, tcp, rdma]:
    a_dump_under_writers_restores_into_a_store_of_another_size,
    a_large_value_that_keeps_changing_is_dumped_with_its_own_expiry,
    a_node_saves_every_acknowledged_write_as_it_stops_and_loads_it_again,
);

fn kv(target: &Target, command: &str, file: impl AsRef<std::ffi::OsStr>) -> Ended {
    Ended::of(target.kv().arg(command).arg(file))
}

fn a_large_value_that_keeps_changing_is_dumped_with_its_own_expiry(
    transport: Transport,
) -> Result<()> {
    let (old, new) = (Node::start(transport, 8 * MIB)?, Node::start(transport, 4 * MIB)?);
    let (client, copy, is_over) =
        (old.target.client()?, new.target.client()?, AtomicBool::new(false));
    let put = |expires: bool| {
        client.with_ttl(expires.then_some(30 * PATIENCE)).put("hot", [u8::from(expires); 20_000])
    };
    put(false)?;
    let dumps = thread::scope(|scope| {
        scope.spawn(|| {
            (0..)
                .take_while(|_| !is_over.load(Ordering::Relaxed))
                .try_for_each(|it| put(it % 2 == 0).map(drop))
        });
        let dump = |_| {
            let mut bytes = Vec::new();
            client.dump(&mut bytes, |_| ControlFlow::Continue(())).map(|_| bytes)
        };
        let dumps: Result<Vec<_>, _> = (0..20).map(dump).collect();
        is_over.store(true, Ordering::Relaxed);
        dumps
    })?;
    for bytes in dumps {
        assert_eq!(copy.restore_unchecked(&bytes[..])?.keys, 1);
        let expires = copy.metadata("hot")?.unwrap().ttl().is_some();
        assert!(value_of(&copy, "hot")?.unwrap() == [u8::from(expires); 20_000]);
    }
    Ok(())
}

fn a_dump_under_writers_restores_into_a_store_of_another_size(transport: Transport) -> Result<()> {
    let (old, new) = (Node::start(transport, 8 * MIB)?, Node::start(transport, 40 * MIB)?);
    let (client, keys, hour) =
        (old.target.client()?, scaled(transport, 5000, 500), Duration::from_secs(3600));
    let odd = [
        (vec![0], vec![]),
        (vec![b'\n'; 4096], data::value(0, 0, 20_000)),
        (vec![255], data::value(1, 0, 1_500_000)),
    ];
    data::put(&client, 0..keys, data::sized(100))?;
    odd.iter().try_for_each(|(key, value)| client.with_ttl(hour).put(key, value).map(drop))?;
    client.with_ttl(Duration::ZERO).put("expired", "")?;
    let (folder, is_over) = (tempfile::tempdir()?, AtomicBool::new(false));
    let path = folder.path().join("snapshot");
    thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let rounds = (0..).take_while(|_| !is_over.load(Ordering::Relaxed));
            data::put(&client, rounds.map(|it: u64| it * 7 % (4 * keys)), data::sized(100))
        });
        let dumped = kv(&old.target, "dump", &path);
        is_over.store(true, Ordering::Relaxed);
        dumped.is(0, "");
        writer.join().unwrap()
    })?;
    assert_eq!(fs::read_dir(&folder)?.count(), 1);
    kv(&new.target, "restore", &path).is(0, "");

    let copy = new.target.client()?;
    assert_eq!(copy.stats()?.keys, snapshot::verify(fs::File::open(&path)?)?.keys);
    data::verify(&copy, 0..keys, data::sized(100))?;
    for (key, value) in odd {
        let [ours, theirs] =
            [&client, &copy].map(|it| it.metadata(&key).unwrap().unwrap().ttl().unwrap());
        assert!(
            theirs < hour
                && theirs.abs_diff(ours) < PATIENCE
                && value_of(&copy, &key)? == Some(value)
        );
    }
    assert!(!copy.contains("expired")? && copy.metadata(data::key(0))?.unwrap().ttl().is_none());

    client.put("piped", "yes")?;
    let mut dump =
        old.target.kv().args(["dump", "-"]).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    Ended::of(new.target.kv().args(["restore", "-"]).stdin(dump.stdout.take().unwrap())).is(0, "");
    assert!(dump.wait()?.success() && copy.contains("piped")?);
    new.target.check()
}

fn a_node_saves_every_acknowledged_write_as_it_stops_and_loads_it_again(
    transport: Transport,
) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let mut node =
        Node::keeping("--snapshot", &folder.path().join("snapshot"), transport, 64 * MIB)?;
    let client =
        node.target.client_with(|it| it.timeout(Duration::from_secs(scaled(transport, 2, 10))))?;
    data::put(&node.target.client()?, 0..1000, data::sized(100))?;
    let written = thread::scope(|scope| {
        let writer =
            scope.spawn(|| (1..).take_while(|&it| client.increment("count", 1) == Ok(it)).count());
        eventually("it has begun", || Ok(client.contains("count")?))?;
        node.process.signal(Signal::TERM)?;
        node.process.finish().map(|()| writer.join().unwrap() as i64)
    })?;
    node.start_again()?;
    assert_eq!(node.origin()?, "snapshot");
    let client = node.target.client()?;
    assert!((written..=written + 1).contains(&client.increment("count", 0)?));
    data::verify(&client, 0..1000, data::sized(100)).map(drop)
}

#[test]
fn a_node_rewrites_its_snapshot_on_the_interval() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("snapshot");
    let flags = [
        "--listen",
        "127.0.0.1:0",
        "--snapshot",
        path.to_str().unwrap(),
        "--snapshot-every",
        "20ms",
    ];
    let mut node = Node::with_flags(&flags, Transport::Tcp, 4 * MIB, PATIENCE)?;
    data::put(&node.target.client()?, 0..100, data::sized(100))?;
    let saved = || fs::File::open(&path).map_or(Ok(0), |it| snapshot::verify(it).map(|it| it.keys));
    eventually("all is saved", || Ok(saved()? == 100))?;
    node.restart(Signal::KILL)?;
    data::verify(&node.target.client()?, 0..100, data::sized(100)).map(drop)
}

#[test]
fn a_region_that_clients_have_emptied_does_not_get_their_keys_back() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [region, snapshot] = ["region", "snapshot"].map(|it| folder.path().join(it));
    let flags = ["--region", region.to_str().unwrap(), "--snapshot", snapshot.to_str().unwrap()];
    let mut node = Node::flagged(&flags, Transport::Tcp, 4 * MIB)?;
    node.target.client()?.put("lock", "held")?;
    node.restart(Signal::TERM)?;
    assert!(node.target.client()?.delete("lock")?);
    node.restart(Signal::KILL)?;
    assert_eq!((node.origin()?, node.target.client()?.contains("lock")?), ("reopened", false));
    Ok(())
}

/// Three blocks and a part.
fn sample() -> Result<(Node, Vec<u8>)> {
    let (node, mut bytes) = (Node::start(Transport::Tcp, 16 * MIB)?, Vec::new());
    data::put(&node.target.client()?, 0..3200, data::sized(1000))?;
    node.target.client()?.dump(&mut bytes, |_| ControlFlow::Continue(()))?;
    Ok((node, bytes))
}

fn refused_by_a_node(path: &std::path::Path, flags: &[&str], words: &str) -> Result<()> {
    let (before, mut command) = (fs::read(path)?, programs::kv_server());
    Ended::of(command.args(["--listen", "127.0.0.1:0", "--snapshot"]).arg(path).args(flags))
        .failed_with(words);
    assert!(fs::read(path)? == before);
    Ok(())
}

#[test]
fn a_damaged_snapshot_is_refused_with_its_offset_and_none_of_it_is_loaded() -> Result<()> {
    let ((_old, sound), node, folder) =
        (sample()?, Node::start(Transport::Tcp, 16 * MIB)?, tempfile::tempdir()?);
    let (path, client) = (folder.path().join("snapshot"), node.target.client()?);
    let changed = |at: usize| [&sound[..at], &[sound[at] ^ 2], &sound[at + 1..]].concat();
    let [first, second, third] = [0, 1, 2].map(|it| 12 + it * (12 + MIB as usize));
    for (bytes, words) in [
        (b"some notes\n".to_vec(), "not a FarKV snapshot".to_owned()),
        (changed(8), "it has format 3".to_owned()),
        (sound[..third].to_vec(), format!("at offset {third}: it is cut short")),
        ([&sound[..first], &sound[second..]].concat(), format!("at offset {first}: a block fails")),
        ([&sound[..], b"!"].concat(), format!("at offset {}: there are bytes after", sound.len())),
        (changed(third + 5000), format!("at offset {third}: a block fails its checksum")),
    ] {
        fs::write(&path, &bytes)?;
        kv(&node.target, "restore", &path).failed_with(&words);
        let mut cat = Command::new("cat").arg(&path).stdout(Stdio::piped()).spawn()?;
        Ended::of(node.target.kv().args(["restore", "-"]).stdin(cat.stdout.take().unwrap()))
            .failed_with(&words);
        cat.wait()?;
        refused_by_a_node(&path, &["--size", "16MiB"], &words)?;
        assert_eq!(client.stats()?.keys, 0);
    }
    Ended::of(node.target.kv().args(["restore", "--salvage"]).arg(&path))
        .failed_with("2036 keys were loaded");
    assert_eq!(client.stats()?.keys, 2 * MIB / 1030);
    Ok(())
}

#[test]
#[cfg(target_os = "linux")]
fn a_snapshot_that_does_not_fit_is_kept_and_its_half_is_never_served() -> Result<()> {
    let ((node, _), folder) = (sample()?, tempfile::tempdir()?);
    let [path, region] = ["snapshot", "region"].map(|name| folder.path().join(name));
    data::put(&node.target.client()?, 3200..6000, data::sized(1000))?;
    kv(&node.target, "dump", &path).is(0, "");
    let flags = ["--size", "4MiB", "--region", region.to_str().unwrap()];
    refused_by_a_node(&path, &flags, "the store is full")?;
    refused_by_a_node(&path, &flags, "the store is full")?;
    Ended::of(programs::kv_server().args(flags)).failed_with("only part of a snapshot");
    Ok(())
}

#[test]
fn a_dump_that_fails_leaves_what_was_there() -> Result<()> {
    let ((node, sound), folder) = (sample()?, tempfile::tempdir()?);
    let [path, notes, link] = ["snapshot", "notes", "link"].map(|name| folder.path().join(name));
    fs::write(&path, &sound)?;
    fs::write(&notes, "some notes")?;
    kv(&node.target, "dump", &notes).failed_with("would be lost");
    kv(&node.target, "dump", folder.path().join("no/folder")).failed_with("No such file");

    // A limit on the size of files stands in for a full disk.
    let (mut limited, dump) = (Command::new("bash"), node.target.kv());
    limited.args(["-c", r#"trap '' XFSZ; ulimit -f 2000; exec -a kv "$@""#, "bash"]);
    Ended::of(limited.arg(dump.get_program()).args(dump.get_args()).arg("dump").arg(&path))
        .failed_with("too large");
    assert!(fs::read(&path)? == sound && fs::read_dir(&folder)?.count() == 2);

    std::os::unix::fs::symlink("snapshot", &link)?;
    node.target.client()?.put("more", "")?;
    kv(&node.target, "dump", &link).is(0, "");
    assert!(link.is_symlink() && snapshot::verify(fs::File::open(&path)?)?.keys == 3201);
    Ok(())
}
