//! Looks at whether this host is fit to be a node or a client.

use std::path::Path;

use layouts::Transport;

use crate::{RdmaSettings, Region, settings::why_absent};

/// How one check came out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict {
    /// Nothing needs doing.
    Fine,
    /// It works, but could be faster.
    Slow,
    /// This host has no RDMA at all.
    Absent,
    /// Something does not work.
    Broken,
}

/// The result of one check. Unless it is fine, its text names the fix.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Finding {
    pub verdict: Verdict,
    pub subject: &'static str,
    pub text: String,
}

impl Finding {
    /// Makes one.
    pub fn new(verdict: Verdict, subject: &'static str, text: impl ToString) -> Self {
        Self { verdict, subject, text: text.to_string() }
    }
}

/// Checks this host for a node whose region has this many bytes, in memory or in a file.
pub fn diagnose(_settings: &RdmaSettings, bytes: u64, file: Option<&Path>) -> Vec<Finding> {
    let mut findings = Vec::from_iter(
        why_absent(Transport::Rdma).map(|it| Finding::new(Verdict::Absent, "rdma", it)),
    );
    #[cfg(all(feature = "rdma", target_os = "linux"))]
    findings.extend(crate::rdma::diagnose(_settings, bytes));
    match Region::check_room(bytes, file) {
        Ok(has_huge_pages) => findings.extend([
            Finding::new(
                Verdict::Fine,
                "memory",
                format_args!("there is room for {} MiB", bytes >> 20),
            ),
            match has_huge_pages {
                true => Finding::new(Verdict::Fine, "huge pages", "a region can get them"),
                false => {
                    Finding::new(Verdict::Slow, "huge pages", advice_on_huge_pages(bytes, file))
                }
            },
        ]),
        Err(why) => findings.push(Finding::new(Verdict::Broken, "memory", why)),
    }
    findings
}

/// The names of this host's RDMA devices that have a usable port.
pub fn rdma_devices(_settings: &RdmaSettings) -> Vec<String> {
    #[cfg(all(feature = "rdma", target_os = "linux"))]
    return crate::rdma::usable_devices(_settings).unwrap_or_default();
    #[cfg(not(all(feature = "rdma", target_os = "linux")))]
    Vec::new()
}

fn advice_on_huge_pages(bytes: u64, file: Option<&Path>) -> String {
    let pages = bytes.div_ceil(2 << 20);
    let place =
        if file.is_some() { ", and put the region on tmpfs or hugetlbfs to match" } else { "" };
    format!(
        "a region of this size gets none; use Linux 6.1 or later with \
         transparent_hugepage/shmem_enabled other than deny, or set enough aside for all of it with \
         `sysctl vm.nr_hugepages={pages}`, plus any in use{place}"
    )
}
