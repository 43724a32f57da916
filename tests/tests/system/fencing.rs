//! Clients that are killed or stopped.

use std::time::Instant;

use anyhow::Result;
use farkv_tests::{
    data,
    harness::{Node, Target, eventually},
};
use kv_client::Transport;
use kv_server::Config;

use crate::{MIB, value_of};

over!([shm, tcp, rdma]:
    a_killed_client_is_noticed_without_waiting_for_its_lease,
    a_stopped_client_is_fenced_after_its_lease_blocks_nobody_and_reconnects,
);

/// Writes twice the store's size, which needs every client that remains to acknowledge.
fn reuse_every_segment(target: &Target) -> Result<()> {
    data::put(&target.client()?, (0..8).cycle().take(280), data::sized(30_000))?;
    assert!(target.stats()?.cleaned_segments > 60);
    Ok(())
}

fn a_killed_client_is_noticed_without_waiting_for_its_lease(transport: Transport) -> Result<()> {
    let Node { target, .. } = &Node::start(transport, 4 * MIB)?;
    let mut victim = target.worker(&["obey"])?;
    assert_eq!(victim.ask("put key acknowledged")?, "done");
    assert!(target.stats()?.open_segments > 0);

    victim.kill()?;
    eventually("its segments are taken back", || {
        let stats = target.stats()?;
        Ok((stats.clients, stats.fenced_clients, stats.open_segments) == (0, 1, 0))
    })?;
    reuse_every_segment(target)?;
    assert_eq!(value_of(&target.client()?, "key")?.unwrap(), b"acknowledged");
    target.check()
}

fn a_stopped_client_is_fenced_after_its_lease_blocks_nobody_and_reconnects(
    transport: Transport,
) -> Result<()> {
    let lease = Config::DEFAULT_LEASE;
    let Node { target, .. } = &Node::with_lease(transport, 4 * MIB, lease)?;
    let (client, mut sleeper) = (target.client()?, target.worker(&["obey"])?);
    assert_eq!(sleeper.ask("put key old")?, "done");

    let stopped = Instant::now();
    sleeper.stop()?;
    client.put("key", "new")?;
    reuse_every_segment(target)?;
    eventually("it is fenced", || Ok(target.stats()?.fenced_clients == 1))?;
    // Its last ping can have come a little before the signal.
    assert!(stopped.elapsed() > lease / 2, "a client with a lease was fenced");

    // Its cached address and its segment are now others'. The orders are there when it wakes.
    sleeper.tell("get key\nput other awake")?;
    sleeper.resume()?;
    assert_eq!([sleeper.line()?, sleeper.line()?], ["new", "done"]);
    assert_eq!(value_of(&client, "other")?.unwrap(), b"awake");
    data::verify(&client, 0..8, data::sized(30_000))?;
    target.check()
}
