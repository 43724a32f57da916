//! Reading and deleting many keys at once, by `kv` and by the library.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use anyhow::Result;
use farkv_tests::{
    data,
    harness::{Node, Target},
};
use kv_client::{AsyncClient, Error, Transport};

use super::{kv, start};
use crate::{MIB, scaled};

over!([shm, tcp, rdma]:
    a_prefix_and_then_all_is_deleted_from_a_node,
    clearing_beside_a_writer_that_grows_the_index_leaves_no_old_key,
);

/// There are enough keys for several pages.
fn delete_a_prefix_and_then_all(target: &Target) -> Result<()> {
    let client = target.client()?;
    data::put(&client, 0..2400, data::sized(10))?;
    client.put("large", vec![7; 1 << 20])?;
    assert!(matches!(client.delete_prefix(""), Err(Error::Setting(_))));
    assert_eq!(client.delete_prefix("key:000000001")?.keys, 1000);
    kv(target, &["del", "--prefix", "key:000000002"]).is(0, "400\n");
    kv(target, &["del", "--prefix", "key:000000002"]).is(0, "0\n");
    data::verify(&client, 0..1000, data::sized(10))?;

    let (runtime, other) = (tokio::runtime::Runtime::new()?, AsyncClient::from(client.clone()));
    assert_eq!(runtime.block_on(other.delete_prefix("key:0000000001"))?.keys, 100);
    kv(target, &["clear"]).is(0, "901\n");
    data::put(&client, 0..10, data::sized(10))?;
    assert_eq!(runtime.block_on(other.clear())?.keys, 10);
    assert_eq!(client.scan("").count(), 0);
    target.check()
}

fn a_prefix_and_then_all_is_deleted_from_a_node(transport: Transport) -> Result<()> {
    delete_a_prefix_and_then_all(&Node::start(transport, 16 * MIB)?.target)
}

#[test]
#[ignore = "needs etcd, which `scripts/test outside` provides"]
fn outside_a_prefix_and_then_all_is_deleted_from_a_cluster() -> Result<()> {
    delete_a_prefix_and_then_all(&super::cluster(3)?.target)
}

fn clearing_beside_a_writer_that_grows_the_index_leaves_no_old_key(
    transport: Transport,
) -> Result<()> {
    let (node, old) = (Node::start(transport, 32 * MIB)?, scaled(transport, 5000, 1500));
    let (client, writer) = (node.target.client()?, node.target.client()?);
    data::put(&client, 0..old, data::sized(10))?;
    let is_over = AtomicBool::new(false);
    let (deletion, written) = thread::scope(|scope| {
        let new = (old..20 * old).take_while(|_| !is_over.load(Ordering::Relaxed));
        let writing = scope.spawn(|| {
            let mut written = 0;
            data::put(&writer, new.inspect(|_| written += 1), data::sized(10)).map(|_| written)
        });
        let deletion = client.clear();
        is_over.store(true, Ordering::Relaxed);
        (deletion, writing.join().unwrap())
    });
    let left = client.scan("").collect::<Result<Vec<_>, _>>()?;
    assert!(left.iter().all(|key| key[..] >= *data::key(old).as_bytes()));
    assert_eq!(deletion?.keys + left.len() as u64, old + written?);
    Ok(())
}

#[test]
fn a_full_store_can_be_cleared_and_filled_again() -> Result<()> {
    let node = Node::start(Transport::Tcp, 4 * MIB)?;
    let client = node.target.client()?;
    let stored = data::fill(&client, 0, data::sized(1000))?.len() as u64;
    assert_eq!(client.clear()?.keys, stored);
    data::put(&client, 0..stored / 2, data::sized(1000)).map(drop)
}

#[test]
#[cfg(target_os = "linux")]
fn a_corrupt_key_is_cleared_and_an_unreadable_one_is_reported() -> Result<()> {
    use std::{fs, os::unix::fs::FileExt};

    let folder = tempfile::tempdir()?;
    let path = folder.path().join("region");
    let Node { target, .. } = &Node::keeping("--region", &path, Transport::Tcp, 4 * MIB)?;
    let client = target.client()?;
    for (key, value) in [("sound", "1"), ("corrupt", "a damaged value"), ("a damaged key", "3")] {
        client.put(key, value)?;
    }
    let (bytes, file) = (fs::read(&path)?, fs::File::options().write(true).open(&path)?);
    for text in [&b"a damaged value"[..], b"a damaged key"] {
        let offset = bytes.windows(text.len()).position(|it| it == text).unwrap();
        file.write_all_at(b"garbage", offset as u64)?;
    }
    let get = kv(target, &["get", "corrupt", "sound"]);
    get.is(2, "sound\t1\n");
    assert!(get.errors.starts_with("kv: \"corrupt\": corrupt"), "{get:?}");

    let clear = kv(target, &["clear"]);
    clear.is(2, "2\n");
    assert!(clear.errors.contains("unreadable: 1"), "{clear:?}");
    assert_eq!(client.get("corrupt")?, None);
    assert!(client.delete("a damaged key")?);
    kv(target, &["clear"]).is(0, "0\n");
    Ok(())
}

#[test]
fn several_keys_are_got_as_lines_and_deleted_together() -> Result<()> {
    let Node { target, .. } = &start()?;
    let client = target.client()?;
    for (key, value) in [("a", "1\nb\t2"), ("t\tab", "\x1b[2J\\"), ("-c", ""), ("d", "4")] {
        client.put(key, value)?;
    }
    kv(target, &["get", "t\tab", "a"]).is(0, "t\\tab\t\\x1b[2J\\\\\na\t1\\nb\\t2\n");
    kv(target, &["get", "--", "-c", "absent", "d"]).is(1, "-c\t\nd\t4\n");
    kv(target, &["get", "d", "--lines"]).is(0, "d\t4\n");
    kv(target, &["del", r"t\tab", "a", "--escaped"]).is(0, "");
    kv(target, &["del", "--", "absent", "-c"]).is(1, "");
    kv(target, &["scan"]).is(0, "d\n");

    data::put(&client, 0..200, data::sized(3))?;
    let keys = Vec::from_iter((0..200).map(data::key));
    let got = crate::Ended::of(target.kv().arg("get").args(&keys));
    assert!(got.text().lines().map(|it| &it[..data::KEY_BYTES]).eq(&keys));
    crate::Ended::of(target.kv().arg("del").args(&keys)).is(0, "");
    kv(target, &["scan"]).is(0, "d\n");
    Ok(())
}

#[test]
fn a_slip_of_the_shell_or_the_hand_deletes_nothing() -> Result<()> {
    let Node { target, .. } = &start()?;
    target.client()?.put("key", "value")?;
    for (arguments, cause) in [
        (&["del", "--prefix", ""][..], "kv clear"),
        (&["del", "--prefix="], "kv clear"),
        (&["del", "--prefix"], "a value is required"),
        (&["del"], "required"),
        (&["del", "--prefx", "key"], "unexpected argument"),
        (&["del", "key", "--if-versoin", "1"], "unexpected argument"),
        (&["del", "--prefix", "k", "key"], "cannot be used"),
        (&["del", "--if-version", "1", "key", "other"], "cannot be used"),
        (&["clear", "user:"], "unexpected argument"),
    ] {
        kv(target, arguments).failed_with(cause);
    }
    kv(target, &["get", "key"]).is(0, "value");
    Ok(())
}
