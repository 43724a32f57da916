//! Cards without atomics, and hosts on which something is wrong.

use std::{process::Command, thread};

use anyhow::Result;
use farkv_tests::{
    data,
    harness::{Node, eventually, programs},
};
use kv_client::Transport;

use crate::MIB;

#[test]
fn over_rdma_the_nodes_cpu_can_do_the_atomics() -> Result<()> {
    for flags in [&["--atomics", "node"][..], &["--like-iwarp", "--atomics", "node"]] {
        let Node { target, .. } = &Node::flagged(flags, Transport::Rdma, 4 * MIB)?;
        let clients = [target.client()?, target.client()?, target.over(Transport::Tcp).client()?];
        thread::scope(|scope| {
            let threads = clients.each_ref().map(|it| {
                scope.spawn(|| (0..100).try_for_each(|_| it.increment("count", 1).map(drop)))
            });
            threads.into_iter().try_for_each(|it| it.join().unwrap())
        })?;
        assert_eq!(clients[0].increment("count", 0)?, 300);
        data::put(&clients[0], 0..1500, data::sized(20))?;
        data::put(&clients[0], [5000; 30], data::sized(200_000))?;
        data::verify(&clients[1], 0..1500, data::sized(20))?;
        data::verify(&clients[1], [5000], data::sized(200_000))?;
        target.check()?;

        let mut worker = target.worker(&["obey"])?;
        assert_eq!(worker.ask("put key value")?, "done");
        worker.kill()?;
        eventually("it is fenced", || Ok(target.stats()?.fenced_clients == 1))?;
    }
    Ok(())
}

#[test]
fn over_rdma_reads_stay_one_sided_when_the_nodes_cpu_does_the_atomics() -> Result<()> {
    let mut node = Node::flagged(&["--atomics", "node"], Transport::Rdma, 4 * MIB)?;
    let client = node.target.client()?;
    client.put("key", "value")?;
    node.process.stop()?;
    assert_eq!(client.get("key")?.unwrap().value, b"value");
    assert!(
        client.with_timeout(std::time::Duration::from_millis(300)).put("key", "other").is_err()
    );
    node.process.resume()
}

#[test]
fn over_rdma_lanes_of_the_connection_manager_keep_the_cards_atomics() -> Result<()> {
    let mut node = Node::flagged(&["--like-iwarp"], Transport::Rdma, 4 * MIB)?;
    let client = node.target.client()?;
    client.increment("count", 1)?;
    node.process.stop()?;
    assert_eq!(client.increment("count", 1)?, 2);
    node.process.resume()
}

/// It changes devices and accounts, so it runs in a guest of its own.
#[test]
fn guests_with_faults_are_told_the_fix_and_containers_need_no_privilege() -> Result<()> {
    let mut guest = Command::new(programs::guest_script());
    guest
        .arg("bash")
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/system/cards.sh"))
        .args([programs::kv_server_path(), programs::soak_path()]);
    assert!(programs::output_of(&mut guest)?.contains("all checked"));
    Ok(())
}
