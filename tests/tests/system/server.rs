//! The `kv-server` program: how it starts and stops, and what it makes of garbage.

use std::{
    io::{self, Write},
    net::{Shutdown, TcpListener, TcpStream},
    process::Command,
};

use anyhow::Result;
use farkv_tests::{
    data,
    harness::{Node, PATIENCE, Process, Target, eventually, field, programs},
};
use kv_client::Transport;
use layouts::control::{Greeting, Hello, Opening, encode_frame};
use rustix::process::Signal;

use crate::{Ended, MIB};

over!([shm, tcp, rdma]:
    it_prints_one_ready_line_and_stops_cleanly_on_sigterm,
    garbage_on_its_port_harms_no_client,
);

fn server(arguments: &[&str]) -> Command {
    let mut command = programs::kv_server();
    command.args(["--listen", "127.0.0.1:0", "--log", "error"]).args(arguments);
    command
}

fn it_prints_one_ready_line_and_stops_cleanly_on_sigterm(transport: Transport) -> Result<()> {
    let mut node =
        Process::start(&mut server(&["--size", "8MiB", "--transport", transport.name()]))?;
    let line = node.line()?;
    assert_eq!(field(&line, "transports")?, transport.name());
    assert_eq!(field(&line, "size")?, "8388608");
    let client = Target { address: field(&line, "address")?.to_owned(), transport }.client()?;
    client.put("key", "value")?;

    node.signal(Signal::TERM)?;
    node.finish()?;
    assert!(node.line().is_err(), "it printed a second line");
    Ok(())
}

#[test]
#[cfg(target_os = "linux")]
fn by_default_it_serves_rdma_if_it_can_and_else_shm() -> Result<()> {
    let line = Process::start(&mut server(&["--size", "4MiB"]))?.line()?;
    let expected = if cfg!(feature = "rdma") { "rdma,tcp" } else { "shm,tcp" };
    assert_eq!(field(&line, "transports")?, expected);
    Ok(())
}

#[test]
fn rdma_with_shm_is_refused_with_the_reason() {
    Ended::of(&mut server(&["--size", "4MiB", "--transport", "rdma,shm"]))
        .failed_with("not atomic");
}

#[test]
fn a_bad_setting_is_refused_by_name() -> Result<()> {
    Ended::of(&mut server(&["--size", "1MiB"])).failed_with("between 4 MiB and 16 TiB");
    Ended::of(&mut server(&["--size", "lots"])).failed_with("--size");
    Ended::of(&mut server(&["--lease", "1ms"])).failed_with("lease");
    Ended::of(&mut server(&["--transport", "udp"])).failed_with("use auto, rdma, shm or tcp");
    let taken = TcpListener::bind("127.0.0.1:0")?;
    let address = taken.local_addr()?.to_string();
    Ended::of(programs::kv_server().args(["--listen", &address])).failed_with(&address);
    Ok(())
}

#[test]
#[cfg(target_os = "linux")]
fn a_port_or_socket_in_use_is_found_before_any_memory_is_asked_for() -> Result<()> {
    let (folder, taken) = (tempfile::tempdir()?, TcpListener::bind("127.0.0.1:0")?);
    let [socket, region] = ["socket", "region"].map(|it| folder.path().join(it));
    let _listener = std::os::unix::net::UnixListener::bind(&socket)?;
    let (port, socket) = (&taken.local_addr()?.to_string(), &socket.display().to_string());
    for (flag, address) in [("--listen", port), ("--metrics", port), ("--socket", socket)] {
        for store in [&[][..], &["--region", &region.display().to_string()]] {
            // No host has this much, so a node that asked for it first would fail for that.
            let mut node = programs::kv_server();
            node.args(["--size", "16TiB", flag, address]).args(store);
            node.args((flag != "--listen").then_some("--listen=127.0.0.1:0"));
            Ended::of(&mut node).failed_with(&format!("cannot listen at {address:?}"));
            assert!(!region.exists());
        }
    }
    Ok(())
}

fn garbage_on_its_port_harms_no_client(transport: Transport) -> Result<()> {
    let Node { target, .. } = &Node::start(transport, 4 * MIB)?;
    let client = target.client()?;
    data::put(&client, 0..100, data::sized(50))?;
    let _silent = TcpStream::connect(&target.address)?;

    let mut session = Greeting::ours();
    encode_frame(&Hello { opening: Opening::Session, proof: None }, &mut session);
    let mut rng = fastrand::Rng::with_seed(1);
    for start in [vec![], Greeting::ours(), session].iter().cycle().take(150) {
        // Small bytes make frames that are nearly messages.
        let most = [3, 12, 255][rng.usize(..3)];
        let body: Vec<u8> = (0..rng.usize(..40)).map(|_| rng.u8(..=most)).collect();
        let length = if rng.bool() { body.len() as u32 } else { rng.u32(..) };
        let mut stream = TcpStream::connect(&target.address)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.write_all(&[start, &length.to_le_bytes()[..], &body].concat())?;
        // The node may have reset the connection already, but must not keep it.
        _ = stream.shutdown(Shutdown::Write);
        let closed = io::copy(&mut stream, &mut io::sink()).map_err(|error| error.kind());
        assert!(matches!(closed, Ok(_) | Err(io::ErrorKind::ConnectionReset)), "{closed:?}");
    }

    eventually("only the client is left", || Ok(target.stats()?.clients == 1))?;
    data::put(&client, 100..200, data::sized(50))?;
    data::verify(&target.client()?, 0..200, data::sized(50))?;
    target.check()
}
