//! The CPU time of a host's own threads, apart from the rest of its process.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use rustix::time::{ClockId, clock_gettime};

/// What the calling thread has used.
pub fn thread_cpu_micros() -> u64 {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    time.tv_sec as u64 * 1_000_000 + time.tv_nsec as u64 / 1000
}

/// The total that some threads have reported.
#[derive(Clone, Debug, Default)]
pub(crate) struct CpuTotal(Arc<AtomicU64>);

impl CpuTotal {
    pub(crate) fn micros(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    /// A meter for one new thread.
    pub(crate) fn meter(&self) -> CpuMeter {
        CpuMeter { total: self.clone(), reported_micros: 0 }
    }
}

/// One thread's part of a total. Each thread reads its own clock, since not every system lets it
/// read another's.
#[derive(Debug)]
pub(crate) struct CpuMeter {
    total: CpuTotal,
    reported_micros: u64,
}

impl CpuMeter {
    /// Adds what the calling thread has used since it last reported. This is a system call.
    pub(crate) fn report(&mut self) {
        let micros = thread_cpu_micros();
        self.total.0.fetch_add(micros.saturating_sub(self.reported_micros), Ordering::Relaxed);
        self.reported_micros = micros;
    }
}
