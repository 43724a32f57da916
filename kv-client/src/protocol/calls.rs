//! A window of users' calls: checks them, keeps those on one key in order, and files their results.

use std::ops::Range;

use fabric::{Batch, Cost};
use layouts::{
    Version,
    index::KeyHash,
    record::{HEADER_BYTES, MAX_KEY_BYTES},
};

use super::{
    Conduit, Stop, WINDOW, Worker,
    operation::Operation,
    window::{Machines, Posted},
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
    #[inline]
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

/// In [`Calls::earlier`], no call.
const NONE: u8 = u8::MAX;

struct Calls<'a> {
    calls: &'a [Call<'a>],
    operations: &'a mut [Operation],
    /// For each call, the one on the same key that must finish before it starts.
    earlier: [u8; WINDOW],
    endings: &'a mut [Ending],
    values: &'a mut Vec<u8>,
}

impl<C: Conduit> Worker<C> {
    /// Carries out those of at most [`WINDOW`] calls whose outcome is pending. Calls on one key
    /// take effect in order. After an error, a call that is still pending has changed nothing.
    #[inline]
    pub async fn perform(
        &mut self,
        calls: &[Call<'_>],
        endings: &mut [Ending],
        values: &mut Vec<u8>,
    ) -> Result<(), Stop> {
        assert!(calls.len() <= WINDOW && calls.len() == endings.len());
        let mut operations = std::mem::take(&mut self.operations);
        operations.clear();
        // On mapped memory the buckets are as near as any cache.
        let cache = self.cx.session.addresses.as_ref().filter(|_| !self.conduit.is_mapped());
        let mut active = 0;
        for (index, (call, ending)) in calls.iter().zip(&mut *endings).enumerate() {
            let mut operation = Operation::new(KeyHash::default(), None);
            match check(call, self.cx.geometry.segment_bytes() as usize) {
                Err(error) => ending.outcome = Outcome::Failed(error),
                Ok(()) => {
                    let id = cache.map(|cache| cache.identify(call.key));
                    cache.zip(id).inspect(|(cache, id)| cache.prefetch(*id));
                    operation = Operation::new(KeyHash::of(call.key, &self.cx.geometry), id);
                }
            }
            operations.push(operation);
            active |= u64::from(ending.outcome.is_pending()) << index;
        }
        let mut window =
            Calls { calls, operations: &mut operations, earlier: [NONE; _], endings, values };
        if calls.len() > 1 {
            window.order_by_key();
        }
        let result = self.run_window(&mut window, active).await;
        self.operations = operations;
        result
    }
}

#[inline]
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
        for (index, operation) in self.operations.iter().enumerate() {
            let hash = operation.hash();
            chain[index] = std::mem::replace(&mut latest[hash.0 as usize % 256], index as u8);
            let mut other = chain[index];
            let is_same = |other: usize| {
                self.operations[other].hash() == hash
                    && self.calls[other].key == self.calls[index].key
            };
            while other != NONE && !is_same(other.into()) {
                other = chain[usize::from(other)];
            }
            self.earlier[index] = other;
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

    #[inline]
    fn finish(&mut self, index: usize, outcome: Outcome, cx: &mut Context) {
        self.operations[index].discard_record(cx);
        self.endings[index].outcome = outcome;
    }
}

impl Machines for Calls<'_> {
    #[inline]
    fn post(&mut self, index: usize, batch: &mut Batch, cx: &mut Context) -> Posted {
        if self.earlier[index] != NONE {
            let earlier = usize::from(self.earlier[index]);
            if self.endings[earlier].outcome.is_pending() {
                return Posted::Nothing;
            }
            self.earlier[index] = NONE;
            if let kind @ (Kind::Get | Kind::Contains) = self.calls[index].kind
                && let Some(outcome) = self.read_after(earlier, kind)
            {
                self.finish(index, outcome, cx);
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

    #[inline]
    fn absorb(&mut self, index: usize, batch: &Batch, cx: &mut Context) -> bool {
        match self.operations[index].absorb(&self.calls[index], batch, self.values, cx) {
            Ok(None) => return false,
            Ok(Some(outcome)) => self.finish(index, outcome, cx),
            Err(error) => self.fail(index, error, cx),
        }
        true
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
        self.finish(index, Outcome::Failed(error), cx);
    }

    fn lose_track(&mut self, index: usize, cx: &mut Context) {
        if self.operations[index].is_deciding() {
            let why = cx.session.ending().unwrap_or("the node did not answer in time");
            self.fail(index, Error::MaybeApplied(why.into()), cx);
        }
    }
}
