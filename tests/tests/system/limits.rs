//! A node holds its clients to limits, and none slows the others. It keeps within its host's.

use std::{
    io::{self, Write},
    net::TcpStream,
    process::Command,
};

use anyhow::Result;
use farkv_tests::{
    data,
    harness::{Node, PATIENCE, eventually, programs},
};
use kv_client::Transport;
use layouts::control::{Greeting, Hello, Opening, encode_frame};

use crate::{Ended, MIB};

#[test]
fn a_client_too_many_is_refused_until_another_leaves() -> Result<()> {
    let Node { target, .. } = &Node::flagged(&["--max-clients", "2"], Transport::Tcp, 4 * MIB)?;
    let (_first, second) = (target.client()?, target.client()?);
    Ended::of(target.kv().args(["get", "key"])).failed_with("--max-clients");
    drop(second);
    eventually("there is room", || Ok(target.client().is_ok()))
}

#[test]
fn a_frame_too_long_or_half_sent_ends_its_own_connection_and_no_other() -> Result<()> {
    let Node { target, .. } = &Node::start(Transport::Tcp, 4 * MIB)?;
    let (client, mut session) = (target.client()?, Greeting::ours());
    encode_frame(&Hello { opening: Opening::Session, proof: None }, &mut session);
    let too_long = [
        [&Greeting::ours(), &4097u32.to_le_bytes()[..]].concat(),
        [&session, &(65u32 << 20).to_le_bytes()[..]].concat(),
    ];
    let mut streams = Vec::new();
    for says in
        too_long.iter().map(|it| &it[..]).chain([&session[..5], &session[..session.len() - 1]])
    {
        let mut stream = TcpStream::connect(&target.address)?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.write_all(says).map(|()| streams.push(stream))?;
    }
    data::put(&client, 0..1000, data::sized(100))?;
    streams.iter_mut().try_for_each(|it| io::copy(it, &mut io::sink()).map(drop))?;
    data::verify(&client, 0..1000, data::sized(100)).map(drop)
}

#[test]
fn guests_find_control_groups_huge_pages_and_protected_files_before_a_node_does() -> Result<()> {
    let mut guest = Command::new(programs::guest_script());
    guest
        .env("CPUS", "1")
        .arg("bash")
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/system/limits.sh"));
    guest.args([programs::kv_server_path(), programs::soak_path()]);
    assert!(programs::output_of(&mut guest)?.contains("all checked"));
    Ok(())
}
