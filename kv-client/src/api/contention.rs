//! What a client does about calls on a hot key: it merges increments, and backs off between attempts.

use std::time::Duration;

use fabric::Deadline;

use crate::{
    Call, Client, Error, Replies, Transport,
    protocol::{
        engine::indices,
        op::{CallResult, Holdup, Hurry, Merged, Outcome, Sink},
    },
    runtime::{Backend, Contention, Window},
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
        let (mut contention, mut may_merge) = (Contention::default(), true);
        let mut left = deadline.limit();
        loop {
            let holdups = Vec::from_iter(results.iter_mut().filter_map(CallResult::resume));
            if !results.iter().any(|it| it.outcome.is_pending()) {
                return Ok(());
            }
            may_merge &= !holdups.contains(&Holdup::Overflow);
            if holdups.contains(&Holdup::Contention) {
                let now_left = deadline.remaining().unwrap_or_default();
                deadline.sleep(contention.pause(left.saturating_sub(now_left), now_left, random()));
            }
            left = deadline.remaining().unwrap_or_default();
            if left.is_zero() && !holdups.is_empty() {
                let pending = calls.iter().zip(results.chunks(1));
                let pending = pending.filter(|it| it.1[0].outcome.is_pending());
                pending.for_each(|(call, result)| self.count(&[*call], result, None));
                return Err(Error::contended());
            }
            let merged = Merged::new(calls, results, may_merge);
            self.attempt_merged(&merged, results, Sink { values, buffers }, left, None)?;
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

impl Backend for Client {
    fn attempt_window(&self, window: &Window, hurry: Option<Hurry<'_>>) -> Replies {
        let calls = Vec::from_iter(window.calls.iter().map(|it| it.call()));
        let (mut results, mut values) = (vec![CallResult::PENDING; calls.len()], Vec::new());
        let may_merge = window.holdup != Some(Holdup::Overflow)
            && calls.iter().any(|it| it.kind.is_increment());
        let merged = Merged::new(&calls, &results, may_merge);
        let sink = Sink::new(&mut values);
        let ended = self.attempt_merged(&merged, &mut results, sink, window.timeout, hurry);
        self.conclude_all(&mut results, &ended);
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
