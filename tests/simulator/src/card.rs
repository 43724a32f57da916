//! A node's card that fails and comes back, and the shipped handover of its atomics (I6).
//!
//! The card's CAS is a load and a later store, and one that fails may store the old word back. The
//! card puts its own CASes on a word in order, but a CAS of the CPU between the two halves is lost.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
};

use fabric::{
    OutOfRange,
    handover::{Agent, Handover},
    hooks::reached,
};
use fastrand::Rng;
use layouts::Address;

use crate::{
    executor::{MICROSECOND, Process, Time},
    plan::{Odds, pick},
    world::{Phase, World},
};

/// What a seed chooses for a card that fails.
#[derive(Clone, Copy, Debug)]
pub struct CardPlan {
    /// The longest time for which it works, and for which it stays down.
    pub uptime: Time,
    pub downtime: Time,
    /// The longest that destroying a queue pair takes, stalls apart.
    pub destruction: Time,
    /// The longest time between a CAS's load and its store, stalls apart.
    pub swap: Time,
    /// Whether a CAS that fails stores the word that it found.
    pub writes_back: bool,
}

impl CardPlan {
    pub fn new(rng: &mut Rng) -> Self {
        let mut time = |choices: &[Time]| pick(rng, choices) * MICROSECOND;
        Self {
            uptime: time(&[50, 200, 1000]),
            downtime: time(&[10, 50, 400]),
            destruction: time(&[5, 50, 200]),
            swap: time(&[1, 10, 40]),
            writes_back: rng.bool(),
        }
    }
}

/// The node's end of an `rdma` lane, or the loop by which the card swaps for `tcp` lanes. It goes on
/// working after the card has failed, until it is destroyed.
#[derive(Debug, Default)]
pub struct QueuePair {
    pub is_destroyed: Cell<bool>,
}

/// How a lane's verbs reach the region.
#[derive(Clone, Debug, Default)]
pub enum Path {
    /// With CASes that are atomic against all others, as where the agent never changes.
    #[default]
    Steady,
    Rdma(Rc<QueuePair>),
    Tcp,
}

/// The second half of a CAS.
#[derive(Debug)]
struct Store {
    address: Address,
    word: u64,
    client: u64,
    queue_pair: Rc<QueuePair>,
}

#[derive(Debug, Default)]
pub struct Card {
    handover: RefCell<Handover>,
    lanes: RefCell<Vec<Rc<QueuePair>>>,
    loopback: RefCell<Rc<QueuePair>>,
    stores: RefCell<Vec<Store>>,
}

/// A `tcp` batch's use of one agent.
#[derive(Debug)]
pub struct TcpBatch {
    card: Rc<Card>,
    /// None if the agent is the CPU.
    pub loopback: Option<Rc<QueuePair>>,
}

impl Drop for TcpBatch {
    fn drop(&mut self) {
        self.card.handover.borrow_mut().end_batch();
    }
}

impl Card {
    pub fn open_lane(&self) -> Option<Path> {
        self.handover.borrow_mut().open_lane().then(|| {
            let lane = Rc::<QueuePair>::default();
            self.lanes.borrow_mut().push(lane.clone());
            Path::Rdma(lane)
        })
    }

    /// None while the agent changes.
    pub fn begin_batch(self: &Rc<Self>) -> Option<TcpBatch> {
        let agent = self.handover.borrow_mut().begin_batch()?;
        let loopback = (agent == Agent::Card).then(|| self.loopback.borrow().clone());
        Some(TcpBatch { card: self.clone(), loopback })
    }

    /// The first half of a CAS. Returns the word that it found.
    pub fn load(
        &self,
        (address, expected, new): (Address, u64, u64),
        client: u64,
        queue_pair: Rc<QueuePair>,
        world: &World,
    ) -> Result<u64, OutOfRange> {
        self.store_at(address, world);
        let mut found = [0; 8];
        world.region.read(address, &mut found)?;
        let found = u64::from_le_bytes(found);
        if found == expected || world.plan.card.is_some_and(|it| it.writes_back) {
            let word = if found == expected { new } else { found };
            self.stores.borrow_mut().push(Store { address, word, client, queue_pair });
        }
        Ok(found)
    }

    /// Checks I6 itself at a CAS of the CPU, since an overlap shows in a history only on the same word.
    pub fn note_cpu_swap(&self, world: &World) {
        if !self.stores.borrow().is_empty() {
            world.fail("I6: the CPU swapped while the card had a CAS under way");
        }
    }

    /// Ends the CAS that is under way on a word, if one is.
    pub fn store_at(&self, address: Address, world: &World) {
        self.store_if(|it| it.address == address, world);
    }

    /// A fence or a suspension leaves no CAS of its client half done, and the death of the node leaves none of any.
    pub fn fence(&self, client: Option<u64>, world: &World) {
        self.store_if(|it| client.is_none_or(|client| it.client == client), world);
    }

    fn store_if(&self, is_due: impl Fn(&Store) -> bool, world: &World) {
        for Store { address, word, .. } in self.stores.borrow_mut().extract_if(.., |it| is_due(it))
        {
            world.trace(format_args!("card: stores {word:#x} at {address:x?}"));
            world.region.write(address, &word.to_le_bytes()).expect("the word has been read");
        }
    }

    /// Each CAS in flight on the queue pair has now happened, or never will.
    fn destroy(&self, queue_pair: &Rc<QueuePair>, world: &World) {
        let is_own = |it: &Store| Rc::ptr_eq(&it.queue_pair, queue_pair);
        self.stores.borrow_mut().retain(|it| !is_own(it) || world.rng().bool());
        self.store_if(is_own, world);
        queue_pair.is_destroyed.set(true);
    }
}

/// Brings the card up, and while faults strike has it fail and come back, as the node's runtime does.
pub async fn flap(world: Rc<World>, plan: CardPlan) {
    let (card, executor) = (&world.card, &world.executor);
    card.handover.borrow_mut().change_to(Agent::Card);
    world.until(|| world.phase() >= Phase::Storm).await;
    loop {
        executor.sleep(world.delay(plan.uptime, Odds::default())).await;
        if world.phase() != Phase::Storm {
            return;
        }
        reached("the card failed");
        world.trace(format_args!("card: fails"));
        card.handover.borrow_mut().change_to(Agent::Cpu);
        let lanes = card.lanes.take().into_iter().map(|it| (it, true));
        let mut longest = 0;
        for (queue_pair, is_lane) in lanes.chain([(card.loopback.borrow().clone(), false)]) {
            let (delay, world) =
                (world.delay(plan.destruction, world.plan.faults.stall_fence), world.clone());
            longest = longest.max(delay);
            executor.spawn(Process::OUTSIDE, async move {
                world.executor.sleep(delay).await;
                world.card.destroy(&queue_pair, &world);
                if is_lane {
                    world.card.handover.borrow_mut().close_lane();
                }
            });
        }
        executor.sleep(longest + world.delay(plan.downtime, Odds::default())).await;
        world.trace(format_args!("card: is back"));
        card.loopback.take();
        card.handover.borrow_mut().change_to(Agent::Card);
    }
}
