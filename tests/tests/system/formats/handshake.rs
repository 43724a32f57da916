//! A client and a node work together when each takes the other for a later or an earlier release.

use std::{
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    thread,
};

use anyhow::Result;
use farkv_tests::{
    data,
    harness::{Node, Target},
};
use kv_client::Transport;
use layouts::control::Greeting;

use crate::{Ended, MIB};

over!([shm, tcp, rdma]: each_end_settles_on_a_version_that_the_other_speaks);

/// Passes bytes on, but has their greeting offer versions up to `newest`.
fn relay(mut from: TcpStream, mut to: TcpStream, newest: u8) -> io::Result<()> {
    let mut greeting = [0; Greeting::BYTES];
    from.read_exact(&mut greeting)?;
    greeting[Greeting::BYTES - 2] = newest;
    to.set_nodelay(true)?;
    to.write_all(&greeting)?;
    _ = io::copy(&mut from, &mut to);
    to.shutdown(Shutdown::Both)
}

/// The way to a node on which each end hears that the other speaks versions up to `newest`.
fn relayed(node: &Node, newest: u8) -> Result<Target> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let relayed = Target { address: listener.local_addr()?.to_string(), ..node.target };
    let address = node.target.address.clone();
    thread::spawn(move || {
        listener.incoming().try_for_each(|near| {
            let (near, far) = (near?, TcpStream::connect(&address)?);
            for (from, to) in [(near.try_clone()?, far.try_clone()?), (far, near)] {
                thread::spawn(move || relay(from, to, newest));
            }
            io::Result::Ok(())
        })
    });
    Ok(relayed)
}

fn each_end_settles_on_a_version_that_the_other_speaks(transport: Transport) -> Result<()> {
    for newest in [1, 99] {
        let node = Node::flagged(&["--format", "1"], transport, 4 * MIB)?;
        let relayed = relayed(&node, newest)?;
        data::put(&relayed.client()?, 0..100, data::sized(2000))?;
        data::verify(&node.target.client()?, 0..100, data::sized(2000))?;
        relayed.check()?;
    }
    Ok(())
}

#[test]
fn the_figures_that_protocol_1_lacks_are_absent_and_the_rest_are_right() -> Result<()> {
    let node = Node::flagged(&["--format", "1", "--when-full", "evict"], Transport::Tcp, 4 * MIB)?;
    let old = relayed(&node, 1)?;
    old.client()?.put("key", "value")?;
    let stats = old.client()?.stats()?;
    assert_eq!((stats.keys, stats.evicts), (1, true));
    assert_eq!((stats.version, stats.uptime_seconds), (None, None));
    let table = Ended::of(old.kv().arg("stats"));
    assert!(table.text().contains("uptime    unknown"), "{table:?}");
    Ok(())
}
