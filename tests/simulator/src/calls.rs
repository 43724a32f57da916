//! The two ways in which a process makes calls, on one node or a cluster: a thread that backs off and
//! tries again, and tasks whose calls the shipped queue gathers into windows.
//!
//! The threads of one client that combine their increments wait in such a queue too.

use std::{
    cell::{Cell, RefCell},
    future::poll_fn,
    rc::Rc,
    task::Poll,
    time::Duration,
};

use kv_client::{
    Call, Error,
    simulation::{
        CallResult, Contention, Holdup, Hurry, Loss, Merged, Outcome, OwnedCall, Queue, Sink,
        Window,
    },
};

use crate::{
    executor::{MICROSECOND, NEVER, Signal, Time},
    history::{Caller, Key},
    model::Request,
    plan::{ClientPlan, MOST_LANES, Odds},
    record,
    world::Stage,
};

/// How many windows of tasks' calls are under way at once, apart from those that wait.
const WIDTH: usize = 2;
/// A client's threads have the first seats, and those windows the rest.
pub const SEATS: usize = MOST_LANES + 2 * WIDTH + 2;

/// A client process.
pub trait Store: 'static {
    fn stage(&self) -> &Stage;
    fn plan(&self) -> &ClientPlan;
    fn caller(&self, lane: usize) -> Caller;
    fn reactor(&self) -> &Reactor;

    /// Runs a window once. If its time runs out, it may leave calls pending and give no error.
    async fn run_window(
        self: &Rc<Self>,
        place: (usize, Time),
        calls: &[Call<'_>],
        results: &mut [CallResult],
        values: &mut Vec<u8>,
        hurry: Option<Hurry<'_>>,
    ) -> Result<(), Error>;
}

/// Carries out a batch on a thread, and records it even if the process dies meanwhile.
pub async fn run_batch(
    store: &Rc<impl Store>,
    lane: usize,
    calls: &[(Key, Request)],
) -> Vec<Outcome> {
    let stage = store.stage();
    record::batch(stage, store.caller(lane), calls, async |calls, results, Sink { values, .. }| {
        let (due, mut began) = (stage.due(store.plan().timeout), stage.now());
        let (mut contention, mut holdup, mut was_retry) = (Contention::default(), None, false);
        loop {
            match holdup.is_some() || Merged::is_possible(calls) {
                true => {
                    attempt_merged(store, (lane, due), calls, holdup, results, values, None).await?
                }
                false => store.run_window((lane, due), calls, results, values, None).await?,
            }
            holdup = Holdup::resume_all(results);
            if holdup == Some(Holdup::Contention) {
                let (took, left) =
                    (time(stage.now() - began), time(due.saturating_sub(stage.now())));
                let pause = contention.pause(Loss { was_retry, took, left }, time(stage.now()));
                // With its whole pause, a call would seldom meet the same writer again.
                let pause = nanos(pause) >> stage.rng().u32(..6);
                stage.executor.sleep(pause).await;
                (began, was_retry) = (stage.now(), true);
            }
            if holdup.is_none() || stage.now() >= due {
                return Ok(());
            }
        }
    })
    .await
}

