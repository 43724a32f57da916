//! The node's decisions: events and the time go in, actions come out. No socket, clock or thread.
//!
//! The node admits clients, hands out segments and cleaning jobs, and fences clients that stop
//! answering. It reads the region only for its segment table, and to measure what a crashed client
//! left open.

mod allocator;
mod census;
mod cleaning;
mod large;
mod maps;
mod members;
mod policy;
mod retirements;
mod segments;
mod stats;
pub mod table;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use layouts::{
    ClientId, Expiries, Geometry, Moment, SegmentId,
    control::{NodeStats, ToClient, ToNode},
};

use self::{
    allocator::Allocator,
    census::Census,
    cleaning::JobEnd,
    large::LargeValues,
    maps::Maps,
    members::{Duty, Member, StalledClient},
    policy::Policy,
    retirements::Retirements,
    segments::Segments,
};

pub use self::allocator::SEGMENTS_PER_CLEANER;

/// The node wakes no more often than this for what expires.
const EXPIRY_PAUSE: Duration = Duration::from_millis(50);

/// What a client did that no correct client does.
type Violation = &'static str;

/// Something for the node's runtime to do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Send a message. Those of one step to one client should travel together.
    Send(ClientId, ToClient),
    /// Close the client's connection, fence it, and report to [`Node::fence_progressed`].
    Fence(ClientId),
}

/// Everything that a node knows.
#[derive(Debug)]
pub struct Node {
    geometry: Geometry,
    lease: Duration,
    flushes: bool,
    /// Time for which the node has been running, as opposed to stopped.
    now: Duration,
    /// The clock by which keys expire. It goes on while the node is stopped.
    time: Moment,
    /// The latest that `now` can be at the next step.
    due: Duration,
    next_ping: Duration,
    next_census: Duration,
    census: Option<Census>,
    admitted: u64,
    members: BTreeMap<ClientId, Member>,
    maps: Maps,
    stalled: BTreeMap<ClientId, StalledClient>,
    /// Clients that have asked for memory, or finished a job, since the last step.
    job_candidates: BTreeSet<ClientId>,
    segments: Segments,
    large: LargeValues,
    /// Something has expired since a client was last found nothing to do.
    has_expiry_work: bool,
    allocator: Allocator,
    retirements: Retirements,
    policy: Policy,
    totals: NodeStats,
    actions: Vec<Action>,
}

impl Node {
    /// With an empty segment table.
    fn new(geometry: Geometry, lease: Duration, first_version: u64) -> Self {
        Self {
            geometry,
            lease,
            flushes: false,
            now: Duration::ZERO,
            time: Moment(0),
            due: Duration::ZERO,
            next_ping: Duration::ZERO,
            next_census: Duration::ZERO,
            census: None,
            admitted: 0,
            members: BTreeMap::new(),
            maps: Maps::default(),
            stalled: BTreeMap::new(),
            job_candidates: BTreeSet::new(),
            segments: Segments::new(&geometry),
            large: LargeValues::default(),
            has_expiry_work: false,
            allocator: Allocator::new(first_version),
            retirements: Retirements::default(),
            policy: Policy::new(&geometry),
            totals: NodeStats::default(),
            actions: Vec::new(),
        }
    }

    /// Tells it the time, which it never lets go back. Do so before each round of events.
    pub fn set_time(&mut self, time: Moment) {
        self.time = self.time.max(time);
    }

    /// The latest time that it or an earlier node of the store has been told.
    pub fn time(&self) -> Moment {
        self.time
    }

    /// Takes a client's message. One that breaks the protocol gets the client fenced.
    pub fn receive(&mut self, client: ClientId, message: ToNode) {
        if let Err(violation) = self.try_receive(client, message) {
            tracing::warn!(client = client.0, "fencing a client: {violation}");
            self.dismiss(client);
        }
    }

    fn try_receive(&mut self, client: ClientId, message: ToNode) -> Result<(), Violation> {
        let Some(member) = self.members.get_mut(&client).filter(|it| !it.is_leaving) else {
            return Ok(());
        };
        match message {
            ToNode::Pong => member.discharge(Duty::Pong),
            ToNode::Recalled => member.discharge(Duty::Recall),
            ToNode::Acknowledge(epoch) if epoch < self.retirements.epoch => {}
            ToNode::Acknowledge(_) => member.discharge(Duty::Acknowledge),
            ToNode::Report(_) => {}
            _ if member.only_reads && message != ToNode::Goodbye => return Err("it may only read"),
            ToNode::Request(request) if request.bytes > self.geometry.segment_bytes() => {
                return Err("it wants more than a segment");
            }
            ToNode::Request(request) => {
                self.enqueue(client, request, None);
                self.job_candidates.insert(client);
            }
            ToNode::RequestWhole { number, segments, hash } => {
                let is_possible = (1..=self.geometry.most_whole_segments()).contains(&segments);
                is_possible.then_some(()).ok_or("it wants an impossible value")?;
                self.enqueue_whole(client, number, segments, hash);
                self.job_candidates.insert(client);
            }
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
                self.job_candidates.insert(client);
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
        self.retire();
        self.serve_requests();
        self.job_candidates.extend(self.allocator.waiting_clients());
        for client in std::mem::take(&mut self.job_candidates) {
            let is_idle = |member: &Member| member.job.is_none() && !member.is_leaving;
            if self.members.get(&client).is_some_and(is_idle) && !self.offer_job(client) {
                break;
            }
        }
        self.offer_expiry_work();
        let shortage = self.relieve_shortage();
        let expiry = self.time.until(self.segments.next_expiry().min(self.large.next_expiry()));
        let expiry = expiry.max(EXPIRY_PAUSE.min(self.lease / 16));
        let sleep = self.enforce_leases().min(shortage.unwrap_or(Duration::MAX)).min(expiry);
        let sleep = sleep.min(self.enforce_map());
        self.due = self.now + sleep;
        sleep
    }

    /// What the node has decided since this was last called, in order.
    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }
}
