//! Tokens, clients that may only read, and where a node will listen.

use std::{
    fs,
    io::{self, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    thread,
    time::Duration,
};

use anyhow::Result;
use farkv_tests::{
    data,
    harness::{Node, Process, Target, eventually, field, programs},
};
use kv_client::{Client, Error, Transport};
use tempfile::TempDir;

use crate::{Ended, MIB, value_of};

over!([shm, tcp, rdma]: only_a_right_token_lets_a_client_in, a_reader_reads_everything_and_writes_nothing, the_path_of_its_socket_reaches_a_node);

const WRITER: &str = "writer-0123456789";
const NEXT_WRITER: &str = "next-writer-0123456789";
const READER: &str = "reader-0123456789";

fn guarded(transport: Transport, flags: &[&str]) -> Result<(Node, TempDir)> {
    let folder = tempfile::tempdir()?;
    let [writers, readers] =
        ["writers", "readers"].map(|it| folder.path().join(it).display().to_string());
    fs::write(&writers, format!("{WRITER}\n{NEXT_WRITER}\n"))?;
    fs::write(&readers, READER)?;
    let flags = [&["--token-file", &writers, "--read-token-file", &readers], flags].concat();
    Ok((Node::flagged(&flags, transport, 8 * MIB)?, folder))
}

fn holding(target: &Target, token: &str) -> Result<Client> {
    target.client_with(|it| it.token(token.parse().unwrap()))
}

fn only_a_right_token_lets_a_client_in(transport: Transport) -> Result<()> {
    let (Node { target, .. }, folder) = &guarded(transport, &[])?;
    for (attempt, words) in
        [(target.client(), "needs a token"), (holding(target, "wrong-0123456789"), "is wrong")]
    {
        assert!(
            matches!(attempt.unwrap_err().downcast()?, Error::Denied(why) if why.contains(words))
        );
    }
    assert!(target.stats().is_err());
    holding(target, WRITER)?.put("key", "value")?;
    assert_eq!(holding(target, NEXT_WRITER)?.node_stats()?.denied_connections, 3);

    let get = || {
        let mut command = target.kv();
        command.args(["get", "key"]);
        command
    };
    Ended::of(&mut get()).failed_with("FARKV_TOKEN");
    Ended::of(get().env("FARKV_TOKEN", format!("{WRITER}\n"))).is(0, "value");
    Ended::of(get().env("FARKV_TOKEN_FILE", folder.path().join("readers"))).is(0, "value");
    Ended::of(
        get().env("FARKV_TOKEN", "short").arg("--token-file").arg(folder.path().join("writers")),
    )
    .is(0, "value");
    Ended::of(get().env("FARKV_TOKEN", "short")).failed_with("16 to 1,024");
    Ended::of(target.kv().arg("ready")).is(0, "");
    Ok(())
}

fn a_reader_reads_everything_and_writes_nothing(transport: Transport) -> Result<()> {
    let (Node { target, .. }, _folder) = &guarded(transport, &["--when-full", "evict"])?;
    let (writer, reader) = (holding(target, WRITER)?, holding(target, READER)?);
    data::put(&writer, 0..2000, data::sized(100))?;
    data::put(&writer, [2000], data::sized(300_000))?;
    writer.with_ttl(Duration::ZERO).put("expired", "")?;
    data::verify(&reader, 0..2000, data::sized(100))?;
    data::verify(&reader, [2000], data::sized(300_000))?;
    eventually("it has expired", || Ok(value_of(&reader, "expired")?.is_none()))?;
    assert_eq!((reader.scan("").count(), reader.check()?.faults), (2001, 0));
    let key = data::key(0);
    for result in [
        reader.put(&key, "").map(drop),
        reader.delete(&key).map(drop),
        reader.expire(&key, None).map(drop),
    ] {
        assert!(matches!(result, Err(Error::Denied(_))), "{result:?}");
    }
    data::put(&writer, (3000..3010).cycle().take(300), data::sized(30_000))?;
    data::verify(&reader, 3000..3010, data::sized(30_000))?;
    assert_eq!(writer.node_stats()?.fenced_clients, 0);
    Ok(())
}

fn the_path_of_its_socket_reaches_a_node(transport: Transport) -> Result<()> {
    let place = tempfile::tempdir()?;
    let address = place.path().join("socket").display().to_string();
    let ((mut node, _folder), target) =
        (guarded(transport, &["--socket", &address])?, Target { address, transport });
    assert!(target.client().is_err());
    let client = holding(&target, WRITER)?;
    client.put("key", "value")?;
    assert_eq!(value_of(&holding(&target, READER)?, "key")?.unwrap(), b"value");
    let mut second = programs::kv_server();
    Ended::of(second.args([
        "--listen",
        "127.0.0.1:0",
        "--size",
        "4MiB",
        "--socket",
        &target.address,
    ]))
    .failed_with("in use");
    node.restart(rustix::process::Signal::KILL)?;
    eventually("it connects again", || Ok(client.contains("key") == Ok(false)))
}

#[test]
fn the_token_is_in_no_packet_and_no_log_and_a_recording_opens_nothing() -> Result<()> {
    let (Node { target, .. }, _folder) = &guarded(Transport::Tcp, &[])?;
    let relay = TcpListener::bind("127.0.0.1:0")?;
    let (address, node) = (relay.local_addr()?, target.address.clone());
    let recorder = thread::spawn(move || {
        let ((client, _), node, mut said) =
            (relay.accept()?, TcpStream::connect(node)?, Vec::new());
        thread::scope(|scope| {
            scope.spawn(|| io::copy(&mut &node, &mut &client));
            for byte in io::BufReader::new(&client).bytes().map_while(Result::ok) {
                said.push(byte);
                (&node).write_all(&[byte])?;
            }
            node.shutdown(Shutdown::Both).map(|()| said)
        })
    });
    let peer = fabric::control::Peer { token: Some(WRITER.parse()?), ..address.into() };
    let deadline = &mut fabric::Deadline::after(farkv_tests::harness::PATIENCE);
    fabric::control::open::<kv_client::NodeStats>(
        &peer,
        &layouts::control::Opening::Stats,
        deadline,
    )?;
    let said = recorder.join().unwrap()?;
    assert!(
        said.len() > 32
            && !said.windows(6).any(|it| WRITER.contains(&*String::from_utf8_lossy(it)))
    );

    let client = holding(target, WRITER)?;
    assert!(!format!("{client:?} {peer:?}").contains(WRITER));
    let mut replay = TcpStream::connect(&target.address)?;
    replay.write_all(&said)?;
    eventually("the recording is turned away", || Ok(client.node_stats()?.denied_connections == 1))
}

#[test]
fn beyond_loopback_a_node_needs_a_token_or_to_be_told() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let [short, sound] = ["short", "sound"].map(|it| folder.path().join(it).display().to_string());
    fs::write(&short, "secret")?;
    fs::write(&sound, WRITER)?;
    let start =
        |flags: &[&str]| Ended::of(programs::kv_server().args(["--size", "4MiB"]).args(flags));
    // No host has this address, so a node that gets past the check cannot listen.
    let beyond = ["--listen", "192.0.2.99:0"];
    start(&beyond).failed_with("give --token-file, or --insecure");
    start(&["--listen", "[::]:0", "--transport", "shm,rdma"]).failed_with("--insecure");
    start(&[&beyond[..], &["--insecure"]].concat()).failed_with("cannot listen");
    start(&[&beyond[..], &["--token-file", &sound]].concat()).failed_with("cannot listen");
    start(&["--token-file", &short]).failed_with("line 1");
    start(&["--token-file", &sound, "--read-token-file", &sound])
        .failed_with("also one for writing");
    start(&["--advertise", "no port"]).failed_with("HOST:PORT");

    let node = Process::start(programs::kv_server().args([
        "--size",
        "4MiB",
        "--listen",
        "127.0.0.1:0",
        "--advertise",
        "kv.example:1",
    ]))?;
    assert_eq!(field(&node.line()?, "advertise")?, "kv.example:1");
    Ok(())
}
