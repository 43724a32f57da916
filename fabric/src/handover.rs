//! Who does the atomics on a region (I6), and the order in which that passes between card and CPU.
//!
//! A card's compare-and-swap is not atomic against the CPU's, so the two must never overlap. The CPU
//! takes over only when every `rdma` lane that may swap has been destroyed. The card takes over
//! only when the `tcp` batches that use the CPU have ended. This has no I/O, so that the simulator
//! runs it too.

use crate::hooks::{Mistake, planted};

/// What carries out compare-and-swap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Agent {
    /// The node's CPU.
    #[default]
    Cpu,
    /// The node's card.
    Card,
}

/// The agent of a region, and the users that keep it from changing.
#[derive(Debug, Default)]
pub struct Handover {
    current: Agent,
    wanted: Agent,
    /// The `tcp` batches that are using the current agent.
    batches: usize,
    /// The `rdma` lanes that may swap.
    lanes: usize,
}

impl Handover {
    /// The agent, or none during a change.
    pub fn agent(&self) -> Option<Agent> {
        (self.current == self.wanted).then_some(self.current)
    }

    /// Begins a change. A change to the CPU ends only when the caller has closed every lane.
    pub fn change_to(&mut self, agent: Agent) {
        self.wanted = agent;
        self.advance();
    }

    /// The agent that a `tcp` batch must use until [`Self::end_batch`]. With none, the batch waits.
    pub fn begin_batch(&mut self) -> Option<Agent> {
        self.agent().inspect(|_| self.batches += 1)
    }

    /// Each swap of that batch has happened, or never will.
    pub fn end_batch(&mut self) {
        self.batches -= 1;
        self.advance();
    }

    /// Whether any batch is using the agent.
    pub fn has_batches(&self) -> bool {
        self.batches > 0
    }

    /// Whether an `rdma` lane that may swap can be opened. If so, it counts until [`Self::close_lane`].
    pub fn open_lane(&mut self) -> bool {
        let is_open = self.agent() == Some(Agent::Card);
        self.lanes += usize::from(is_open);
        is_open
    }

    /// The queue pair of such a lane has been destroyed.
    pub fn close_lane(&mut self) {
        self.lanes -= 1;
        self.advance();
    }

    fn advance(&mut self) {
        let is_clear = match self.wanted {
            Agent::Cpu => {
                self.batches == 0 && (self.lanes == 0 || planted(Mistake::CpuBeforeFence))
            }
            Agent::Card => self.batches == 0 || planted(Mistake::CardBeforeBatchesEnd),
        };
        if is_clear {
            self.current = self.wanted;
        }
    }
}
