//! Carries out the compare-and-swaps of `tcp` lanes, by whichever agent the [`Handover`] names.

#![cfg_attr(not(all(feature = "rdma", target_os = "linux")), expect(dead_code))]

use std::{
    io,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
};

use layouts::Address;

use crate::{
    Region,
    handover::{Agent, Handover},
    tickets::lock,
};

/// The node's way to its own card.
pub(crate) trait CardAtomics: Send + Sync {
    /// Runs a compare-and-swap on a word of the region, after every store that this thread has
    /// made, and returns the word that was there. Before it returns an error, it calls
    /// [`Atomics::recall_from_card`] and tells the card's keeper.
    fn cas(&self, address: Address, expected: u64, new: u64) -> io::Result<u64>;
}

pub(crate) struct Atomics {
    region: Arc<Region>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    handover: Handover,
    card: Option<Arc<dyn CardAtomics>>,
    /// The card cannot be stopped, so the CPU can never take over.
    is_stuck: bool,
}

impl Atomics {
    pub(crate) fn new(region: Arc<Region>) -> Arc<Self> {
        Arc::new(Self { region, state: Mutex::default(), changed: Condvar::new() })
    }

    /// For the swaps of one batch. It costs nothing until the first.
    pub(crate) fn for_batch(&self) -> BatchAtomics<'_> {
        BatchAtomics { atomics: self, agent: None }
    }

    /// Waits until the card is the agent. It stays so at least until the permit is dropped. None if
    /// it has been recalled meanwhile.
    pub(crate) fn give_to_card(self: &Arc<Self>, card: Arc<dyn CardAtomics>) -> Option<LanePermit> {
        let mut state = lock(&self.state);
        state.handover.change_to(Agent::Card);
        state = self.await_agent(state);
        // Batches wait for the card to be stored, and must also wake if it will not be.
        self.changed.notify_all();
        state.handover.open_lane().then(|| {
            state.card = Some(card);
            LanePermit(self.clone())
        })
    }

    /// Holds new batches back. The CPU takes over once every [`LanePermit`] has been dropped.
    pub(crate) fn recall_from_card(&self) {
        self.change(|state| state.handover.change_to(Agent::Cpu));
    }

    /// Waits until no batch is using the card, and lets go of it.
    pub(crate) fn await_card_idle(&self) {
        let is_busy = |state: &mut State| state.card.is_some() && state.handover.has_batches();
        let mut state = self.wait(lock(&self.state), is_busy);
        let card = state.card.take();
        drop(state);
        drop(card);
    }

    /// After a recall, waits for the last permit, so that two cards never overlap either.
    pub(crate) fn await_cpu(&self) {
        drop(self.await_agent(lock(&self.state)));
    }

    pub(crate) fn is_stuck(&self) -> bool {
        lock(&self.state).is_stuck
    }

    /// Fails every swap from now on.
    pub(crate) fn give_up(&self) {
        lock(&self.state).is_stuck = true;
        self.changed.notify_all();
    }

    pub(crate) fn is_on_card(&self) -> bool {
        lock(&self.state).handover.agent() == Some(Agent::Card)
    }

    /// None unless the card is the agent.
    pub(crate) fn permit_lane(self: &Arc<Self>) -> Option<LanePermit> {
        let is_permitted = lock(&self.state).handover.open_lane();
        is_permitted.then(|| LanePermit(self.clone()))
    }

    fn change(&self, step: impl FnOnce(&mut State)) {
        let mut state = lock(&self.state);
        let was_changing = state.handover.agent().is_none();
        step(&mut state);
        if was_changing || state.handover.agent().is_none() {
            self.changed.notify_all();
        }
    }

    fn wait<'a>(
        &self,
        state: MutexGuard<'a, State>,
        must_wait: impl FnMut(&mut State) -> bool,
    ) -> MutexGuard<'a, State> {
        self.changed.wait_while(state, must_wait).unwrap_or_else(PoisonError::into_inner)
    }

    fn await_agent<'a>(&self, state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        self.wait(state, |it| it.handover.agent().is_none() && !it.is_stuck)
    }

    /// The card, or none for the CPU.
    fn begin_batch(&self) -> io::Result<Option<Arc<dyn CardAtomics>>> {
        // The last batch on the CPU makes the card the agent a moment before its keeper stores it.
        let must_wait = |it: &mut State| {
            !it.is_stuck
                && it.handover.agent().is_none_or(|agent| agent == Agent::Card && it.card.is_none())
        };
        let mut state = self.wait(lock(&self.state), must_wait);
        match if state.is_stuck { None } else { state.handover.begin_batch() } {
            Some(Agent::Cpu) => Ok(None),
            Some(Agent::Card) => Ok(state.card.clone()),
            None => Err(io::Error::other("the card has failed, and cannot be stopped")),
        }
    }
}

