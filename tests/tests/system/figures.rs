//! How a client comes by a store's figures.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::SeqCst},
};

use anyhow::Result;
use farkv_tests::harness::{Node, relay};
use kv_client::Transport;

use crate::MIB;

#[test]
fn stats_are_current_and_open_no_connection() -> Result<()> {
    let (node, connections) = (Node::start(Transport::Tcp, 8 * MIB)?, Arc::new(AtomicU64::new(0)));
    let counter = connections.clone();
    let target = relay(&node.target, move || {
        counter.fetch_add(1, SeqCst);
        |_, _: &[u8]| {}
    })?;
    let client = target.client()?;
    client.put("key", "")?;
    let (before, mut others) = (connections.load(SeqCst), Vec::new());
    for clients in 1..4 {
        let stats = client.stats()?;
        assert_eq!((stats.keys, stats.node.clients, stats.formats.len()), (1, clients, 1));
        others.push(node.target.client()?);
    }
    assert_eq!(connections.load(SeqCst), before);
    Ok(())
}
