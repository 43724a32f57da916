//! Puts what a client does in the history, even if its process dies meanwhile.

use kv_client::{
    Call, Error,
    simulation::{CallResult, Outcome, Sink},
};

use crate::{
    executor::Time,
    history::{Caller, Key},
    model::Request,
    world::Stage,
};

/// Has a batch carried out for a caller. An error is that of the calls still pending.
pub async fn batch(
    world: &Stage,
    caller: Caller,
    calls: &[(Key, Request)],
    run: impl AsyncFnOnce(&[Call<'_>], &mut [CallResult], Sink<'_, '_>) -> Result<(), Error>,
) -> Vec<Outcome> {
    let mut record = Record {
        world,
        caller,
        began: world.history.borrow_mut().begin(calls),
        since: world.now(),
        calls,
        results: vec![CallResult::default(); calls.len()],
        values: Vec::new(),
        has_returned: false,
    };
    let calls: Vec<_> = calls.iter().map(|(key, request)| request.call(&key.name)).collect();
    if let Err(error) = run(&calls, &mut record.results, Sink::new(&mut record.values)).await {
        let pending = record.results.iter_mut().filter(|it| it.outcome.is_pending());
        pending.for_each(|it| it.outcome = Outcome::Failed(error.clone()));
    }
    record.has_returned = true;
    // `get_into` hands the whole buffer to its caller.
    let is_returned = |at| {
        let mut outcomes = record.results.iter().map(|it| &it.outcome);
        outcomes.any(|it| matches!(it, Outcome::Value(range, ..) if range.contains(&at)))
    };
    if !(0..record.values.len()).all(is_returned) {
        world.fail("the values hold bytes that no call returned".to_owned());
    }
    record.results.iter().map(|it| it.outcome.clone()).collect()
}

/// Has a scan carried out, and records which keys came.
pub async fn scan<E: From<Error>>(
    world: &Stage,
    prefix: &[u8],
    scan: impl AsyncFnOnce(&mut Vec<Result<Vec<u8>, Error>>) -> Result<(), E>,
) -> Result<(), E> {
    let (began, since, mut found) =
        (world.history.borrow_mut().begin(&[]), world.now(), Vec::new());
    scan(&mut found).await?;
    let keys = found.into_iter().collect::<Result<_, Error>>()?;
    let verdict = world.history.borrow_mut().scanned(began, (since, world.now()), prefix, keys);
    verdict.unwrap_or_else(|why| world.fail(why));
    Ok(())
}

/// A batch in progress. Dropping it puts what is known of it in the history.
struct Record<'a> {
    world: &'a Stage,
    caller: Caller,
    began: i64,
    since: Time,
    calls: &'a [(Key, Request)],
    results: Vec<CallResult>,
    values: Vec<u8>,
    has_returned: bool,
}

impl Drop for Record<'_> {
    fn drop(&mut self) {
        for ((key, request), CallResult { outcome, .. }) in self.calls.iter().zip(&mut self.results)
        {
            // A read counts only once its call has looked for the fence, and so has returned.
            let has_written =
                matches!(outcome, Outcome::Written(_) | Outcome::Deleted | Outcome::Counted(..));
            if !self.has_returned && !has_written {
                *outcome = Outcome::Failed(Error::MaybeApplied("its process died".into()));
            }
            self.world
                .trace(format_args!("lane {}: {key} {request:?}: {outcome:?}", self.caller.lane));
        }
        let mut history = self.world.history.borrow_mut();
        let span = (self.since, self.world.now());
        let verdict =
            history.end(self.caller, self.began, span, self.calls, &self.results, &self.values);
        verdict.unwrap_or_else(|why| self.world.fail(why));
    }
}
