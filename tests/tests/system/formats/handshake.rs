//! A client and a node work together when each takes the other for a later release.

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

use crate::MIB;

over!([shm, tcp, rdma]: each_end_settles_on_a_version_that_the_other_speaks);

/// Passes bytes on, but has their greeting offer a newer version as well.
fn relay(mut from: TcpStream, mut to: TcpStream) -> io::Result<()> {
    let mut greeting = [0; Greeting::BYTES];
    from.read_exact(&mut greeting)?;
    greeting[Greeting::BYTES - 2] += 1;
    to.set_nodelay(true)?;
    to.write_all(&greeting)?;
    _ = io::copy(&mut from, &mut to);
    to.shutdown(Shutdown::Both)
}

fn each_end_settles_on_a_version_that_the_other_speaks(transport: Transport) -> Result<()> {
    let (node, listener) = (Node::start(transport, 4 * MIB)?, TcpListener::bind("127.0.0.1:0")?);
    let relayed = Target { address: listener.local_addr()?.to_string(), transport };
    let address = node.target.address.clone();
    thread::spawn(move || {
        listener.incoming().try_for_each(|near| {
            let (near, far) = (near?, TcpStream::connect(&address)?);
            for (from, to) in [(near.try_clone()?, far.try_clone()?), (far, near)] {
                thread::spawn(|| relay(from, to));
            }
            io::Result::Ok(())
        })
    });
    data::put(&relayed.client()?, 0..100, data::sized(2000))?;
    data::verify(&node.target.client()?, 0..100, data::sized(2000))?;
    relayed.check()
}
