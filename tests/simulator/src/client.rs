//! A client process: its lanes, reconnection, and the calls that it records in the history.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    sync::Arc,
};

use fabric::Deadline;
use kv_client::{
    Damage, Error,
    simulation::{Ending, Outcome, Session, Sink, Stop, Survey},
};
use layouts::index::KeyHash;

use crate::{
    audit::DAMAGED_KEY,
    connection::Connection,
    executor::{MICROSECOND, Process, Time},
    history::Key,
    lane::{LaneWorker, REAL_LIMIT},
    model::Request,
    plan::{ClientPlan, MOST_LANES},
    world::World,
};

#[derive(Default)]
struct Seat {
    /// Empty while a call has it.
    worker: RefCell<Option<LaneWorker>>,
    due: Rc<Cell<Time>>,
}

pub struct Client {
    pub world: Rc<World>,
    pub plan: ClientPlan,
    pub process: Process,
    /// Which of the plan's clients it is, or one more for the auditor.
    pub place: usize,
    seats: Vec<Seat>,
    current: RefCell<Option<Rc<Connection>>>,
    is_dialling: Cell<bool>,
}

impl Client {
    pub fn new(world: &Rc<World>, place: usize, plan: ClientPlan, process: Process) -> Rc<Self> {
        world.host.neighbours.borrow_mut().extend(plan.is_mapped.then_some(process));
        Rc::new(Self {
            world: world.clone(),
            plan,
            process,
            place,
            seats: (0..plan.lanes).map(|_| Seat::default()).collect(),
            current: RefCell::new(None),
            is_dialling: Cell::new(false),
        })
    }

    /// Carries out a batch, and records it even if the process dies meanwhile.
    pub async fn perform(self: &Rc<Self>, lane: usize, calls: &[(Key, Request)]) -> Vec<Outcome> {
        let mut record = Record {
            world: &self.world,
            lane: self.place * MOST_LANES + lane,
            began: self.world.history.borrow_mut().begin(calls),
            since: self.world.now(),
            calls,
            endings: vec![Ending::default(); calls.len()],
            values: Vec::new(),
            has_returned: false,
        };
        let calls: Vec<_> = calls.iter().map(|(key, request)| request.call(&key.name)).collect();
        let Record { endings, values, .. } = &mut record;
        let result =
            self.run(lane, async |it| it.perform(&calls, endings, Sink::new(values)).await).await;
        if let Err(Stop::Failed(error)) = result {
            let pending = record.endings.iter_mut().filter(|it| it.outcome.is_pending());
            pending.for_each(|it| it.outcome = Outcome::Failed(error.clone()));
        }
        record.has_returned = true;
        // `get_into` hands the whole buffer to its caller.
        let is_returned = |at| {
            let mut outcomes = record.endings.iter().map(|ending| &ending.outcome);
            outcomes.any(|it| matches!(it, Outcome::Value(range, _) if range.contains(&at)))
        };
        if !(0..record.values.len()).all(is_returned) {
            self.world.fail("the values hold bytes that no call returned".to_owned());
        }
        record.endings.iter().map(|ending| ending.outcome.clone()).collect()
    }

    /// Scans the store, and records which keys came.
    pub async fn scan(self: &Rc<Self>, lane: usize, prefix: &[u8]) -> Result<(), Stop> {
        let (began, since) = (self.world.history.borrow_mut().begin(&[]), self.world.now());
        let (mut cursor, mut found) = (Some(KeyHash(0)), Vec::new());
        while let Some(hash) = cursor {
            cursor =
                self.run(lane, async |it| it.scan_page(hash, prefix, &mut found).await).await?;
        }
        let keys = found.into_iter().collect::<Result<_, Error>>()?;
        let verdict =
            self.world.history.borrow_mut().scanned(began, (since, self.world.now()), prefix, keys);
        verdict.unwrap_or_else(|why| self.world.fail(why));
        Ok(())
    }

    /// Checks every page. Any damage but the injected fails the run.
    pub async fn survey(self: &Rc<Self>, lane: usize) -> Result<Survey, Stop> {
        let (mut cursor, mut survey) = (Some(KeyHash(0)), Survey::default());
        while let Some(hash) = cursor {
            cursor =
                self.run(lane, async |it| it.survey_page(hash, true, &mut survey).await).await?;
        }
        for damage in &survey.damage {
            if !matches!(damage, Damage::Record { key: Some(key), .. } if key == DAMAGED_KEY) {
                self.world.fail(format_args!("a check found damage: {damage}"));
            }
        }
        Ok(survey)
    }

