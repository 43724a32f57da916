//! What the node knows of each client: what it owes, what it holds, and its job.

use std::{collections::BTreeSet, time::Duration};

use layouts::{Epoch, SegmentId, control::Keep};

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

    pub fn owes(&self, duty: Duty) -> bool {
        self.asked[duty as usize].is_some()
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

/// A fenced `shm` client whose last batch may still land.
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
