//! A session's way through a suspension (I4).
//!
//! The node suspends a client that is late: it refuses the client's verbs, and reuses memory without
//! waiting for it. The hazard is an address or a segment from before that, used once the verbs are
//! taken again. So a suspension counts as a recall, which each lane obeys only between two pinned
//! sections. The session asks to resume when all have obeyed, and begins no section until the node
//! has said what it retired meanwhile.
//!
//! ```text
//! Running ── a lane is refused ──> Refused ── Suspended ──> Draining ── Resume ──> Resuming
//!    ^  └────────────────────────── Suspended ─────────────────^                       │
//!    └───────────────────────────────────── Resumed ───────────────────────────────────┘
//! ```

/// Where a session is on that way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Suspension {
    #[default]
    Running,
    /// The node's message has yet to come.
    Refused,
    /// Some lane or job has yet to let go.
    Draining,
    Resuming,
}
