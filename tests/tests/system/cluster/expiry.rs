//! Every replica of a key gets the same record.

use std::time::Duration;

use anyhow::Result;
use kv_client::Transport;

mod outside {
    use super::*;

    over!([tcp, rdma]: the_longest_times_to_live_are_the_same_on_every_replica);
}

fn the_longest_times_to_live_are_the_same_on_every_replica(transport: Transport) -> Result<()> {
    let cluster = super::steady(transport, 2, 2)?;
    let client = cluster.target.client()?;
    let ttl = Duration::from_micros(i64::MAX as u64 - 1);
    client.with_ttl(ttl).put("key", "1")?;
    client.increment("key", 1)?;
    for node in &cluster.nodes {
        let left = node.target.client()?.metadata("key")?.unwrap().ttl();
        assert!(left.is_some_and(|it| it > ttl / 2), "{left:?}");
    }
    Ok(())
}
