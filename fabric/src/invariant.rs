//! Assertions of the protocol's invariants, which cost a release nothing.

/// Whether [`invariant!`](crate::invariant!) checks: in debug builds, and in the simulator's at any
/// level of optimisation.
#[doc(hidden)]
pub const CHECKS_INVARIANTS: bool = cfg!(any(debug_assertions, feature = "simulation"));

/// Like `assert!`, in debug builds and in the simulator. The condition must hold whatever the region
/// or a peer holds or sends: damage is an error, and never a panic.
#[macro_export]
macro_rules! invariant {
    ($($argument:tt)+) => {
        if $crate::CHECKS_INVARIANTS {
            assert!($($argument)+);
        }
    };
}
