//! A window of users' calls: checks them, keeps those on one key in order, and files their results.

use std::ops::Range;

use fabric::{Batch, Cost};
use layouts::{
    Address, Version,
    index::KeyHash,
    record::{HEADER_BYTES, MAX_KEY_BYTES},
};

use super::{
    Conduit, Stop, WINDOW, Worker,
    glance::{Glancing, Next},
    operation::Operation,
    window::{Machines, Posted, members},
};
use crate::{Call, Error, api::Kind, state::Context};

/// What a call came to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Outcome {
    /// It has changed nothing, and is still to be done.
    #[default]
    Pending,
    /// The value is this range of the window's values.
    Value(Range<usize>, Version),
    Present(Version),
    Missing,
    Written(Version),
    Deleted,
    Rejected(Option<Version>),
    Counted(i64, Version),
    Failed(Error),
}

impl Outcome {
    #[inline(always)]
    pub(super) fn value(value: &[u8], version: Version, values: &mut Vec<u8>) -> Self {
        let start = values.len();
        values.extend_from_slice(value);
        Self::Value(start..values.len(), version)
    }

    /// Whether the call is still to be done.
    #[inline]
    pub fn is_pending(&self) -> bool {
        matches!(self, Self::Pending)
    }
}

/// A call's outcome, and what it posted to get there.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct Ending {
    pub outcome: Outcome,
    pub cost: Cost,
}

impl Ending {
    /// The ending of a call that has not begun.
    pub const PENDING: Self =
        Self { outcome: Outcome::Pending, cost: Cost { round_trips: 0, verbs: 0, bytes: 0 } };
}

/// The index of no call.
const NONE: u8 = u8::MAX;

struct Calls<'a> {
    calls: &'a [Call<'a>],
    operations: &'a mut [Operation],

    endings: &'a mut [Ending],
    values: &'a mut Vec<u8>,
}

impl<C: Conduit> Worker<C> {
    /// Carries out those of at most [`WINDOW`] calls whose outcome is pending. Calls on one key
    /// take effect in order. After an error, a call that is still pending has changed nothing.
    #[inline(always)]
    pub async fn perform(
        &mut self,
        calls: &[Call<'_>],
        endings: &mut [Ending],
        values: &mut Vec<u8>,
    ) -> Result<(), Stop> {
        assert!(calls.len() <= WINDOW && calls.len() == endings.len());
        self.begin().await?;
        let mut operations = std::mem::take(&mut self.operations);
        let active = self.prepare(calls, endings, &mut operations);
        let mut window = Calls { calls, operations: &mut operations, endings, values };
        if calls.len() > 1 {
            window.order_by_key();
        }
        let result = match self.glance(&mut window, active).await {
            0 => {
                self.end();
                Ok(())
            }
            active => self.run_window(&mut window, active).await,
        };
        self.operations = operations;
        result
    }

    /// Makes an operation for each call. Returns those that are to run.
    #[inline(always)]
    fn prepare(
        &mut self,
        calls: &[Call<'_>],
        endings: &mut [Ending],
        operations: &mut Vec<Operation>,
    ) -> u64 {
        let mut active = 0;
        let is_mapped = self.conduit.mapping().is_some();
        if operations.len() < calls.len() {
            operations.resize(calls.len(), Operation::BLANK);
        }
        for (index, ((call, ending), operation)) in
            calls.iter().zip(endings).zip(operations).enumerate()
        {
            if let Err(error) = check(call, self.cx.geometry.segment_bytes() as usize) {
                ending.outcome = Outcome::Failed(error);
                *operation = Operation::BLANK;
                continue;
            }
            // On mapped memory the buckets are as near as any cache.
            let id = if is_mapped { None } else { self.cx.identify(call.key) };
            operation.reset(KeyHash::of(call.key, &self.cx.geometry), id);
            active |= u64::from(ending.outcome.is_pending()) << index;
        }
        active
    }
}

#[inline(always)]
fn check(call: &Call<'_>, segment_bytes: usize) -> Result<(), Error> {
    let key_limit = MAX_KEY_BYTES.min(segment_bytes.saturating_sub(HEADER_BYTES + 20));
    match (call.key.len(), call.value.len()) {
        (0, _) => Err(Error::EmptyKey),
        (bytes, _) if bytes > key_limit => Err(Error::KeyTooLarge { bytes, limit: key_limit }),
        (key, bytes) if bytes > segment_bytes - HEADER_BYTES - key => {
            Err(Error::ValueTooLarge { bytes, limit: segment_bytes - HEADER_BYTES - key })
        }
        _ => Ok(()),
    }
}

impl Calls<'_> {
    fn order_by_key(&mut self) {
        let (mut latest, mut chain) = ([NONE; 256], [NONE; WINDOW]);
        for index in 0..self.calls.len() {
            let hash = self.operations[index].hash();
            chain[index] = std::mem::replace(&mut latest[hash.0 as usize % 256], index as u8);
            let mut other = chain[index];
            let is_same = |other: usize| {
                self.operations[other].hash() == hash
                    && self.calls[other].key == self.calls[index].key
            };
            while other != NONE && !is_same(other.into()) {
                other = chain[usize::from(other)];
            }
            self.operations[index].earlier = (other != NONE).then_some(other);
        }
    }

    /// What a read finds if it takes effect just after an earlier call on its key, where that
    /// call's outcome tells.
    fn read_after(&mut self, earlier: usize, kind: Kind) -> Option<Outcome> {
        match self.endings[earlier].outcome {
            Outcome::Value(_, it) | Outcome::Present(it) | Outcome::Written(it)
                if kind == Kind::Contains =>
            {
                Some(Outcome::Present(it))
            }
            ref value @ Outcome::Value(..) => Some(value.clone()),
            Outcome::Written(it) => {
                Some(Outcome::value(self.calls[earlier].value, it, self.values))
            }
            Outcome::Missing | Outcome::Deleted | Outcome::Rejected(None) => Some(Outcome::Missing),
            _ => None,
        }
    }

    fn finish(&mut self, index: usize, result: Result<Outcome, Error>, cx: &mut Context) {
        file(result.map(Some), &mut self.operations[index], &mut self.endings[index], cx);
    }
}

/// Takes what a pending call's last step came to. Says whether the call has finished.
#[inline(always)]
fn file(
    result: Result<Option<Outcome>, Error>,
    operation: &mut Operation,
    ending: &mut Ending,
    cx: &mut Context,
) -> bool {
    let outcome = match result {
        Ok(None) => return false,
        Ok(Some(outcome)) => outcome,
        Err(error) => Outcome::Failed(error),
    };
    // `Pending` owns nothing, and with no drop to run first the outcome is built in place.
    std::mem::forget(std::mem::replace(&mut ending.outcome, outcome));
    operation.discard_record(cx);
    true
}

impl Glancing for Calls<'_> {
    #[inline(always)]
    fn aim(&mut self, index: usize, cx: &mut Context) -> Option<[Address; 2]> {
        let operation = &mut self.operations[index];
        if operation.earlier.is_some() { None } else { operation.lookup.probe.aim(cx) }
    }

