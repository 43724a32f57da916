//! The loop that steps a window of tasks together, with one job for each node in each step.

use std::{array, collections::BTreeMap, mem::take};

use fabric::Cost;

use super::{
    Fleet,
    fleet::join,
    order::Job,
    task::{Task, Verdict},
};
use crate::{
    Call, Error,
    protocol::{Ending, Outcome, Sink, WINDOW, members, read_after},
    types::Kind,
};

/// Where an order went: its task, the position and the index of its node, and its place in the job.
type Errand = (usize, usize, u16, usize);

/// Carries out at most [`WINDOW`] calls. Calls on one key take effect in order. After an error, a
/// call that is still pending has changed nothing.
pub async fn perform(
    fleet: &mut impl Fleet,
    calls: &[Call<'_>],
    endings: &mut [Ending],
    mut sink: Sink<'_, '_>,
) -> Result<(), Error> {
    assert!(calls.len() <= WINDOW && calls.len() == endings.len());
    let mut tasks: Vec<_> = calls.iter().map(|_| Task::new()).collect();
    let earlier = earlier_calls(calls);
    let mut active = u64::MAX.unbounded_shr((WINDOW - calls.len()) as u32);
    let (mut stalled, mut why) = (0, None);
    loop {
        let (map, mut going) = (fleet.map(), 0);
        let mut file = |index: usize,
                        verdict,
                        endings: &mut [Ending],
                        active: &mut u64,
                        stalled: &mut u64| match verdict {
            Verdict::Going => {}
            Verdict::Stalled(error) => (*stalled, why) = (*stalled | 1 << index, Some(error)),
            Verdict::Finished(outcome) => {
                if matches!(outcome, Outcome::Failed(Error::MaybeApplied(_))) {
                    fleet.doubts().add(calls[index].key);
                }
                (endings[index].outcome, *active) = (outcome, *active & !(1 << index));
            }
        };
        for index in members(active & !stalled) {
            let (call, waits_for) = (&calls[index], earlier[index]);
            let yields = tasks[index].is_unlucky()
                && !tasks[index].is_under_way()
                && members(going).any(|it| tasks[it].is_unlucky());
            if waits_for & active != 0 || yields {
                continue;
            }
            let previous = members(waits_for).filter(|&it| calls[it].key == call.key).last();
            let verdict = match previous
                .and_then(|it| read_after(&calls[it], &endings[it].outcome, call.kind, &mut sink))
            {
                Some(outcome) => Verdict::Finished(outcome),
                None => tasks[index].start(call, &map, fleet),
            };
            going |= u64::from(matches!(verdict, Verdict::Going)) << index;
            file(index, verdict, endings, &mut active, &mut stalled);
        }

        let (errands, mut reports) = run_jobs(fleet, calls, &tasks, going, &mut sink).await;
        for errands in errands.chunk_by(|a, b| a.0 == b.0) {
            let (index, mut own) = (errands[0].0, array::from_fn(|_| None));
            let mut cost = Cost::default();
            for &(_, at, node, place) in errands {
                let report = reports
                    .get_mut(&node)
                    .and_then(|it| it[place].take())
                    .expect("each order has a report");
                let round_trips = cost.round_trips.max(report.cost.round_trips);
                cost += report.cost;
                cost.round_trips = round_trips;
                own[at] = Some(report);
            }
            endings[index].cost += cost;
            let verdict = tasks[index].absorb(
                &calls[index],
                own.each_mut().map(Option::as_mut),
                fleet,
                &mut sink,
            );
            file(index, verdict, endings, &mut active, &mut stalled);
        }

        if active == 0 {
            return Ok(());
        } else if fleet.is_late() {
            let why = why
                .clone()
                .unwrap_or_else(|| Error::not_applied("the cluster did not answer in time"));
            for index in members(active).filter(|&it| tasks[it].has_written()) {
                fleet.doubts().add(calls[index].key);
                if let Verdict::Finished(outcome) = tasks[index].fail(why.clone()) {
                    endings[index].outcome = outcome;
                }
            }
            return Err(why);
        } else if going == 0 {
            // No task is under way, so none has seen anything under a map that this may change.
            fleet.pause().await;
            stalled = 0;
        }
    }
}

/// For each call, those before it that have its key or share a buffer with it.
fn earlier_calls(calls: &[Call<'_>]) -> Vec<u64> {
    let clash = |a: &Call<'_>, b: &Call<'_>| match (a.kind, b.kind) {
        // Keys tend to differ at their ends.
        _ if a.key.last() == b.key.last() && a.key == b.key => true,
        (Kind::GetInto(a), Kind::GetInto(b)) => {
            a.range().start < b.range().end && b.range().start < a.range().end
        }
        _ => false,
    };
    let mask =
        |index: usize| (0..index).map(|it| u64::from(clash(&calls[it], &calls[index])) << it).sum();
    (0..calls.len()).map(mask).collect()
}

async fn run_jobs(
    fleet: &impl Fleet,
    calls: &[Call<'_>],
    tasks: &[Task],
    going: u64,
    sink: &mut Sink<'_, '_>,
) -> (Vec<Errand>, BTreeMap<u16, Vec<Option<super::order::Report>>>) {
    let (mut jobs, mut errands, mut loans) =
        (BTreeMap::<u16, Job<'_, '_>>::new(), Vec::new(), Vec::new());
    for index in members(going) {
        for (at, &node) in tasks[index].holders().iter().enumerate() {
            let Some(mut order) = tasks[index].order(&calls[index], at) else { continue };
            let job = jobs.entry(node).or_default();
            if let Some(call @ &mut Call { kind: Kind::GetInto(own), .. }) = order.call.as_mut() {
                let (start, lent) =
                    (job.buffers.len(), sink.buffers.get_mut(own.range()).unwrap_or_default());
                loans.extend((0..lent.len()).map(|it| (own.range().start + it, node, start + it)));
                job.buffers.extend(lent.iter_mut().map(take));
                *call = Call::get_into(call.key, start..job.buffers.len());
            }
            errands.push((index, at, node, job.orders.len()));
            job.orders.push(order);
        }
    }
    join(jobs.iter_mut().map(|(&node, job)| job.run(fleet, node))).await;
    for (own, node, lent) in loans {
        jobs.entry(node).and_modify(|job| sink.buffers[own] = take(&mut job.buffers[lent]));
    }
    (
        errands,
        jobs.into_iter()
            .map(|(node, job)| (node, job.reports.into_iter().map(Some).collect()))
            .collect(),
    )
}

/// Makes one kind of call on each of some keys, each window within a deadline of its own.
pub async fn on_each(
    fleet: &mut impl Fleet,
    kind: Kind,
    keys: &[Vec<u8>],
    window: usize,
) -> Result<Vec<Outcome>, Error> {
    let mut outcomes = Vec::new();
    for keys in keys.chunks(window) {
        let calls: Vec<_> = keys.iter().map(|key| Call::new(kind, key, &[])).collect();
        let mut endings = vec![Ending::PENDING; calls.len()];
        fleet.renew();
        perform(fleet, &calls, &mut endings, Sink::new(&mut Vec::new())).await?;
        outcomes.extend(endings.into_iter().map(|it| it.outcome));
    }
    Ok(outcomes)
}
