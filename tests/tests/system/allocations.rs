//! The data path does not touch the allocator.

use anyhow::Result;
use farkv_tests::{data, harness::Target};
use kv_client::{Call, Replies, Transport};
use layouts::Shape;

use crate::{MIB, scaled, shaped_node};

over!([shm, rdma]: warm_calls_allocate_nothing);

fn warm_calls_allocate_nothing(transport: Transport) -> Result<()> {
    // All that is written fits in a quarter of one segment, so none is turned over.
    let shape = Shape {
        segment_bytes: 4 << 20,
        format: farkv_tests::harness::format(),
        ..Shape::new(64 * MIB, 1)
    };
    let (_node, target) = shaped_node(transport, shape)?;
    check_warm_calls(&target)
}

#[cfg(feature = "tls")]
#[test]
fn outside_a_cluster_of_one_node_allocates_nothing_for_a_call() -> Result<()> {
    use farkv_tests::harness::{Cluster, Etcd, PATIENCE};

    let mut cluster = Cluster::create(Etcd::start()?, Transport::Tcp, 1, PATIENCE)?;
    cluster.node_bytes = 1024 * MIB;
    check_warm_calls(&cluster.grown(1)?.target)
}

fn check_warm_calls(target: &Target) -> Result<()> {
    let (client, transport) = (target.client()?, target.transport);
    let keys: Vec<_> = (0..100).map(|number| data::key(number).into_bytes()).collect();
    let calls = keys.iter().flat_map(|key| [Call::put(key, b"batched"), Call::get(key)]);
    let calls: Vec<_> = calls.collect();
    let (mut value, mut replies) = (Vec::new(), Replies::default());
    let mut round = || {
        for key in &keys {
            let version = client.put(key, "single").unwrap();
            assert_eq!(client.get_into(key, &mut value), Ok(Some(version)));
        }
        assert_eq!(client.get_into("absent", &mut value), Ok(None));
        client.batch(&calls, &mut replies);
        assert!(replies.iter().all(|reply| reply.is_ok()));
    };

    let cold = allocation_counter::measure(|| (0..2).for_each(|_| round()));
    assert!(cold.count_total > 0, "the counter does not count");
    let warm = allocation_counter::measure(|| (0..scaled(transport, 90, 10)).for_each(|_| round()));
    assert_eq!(warm.count_total, 0);
    Ok(())
}
