//! A command or a transaction that needs the store, and the two ways to carry one out.
//!
//! Work on one key runs on that key's draft, and is committed by one conditional write. Any other runs a
//! step at a time.

use std::time::Duration;

use kv_client::{Draft, Revision, Update};

use super::{
    Fault, Outcome, Run, Spec, introspection, keys::stored_name, spec::Keys,
    strings::set_reads_value,
};
use crate::{
    gateway::Gateway,
    resp::{Reply, Request},
    script,
};

/// A value of this size is moved on another thread than the event loop's.
pub const LARGE_BYTES: usize = 128 << 10;
/// Work with more arguments is too.
const MOST_QUICK_ARGUMENTS: usize = 128;

/// Whom a command runs for.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub gateway: &'a Gateway,
    pub may_write: bool,
}

impl Context<'_> {
    pub fn get(self, key: &[u8]) -> Result<Option<Vec<u8>>, Fault> {
        Ok(self.gateway.client.get(stored_name(key))?.map(|it| it.value))
    }

    pub fn update<T>(
        self,
        key: &[u8],
        reads_value: bool,
        mut change: impl FnMut(&mut Draft) -> T,
    ) -> Result<T, Fault> {
        let update = if reads_value { Update::new } else { Update::without_value };
        Ok(self
            .gateway
            .client
            .update_batch(&[update(stored_name(key))], |_, it| change(it))
            .remove(0)?)
    }

    /// How long the scripts of one command or transaction may run together.
    fn script_time(self) -> Duration {
        *self.gateway.limits.script_timeout
    }

    pub fn new_list(self) -> List {
        List { replies: Vec::new(), weight: 0, limit: self.gateway.limits.max_buffer }
    }
}

/// An array of replies that refuses to outgrow a connection's buffer.
pub struct List {
    replies: Vec<Reply>,
    weight: usize,
    limit: usize,
}

impl List {
    pub fn push(&mut self, reply: Reply) -> Result<(), Fault> {
        self.count(&reply).map(|()| self.replies.push(reply))
    }

    /// Counts a reply that is kept elsewhere.
    pub fn count(&mut self, reply: &Reply) -> Result<(), Fault> {
        self.weight += reply.weight();
        if self.weight > self.limit { Err(Fault::too_long(self.limit)) } else { Ok(()) }
    }
}

impl From<List> for Reply {
    fn from(list: List) -> Self {
        Self::Array(list.replies)
    }
}

/// How much of the store some work needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach<'a> {
    Nothing,
    Key(&'a [u8]),
    Several,
}

impl<'a> Reach<'a> {
    pub fn of(keys: impl Iterator<Item = &'a [u8]>) -> Self {
        keys.map(Self::Key).fold(Self::Nothing, Self::and)
    }

    fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Nothing, it) | (it, Self::Nothing) => it,
            _ if self == other => self,
            _ => Self::Several,
        }
    }
}

pub struct Command {
    pub spec: &'static Spec,
    pub request: Request,
}

impl Command {
    /// Fails if its keys cannot be told, or it is a script with several.
    pub fn reach(&self) -> Result<Reach<'_>, Fault> {
        match (self.spec.run, Reach::of(self.spec.keys(self.request.args())?)) {
            (Run::Walk(_), _) => Ok(Reach::Several),
            (Run::Script, Reach::Several) => Err(Fault::several_keys("a script may have one key")),
            (_, reach) => Ok(reach),
        }
    }

    fn reads_value(&self) -> bool {
        matches!(self.spec.run, Run::Key { reads_value: true, .. } | Run::Script)
            || set_reads_value(self.request.args())
    }

    /// For a command that reaches no further than this draft's key.
    fn apply(&self, cx: Context<'_>, script_time: &mut Duration, draft: &mut Draft) -> Outcome {
        match self.spec.run {
            Run::Key { one, .. } => one(self.request.args(), draft),
            Run::Script => script::eval(cx, self.spec, self.request.args(), script_time, draft),
            _ => introspection::info(cx, self.request.args()),
        }
    }

    fn run(&self, cx: Context<'_>, script_time: &mut Duration) -> Outcome {
        match (self.reach()?, self.spec.run) {
            (Reach::Key(key), _) => {
                cx.update(key, self.reads_value(), |it| self.apply(cx, script_time, it))?
            }
            (Reach::Several, Run::Key { several: Some(run), .. } | Run::Walk(run)) => {
                run(cx, self.request.args())
            }
            _ => self.apply(cx, script_time, &mut Draft::default()),
        }
    }
}

pub enum Step {
    /// It needed no store, or has failed already.
    Answered(Reply),
    Command(Command),
}

