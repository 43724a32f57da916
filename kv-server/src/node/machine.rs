//! The node's state as a whole, and the actions that it puts out.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use layouts::{
    ClientId, Format, Geometry, Moment,
    control::{Job, NodeStats, ToClient},
    references::Tick,
};

use super::state::{
    Allocator, Assignment, Blocks, Census, LargeValues, Maps, Member, Policy, Retirements,
    Segments, StalledClient, Stragglers,
};

/// What a client did that no correct client does.
pub(super) type Violation = &'static str;

/// Something for the node's runtime to do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Send a message. Those of one step to one client should travel together.
    Send(ClientId, ToClient),
    /// Close the client's connection, fence it, and report to [`Node::fence_progressed`].
    Fence(ClientId),
    /// Refuse the client's verbs, and report there too.
    Suspend(ClientId),
    /// Take them again, and report there too.
    Resume(ClientId),
}

/// Everything that a node knows.
#[derive(Debug)]
pub struct Node {
    pub(super) geometry: Geometry,
    pub(super) lease: Duration,
    pub(super) flushes: bool,
    /// Time for which the node has been running, as opposed to stopped.
    pub(super) now: Duration,
    /// The clock by which keys expire. It goes on while the node is stopped.
    pub(super) time: Moment,
    /// The latest that `now` can be at the next step.
    pub(super) due: Duration,
    pub(super) next_ping: Duration,
    pub(super) next_census: Duration,
    /// When to look for late clients again, and when another suspension may be logged.
    pub(super) next_review: Duration,
    pub(super) next_log: Duration,
    pub(super) stragglers: Stragglers,
    pub(super) census: Option<Census>,
    pub(super) admitted: u64,
    pub(super) members: BTreeMap<ClientId, Member>,
    pub(super) maps: Maps,
    pub(super) stalled: BTreeMap<ClientId, StalledClient>,
    /// Clients that have finished a job since the last step, and then those that have asked for memory.
    pub(super) job_candidates: VecDeque<ClientId>,
    /// The members that have a job.
    pub(super) cleaners: BTreeSet<ClientId>,
    pub(super) segments: Segments,
    pub(super) large: LargeValues,
    pub(super) blocks: Blocks,
    /// The last that clients were told of.
    pub(super) tick: Tick,
    /// Something has expired since a client was last found nothing to do.
    pub(super) has_expiry_work: bool,
    pub(super) allocator: Allocator,
    pub(super) retirements: Retirements,
    pub(super) policy: Policy,
    pub(super) totals: NodeStats,
    pub(super) actions: Vec<Action>,
}

impl Node {
    /// With an empty segment table.
    pub(super) fn new(geometry: Geometry, lease: Duration, first_version: u64) -> Self {
        Self {
            geometry,
            lease,
            flushes: false,
            now: Duration::ZERO,
            time: Moment(0),
            due: Duration::ZERO,
            next_ping: Duration::ZERO,
            next_census: Duration::ZERO,
            next_review: Duration::ZERO,
            next_log: Duration::ZERO,
            stragglers: Stragglers::default(),
            census: None,
            admitted: 0,
            members: BTreeMap::new(),
            maps: Maps::default(),
            stalled: BTreeMap::new(),
            job_candidates: VecDeque::new(),
            cleaners: BTreeSet::new(),
            segments: Segments::new(&geometry),
            large: LargeValues::default(),
            blocks: Blocks::new(geometry),
            tick: Tick::default(),
            has_expiry_work: false,
            allocator: Allocator::new(first_version),
            retirements: Retirements::default(),
            policy: Policy::new(&geometry, lease),
            totals: NodeStats::default(),
            actions: Vec::new(),
        }
    }

    /// The format of its region.
    pub fn format(&self) -> Format {
        self.geometry.shape().format
    }

    /// Tells it the time, which it never lets go back. Do so before each round of events.
    pub fn set_time(&mut self, time: Moment) {
        self.time = self.time.max(time);
    }

    /// The latest time that it or an earlier node of the store has been told.
    pub fn time(&self) -> Moment {
        self.time
    }

    /// What the node has decided since this was last called, in order.
    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    pub(super) fn assign(&mut self, client: ClientId, assignment: Assignment, job: Job) {
        self.members.entry(client).and_modify(|member| member.job = Some(assignment));
        self.cleaners.insert(client);
        self.actions.push(Action::Send(client, ToClient::Job(job)));
    }

    pub(super) fn job_of(&mut self, client: ClientId) -> Option<&mut Assignment> {
        self.members.get_mut(&client)?.job.as_mut()
    }
}
