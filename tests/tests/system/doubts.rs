//! What a call that runs out of time says is true: reading the key settles "may have been applied",
//! and only the node says "full".

use std::{
    sync::{Arc, Barrier, Mutex},
    thread,
    time::Duration,
};

use anyhow::Result;
use farkv_tests::{
    data,
    harness::{self, Node, PATIENCE, Target, Way},
};
use kv_client::{AsyncClient, Client, Error, Transport};

use crate::{MIB, value_of};

over!([shm, tcp, rdma]: room_that_only_a_stopped_client_knows_of_is_found_and_then_the_store_is_full);

const KEY: &str = "the count in doubt";
const BRIEF: Duration = Duration::from_secs(1);

/// Relays connections to a node. A request that writes [`KEY`] waits while `gate` is locked, as
/// one does whose packets are lost for a time.
fn relay(node: &Target, gate: &Arc<Mutex<()>>) -> Result<Target> {
    let gate = gate.clone();
    harness::relay(node, move || {
        let gate = gate.clone();
        move |way, bytes: &[u8]| {
            if way == Way::ToNode && bytes.windows(KEY.len()).any(|it| it == KEY.as_bytes()) {
                drop(gate.lock());
            }
        }
    })
}

/// Reads on more threads than one, so that some take a lane other than the one that wrote.
fn no_thread_reads_past_the_write(client: &Client) {
    let (client, together) = (client.with_timeout(BRIEF), Barrier::new(3));
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                together.wait();
                let read = client.get(KEY);
                assert!(matches!(read, Err(Error::NotApplied(_))), "{read:?}");
            });
        }
    });
}

#[test]
fn over_tcp_no_thread_or_task_reads_a_key_until_its_write_in_doubt_has_ended() -> Result<()> {
    let (node, gate) = (Node::start(Transport::Tcp, 4 * MIB)?, Arc::default());
    let client = relay(&node.target, &gate)?.client_with(|it| it.lanes(3))?;
    let (tasks, runtime) = (AsyncClient::from(client.clone()), tokio::runtime::Runtime::new()?);
    let increments: [&dyn Fn(Duration) -> Result<i64, Error>; 2] =
        [&|timeout| client.with_timeout(timeout).increment(KEY, 1), &|timeout| {
            runtime.block_on(tasks.with_timeout(timeout).increment(KEY, 1))
        }];
    for (increment, expected) in increments.into_iter().zip(["1", "2"]) {
        let held = gate.lock();
        // On a busy machine, the time may be up before the write is posted.
        while !increment(BRIEF).unwrap_err().may_have_been_applied() {}
        no_thread_reads_past_the_write(&client);
        let read = runtime.block_on(tasks.with_timeout(BRIEF).get(KEY));
        assert!(matches!(read, Err(Error::NotApplied(_))), "{read:?}");

        drop(held);
        let read = runtime.block_on(tasks.with_timeout(PATIENCE).get(KEY))?;
        assert_eq!(read.unwrap().value, expected.as_bytes());
    }
    Ok(())
}

/// The card goes on serving READs, while the stopped node has the CAS.
#[cfg(feature = "rdma")]
#[test]
fn over_rdma_no_thread_reads_a_key_until_its_write_in_doubt_has_ended() -> Result<()> {
    let mut node = Node::flagged(&["--atomics", "node"], Transport::Rdma, 4 * MIB)?;
    let client = node.target.client_with(|it| it.lanes(3))?;
    client.put(KEY, "1")?;
    node.process.stop()?;
    let error = client.with_timeout(4 * BRIEF).increment(KEY, 1).unwrap_err();
    assert!(error.may_have_been_applied(), "{error}");
    no_thread_reads_past_the_write(&client);
    node.process.resume()?;
    assert_eq!(value_of(&client, KEY)?.unwrap(), b"2");
    Ok(())
}

/// Fills a node, and returns a value that it has no room for.
pub fn fill(client: &Client) -> Vec<u8> {
    let value = data::sized(32_700);
    let mut puts = (0..).map(|number| client.put(data::key(number), value(number)));
    assert_eq!(puts.find_map(Result::err), Some(Error::Full));
    value(0)
}

fn room_that_only_a_stopped_client_knows_of_is_found_and_then_the_store_is_full(
    transport: Transport,
) -> Result<()> {
    let node = Node::start(transport, 4 * MIB)?;
    let (client, mut stopped) = (node.target.client()?, node.target.worker(&["obey"])?);
    let value = fill(&client);
    assert_eq!(stopped.ask(&format!("delete {}", data::key(0)))?, "done");
    stopped.stop()?;
    client.put("new", &value)?;
    assert_eq!(client.put("newer", &value), Err(Error::Full));
    assert_eq!(value_of(&client, "new")?, Some(value));
    Ok(())
}