    #[inline(always)]
    fn see_buckets(&mut self, index: usize, bytes: [&[u8]; 2], cx: &mut Context) -> Next {
        let (operation, ending) = (&mut self.operations[index], &mut self.endings[index]);
        let call = &self.calls[index];
        let read = (bytes[0].len() + bytes[1].len()) as u64;
        ending.cost += Cost { round_trips: 1, verbs: 2, bytes: read };
        let result = operation.see_buckets(call, bytes, cx);
        if file(result, operation, ending, cx) { Next::Finished } else { operation.next(call) }
    }

    #[inline(always)]
    fn see_record(&mut self, index: usize, bytes: &[u8], cx: &mut Context) -> bool {
        let (operation, ending) = (&mut self.operations[index], &mut self.endings[index]);
        ending.cost += Cost { round_trips: 1, verbs: 1, bytes: bytes.len() as u64 };
        let result = operation.see_record(&self.calls[index], bytes, self.values, cx);
        file(result, operation, ending, cx)
    }

    fn retract(&mut self, machines: u64) {
        for index in members(machines) {
            self.operations[index].restart();
            if let Outcome::Value(range, _) = std::mem::take(&mut self.endings[index].outcome) {
                self.values.truncate(range.start);
            }
        }
    }
}

impl Machines for Calls<'_> {
    #[inline(always)]
    fn post(&mut self, index: usize, batch: &mut Batch, cx: &mut Context) -> Posted {
        if let Some(earlier) = self.operations[index].earlier.map(usize::from) {
            if self.endings[earlier].outcome.is_pending() {
                return Posted::Nothing;
            }
            self.operations[index].earlier = None;
            if let kind @ (Kind::Get | Kind::Contains) = self.calls[index].kind
                && let Some(outcome) = self.read_after(earlier, kind)
            {
                self.finish(index, Ok(outcome), cx);
                return Posted::Finished;
            }
        }
        let before = batch.cost();
        let posted = self.operations[index].post(&self.calls[index], batch, cx);
        if let Posted::Verbs = posted {
            self.endings[index].cost += Cost { round_trips: 1, ..batch.cost() - before };
        }
        posted
    }

    #[inline(always)]
    fn absorb(&mut self, index: usize, batch: &Batch, cx: &mut Context) -> bool {
        let operation = &mut self.operations[index];
        let result = operation.absorb(&self.calls[index], batch, self.values, cx);
        file(result, operation, &mut self.endings[index], cx)
    }

    fn restart(&mut self, index: usize, call_ends: bool, cx: &mut Context) {
        self.operations[index].restart();
        if call_ends {
            self.operations[index].discard_record(cx);
        }
    }

    fn charge(&mut self, index: usize, cost: Cost) {
        self.endings[index].cost += cost;
    }

    #[cold]
    fn fail(&mut self, index: usize, error: Error, cx: &mut Context) {
        self.finish(index, Err(error), cx);
    }

    fn lose_track(&mut self, index: usize, cx: &mut Context) {
        if self.operations[index].is_deciding() {
            let why = cx.session.ending().unwrap_or("the node did not answer in time");
            self.fail(index, Error::MaybeApplied(why.into()), cx);
        }
    }
}
