//! Judges from a node's messages alone whether it shares its memory out as it should.

use std::collections::{BTreeMap, BTreeSet};

use kv_server::node::Action;
use layouts::{
    ClientId, Run, SegmentId, Version,
    control::{BlockFate, BlockSource, Job, Keep, ToClient, ToNode},
};

use crate::{executor::Time, world::World};

#[derive(Default)]
pub struct Ledger {
    /// The requests that must be served in this order, by their clients and numbers.
    in_turn: Vec<(ClientId, u64)>,
    /// The requests for spares, which must not be served ahead of those.
    spares: BTreeSet<(ClientId, u64)>,
    /// The large values that are being written. Their writers may go first.
    large: Vec<(ClientId, Version)>,
    /// How many blocks each client has been lent. Those who have any may go first too.
    blocks: BTreeMap<ClientId, u32>,
    /// Who holds each open segment, and since when, or since which answer to a recall.
    open: BTreeMap<SegmentId, (ClientId, Time)>,
    recalled: BTreeSet<ClientId>,
    /// Those whose requests the node ignores.
    suspended: BTreeSet<ClientId>,
}

impl Ledger {
    pub fn note_message(&mut self, client: ClientId, message: &ToNode, world: &World) {
        match *message {
            ToNode::Large(version, _) => self.large.retain(|&it| it != (client, version)),
            ToNode::Blocks(_, BlockFate::Dead | BlockFate::Renewed(_)) => {}
            ToNode::Blocks(ref runs, _) => {
                *self.blocks.entry(client).or_default() -= Run::total(runs)
            }
            ToNode::Resume { .. } => _ = self.suspended.remove(&client),
            _ if self.suspended.contains(&client) => {}
            ToNode::Request(it) if !it.blocking => _ = self.spares.insert((client, it.number)),
            ToNode::Request(it) if it.contents.is_moved() => {}
            ToNode::Request(_) if self.large.iter().any(|it| it.0 == client) => {}
            ToNode::Request(_) if self.blocks.get(&client).is_some_and(|&it| it > 0) => {}
            ToNode::RequestBlocks(it) if it.source == BlockSource::Holes => {}
            ToNode::RequestBlocks(it) if it.source == BlockSource::Spare => {
                _ = self.spares.insert((client, it.number))
            }
            ToNode::RequestBlocks(it) => self.in_turn.push((client, it.number)),
            ToNode::Request(it) => self.in_turn.push((client, it.number)),
            ToNode::RequestWhole { number, .. } => self.in_turn.push((client, number)),
            ToNode::Return { segment, .. } => _ = self.open.remove(&segment),
            ToNode::Recalled => {
                self.recalled.remove(&client);
                self.open
                    .values_mut()
                    .filter(|it| it.0 == client)
                    .for_each(|it| it.1 = world.now());
            }
            _ => {}
        }
    }

    pub fn note_action(&mut self, action: &Action, world: &World) {
        match *action {
            Action::Fence(client) => self.forget(client),
            Action::Suspend(client) => {
                self.forget(client);
                self.suspended.insert(client);
            }
            Action::Send(client, ToClient::Answer { request, grant }) => {
                self.note_answer((client, request), grant.is_some(), world);
                self.open.extend(grant.map(|it| (it.extent.segment, (client, world.now()))));
            }
            Action::Send(client, ToClient::WholeAnswer { request, ref grant }) => {
                self.note_answer((client, request), grant.is_some(), world);
                self.large.extend(grant.as_ref().map(|it| (client, it.version)));
            }
            Action::Send(client, ToClient::Blocks { request, ref runs }) => {
                self.note_answer((client, request), !runs.is_empty(), world);
                *self.blocks.entry(client).or_default() += Run::total(runs);
            }
            Action::Send(client, ToClient::Recall) => _ = self.recalled.insert(client),
            Action::Send(
                _,
                ToClient::Job(
                    Job::Clean(_, keep) | Job::Verify(_, keep) | Job::VerifyBlocks(_, keep),
                ),
            ) if keep != Keep::All => {
                self.check_none_is_idle(world);
                world.note_eviction();
            }
            _ => {}
        }
    }

    /// For a client that the node has taken everything from.
    fn forget(&mut self, client: ClientId) {
        self.in_turn.retain(|it| it.0 != client);
        self.open.retain(|_, it| it.0 != client);
        self.recalled.remove(&client);
    }

    fn note_answer(&mut self, request: (ClientId, u64), is_granted: bool, world: &World) {
        let place = self.in_turn.iter().position(|&it| it == request);
        let ahead = if self.spares.remove(&request) { Some(self.in_turn.len()) } else { place };
        if is_granted && ahead.is_some_and(|it| it > 0) {
            world.fail(format_args!("{request:?} was served while {:?} waited", self.in_turn[0]));
        }
        place.map(|it| self.in_turn.remove(it));
    }

    /// The node's own time stands still while it is stopped, so ages count from the last fault.
    fn check_none_is_idle(&self, world: &World) {
        for (segment, &(client, since)) in &self.open {
            let is_idle = since.max(world.faults_end.get()) + world.plan.lease / 4 < world.now();
            if is_idle && !self.recalled.contains(&client) {
                world
                    .fail(format_args!("the node evicts while {client:?} leaves {segment:?} idle"));
            }
        }
    }
}
