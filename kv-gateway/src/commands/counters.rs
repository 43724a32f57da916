//! The INCR family. The store's own `increment` takes `+1` and `01`, which Redis refuses.

use kv_client::Draft;

use super::{Outcome, fault::integer, long_double::LongDouble};
use crate::resp::{Args, Reply};

fn add(by: i64, draft: &mut Draft) -> Outcome {
    let sum = draft.value().map_or(Ok(0), integer)?.checked_add(by);
    let sum = sum.ok_or("ERR increment or decrement would overflow")?;
    draft.set_value(itoa::Buffer::new().format(sum));
    Ok(Reply::Integer(sum))
}

pub fn incr(_: Args<'_>, draft: &mut Draft) -> Outcome {
    add(1, draft)
}

pub fn decr(_: Args<'_>, draft: &mut Draft) -> Outcome {
    add(-1, draft)
}

pub fn incrby(args: Args<'_>, draft: &mut Draft) -> Outcome {
    add(integer(&args[2])?, draft)
}

pub fn decrby(args: Args<'_>, draft: &mut Draft) -> Outcome {
    add(integer(&args[2])?.checked_neg().ok_or("ERR decrement would overflow")?, draft)
}

pub fn incrbyfloat(args: Args<'_>, draft: &mut Draft) -> Outcome {
    let number = |text| LongDouble::parse(text).ok_or("ERR value is not a valid float");
    let sum = number(draft.value().unwrap_or(b"0"))?.plus(number(&args[2])?);
    let sum = sum.decimal().ok_or("ERR increment would produce NaN or Infinity")?;
    draft.set_value(sum.as_bytes());
    Ok(Reply::Bulk(sum.into()))
}
