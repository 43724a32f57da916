//! Read-modify-write, and the scan that any client can go on with.

use std::{collections::BTreeSet, thread, time::Duration};

use anyhow::Result;
use farkv_tests::{data, harness::Node};
use kv_client::{Client, Error, Transport, Update};

use crate::{MIB, scaled, value_of};

over!([shm, tcp, rdma]: updates_are_atomic_and_pages_give_every_key);

fn updates_are_atomic_and_pages_give_every_key(transport: Transport) -> Result<()> {
    let Node { target, .. } = &Node::start(transport, 16 * MIB)?;
    let clients = [target.client()?, target.client()?];
    an_update_sees_every_change_of_value_or_expiry(&clients)?;
    contended_updates_lose_nothing(&clients, scaled(transport, 300, 10))?;
    pages_give_every_key_once(&clients, scaled(transport, 5000, 1500))
}

pub fn an_update_sees_every_change_of_value_or_expiry([client, other]: &[Client; 2]) -> Result<()> {
    let (hour, mut attempts) = (Duration::from_secs(3600), 0);
    let version = client.put("key", "a")?;
    client.update("key", |draft| draft.set_expiry(draft.now() + hour))?;
    assert_eq!(client.get("key")?.map(|it| it.version), Some(version));
    // `expire` keeps the version, and must still make the first attempt fail.
    let expiry = client.update("key", |draft| {
        attempts += 1;
        assert!(attempts > 1 || other.expire("key", 2 * hour) == Ok(true));
        draft.value_mut().push(b'b');
        draft.expiry()
    })?;
    assert_eq!((attempts, value_of(client, "key")?), (2, Some(b"ab".to_vec())));
    assert_eq!(other.update("key", |draft| draft.expiry())?, expiry);
    assert!(other.metadata("key")?.and_then(|it| it.ttl()) > Some(hour));

    client.put("large", vec![7; 200_000])?;
    let updates = [b"key", &b"large"[..]].map(Update::of_small_value);
    assert_eq!(
        client.update_batch(&updates, |_, it| (it.lacks_value(), it.value_len())),
        [Ok((false, Some(2))), Ok((true, Some(200_000)))]
    );
    client.delete("large")?;

    // One of three that share a write is too large for the store.
    let results = client.update_batch(&[Update::new(b"key"); 3], |index, draft| match index {
        1 => draft.set_value(vec![0; 20 << 20]),
        _ => draft.value_mut().push(b'c'),
    });
    assert!(
        matches!(results[..], [Ok(()), Err(Error::ValueTooLarge { .. }), Ok(())]),
        "{results:?}"
    );
    assert_eq!(value_of(other, "key")?, Some(b"abcc".to_vec()));
    assert_eq!(
        client
            .update_batch(&[Update::without_value(b"key")], |_, it| (it.value_len(), it.delete())),
        [Ok((Some(4), true))]
    );
    assert!(!other.contains("key")?);
    Ok(())
}

pub fn contended_updates_lose_nothing(clients: &[Client; 2], turns: usize) -> Result<()> {
    thread::scope(|scope| {
        for client in clients.iter().chain(clients) {
            scope.spawn(move || {
                for _ in 0..turns {
                    let results = client
                        .update_batch(&[Update::new(b"log"); 2], |_, it| it.value_mut().push(1));
                    assert_eq!(results, [Ok(()), Ok(())]);
                }
            });
        }
    });
    assert_eq!(value_of(&clients[0], "log")?.map(|it| it.len()), Some(8 * turns));
    Ok(clients[0].delete("log").map(drop)?)
}

/// The clients take turns, and the index grows meanwhile.
pub fn pages_give_every_key_once(clients: &[Client; 2], count: u64) -> Result<()> {
    data::put(&clients[0], 0..count, data::sized(1))?;
    let (mut found, mut cursor) = (Vec::new(), 0);
    for turn in 0.. {
        let page = clients[turn as usize % 2].scan_page("", cursor)?;
        found.extend(page.keys);
        data::put(&clients[0], (count..count + count / 4).filter(|_| turn == 0), data::sized(1))?;
        cursor = page.next;
        if cursor == 0 {
            assert!(turn > 0, "there was only one page");
            break;
        }
    }
    let distinct = BTreeSet::from_iter(&found);
    assert!(
        distinct.len() == found.len()
            && (0..count).all(|it| distinct.contains(&data::key(it).into_bytes()))
    );
    Ok(())
}
