//! The clock that leases on the map are measured by.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// The time on a clock that goes on while the host is suspended. On one that stopped, a lease would
/// seem to last past a change of map (R4).
#[inline]
pub fn now() -> Duration {
    #[cfg(target_os = "linux")]
    let time = clock_gettime(ClockId::Boottime);
    #[cfg(not(target_os = "linux"))]
    let time = clock_gettime(ClockId::Monotonic);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
