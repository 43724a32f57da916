//! Has a node take its memory from its card's NUMA node. Across sockets, each verb is slower.

use std::{ffi::c_ulong, ptr, sync::Arc};

use super::{choice, devices::Devices, ports};
use crate::RdmaSettings;

/// One bit for each NUMA node.
type NodeMask = [c_ulong; 16];

/// While this lives, the thread that made it prefers that node's memory.
#[derive(Debug)]
pub struct NearCard {
    /// So that the node does not open them again.
    _devices: Arc<Devices>,
    has_set_policy: bool,
}

impl NearCard {
    pub fn new(settings: &RdmaSettings) -> Option<Self> {
        let (settings, devices) = (settings.or_environment().ok()?, Devices::of_process().ok()?);
        let device = match ports::find(&devices, &settings).ok().and_then(choice::node_port) {
            Some(port) => Some(port.device),
            // The port of a device that was named may come up later.
            None => settings
                .device
                .as_deref()
                .and_then(|name| devices.open(Some(name)).ok()?.pop()?.ok()),
        };
        // An operator who has set a policy, with numactl or systemd, knows better.
        let node = device.and_then(|it| it.numa_node).filter(|_| has_default_policy());
        let has_set_policy = node.is_some_and(|node| {
            let mut mask = NodeMask::default();
            let Some(word) = mask.get_mut((node / c_ulong::BITS) as usize) else { return false };
            *word = 1 << (node % c_ulong::BITS);
            tracing::debug!("taking memory from NUMA node {node}, which has the card");
            set_policy(libc::MPOL_PREFERRED, &mask)
        });
        Some(Self { _devices: devices, has_set_policy })
    }
}

impl Drop for NearCard {
    fn drop(&mut self) {
        if self.has_set_policy {
            set_policy(libc::MPOL_DEFAULT, &NodeMask::default());
        }
    }
}

fn has_default_policy() -> bool {
    let (mut mode, none) = (0, ptr::null_mut::<c_ulong>());
    // SAFETY: it only writes the mode.
    let code = unsafe {
        libc::syscall(libc::SYS_get_mempolicy, &raw mut mode, none, 0usize, none, 0usize)
    };
    code == 0 && mode == libc::MPOL_DEFAULT
}

fn set_policy(mode: libc::c_int, mask: &NodeMask) -> bool {
    // SAFETY: it only reads that many bits of the mask.
    unsafe {
        libc::syscall(libc::SYS_set_mempolicy, mode, mask.as_ptr(), 8 * size_of_val(mask)) == 0
    }
}
