//! The forms of commands that are one call of the store's. They read nothing first, and allocate nothing.

use std::{num::NonZeroU64, time::Duration};

use kv_client::{Call, Replies, Reply as Answer};

use super::{Context, LARGE_BYTES, Outcome, keys::stored_name};
use crate::resp::{Args, Reply, parse_integer};

/// A longer time to live takes the general path, which knows Redis's limit.
const MOST_TTL_MILLIS: u64 = 1 << 50;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plain {
    Get,
    Exists,
    Touch,
    Delete,
    /// `value` is the index of that argument.
    Set {
        value: u8,
        ttl_millis: Option<NonZeroU64>,
    },
}

fn ttl(text: &[u8], unit_millis: u64) -> Option<NonZeroU64> {
    let millis = u64::try_from(parse_integer(text)?).ok()?.checked_mul(unit_millis)?;
    NonZeroU64::new(millis).filter(|it| it.get() <= MOST_TTL_MILLIS)
}

impl Plain {
    pub fn get(_: Args<'_>) -> Option<Self> {
        Some(Self::Get)
    }

    pub fn exists(args: Args<'_>) -> Option<Self> {
        (args.count() == 2).then_some(Self::Exists)
    }

    pub fn touch(args: Args<'_>) -> Option<Self> {
        (args.count() == 2).then_some(Self::Touch)
    }

    pub fn delete(args: Args<'_>) -> Option<Self> {
        (args.count() == 2).then_some(Self::Delete)
    }

    pub fn set(args: Args<'_>) -> Option<Self> {
        let ttl_millis = match args.count() {
            3 => None,
            5 if args.is(3, "ex") => Some(ttl(&args[4], 1000)?),
            5 if args.is(3, "px") => Some(ttl(&args[4], 1)?),
            _ => return None,
        };
        Some(Self::Set { value: 2, ttl_millis })
    }

    pub fn setex<const UNIT_MILLIS: u64>(args: Args<'_>) -> Option<Self> {
        Some(Self::Set { value: 3, ttl_millis: Some(ttl(&args[2], UNIT_MILLIS)?) })
    }

    /// Whether it writes a value that would hold other connections up.
    #[inline]
    pub fn writes_large_value(self, args: Args<'_>) -> bool {
        matches!(self, Self::Set { value, .. } if args[value.into()].len() >= LARGE_BYTES)
    }

    /// A GET of a large value is answered with `Present`.
    #[inline]
    pub fn call(self, args: Args<'_>) -> Call<'_> {
        let key = stored_name(args.get(1).unwrap_or_default());
        match self {
            Self::Get => Call::get_small(key),
            Self::Exists => Call::contains(key),
            Self::Touch => Call::touch(key),
            Self::Delete => Call::delete(key),
            Self::Set { value, ttl_millis } => {
                let ttl = ttl_millis.map(|it| Duration::from_millis(it.get()));
                Call::put(key, args.get(value.into()).unwrap_or_default()).ttl(ttl)
            }
        }
    }

    #[inline]
    pub fn reply(self, answer: Answer<'_>) -> Reply {
        match (self, answer) {
            (_, Answer::Value { value, .. }) => Reply::bulk(value),
            (Self::Get, _) => Reply::Null,
            (Self::Set { .. }, _) => Reply::OK,
            _ => Reply::flag(answer != Answer::Missing),
        }
    }

    /// Carries it out by itself, whatever the size of its value.
    pub fn run(self, cx: Context<'_>, args: Args<'_>) -> Outcome {
        if self == Self::Get {
            return Ok(cx.get(&args[1])?.map_or(Reply::Null, Reply::Bulk));
        }
        let mut replies = Replies::default();
        cx.gateway.client.batch(&[self.call(args)], &mut replies);
        Ok(self.reply(replies.get(0)?))
    }
}
