//! Numbered keys with values that can be made again, written and checked in batches.

use anyhow::{Context, Result, bail, ensure};
use kv_client::{Call, Client, Cost, Error, Replies, Reply};

/// The length of every [`key`].
pub const KEY_BYTES: usize = 16;
const BATCH: usize = 64;

/// The key with this number.
pub fn key(number: u64) -> String {
    format!("key:{number:012}")
}

/// Bytes that differ for each key and each round of writing it.
pub fn value(number: u64, round: u64, bytes: usize) -> Vec<u8> {
    let mut value = vec![0; bytes];
    fastrand::Rng::with_seed(number ^ round.rotate_left(40)).fill(&mut value);
    value
}

/// Gives each key the [`value`] of its first round.
pub fn sized(bytes: usize) -> impl Fn(u64) -> Vec<u8> + Copy {
    move |number| value(number, 0, bytes)
}

/// Makes one call for each number, and has `judge` look at its reply. Returns their cost.
fn each(
    client: &Client,
    numbers: impl IntoIterator<Item = u64>,
    value: impl Fn(u64) -> Vec<u8>,
    call: for<'a> fn(&'a [u8], &'a [u8]) -> Call<'a>,
    mut judge: impl FnMut(u64, &[u8], Result<Reply<'_>, Error>) -> Result<()>,
) -> Result<Cost> {
    let mut pairs = numbers.into_iter().map(|number| (number, key(number), value(number)));
    let (mut replies, mut cost) = (Replies::default(), Cost::default());
    loop {
        let pairs: Vec<_> = pairs.by_ref().take(BATCH).collect();
        if pairs.is_empty() {
            return Ok(cost);
        }
        let calls: Vec<_> = pairs.iter().map(|(_, key, it)| call(key.as_bytes(), it)).collect();
        client.batch(&calls, &mut replies);
        for (index, (number, key, value)) in pairs.iter().enumerate() {
            let reply = replies.get(index).map_err(Clone::clone);
            judge(*number, value, reply).with_context(|| key.clone())?;
            cost += replies.cost(index);
        }
    }
}

/// Puts these keys.
pub fn put(
    client: &Client,
    numbers: impl IntoIterator<Item = u64>,
    value: impl Fn(u64) -> Vec<u8>,
) -> Result<Cost> {
    each(client, numbers, value, |key, it| Call::put(key, it), |_, _, reply| Ok(reply.map(drop)?))
}

/// Fails unless these keys have these values.
pub fn verify(
    client: &Client,
    numbers: impl IntoIterator<Item = u64>,
    value: impl Fn(u64) -> Vec<u8>,
) -> Result<Cost> {
    let judge = |_, expected: &[u8], reply: Result<Reply<'_>, Error>| match reply? {
        Reply::Value { value, .. } if value == expected => Ok(()),
        Reply::Value { value, .. } => bail!("a wrong value, of {} bytes", value.len()),
        other => bail!("{other:?} in place of a value"),
    };
    each(client, numbers, value, |key, _| Call::get(key), judge)
}

/// Deletes these keys, which must be present.
pub fn delete(client: &Client, numbers: impl IntoIterator<Item = u64>) -> Result<Cost> {
    let judge = |_, _: &[u8], reply: Result<Reply<'_>, Error>| {
        ensure!(reply? == Reply::Deleted, "it was not there to be deleted");
        Ok(())
    };
    each(client, numbers, |_| Vec::new(), |key, _| Call::delete(key), judge)
}

/// Puts keys from `first` up until the store says that it is full. Returns those that it took.
pub fn fill(client: &Client, first: u64, value: impl Fn(u64) -> Vec<u8>) -> Result<Vec<u64>> {
    let (mut stored, is_full) = (Vec::new(), std::cell::Cell::new(false));
    let judge = |number, _: &[u8], reply: Result<Reply<'_>, Error>| {
        match reply {
            Ok(_) => stored.push(number),
            Err(Error::Full) => is_full.set(true),
            Err(other) => return Err(other.into()),
        }
        Ok(())
    };
    let numbers = (first..).take_while(|_| !is_full.get());
    each(client, numbers, value, |key, value| Call::put(key, value), judge)?;
    Ok(stored)
}
