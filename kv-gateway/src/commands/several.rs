//! Commands over several keys. They are not atomic: their writes take effect one at a time, in order.

use std::{collections::HashSet, fmt::Display};

use kv_client::{Call, Draft, Replies, Reply as Answer};

use super::{
    Context, Fault, Outcome,
    keys::{NO_SUCH_KEY, copy_replaces, stored_name},
    strings::{Condition, SetOptions},
};
use crate::resp::{Args, Reply};

/// How many keys share their round trips.
const READ_TOGETHER: usize = 256;

/// Makes a read of each key, and shows `take` the answers in order.
fn read_each<'a>(
    cx: Context<'_>,
    keys: impl Iterator<Item = &'a [u8]>,
    read: fn(&'a [u8]) -> Call<'a>,
    mut take: impl FnMut(&[u8], Answer<'_>) -> Result<(), Fault>,
) -> Result<(), Fault> {
    let mut replies = Replies::default();
    for keys in Vec::from_iter(keys).chunks(READ_TOGETHER) {
        cx.gateway
            .client
            .batch(&Vec::from_iter(keys.iter().map(|it| read(stored_name(it)))), &mut replies);
        keys.iter().zip(replies.iter()).try_for_each(|(key, answer)| take(key, answer?))?;
    }
    Ok(())
}

fn count_present<'a>(
    cx: Context<'_>,
    keys: impl Iterator<Item = &'a [u8]>,
    read: fn(&'a [u8]) -> Call<'a>,
) -> Result<usize, Fault> {
    let mut count = 0;
    read_each(cx, keys, read, |_, answer| {
        count += usize::from(answer != Answer::Missing);
        Ok(())
    })?;
    Ok(count)
}

/// The error of a command that has made some of its writes. Clients take TRYAGAIN to mean that it made none.
fn partial(fault: Fault, done: impl Display) -> Fault {
    match fault {
        Fault::Refused(text) => format!("{}; {done}", text.replacen("TRYAGAIN", "ERR", 1)).into(),
        fault => fault,
    }
}

/// For the error of a write that comes after so many.
fn after(earlier: usize) -> impl Fn(Fault) -> Fault {
    move |fault| match earlier {
        0 => fault,
        _ => {
            partial(fault, format_args!("the command was carried out for its first {earlier} keys"))
        }
    }
}

pub fn mget(cx: Context<'_>, args: Args<'_>) -> Outcome {
    let mut values = cx.new_list();
    read_each(cx, args.from(1), Call::get_small, |key, answer| {
        values.push(match answer {
            Answer::Value { value, .. } => Reply::bulk(value),
            Answer::Missing => Reply::Null,
            _ => cx.get(key)?.map_or(Reply::Null, Reply::Bulk),
        })
    })?;
    Ok(values.into())
}

pub fn exists(cx: Context<'_>, args: Args<'_>) -> Outcome {
    count_present(cx, args.from(1), Call::contains).map(Reply::count)
}

pub fn touch(cx: Context<'_>, args: Args<'_>) -> Outcome {
    count_present(cx, args.from(1), Call::touch).map(Reply::count)
}

pub fn del(cx: Context<'_>, args: Args<'_>) -> Outcome {
    let mut count = 0;
    for (index, key) in args.from(1).enumerate() {
        let was_present = cx.gateway.client.delete(stored_name(key)).map_err(Fault::from);
        count += usize::from(was_present.map_err(after(index))?);
    }
    Ok(Reply::count(count))
}

fn pairs(args: Args<'_>, first: usize) -> impl Iterator<Item = (&[u8], &[u8])> + Clone {
    args.from(first).step_by(2).zip(args.from(first + 1).step_by(2))
}

pub fn mset(cx: Context<'_>, args: Args<'_>) -> Outcome {
    for (index, (key, value)) in pairs(args, 1).enumerate() {
        cx.gateway
            .client
            .put(stored_name(key), value)
            .map_err(Fault::from)
            .map_err(after(index))?;
    }
    Ok(Reply::OK)
}

pub fn msetnx(cx: Context<'_>, args: Args<'_>) -> Outcome {
    store_all(cx, args, SetOptions::IF_ABSENT, pairs(args, 1))
}

pub fn msetex(cx: Context<'_>, args: Args<'_>) -> Outcome {
    let (options, count) = SetOptions::of_msetex(args)?;
    options.expiry(args, &Draft::default())?;
    store_all(cx, args, options, pairs(args, 2).take(count))
}

/// Checks the condition for all keys, and again for each as it is written. So it never overwrites a key that
/// another client has made meanwhile: it stops there, and answers 0.
fn store_all<'a>(
    cx: Context<'_>,
    args: Args<'_>,
    options: SetOptions<'_>,
    pairs: impl Iterator<Item = (&'a [u8], &'a [u8])> + Clone,
) -> Outcome {
    let keys = pairs.clone().map(|it| it.0);
    if let Some(condition) = options.condition {
        let wanted = if condition == Condition::Present { keys.clone().count() } else { 0 };
        if count_present(cx, keys, Call::contains)? != wanted {
            return Ok(Reply::flag(false));
        }
    }
    let mut written = HashSet::new();
    for (index, (key, value)) in pairs.enumerate() {
        let mut own = options;
        own.condition.take_if(|_| !written.insert(key));
        let is_stored = cx.update(key, false, |draft| own.store(args, [value], draft));
        if !is_stored.flatten().map_err(after(index))? {
            return Ok(Reply::flag(false));
        }
    }
    Ok(Reply::flag(true))
}

/// Copies the first key to the second. None if the first is absent, and otherwise whether it did.
///
/// A move then deletes the first, unless another client has written that meanwhile.
fn transfer(
    cx: Context<'_>,
    args: Args<'_>,
    replaces: bool,
    is_move: bool,
) -> Result<Option<bool>, Fault> {
    let source = cx.update(&args[1], true, std::mem::take)?;
    let Some(value) = source.value() else { return Ok(None) };
    let is_copied = cx.update(&args[2], false, |draft| {
        let copies = replaces || !draft.is_present();
        if copies {
            draft.set_value(value);
            draft.set_expiry(source.expiry());
        }
        copies
    })?;
    if is_copied && is_move {
        let deleted =
            cx.update(&args[1], false, |it| it.revision() == source.revision() && it.delete());
        deleted.map_err(|it| partial(it, "the new key is written, and the old one is left"))?;
    }
    Ok(Some(is_copied))
}

pub fn rename(cx: Context<'_>, args: Args<'_>) -> Outcome {
    transfer(cx, args, true, true)?.map(|_| Reply::OK).ok_or(NO_SUCH_KEY.into())
}

pub fn renamenx(cx: Context<'_>, args: Args<'_>) -> Outcome {
    transfer(cx, args, false, true)?.map(Reply::flag).ok_or(NO_SUCH_KEY.into())
}

pub fn copy(cx: Context<'_>, args: Args<'_>) -> Outcome {
    Ok(Reply::flag(transfer(cx, args, copy_replaces(args)?, false)? == Some(true)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_command_that_has_written_nothing_may_be_tried_again() {
        let late = || Fault::from("TRYAGAIN late");
        assert_eq!(after(0)(late()), late());
        assert_eq!(
            after(2)(late()),
            "ERR late; the command was carried out for its first 2 keys".into()
        );
    }
}