async fn attempt_merged(
    store: &Rc<impl Store>,
    place: (usize, Time),
    calls: &[Call<'_>],
    holdup: Option<Holdup>,
    results: &mut [CallResult],
    values: &mut Vec<u8>,
    hurry: Option<Hurry<'_>>,
) -> Result<(), Error> {
    let (merged, random) = (Merged::new(calls, results, holdup), || store.stage().rng().u64(..));
    let before_wait = |own: &[CallResult], values: &[u8], holdup| {
        let mut results = vec![CallResult::PENDING; calls.len()];
        merged.spread(own, &mut results, random);
        hurry.inspect(|it| (it.before_wait)(&results, values, holdup));
    };
    let hurry = hurry.map(|it| Hurry { waits_for: it.waits_for, before_wait: &before_wait });
    let mut own = vec![CallResult::PENDING; merged.calls.len()];
    let ended = store.run_window(place, &merged.calls, &mut own, values, hurry).await;
    merged.spread(&own, results, random);
    ended
}

/// Where a task's answer goes. A pending one means that the call was late.
type Slot = Rc<Cell<Option<(Outcome, Vec<u8>)>>>;

/// The calls of a process's tasks.
pub struct Reactor {
    queue: RefCell<Queue<Slot>>,
    free_seats: RefCell<Vec<usize>>,
    is_running: Cell<bool>,
    changed: Signal,
}

impl Default for Reactor {
    fn default() -> Self {
        let (queue, free_seats) =
            (Queue::new(WIDTH).into(), Vec::from_iter(MOST_LANES..SEATS).into());
        Self { queue, free_seats, is_running: Cell::new(false), changed: Signal::default() }
    }
}

/// Makes each call in a task of its own, and waits for them all.
pub async fn run_as_tasks(store: &Rc<impl Store>, lane: usize, calls: &[(Key, Request)]) {
    let mut tasks = Vec::from_iter(calls.chunks(1).map(|it| Box::pin(run_task(store, lane, it))));
    poll_fn(|context| {
        tasks.retain_mut(|it| it.as_mut().poll(context).is_pending());
        if tasks.is_empty() { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}

/// Waits for the windows whose calls were all answered as late.
pub async fn await_windows(store: &impl Store) {
    let Reactor { changed, queue, .. } = store.reactor();
    store.stage().executor.wait_for(changed, NEVER, || queue.borrow().is_idle()).await;
}

async fn run_task(store: &Rc<impl Store>, lane: usize, call: &[(Key, Request)]) {
    let (stage, reactor, caller) = (store.stage(), store.reactor(), store.caller(lane));
    record::batch(stage, caller, call, async |calls, results, sink| {
        let (slot, now) = (Slot::default(), stage.now());
        let timeout = (stage.due(store.plan().timeout) - now) >> (stage.rng().u32(..8) / 7);
        reactor.queue.borrow_mut().add(
            None,
            OwnedCall::new(&calls[0]),
            slot.clone(),
            time(timeout),
            time(now),
        );
        if !reactor.is_running.replace(true) {
            stage.executor.spawn(caller.process, start_windows(store.clone()));
        }
        stage.executor.notify(&reactor.changed);
        let mut answer = None;
        let has_come = || slot.take().map(|it| answer = Some(it)).is_some();
        stage.executor.wait_for(&reactor.changed, NEVER, has_come).await;
        (results[0].outcome, *sink.values) = answer.expect("it has come");
        Ok(())
    })
    .await;
}

/// Does the work of the reactor's timer, and of its threads between their windows.
async fn start_windows(store: Rc<impl Store>) {
    let (stage, reactor) = (store.stage(), store.reactor());
    while !reactor.queue.borrow().is_idle() {
        stage.executor.sleep(stage.delay(MICROSECOND, Odds::default())).await;
        let next = {
            let (queue, now) = (&mut *reactor.queue.borrow_mut(), time(stage.now()));
            for (_, waiter) in queue.take_late(now) {
                waiter.answer.set(Some(Default::default()));
                stage.executor.notify(&reactor.changed);
            }
            while let Some(window) = queue.take_window(now, |_| false) {
                let seat = reactor.free_seats.borrow_mut().pop().expect("threads are bounded");
                stage
                    .executor
                    .spawn(store.caller(0).process, run_window(store.clone(), seat, window));
            }
            queue.alarm.into_iter().chain(queue.next_start()).min().map_or(NEVER, nanos)
        };
        stage.executor.wait(&reactor.changed, next).await;
    }
    reactor.is_running.set(false);
}

async fn run_window(store: Rc<impl Store>, seat: usize, window: Window) {
    let (stage, reactor) = (store.stage(), store.reactor());
    let answer = |slots: Vec<(usize, Slot)>, results: &[CallResult], values: &[u8]| {
        for (at, slot) in slots {
            let answer = results[at].outcome.to_answer(values);
            slot.set(Some(answer.unwrap_or_else(|it| (Outcome::Failed(it), Vec::new()))));
        }
        stage.executor.notify(&reactor.changed);
    };
    let before_wait = |results: &[CallResult], values: &[u8], holdup| {
        let outcomes = results.iter().map(|it| &it.outcome);
        answer(reactor.queue.borrow_mut().note_wait(&window, outcomes, holdup), results, values);
    };
    let hurry = Some(Hurry { waits_for: window.holdup, before_wait: &before_wait });
    let calls = Vec::from_iter(window.calls.iter().map(OwnedCall::call));
    let (mut results, mut values) = (vec![CallResult::PENDING; calls.len()], Vec::new());
    let place = (seat, stage.now() + nanos(window.timeout));
    if let Err(error) =
        attempt_merged(&store, place, &calls, window.holdup, &mut results, &mut values, hurry).await
    {
        let pending = results.iter_mut().filter(|it| it.outcome.is_pending());
        pending.for_each(|it| it.outcome = Outcome::Failed(error.clone()));
    }
    reactor.free_seats.borrow_mut().push(seat);
    let outcomes = results.iter().map(|it| &it.outcome);
    answer(
        reactor.queue.borrow_mut().end_window(&window, outcomes, time(stage.now())),
        &results,
        &values,
    );
}

fn time(nanos: Time) -> Duration {
    Duration::from_nanos(nanos)
}

fn nanos(time: Duration) -> Time {
    time.as_nanos() as Time
}
