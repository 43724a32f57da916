//! A lane that suspends, and at each pause may stall, time out, break or lose its process.
//!
//! A queue pair also stands for a socket, which can do nothing that a queue pair cannot. The two
//! differ only where the node's card fails, in their [`Path`].

use std::{cell::Cell, mem::take, rc::Rc, time::Duration};

use fabric::{Batch, Deadline, HazardPointers, Lane, LaneError, Verb, hooks::reached};
use kv_client::simulation::{SessionLane, Worker};
use layouts::{SegmentId, control::Access};

use crate::{
    card::Path,
    connection::Connection,
    executor::{MICROSECOND, Process, Signal, Time},
    flight::Flight,
    link::Link,
    plan::Odds,
    world::{Phase, World},
};

/// The deadline of a worker whose virtual one has not passed. Only a loop that never waits can
/// reach it.
pub const REAL_LIMIT: Duration = Duration::from_secs(60);

pub type LaneWorker = Worker<SimulatedLane>;

/// When the call in hand times out. A cleaner has none.
pub type Due = Option<Rc<Cell<Time>>>;

/// The end of a batch that its lane has stopped waiting for.
#[derive(Default)]
struct Landing {
    is_whole: Cell<Option<bool>>,
    /// Whether a suspension ended it, with no CAS in doubt.
    was_refused: Cell<bool>,
    ended: Signal,
}

pub struct SimulatedLane {
    /// The map of the call that last had it, in a cluster.
    pub map: Cell<Option<u64>>,
    connection: Rc<Connection>,
    hazards: Option<(HazardPointers, Rc<()>)>,
    due: Due,
    path: Path,
    flight: Flight,
    landing: Option<Rc<Landing>>,
    is_finished: bool,
}

impl SimulatedLane {
    pub fn new(
        connection: Rc<Connection>,
        hazards: Option<(HazardPointers, Rc<()>)>,
        due: Due,
    ) -> Self {
        let Connection { world, plan, .. } = &*connection;
        let path = match world.plan.card {
            None => Path::Steady,
            Some(_) if plan.only_tcp => Path::Tcp,
            Some(_) => world.card.open_lane().unwrap_or(Path::Tcp),
        };
        let flight = Flight::default();
        Self {
            map: Cell::new(None),
            connection,
            hazards,
            due,
            path,
            flight,
            landing: None,
            is_finished: false,
        }
    }

    fn limit(&self, deadline: &Deadline) -> Time {
        let world = &self.connection.world;
        match &self.due {
            _ if deadline.limit().is_zero() => world.now(),
            Some(due) => due.get(),
            None => world.due(world.plan.cleaner_timeout),
        }
    }

    /// Lets the protocol's own looks at the deadline see that the virtual one has passed.
    fn update(&self, deadline: &mut Deadline) {
        if self.due.as_ref().is_some_and(|due| due.get() <= self.connection.world.now()) {
            *deadline = Deadline::after(Duration::ZERO);
        }
    }

    /// The odds of a stall before and after a batch. The worst time is while its page is cleaned.
    fn stalls(&self, batch: &Batch) -> [Odds; 2] {
        let world = &self.connection.world;
        let is_in_victim = |verb: &Verb| {
            matches!(*verb, Verb::Cas { address, .. }
                if world.geometry.segment_of(address).is_some_and(|it| world.host.is_victim(it)))
        };
        let faults = &world.plan.faults;
        let (before, after) = (faults.stall_before_batch, faults.stall_after_batch);
        match self.due.is_some() && batch.verbs().iter().any(is_in_victim) {
            true => [before.max(faults.stall_before_victim), after.max(faults.stall_after_victim)],
            false => [before, after],
        }
    }

    /// Leaves the rest of the batch to run by itself, after a delay.
    fn let_go(&mut self, delay: Time) -> Rc<Landing> {
        let Connection { world, link, .. } = &*self.connection;
        let landing = Rc::new(Landing::default());
        let rest =
            land(world.clone(), link.clone(), take(&mut self.flight), delay, landing.clone());
        world.executor.spawn(Process::OUTSIDE, rest);
        landing
    }

    /// A request that nobody waits for any more may still arrive, whole or in part.
    fn abandon(&mut self) {
        let world = &self.connection.world;
        if world.rng().bool() {
            self.flight.cut(world);
        }
        self.let_go(world.outage(MICROSECOND, 3 * world.plan.lease));
    }

    fn finish(&mut self, may_have_changed: bool, why: &str) -> LaneError {
        self.is_finished = true;
        if may_have_changed {
            LaneError::Broken(why.into())
        } else {
            LaneError::Refused(why.into())
        }
    }

