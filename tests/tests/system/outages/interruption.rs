//! Calls that are interrupted while they wait. Their deadline is so long that only the interruption
//! can end them within a test's patience.

use std::{
    net::{TcpListener, TcpStream},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use farkv_tests::{
    data,
    harness::{Node, PATIENCE, eventually},
};
use kv_client::{Call, Client, Error, Options, Replies, Transport, interruptible};

use crate::{MIB, scaled, value_of};

const FOREVER: Duration = Duration::from_secs(3600);

over!([shm, tcp, rdma]:
    a_write_that_waits_for_a_stopped_node_is_interrupted,
    connecting_reconnecting_and_closing_are_interrupted,
    a_long_batch_is_interrupted_between_windows,
);
over!([tcp, rdma]: an_interrupted_transfer_leaves_its_buffer_alone);

/// Runs calls on a thread of their own, and interrupts them at the first check that finds `is_time`.
fn interrupted_when<T: Send + 'static>(
    mut is_time: impl FnMut() -> bool + Send + 'static,
    calls: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        let mut was_interrupted = false;
        let check = || {
            was_interrupted = is_time();
            was_interrupted
        };
        let output = interruptible(check, calls);
        _ = sender.send(was_interrupted.then_some(output));
    });
    receiver.recv_timeout(PATIENCE).context("it still waits")?.context("it ended by itself")
}

/// Interrupts calls once they are well into their wait.
fn interrupted<T: Send + 'static>(calls: impl FnOnce() -> T + Send + 'static) -> Result<T> {
    let mut checks = 0..5;
    interrupted_when(move || checks.next().is_none(), calls)
}

#[track_caller]
fn assert_not_applied<T>(result: Result<T, Error>) {
    assert_eq!(result.err(), Some(Error::NotApplied("the call was interrupted".into())));
}

/// On `tcp` it waits for its verbs, and otherwise for memory.
fn a_write_that_waits_for_a_stopped_node_is_interrupted(transport: Transport) -> Result<()> {
    let mut node = Node::start(transport, 16 * MIB)?;
    let client = node.target.client()?.with_timeout(FOREVER);
    client.put("key", "old")?;
    node.process.stop()?;
    let writer = client.clone();
    assert_not_applied(interrupted(move || writer.put("new", vec![1; 2 * MIB as usize]))?);
    let asker = client.clone();
    assert_not_applied(interrupted(move || asker.node_stats())?);

    node.process.resume()?;
    assert_eq!((client.get("new")?, value_of(&client, "key")?), (None, Some(b"old".into())));
    client.put("new", vec![1; 2 * MIB as usize])?;
    node.target.check()
}

#[test]
fn a_write_in_flight_may_have_been_applied_and_a_call_that_waits_for_a_lane_is_not() -> Result<()> {
    let mut node = Node::start(Transport::Tcp, 4 * MIB)?;
    let client = node.target.client()?.with_timeout(FOREVER);
    // With the deleted slot cached, an increment's first verbs decide it.
    client.put("count", "7")?;
    client.delete("count")?;
    node.process.stop()?;

    // The check runs while the increment has the only lane.
    let (writer, reader) = (client.clone(), client.clone());
    let read_meanwhile = move || {
        let reader = reader.clone();
        assert_not_applied(interrupted(move || reader.get("count")).unwrap());
        true
    };
    let result = interrupted_when(read_meanwhile, move || writer.increment("count", 1))?;
    assert!(matches!(result, Err(Error::MaybeApplied(_))), "{result:?}");

    node.process.resume()?;
    eventually("it is applied", || Ok(value_of(&client, "count")? == Some(b"1".into())))
}

