//! What is atomic, what is in order, and what becomes of a write that is in doubt.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use anyhow::Result;
use farkv_tests::{
    data,
    harness::{Gateway, Node, Resp, eventually, programs},
    scenarios::Gateways,
};
use kv_client::Transport;

use super::converse;
use crate::{MIB, scaled, value_of};

over!([shm, tcp, rdma]:
    histories_are_linearizable_while_gateways_are_killed,
    writes_show_in_the_order_sent_and_values_of_any_size_are_shared,
);

fn histories_are_linearizable_while_gateways_are_killed(transport: Transport) -> Result<()> {
    Gateways { kills: scaled(transport, 12, 6), calls: scaled(transport, 1500, 200) }.run(transport)
}

/// As LMCache does, it writes each key's data and then the key that says so.
fn writes_show_in_the_order_sent_and_values_of_any_size_are_shared(
    transport: Transport,
) -> Result<()> {
    let Node { target, .. } = &Node::start(transport, 64 * MIB)?;
    let (gateway, client, is_over) =
        (Gateway::start(target, &[])?, target.client()?, AtomicBool::new(false));
    let (mut resp, count) = (gateway.connect()?, scaled(transport, 400, 30));
    let value =
        |number: u64| data::value(number, 0, [100, 70_000, 0, 200_000, 5000][number as usize % 5]);
    let pipeline = (0..count).flat_map(|it| {
        let data = Resp::encode(&[b"SET", data::key(it).as_bytes(), &value(it)]);
        [data, Resp::encode(&["SET", "last", &it.to_string()])].concat()
    });
    thread::scope(|scope| {
        let reader = scope.spawn(|| {
            while !is_over.load(Relaxed) {
                let Some(last) = value_of(&client, "last")? else { continue };
                let last = str::from_utf8(&last)?.parse()?;
                assert!(value_of(&client, data::key(last))? == Some(value(last)), "{last}");
                thread::yield_now();
            }
            anyhow::Ok(())
        });
        let sent = resp
            .send(Vec::from_iter(pipeline))
            .and_then(|()| (0..2 * count).try_for_each(|_| resp.read().map(drop)));
        is_over.store(true, Relaxed);
        reader.join().expect("a key was out of order").and(sent)
    })?;

    resp.send(Vec::from_iter((0..count).flat_map(|it| Resp::encode(&["GET", &data::key(it)]))))?;
    for number in 0..count {
        assert!(resp.read()?.bytes == value(number), "{number}");
    }
    let both = resp.call(&["MGET", &data::key(3), &data::key(0)])?.items;
    assert!(both[0].bytes == value(3) && both[1].bytes == value(0));
    Ok(())
}

#[test]
fn work_over_several_keys_is_refused_where_it_would_need_to_be_atomic() -> Result<()> {
    converse(
        &mut Gateway::alone(&[])?.connect()?,
        r#"WATCH a b => -CROSSSLOT..
        WATCH a => +OK
        WATCH b => -CROSSSLOT..
        MULTI => +OK
        SET b 1 => +QUEUED
        EXEC => -CROSSSLOT..
        EVAL "return 1" 2 a b => -CROSSSLOT..
        EVAL "return redis.call('set', 'b', 1)" 1 a => -CROSSSLOT..
        EXISTS b => :0"#,
    )?;
    converse(
        &mut Gateway::alone(&["--atomic-only"])?.connect()?,
        "MSET a 1 b 2 => -CROSSSLOT..
        MULTI => +OK
        SET a 1 => +QUEUED
        SET b 2 => +QUEUED
        EXEC => -CROSSSLOT..
        MSET a 1 a 2 => +OK
        KEYS * => *[$a]",
    )
}

#[test]
fn a_write_in_doubt_closes_its_connection_and_any_other_failure_is_an_error() -> Result<()> {
    let mut node = Node::start(Transport::Tcp, 8 * MIB)?;
    let flags = ["--server", &node.target.address, "--transport", "tcp", "--timeout", "2s"];
    let gateway = Gateway::run(programs::kv_gateway().args(flags))?;
    let mut resp = gateway.connect()?;
    converse(&mut resp, "SET key old => +OK\nSET key old => +OK")?;
    node.process.stop()?;
    resp.send("PING\r\nSET key new\r\nSET later 1\r\n")?;
    assert!(resp.read()?.to_string() == "+PONG" && resp.is_closed());

    let mut resp = gateway.connect()?;
    converse(&mut resp, "GET other => -TRYAGAIN..")?;
    node.process.resume()?;
    eventually("it reads again", || Ok(resp.ask("GET key")?.starts_with('$')))?;
    converse(&mut resp, "EXISTS later => :0")
}
