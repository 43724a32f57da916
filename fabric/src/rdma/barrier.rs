//! Waits for the packets that Soft-RoCE has in hand.
//!
//! The driver checks a queue pair's rights and then carries the packet out, and a change of rights
//! does not wait for that. But it does not sleep in between. So unless the kernel preempts its own
//! code, a CPU that has since run this thread has finished its packet.

use std::{fs, io};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::device::cpu_list;

/// Runs the calling thread on each CPU in turn. Fails if it may not use them all.
pub fn visit_every_cpu() -> io::Result<()> {
    let online = cpu_list(&fs::read_to_string("/sys/devices/system/cpu/online")?);
    let (online, own) = (online.ok_or(io::ErrorKind::InvalidData)?, sched_getaffinity(None)?);
    let visited = (0..CpuSet::MAX_CPU).filter(|&cpu| online.is_set(cpu)).try_for_each(|cpu| {
        let mut only = CpuSet::new();
        only.set(cpu);
        sched_setaffinity(None, &only)
    });
    Ok(sched_setaffinity(None, &own).and(visited)?)
}
