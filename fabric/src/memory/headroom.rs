//! How much more memory this process can take. Asked for more, the kernel would kill some process
//! instead of failing the call.

use std::{fs, io, path::Path};

const MIB: u64 = 1 << 20;

/// What a node needs beside its region: its heap and buffers, and the kernel's tables for each page.
fn overhead(region_bytes: u64) -> u64 {
    16 * MIB + region_bytes / 200
}

/// Fails unless a node can take the `lacking` bytes of its region that it does not have yet.
pub(super) fn check(region_bytes: u64, lacking: u64) -> io::Result<()> {
    let overhead = overhead(region_bytes);
    let least = bounds("/".as_ref()).into_iter().min();
    let Some((available, bound)) = least.filter(|it| it.0 < lacking.saturating_add(overhead))
    else {
        return Ok(());
    };
    let why = format!(
        "a region of {} MiB does not fit: it needs {} MiB more, the node itself {} MiB, and {} MiB \
         of memory is available {bound}; choose a smaller size, or make more available",
        region_bytes.div_ceil(MIB),
        lacking.div_ceil(MIB),
        overhead.div_ceil(MIB),
        available / MIB,
    );
    Err(io::Error::new(io::ErrorKind::OutOfMemory, why))
}

/// The names of a memory controller's figures in one version of control groups.
struct Controller {
    mount: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// In `memory.stat`: what the kernel frees before it kills. Files on tmpfs are not among it.
    reclaimable: &'static [&'static str],
}

const V1: Controller = Controller {
    mount: "sys/fs/cgroup/memory",
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    reclaimable: &["total_active_file", "total_inactive_file"],
};

const V2: Controller = Controller {
    mount: "sys/fs/cgroup",
    limit: "memory.max",
    usage: "memory.current",
    reclaimable: &["active_file", "inactive_file", "slab_reclaimable"],
};

impl Controller {
    /// What is left of a group's limit, if it has one.
    fn headroom(&self, group: &Path) -> Option<(u64, String)> {
        let number = |name| read(&group.join(name)).trim().parse::<u64>().ok();
        let (limit, stat) = (number(self.limit)?, read(&group.join("memory.stat")));
        // Version 1 gives this even where a container cannot see the groups above its own.
        let limit = limit.min(field(&stat, "hierarchical_memory_limit").unwrap_or(limit));
        let reclaimable = self.reclaimable.iter().filter_map(|name| field(&stat, name)).sum();
        let used = number(self.usage).unwrap_or(0).saturating_sub(reclaimable);
        let bound = format!(
            "in the control group {group:?}, which uses {} MiB of {} MiB",
            used.div_ceil(MIB),
            limit / MIB
        );
        Some((limit.saturating_sub(used), bound))
    }
}

/// The bytes available on the host and in each control group above this process, and where.
fn bounds(root: &Path) -> Vec<(u64, String)> {
    let host = field(&read(&root.join("proc/meminfo")), "MemAvailable:");
    let mut bounds = Vec::from_iter(host.map(|kib| (kib << 10, "on this host".to_owned())));
    for line in read(&root.join("proc/self/cgroup")).lines() {
        let (controller, group) = match line.split_once(':').and_then(|it| it.1.split_once(":/")) {
            Some(("", group)) => (V2, group),
            Some((names, group)) if names.split(',').any(|it| it == "memory") => (V1, group),
            _ => continue,
        };
        let groups = Path::new(group).ancestors().map(|it| root.join(controller.mount).join(it));
        bounds.extend(groups.filter_map(|it| controller.headroom(&it)));
    }
    bounds
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

/// The number after a name that starts a line.
fn field(text: &str, name: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines
        .find_map(|mut words| words.next().filter(|&it| it == name).and(words.next())?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_group_above_counts_what_it_uses_but_not_its_page_cache() {
        let versions = [
            ("0::/outer/inner", V2, "shmem 300\ninactive_file 150\nactive_file 50"),
            ("4:cpu,memory:/outer/inner", V1, "active_file 1\ntotal_active_file 200"),
        ];
        for (membership, Controller { mount, limit, usage, .. }, stat) in versions {
            let root = tempfile::tempdir().unwrap();
            for (name, text) in [
                ("proc/meminfo".to_owned(), "MemFree: 1 kB\nMemAvailable:   2 kB"),
                ("proc/self/cgroup".to_owned(), membership),
                (format!("{mount}/outer/inner/{limit}"), "800\n"),
                (format!("{mount}/outer/inner/{usage}"), "100\n"),
                (format!("{mount}/outer/{limit}"), "1000\n"),
                (format!("{mount}/outer/{usage}"), "900\n"),
                (format!("{mount}/outer/memory.stat"), stat),
                (format!("{mount}/{limit}"), "max\n"),
            ] {
                let path = root.path().join(name);
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                fs::write(path, text).unwrap();
            }
            assert_eq!(Vec::from_iter(bounds(root.path()).iter().map(|it| it.0)), [2048, 700, 300]);
        }
    }
}
