//! What one step of a window asks of one node, and what that reports.

use std::{mem::take, sync::atomic::Ordering::Relaxed};

use fabric::{Cost, hooks::reached};
use layouts::Version;

use super::Fleet;
use crate::{
    Call, Error,
    protocol::{Conduit, Ending, Outcome, Sighting, Sink, Stop, Terms, Worker},
    types::Kind,
};

/// A value of this size is worth moving whole, and not copying.
pub const MOVED_BYTES: usize = 16 << 10;

/// What one call asks of one node.
#[derive(Clone, Copy, Debug)]
pub struct Order<'a> {
    /// With none, it asks only where the address cache has the key of `coming`.
    pub call: Option<Call<'a>>,
    pub terms: Terms,
    /// A write that the node must be able to take later.
    pub coming: Option<Call<'a>>,
    /// Whether it begins a write, which a session that is about to be fenced should not.
    pub begins: bool,
}

impl<'a> Order<'a> {
    pub fn new(call: Call<'a>) -> Self {
        Self { call: Some(call), terms: Terms::NONE, coming: None, begins: false }
    }

    pub fn at(call: Call<'a>, seen: &Sighting, version: Version) -> Self {
        Self { terms: Terms { place: seen.place, version }, ..Self::new(call) }
    }
}

/// What came of an order.
#[derive(Debug)]
pub struct Report {
    /// Pending only if no call was asked for.
    pub outcome: Outcome,
    pub sighting: Sighting,
    pub value: Vec<u8>,
    pub cost: Cost,
    pub may_write: bool,
    /// Why the node could not take the write that is coming.
    pub refusal: Option<Error>,
}

/// One node's part in one step.
#[derive(Debug, Default)]
pub struct Job<'a, 'b> {
    pub orders: Vec<Order<'a>>,
    /// The caller's buffers that those name, on loan.
    pub buffers: Vec<&'b mut [u8]>,
    pub reports: Vec<Report>,
}

impl Job<'_, '_> {
    pub async fn run(&mut self, fleet: &impl Fleet, node: u16) {
        self.reports.resize_with(self.orders.len(), || Report {
            outcome: Outcome::Pending,
            sighting: Sighting::NONE,
            value: Vec::new(),
            cost: Cost::default(),
            may_write: true,
            refusal: None,
        });
        if let Err(error) = fleet.on(node, async |worker| self.carry_out(worker).await).await {
            let pending = self.reports.iter_mut().filter(|it| it.outcome.is_pending());
            pending.for_each(|it| it.outcome = Outcome::Failed(error.clone()));
        }
    }

    async fn carry_out(&mut self, worker: &mut Worker<impl Conduit>) -> Result<(), Stop> {
        self.prepare(worker).await?;
        let session = worker.session();
        let (tag, is_outdated) = (session.epoch(), session.is_outdated.load(Relaxed));
        let (mut calls, mut reports) =
            (Vec::with_capacity(self.orders.len()), Vec::with_capacity(self.orders.len()));
        for (order, report) in self.orders.iter().zip(&mut self.reports) {
            match (order.call, order.coming) {
                _ if order.begins && is_outdated => {
                    reached("a write waited for a new map");
                    report.outcome =
                        Outcome::Failed(Error::not_applied("the cluster is changing its map"));
                }
                (Some(call), _) => {
                    worker.set_terms(calls.len(), order.terms);
                    calls.push(call);
                    reports.push(report);
                }
                (None, coming) => {
                    report.sighting.place = coming
                        .and_then(|it| worker.recall(it.key))
                        .unwrap_or(report.sighting.place);
                }
            }
        }
        if calls.is_empty() {
            return Ok(());
        }
        let (mut endings, mut values) = (vec![Ending::PENDING; calls.len()], Vec::new());
        let sink = Sink { values: &mut values, buffers: &mut self.buffers };
        let result = worker.perform(&calls, &mut endings, sink).await;
        for (index, (Ending { outcome, cost }, report)) in
            endings.into_iter().zip(reports).enumerate()
        {
            report.sighting = worker.sighting(index, calls[index].kind, &outcome, tag);
            if let Outcome::Value(range, ..) = &outcome {
                let is_all = range.len() == values.len() && range.len() >= MOVED_BYTES;
                report.value = if is_all {
                    take(&mut values)
                } else {
                    values.get(range.clone()).unwrap_or_default().to_vec()
                };
            }
            (report.outcome, report.cost) = (outcome, cost);
        }
        result
    }

    /// A write that the head has taken and a backup refuses is in doubt, so backups are asked first.
    async fn prepare(&mut self, worker: &mut Worker<impl Conduit>) -> Result<(), Stop> {
        let (geometry, may_write) = (worker.session().geometry, worker.session().may_write);
        let (mut sum, mut largest) = (0, 0);
        for (order, report) in self.orders.iter().zip(&mut self.reports) {
            report.may_write = may_write;
            match order.coming.map(|it| worker.size_up(&it)) {
                Some(Ok(bytes)) if order.coming.is_some_and(|it| it.kind.writes_record()) => {
                    (sum, largest) = (sum + bytes, largest.max(bytes))
                }
                Some(Err(error)) => report.refusal = Some(error),
                _ => {}
            }
        }
        let segment = geometry.segment_bytes() as usize;
        let bytes = sum.min(segment / 8).max(largest.min(segment)).next_multiple_of(16);
        if sum == 0 || geometry.shape().evicts {
            return Ok(());
        }
        match worker.reserve(bytes as u32).await {
            Err(Stop::Failed(error)) => {
                reached("a backup was full beforehand");
                self.reports.iter_mut().for_each(|it| _ = it.refusal.get_or_insert(error.clone()));
                Ok(())
            }
            result => result,
        }
    }
}

pub fn probe(key: &[u8], signs: bool, mends: bool) -> Call<'_> {
    Call::new(Kind::Probe { signs, mends }, key, &[])
}
