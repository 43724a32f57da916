//! Times to live. Redis counts them in milliseconds since 1970, and here that is on the node's clock.

use std::time::{Duration, SystemTime};

use kv_client::Draft;

use super::{Fault, Outcome, fault::integer};
use crate::resp::{Args, Reply};

fn millis(time: SystemTime) -> i64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis() as i64
}

fn time(millis: i64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_millis(millis.max(0) as u64)
}

fn invalid(args: Args<'_>) -> Fault {
    format!("ERR invalid expire time in '{}' command", args.text(0).to_lowercase()).into()
}

/// How a time is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimeOption {
    pub unit_millis: i64,
    pub is_relative: bool,
}

impl TimeOption {
    pub fn named(name: &[u8]) -> Option<Self> {
        let all = [("ex", 1000, true), ("px", 1, true), ("exat", 1000, false), ("pxat", 1, false)];
        let (_, unit_millis, is_relative) =
            all.into_iter().find(|it| name.eq_ignore_ascii_case(it.0.as_bytes()))?;
        Some(Self { unit_millis, is_relative })
    }

    /// None if it overflows.
    fn moment(self, number: i64, draft: &Draft) -> Option<i64> {
        let base = if self.is_relative { millis(draft.now()) } else { 0 };
        number.checked_mul(self.unit_millis)?.checked_add(base)
    }
}

/// What an option of SET or GETEX does to a key's expiry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lifetime<'a> {
    Kept,
    Endless,
    Until(TimeOption, &'a [u8]),
}

impl Lifetime<'_> {
    pub fn is_same_option(self, other: Self) -> bool {
        matches!((self, other), (Self::Until(a, _), Self::Until(b, _)) if a == b) || self == other
    }

    pub fn expiry(self, args: Args<'_>, draft: &Draft) -> Result<Option<SystemTime>, Fault> {
        match self {
            Self::Kept => Ok(draft.expiry()),
            Self::Endless => Ok(None),
            Self::Until(option, text) => {
                let moment = Some(integer(text)?)
                    .filter(|&it| it > 0)
                    .and_then(|it| option.moment(it, draft));
                Ok(Some(time(moment.ok_or_else(|| invalid(args))?)))
            }
        }
    }
}

pub fn expire<const UNIT_MILLIS: i64, const IS_RELATIVE: bool>(
    args: Args<'_>,
    draft: &mut Draft,
) -> Outcome {
    let mut given = [false; 4];
    for at in 3..args.count() {
        let option = ["nx", "xx", "gt", "lt"].iter().position(|it| args.is(at, it));
        given[option.ok_or_else(|| format!("ERR Unsupported option {}", args.text(at)))?] = true;
    }
    let [if_endless, if_expiring, if_later, if_sooner] = given;
    if if_endless && (if_expiring || if_later || if_sooner) {
        return Err("ERR NX and XX, GT or LT options at the same time are not compatible".into());
    } else if if_later && if_sooner {
        return Err("ERR GT and LT options at the same time are not compatible".into());
    }
    let option = TimeOption { unit_millis: UNIT_MILLIS, is_relative: IS_RELATIVE };
    let new = option.moment(integer(&args[2])?, draft).ok_or_else(|| invalid(args))?;
    let is_barred = match draft.expiry().map(millis) {
        None => if_expiring || if_later,
        Some(old) => if_endless || if_later && new <= old || if_sooner && new >= old,
    };
    let applies = draft.is_present() && !is_barred;
    applies.then(|| draft.set_expiry(time(new)));
    Ok(Reply::flag(applies))
}

pub fn persist(_: Args<'_>, draft: &mut Draft) -> Outcome {
    Ok(Reply::flag(draft.expiry().inspect(|_| draft.set_expiry(None)).is_some()))
}

pub fn ttl<const UNIT_MILLIS: i64, const IS_RELATIVE: bool>(
    _: Args<'_>,
    draft: &mut Draft,
) -> Outcome {
    let base = if IS_RELATIVE { millis(draft.now()) } else { 0 };
    let left = |expiry| ((millis(expiry) - base).max(0) + UNIT_MILLIS / 2) / UNIT_MILLIS;
    Ok(Reply::Integer(draft.expiry().map_or(if draft.is_present() { -1 } else { -2 }, left)))
}
