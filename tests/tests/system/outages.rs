//! What clients see while their node is stopped, or after it has died.

use std::{net::TcpListener, thread, time::Duration};

use anyhow::Result;
use farkv_tests::{
    data,
    harness::{Node, PATIENCE, eventually},
};
use kv_client::{Call, Conditional, Error, Replies, Transport};
use kv_server::Config;

use crate::{MIB, scaled, value_of};

mod interruption;

over!([shm, rdma]: clients_read_and_write_while_the_node_is_stopped);
over!([shm, tcp, rdma]:
    a_stop_of_the_node_counts_against_no_client,
    calls_are_not_applied_while_the_node_is_dead_and_go_on_when_it_is_back,
);

/// Long enough for a healthy call on a busy machine, and short enough to wait out.
fn brief(transport: Transport) -> Duration {
    Duration::from_secs(scaled(transport, 2, 4))
}

fn clients_read_and_write_while_the_node_is_stopped(transport: Transport) -> Result<()> {
    let mut node = Node::start(transport, 64 * MIB)?;
    let writer = node.target.client_with(|options| options.timeout(brief(transport)))?;
    let reader = node.target.client()?;
    data::put(&writer, 0..200, data::sized(100))?;

    node.process.stop()?;
    data::verify(&reader, 0..200, data::sized(100))?;
    let second = |number| data::value(number, 1, 100);
    data::put(&writer, 0..300, second)?;
    data::delete(&writer, 0..100)?;
    data::verify(&reader, 100..300, second)?;
    assert_eq!((reader.get(data::key(0))?, writer.increment("count", 1)?), (None, 1));

    // Only the node has more segments.
    let mut writes = (0..100).map(|round| writer.put("large", data::value(0, round, 30_000)));
    let error = writes.find_map(Result::err);
    assert!(matches!(error, Some(Error::NotApplied(_))), "{error:?}");
    data::verify(&writer, 100..300, second)?;

    node.process.resume()?;
    writer.put("large", data::value(0, 0, 30_000))?;
    node.target.check()
}

#[test]
fn over_tcp_a_write_in_flight_may_have_been_applied_and_is_not_sent_twice() -> Result<()> {
    let mut node = Node::start(Transport::Tcp, 4 * MIB)?;
    let connect = || node.target.client_with(|it| it.timeout(brief(Transport::Tcp)));
    let (writer, reader) = (connect()?, connect()?);
    // With the deleted slot cached, an increment's first verbs decide it.
    writer.put("count", "7")?;
    writer.delete("count")?;

    node.process.stop()?;
    let error = writer.increment("count", 1).unwrap_err();
    assert!(matches!(error, Error::MaybeApplied(_)) && error.may_have_been_applied(), "{error}");
    assert!(matches!(reader.get("count"), Err(Error::NotApplied(_))));
    assert!(matches!(writer.put("later", ""), Err(Error::NotApplied(_))));

    node.process.resume()?;
    assert_eq!(value_of(&writer, "count")?.unwrap(), b"1");
    assert_eq!(reader.get("later")?, None);
    Ok(())
}

fn a_stop_of_the_node_counts_against_no_client(transport: Transport) -> Result<()> {
    let lease = Config::DEFAULT_LEASE;
    let mut node = Node::with_lease(transport, 4 * MIB, lease)?;
    let (idle, mut late) = (node.target.client()?, node.target.worker(&["obey"])?);

    // This one owes an answer to a ping for all of the time that the node is stopped.
    late.stop()?;
    thread::sleep(lease / 3);
    node.process.stop()?;
    thread::sleep(lease * 2);
    node.process.resume()?;
    node.target.stats()?;
    late.resume()?;

    thread::sleep(lease / 2);
    assert_eq!(late.ask("put key value")?, "done");
    assert!(idle.contains("key")?);
    let stats = node.target.stats()?;
    assert_eq!((stats.clients, stats.fenced_clients), (2, 0));
    Ok(())
}

fn calls_are_not_applied_while_the_node_is_dead_and_go_on_when_it_is_back(
    transport: Transport,
) -> Result<()> {
    let Node { target, mut process, .. } = Node::start(transport, 4 * MIB)?;
    let client = target.client_with(|options| options.timeout(brief(transport)))?;
    let version = client.put("key", "old")?;

    process.kill()?;
    // So that no stranger gets the port, and the client with it.
    let placeholder = TcpListener::bind(&target.address)?;
    eventually("the client notices", || Ok(client.get("key").is_err()))?;
    let mut replies = Replies::default();
    client.batch(&[Call::put(b"key", b"lost"); 200], &mut replies);
    assert!(replies.iter().all(|reply| matches!(reply, Err(Error::NotApplied(_)))));

    drop(placeholder);
    let _node = Node::at(&target.address, transport, 8 * MIB, PATIENCE)?;
    assert_eq!(client.get("key")?, None);
    let current = Some(client.put("key", "new")?);
    assert_eq!(client.compare_and_swap("key", version, "no")?, Conditional::Rejected { current });
    Ok(())
}
