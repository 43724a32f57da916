//! Carries out a window whose every call needs only one node, without a task for each.
//!
//! That is a read or a plain PUT of a key that has one holder, or a read of a key that has one backup. A
//! task would take a single step for it, which is the call as one node carries it out. So those calls
//! run as they would there. Any that this does not settle is left pending, for a task.

use std::{mem::take, sync::atomic::Ordering::Relaxed};

use fabric::hooks::{Mistake, planted, reached};
use layouts::{Moment, Version};
use membership::Map;

use super::{flights::Flights, transport::ReplicaTransport};
use crate::{
    Call, Error,
    protocol::{
        engine::{WINDOW, first, indices},
        op::{CallResult, OnShortage, Operation, Outcome, Predecessors, Sink, attempt_calls},
    },
    types::Kind,
};

/// A PUT that its holder has taken, and that its task has yet to see committed.
#[derive(Clone, Copy, Debug)]
pub struct Unconfirmed {
    pub call: usize,
    pub node: u16,
    pub content: (Version, Moment),
}

pub struct Shortcut {
    /// For each call.
    nodes: [u16; WINDOW],
    /// The calls that read a backup. Only a key that is found there is settled.
    peeks: u64,
    writes: u64,
    /// Whether answers count only under a lease on the map (R4).
    needs_lease: bool,
    repeats_key: bool,
}