    async fn run_on_card(&mut self, batch: &mut Batch, limit: Time) -> Result<(), LaneError> {
        let connection = self.connection.clone();
        let Connection { world, link, .. } = &*connection;
        let faults = &world.plan.faults;
        self.flight.launch(0..batch.verbs().len(), world);
        let mut pause = Some(world.travel(2 * MICROSECOND, self.stalls(batch)[0]));
        loop {
            if let Some(time) = pause {
                if world.strikes(faults.breakage) {
                    reached("a queue pair failed");
                    link.loses_close.set(world.rng().bool());
                    self.abandon();
                    return Err(self.finish(batch.changes_region(), "the queue pair failed"));
                }
                if world.now() + time > limit {
                    self.landing = Some(self.let_go(time));
                    connection.pause(limit.saturating_sub(world.now())).await;
                    return Err(LaneError::TimedOut);
                }
                connection.pause(time).await;
            }
            if self.flight.is_broken() {
                return Err(self.finish(batch.changes_region(), "the node's card failed"));
            }
            if self.flight.has_landed() {
                return Ok(());
            }
            if link.is_fenced.get() {
                self.flight = Flight::default();
                return Err(self.finish(batch.changes_region(), "the queue pair is gone"));
            }
            if link.is_suspended.get() {
                return Err(match self.flight.refuse() {
                    true => LaneError::Suspended,
                    false => self.finish(true, "the node's card failed"),
                });
            }
            self.flight.step(link.number(), world);
            pause = match self.flight.has_landed() {
                true => Some(world.delay(2 * MICROSECOND, self.stalls(batch)[1])),
                false => self.flight.pause(world),
            };
        }
    }

    /// The steps of the real `shm` lane, with a pause between any two.
    async fn run_mapped(
        &mut self,
        batch: &mut Batch,
        hazards: &HazardPointers,
    ) -> Result<(), LaneError> {
        let connection = self.connection.clone();
        let Connection { world, link, .. } = &*connection;
        let faults = &world.plan.faults;
        let pause = |stall| connection.pause(world.delay(MICROSECOND, stall));
        let (verbs, changes, mut done) = (batch.verbs(), batch.changes_region(), 0);
        pause(self.stalls(batch)[0]).await;
        while done < verbs.len() {
            let mut end = verbs.len();
            if changes {
                end = done + hazards.publish(&verbs[done..]);
                pause(faults.stall_within_batch).await;
                if hazards.is_revoked() {
                    break;
                }
            }
            self.flight.launch(done..end, world);
            while !self.flight.has_landed() {
                if let Some(time) = self.flight.pause(world) {
                    connection.pause(time).await;
                }
                self.flight.step(link.number(), world);
            }
            done = end;
        }
        if changes {
            pause(faults.stall_within_batch).await;
            hazards.clear();
        }
        pause(faults.stall_within_batch).await;
        if hazards.is_suspended() {
            self.flight.refuse();
            return Err(LaneError::Suspended);
        } else if hazards.is_revoked() {
            return Err(self.finish(changes && done > 0, "the node has fenced this client"));
        }
        pause(self.stalls(batch)[1]).await;
        Ok(())
    }
}

async fn land(world: Rc<World>, link: Rc<Link>, mut flight: Flight, delay: Time, end: Rc<Landing>) {
    world.executor.sleep(delay).await;
    while !flight.has_landed() && !link.is_fenced.get() {
        if link.is_suspended.get() {
            end.was_refused.set(flight.refuse());
            end.is_whole.set(Some(false));
            return world.executor.notify(&end.ended);
        }
        reached("a request ran late");
        flight.step(link.number(), &world);
        if let Some(time) = flight.pause(&world) {
            world.executor.sleep(time).await;
        }
    }
    let is_lost = world.strikes(world.plan.faults.breakage);
    end.is_whole.set(Some(flight.has_landed() && !flight.is_broken() && !is_lost));
    world.executor.notify(&end.ended);
}

impl Lane for SimulatedLane {
    fn mapping(&self) -> Option<&HazardPointers> {
        self.hazards
            .as_ref()
            .filter(|it| !self.connection.plan.as_card && !it.0.region().flushes())
            .map(|(hazards, _)| hazards)
    }

    /// It copies nothing directly, but such values then take the same steps.
    fn has_registered_memory(&self) -> bool {
        self.hazards.is_none() && self.connection.plan.cache_bytes == 1024
    }

    fn is_registered(&self, _: &[u8]) -> bool {
        true
    }

