//! The loop that steps a window of state machines together, with one batch and one doorbell a round.
//!
//! The hazard is an address that outlives its pin (I4). A machine that must wait for memory ends the
//! pinned section for the whole window, and after that any address may be reused. So before a section
//! ends, every unfinished machine forgets what it has looked up, and gives up what it has allocated.

#![expect(clippy::manual_async_fn, reason = "`inline` on an async fn does not reach its body")]

use fabric::{
    Batch, Cost,
    hooks::{Mistake, planted, reached},
};
use layouts::control::Contents;

use super::{
    lane::SessionLane,
    mask::indices,
    pinned::Pinned,
    stop::{Abort, FailedBatch, Shortage, Stop},
    worker::Worker,
};
use crate::{Error, state::Context};

/// A lane that never waits has the clock read once in this many rounds.
const ROUNDS_PER_CLOCK_READ: u32 = 32;

/// What a machine did when asked to post.
#[derive(Clone, Copy, Debug)]
pub enum Posted<O> {
    Verbs,
    /// Another machine must finish first.
    Nothing,
    Finished,
    Starved(Shortage),
    /// It needs [`Machines::overcome`], and so the lane to itself.
    Blocked(O),
}

/// What came of [`Machines::overcome`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overcome {
    /// These machines have finished, and the others have more to post.
    Finished(u64),
    /// A page has been replaced, so every machine looks its key up again.
    RestartAll,
    /// The section must end, and the machine needs [`Machines::wait`].
    Paused,
}

/// Up to [`WINDOW`](super::WINDOW) state machines, each named by its index.
pub trait Machines {
    /// What a machine cannot get past within a shared batch.
    type Obstacle: Copy;

    /// Readies the machines at the start of the first section. Returns those that are to run.
    fn begin(&mut self, section: &mut Pinned<impl SessionLane>) -> impl Future<Output = u64>;

    /// Adds a machine's next verbs to the batch.
    fn post(&mut self, index: usize, batch: &mut Batch, cx: &mut Context)
    -> Posted<Self::Obstacle>;

    /// Takes the results of its verbs. Says whether it has finished.
    fn absorb(&mut self, index: usize, batch: &Batch, cx: &mut Context) -> bool;

    /// Whether the CAS that it posted last has found the word that it expected. After a suspension,
    /// only such a machine gets its results.
    fn has_swapped(&mut self, index: usize, batch: &Batch) -> bool;

    /// Gets it past an obstacle, and any others that have met the same. No other machine has verbs in flight.
    async fn overcome(
        &mut self,
        index: usize,
        obstacle: Self::Obstacle,
        section: &mut Pinned<impl SessionLane>,
    ) -> Result<Overcome, Abort>;

    /// Gets what a machine that paused needs from the node.
    async fn wait(&mut self, _index: usize, _: &mut Worker<impl SessionLane>) -> Result<(), Stop> {
        Ok(())
    }

    /// Has it forget what it has looked up.
    fn restart(&mut self, index: usize);

    /// Has it give up a record that it has written and that no slot names. Once the section ends, the
    /// record's segment may be returned and cleaned, and a later CAS would name reused memory.
    fn discard_record(&mut self, index: usize, cx: &mut Context);

    /// Tells it of verbs that were posted for it beyond its own.
    fn charge(&mut self, _index: usize, _cost: Cost) {}

    /// Ends it.
    fn fail(&mut self, index: usize, error: Error, cx: &mut Context);

    /// Tells it that its last verbs may or may not have run.
    fn lose_track(&mut self, index: usize, cx: &mut Context);
}

