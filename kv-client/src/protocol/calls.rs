//! A window of users' calls: checks them, keeps those on one key in order, and files their results.

use fabric::{
    Batch, Cost,
    hooks::{Mistake, planted},
};
use layouts::{Address, Moment, index::KeyHash, record::Size};

use super::{
    Conduit, Ending, Outcome, Sink, Stop, WINDOW, Worker,
    glance::{Glancing, Next},
    operation::Operation,
    window::{Carried, Machines, Posted, members},
};
use crate::{
    Call, Error,
    state::Context,
    types::{Kind, Ttl, Value},
};

/// The index of no call.
const NONE: u8 = u8::MAX;

struct Calls<'a, 'b, 'c> {
    calls: &'a [Call<'a>],
    operations: &'a mut [Operation],
    endings: &'a mut [Ending],
    sink: Sink<'b, 'c>,
}

impl<C: Conduit> Worker<C> {
    /// Carries out those of at most [`WINDOW`] calls whose outcome is pending. Calls on one key
    /// take effect in order. After an error, a call that is still pending has changed nothing.
    #[inline(always)]
    pub async fn perform(
        &mut self,
        calls: &[Call<'_>],
        endings: &mut [Ending],
        sink: Sink<'_, '_>,
    ) -> Result<(), Stop> {
        assert!(calls.len() <= WINDOW && calls.len() == endings.len());
        if self.cx.session.unsettled.has_any() && !planted(Mistake::OvertakeUnsettledWrite) {
            Box::pin(self.await_unsettled_writes(calls)).await?;
        }
        self.begin().await?;
        let mut operations = std::mem::take(&mut self.operations);
        let active = self.prepare(calls, endings, &mut operations);
        let mut window = Calls { calls, operations: &mut operations, endings, sink };
        if calls.len() > 1 {
            window.order_by_key();
        }
        let result = match self.glance(&mut window, active).await {
            0 => {
                self.end();
                Ok(())
            }
            active => {
                let result = self.run_window(&mut window, active).await;
                if window.give_up_bulk(active, &mut self.cx) {
                    self.end();
                }
                result
            }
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
            operations.resize_with(calls.len(), || Operation::BLANK);
        }
        for (index, ((call, ending), operation)) in
            calls.iter().zip(endings).zip(operations).enumerate()
        {
            if let Err(error) = check(call, &self.cx) {
                // A call that ended in an earlier session keeps its outcome, whatever this one allows.
                if ending.outcome.is_pending() {
                    ending.outcome = Outcome::Failed(error);
                }
                *operation = Operation::BLANK;
                continue;
            }
            // On mapped memory the buckets are as near as any cache.
            let id = if is_mapped { None } else { self.cx.identify(call.key) };
            operation.reset(KeyHash::of(call.key, &self.cx.geometry), id, is_mapped);
            active |= u64::from(ending.outcome.is_pending()) << index;
        }
        active
    }
}

#[inline(always)]
pub fn check(call: &Call<'_>, cx: &Context) -> Result<(), Error> {
    if !cx.may_write && call.kind.changes_key() {
        return Err(Error::read_only());
    }
    let (geometry, limit) = (&cx.geometry, cx.geometry.max_key_bytes());
    match (call.key.len(), call.value.len()) {
        (0, _) => Err(Error::EmptyKey),
        (bytes, _) if bytes > limit => Err(Error::KeyTooLarge { bytes, limit }),
        (_, bytes) if bytes <= geometry.segment_bytes() as usize => Ok(()),
        (key, bytes) => match Size::limit(key, geometry) {
            limit if bytes > limit => Err(Error::ValueTooLarge { bytes, limit }),
            _ => Ok(()),
        },
    }
}

impl Calls<'_, '_, '_> {
    /// Drops what these calls kept for bulk values. Says whether any did.
    #[inline(always)]
    fn give_up_bulk(&mut self, calls: u64, cx: &mut Context) -> bool {
        let mut any = false;
        for index in members(calls) {
            if let Some(bulk) = self.operations[index].bulk.take() {
                bulk.give_up(&self.endings[index].outcome, cx);
                any = true;
            }
        }
        any
    }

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

    fn finish(&mut self, index: usize, result: Result<Outcome, Error>, cx: &mut Context) {
        file(result.map(Some), &mut self.operations[index], &mut self.endings[index], cx);
    }
}

