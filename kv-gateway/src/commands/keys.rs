//! The commands on keys of any type, where all the keys that one names are the same.

use kv_client::Draft;

use super::{
    Fault, Outcome,
    fault::{SYNTAX, integer},
};
use crate::resp::{Args, Reply};

/// Redis allows the empty key, and the store does not.
const EMPTY_KEY: &[u8] = b"\0redis: the empty key";
pub const NO_SUCH_KEY: &str = "ERR no such key";

/// What the store calls a key.
#[inline]
pub fn stored_name(key: &[u8]) -> &[u8] {
    if key.is_empty() { EMPTY_KEY } else { key }
}

/// The reverse.
pub fn shown_name(key: Vec<u8>) -> Vec<u8> {
    if key == EMPTY_KEY { Vec::new() } else { key }
}

pub fn del(_: Args<'_>, draft: &mut Draft) -> Outcome {
    Ok(Reply::flag(draft.delete()))
}

pub fn exists(args: Args<'_>, draft: &mut Draft) -> Outcome {
    Ok(Reply::count(if draft.is_present() { args.count() - 1 } else { 0 }))
}

pub fn kind(_: Args<'_>, draft: &mut Draft) -> Outcome {
    Ok(Reply::Status(if draft.is_present() { "string" } else { "none" }.into()))
}

pub fn rename(_: Args<'_>, draft: &mut Draft) -> Outcome {
    if draft.is_present() { Ok(Reply::OK) } else { Err(NO_SUCH_KEY.into()) }
}

pub fn renamenx(args: Args<'_>, draft: &mut Draft) -> Outcome {
    rename(args, draft).map(|_| Reply::flag(false))
}

pub fn copy(args: Args<'_>, _: &mut Draft) -> Outcome {
    copy_replaces(args).and(Err("ERR source and destination objects are the same".into()))
}

/// Reads the options of COPY.
pub fn copy_replaces(args: Args<'_>) -> Result<bool, Fault> {
    let (mut replaces, mut at) = (false, 3);
    while at < args.count() {
        match args.get(at + 1) {
            _ if args.is(at, "replace") => replaces = true,
            Some(number) if args.is(at, "db") => at += check_database(number).map(|()| 1)?,
            _ => return Err(SYNTAX),
        }
        at += 1;
    }
    Ok(replaces)
}

pub fn check_database(number: &[u8]) -> Result<(), Fault> {
    match i32::try_from(integer(number)?) {
        Ok(0) => Ok(()),
        Ok(_) => Err("ERR DB index is out of range".into()),
        Err(_) => Err(format!(
            "ERR value is out of range, value must between {} and {}",
            i32::MIN,
            i32::MAX
        )
        .into()),
    }
}