fn connecting_reconnecting_and_closing_are_interrupted(transport: Transport) -> Result<()> {
    let Node { target, mut process, .. } = Node::start(transport, 4 * MIB)?;
    let (client, closing) = (target.client()?.with_timeout(FOREVER), target.client()?);
    process.stop()?;
    let (address, options) = (target.address.clone(), Options::default().timeout(FOREVER));
    assert_not_applied(interrupted(|| Client::connect_with(address, options))?);
    interrupted_when(|| true, || drop(closing))?;

    process.kill()?;
    // So that no stranger gets the port, and the client with it.
    let placeholder = TcpListener::bind(&target.address)?;
    let hasty = client.with_timeout(Duration::from_millis(10));
    eventually("the client notices", || Ok(hasty.get("key").is_err()))?;
    let reader = client.clone();
    assert_not_applied(interrupted(move || reader.get("key"))?);

    // A listener whose queue is full drops the first packet of a connection, as a dead host does.
    rustix::net::listen(&placeholder, 0)?;
    let _queued = TcpStream::connect_timeout(&target.address.parse()?, Duration::from_millis(50));
    let reader = client.clone();
    assert_not_applied(interrupted(move || reader.get("key"))?);

    drop(placeholder);
    let _node = Node::at(&target.address, transport, 4 * MIB, PATIENCE)?;
    assert_eq!(client.get("key")?, None);
    Ok(())
}

fn a_long_batch_is_interrupted_between_windows(transport: Transport) -> Result<()> {
    let node = Node::start(transport, 4 * MIB)?;
    let client = node.target.client()?;
    let replies = interrupted_when(
        || true,
        move || {
            let (calls, mut replies) = (vec![Call::get(b"key"); 500_000], Replies::default());
            client.batch(&calls, &mut replies);
            replies
        },
    )?;
    assert_not_applied(replies.get(replies.len() - 1).map_err(Error::clone));
    Ok(())
}

/// The card, or the socket, is still delivering the value when the get is interrupted.
fn an_interrupted_transfer_leaves_its_buffer_alone(transport: Transport) -> Result<()> {
    let bytes = scaled(transport, 32, 16) * MIB as usize;
    let node = Node::start(transport, 2 * bytes as u64)?;
    let (client, value) = (node.target.client()?, data::value(0, 0, bytes));
    client.put("key", &value)?;
    let (reader, mut buffer) = (client.clone(), client.register(vec![0; bytes])?);
    let began = Instant::now();
    let (result, buffer) = interrupted_when(
        || true,
        move || {
            let result = loop {
                match reader.get_into_slices("key", &mut [&mut buffer]) {
                    Ok(_) if began.elapsed() < PATIENCE => {}
                    result => break result,
                }
            };
            buffer.fill(0xee);
            (result, buffer)
        },
    )?;
    assert_not_applied(result);
    assert!(value_of(&client, "key")? == Some(value));
    assert!(*buffer == *vec![0xee; bytes], "the buffer was written after the call had ended");
    Ok(())
}

#[cfg(feature = "tls")]
mod cluster {
    use farkv_tests::harness::{Cluster, Etcd};

    use super::*;

    over!([tcp, rdma]: waits_for_a_node_and_for_etcd_are_interrupted);

    fn waits_for_a_node_and_for_etcd_are_interrupted(transport: Transport) -> Result<()> {
        let mut cluster = Cluster::create(Etcd::start()?, transport, 2, PATIENCE)?.grown(2)?;
        let client = cluster.target.client()?.with_timeout(FOREVER);
        client.put("key", "old")?;

        cluster.nodes.iter_mut().try_for_each(|it| it.process.stop())?;
        let writer = client.clone();
        assert_not_applied(interrupted(move || writer.put("new", vec![1; 2 * MIB as usize]))?);
        cluster.nodes.iter_mut().try_for_each(|it| it.process.resume())?;

        cluster.etcd.members[0].stop()?;
        let settings = || (cluster.target.address.clone(), Options::default().timeout(FOREVER));
        let (address, options) = settings();
        assert_not_applied(interrupted(|| Client::connect_with(address, options))?);
        let (address, options) = settings();
        assert_not_applied(interrupted(move || Client::check_ready(address, &options))?);
        cluster.etcd.members[0].resume()?;

        assert_eq!((client.get("new")?, value_of(&client, "key")?), (None, Some(b"old".into())));
        Ok(())
    }
}
