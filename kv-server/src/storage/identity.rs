//! Which boot of its host, and which process, a node is.

use std::{fs, time::Duration};

use layouts::region::Status;
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::{Pid, PidfdFlags, pidfd_open},
};

/// Zero if the kernel does not say, which then counts as a new boot each time.
pub fn boot() -> u128 {
    let text = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    u128::from_str_radix(&text.trim().replace('-', ""), 16).unwrap_or(0)
}

pub fn process() -> (u64, u64) {
    let id = std::process::id().into();
    (id, start_of(id).unwrap_or(0))
}

fn start_of(id: u64) -> Option<u64> {
    let text = fs::read_to_string(format!("/proc/{id}/stat")).ok()?;
    text.rsplit_once(')')?.1.split_whitespace().nth(19)?.parse().ok()
}

/// A process that is killed may lose its lock before its queue pairs, so this waits for its end.
/// False if it is still there.
pub fn outlive(Status { process: (id, start), .. }: Status, patience: Duration) -> bool {
    let handle =
        Pid::from_raw(id as i32 & i32::MAX).and_then(|it| pidfd_open(it, PidfdFlags::empty()).ok());
    let Some(handle) = handle.filter(|_| (id, start) != process() && start_of(id) == Some(start))
    else {
        return true;
    };
    let limit = Timespec::try_from(patience).ok();
    rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&handle, PollFlags::IN)], limit.as_ref()))
        != Ok(0)
}
