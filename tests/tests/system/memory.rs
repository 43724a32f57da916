//! A store that is full, that only short-lived clients write to, or whose contents change in kind.

use std::collections::HashMap;

use anyhow::Result;
use farkv_tests::{
    data,
    harness::{Node, eventually},
};
use kv_client::{Error, Transport};

use crate::{Ended, MIB, scaled};

over!([shm, tcp, rdma]:
    a_full_store_refuses_writes_but_reads_deletes_and_recovers,
    kv_put_in_a_loop_does_its_share_of_cleaning_and_leaks_nothing,
    a_scan_yields_each_lasting_key_once_while_pages_split,
    the_index_grows_into_memory_that_large_values_have_left,
);

fn a_full_store_refuses_writes_but_reads_deletes_and_recovers(transport: Transport) -> Result<()> {
    let Node { target, .. } = &Node::start(transport, 4 * MIB)?;
    let (client, value) = (target.client()?, data::sized(scaled(transport, 500, 2000)));
    let pads = ["pad 1", "pad 2", "pad 3"];
    pads.iter().try_for_each(|pad| client.put(pad, "").map(drop))?;
    let mut stored = data::fill(&client, 0, value)?;
    assert!(client.stats()?.live_bytes > 3 * MIB);

    // If it was the index that found no room, the last segment of records may still have some.
    let large = "x".repeat(30_000);
    let padded = pads.map(|pad| client.put(pad, &large).map(drop));
    assert_eq!(padded[2], Err(Error::Full));
    assert_eq!(client.put("new", &large), Err(Error::Full));
    assert_eq!(client.put(data::key(stored[0]), &large), Err(Error::Full));
    Ended::of(target.kv().args(["put", "new", &large])).failed_with("full");
    let newcomer = target.client()?;
    data::verify(&newcomer, stored.iter().copied(), value)?;

    // Every segment keeps most of its records, so room comes only by moving them.
    let deleted: Vec<_> = stored.extract_if(.., |number| number.is_multiple_of(4)).collect();
    data::delete(&newcomer, deleted.iter().copied())?;
    let added = data::fill(&client, 1 << 20, value)?;
    assert!(added.len() >= deleted.len() * 9 / 10, "{} for {}", added.len(), deleted.len());
    data::verify(&newcomer, stored.into_iter().chain(added), value)?;
    target.check()
}

fn kv_put_in_a_loop_does_its_share_of_cleaning_and_leaks_nothing(
    transport: Transport,
) -> Result<()> {
    let Node { target, .. } = &Node::start(transport, 4 * MIB)?;
    // Most of the store is taken, so that the loop soon needs memory back.
    let (ballast, bytes, keys, puts) =
        scaled(transport, (130, 20_000, 10, 400), (50, 40_000, 2, 16));
    data::put(&target.client()?, 100..100 + ballast, data::sized(bytes))?;
    for put in 0..puts {
        // Some segments get a key that stays, and has to be moved.
        let number = if put % 40 == 39 { 1000 + put } else { put % keys };
        let value = data::value(number, put / keys, bytes);
        Ended::fed(target.kv().args(["put", &data::key(number), "-"]), &value)?.is(0, "");
    }

    eventually("the last one has left", || Ok(target.stats()?.clients == 0))?;
    let stats = target.stats()?;
    assert!(stats.cleaned_segments >= puts / 8, "{stats:?}");
    let held = stats.open_segments + stats.cleaning_segments + stats.lost_segments;
    assert_eq!((held, stats.fenced_clients), (0, 0), "{stats:?}");
    let client = target.client()?;
    data::verify(&client, 0..keys - 1, |number| data::value(number, puts / keys - 1, bytes))?;
    data::verify(&client, 100..100 + ballast, data::sized(bytes))?;
    assert_eq!(client.stats()?.keys, ballast + keys + puts / 40);
    target.check()
}

fn a_scan_yields_each_lasting_key_once_while_pages_split(transport: Transport) -> Result<()> {
    let Node { target, .. } = &Node::start(transport, 16 * MIB)?;
    let (writer, lasting) = (target.client()?, scaled(transport, 8000, 1500));
    data::put(&writer, 0..lasting, data::sized(8))?;
    let (scanner, index_bytes) = (target.client()?, writer.stats()?.index_bytes);

    // A thread splits pages under the scan's reads, and is waited for so that it does between them.
    let (mut seen, (more, wanted)) = (HashMap::new(), std::sync::mpsc::sync_channel(0));
    std::thread::scope(|scope| -> Result<()> {
        let writing = scope.spawn(|| {
            let mut numbers =
                wanted.into_iter().flat_map(|it| lasting + it * 3..lasting + it * 3 + 3);
            data::put(&writer, &mut numbers, data::sized(8))
        });
        for (count, key) in (0..).zip(scanner.scan("")) {
            *seen.entry(key?).or_insert(0) += 1;
            if count < lasting {
                more.send(count)?;
            }
        }
        drop(more);
        writing.join().unwrap().map(drop)
    })?;

    assert!(writer.stats()?.index_bytes >= 2 * index_bytes, "too few pages split");
    for number in 0..lasting {
        assert_eq!(seen.get(data::key(number).as_bytes()), Some(&1), "key {number}");
    }
    Ok(())
}

fn the_index_grows_into_memory_that_large_values_have_left(transport: Transport) -> Result<()> {
    let Node { target, .. } = &Node::start(transport, 4 * MIB)?;
    let (client, small) = (target.client()?, data::sized(scaled(transport, 0, 200)));
    let (mut large, mut tiny) = (data::fill(&client, 0, data::sized(7000))?, Vec::new());

    // The store stays full throughout, as a third of the large values at a time give way.
    for (step, stride) in (1..).zip([3, 2, 1]) {
        let mut places = 0..;
        let leaving = large.extract_if(.., |_| places.next().unwrap() % stride == 0);
        data::delete(&client, leaving)?;
        tiny.extend(data::fill(&client, step << 20, small)?);
        let stats = client.stats()?;
        assert!(stats.live_bytes + stats.index_bytes > 3 * MIB, "{stats:?}");
        data::verify(&client, large.iter().copied(), data::sized(7000))?;
    }
    data::verify(&client, tiny, small)?;
    target.check()
}
