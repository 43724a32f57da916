//! The open segments, in the order in which the node would recall them.
//!
//! The node does not see writes, so it cannot tell how much of an open segment is still empty. It
//! goes by how long the segment has been held, and by how lately its holder had written before.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use layouts::{ClientId, SegmentId, control::Contents};

/// What the node takes an open segment to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// Its holder is filling it.
    Busy,
    /// Its room is going to waste.
    Idle,
    /// Its holder has been asked for it.
    Recalled,
}

#[derive(Clone, Copy, Debug)]
pub struct Holding {
    pub client: ClientId,
    pub contents: Contents,
    pub standing: Standing,
    /// Until then it is not recalled for another writer, so that its holder gets some use of it.
    pub turn_ends: Duration,
}

type Order = BTreeSet<(Duration, SegmentId)>;

#[derive(Debug, Default)]
pub struct Holdings {
    all: BTreeMap<SegmentId, Holding>,
    /// For each standing and kind of contents, the segments by the ends of their turns.
    orders: [[Order; Contents::ALL.len()]; 3],
}

impl Holdings {
    /// Adds a segment, or changes what is known of it.
    pub fn set(&mut self, id: SegmentId, holding: Holding) {
        self.remove(id);
        self.order_of(&holding).insert((holding.turn_ends, id));
        self.all.insert(id, holding);
    }

    pub fn remove(&mut self, id: SegmentId) {
        if let Some(holding) = self.all.remove(&id) {
            self.order_of(&holding).remove(&(holding.turn_ends, id));
        }
    }

    fn order_of(&mut self, holding: &Holding) -> &mut Order {
        &mut self.orders[holding.standing as usize][holding.contents as usize]
    }

    pub fn get(&self, id: SegmentId) -> Option<Holding> {
        self.all.get(&id).copied()
    }

    pub fn count(&self) -> usize {
        self.all.len()
    }

    pub fn has_any(&self, contents: Contents) -> bool {
        self.orders.iter().any(|orders| !orders[contents as usize].is_empty())
    }

    pub fn count_of(&self, standing: Standing, kinds: &[Contents]) -> usize {
        kinds.iter().map(|&it| self.orders[standing as usize][it as usize].len()).sum()
    }

    /// Of the segments with this standing and any of these contents, the one whose turn ends first.
    pub fn first(&self, standing: Standing, kinds: &[Contents]) -> Option<(SegmentId, Holding)> {
        let firsts =
            kinds.iter().filter_map(|&it| self.orders[standing as usize][it as usize].first());
        firsts.min().map(|&(_, id)| (id, self.all[&id]))
    }

    /// Takes a segment to be idle if its turn ended before this time.
    pub fn idle_before(&mut self, time: Duration) {
        while let Some((id, holding)) =
            self.first(Standing::Busy, &Contents::ALL).filter(|it| it.1.turn_ends < time)
        {
            self.set(id, Holding { standing: Standing::Idle, ..holding });
        }
    }
}