/// What a read finds if it takes effect just after an earlier call on its key, where that call's
/// outcome tells.
pub fn read_after(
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
        Outcome::Value(..) => Some(outcome.clone()),
        Outcome::Written(it) => match earlier.value {
            Value::Whole(value) => Some(sink.append(value, it, Moment::NEVER)),
            Value::Parts(_) => None,
        },
        Outcome::Missing | Outcome::Deleted | Outcome::Rejected(None) => Some(Outcome::Missing),
        _ => None,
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

impl Glancing for Calls<'_, '_, '_> {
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
        ending.cost += Cost::new(1, 2, read);
        let result = operation.see_buckets(call, bytes, cx);
        if file(result, operation, ending, cx) { Next::Finished } else { operation.next(call, cx) }
    }

    #[inline(always)]
    fn see_record(&mut self, index: usize, bytes: &[u8], cx: &mut Context) -> bool {
        let (operation, ending) = (&mut self.operations[index], &mut self.endings[index]);
        ending.cost += Cost::new(1, 1, bytes.len() as u64);
        let result = operation.see_record(&self.calls[index], bytes, &mut self.sink, cx);
        file(result, operation, ending, cx)
    }

    #[inline]
    fn signs(&self, index: usize) -> bool {
        self.calls[index].kind.reads_value()
    }

    fn retract(&mut self, machines: u64) {
        for index in members(machines) {
            self.operations[index].restart();
            if let Outcome::Value(range, ..) = std::mem::take(&mut self.endings[index].outcome) {
                self.sink.values.truncate(range.start);
            }
        }
    }
}

impl Machines for Calls<'_, '_, '_> {
    #[inline(always)]
    fn post(&mut self, index: usize, batch: &mut Batch, cx: &mut Context) -> Posted {
        if let Some(earlier) = self.operations[index].earlier.map(usize::from) {
            if self.endings[earlier].outcome.is_pending() {
                return Posted::Nothing;
            }
            self.operations[index].earlier = None;
            let (outcome, kind) = (&self.endings[earlier].outcome, self.calls[index].kind);
            if let Some(outcome) = read_after(&self.calls[earlier], outcome, kind, &mut self.sink) {
                self.finish(index, Ok(outcome), cx);
                return Posted::Finished;
            }
        }
        let before = batch.cost();
        let posted = self.operations[index].post(&self.calls[index], batch, cx);
        if let Posted::Verbs = posted {
            self.endings[index].cost += Cost::TRIP + (batch.cost() - before);
        }
        posted
    }

    #[inline(always)]
    fn absorb(&mut self, index: usize, batch: &Batch, cx: &mut Context) -> bool {
        let (operation, ending) = (&mut self.operations[index], &mut self.endings[index]);
        let call = &self.calls[index];
        // Apart from the rest, so that a write's outcome goes from registers to its place.
        if operation.has_won(batch) {
            return file(Ok(Some(operation.absorb_win(call, batch, cx))), operation, ending, cx);
        }
        file(operation.absorb(call, batch, &mut self.sink, cx), operation, ending, cx)
    }

    fn restart(&mut self, index: usize, call_ends: bool, cx: &mut Context) {
        self.operations[index].restart();
        if call_ends {
            self.operations[index].discard_record(cx);
        }
    }

    async fn carry<C: Conduit>(
        &mut self,
        index: usize,
        on: &mut Worker<C>,
    ) -> Result<Carried, Stop> {
        let (call, operation) = (&self.calls[index], &mut self.operations[index]);
        if !call.kind.reads_value() {
            return on.store(call, operation).await;
        }
        let Some(outcome) = on.fetch(call, operation, &mut self.sink).await? else {
            return Ok(Carried::Paused);
        };
        self.finish(index, Ok(outcome), &mut on.cx);
        Ok(Carried::Finished)
    }

    async fn rest<C: Conduit>(&mut self, index: usize, on: &mut Worker<C>) -> Result<(), Stop> {
        on.provide_for(&self.calls[index], &mut self.operations[index]).await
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
            cx.note_unsettled_write(self.operations[index].hash());
            let why = cx.session.ending().unwrap_or("the node did not answer in time");
            self.fail(index, Error::MaybeApplied(why.into()), cx);
        }
    }
}
