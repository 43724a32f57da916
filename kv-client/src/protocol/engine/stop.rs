//! Why work on a lane did not finish.

use layouts::control::Contents;

use crate::Error;

/// Why work on a lane did not finish.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stop {
    /// The deadline passed.
    TimedOut,
    /// The deadline passed in a wait for memory, of which the node is short.
    NoMemoryInTime,
    /// The deadline passed in a suspension, which cannot end while another lane is in a section.
    BehindOtherLane,
    /// The session has ended. What was not finished can be tried in another.
    Disconnected,
    /// The node has refused the verbs. The engine runs a call again once the session has resumed, so
    /// only a job ends with this.
    Suspended,
    /// Trying again would not help.
    Failed(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// Memory that some work needs, and that the session does not have in hand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shortage {
    /// What it is for.
    pub contents: Contents,
    /// How much is needed in one segment.
    pub bytes: u32,
}

/// Why work that allocates left its pinned section.
#[derive(Debug)]
pub enum Abort {
    Stop(Stop),
    /// The work can start again once the worker has waited for this memory.
    Starved(Shortage),
}

impl<E: Into<Stop>> From<E> for Abort {
    fn from(error: E) -> Self {
        Self::Stop(error.into())
    }
}

impl From<Shortage> for Abort {
    fn from(shortage: Shortage) -> Self {
        Self::Starved(shortage)
    }
}

/// A batch that did not complete.
#[derive(Debug)]
pub struct FailedBatch {
    pub stop: Stop,
    /// Whether the outcome of its compare-and-swaps is unknown.
    pub may_have_run: bool,
}

impl From<FailedBatch> for Stop {
    fn from(failure: FailedBatch) -> Self {
        failure.stop
    }
}