/// A key, and its revision when WATCH read it.
pub struct Watch {
    pub key: Vec<u8>,
    pub revision: Option<Revision>,
}

pub enum Work {
    Command(Command),
    Transaction(Vec<Step>, Option<Watch>),
    Watch(Vec<u8>),
}

/// What work came to.
pub enum Done {
    Replied(Outcome),
    Watched(Watch),
}

impl Work {
    fn commands(&self) -> impl Iterator<Item = &Command> {
        let (alone, steps) = match self {
            Self::Command(it) => (Some(it), &[][..]),
            Self::Transaction(steps, _) => (None, &steps[..]),
            Self::Watch(_) => (None, &[][..]),
        };
        steps
            .iter()
            .filter_map(|it| if let Step::Command(it) = it { Some(it) } else { None })
            .chain(alone)
    }

    pub fn reach(&self) -> Reach<'_> {
        let watched = match self {
            Self::Transaction(_, Some(Watch { key, .. })) | Self::Watch(key) => Reach::Key(key),
            _ => Reach::Nothing,
        };
        self.commands().flat_map(Command::reach).fold(watched, Reach::and)
    }

    /// Whether it may go through the whole store.
    pub fn is_walk(&self) -> bool {
        self.commands().any(|it| match it.spec.run {
            Run::Info => it.request.args().count() > 1,
            run => matches!(run, Run::Walk(_)),
        })
    }

    /// Whether it has few keys and short values.
    pub fn is_small(&self) -> bool {
        let arguments: usize = self.commands().map(|it| it.request.args().count()).sum();
        arguments <= MOST_QUICK_ARGUMENTS && self.weight() < LARGE_BYTES
    }

    /// Whether it is small, and is only some calls of the store's that read no value, or an MGET.
    pub fn is_quick(&self) -> bool {
        let is_quick = |it: &Command| match it.spec.run {
            Run::Key { .. } => {
                it.spec.keys != Keys::FirstTwo && !it.reads_value() || it.spec.name == "mget"
            }
            _ => false,
        };
        self.is_small() && self.commands().all(is_quick)
    }

    /// The memory of its requests.
    pub fn weight(&self) -> usize {
        self.commands().map(|it| it.request.weight()).sum()
    }

    pub fn reads_value(&self) -> bool {
        self.commands().any(Command::reads_value)
    }

    /// What a round must read for [`Self::apply`], if it reaches one key.
    pub fn small_update(&self) -> Option<Update<'_>> {
        let Reach::Key(key) = self.reach() else { return None };
        let update =
            if self.reads_value() { Update::of_small_value } else { Update::without_value };
        Some(update(stored_name(key)))
    }

    /// Carries it out on the draft of its one key.
    pub fn apply(&self, cx: Context<'_>, draft: &mut Draft) -> Done {
        Done::Replied(match self {
            Self::Watch(key) => {
                return Done::Watched(Watch { key: key.clone(), revision: draft.revision() });
            }
            Self::Transaction(_, Some(watch))
                if draft.is_changed() || draft.revision() != watch.revision =>
            {
                Ok(Reply::NullArray)
            }
            Self::Transaction(steps, _) => {
                run_steps(cx, steps, |it, time| it.apply(cx, time, draft))
            }
            Self::Command(command) => command.apply(cx, &mut cx.script_time(), draft),
        })
    }

    /// Carries it out by itself, and waits for the store.
    pub fn run(&self, cx: Context<'_>) -> Done {
        match (self, self.reach()) {
            (_, Reach::Key(key)) => cx
                .update(key, self.reads_value(), |it| self.apply(cx, it))
                .unwrap_or_else(|it| Done::Replied(Err(it))),
            (Self::Transaction(steps, _), _) => {
                Done::Replied(run_steps(cx, steps, |it, time| it.run(cx, time)))
            }
            (Self::Command(command), _) => Done::Replied(command.run(cx, &mut cx.script_time())),
            (Self::Watch(_), _) => unreachable!("a watch has a key"),
        }
    }
}

/// A transaction goes on after a step that fails. Once its replies are too long, the later ones are errors.
fn run_steps(
    cx: Context<'_>,
    steps: &[Step],
    mut run: impl FnMut(&Command, &mut Duration) -> Outcome,
) -> Outcome {
    let (mut so_far, mut script_time) = (cx.new_list(), cx.script_time());
    let replies = steps.iter().map(|step| {
        let reply = match step {
            Step::Answered(reply) => reply.clone(),
            Step::Command(command) => run(command, &mut script_time).or_else(Fault::into_reply)?,
        };
        so_far.count(&reply).map(|()| reply).or_else(Fault::into_reply)
    });
    replies.collect::<Result<_, _>>().map(Reply::Array)
}