impl Shortcut {
    /// None unless every call can take it.
    #[inline]
    pub fn plan(calls: &[Call<'_>], map: &Map, transport: &impl ReplicaTransport) -> Option<Self> {
        let (mut nodes, mut peeks, mut writes) = ([0; WINDOW], 0, 0);
        for (index, call) in calls.iter().enumerate() {
            match call.kind {
                Kind::Put => writes |= 1 << index,
                Kind::Get | Kind::GetPlain | Kind::Contains | Kind::Metadata => {}
                _ => return None,
            }
            let placement = &map.placements[map.partition(call.key)];
            nodes[index] = match (placement.members(), placement.holders.len()) {
                (&[head], 1) if map.node(head).is_up => head,
                (&[head, backup], 2) if map.node(head).is_up && map.reads_backups(placement) => {
                    peeks |= 1 << index;
                    backup
                }
                _ => return None,
            };
        }
        let (needs_lease, mut repeats_key) = (map.evicts() || peeks != 0, false);
        if needs_lease && calls.len() > 1 {
            Predecessors::find_by_key(calls, &Sink::new(&mut Vec::new()), |_, _| {
                repeats_key = true
            });
        }
        // A read that is made again must not come after a later write of its key.
        let is_possible = (writes == 0 || peeks == 0 && !repeats_key)
            && (!transport.doubts().has_any() || planted(Mistake::ForgetWriteInDoubt))
            && (!needs_lease || is_leased(peeks, transport));
        is_possible.then_some(Self { nodes, peeks, writes, needs_lease, repeats_key })
    }

    /// Gives the calls that it settles their results. Any other is pending afterwards, and has changed
    /// nothing unless it is returned. The error is what a node left some of them pending for.
    #[inline]
    pub async fn run(
        &self,
        (transport, map): (&impl ReplicaTransport, &Map),
        calls: &[Call<'_>],
        results: &mut [CallResult],
        values: &mut Vec<u8>,
    ) -> (Vec<Unconfirmed>, Option<Error>) {
        let (start, nodes, mut expiries) =
            (values.len(), &self.nodes[..calls.len()], [Moment::NEVER; WINDOW]);
        let error = if nodes.iter().all(|&it| it == nodes[0]) {
            on_node(transport, (self.nodes[0], map.number), calls, results, values, &mut expiries)
                .await
        } else {
            Box::pin(self.on_nodes((transport, map), calls, results, values, &mut expiries)).await
        };
        let mut unsettled = 0;
        for (index, result) in results.iter().enumerate() {
            match result.outcome {
                Outcome::Failed(Error::MaybeApplied(_)) => transport.doubts().add(calls[index].key),
                Outcome::Pending | Outcome::PutOff(_) => unsettled |= 1 << index,
                Outcome::Missing | Outcome::Failed(_) => unsettled |= self.peeks & 1 << index,
                _ => {}
            }
        }
        let has_lapsed = self.needs_lease && !is_leased(self.peeks, transport);
        if has_lapsed || self.repeats_key && unsettled != 0 {
            reached("a shortcut's reads were made again");
            unsettled |= first(calls.len()) & !self.writes;
            values.truncate(start);
        }
        indices(unsettled).for_each(|it| results[it].outcome = Outcome::Pending);
        let unconfirmed = |call: usize| {
            let Outcome::Written(version) = results[call].outcome else { return None };
            results[call].outcome = Outcome::Pending;
            Some(Unconfirmed { call, node: nodes[call], content: (version, expiries[call]) })
        };
        (indices(if has_lapsed { self.writes } else { 0 }).filter_map(unconfirmed).collect(), error)
    }

    /// Whether a call has read a backup, and so must go to every holder if it is still pending.
    pub fn has_peeked(&self, call: usize) -> bool {
        self.peeks >> call & 1 == 1
    }

    async fn on_nodes(
        &self,
        (transport, map): (&impl ReplicaTransport, &Map),
        calls: &[Call<'_>],
        results: &mut [CallResult],
        values: &mut Vec<u8>,
        expiries: &mut [Moment; WINDOW],
    ) -> Option<Error> {
        let (mut flights, mut left, mut last_error) = (Flights::new(), first(calls.len()), None);
        while let Some(node) = indices(left).next().map(|it| self.nodes[it]) {
            let own: u64 = indices(left).map(|it| u64::from(self.nodes[it] == node) << it).sum();
            left &= !own;
            flights.add(node, async move {
                let calls: Vec<_> = indices(own).map(|it| calls[it]).collect();
                let (mut results, mut values) =
                    (vec![CallResult::PENDING; calls.len()], Vec::new());
                let mut expiries = [Moment::NEVER; WINDOW];
                let error = on_node(
                    transport,
                    (node, map.number),
                    &calls,
                    &mut results,
                    &mut values,
                    &mut expiries,
                )
                .await;
                (own, results, values, expiries, error)
            });
        }
        for (own, own_results, mut own_values, own_expiries, error) in flights.land(|_| false).await
        {
            last_error = error.or(last_error);
            let start = values.len();
            match start {
                0 if own_values.len() > values.capacity() => *values = take(&mut own_values),
                _ => values.append(&mut own_values),
            }
            for ((index, CallResult { mut outcome, cost }), expiry) in
                indices(own).zip(own_results).zip(own_expiries)
            {
                if let Outcome::Value(range, ..) = &mut outcome {
                    *range = start + range.start..start + range.end;
                }
                (results[index].outcome, expiries[index]) = (outcome, expiry);
                results[index].cost += cost;
            }
        }
        last_error
    }
}

fn is_leased(peeks: u64, transport: &impl ReplicaTransport) -> bool {
    transport.is_leased() || peeks != 0 && planted(Mistake::PeekWithoutLease)
}

/// Runs some calls on one node, under a map. Whatever keeps it from that, a task will meet again.
#[inline]
async fn on_node(
    transport: &impl ReplicaTransport,
    (node, map): (u16, u64),
    calls: &[Call<'_>],
    results: &mut [CallResult],
    values: &mut Vec<u8>,
    expiries: &mut [Moment; WINDOW],
) -> Option<Error> {
    let ran = transport.with_lane(node, async |worker, operations| {
        let work = async |worker: &mut _| {
            operations.resize_with(calls.len().max(operations.len()), || Operation::BLANK);
            for (operation, call) in operations.iter_mut().zip(calls) {
                operation.commit.given_version =
                    (call.kind == Kind::Put).then(|| transport.new_version());
            }
            let sink = Sink::new(values);
            let ran =
                attempt_calls(worker, operations, calls, results, sink, OnShortage::Wait).await;
            expiries
                .iter_mut()
                .zip(&operations[..calls.len()])
                .for_each(|it| *it.0 = it.1.commit.expiry);
            ran
        };
        // As with a task, no write begins under an outdated map.
        match worker.session().is_outdated.load(Relaxed) {
            true => Ok(false),
            false => worker.under_map(map, &mut None, work).await,
        }
    });
    ran.await.err()
}
