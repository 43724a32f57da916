//! The loop that steps a window of state machines together, one batch a round.

use fabric::{Batch, Cost};
use layouts::{control::Contents, index::Leaf};

use super::{Conduit, Stop, Worker, rebuild::Cause};
use crate::{Error, state::Context};

/// The most calls that a lane has in flight.
pub const WINDOW: usize = u64::BITS as usize;
/// A lane that never waits has the clock read once in this many rounds.
const ROUNDS_PER_CLOCK_READ: u32 = 32;

/// What a machine did when asked to post.
#[derive(Clone, Copy, Debug)]
pub enum Posted {
    Verbs,
    /// Another machine must finish first.
    Nothing,
    Finished,
    Blocked(Obstacle),
}

/// What a machine cannot get past by itself.
#[derive(Clone, Copy, Debug)]
pub enum Obstacle {
    Page(Leaf, Cause),
    Memory(Contents, u32),
    /// The bytes of a bulk value are to be moved.
    Bulk,
}

/// How far a machine got with a bulk value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Carried {
    /// It has more to post.
    Across,
    Finished,
    /// The call must end before it can go on.
    Paused,
}

/// Up to [`WINDOW`] state machines.
pub trait Machines {
    /// Adds a machine's next verbs to the batch.
    fn post(&mut self, index: usize, batch: &mut Batch, cx: &mut Context) -> Posted;

    /// Takes the results of its verbs. Says whether it has finished.
    fn absorb(&mut self, index: usize, batch: &Batch, cx: &mut Context) -> bool;

    /// Has it start over. When the call ends, it must also give up the memory that it was given.
    fn restart(&mut self, index: usize, call_ends: bool, cx: &mut Context);

    /// In a call, with nothing in flight: moves the bulk value that a machine is blocked on.
    async fn carry<C: Conduit>(&mut self, _: usize, _: &mut Worker<C>) -> Result<Carried, Stop> {
        Ok(Carried::Across)
    }

    /// Between calls: gets what a machine that paused needs.
    async fn rest<C: Conduit>(&mut self, _: usize, _: &mut Worker<C>) -> Result<(), Stop> {
        Ok(())
    }

    /// Says what was spent on getting it past an obstacle.
    fn charge(&mut self, _index: usize, _cost: Cost) {}

    /// Ends it.
    fn fail(&mut self, index: usize, error: Error, cx: &mut Context);

    /// Says that its verbs may or may not have run.
    fn lose_track(&mut self, index: usize, cx: &mut Context);
}

/// The indices of a mask's bits, lowest first.
#[inline]
pub fn members(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let index = (mask != 0).then(|| mask.trailing_zeros() as usize)?;
        mask &= mask - 1;
        Some(index)
    })
}

/// What the node has refused during one window, so that it is not asked again.
type Refusals = [u32; Contents::ALL.len()];

impl<C: Conduit> Worker<C> {
    /// In a call: runs the machines in `active` to their end, and ends the call.
    #[inline]
    pub(super) async fn run_window(
        &mut self,
        machines: &mut impl Machines,
        mut active: u64,
    ) -> Result<(), Stop> {
        let (mut rounds, mut refusals) = (0, [u32::MAX; _]);
        let result = loop {
            let (posted, blocked) = self.post_all(machines, &mut active);
            let step = if posted != 0 {
                let step = self.round().await;
                if self.was_split {
                    let more = Cost::TRIP;
                    members(posted).for_each(|index| machines.charge(index, more));
                }
                for index in members(posted) {
                    match step {
                        Ok(()) if machines.absorb(index, &self.batch, &mut self.cx) => {
                            active &= !(1 << index);
                        }
                        Err(_) if !self.was_refused => machines.lose_track(index, &mut self.cx),
                        _ => {}
                    }
                }
                step
            } else if let Some(blocked) = blocked {
                Box::pin(self.overcome(blocked, machines, &mut active, &mut refusals)).await
            } else {
                Ok(())
            };
            rounds += 1;
            if step.is_err() || active == 0 {
                break step;
            }
            if rounds % ROUNDS_PER_CLOCK_READ == 0 && self.deadline.remaining().is_none() {
                break Err(Stop::TimedOut);
            }
        };
        members(active).for_each(|index| machines.restart(index, true, &mut self.cx));
        self.end();
        result
    }

    /// Returns the machines that posted, and the first that is blocked.
    #[inline]
    fn post_all(
        &mut self,
        machines: &mut impl Machines,
        active: &mut u64,
    ) -> (u64, Option<(usize, Obstacle)>) {
        self.batch.clear();
        let (mut posted, mut blocked) = (0, None);
        for index in members(*active) {
            match machines.post(index, &mut self.batch, &mut self.cx) {
                Posted::Verbs => posted |= 1 << index,
                Posted::Nothing => {}
                Posted::Finished => *active &= !(1 << index),
                Posted::Blocked(obstacle) => {
                    blocked.get_or_insert((index, obstacle));
                    // A wait starts the rest over, and they may be reading records as large.
                    if matches!(obstacle, Obstacle::Memory(_, it) if it > self.cx.geometry.plain_bytes())
                    {
                        break;
                    }
                }
            }
            if self.batch.is_full() {
                break;
            }
        }
        (posted, blocked)
    }

    /// With nothing in flight: rebuilds a page, moves a bulk value or waits for memory, or fails
    /// the machine that needs it.
    async fn overcome(
        &mut self,
        (blocked, obstacle): (usize, Obstacle),
        machines: &mut impl Machines,
        active: &mut u64,
        refusals: &mut Refusals,
    ) -> Result<(), Stop> {
        let before = self.slow_cost;
        let result = match obstacle {
            Obstacle::Page(leaf, cause) => self.rebuild(leaf, cause).await.map(|_| None),
            Obstacle::Memory(contents, bytes) => Err(Stop::Starved(contents, bytes)),
            Obstacle::Bulk => machines.carry(blocked, self).await.map(Some),
        };
        machines.charge(blocked, self.slow_cost - before);
        let result = match result {
            Ok(None) => {
                members(*active).for_each(|it| machines.restart(it, false, &mut self.cx));
                Ok(())
            }
            Ok(Some(carried @ (Carried::Across | Carried::Finished))) => {
                *active &= !(u64::from(carried == Carried::Finished) << blocked);
                Ok(())
            }
            Err(Stop::Starved(contents, bytes)) if bytes >= refusals[contents as usize] => {
                Err(Error::Full.into())
            }
            wait @ (Ok(Some(Carried::Paused)) | Err(Stop::Starved(..))) => {
                members(*active).for_each(|it| machines.restart(it, true, &mut self.cx));
                self.end();
                let result = match wait {
                    Err(Stop::Starved(contents, bytes)) => {
                        let result = self.await_memory(contents, bytes).await;
                        if result == Err(Error::Full.into()) {
                            refusals[contents as usize] = bytes;
                        }
                        result
                    }
                    _ => machines.rest(blocked, self).await,
                };
                self.begin().await?;
                result
            }
            Err(stop) => Err(stop),
        };
        let Err(Stop::Failed(error)) = result else { return result };
        machines.fail(blocked, error, &mut self.cx);
        *active &= !(1 << blocked);
        Ok(())
    }
}
