//! The commands that go through the whole store. A key that damage has made unreadable is left out.

use kv_client::Error;

use super::{
    Context, Fault, Outcome,
    fault::{SYNTAX, integer},
    glob,
    keys::shown_name,
};
use crate::resp::{Args, Reply};

/// A SCAN reads one page of the index for so much of its COUNT, and no more pages than this.
const COUNT_PER_PAGE: u64 = 500;
const MOST_PAGES: u64 = 256;
/// Twice the longest key. Matching takes the product of the two lengths.
const MOST_PATTERN_BYTES: usize = 8 << 10;
const TYPES: [&str; 6] = ["string", "list", "set", "zset", "hash", "stream"];

pub fn pattern(text: &[u8]) -> Result<&[u8], Fault> {
    if text.len() > MOST_PATTERN_BYTES {
        Err("ERR a pattern has at most 8192 bytes".into())
    } else {
        Ok(text)
    }
}

pub fn scan(cx: Context<'_>, args: Args<'_>) -> Outcome {
    let cursor = str::from_utf8(&args[1]).ok().and_then(|it| it.trim_start().parse().ok());
    let (mut cursor, mut wanted, mut count, mut takes_strings) =
        (cursor.ok_or("ERR invalid cursor")?, &b"*"[..], 10, true);
    for at in (2..args.count()).step_by(2) {
        match args.get(at + 1) {
            Some(text) if args.is(at, "match") => wanted = pattern(text)?,
            Some(number) if args.is(at, "count") => {
                count = Some(integer(number)?).filter(|&it| it > 0).ok_or(SYNTAX)? as u64
            }
            Some(_) if args.is(at, "type") => {
                let kind = TYPES.into_iter().find(|it| args.is(at + 1, it));
                takes_strings = kind
                    .ok_or_else(|| format!("ERR unknown type name '{}'", args.text(at + 1)))?
                    == "string";
            }
            _ => return Err(SYNTAX),
        }
    }
    let mut found = cx.new_list();
    for _ in 0..count.div_ceil(COUNT_PER_PAGE).min(MOST_PAGES) {
        let page = cx.gateway.client.scan_page("", cursor)?;
        let mut keys = page
            .keys
            .into_iter()
            .map(shown_name)
            .filter(|it| takes_strings && glob::matches(wanted, it));
        keys.try_for_each(|it| found.push(Reply::Bulk(it)))?;
        cursor = page.next;
        if cursor == 0 {
            break;
        }
    }
    Ok(Reply::Array(vec![Reply::bulk(cursor.to_string()), found.into()]))
}

fn all_keys(cx: Context<'_>) -> impl Iterator<Item = Result<Vec<u8>, Error>> {
    let keys = cx.gateway.client.scan("").filter(|it| !matches!(it, Err(Error::Corrupt(_))));
    keys.map(|it| it.map(shown_name))
}

pub fn keys(cx: Context<'_>, args: Args<'_>) -> Outcome {
    let (wanted, mut found) = (pattern(&args[1])?, cx.new_list());
    for key in all_keys(cx) {
        Some(key?)
            .filter(|it| glob::matches(wanted, it))
            .map_or(Ok(()), |it| found.push(Reply::Bulk(it)))?;
    }
    Ok(found.into())
}

/// Keys come in the order of their hashes, so the first few hundred are a fair sample of all.
pub fn randomkey(cx: Context<'_>, _: Args<'_>) -> Outcome {
    let sample: Vec<_> = all_keys(cx).take(500).collect::<Result<_, _>>()?;
    Ok(fastrand::choice(sample).map_or(Reply::Null, Reply::Bulk))
}

pub fn dbsize(cx: Context<'_>, _: Args<'_>) -> Outcome {
    Ok(Reply::Integer(cx.gateway.client.stats()?.keys as i64))
}

/// Either way, a flush has ended when it is answered.
pub fn has_only_flush_option(args: Args<'_>) -> bool {
    args.count() == 1 || args.count() == 2 && (args.is(1, "sync") || args.is(1, "async"))
}

pub fn flush(cx: Context<'_>, args: Args<'_>) -> Outcome {
    if !has_only_flush_option(args) {
        return Err(SYNTAX);
    }
    Ok(cx.gateway.client.clear().map(|_| Reply::OK)?)
}
