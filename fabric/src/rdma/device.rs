//! An open device, with what all the client lanes of this process share on it.

use std::{
    fs,
    ptr::NonNull,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use memmap2::{MmapOptions, MmapRaw};
use rustix::thread::{CpuSet, sched_getaffinity};

use super::{
    Error,
    pinned_areas::PinnedAreas,
    requests::Buffer,
    verbs::{Context, Domain, Registration},
};

pub const PAGE_BYTES: usize = 4096;

#[derive(Debug)]
pub struct Device {
    /// That of every client lane, so that a buffer is pinned once for each card. A node's region is
    /// never in it.
    pub domain: Arc<Domain>,
    pub pinned: PinnedAreas,
    pub numa_node: Option<u32>,
    /// The CPUs of that node.
    local_cpus: Option<CpuSet>,
    /// The client lanes on each port.
    lanes: Box<[AtomicUsize]>,
    /// Takes the data of READs that are posted only to order WRITEs. Nothing reads it.
    scratch: OnceLock<(Registration, MmapRaw)>,
}

impl Device {
    pub fn new(context: Arc<Context>) -> Result<Arc<Self>, Error> {
        let read = |file| fs::read_to_string(context.sysfs().join("device").join(file)).ok();
        Ok(Arc::new(Self {
            numa_node: read("numa_node").and_then(|it| it.trim().parse().ok()),
            local_cpus: read("local_cpulist").and_then(|it| cpu_list(&it)),
            lanes: (0..=context.attributes.phys_port_cnt).map(|_| AtomicUsize::new(0)).collect(),
            scratch: OnceLock::new(),
            pinned: PinnedAreas::default(),
            domain: Domain::new(context)?,
        }))
    }

    pub fn context(&self) -> &Arc<Context> {
        self.domain.context()
    }

    /// Whether the calling thread runs only on this card's NUMA node.
    pub fn is_near(&self) -> bool {
        let (Some(local), Ok(allowed)) = (&self.local_cpus, sched_getaffinity(None)) else {
            return false;
        };
        (0..CpuSet::MAX_CPU).all(|cpu| local.is_set(cpu) || !allowed.is_set(cpu))
    }

    pub fn lanes_on(&self, port: u8) -> usize {
        self.lanes[usize::from(port)].load(Relaxed)
    }

    /// Counts a lane on a port, until the result is dropped.
    pub fn count_lane(self: &Arc<Self>, port: u8) -> CountedLane {
        self.lanes[usize::from(port)].fetch_add(1, Relaxed);
        CountedLane { device: self.clone(), port }
    }

    pub fn pin_scratch(&self) -> Result<(), Error> {
        if self.scratch.get().is_none() {
            let page = page()?;
            let start = NonNull::new(page.as_mut_ptr()).expect("a mapping is not at zero");
            let bytes = NonNull::slice_from_raw_parts(start, PAGE_BYTES);
            _ = self.scratch.set((Registration::local(&self.domain, bytes)?, page));
        }
        Ok(())
    }

    /// None before [`Self::pin_scratch`].
    pub fn scratch(&self) -> Option<Buffer> {
        let (registration, page) = self.scratch.get()?;
        Some(Buffer { start: page.as_ptr().addr() as u64, key: registration.local_key() })
    }
}

/// A page that shares nothing with the heap.
pub fn page() -> Result<MmapRaw, Error> {
    let mapped = MmapOptions::new().len(PAGE_BYTES).map_anon();
    mapped.map(MmapRaw::from).map_err(|cause| Error::Verb { call: "mmap", cause })
}

#[derive(Debug)]
pub struct CountedLane {
    device: Arc<Device>,
    port: u8,
}

impl Drop for CountedLane {
    fn drop(&mut self) {
        self.device.lanes[usize::from(self.port)].fetch_sub(1, Relaxed);
    }
}

/// Parses the kernel's form, such as `0-15,32-47`.
pub(super) fn cpu_list(text: &str) -> Option<CpuSet> {
    let mut set = CpuSet::new();
    for range in text.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let last = last.parse::<usize>().ok()?.min(CpuSet::MAX_CPU - 1);
        (first.parse().ok()?..=last).for_each(|cpu| set.set(cpu));
    }
    Some(set)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_cpus_has_ranges_and_single_numbers() {
        let set = cpu_list("0-2,7,9-9999\n").unwrap();
        assert_eq!(Vec::from_iter((0..11).filter(|&it| set.is_set(it))), [0, 1, 2, 7, 9, 10]);
        assert!(cpu_list("\n").is_none());
    }
}
