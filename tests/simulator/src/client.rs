//! A client process: its lanes, reconnection, and the calls that it records in the history.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    sync::Arc,
};

use fabric::Deadline;
use kv_client::{
    Call, Damage, Error,
    simulation::{self, Audit, CallResult, Hurry, OnShortage, Outcome, Session, Sink, Stop},
};
use layouts::index::KeyHash;

use crate::{
    audit::DAMAGED_KEY,
    calls::{self, Reactor, SEATS, Store},
    connection::Connection,
    executor::{MICROSECOND, Process, Time},
    history::{Caller, Key},
    lane::{LaneWorker, REAL_LIMIT},
    model::Request,
    plan::{ClientPlan, MOST_LANES},
    record,
    world::{Stage, World},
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
    /// The map for its next session, if the node is one of a cluster.
    pub map: Cell<Option<u64>>,
    seats: Vec<Seat>,
    current: RefCell<Option<Rc<Connection>>>,
    is_dialling: Cell<bool>,
    reactor: Reactor,
}

impl Client {
    pub fn new(world: &Rc<World>, place: usize, plan: ClientPlan, process: Process) -> Rc<Self> {
        Self::under(None, world, place, plan, process)
    }

    pub fn under(
        map: Option<u64>,
        world: &Rc<World>,
        place: usize,
        plan: ClientPlan,
        process: Process,
    ) -> Rc<Self> {
        world.host.neighbours.borrow_mut().extend(plan.is_mapped.then_some(process));
        Rc::new(Self {
            world: world.clone(),
            plan,
            process,
            place,
            map: map.into(),
            seats: (0..SEATS).map(|_| Seat::default()).collect(),
            current: RefCell::new(None),
            is_dialling: Cell::new(false),
            reactor: Reactor::default(),
        })
    }

    /// Carries out a batch, and records it even if the process dies meanwhile.
    pub async fn run_calls(self: &Rc<Self>, lane: usize, calls: &[(Key, Request)]) -> Vec<Outcome> {
        calls::run_batch(self, lane, calls).await
    }

    /// Scans the store, and records which keys came.
    pub async fn scan(self: &Rc<Self>, lane: usize, prefix: &[u8]) -> Result<(), Stop> {
        record::scan(&self.world, prefix, async |found| {
            let mut cursor = Some(KeyHash(0));
            while let Some(hash) = cursor {
                cursor = self
                    .run(lane, async |it| simulation::scan_page(it, hash, prefix, found).await)
                    .await?;
            }
            Ok(())
        })
        .await
    }

    /// Checks every page. Any damage but the injected fails the run.
    pub async fn audit(self: &Rc<Self>, lane: usize) -> Result<Audit, Stop> {
        let (mut cursor, mut audit) = (Some(KeyHash(0)), Audit::default());
        while let Some(hash) = cursor {
            cursor = self
                .run(lane, async |it| {
                    simulation::audit_page(it, hash, simulation::Depth::Check, &mut audit).await
                })
                .await?;
        }
        for damage in &audit.damage {
            if !matches!(damage, Damage::Record { key: Some(key), .. } if key == DAMAGED_KEY) {
                self.world.fail(format_args!("a check found damage: {damage}"));
            }
        }
        Ok(audit)
    }

    /// Does some work within one deadline, and again in a new session if its own ends.
    pub async fn run<T>(
        self: &Rc<Self>,
        lane: usize,
        work: impl AsyncFnMut(&mut LaneWorker) -> Result<T, Stop>,
    ) -> Result<T, Stop> {
        self.run_until((lane, self.world.due(self.plan.timeout)), work).await
    }

    async fn run_until<T>(
        self: &Rc<Self>,
        (lane, due): (usize, Time),
        mut work: impl AsyncFnMut(&mut LaneWorker) -> Result<T, Stop>,
    ) -> Result<T, Stop> {
        let seat = &self.seats[lane];
        seat.due.set(due);
        loop {
            let mut worker = match seat.worker.take() {
                Some(worker) => worker,
                None => self.reopen(seat).await.ok_or(Stop::TimedOut)?,
            };
            *worker.deadline() = Deadline::after(REAL_LIMIT);
            let result = work(&mut worker).await;
            match &result {
                Err(Stop::Disconnected) => continue,
                Err(Stop::Suspended) => self.world.fail("a call ended with its suspension"),
                Err(Stop::TimedOut | Stop::NoMemoryInTime | Stop::BehindOtherLane)
                    if self.world.now() < seat.due.get() =>
                {
                    self.world.fail("a call circled for a minute and posted nothing, or this process was stopped");
                }
                _ => {}
            }
            seat.worker.replace(Some(worker));
            return result;
        }
    }

    /// Does some work once, if it has a lane or gets one within a part of the lease.
    pub async fn attempt<T>(
        self: &Rc<Self>,
        lane: usize,
        due: Time,
        work: impl AsyncFnOnce(&mut LaneWorker) -> Result<T, Stop>,
    ) -> Result<T, Stop> {
        let seat = &self.seats[lane];
        seat.due.set(due.min(self.world.now() + self.world.plan.lease / 4));
        let mut worker = match seat.worker.take().filter(|it| !it.session().has_ended()) {
            Some(worker) => worker,
            None => self.reopen(seat).await.ok_or(Stop::TimedOut)?,
        };
        seat.due.set(due);
        *worker.deadline() = Deadline::after(REAL_LIMIT);
        let result = work(&mut worker).await;
        seat.worker.replace(Some(worker).filter(|it| !it.session().has_ended()));
        result
    }

    /// Ends its session at once.
    pub fn abort(&self) {
        self.current.borrow().as_ref().inspect(|it| it.abort("its node has left the cluster"));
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
        let earlier = self.current.borrow().as_ref().map(|it| it.link.clone());
        let connection = Connection::open(self, earlier, seat.due.get()).await?;
        if let Some(mut worker) = connection.open_worker(Some(seat.due.clone())).await
            && simulation::load_directory(&mut worker).await.is_ok()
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

impl Store for Client {
    fn stage(&self) -> &Stage {
        &self.world
    }

    fn plan(&self) -> &ClientPlan {
        &self.plan
    }

    fn caller(&self, lane: usize) -> Caller {
        Caller { process: self.process, lane: self.place * MOST_LANES + lane }
    }

    fn reactor(&self) -> &Reactor {
        &self.reactor
    }

    async fn run_window(
        self: &Rc<Self>,
        place: (usize, Time),
        calls: &[Call<'_>],
        results: &mut [CallResult],
        values: &mut Vec<u8>,
        hurry: Option<Hurry<'_>>,
    ) -> Result<(), Error> {
        let on_shortage = hurry.map_or(OnShortage::Wait, |it| it.on_shortage(0));
        let work = async |it: &mut LaneWorker| {
            let (operations, sink) = (&mut Vec::new(), Sink::new(values));
            simulation::attempt_calls(it, operations, calls, results, sink, on_shortage).await
        };
        match self.run_until(place, work).await {
            Err(Stop::Failed(error)) => Err(error),
            _ => Ok(()),
        }
    }
}