    async fn pause(&self) {
        let world = &self.connection.world;
        self.connection.pause(world.delay(MICROSECOND, world.plan.faults.stall_after_batch)).await;
    }

    async fn run(&mut self, batch: &mut Batch, deadline: &mut Deadline) -> Result<(), LaneError> {
        if self.is_finished {
            return Err(self.finish(false, "the lane has ended"));
        }
        assert!(self.landing.is_none(), "a batch was posted before the last had settled");
        let only_reads = !batch.changes_region() && batch.touches().is_empty();
        assert!(
            only_reads || self.connection.plan.access == Access::Write,
            "a reader posted a change"
        );
        let has_marks = batch.verbs().iter().any(|it| matches!(it, Verb::Mark { .. }));
        assert!(!has_marks || self.connection.world.geometry.has_marks(), "format 1 got a mark");
        for touch in batch.touches() {
            let (world, log) = (
                &self.connection.world,
                self.connection.world.geometry.segment_start(SegmentId(0)),
            );
            assert!(
                world.plan.shape.evicts && touch.address < log,
                "{touch:?} is no reference byte"
            );
            world.region.touch(touch.address, touch.byte);
        }
        self.flight.load(batch, self.path.clone(), self.map.get());
        let result = match self.hazards.as_ref().map(|(hazards, _)| hazards.clone()) {
            Some(hazards) => self.run_mapped(batch, &hazards).await,
            None => self.run_on_card(batch, self.limit(deadline)).await,
        };
        match result {
            Ok(()) | Err(LaneError::Suspended) => self.flight.unload(batch),
            Err(_) => batch.parts().1.fill(0xa5),
        }
        self.update(deadline);
        result
    }

    async fn settle(&mut self, deadline: &mut Deadline) -> Result<(), LaneError> {
        let Some(landing) = &self.landing else { return Ok(()) };
        let (executor, has_ended) =
            (&self.connection.world.executor, || landing.is_whole.get().is_some());
        executor.wait_for(&landing.ended, self.limit(deadline), has_ended).await;
        self.update(deadline);
        if landing.was_refused.get() {
            reached("a late batch was refused");
            self.landing = None;
            return Err(LaneError::Suspended);
        } else if !landing.is_whole.get().ok_or(LaneError::TimedOut)? {
            return Err(self.finish(true, "the queue pair failed"));
        }
        self.landing = None;
        Ok(())
    }
}

impl SessionLane for SimulatedLane {
    fn send_messages(&self) {
        self.connection.send_messages();
    }

    /// Each lane follows the card in its own time, so a session has lanes of both kinds. Once the
    /// faults have stopped, every client has heard of the card's last failure.
    fn follow_transport(&mut self, _: &mut Deadline) -> bool {
        let Connection { world, plan, link, .. } = &*self.connection;
        if matches!(&self.path, Path::Rdma(it) if it.is_destroyed.get())
            && (world.phase() > Phase::Storm || world.rng().bool())
        {
            self.path = Path::Tcp;
        }
        if matches!(self.path, Path::Tcp)
            && !plan.only_tcp
            && !link.is_void.get()
            && world.rng().bool()
            && let Some(path) = world.card.open_lane()
        {
            reached("a lane went back to the card");
            self.path = path;
        }
        true
    }

    /// It is only a hint, so any answer must be safe.
    fn is_slow(&self, _: &mut Deadline) -> bool {
        self.connection.world.rng().bool()
    }

    async fn tend_other_lanes(&mut self, deadline: &mut Deadline) -> bool {
        let Connection { world, client, session, .. } = &*self.connection;
        if let Some(client) = client.upgrade() {
            Box::pin(client.tend_idle_lanes(session)).await;
        }
        let in_time = world.now() < self.limit(deadline);
        self.connection.pause(world.plan.lease / 64).await;
        self.update(deadline);
        in_time
    }

    async fn wait_until(
        &mut self,
        is_ready: impl FnMut() -> bool,
        deadline: &mut Deadline,
    ) -> bool {
        let Connection { world, changed, .. } = &*self.connection;
        let in_time = world.executor.wait_for(changed, self.limit(deadline), is_ready).await;
        // A thread that is woken need not be the next to run.
        let stall = world.plan.faults.stall_before_batch;
        self.connection.pause(world.delay(MICROSECOND, stall)).await;
        self.update(deadline);
        in_time
    }
}

impl Drop for SimulatedLane {
    fn drop(&mut self) {
        if self.hazards.is_none() && !self.flight.has_landed() {
            self.abandon();
        }
    }
}
