//! The commands on several keys.

use std::io::Write;

use anyhow::Result;
use kv_client::{Call, Error, Replies, Reply};

use crate::{Status, arguments::NodeFlags, complain, escape::Escaped, unless_closed};

/// The values of one batch are in memory together.
const BATCH: usize = 64;

pub fn get(node: &NodeFlags, keys: &[Vec<u8>], out: &mut impl Write) -> Result<Status> {
    call_each(
        node,
        keys,
        |key| Call::get(key),
        |key, value| Ok(writeln!(out, "{}\t{}", Escaped(key), Escaped(value))?),
    )
}

pub fn delete(node: &NodeFlags, keys: &[Vec<u8>]) -> Result<Status> {
    call_each(node, keys, |key| Call::delete(key), |_, _| Ok(()))
}

/// Makes a call on each key, and has `show` print each value. Returns the worst status.
fn call_each(
    node: &NodeFlags,
    keys: &[Vec<u8>],
    call: fn(&[u8]) -> Call<'_>,
    mut show: impl FnMut(&[u8], &[u8]) -> Result<()>,
) -> Result<Status> {
    let (client, mut replies, mut status) = (node.connect()?, Replies::default(), Status::Done);
    let mut batches = keys.chunks(BATCH);
    while let Some(batch) = batches.next() {
        client.batch(&Vec::from_iter(batch.iter().map(|key| call(key))), &mut replies);
        for (key, reply) in batch.iter().zip(replies.iter()) {
            match reply {
                Ok(Reply::Value { value, .. }) => show(key, value)?,
                Ok(Reply::Missing) => status = status.max(Status::No),
                Ok(_) => {}
                Err(error) => {
                    complain(format_args!("\"{}\": {error}", Escaped(key)));
                    status = Status::Failed;
                }
            }
        }
        // Each further batch would wait out the deadline again.
        let is_unreachable = replies.iter().all(|it| matches!(it, Err(Error::NotApplied(_))));
        if is_unreachable && batches.len() > 0 {
            complain(format_args!("the last {} keys were not tried", batches.flatten().count()));
            break;
        }
    }
    Ok(status)
}

/// Deletes the keys that have a prefix, or with none every key.
pub fn clear(node: &NodeFlags, prefix: Option<&[u8]>, out: &mut impl Write) -> Result<Status> {
    let client = node.connect()?;
    let deletion = prefix.map_or_else(|| client.clear(), |it| client.delete_prefix(it))?;
    unless_closed(writeln!(out, "{}", deletion.keys))?;
    if deletion.unreadable == 0 {
        return Ok(Status::Done);
    }
    complain(format_args!(
        "records left because damage has made their keys unreadable: {}; `kv check` lists them",
        deletion.unreadable
    ));
    Ok(Status::Failed)
}
