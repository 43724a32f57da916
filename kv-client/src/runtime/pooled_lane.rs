//! A lane for users' calls, as the pool holds it.

use std::sync::Arc;

use fabric::{AnyLane, Deadline};

use super::{
    connection::Connection,
    lane::{ConnectedLane, IdleLanes},
    metering::{Stopwatch, labels},
    meters::Counts,
    pool::Pool,
    threads::block_on,
};
use crate::{
    Call, Error,
    protocol::{
        engine::{Stop, Worker},
        op::{CallResult, OnShortage, Operation, Sink, attempt_calls},
    },
    state::Session,
};

pub type LaneWorker = Worker<ConnectedLane>;
pub type LanePool = Pool<PooledLane>;

#[derive(Debug)]
pub struct PooledLane {
    pub worker: LaneWorker,
    pub operations: Vec<Operation>,
    counts: Arc<Counts>,
}

impl PooledLane {
    pub fn new(
        lane: AnyLane,
        connection: &Arc<Connection>,
        pool: &Arc<LanePool>,
        deadline: Deadline,
    ) -> Self {
        let lane = ConnectedLane::new(lane, connection.clone(), Arc::<LanePool>::downgrade(pool));
        Self {
            worker: Worker::new(connection.session.clone(), lane, deadline),
            operations: Vec::new(),
            counts: connection.meters.add_lane(),
        }
    }

    /// One more lane of a session. It is not yet in the pool.
    pub fn open(
        connection: &Arc<Connection>,
        pool: &Arc<LanePool>,
        deadline: &mut Deadline,
    ) -> Result<Self, Error> {
        loop {
            let resumptions = connection.session.resumptions();
            match connection.router.open_lane(deadline) {
                Ok(lane) => return Ok(Self::new(lane, connection, pool, *deadline)),
                Err(_)
                    if connection.was_suspended_since(resumptions)
                        && connection.wait(
                            |_| {
                                connection.session.resumptions() > resumptions
                                    || connection.session.has_ended()
                            },
                            deadline,
                        ) => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Whether its session goes on.
    pub fn is_live(&self) -> bool {
        !self.worker.session().has_ended()
    }

    /// Carries out a window of calls, and counts them. If any is put off, it returns what is left of the
    /// deadline. After an error some may be pending, and none is counted.
    #[inline(always)]
    pub fn run_and_count(
        &mut self,
        calls: &[Call<'_>],
        results: &mut [CallResult],
        sink: Sink<'_, '_>,
        on_shortage: OnShortage,
        stopwatch: &mut Option<Stopwatch>,
    ) -> Result<Option<Deadline>, Stop> {
        self.worker.lane().on_wire.set(stopwatch.map(|it| it.on_wire));
        let mut note_wire = |worker: &LaneWorker| {
            if let (Some(stopwatch), Some(on_wire)) =
                (stopwatch.as_mut(), worker.lane().on_wire.take())
            {
                stopwatch.on_wire = on_wire;
            }
        };
        let Self { worker, operations, .. } = self;
        let ended = block_on(attempt_calls(worker, operations, calls, results, sink, on_shortage));
        note_wire(&self.worker);
        let has_put_off = match ended {
            Ok(has_put_off) => has_put_off,
            // If no call is left pending, a new session can wait for the next call.
            Err(Stop::Disconnected) if !results.iter().any(|it| it.outcome.is_pending()) => false,
            Err(stop) => return Err(stop),
        };
        let lane = self.worker.lane();
        for (call, result) in calls.iter().zip(&*results) {
            labels(call, lane.transport, result).inspect(|&it| self.counts.add(it));
        }
        if let Some(stopwatch) = *stopwatch {
            stopwatch.stop(calls, results, lane.transport, &lane.connection.meters);
        }
        Ok(has_put_off.then(|| *self.worker.deadline()))
    }
}

impl IdleLanes for LanePool {
    fn tend(&self, session: &Arc<Session>) {
        for mut lane in self.idle() {
            if let Some(lane) = lane.as_mut().filter(|it| Arc::ptr_eq(it.worker.session(), session))
            {
                block_on(lane.worker.tend());
            }
        }
    }
}
