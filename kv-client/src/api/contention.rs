//! What a client does about calls on a hot key: it merges increments, and backs off between attempts.

use std::{mem::replace, time::Duration};

use fabric::Deadline;

use crate::{
    Call, Client, Error, Replies, Transport,
    protocol::{
        engine::indices,
        op::{CallResult, Holdup, Hurry, Merged, Outcome, Sink},
    },
    runtime::{Backend, Loss, Window},
    state::random,
};

impl Client {
    /// Like [`Client::dispatch`], for a window that has an increment.
    #[inline(never)]
    pub(super) fn dispatch_increments(
        &self,
        calls: &[Call<'_>],
        results: &mut [CallResult],
        sink: Sink<'_, '_>,
    ) -> Result<(), Error> {
        self.check_process()?;
        let deadline = Deadline::after(self.timeout);
        match calls {
            [call]
                if !self.timeout.is_zero() && self.route.dialler().hot_keys.has_line(call.key) =>
            {
                self.combine(calls, results, deadline, None)
            }
            _ if Merged::is_possible(calls) => self.persist(calls, results, sink, deadline),
            _ => self.dispatch(calls, results, sink),
        }
    }

    /// Goes on after an attempt that has put some calls off.
    #[cold]
    #[inline(never)]
    pub(super) fn dispatch_again(
        &self,
        calls: &[Call<'_>],
        results: &mut [CallResult],
        sink: Sink<'_, '_>,
        mut deadline: Deadline,
    ) -> Result<(), Error> {
        match calls {
            // On `shm`, waking a thread takes longer than its own increment would.
            [call] if call.kind.is_increment() && self.transport() != Transport::Shm => {
                let attempt = deadline.limit() - deadline.remaining().unwrap_or_default();
                self.combine(calls, results, deadline, Some(attempt))
            }
            _ => self.persist(calls, results, sink, deadline),
        }
    }

    fn combine(
        &self,
        calls: &[Call<'_>],
        results: &mut [CallResult],
        deadline: Deadline,
        attempt: Option<Duration>,
    ) -> Result<(), Error> {
        results[0].outcome = Outcome::Pending;
        let outcome = self.route.dialler().hot_keys.combine(self, &calls[0], deadline, attempt);
        results[0].outcome = outcome.inspect_err(|_| self.count(calls, results, None))?;
        Ok(())
    }

    /// Makes attempts until every call has ended. Between them it holds no lane and no pin.
    fn persist(
        &self,
        calls: &[Call<'_>],
        results: &mut [CallResult],
        Sink { values, buffers }: Sink<'_, '_>,
        mut deadline: Deadline,
    ) -> Result<(), Error> {
        let (hot_keys, mut left, mut was_retry) =
            (&self.route.dialler().hot_keys, deadline.limit(), false);
        let mut holdup = Holdup::resume_all(results);
        loop {
            let before = replace(&mut left, deadline.remaining().unwrap_or_default());
            if holdup == Some(Holdup::Contention) {
                let took = before.saturating_sub(left);
                deadline.sleep(hot_keys.pause(Loss { was_retry, took, left }));
                (left, was_retry) = (deadline.remaining().unwrap_or_default(), true);
            }
            let merged = Merged::new(calls, results, holdup);
            let attempt =
                self.attempt_merged(&merged, results, Sink { values, buffers }, left, None);
            attempt.map_err(|it| blame(it, holdup))?;
            holdup = Holdup::resume_all(results);
            if holdup.is_none() {
                was_retry.then(|| hot_keys.relax());
                return Ok(());
            }
        }
    }

    fn attempt_merged(
        &self,
        merged: &Merged<'_>,
        results: &mut [CallResult],
        sink: Sink<'_, '_>,
        timeout: Duration,
        hurry: Option<Hurry<'_>>,
    ) -> Result<(), Error> {
        let mut own = vec![CallResult::PENDING; merged.calls.len()];
        let count = results.len();
        let before_wait = |own: &[CallResult], values: &[u8], holdup| {
            let mut results = vec![CallResult::PENDING; count];
            merged.spread(own, &mut results, random);
            hurry.inspect(|it| (it.before_wait)(&results, values, holdup));
        };
        let hurry = hurry.map(|it| Hurry { waits_for: it.waits_for, before_wait: &before_wait });
        let ended = self.attempt(&merged.calls, &mut own, sink, timeout, hurry);
        merged.spread(&own, results, random);
        for index in indices(merged.followers()) {
            self.count(&merged.originals[index..=index], &results[index..=index], None);
        }
        ended.map(drop)
    }
}

/// An attempt has only what is left of its call's time, so its error must say where the rest went.
fn blame(error: Error, holdup: Option<Holdup>) -> Error {
    match (error, holdup) {
        (Error::NotApplied(why), Some(Holdup::Contention)) => {
            Error::not_applied(format_args!("other writers of the key came first, and then {why}"))
        }
        (error, _) => error,
    }
}

impl Backend for Client {
    fn attempt_window(&self, window: &Window, hurry: Option<Hurry<'_>>) -> Replies {
        let calls = Vec::from_iter(window.calls.iter().map(|it| it.call()));
        let (mut results, mut values) = (vec![CallResult::PENDING; calls.len()], Vec::new());
        let merged = Merged::new(&calls, &results, window.holdup);
        let sink = Sink::new(&mut values);
        let ended = self.attempt_merged(&merged, &mut results, sink, window.timeout, hurry);
        self.conclude_all(&mut results, &ended.map_err(|it| blame(it, window.holdup)));
        Replies { results, values }
    }

    fn laggard(&self, keys: &[Vec<u8>], first: Option<Holdup>) -> Option<Holdup> {
        self.route.laggard(keys, first)
    }

    fn too_late(&self, timeout: Duration, holdup: Option<Holdup>) -> Error {
        match holdup {
            Some(Holdup::Contention) => Error::contended(),
            Some(Holdup::Memory(_)) => Error::no_memory_in_time(),
            _ => self.route.dialler().too_late(timeout),
        }
    }

    fn is_inherited(&self) -> bool {
        self.is_inherited()
    }
}
