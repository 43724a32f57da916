//! For a card without atomics: a batch goes in two parts, and the node's CPU does the second.

use super::RdmaLane;
use crate::{Batch, Deadline, LaneError, Verb, tcp::TcpLane};

type Outcome = Result<(), LaneError>;

/// The part of a batch that is in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Part {
    /// It changes nothing, and so is not split.
    Whole,
    /// Its READs and WRITEs, on the card.
    Copies,
    /// Its compare-and-swaps, on the TCP lane.
    Swaps,
}

#[derive(Debug)]
pub struct NodeSwaps {
    node: TcpLane,
    part: Part,
    /// All the verbs of the batch that was split.
    verbs: Vec<Verb>,
}

impl NodeSwaps {
    pub fn new(node: TcpLane) -> Self {
        Self { node, part: Part::Whole, verbs: Vec::new() }
    }

    pub fn run(&mut self, card: &mut RdmaLane, batch: &mut Batch, limit: &mut Deadline) -> Outcome {
        self.split(batch);
        let outcome = card.run(batch, limit);
        self.go_on(outcome, batch, |node, batch| node.run(batch, limit))
    }

    pub fn post(&mut self, card: &mut RdmaLane, batch: &mut Batch) -> Outcome {
        self.split(batch);
        let outcome = card.post(batch);
        self.go_on(outcome, batch, TcpLane::post)
    }

    pub fn resume(
        &mut self,
        card: &mut RdmaLane,
        batch: &mut Batch,
        limit: &mut Deadline,
    ) -> Outcome {
        let outcome = match self.part {
            Part::Swaps => self.node.resume(batch, limit),
            Part::Whole | Part::Copies => card.resume(batch, limit),
        };
        self.go_on(outcome, batch, |node, batch| node.run(batch, limit))
    }

    pub fn settle(&mut self, limit: &mut Deadline) -> Outcome {
        self.node.settle(limit)
    }

    fn split(&mut self, batch: &mut Batch) {
        self.part = if batch.changes_region() { Part::Copies } else { Part::Whole };
        if self.part == Part::Copies {
            batch.verbs().clone_into(&mut self.verbs);
            batch.set_verbs(self.verbs.iter().copied().filter(|it| !it.is_swap()));
            // A WRITE can complete before it is in the node's memory, but a READ after it cannot.
            let last_write = self.verbs.iter().rfind(|it| it.is_write());
            last_write.map(|it| batch.read(it.target().0, 8));
        }
    }

    /// Takes the outcome of the part in flight, and has `send` begin the next if that is due.
    fn go_on(
        &mut self,
        mut outcome: Outcome,
        batch: &mut Batch,
        send: impl FnOnce(&mut TcpLane, &mut Batch) -> Outcome,
    ) -> Outcome {
        match self.part {
            Part::Whole => return outcome,
            Part::Copies if outcome.is_ok() && self.verbs.iter().any(Verb::is_swap) => {
                self.part = Part::Swaps;
                batch.set_verbs(self.verbs.iter().copied().filter(Verb::is_swap));
                outcome = send(&mut self.node, batch);
            }
            Part::Copies | Part::Swaps => {}
        }
        // A batch that was declined may be run again on another lane. After other errors, a lane may
        // have taken the buffer.
        if let Ok(()) | Err(LaneError::Declined(_) | LaneError::Suspended) = outcome {
            batch.set_verbs(self.verbs.iter().copied());
        }
        if let Err(LaneError::Suspended) = outcome {
            batch.refuse_last_swaps(usize::MAX);
        }
        outcome
    }
}
