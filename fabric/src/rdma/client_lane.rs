//! A client's lane over a card.
//!
//! It adds two things to an [`RdmaLane`], which the node's loopback uses bare: copies of registered
//! memory over all equal cards, and, for a card without atomics, a TCP lane on which the node's CPU
//! does each CAS.

use std::{
    iter,
    sync::{Arc, Weak},
};

use super::{
    RdmaConnector, RdmaLane,
    device::CountedLane,
    dialler::Way,
    node_swaps::NodeSwaps,
    spread,
    stripes::{CardLane, LEAST_STRIPE_BYTES, Stripes},
};
use crate::{Areas, Batch, Deadline, Direct, Fitness, LaneError, tcp::TcpLane};

#[derive(Debug)]
pub struct ClientLane {
    main: CardLane,
    /// Lanes on the main card's equals, which only large copies use.
    others: Vec<CardLane>,
    /// Whether there may be an equal on which it has no lane.
    may_lack_others: bool,
    swaps: Option<NodeSwaps>,
    pub areas: Areas,
    must_land: bool,
    /// Weak, since a connector keeps every device open, and one that is removed waits for that.
    connector: Weak<RdmaConnector>,
    /// None once it is to be replaced, so that the other lanes of its card do not all leave too.
    counted: Option<CountedLane>,
}

impl ClientLane {
    pub(super) fn new(
        connector: &Arc<RdmaConnector>,
        (way, counted): (Way, CountedLane),
        lane: RdmaLane,
        swaps: Option<TcpLane>,
    ) -> Self {
        Self {
            counted: Some(counted),
            main: CardLane { lane, way },
            others: Vec::new(),
            may_lack_others: true,
            must_land: connector.flushes || swaps.is_some(),
            swaps: swaps.map(NodeSwaps::new),
            areas: connector.areas.clone(),
            connector: Arc::downgrade(connector),
        }
    }

    /// Has it go by the session's latest connector.
    pub fn follow(&mut self, connector: &Arc<RdmaConnector>) -> Fitness {
        let works = |it: &CardLane| connector.is_proven(&it.way) && !it.lane.is_closed();
        self.others.retain(works);
        (self.connector, self.may_lack_others) = (Arc::downgrade(connector), true);
        self.counted.get_or_insert_with(|| self.main.way.count_lane());
        let fitness = match works(&self.main) {
            true if spread::has_better(&connector.proven(), &self.main.way) => Fitness::Inferior,
            true => return Fitness::Best,
            false => Fitness::Unfit,
        };
        self.counted = None;
        fitness
    }

    pub fn is_closed(&self) -> bool {
        self.main.lane.is_closed()
    }

    fn lanes(&self) -> impl Iterator<Item = &CardLane> {
        iter::once(&self.main).chain(&self.others)
    }

    pub fn has_lost_path(&self) -> bool {
        self.lanes().any(|it| it.lane.has_lost_path)
    }

    pub fn holds_removed_device(&self) -> bool {
        self.lanes().any(|it| it.way.device().context().is_gone())
    }

    pub fn begin_copy<'a, 'b, 'c>(
        &'a mut self,
        direct: &'a mut Direct<'b, 'c>,
        deadline: &mut Deadline,
    ) -> Option<Stripes<'a, 'b, 'c>> {
        self.areas.holding(direct.buffers().next()?)?;
        if direct.bytes() >= 2 * LEAST_STRIPE_BYTES && std::mem::take(&mut self.may_lack_others) {
            self.open_others(deadline);
        }
        let lanes = iter::once(&mut self.main).chain(&mut self.others);
        Stripes::new(lanes, direct, &self.areas, self.must_land)
    }

    #[cold]
    fn open_others(&mut self, deadline: &mut Deadline) {
        let Some(connector) = self.connector.upgrade() else { return };
        let mut share = Deadline::after(deadline.remaining().unwrap_or_default() / 4);
        for way in spread::equals(&connector.proven(), &self.main.way) {
            if !self.others.iter().any(|it| it.way.is(way)) {
                // The copy needs only the main lane.
                let opened = connector.open_on(way, &mut share).ok();
                self.others.extend(opened.map(|lane| CardLane { lane, way: way.clone() }));
            }
        }
    }

    pub fn resume(&mut self, batch: &mut Batch, deadline: &mut Deadline) -> Result<(), LaneError> {
        match &mut self.swaps {
            Some(swaps) => swaps.resume(&mut self.main.lane, batch, deadline),
            None => self.main.lane.resume(batch, deadline),
        }
    }

    #[inline]
    pub fn run(&mut self, batch: &mut Batch, deadline: &mut Deadline) -> Result<(), LaneError> {
        match &mut self.swaps {
            Some(swaps) => swaps.run(&mut self.main.lane, batch, deadline),
            None => self.main.lane.run(batch, deadline),
        }
    }

    pub fn post(&mut self, batch: &mut Batch) -> Result<(), LaneError> {
        match &mut self.swaps {
            Some(swaps) => swaps.post(&mut self.main.lane, batch),
            None => self.main.lane.post(batch),
        }
    }

    pub fn settle(&mut self, deadline: &mut Deadline) -> Result<(), LaneError> {
        self.main.lane.settle(deadline)?;
        self.swaps.as_mut().map_or(Ok(()), |it| it.settle(deadline))
    }
}