    /// Does some work within one deadline, and again in a new session if its own ends.
    pub async fn run<T>(
        self: &Rc<Self>,
        lane: usize,
        mut work: impl AsyncFnMut(&mut LaneWorker) -> Result<T, Stop>,
    ) -> Result<T, Stop> {
        let seat = &self.seats[lane];
        seat.due.set(self.world.due(self.plan.timeout));
        loop {
            let mut worker = match seat.worker.take() {
                Some(worker) => worker,
                None => self.reopen(seat).await.ok_or(Stop::TimedOut)?,
            };
            worker.deadline = Deadline::after(REAL_LIMIT);
            let result = work(&mut worker).await;
            match &result {
                Err(Stop::Disconnected) => continue,
                Err(Stop::Starved(..)) => self.world.fail("a call returned `Starved`"),
                Err(Stop::TimedOut) if self.world.now() < seat.due.get() => {
                    self.world.fail("a call went round in circles without posting anything");
                }
                _ => {}
            }
            seat.worker.replace(Some(worker));
            return result;
        }
    }

    async fn reopen(self: &Rc<Self>, seat: &Seat) -> Option<LaneWorker> {
        let mut pause = 5 * MICROSECOND;
        while self.world.now() < seat.due.get() {
            let current = self.current.borrow().clone();
            let worker = match current.filter(|it| !it.session.has_ended()) {
                Some(connection) => connection.open_worker(Some(seat.due.clone())).await,
                None if self.is_dialling.replace(true) => None,
                None => {
                    let worker = self.dial(seat).await;
                    self.is_dialling.set(false);
                    worker
                }
            };
            if worker.is_some() {
                return worker;
            }
            self.world.executor.sleep(pause).await;
            pause = (2 * pause).min(self.world.plan.lease / 10);
        }
        None
    }

    async fn dial(self: &Rc<Self>, seat: &Seat) -> Option<LaneWorker> {
        let connection = Connection::open(self, seat.due.get()).await?;
        if let Some(mut worker) = connection.open_worker(Some(seat.due.clone())).await
            && worker.load_directory().await.is_ok()
        {
            self.current.replace(Some(connection));
            return Some(worker);
        }
        connection.close(seat.due.get()).await;
        None
    }

    pub async fn tend_idle_lanes(&self, session: &Arc<Session>) {
        for seat in &self.seats {
            let idle = seat.worker.borrow_mut().take_if(|it| Arc::ptr_eq(it.session(), session));
            if let Some(mut worker) = idle {
                worker.tend().await;
                seat.worker.replace(Some(worker));
            }
        }
    }

    pub fn drop_ended_lanes(&self) {
        for seat in &self.seats {
            seat.worker.borrow_mut().take_if(|worker| worker.session().has_ended());
        }
    }

    /// Leaves in good order. No lane may be in a call.
    pub async fn close(&self) {
        self.seats.iter().for_each(|seat| _ = seat.worker.take());
        if let Some(connection) = self.current.take() {
            connection.close(self.world.due(self.plan.timeout)).await;
        }
    }
}

/// A batch in progress. Dropping it puts what is known of it in the history.
struct Record<'a> {
    world: &'a World,
    lane: usize,
    began: i64,
    since: Time,
    calls: &'a [(Key, Request)],
    endings: Vec<Ending>,
    values: Vec<u8>,
    has_returned: bool,
}

impl Drop for Record<'_> {
    fn drop(&mut self) {
        for ((key, request), Ending { outcome, .. }) in self.calls.iter().zip(&mut self.endings) {
            // A read counts only once its call has looked for the fence, and so has returned.
            let has_written =
                matches!(outcome, Outcome::Written(_) | Outcome::Deleted | Outcome::Counted(..));
            if !self.has_returned && !has_written {
                *outcome = Outcome::Failed(Error::MaybeApplied("its process died".into()));
            }
            self.world.trace(format_args!("lane {}: {key} {request:?}: {outcome:?}", self.lane));
        }
        let mut history = self.world.history.borrow_mut();
        let span = (self.since, self.world.now());
        let verdict =
            history.end(self.lane, self.began, span, self.calls, &self.endings, &self.values);
        verdict.unwrap_or_else(|why| self.world.fail(why));
    }
}
