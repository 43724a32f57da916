//! The commands on one key.

use std::{
    io::{self, Read, Write},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use kv_client::{Conditional, Metadata, Version};
use layouts::record::MAX_VALUE_BYTES;

use crate::{
    Status,
    arguments::{Key, NodeFlags, Put},
    complain,
};

pub fn get(node: &NodeFlags, key: &[u8], out: &mut impl Write) -> Result<Status> {
    let Some(entry) = node.connect()?.get(key)? else { return Ok(Status::No) };
    out.write_all(&entry.value)?;
    Ok(Status::Done)
}

pub fn describe(
    node: &NodeFlags,
    key: &Key,
    show: fn(Metadata) -> String,
    out: &mut impl Write,
) -> Result<Status> {
    let key = key.bytes()?;
    let Some(metadata) = node.connect()?.metadata(key)? else { return Ok(Status::No) };
    writeln!(out, "{}", show(metadata))?;
    Ok(Status::Done)
}

pub fn seconds_left(metadata: Metadata) -> String {
    metadata.ttl().map_or("never".to_owned(), |ttl| format!("{:.3}", ttl.as_secs_f64()))
}

pub fn expire(node: &NodeFlags, key: &Key, ttl: Option<Duration>) -> Result<Status> {
    let key = key.bytes()?;
    Ok(if node.connect()?.expire(key, ttl)? { Status::Done } else { Status::No })
}

pub fn put(node: &NodeFlags, put: &Put, out: &mut impl Write) -> Result<Status> {
    let key = put.key.bytes()?;
    let value = match put.value.as_encoded_bytes() {
        b"-" => read_input()?,
        bytes => bytes.to_vec(),
    };
    let client = node.connect()?.with_ttl(put.ttl);
    warn_if_zero(put.ttl);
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

pub fn delete(node: &NodeFlags, key: &[u8], if_version: Option<Version>) -> Result<Status> {
    let client = node.connect()?;
    Ok(match if_version {
        None if client.delete(key)? => Status::Done,
        None => Status::No,
        Some(version) => match client.delete_version(key, version)? {
            Conditional::Applied(()) => Status::Done,
            Conditional::Rejected { current } => rejected(current),
        },
    })
}

pub fn increment(
    node: &NodeFlags,
    key: &Key,
    by: i64,
    ttl: Option<Duration>,
    window: Option<Duration>,
    out: &mut impl Write,
) -> Result<Status> {
    let (key, client) = (key.bytes()?, node.connect()?);
    warn_if_zero(ttl.or(window));
    let sum = match window {
        Some(window) => client.increment_within(key, by, window)?,
        None => client.with_ttl(ttl).increment(key, by)?,
    };
    writeln!(out, "{sum}")?;
    Ok(Status::Done)
}

/// To memcached, 0 means never.
fn warn_if_zero(ttl: Option<Duration>) {
    if ttl.is_some_and(|it| it.is_zero()) {
        complain("warning: a time to live of 0 expires the key at once; to keep it, give none");
    }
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
    let read = io::stdin().take(MAX_VALUE_BYTES as u64 + 1).read_to_end(&mut value);
    ensure!(
        read.context("cannot read standard input")? <= MAX_VALUE_BYTES,
        "the value is too large: standard input has over {MAX_VALUE_BYTES} bytes, which no node takes"
    );
    Ok(value)
}
