//! What the protocol needs of its runtime, which is the real client's or the simulator's.

use fabric::{Deadline, Lane};

/// A lane, with the means to reach its session's control connection and to wait for the node.
pub trait SessionLane: Lane {
    /// Has [`Session::outgoing`](crate::state::Session::outgoing) sent, without waiting.
    fn send_messages(&self);

    /// Moves to another transport, if the session has. Nothing is in flight when this is called. False
    /// if the lane is finished, and the deadline has passed before another could be opened.
    fn follow_transport(&mut self, deadline: &mut Deadline) -> bool;

    /// Whether the work with this deadline has taken longer than the node waits for a late client.
    fn is_slow(&self, deadline: &mut Deadline) -> bool;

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
