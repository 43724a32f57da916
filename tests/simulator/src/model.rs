//! What one key must do, as a model for porcupine.
//!
//! A call that may have been applied never returns, so it may take effect at any later time, or
//! after [`Event::End`], where it means nothing. But it may not follow a later call of its own client
//! on the key. To keep the search small, it may take effect only just before that call, or one that
//! needs it. That loses no history, and could never pass a wrong one.
//!
//! In the same way, a key that may have expired or been evicted vanishes just before a call that
//! needs it gone. It never comes back.

use std::{cell::Cell, fmt, sync::Arc, time::Duration};

use kv_client::{Call, Version, simulation::if_unchanged};
use porcupine_rs::{CheckResult, Model, Operation};

use crate::{
    executor::{MICROSECOND, NEVER, Time},
    plan::{MOST_CLIENTS, MOST_LANES},
};

/// How many steps the search may take for one key. A time limit would not be repeatable.
const SEARCH_LIMIT: u64 = if cfg!(test) { 100_000 } else { 20_000_000 };
/// Stands for the version of a write that was never acknowledged, until a call has seen it.
const UNSEEN: u64 = u64::MAX;

thread_local! {
    static STEPS_LEFT: Cell<u64> = const { Cell::new(0) };
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Bytes(pub Arc<[u8]>);

impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let tail = &self.0[self.0.len().saturating_sub(10)..];
        write!(f, "{}:{}", self.0.len(), tail.escape_ascii())
    }
}

#[derive(Clone, Debug)]
pub enum Request {
    Get,
    GetRange(std::ops::Range<usize>),
    Contains,
    Touch,
    Put(Bytes),
    PutIfAbsent(Bytes),
    PutOrTouch(Bytes),
    CompareAndSwap(Version, Bytes),
    Delete,
    DeleteVersion(Version),
    Increment(i64),
    /// Its window is the time of the `Until` around it.
    IncrementWithin(i64),
    Expire,
    Metadata,
    /// A put, a delete or an expire, if the key has this version and no expiry.
    IfUnchanged(Version, Box<Request>),
    /// A write with a time to live.
    Until(Time, Box<Request>),
}

impl Request {
    pub fn call<'a>(&'a self, key: &'a [u8]) -> Call<'a> {
        match self {
            Self::Get => Call::get(key),
            Self::GetRange(range) => Call::get_range(key, range.clone()),
            Self::Contains => Call::contains(key),
            Self::Touch => Call::touch(key),
            Self::Put(value) => Call::put(key, &value.0),
            Self::PutIfAbsent(value) => Call::put_if_absent(key, &value.0),
            Self::PutOrTouch(value) => Call::put_or_touch(key, &value.0),
            Self::CompareAndSwap(version, value) => Call::compare_and_swap(key, *version, &value.0),
            Self::Delete => Call::delete(key),
            Self::DeleteVersion(version) => Call::delete_version(key, *version),
            Self::Increment(by) => Call::increment(key, *by),
            Self::IncrementWithin(by) => Call::increment_within(key, *by, Duration::MAX),
            Self::Expire => Call::expire(key, None),
            Self::Metadata => Call::metadata(key),
            Self::IfUnchanged(version, write) => if_unchanged(write.call(key), *version),
            Self::Until(ttl, write) => write.call(key).ttl(Duration::from_nanos(*ttl)),
        }
    }

    pub fn writes(&self) -> bool {
        !matches!(
            self,
            Self::Get | Self::GetRange(_) | Self::Contains | Self::Touch | Self::Metadata
        )
    }

    /// The version that it must find with no expiry.
    fn permanent_version(&self) -> Option<Version> {
        match self {
            Self::Until(_, write) => write.permanent_version(),
            Self::IfUnchanged(version, _) => Some(*version),
            _ => None,
        }
    }

