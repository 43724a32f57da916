//! Keeps the calls of one window in order where they meet, on one node and in a cluster alike.
//!
//! Verbs of one batch are not ordered, so a call starts only when the earlier calls on its key, and
//! those that fill the same buffers, have finished.

use fabric::hooks::{Mistake, planted, reached};
use layouts::Moment;

use super::{
    holdup::Holdup,
    outcome::{CallResult, Outcome, Sink},
};
use crate::{
    Call,
    protocol::engine::{WINDOW, indices},
    types::{Kind, Ttl, Value},
};

/// The calls of its window that must finish before a call starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Predecessors(u64);

/// Whether a call may start.
#[derive(Debug)]
pub enum Turn {
    Wait,
    Go,
    /// It is a read, and the call before it on its key has shown this answer. Or it is put off, as a
    /// call before it was.
    Answered(Outcome),
}

impl Predecessors {
    pub const NONE: Self = Self(0);

    /// Tells `found` of each call that has any. Equal keys must have equal hashes.
    #[inline]
    pub fn find(
        calls: &[Call<'_>],
        hashes: impl Fn(usize) -> u64,
        sink: &Sink<'_, '_>,
        mut found: impl FnMut(usize, Self),
    ) {
        const END: u8 = u8::MAX;
        // A chained hash table of the calls so far, the latest first.
        let (mut heads, mut next) = ([END; 256], [END; WINDOW]);
        for (index, call) in calls.iter().enumerate() {
            let hash = hashes(index);
            next[index] = std::mem::replace(&mut heads[hash as usize % 256], index as u8);
            let mut other = next[index];
            let is_same = |other: usize| hashes(other) == hash && calls[other].key == call.key;
            while other != END && !is_same(other.into()) {
                other = next[usize::from(other)];
            }
            let same_key = if other == END { 0 } else { 1 << other };
            let same_buffers =
                if sink.buffers.is_empty() { 0 } else { sharing_buffers(calls, index) };
            if same_key | same_buffers != 0 {
                found(index, Self(same_key | same_buffers));
            }
        }
    }

    /// The last of them that has the key of the call at `index`.
    pub fn on_key_of(self, index: usize, calls: &[Call<'_>]) -> Option<usize> {
        indices(self.0).filter(|&it| calls[it].key == calls[index].key).last()
    }

    /// Like [`Self::find`], where the keys have not been hashed.
    pub fn find_by_key(calls: &[Call<'_>], sink: &Sink<'_, '_>, found: impl FnMut(usize, Self)) {
        // Keys tend to differ at their ends.
        Self::find(calls, |it| calls[it].key.last().map_or(0, |&it| it.into()), sink, found);
    }

    /// Whether the call at `index`, whose predecessors these are, may start.
    pub fn turn(
        self,
        index: usize,
        calls: &[Call<'_>],
        results: &[CallResult],
        sink: &mut Sink<'_, '_>,
    ) -> Turn {
        if indices(self.0).any(|it| results[it].outcome.is_pending()) {
            return Turn::Wait;
        }
        if let Some(holdup) = indices(self.0).find_map(|it| results[it].outcome.holdup())
            && !planted(Mistake::OvertakeWaitingCall)
        {
            reached("a call was put off behind another");
            let is_alike = calls[index].kind.writes_record();
            return Turn::Answered(Outcome::PutOff(if is_alike { holdup } else { Holdup::Order }));
        }
        let (call, previous) = (&calls[index], self.on_key_of(index, calls));
        let answer =
            previous.and_then(|it| read_after(&calls[it], &results[it].outcome, call.kind, sink));
        answer.map_or(Turn::Go, Turn::Answered)
    }
}

/// The calls before the one at `index` that fill any of its buffers.
fn sharing_buffers(calls: &[Call<'_>], index: usize) -> u64 {
    let Some(own) = calls[index].kind.buffers() else { return 0 };
    let shares = |call: &Call<'_>| call.kind.buffers().is_some_and(|it| it.overlaps(own));
    (0..index).map(|it| u64::from(shares(&calls[it])) << it).sum()
}

/// What a read finds if it takes effect just after an earlier call on its key, where that call's
/// outcome tells. Both calls are under way together, so that order is linearizable.
fn read_after(
    earlier: &Call<'_>,
    outcome: &Outcome,
    kind: Kind,
    sink: &mut Sink<'_, '_>,
) -> Option<Outcome> {
    match *outcome {
        _ if !matches!(kind, Kind::Get | Kind::GetPlain | Kind::Contains) => None,
        // The key may have expired since.
        _ if earlier.ttl != Ttl::Unset && earlier.kind.writes_record() => None,
        Outcome::Value(_, it, _) | Outcome::Present(it) | Outcome::Written(it)
            if kind == Kind::Contains =>
        {
            Some(Outcome::Present(it))
        }
        Outcome::Value(..) if matches!(earlier.kind, Kind::GetRange(..)) => None,
        Outcome::Value(..) => Some(outcome.clone()),
        Outcome::Written(it) => match earlier.value {
            Value::Whole(value) => Some(sink.append(value, it, Moment::NEVER)),
            Value::Parts(_) => None,
        },
        Outcome::Missing | Outcome::Deleted | Outcome::Rejected(None) => Some(Outcome::Missing),
        _ => None,
    }
}
