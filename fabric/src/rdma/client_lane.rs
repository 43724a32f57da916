//! A client's lane over a card.
//!
//! It adds two things to an [`RdmaLane`], which the node's loopback uses bare: the user's registered
//! areas, and, for a card without atomics, a TCP lane on which the node's CPU does each CAS.

use super::RdmaLane;
use crate::{Areas, Batch, Deadline, LaneError, Verb, tcp::TcpLane};

#[derive(Debug)]
pub struct ClientLane {
    pub card: RdmaLane,
    pub areas: Areas,
    pub(super) swaps: Option<TcpLane>,
}

impl ClientLane {
    #[inline]
    pub fn run(&mut self, batch: &mut Batch, deadline: &mut Deadline) -> Result<(), LaneError> {
        match &mut self.swaps {
            Some(node) if batch.changes_region() => {
                run_in_two(&mut self.card, node, batch, deadline)
            }
            _ => self.card.run(batch, deadline),
        }
    }

    /// None if the batch cannot be left in flight.
    pub fn post(&mut self, batch: &mut Batch) -> Option<Result<(), LaneError>> {
        (self.swaps.is_none() || !batch.changes_region()).then(|| self.card.post(batch))
    }

    pub fn settle(&mut self, deadline: &mut Deadline) -> Result<(), LaneError> {
        self.card.settle(deadline)?;
        self.swaps.as_mut().map_or(Ok(()), |node| node.settle(deadline))
    }
}

#[cold]
fn run_in_two(
    card: &mut RdmaLane,
    node: &mut TcpLane,
    batch: &mut Batch,
    deadline: &mut Deadline,
) -> Result<(), LaneError> {
    let all = batch.verbs().to_vec();
    let (swaps, rest): (Vec<Verb>, Vec<_>) =
        all.iter().partition(|it| matches!(it, Verb::Cas { .. }));
    let last_write =
        rest.iter().rfind(|it| matches!(it, Verb::Write { .. })).map(|it| it.target().0);
    batch.set_verbs(rest);
    // A WRITE can complete before it is in the node's memory, but a READ after it cannot.
    last_write.map(|address| batch.read(address, 8));
    card.run(batch, deadline)?;
    if !swaps.is_empty() {
        batch.set_verbs(swaps);
        node.run(batch, deadline)?;
    }
    batch.set_verbs(all);
    Ok(())
}
