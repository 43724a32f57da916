//! What a store that evicts keeps.

use anyhow::Result;
use farkv_tests::{data, harness::Node};
use kv_client::Transport;
use layouts::{Geometry, Shape, index::KeyHash};

use crate::{MIB, scaled, shaped_node, value_of};

over!([shm, tcp, rdma]:
    keys_that_another_client_reads_stay_and_the_rest_go,
    writes_go_on_while_every_key_is_being_read,
    overwriting_a_store_with_room_evicts_nothing,
);

fn keys_that_another_client_reads_stay_and_the_rest_go(transport: Transport) -> Result<()> {
    // Short fingerprints, so that some keys share one.
    let shape = Shape { evicts: true, fingerprint_bits: 9, ..Shape::new(8 * MIB, 1) };
    let ((_node, target), geometry) = (shaped_node(transport, shape)?, Geometry::new(shape)?);
    let (writer, reader) = (target.client()?, target.client()?);
    let (hot, large) = (0..scaled(transport, 3000, 100), data::value(0, 0, 200_000));
    data::put(&writer, hot.clone(), data::sized(300))?;
    ["hot", "cold"].iter().try_for_each(|key| writer.put(key, &large).map(drop))?;
    for round in 1..=scaled(transport, 80, 20) {
        data::verify(&reader, hot.clone(), data::sized(300))?;
        assert!(value_of(&reader, "hot")?.is_some_and(|it| it == large), "round {round}");
        reader.expire("hot", None)?;
        // Asking is not reading.
        reader.contains("cold")?;
        data::put(&writer, round * 10_000..round * 10_000 + 128, data::sized(8000))?;
    }
    assert!(!reader.contains("cold")?);
    // A read sets a record's reference byte before it has seen the key, so a hot key may keep its
    // twin.
    let hash = |number| KeyHash::of(data::key(number).as_ref(), &geometry);
    let are_twins = |a: KeyHash, b: KeyHash| {
        a.fingerprint(&geometry) == b.fingerprint(&geometry)
            && a.buckets(&geometry).iter().any(|it| b.buckets(&geometry).contains(it))
    };
    for cold in (1..=scaled(transport, 8, 1)).flat_map(|round| round * 10_000..round * 10_000 + 128)
    {
        if reader.contains(data::key(cold))? {
            assert!(hot.clone().any(|it| are_twins(hash(it), hash(cold))), "{cold} has stayed");
        }
    }
    target.check()
}

fn writes_go_on_while_every_key_is_being_read(transport: Transport) -> Result<()> {
    let node = Node::evicting(transport, 4 * MIB)?;
    let client = node.target.client()?;
    for number in 0..scaled(transport, 600, 150) {
        data::put(&client, [number], data::sized(30_000))?;
        if number % scaled(transport, 1, 50) == 0 {
            (number.saturating_sub(150)..=number)
                .try_for_each(|it| client.get(data::key(it)).map(drop))?;
        }
    }
    let stats = client.stats()?;
    assert!(stats.node.evicted_keys > 0 && stats.live_bytes > 2 * MIB, "{stats:?}");
    // The largest value pushes nearly everything out.
    client.put("largest", vec![1; stats.node.segments as usize / 4 * 3 * (64 << 10)])?;
    node.target.check()
}

fn overwriting_a_store_with_room_evicts_nothing(transport: Transport) -> Result<()> {
    let node = Node::evicting(transport, 8 * MIB)?;
    let client = node.target.client()?;
    data::put(&client, 0..1000, data::sized(4000))?;
    let mut rng = fastrand::Rng::with_seed(1);
    data::put(
        &client,
        (0..scaled(transport, 20_000, 3000)).map(|_| rng.u64(..1000)),
        data::sized(4000),
    )?;
    assert!(node.target.stats()?.cleaned_segments > 0);
    data::verify(&client, 0..1000, data::sized(4000)).map(drop)
}