/// Runs some machines to their end, in as many pinned sections as their waits need.
#[inline(always)]
pub fn run_window(
    worker: &mut Worker<impl SessionLane>,
    machines: &mut impl Machines,
) -> impl Future<Output = Result<(), Stop>> {
    #[inline(always)]
    async move {
        let section = worker.begin_section().await?;
        let paused = match machines.begin(section).await {
            0 => Ok(None),
            active => Window::new(active).run(section, machines).await,
        };
        worker.end_section();
        match paused? {
            None => Ok(()),
            Some(pause) => Box::pin(pause.resume(worker, machines)).await,
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct Window {
    /// The machines that have not finished.
    active: u64,
    rounds: u32,
    /// For each kind of contents, the least that the node has refused. It is not asked again.
    refused_bytes: [u32; Contents::ALL.len()],
}

/// Why a machine could not post.
#[derive(Clone, Copy, Debug)]
enum Blocker<O> {
    Obstacle(O),
    Shortage(Shortage),
}

/// A machine that could not post, by its index.
type Held<M> = (usize, Blocker<<M as Machines>::Obstacle>);

/// A window whose section has ended because it must wait.
#[derive(Debug)]
struct Pause {
    window: Window,
    awaited: Awaited,
}

#[derive(Clone, Copy, Debug)]
enum Awaited {
    /// For the machine with this index.
    Memory(usize, Shortage),
    /// The machine waits by itself.
    Machine(usize),
    /// Of the session, which the next section waits for anyway.
    Resumption,
}

impl Window {
    #[inline(always)]
    fn new(active: u64) -> Self {
        Self { active, rounds: 0, refused_bytes: [u32::MAX; _] }
    }

    /// Steps the machines until all have finished, or one must wait.
    #[inline]
    async fn run<M: Machines>(
        mut self,
        section: &mut Pinned<impl SessionLane>,
        machines: &mut M,
    ) -> Result<Option<Box<Pause>>, Stop> {
        let result = loop {
            if self.active == 0 {
                return Ok(None);
            }
            let reads_clock = self.rounds != 0 && self.rounds.is_multiple_of(ROUNDS_PER_CLOCK_READ);
            if reads_clock && section.deadline.remaining().is_none() {
                break Err(Stop::TimedOut);
            }
            self.rounds += 1;
            let (posted, blocked) = self.post_all(section, machines);
            if posted != 0 {
                match section.round_trip().await {
                    Ok(extra_round_trips) => {
                        self.absorb_all(posted, extra_round_trips, section, machines)
                    }
                    Err(FailedBatch { stop: Stop::Suspended, .. }) => {
                        self.salvage(posted, section, machines);
                        break Err(Stop::Suspended);
                    }
                    Err(failure) => {
                        for index in indices(posted).filter(|_| failure.may_have_run) {
                            machines.lose_track(index, &mut section.cx);
                        }
                        break Err(failure.stop);
                    }
                }
            } else if let Some((index, holdup)) = blocked {
                match Box::pin(self.unblock(index, holdup, section, machines)).await {
                    Ok(None) => {}
                    end_of_section => break end_of_section,
                }
            }
        };
        for index in indices(self.active) {
            machines.restart(index);
            machines.discard_record(index, &mut section.cx);
        }
        match result {
            Err(Stop::Suspended) if self.active == 0 => Ok(None),
            Err(Stop::Suspended) => Ok(Some(self.pause(Awaited::Resumption))),
            result => result,
        }
    }

    /// Gives their results to the machines whose CAS had won when the node refused the rest of the
    /// batch. To start over, such a write would take effect twice.
    #[cold]
    fn salvage(
        &mut self,
        posted: u64,
        section: &mut Pinned<impl SessionLane>,
        machines: &mut impl Machines,
    ) {
        for index in indices(posted).filter(|_| !planted(Mistake::RepeatAfterSuspension)) {
            if machines.has_swapped(index, &section.batch) {
                reached("a CAS had won before its batch was refused");
                self.absorb_all(1 << index, 0, section, machines);
            }
        }
    }

    fn pause(&self, awaited: Awaited) -> Box<Pause> {
        Box::new(Pause { window: *self, awaited })
    }

    /// Fills the batch. Returns the machines that posted, and the first that is starved or blocked.
    #[inline]
    fn post_all<M: Machines>(
        &mut self,
        section: &mut Pinned<impl SessionLane>,
        machines: &mut M,
    ) -> (u64, Option<Held<M>>) {
        let Pinned { batch, cx, .. } = section;
        batch.clear();
        let (mut posted, mut blocked) = (0, None);
        for index in indices(self.active) {
            match machines.post(index, batch, cx) {
                Posted::Verbs => posted |= 1 << index,
                Posted::Nothing => {}
                Posted::Finished => self.active &= !(1 << index),
                Posted::Blocked(obstacle) => {
                    _ = blocked.get_or_insert((index, Blocker::Obstacle(obstacle)))
                }
                Posted::Starved(shortage) => {
                    blocked.get_or_insert((index, Blocker::Shortage(shortage)));
                    // The wait will restart the later machines, whose records may be as long as
                    // this one. Reading those now would be wasted.
                    if shortage.bytes > cx.geometry.plain_bytes() {
                        break;
                    }
                }
            }
            if batch.is_full() {
                break;
            }
        }
        (posted, blocked)
    }

    #[inline(always)]
    fn absorb_all(
        &mut self,
        posted: u64,
        extra_round_trips: u64,
        section: &mut Pinned<impl SessionLane>,
        machines: &mut impl Machines,
    ) {
        if extra_round_trips != 0 {
            indices(posted).for_each(|it| machines.charge(it, Cost::new(extra_round_trips, 0, 0)));
        }
        for index in indices(posted) {
            if machines.absorb(index, &section.batch, &mut section.cx) {
                self.active &= !(1 << index);
            }
        }
    }

    /// Gets one machine past its obstacle or fails it, or else says what it must wait for.
    async fn unblock<M: Machines>(
        &mut self,
        machine: usize,
        holdup: Blocker<M::Obstacle>,
        section: &mut Pinned<impl SessionLane>,
        machines: &mut M,
    ) -> Result<Option<Box<Pause>>, Stop> {
        let cost_before = section.slow_cost();
        let result = match holdup {
            Blocker::Obstacle(obstacle) => machines.overcome(machine, obstacle, section).await,
            Blocker::Shortage(shortage) => Err(shortage.into()),
        };
        machines.charge(machine, section.slow_cost() - cost_before);
        match result {
            Ok(Overcome::Finished(all)) => self.active &= !all,
            Ok(Overcome::RestartAll) => indices(self.active).for_each(|it| machines.restart(it)),
            Ok(Overcome::Paused) => return Ok(Some(self.pause(Awaited::Machine(machine)))),
            Err(Abort::Starved(it)) if it.bytes < self.refused_bytes[it.contents as usize] => {
                return Ok(Some(self.pause(Awaited::Memory(machine, it))));
            }
            Err(Abort::Starved(_)) => {
                self.fail(machine, Error::Full.into(), &mut section.cx, machines)?
            }
            Err(Abort::Stop(stop)) => self.fail(machine, stop, &mut section.cx, machines)?,
        }
        Ok(None)
    }

    /// A failure of one machine ends that machine. Any other stop ends the window.
    fn fail(
        &mut self,
        machine: usize,
        stop: Stop,
        cx: &mut Context,
        machines: &mut impl Machines,
    ) -> Result<(), Stop> {
        let Stop::Failed(error) = stop else { return Err(stop) };
        machines.fail(machine, error, cx);
        self.active &= !(1 << machine);
        Ok(())
    }
}

impl Pause {
    /// Waits with no pin, and runs the window on in a new section, until it has finished.
    async fn resume(
        mut self: Box<Self>,
        worker: &mut Worker<impl SessionLane>,
        machines: &mut impl Machines,
    ) -> Result<(), Stop> {
        loop {
            let Self { mut window, awaited } = *self;
            let failure = match awaited {
                Awaited::Memory(machine, shortage) => {
                    let waited = worker.await_memory(shortage).await;
                    if let Err(Stop::Failed(Error::Full)) = waited {
                        window.refused_bytes[shortage.contents as usize] = shortage.bytes;
                    }
                    waited.err().map(|stop| (machine, stop))
                }
                Awaited::Machine(machine) => {
                    machines.wait(machine, worker).await.err().map(|stop| (machine, stop))
                }
                Awaited::Resumption => None,
            };
            let paused = worker.pinned(async |section| {
                if let Some((machine, stop)) = failure.clone() {
                    window.fail(machine, stop, &mut section.cx, machines)?;
                }
                window.run(section, machines).await
            });
            let Some(next) = paused.await? else { return Ok(()) };
            self = next;
        }
    }
}