    /// Whether it stores something else in an absent key than in one that is present.
    pub fn builds_on_absence(&self) -> bool {
        match self {
            Self::Until(_, write) => write.builds_on_absence(),
            _ => {
                matches!(
                    self,
                    Self::PutIfAbsent(_)
                        | Self::PutOrTouch(_)
                        | Self::Increment(_)
                        | Self::IncrementWithin(_)
                )
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Response {
    Value(Bytes, Version),
    Present(Version),
    /// The length, and whether it expires.
    Described(usize, bool, Version),
    Missing,
    Written(Version),
    Deleted,
    Rejected(Option<Version>),
    Counted(i64, Version),
    NotANumber,
    Overflow,
}

impl Response {
    /// The version that the call found.
    pub fn seen(&self) -> Option<Version> {
        match *self {
            Self::Value(_, it)
            | Self::Described(.., it)
            | Self::Present(it)
            | Self::Rejected(Some(it)) => Some(it),
            _ => None,
        }
    }

    /// The version that the call stored.
    pub fn stored(&self) -> Option<Version> {
        match *self {
            Self::Written(it) | Self::Counted(_, it) => Some(it),
            _ => None,
        }
    }
}

/// A call's place among those of its batch on the same key.
#[derive(Clone, Copy, Debug, Default)]
pub struct Turn {
    pub lane: u8,
    pub number: u8,
    pub is_last: bool,
}

/// An event, and the node's times between which its client may think that it happened.
#[derive(Clone, Debug)]
pub struct Timed {
    pub event: Event,
    pub from: Time,
    pub to: Time,
    /// Whether any key may have been evicted by then.
    pub follows_eviction: bool,
}

/// Some of a key's unanswered writes, a bit for each.
pub type Writes = u32;

#[derive(Clone, Debug)]
pub enum Event {
    /// `saw_orphan` if it saw a version that no call was told it had stored.
    Answered {
        request: Request,
        response: Response,
        turn: Turn,
        /// The writes that can take effect before this call, and never after.
        settles: Writes,
        saw_orphan: bool,
    },
    Unanswered(Request, Writes),
    /// The same, if it found the key gone.
    UnansweredOnAbsence(Request, Writes),
    /// At some moment of a scan, the key was present if it came and absent if it did not.
    Scanned {
        came: bool,
    },
    End,
}

/// The earliest and the latest that a key's expiry can be.
type Life = (Time, Time);
const FOR_EVER: Life = (NEVER, NEVER);

type Content = Option<(Bytes, Version, Life)>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct State {
    content: Content,
    /// If the latest calls were unanswered, the content before them.
    before: Option<Content>,
    /// For each lane, whose turn it is.
    turns: [u8; MOST_CLIENTS * MOST_LANES + 1],
    settled: Writes,
    has_ended: bool,
}

/// The specification: what a call answers and leaves, if what it stores gets `version`, and has
/// this life if it was given one.
fn apply(
    content: &Content,
    request: &Request,
    version: Version,
    life: Option<Life>,
) -> (Response, Content) {
    let given = life.unwrap_or(FOR_EVER);
    let store = |value: &Bytes| (Response::Written(version), Some((value.clone(), version, given)));
    let count = |sum: i64, kept: Life| {
        let digits = Bytes(sum.to_string().as_bytes().into());
        let life = match (request, kept) {
            (Request::Increment(_), _) => life.unwrap_or(kept),
            (_, FOR_EVER) => given,
            // It is not known whether the key had an expiry.
            (_, (earliest, NEVER)) => (earliest.min(given.0), NEVER),
            _ => kept,
        };
        (Response::Counted(sum, version), Some((digits, version, life)))
    };
    let response = match (request, content) {
        (Request::Until(_, write), _) => return apply(content, write, version, life),
        (Request::IfUnchanged(it, write), Some((_, current, (_, NEVER)))) if it == current => {
            return apply(content, write, version, life);
        }
        (
            Request::Get
            | Request::GetRange(_)
            | Request::Contains
            | Request::Touch
            | Request::Metadata
            | Request::Delete
            | Request::Expire,
            None,
        ) => Response::Missing,
        (Request::Get, Some((value, it, _))) => Response::Value(value.clone(), *it),
        (Request::GetRange(range), Some((value, it, _))) => {
            let part = value.0.iter().skip(range.start).take(range.len());
            Response::Value(Bytes(part.copied().collect()), *it)
        }
        (Request::Contains | Request::Touch, Some((_, it, _))) => Response::Present(*it),
        (Request::Metadata, Some((value, it, life))) => {
            Response::Described(value.0.len(), life.0 != NEVER, *it)
        }
        (Request::Expire, Some((value, it, _))) => {
            return (Response::Present(*it), Some((value.clone(), *it, given)));
        }
        (Request::Put(value), _)
        | (Request::PutIfAbsent(value) | Request::PutOrTouch(value), None) => return store(value),
        (Request::CompareAndSwap(it, value), Some((_, current, _))) if it == current => {
            return store(value);
        }
        (Request::Delete, Some(_)) => return (Response::Deleted, None),
        (Request::DeleteVersion(it), Some((_, current, _))) if it == current => {
            return (Response::Deleted, None);
        }
        (
            Request::PutIfAbsent(_)
            | Request::PutOrTouch(_)
            | Request::CompareAndSwap(..)
            | Request::DeleteVersion(_)
            | Request::IfUnchanged(..),
            _,
        ) => Response::Rejected(content.as_ref().map(|(_, current, _)| *current)),
        (Request::Increment(by) | Request::IncrementWithin(by), None) => {
            return count(*by, FOR_EVER);
        }
        (Request::Increment(by) | Request::IncrementWithin(by), Some((value, _, kept))) => {
            let number = str::from_utf8(&value.0).ok();
            match number.and_then(|it| it.parse::<i64>().ok()).map(|number| number.checked_add(*by))
            {
                None => Response::NotANumber,
                Some(None) => Response::Overflow,
                Some(Some(sum)) => return count(sum, *kept),
            }
        }
    };
    (response, content.clone())
}

impl Timed {
    /// What it leaves, if it can happen with this content or just after that has vanished.
    fn after(&self, content: &Content) -> Option<Content> {
        let (earliest, latest) = content.as_ref().map_or(FOR_EVER, |it| it.2);
        let may_vanish = content.is_some() && (self.follows_eviction || earliest <= self.to);
        let if_gone = may_vanish.then(|| self.on(&None)).flatten();
        if matches!(self.event, Event::UnansweredOnAbsence(..)) {
            return if_gone;
        }
        match ((self.from < latest).then(|| self.on(content)).flatten(), if_gone) {
            // An increment of zero does not show whether it kept an expiry.
            (Some(Some((value, version, a))), Some(Some((_, _, b))))
                if matches!(self.event, Event::Answered { .. }) =>
            {
                Some(Some((value, version, (a.0.min(b.0), a.1.max(b.1)))))
            }
            (if_there, if_gone) => if_there.or(if_gone),
        }
    }

    fn on(&self, content: &Content) -> Option<Content> {
        let life = |request: &Request| match *request {
            Request::Until(ttl, _) => Some((self.from + ttl, self.to + ttl + MICROSECOND)),
            _ => None,
        };
        match &self.event {
            Event::Answered { request, response, saw_orphan, .. } => {
                let mut content = content.clone();
                if let Some((_, version, life)) = &mut content {
                    if let Some(seen) =
                        response.seen().filter(|_| *saw_orphan && *version == UNSEEN.into())
                    {
                        *version = seen;
                    }
                    if matches!(response, Response::Described(_, false, _)) && life.1 == NEVER {
                        *life = FOR_EVER;
                    }
                    // A key that may have had an expiry has turned out to have one.
                    if matches!(response, Response::Rejected(_))
                        && request.permanent_version() == Some(*version)
                        && life.0 != NEVER
                    {
                        life.1 = life.1.min(NEVER - 1);
                    }
                }
                let (due, left) =
                    apply(&content, request, response.stored().unwrap_or_default(), life(request));
                (due == *response).then_some(left)
            }
            Event::Unanswered(request, _) | Event::UnansweredOnAbsence(request, _) => {
                Some(apply(content, request, UNSEEN.into(), life(request)).1)
            }
            Event::Scanned { came } => (*came == content.is_some()).then(|| content.clone()),
            Event::End => Some(content.clone()),
        }
    }
}

impl State {
    fn after(&self, timed: &Timed) -> Option<Self> {
        let event = &timed.event;
        if self.has_ended {
            return Some(self.clone());
        }
        if let Event::Unanswered(_, write) | Event::UnansweredOnAbsence(_, write) = event
            && self.settled & write != 0
        {
            return None;
        }
        let (mut turns, mut settled) = (self.turns, self.settled);
        if let Event::Answered { turn, settles, .. } = event {
            settled |= settles;
            let due = &mut turns[usize::from(turn.lane)];
            *due = (*due == turn.number).then_some(if turn.is_last { 0 } else { *due + 1 })?;
        }
        let content = timed.after(&self.content)?;
        let is_unchanged = content == self.content;
        if let Some(before) = &self.before
            && settled == self.settled
            && timed.after(before).is_some_and(|it| it == content || is_unchanged && it == *before)
        {
            return None;
        }
        let before = match event {
            Event::Unanswered(..) | Event::UnansweredOnAbsence(..) if is_unchanged => return None,
            Event::Unanswered(..) | Event::UnansweredOnAbsence(..) => {
                self.before.clone().or_else(|| Some(self.content.clone()))
            }
            _ => None,
        };
        Some(Self { content, before, turns, settled, has_ended: matches!(event, Event::End) })
    }
}

#[derive(Clone, Debug)]
pub struct Register;

impl Model for Register {
    type State = State;
    type Op = Timed;
    type Metadata = ();

    fn init() -> State {
        State::default()
    }

    fn step(state: &State, event: &Timed) -> (bool, State) {
        STEPS_LEFT.set(STEPS_LEFT.get().saturating_sub(1));
        let next = state.after(event).filter(|_| STEPS_LEFT.get() > 0);
        (next.is_some(), next.unwrap_or_default())
    }
}

/// The times of porcupine only order events, and `span` is their time on the node's clock.
pub fn operation(
    call_time: i64,
    return_time: i64,
    span: (Time, Time),
    event: Event,
) -> Operation<Register> {
    let op = Timed { event, from: span.0, to: span.1, follows_eviction: false };
    Operation { client_id: None, call_time, return_time, op, metadata: None }
}

/// Has porcupine judge one key's history.
pub fn judge(history: &mut Vec<Operation<Register>>) -> CheckResult {
    let result = search(history);
    if result != CheckResult::Unknown {
        return result;
    }
    // The search tries unanswered writes first, in every order, though none need have been applied.
    // So it is tried again with none of them, and then with each one or two.
    let open = Vec::from_iter((0..history.len()).filter(|&it| history[it].return_time == i64::MAX));
    let pairs =
        open.iter().flat_map(|&a| open.iter().filter(move |&&b| b >= a).map(move |&b| [a, b]));
    let passes_with = |kept: [usize; 2]| {
        let is_kept = |it: &usize| !open.contains(it) || kept.contains(it);
        let mut part =
            Vec::from_iter((0..history.len()).filter(is_kept).map(|it| history[it].clone()));
        search(&mut part) == CheckResult::Ok
    };
    if [[usize::MAX; 2]].into_iter().chain(pairs).any(passes_with) {
        CheckResult::Ok
    } else {
        result
    }
}

fn search(history: &mut Vec<Operation<Register>>) -> CheckResult {
    history.push(operation(i64::MAX - 2, i64::MAX - 1, (0, 0), Event::End));
    STEPS_LEFT.set(SEARCH_LIMIT);
    let is_linearizable = porcupine_rs::check_operations(history);
    history.pop();
    match is_linearizable {
        true => CheckResult::Ok,
        false if STEPS_LEFT.get() == 0 => CheckResult::Unknown,
        false => CheckResult::Illegal,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bytes(text: &str) -> Bytes {
        Bytes(text.as_bytes().into())
    }

    fn answered(at: i64, request: Request, response: Response) -> Operation<Register> {
        let turn = Turn { is_last: true, ..Turn::default() };
        let saw_orphan = response.seen().is_some_and(|it| u64::from(it) > 100);
        operation(
            at,
            at + 1,
            (at as Time * 1000, at as Time * 1000),
            Event::Answered { request, response, turn, settles: 0, saw_orphan },
        )
    }

    fn put(at: i64, value: &str, version: u64) -> Operation<Register> {
        answered(at, Request::Put(bytes(value)), Response::Written(version.into()))
    }

    fn get(at: i64, value: &str, version: u64) -> Operation<Register> {
        answered(at, Request::Get, Response::Value(bytes(value), version.into()))
    }

    #[test]
    fn a_stale_value_a_wrong_version_and_a_key_missing_from_a_scan_are_illegal() {
        let judge_after_puts = |last| judge(&mut vec![put(0, "a", 1), put(2, "b", 2), last]);
        assert_eq!(judge_after_puts(get(4, "b", 2)), CheckResult::Ok);
        for wrong in [
            get(4, "a", 1),
            get(4, "b", 1),
            operation(4, 5, (0, 0), Event::Scanned { came: false }),
        ] {
            assert_eq!(judge_after_puts(wrong), CheckResult::Illegal);
        }
    }

    #[test]
    fn an_unanswered_write_takes_effect_late_or_never_but_not_twice() {
        let lost = operation(0, i64::MAX, (0, 0), Event::Unanswered(Request::Put(bytes("x")), 1));
        let mut history = vec![lost, put(2, "a", 1), get(4, "a", 1)];
        assert_eq!(judge(&mut history), CheckResult::Ok);
        history.extend([get(6, "x", 101), put(8, "b", 2)]);
        assert_eq!(judge(&mut history), CheckResult::Ok);
        history.push(get(10, "x", 101));
        assert_eq!(judge(&mut history), CheckResult::Illegal);
    }

    #[test]
    fn an_unanswered_write_cannot_follow_the_call_that_settles_it() {
        let lost = operation(0, i64::MAX, (0, 0), Event::Unanswered(Request::Put(bytes("x")), 1));
        let mut history = vec![lost, put(2, "a", 1), get(4, "a", 1), get(6, "x", 101)];
        let Event::Answered { settles, .. } = &mut history[2].op.event else { unreachable!() };
        *settles = 1;
        assert_eq!(judge(&mut history), CheckResult::Illegal);
        history.pop();
        assert_eq!(judge(&mut history), CheckResult::Ok);
    }

    #[test]
    fn a_key_is_there_until_it_expires_and_then_never_again() {
        let expiring = Request::Until(10_000, Request::Put(bytes("a")).into());
        let (write, miss) = (answered(0, expiring, Response::Written(1.into())), |at| {
            answered(at, Request::Get, Response::Missing)
        });
        for (reads, verdict) in [
            ([get(8, "a", 1), miss(10)], CheckResult::Ok),
            ([miss(8), miss(20)], CheckResult::Illegal),
            ([get(8, "a", 1), get(12, "a", 1)], CheckResult::Illegal),
        ] {
            assert_eq!(judge(&mut [vec![write.clone()], reads.into()].concat()), verdict);
        }
    }

    #[test]
    fn a_history_that_needs_no_unanswered_write_is_judged_however_many_it_has() {
        let lost = |by| {
            operation(
                0,
                i64::MAX,
                (0, 0),
                Event::Unanswered(Request::Increment(1i64 << by), 1u32 << by),
            )
        };
        let mut history: Vec<_> = (0..24).map(lost).collect();
        history.extend([answered(2, Request::Get, Response::Missing), put(4, "a", 1)]);
        assert_eq!(judge(&mut history), CheckResult::Ok);
    }

    #[test]
    fn calls_of_one_batch_cannot_swap_places() {
        let mut history = vec![put(0, "a", 1), put(0, "b", 2), get(2, "a", 1)];
        assert_eq!(judge(&mut history), CheckResult::Ok);
        for (number, call) in (0..2).zip(&mut history) {
            let Event::Answered { turn, .. } = &mut call.op.event else { unreachable!() };
            *turn = Turn { lane: 0, number, is_last: number == 1 };
        }
        assert_eq!(judge(&mut history), CheckResult::Illegal);
    }
}
