//! The GET and SET families, and ranges, on one key.

use std::time::SystemTime;

use kv_client::Draft;

use super::{
    Fault, Outcome,
    expiry::{Lifetime, TimeOption},
    fault::{SYNTAX, integer},
};
use crate::resp::{Args, Bounds, Reply};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition<'a> {
    Absent,
    Present,
    Equal(&'a [u8]),
}

/// The options of SET, GETEX and MSETEX.
#[derive(Clone, Copy, Default)]
pub struct SetOptions<'a> {
    pub condition: Option<Condition<'a>>,
    returns_old: bool,
    lifetime: Option<Lifetime<'a>>,
}

impl<'a> SetOptions<'a> {
    pub const IF_ABSENT: Self =
        Self { condition: Some(Condition::Absent), returns_old: false, lifetime: None };

    /// Reads the arguments from `at` on. Beside the times, it takes only these words.
    fn parse(args: Args<'a>, mut at: usize, words: &[&str]) -> Result<Self, Fault> {
        let mut this = Self::default();
        while at < args.count() {
            let (mut condition, mut lifetime, operand) =
                (None, None, args.get(at + 1).ok_or(SYNTAX));
            match words.iter().copied().find(|it| args.is(at, it)) {
                Some("nx") => condition = Some(Condition::Absent),
                Some("xx") => condition = Some(Condition::Present),
                Some("ifeq") if this.condition.is_some() => return Err(SYNTAX),
                Some("ifeq") => (condition, at) = (Some(Condition::Equal(operand?)), at + 1),
                Some("get") => this.returns_old = true,
                Some("keepttl") => lifetime = Some(Lifetime::Kept),
                Some(_) => lifetime = Some(Lifetime::Endless),
                None => {
                    let option = TimeOption::named(&args[at]).ok_or(SYNTAX)?;
                    (lifetime, at) = (Some(Lifetime::Until(option, operand?)), at + 1);
                }
            }
            // An option may be given again, but not after another of its kind.
            if this.condition.zip(condition).is_some_and(|(old, new)| old != new)
                || this.lifetime.zip(lifetime).is_some_and(|(old, new)| !old.is_same_option(new))
            {
                return Err(SYNTAX);
            }
            (this.condition, this.lifetime) =
                (condition.or(this.condition), lifetime.or(this.lifetime));
            at += 1;
        }
        Ok(this)
    }

    /// Also returns how many keys there are.
    pub fn of_msetex(args: Args<'a>) -> Result<(Self, usize), Fault> {
        let count = integer(&args[1])? as usize;
        Ok((Self::parse(args, 2 + 2 * count, &["nx", "xx", "keepttl"])?, count))
    }

    /// The expiry that it gives a key.
    pub fn expiry(&self, args: Args<'_>, draft: &Draft) -> Result<Option<SystemTime>, Fault> {
        self.lifetime.unwrap_or(Lifetime::Endless).expiry(args, draft)
    }

    /// Stores each of some values in turn if the condition holds at first, and says whether it did.
    pub fn store<'v>(
        &self,
        args: Args<'_>,
        values: impl IntoIterator<Item = &'v [u8]>,
        draft: &mut Draft,
    ) -> Result<bool, Fault> {
        let expiry = self.expiry(args, draft)?;
        let holds = self.condition.is_none_or(|it| match it {
            Condition::Absent => !draft.is_present(),
            Condition::Present => draft.is_present(),
            Condition::Equal(value) => draft.value() == Some(value),
        });
        if let Some(value) = values.into_iter().last().filter(|_| holds) {
            draft.set_value(value);
            draft.set_expiry(expiry);
        }
        Ok(holds)
    }
}

/// Whether a SET has an option that looks at the old value.
pub fn set_reads_value(args: Args<'_>) -> bool {
    args.is(0, "set") && (3..args.count()).any(|it| args.is(it, "get") || args.is(it, "ifeq"))
}

pub fn get(_: Args<'_>, draft: &mut Draft) -> Outcome {
    Ok(Reply::optional(draft.value()))
}

pub fn mget(args: Args<'_>, draft: &mut Draft) -> Outcome {
    check_length((args.count() - 1).saturating_mul(draft.value_len().unwrap_or(0)))?;
    Ok(Reply::Array(vec![get(args, draft)?; args.count() - 1]))
}

