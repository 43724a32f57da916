//! What the protocol needs of its runtime, which is the real client's or the simulator's.

use fabric::{Deadline, Lane};

/// A lane, with the means to reach its session's control connection and to wait for the node.
pub trait SessionLane: Lane {
    /// Has [`Session::outgoing`](crate::state::Session::outgoing) sent, without waiting.
    fn send_messages(&self);

    /// Moves to another transport, if the session has. Nothing is in flight when this is called.
    #[inline(always)]
    fn follow_transport(&mut self, _deadline: &mut Deadline) {}

    /// Has [`Worker::tend`](super::Worker::tend) run on the session's idle lanes, and waits a moment.
    /// False if the deadline has passed.
    fn tend_other_lanes(&mut self, deadline: &mut Deadline) -> impl Future<Output = bool>;

    /// Waits until `is_ready`, which can change only when the session receives a message, begins
    /// to close or ends. False if the deadline passes first.
    fn wait_until(
        &mut self,
        is_ready: impl FnMut() -> bool,
        deadline: &mut Deadline,
    ) -> impl Future<Output = bool>;
}
