//! One batch of calls and one of updates, which many connections share.
//!
//! A batch keeps no order between keys, and a client relies on the order of its writes. So a connection has
//! in one round either one command, or some GETs that follow each other.

use kv_client::Replies;
use slab::Slab;

use super::connection::Connection;
use crate::{
    commands::{Done, Plain},
    gateway::Gateway,
};

/// It takes no more connections once it has so many commands.
const FULL: usize = 256;
/// Once its updates have made so many bytes of replies and values, the rest wait for the next round.
const MOST_UPDATED_BYTES: usize = 16 << 20;

/// A request that is one call.
#[derive(Clone, Copy)]
pub struct Job {
    pub token: usize,
    /// How many of its connection's requests come before it.
    pub ahead: usize,
    /// Its place in the table of commands.
    pub command: usize,
    pub plain: Plain,
}

#[derive(Default)]
pub struct Round {
    pub jobs: Vec<Job>,
    /// The connections that have work on one key.
    pub updates: Vec<usize>,
    replies: Replies,
}

impl Round {
    pub fn is_full(&self) -> bool {
        self.jobs.len() + self.updates.len() >= FULL
    }

    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty() && self.updates.is_empty()
    }

    /// Carries it out, and gives each connection its replies.
    pub fn run(&mut self, gateway: &Gateway, connections: &mut Slab<Box<Connection>>) {
        if !self.jobs.is_empty() {
            let calls =
                self.jobs.iter().map(|it| it.plain.call(connections[it.token].args(it.ahead)));
            gateway.client.batch(&Vec::from_iter(calls), &mut self.replies);
            for (job, answer) in self.jobs.drain(..).zip(self.replies.iter()) {
                connections[job.token].take_answer(job, answer);
            }
        }
        if !self.updates.is_empty() {
            self.run_updates(gateway, connections);
        }
    }

    fn run_updates(&mut self, gateway: &Gateway, connections: &mut Slab<Box<Connection>>) {
        let all = Vec::from_iter(self.updates.iter().map(|&it| connections[it].work()));
        let updates =
            Vec::from_iter(all.iter().map(|it| it.0.small_update().expect("the work has one key")));
        // An update that has run once must run again, or those that fail together would wait for ever.
        let (mut bytes, mut has_run) = (0, vec![false; all.len()]);
        let results = gateway.client.update_batch(&updates, |index, draft| {
            let (work, cx) = all[index];
            if draft.lacks_value() && work.reads_value() {
                return Err(Unrun::Large);
            }
            has_run[index] |= bytes < MOST_UPDATED_BYTES;
            let done = has_run[index].then(|| work.apply(cx, draft)).ok_or(Unrun::Later)?;
            bytes += draft.value_len().filter(|_| draft.is_changed()).unwrap_or(0);
            bytes += if let Done::Replied(Ok(reply)) = &done { reply.weight() } else { 0 };
            Ok(done)
        });
        for (token, result) in self.updates.drain(..).zip(results) {
            match result.unwrap_or_else(|error| Ok(Done::Replied(Err(error.into())))) {
                Ok(done) => connections[token].finish(done),
                Err(Unrun::Large) => connections[token].expects_large = true,
                Err(Unrun::Later) => {}
            }
        }
    }
}

/// Why an update has not run.
enum Unrun {
    /// Its key's value is for a pool to move.
    Large,
    Later,
}