pub fn set(args: Args<'_>, draft: &mut Draft) -> Outcome {
    let options = SetOptions::parse(args, 3, &["nx", "xx", "ifeq", "get", "keepttl"])?;
    let old = options.returns_old.then(|| Reply::optional(draft.value()));
    let is_stored = options.store(args, args.get(2), draft)?;
    Ok(old.unwrap_or(if is_stored { Reply::OK } else { Reply::Null }))
}

pub fn setex<const UNIT_MILLIS: i64>(args: Args<'_>, draft: &mut Draft) -> Outcome {
    let option = TimeOption { unit_millis: UNIT_MILLIS, is_relative: true };
    let options =
        SetOptions { lifetime: Some(Lifetime::Until(option, &args[2])), ..SetOptions::default() };
    options.store(args, args.get(3), draft).map(|_| Reply::OK)
}

pub fn mset(args: Args<'_>, draft: &mut Draft) -> Outcome {
    SetOptions::default().store(args, args.from(2).step_by(2), draft).map(|_| Reply::OK)
}

pub fn msetnx(args: Args<'_>, draft: &mut Draft) -> Outcome {
    SetOptions::IF_ABSENT.store(args, args.from(2).step_by(2), draft).map(Reply::flag)
}

pub fn msetex(args: Args<'_>, draft: &mut Draft) -> Outcome {
    let (options, count) = SetOptions::of_msetex(args)?;
    options.store(args, args.from(3).step_by(2).take(count), draft).map(Reply::flag)
}

pub fn getset(args: Args<'_>, draft: &mut Draft) -> Outcome {
    let old = get(args, draft);
    mset(args, draft).and(old)
}

pub fn getdel(args: Args<'_>, draft: &mut Draft) -> Outcome {
    get(args, draft).inspect(|_| _ = draft.delete())
}

pub fn getex(args: Args<'_>, draft: &mut Draft) -> Outcome {
    let lifetime = SetOptions::parse(args, 2, &["persist"])?.lifetime.unwrap_or(Lifetime::Kept);
    let expiry = lifetime.expiry(args, draft)?;
    get(args, draft).inspect(|_| draft.set_expiry(expiry))
}

pub fn delifeq(args: Args<'_>, draft: &mut Draft) -> Outcome {
    Ok(Reply::flag(draft.value() == args.get(2) && draft.delete()))
}

fn check_length(bytes: usize) -> Result<usize, Fault> {
    let too_long = "ERR string exceeds maximum allowed size (proto-max-bulk-len)";
    if bytes > Bounds::BULK_BYTES { Err(too_long.into()) } else { Ok(bytes) }
}

pub fn append(args: Args<'_>, draft: &mut Draft) -> Outcome {
    let length = check_length(draft.value_len().unwrap_or(0) + args[2].len())?;
    draft.value_mut().extend_from_slice(&args[2]);
    Ok(Reply::count(length))
}

pub fn strlen(_: Args<'_>, draft: &mut Draft) -> Outcome {
    Ok(Reply::count(draft.value_len().unwrap_or(0)))
}

pub fn getrange(args: Args<'_>, draft: &mut Draft) -> Outcome {
    let (start, end, value) =
        (integer(&args[2])?, integer(&args[3])?, draft.value().unwrap_or_default());
    let offset = |it: i64| if it < 0 { (value.len() as i64 + it).max(0) } else { it } as usize;
    let is_reversed = start < 0 && end < 0 && start > end;
    let part = value.get(offset(start)..value.len().min(offset(end) + 1)).filter(|_| !is_reversed);
    Ok(Reply::bulk(part.unwrap_or_default()))
}

pub fn setrange(args: Args<'_>, draft: &mut Draft) -> Outcome {
    let start = usize::try_from(integer(&args[2])?).or(Err("ERR offset is out of range"))?;
    if !args[3].is_empty() {
        let (end, value) = (check_length(start + args[3].len())?, draft.value_mut());
        value.resize(end.max(value.len()), 0);
        value[start..end].copy_from_slice(&args[3]);
    }
    strlen(args, draft)
}
