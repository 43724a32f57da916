//! Putting a call off, so that it waits with no pin and no lane, and holds back no other call.

use std::mem::take;

use super::outcome::CallResult;

/// Why a call was put off. A node of a cluster is named by its identity, and a lone node by zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Holdup {
    /// It needs no memory, and only comes after a call on its key that was put off.
    Order,
    /// It keeps losing its CAS to other writers of its key.
    Contention,
    /// It is a merged increment, and some of its parts might overflow.
    Overflow,
    /// It would have to wait for memory from this node.
    Memory(u64),
    /// This node of a cluster is slow to answer, or cannot be reached.
    #[cfg_attr(not(feature = "cluster"), expect(dead_code))]
    Node(u64),
    /// It waits for a cluster's map to change, or to be confirmed.
    #[cfg_attr(not(feature = "cluster"), expect(dead_code))]
    Map,
}

impl Holdup {
    /// Makes the calls that were put off pending again. Returns the holdup that their next attempt goes by.
    pub fn resume_all(results: &mut [CallResult]) -> Option<Self> {
        // An overflow outranks contention, since merging the calls again would only meet it again.
        let resume = |it: &mut CallResult| take(&mut it.outcome).holdup();
        results.iter_mut().filter(|it| it.outcome.holdup().is_some()).filter_map(resume).max()
    }
}

/// What a call does when it needs memory that its session does not have in hand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnShortage {
    /// Its whole window waits for the node.
    Wait,
    /// It is put off.
    PutOff,
}

/// What a window is given whose calls have different callers. It puts off the calls that would wait.
#[derive(Clone, Copy)]
pub struct Hurry<'a> {
    /// The one holdup that it does wait for. All of its calls have been put off by that.
    pub waits_for: Option<Holdup>,
    /// Is shown the results and values so far, before a cluster's window waits with some calls
    /// unfinished. A write that is in flight cannot be put off.
    pub before_wait: &'a BeforeWait<'a>,
}

/// See [`Hurry::before_wait`].
pub type BeforeWait<'a> = dyn Fn(&[CallResult], &[u8], Holdup) + 'a;

impl Hurry<'_> {
    /// What its calls do that lack memory on a node.
    pub fn on_shortage(&self, node: u64) -> OnShortage {
        match self.waits_for {
            // A call must not be passed to and fro between the two queues of one node.
            Some(Holdup::Memory(it) | Holdup::Node(it)) if it == node => OnShortage::Wait,
            _ => OnShortage::PutOff,
        }
    }
}
