//! Looks at whether this host is fit to be a node or a client.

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

/// Checks this host for a node whose region has this many bytes.
pub fn diagnose(_settings: &RdmaSettings, bytes: u64) -> Vec<Finding> {
    let mut findings = Vec::from_iter(
        why_absent(Transport::Rdma).map(|it| Finding::new(Verdict::Absent, "rdma", it)),
    );
    #[cfg(all(feature = "rdma", target_os = "linux"))]
    findings.extend(crate::rdma::diagnose(_settings, bytes));
    findings.push(match Region::check_room(bytes) {
        Ok(()) => Finding::new(Verdict::Fine, "memory", format_args!("{} MiB fit", bytes >> 20)),
        Err(why) => Finding::new(Verdict::Broken, "memory", why),
    });
    findings.push(match Region::create(2 << 20) {
        Ok(region) if region.huge_pages() => Finding::new(Verdict::Fine, "huge pages", "a region can get them"),
        Ok(_) => Finding::new(Verdict::Slow, "huge pages", format_args!(
            "a region gets none; use Linux 6.1 or later with transparent_hugepage/shmem_enabled other than deny, \
             or set some aside with `sysctl vm.nr_hugepages={}`", bytes.div_ceil(2 << 20))),
        Err(why) => Finding::new(Verdict::Broken, "huge pages", why),
    });
    findings
}
