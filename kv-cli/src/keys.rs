//! The commands on one key.

use std::io::{self, Read, Write};

use anyhow::{Context, Result, ensure};
use kv_client::{Call, Conditional, Replies, Reply, Version};

use crate::{
    Status,
    arguments::{Key, Node, Put},
    complain,
};

/// No node has larger segments, and so none takes a value as large as this.
const MOST_INPUT_BYTES: u64 = layouts::record::SizeClass::MAX_BYTES as u64;

pub fn get(node: &Node, key: &Key, out: &mut impl Write) -> Result<Status> {
    let key = key.bytes()?;
    let Some(entry) = node.connect()?.get(key)? else { return Ok(Status::No) };
    out.write_all(&entry.value)?;
    Ok(Status::Done)
}

pub fn version(node: &Node, key: &Key, out: &mut impl Write) -> Result<Status> {
    let (key, mut replies) = (key.bytes()?, Replies::default());
    node.connect()?.batch(&[Call::contains(&key)], &mut replies);
    let Reply::Present(version) = replies.get(0).map_err(Clone::clone)? else {
        return Ok(Status::No);
    };
    writeln!(out, "{version}")?;
    Ok(Status::Done)
}

pub fn put(node: &Node, put: &Put, out: &mut impl Write) -> Result<Status> {
    let key = put.key.bytes()?;
    let value = match put.value.as_encoded_bytes() {
        b"-" => read_input()?,
        bytes => bytes.to_vec(),
    };
    let client = node.connect()?;
    let outcome = match put.if_version {
        Some(version) => client.compare_and_swap(key, version, value)?,
        None if put.if_absent => client.put_if_absent(key, value)?,
        None => Conditional::Applied(client.put(key, value)?),
    };
    match outcome {
        Conditional::Applied(version) if put.print_version => writeln!(out, "{version}")?,
        Conditional::Applied(_) => {}
        Conditional::Rejected { current } => return Ok(rejected(current)),
    }
    Ok(Status::Done)
}

pub fn delete(node: &Node, key: &Key, if_version: Option<Version>) -> Result<Status> {
    let (key, client) = (key.bytes()?, node.connect()?);
    Ok(match if_version {
        None if client.delete(&key)? => Status::Done,
        None => Status::No,
        Some(version) => match client.delete_version(&key, version)? {
            Conditional::Applied(()) => Status::Done,
            Conditional::Rejected { current } => rejected(current),
        },
    })
}

pub fn increment(node: &Node, key: &Key, by: i64, out: &mut impl Write) -> Result<Status> {
    let key = key.bytes()?;
    writeln!(out, "{}", node.connect()?.increment(key, by)?)?;
    Ok(Status::Done)
}

fn rejected(current: Option<Version>) -> Status {
    match current {
        Some(version) => complain(format_args!("not applied: the key has version {version}")),
        None => complain("not applied: the key is absent"),
    }
    Status::No
}

fn read_input() -> Result<Vec<u8>> {
    let mut value = Vec::new();
    let read = io::stdin().take(MOST_INPUT_BYTES).read_to_end(&mut value);
    ensure!(
        (read.context("cannot read standard input")? as u64) < MOST_INPUT_BYTES,
        "the value is too large: standard input has {MOST_INPUT_BYTES} bytes or more, \
         which no node takes"
    );
    Ok(value)
}
