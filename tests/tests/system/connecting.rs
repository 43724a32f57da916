//! Which transport a client takes, and what it makes of a peer that is no node.

use std::{
    io::{self, Write},
    net::TcpListener,
    thread,
    time::Duration,
};

use anyhow::Result;
use farkv_tests::harness::{Node, Target};
use kv_client::{Error, Transport};

use crate::{Ended, MIB};

#[cfg(target_os = "linux")]
mod forks;

over!([shm, tcp, rdma]:
    auto_takes_the_best_transport_and_says_why,
    a_named_transport_never_falls_back,
);

fn auto_takes_the_best_transport_and_says_why(served: Transport) -> Result<()> {
    let node = Node::start(served, 4 * MIB)?;
    let client = node.target.client_with(|options| options.transport(None))?;
    let reason = client.transport_reason();
    assert_eq!(client.transport(), served);
    assert!(!reason.is_empty());
    for &other in Transport::ALL {
        assert_eq!(reason.contains(&format!("cannot use {other}")), other < served, "{reason}");
    }
    if !cfg!(feature = "rdma") && cfg!(target_os = "linux") {
        assert!(reason.contains("--features rdma"), "{reason}");
    }
    let mut kv = farkv_tests::harness::programs::named("kv");
    kv.env("FARKV_SERVER", &node.target.address).args(["--timeout", "2m", "transport"]);
    Ended::of(&mut kv).is(0, format!("{served}\n{reason}\n"));
    Ok(())
}

fn a_named_transport_never_falls_back(served: Transport) -> Result<()> {
    let (_node, target) = crate::shaped_node(served, layouts::Shape::new(4 * MIB, 1))?;
    for other in Transport::ALL.iter().copied().filter(|&other| other != served) {
        let error = target.over(other).client().unwrap_err().downcast()?;
        let expected = format!("cannot use {other}");
        assert!(matches!(&error, Error::NotApplied(why) if why.starts_with(&expected)), "{error}");
    }
    target.client()?.put("key", "value")?;
    Ok(())
}

/// How connecting fails, to a peer that says this and then nothing more.
fn error_from_peer(says: Vec<u8>, timeout: Duration) -> Result<Error> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let target = Target { address: listener.local_addr()?.to_string(), transport: Transport::Tcp };
    thread::spawn(move || {
        let (mut stream, _) = listener.accept()?;
        stream.write_all(&says)?;
        io::copy(&mut stream, &mut io::sink())
    });
    target.client_with(|options| options.timeout(timeout)).unwrap_err().downcast()
}

#[test]
fn a_newer_node_and_another_protocol_are_incompatible() -> Result<()> {
    let peers = [
        (&b"FarKVnet\x63\x00\x64\x00"[..], "versions 99 to 100"),
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "does not speak FarKV"),
    ];
    for (says, words) in peers {
        let error = error_from_peer(says.to_vec(), farkv_tests::harness::PATIENCE)?;
        assert!(matches!(&error, Error::Incompatible(why) if why.contains(words)), "{error}");
    }
    Ok(())
}

#[test]
fn a_silent_or_garbled_peer_gives_an_error_by_the_deadline() -> Result<()> {
    let (greeting, timeout) = (layouts::control::Greeting::ours(), Duration::from_millis(200));
    let mut peers = vec![vec![], greeting.clone(), [&greeting[..], &[255; 4]].concat()];
    for seed in 0..50 {
        let frame = farkv_tests::data::value(seed, 0, 200);
        peers.push([&greeting[..], &201u32.to_le_bytes(), &[0], &frame].concat());
    }
    for says in peers {
        let error = error_from_peer(says, timeout)?;
        assert!(matches!(error, Error::NotApplied(_) | Error::Incompatible(_)), "{error}");
    }
    Ok(())
}

#[test]
fn text_that_is_no_address_is_named_in_the_error() {
    let error = kv_client::Client::connect("7420").unwrap_err();
    assert!(error.to_string().contains(r#""7420" is no HOST:PORT"#), "{error}");
}