/// Keeps the CPU from doing atomics, for as long as a queue pair may.
pub(crate) struct LanePermit(Arc<Atomics>);

impl Drop for LanePermit {
    fn drop(&mut self) {
        self.0.change(|state| state.handover.close_lane());
    }
}

/// One batch's hold on the agent.
pub(crate) struct BatchAtomics<'a> {
    atomics: &'a Atomics,
    agent: Option<Option<Arc<dyn CardAtomics>>>,
}

impl BatchAtomics<'_> {
    /// Returns the word that was there. A fence waits for this call, so once it has returned, even
    /// with an error, the swap has happened or never will.
    pub(crate) fn cas(&mut self, address: Address, expected: u64, new: u64) -> io::Result<u64> {
        let agent = match &self.agent {
            Some(agent) => agent,
            None => self.agent.insert(self.atomics.begin_batch()?),
        };
        let Some(card) = agent else {
            return self.atomics.region.cas(address, expected, new).map_err(io::Error::other);
        };
        card.cas(address, expected, new).or_else(|failure| {
            self.release();
            // The failed swap may have happened. But no word returns to a value that a pinned client
            // has seen (I1, I4), so if the next agent finds the expected word, it had not.
            (self.cas(address, expected, new)? == expected).then_some(expected).ok_or(failure)
        })
    }

    fn release(&mut self) {
        if let Some(card) = self.agent.take() {
            // First, so that the keeper's is the last reference when it sees no batch.
            drop(card);
            self.atomics.change(|state| state.handover.end_batch());
        }
    }
}

impl Drop for BatchAtomics<'_> {
    fn drop(&mut self) {
        self.release();
    }
}

#[cfg(test)]
mod tests {
    use std::{sync::mpsc, thread};

    use super::*;

    /// A card that fails, after or before it has swapped.
    struct Failing {
        atomics: Arc<Atomics>,
        swaps_first: bool,
        alarm: mpsc::Sender<()>,
    }

    impl CardAtomics for Failing {
        fn cas(&self, address: Address, expected: u64, new: u64) -> io::Result<u64> {
            if self.swaps_first {
                self.atomics.region.cas(address, expected, new).unwrap();
            }
            self.atomics.recall_from_card();
            self.alarm.send(()).unwrap();
            Err(io::Error::other("retry counter exceeded"))
        }
    }

    #[test]
    fn a_swap_that_the_card_lost_is_done_once_and_one_that_it_may_have_done_is_in_doubt() {
        for swaps_first in [false, true] {
            let atomics = Atomics::new(Arc::new(Region::private(4096).unwrap()));
            let (alarm, alarms) = mpsc::channel();
            let card = Failing { atomics: atomics.clone(), swaps_first, alarm };
            let permit = atomics.give_to_card(Arc::new(card)).unwrap();
            let result = thread::scope(|scope| {
                let batch = scope.spawn(|| atomics.for_batch().cas(Address(64), 0, 7));
                alarms.recv().unwrap();
                atomics.await_card_idle();
                assert!(!batch.is_finished() && atomics.permit_lane().is_none());
                drop(permit);
                batch.join().unwrap()
            });
            assert_eq!(result.ok(), (!swaps_first).then_some(0));
            assert_eq!(atomics.region.cas(Address(64), 0, 0), Ok(7));
        }
    }
}
