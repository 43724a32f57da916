//! What the node knows of each client: what it owes, what it holds, and its job.

use std::{collections::BTreeSet, time::Duration};

use layouts::{Epoch, SegmentId, control::Keep};

use super::{Age, Name, Patience, Stage, Suspension, Yield};

/// Something that a client must answer within the lease.
#[derive(Clone, Copy, Debug)]
pub enum Duty {
    Pong,
    Acknowledge,
    Recall,
}

#[derive(Debug, Default)]
pub struct Member {
    /// For each [`Duty`] that it owes, when it was asked.
    pub asked: [Option<Duration>; 3],
    /// The latest epoch that it has acknowledged, or that it was admitted in.
    pub acknowledged: Epoch,
    /// The fence is ordered but not yet in force. What the client owes, it still owes.
    pub is_leaving: bool,
    pub said_goodbye: bool,
    pub name: Name,
    /// A client of wire protocol 1 can only be fenced.
    pub may_be_suspended: bool,
    pub suspension: Option<Suspension>,
    pub patience: Patience,
    pub only_reads: bool,
    /// Whether it is a client of a cluster.
    pub is_replica: bool,
    /// The number of the map that it works under, unless it is between two.
    pub map: Option<u64>,
    pub open: BTreeSet<SegmentId>,
    /// When it last returned a segment that it had written to.
    pub wrote_at: Option<Duration>,
    pub job: Option<Assignment>,
}

impl Member {
    /// One that is no longer there, and is not to be counted as fenced.
    pub fn gone() -> Self {
        Self { is_leaving: true, said_goodbye: true, ..Self::default() }
    }

    /// Whether it can be given memory or a job.
    pub fn is_present(&self) -> bool {
        !self.is_leaving && self.suspension.is_none()
    }

    /// Whether a suspension is in force, so that it holds no address and no segment.
    pub fn is_cut_off(&self) -> bool {
        self.suspension.is_some_and(|it| matches!(it.stage, Stage::InForce | Stage::Lifting))
    }

    /// When it was asked for the oldest answer that memory waits for.
    pub fn holds_up_memory_since(&self) -> Option<Duration> {
        let pong = self.job.as_ref().map(|_| Duty::Pong);
        let duties = [Duty::Acknowledge, Duty::Recall].into_iter().chain(pong);
        duties.filter_map(|duty| self.asked[duty as usize]).min()
    }

    pub fn owes(&self, duty: Duty) -> bool {
        self.asked[duty as usize].is_some()
    }

    /// Has it owe an answer, and says whether it must be sent the question. A client that has been told
    /// of its suspension is asked only for pongs. It owes the rest until the suspension is in force.
    pub fn ask(&mut self, duty: Duty, now: Duration) -> bool {
        let is_pong = matches!(duty, Duty::Pong);
        let is_new = !self.owes(duty) && (is_pong || !self.is_cut_off());
        if is_new {
            self.asked[duty as usize] = Some(now);
        }
        is_new && (is_pong || self.suspension.is_none())
    }

    pub fn discharge(&mut self, duty: Duty) {
        self.asked[duty as usize] = None;
    }
}

/// How soon after its last known write a client asks for memory again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// It has not written, or not lately.
    Rare,
    Regular,
    /// It writes without a pause.
    Constant,
}

/// A fenced or suspended `shm` client whose last batch may still land.
#[derive(Debug)]
pub struct StalledClient {
    pub pinned: Vec<SegmentId>,
    pub open: Vec<SegmentId>,
}

/// A job that a client has.
#[derive(Debug)]
pub enum Assignment {
    /// The victims that it has yet to finish, in order.
    Clean(Vec<SegmentId>, Keep),
    /// The versions of large values.
    Verify(Vec<u64>, Keep),
    /// Blocks, which [`Blocks`](super::Blocks) lists.
    Blocks {
        keep: Keep,
        /// In an evacuation, the age that the copies get.
        moved_age: Option<Age>,
        /// What it has come to, once the client has said.
        verdict: Option<Yield>,
    },
    /// The next slice of the count.
    Census,
}

/// How a client's job came to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobEnd {
    Finished,
    /// The client has left in good order, and may not have begun.
    Orderly,
    Stuck,
    Interrupted,
}
