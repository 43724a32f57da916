//! The node's two inputs: a client's message, and the passing of time.

use std::time::Duration;

use layouts::{ClientId, Expiries, SegmentId, control::ToNode};

use super::{
    machine::{Node, Violation},
    state::{Duty, JobEnd, Want},
};

/// The node wakes no more often than this for what expires.
const EXPIRY_PAUSE: Duration = Duration::from_millis(50);

impl Node {
    /// Takes a client's message. One that breaks the protocol gets the client fenced.
    pub fn receive(&mut self, client: ClientId, message: ToNode) {
        if let Err(violation) = self.try_receive(client, message) {
            tracing::warn!("fencing a client, as {violation}: {}", self.members[&client].name);
            self.dismiss(client);
        }
    }

    fn try_receive(&mut self, client: ClientId, message: ToNode) -> Result<(), Violation> {
        let Some(member) = self.members.get_mut(&client).filter(|it| !it.is_leaving) else {
            return Ok(());
        };
        match message {
            ToNode::Pong => member.discharge(Duty::Pong),
            ToNode::Identify { process_id, program } => {
                member.name.set_process(process_id, &program)
            }
            ToNode::WasRefused if member.may_be_suspended => self.suspend(client),
            ToNode::Resume { is_set_back } if member.suspension.is_some() => {
                self.take_resume(client, is_set_back)
            }
            ToNode::WasRefused | ToNode::Resume { .. } => {
                return Err("it spoke of a suspension out of turn");
            }
            // The suspension takes back all that these are about.
            ToNode::Recalled
            | ToNode::Acknowledge(_)
            | ToNode::Request(_)
            | ToNode::RequestWhole { .. }
            | ToNode::RequestBlocks(_)
            | ToNode::Verified(_)
            | ToNode::Spared(_)
            | ToNode::Return { .. }
            | ToNode::Cleaned { .. }
            | ToNode::Census { .. }
            | ToNode::JobEnded { .. }
                if member.suspension.is_some() => {}
            ToNode::Recalled => member.discharge(Duty::Recall),
            ToNode::Acknowledge(epoch) if epoch < self.retirements.epoch => {}
            ToNode::Acknowledge(_) => {
                member.acknowledged = self.retirements.epoch;
                member.discharge(Duty::Acknowledge);
            }
            ToNode::Report(_) | ToNode::AskFigures(_) => {}
            ToNode::LeftMap | ToNode::EnterMap(_) if !member.is_replica => {
                return Err("it spoke of a map, and is no client of a cluster");
            }
            ToNode::LeftMap => member.map = None,
            ToNode::EnterMap(map) => {
                let may_write = !member.only_reads;
                self.request_map(client, map, may_write);
            }
            _ if member.only_reads && message != ToNode::Goodbye => return Err("it may only read"),
            ToNode::Request(request) if request.bytes > self.geometry.segment_bytes() => {
                return Err("it wants more than a segment");
            }
            ToNode::Request(request) => {
                self.enqueue(client, request, Want::Room);
                self.job_candidates.push_back(client);
            }
            ToNode::RequestWhole { number, segments, hash } => {
                let is_possible = (1..=self.geometry.most_whole_segments()).contains(&segments)
                    && !self.geometry.has_blocks();
                is_possible.then_some(()).ok_or("it wants an impossible value")?;
                self.enqueue_whole(client, number, segments, hash);
                self.job_candidates.push_back(client);
            }
            ToNode::RequestBlocks(request) => {
                let is_possible =
                    (1..=request.most).contains(&request.least) && self.geometry.has_blocks();
                is_possible.then_some(()).ok_or("it wants impossible blocks")?;
                self.enqueue_blocks(client, request);
                self.job_candidates.push_back(client);
            }
            ToNode::Blocks(runs, fate) => self.note_blocks(client, &runs, fate)?,
            ToNode::Verified(verdict) => self.note_verdict(client, &verdict)?,
            ToNode::Spared(segment) => self.note_spared(client, segment)?,
            ToNode::Large(version, fate) => self.note_fate(client, version.into(), fate),
            ToNode::Return { segment, used, expiries } => {
                self.take_return(client, segment, used, expiries)?;
            }
            ToNode::Dead(hints) => hints.into_iter().for_each(|it| self.segments.note_dead(it)),
            ToNode::HintsLost => self.segments.losses += 1,
            ToNode::Cleaned { segment, moved_bytes, evicted_keys } => {
                self.note_cleaned(client, segment, moved_bytes, evicted_keys)?;
            }
            ToNode::Census { live, next } => self.note_census(client, &live, next)?,
            ToNode::JobEnded { stuck: true } => self.end_job(client, JobEnd::Stuck),
            ToNode::JobEnded { stuck: false } => {
                self.end_job(client, JobEnd::Finished);
                // It has its cleaner running, and a segment open for what it moves.
                self.job_candidates.push_front(client);
            }
            ToNode::Goodbye => {
                member.said_goodbye = true;
                self.end_job(client, JobEnd::Orderly);
                self.dismiss(client);
            }
        }
        Ok(())
    }

    fn take_return(
        &mut self,
        client: ClientId,
        id: SegmentId,
        used: u32,
        expiries: Expiries,
    ) -> Result<(), Violation> {
        let Some(member) = self.members.get_mut(&client).filter(|it| it.open.contains(&id)) else {
            return Err("it returned a segment that it did not hold");
        };
        let segment = &self.segments[id];
        if used < segment.used
            || !self.geometry.is_possible_length(segment.contents, used)
            || expiries.0.len() > Expiries::MOST
        {
            return Err("it returned a segment with an impossible length");
        }
        member.open.remove(&id);
        if used > segment.used && !segment.contents.is_moved() {
            self.policy.pace.add((used - segment.used).into());
            member.wrote_at =
                member.wrote_at.max((!segment.contents.is_pages()).then_some(self.now));
        }
        if !expiries.0.is_empty() {
            self.segments.note_expiries(id, expiries, self.time);
        }
        self.segments.seal(id, used);
        Ok(())
    }

    /// Acts on all that has come in, `elapsed` after the last step. Returns the longest time until
    /// the next. Time beyond that is taken as a stop of the node, and counts against nobody.
    pub fn step(&mut self, elapsed: Duration) -> Duration {
        self.now = self.due.min(self.now + elapsed);
        self.has_expiry_work |= self.segments.pass_time(self.time);
        self.large.pass_time(self.time);
        self.blocks.pass_time(
            self.time,
            (self.lease / 8).min(5 * EXPIRY_PAUSE),
            &mut self.segments,
        );
        self.announce_tick();
        self.policy.follow_pace(self.now);
        self.retire();
        self.review_holdings();
        self.serve_requests();
        self.offer_jobs();
        self.offer_expiry_work();
        let turn = self.recall_for_writers();
        let shortage = turn.into_iter().chain(self.relieve_shortage()).min();
        let expiry = self.large.next_expiry().min(self.blocks.next_expiry());
        let expiry = self.time.until(self.segments.next_expiry().min(expiry));
        let expiry = expiry.max(EXPIRY_PAUSE.min(self.lease / 16));
        let sleep = self.enforce_leases().min(shortage.unwrap_or(Duration::MAX)).min(expiry);
        let sleep = sleep.min(self.enforce_map()).min(self.suspend_late_clients());
        self.due = self.now + sleep;
        sleep
    }
}
