//! What is known of a command before it runs: its arity, its keys, and what runs it.

use kv_client::Draft;

use super::{
    COMMANDS, Context, Fault, Outcome, Plain, Session,
    fault::integer,
    table::{SUBCOMMANDS, UNSERVED},
};
use crate::resp::{Args, parse_integer};

pub type OnKey = fn(Args<'_>, &mut Draft) -> Outcome;
pub type OnStore = fn(Context<'_>, Args<'_>) -> Outcome;

pub struct Spec {
    pub name: &'static str,
    /// With the name. A negative one is the least.
    pub arity: i8,
    pub writes: bool,
    pub keys: Keys,
    pub run: Run,
    /// Recognises the forms of it that are one call of the store's.
    pub plain: fn(Args<'_>) -> Option<Plain>,
}

/// Which arguments are keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keys {
    None,
    First,
    FirstTwo,
    All,
    /// Each is followed by its value.
    Pairs,
    /// The argument at `at` says how many follow it, `step` apart.
    Counted {
        at: usize,
        step: usize,
    },
}

#[derive(Clone, Copy)]
pub enum Run {
    /// `one` runs it if all its keys are the same, and otherwise `several` does.
    Key {
        one: OnKey,
        reads_value: bool,
        several: Option<OnStore>,
    },
    Script,
    /// It needs neither the store nor the session, so a script may call it.
    Alone(fn(Args<'_>) -> Outcome),
    Session(fn(&mut Session, Args<'_>) -> Outcome),
    /// It may go through the whole store.
    Walk(OnStore),
    Info,
    Multi,
    Exec,
    Discard,
    Watch,
    Quit,
}

impl Spec {
    /// The place in [`COMMANDS`] of a request's command, if that has the right number of arguments.
    #[inline]
    pub fn find(args: Args<'_>) -> Result<usize, Fault> {
        let name = &args[0];
        let index = COMMANDS.iter().position(|it| name.eq_ignore_ascii_case(it.name.as_bytes()));
        let index = index.ok_or_else(|| unknown(args))?;
        check_arity(COMMANDS[index].name, COMMANDS[index].arity, args).map(|()| index)
    }

    /// Fails if it has subcommands, and the request's is not served or has the wrong number of arguments.
    pub fn check_subcommand(&self, args: Args<'_>) -> Result<(), Fault> {
        let own = |name: &'static str| name.strip_prefix(self.name)?.strip_prefix('|');
        let all = SUBCOMMANDS.into_iter().filter_map(|it| Some((own(it.0)?, it)));
        if !matches!(self.run, Run::Session(_)) || args.count() == 1 || all.clone().next().is_none()
        {
            return Ok(());
        }
        let Some((_, (name, arity))) = all.clone().find(|it| args.is(1, it.0)) else {
            let (served, name) = (Vec::from_iter(all.map(|it| it.0)).join(", "), self.name);
            return Err(format!(
                "ERR unknown subcommand '{}'. Of '{name}', the FarKV gateway serves: {served}.",
                args.text(1)
            )
            .into());
        };
        check_arity(name, arity, args)
    }

    /// Its keys, or why they cannot be told.
    pub fn keys<'a>(
        &self,
        args: Args<'a>,
    ) -> Result<impl Iterator<Item = &'a [u8]> + Clone + use<'a>, Fault> {
        let (first, count, step) = match self.keys {
            Keys::None => (0, 0, 1),
            Keys::First => (1, 1, 1),
            Keys::FirstTwo => (1, 2, 1),
            Keys::All => (1, usize::MAX, 1),
            Keys::Pairs if args.count().is_multiple_of(2) => return Err(Fault::arity(self.name)),
            Keys::Pairs => (1, usize::MAX, 2),
            Keys::Counted { at, step } => (at + 1, key_count(args, at, step)?, step),
        };
        Ok(args.from(first).step_by(step).take(count))
    }
}

#[inline]
fn check_arity(name: &str, arity: i8, args: Args<'_>) -> Result<(), Fault> {
    let (count, least) = (args.count(), usize::from(arity.unsigned_abs()));
    if count == least || count > least && arity < 0 { Ok(()) } else { Err(Fault::arity(name)) }
}

fn key_count(args: Args<'_>, at: usize, step: usize) -> Result<usize, Fault> {
    let most = ((args.count() - at - 1) / step) as i64;
    if step == 2 {
        let count = parse_integer(&args[at]).filter(|it| (1..=i32::MAX.into()).contains(it));
        let count = count.ok_or("ERR invalid numkeys value or out of range")?;
        return if count > most { Err(super::fault::SYNTAX) } else { Ok(count as usize) };
    }
    match integer(&args[at])? {
        ..0 => Err("ERR Number of keys can't be negative".into()),
        count if count > most => {
            Err("ERR Number of keys can't be greater than number of args".into())
        }
        count => Ok(count as usize),
    }
}

#[cold]
fn unknown(args: Args<'_>) -> Fault {
    let name = args.text(0);
    if UNSERVED.split_whitespace().any(|it| args.is(0, it)) {
        return format!(
            "ERR unknown command '{name}': the FarKV gateway serves only strings and keys"
        )
        .into();
    }
    let mut beginning = String::new();
    for index in 1..args.count() {
        let Some(room @ 1..) = 128usize.checked_sub(beginning.len()) else { break };
        let text = args.text(index);
        beginning += &format!("'{}' ", &text[..text.floor_char_boundary(room)]);
    }
    format!("ERR unknown command '{name}', with args beginning with: {beginning}").into()
}
