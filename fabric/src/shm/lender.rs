//! Lends hazard pointers to lanes, and knows when a holder has let go of them for good.
//!
//! Each loan is a lock on the hazard pointers' bytes of the region's file. The lock belongs to an
//! open file description that only the client has, so the kernel drops it just when the lane is
//! dropped or its process has ended, in whatever namespace. The node keeps no descriptor for a
//! lane.

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    io,
    os::fd::{AsRawFd, RawFd},
    sync::Arc,
};

use layouts::{
    ClientId, Geometry, SegmentId,
    control::{Access, Answer},
    region::HAZARD_BYTES,
};

use crate::{HazardPointers, Region, tickets::check_lane_count};

/// The kernel walks every lock to test one, so a request tests no more than this many.
const MOST_PROBES: usize = 512;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Loan {
    /// To be revoked with this client, unless it has let go.
    Live(ClientId),
    /// Revoked in the middle of a batch, and watched until that ends.
    Stalled,
    /// Free as soon as no one holds its lock.
    Over,
}

pub(crate) struct Lender {
    region: Arc<Region>,
    geometry: Geometry,
    /// The region's file, which `region` keeps open.
    file: RawFd,
    loans: Vec<Loan>,
    /// For each client, its lanes that are `Live` or `Stalled`.
    lanes: HashMap<ClientId, Vec<u32>>,
    suspended: HashSet<ClientId>,
    /// Where the search for free hazard pointers goes on.
    next: u32,
    is_closed: bool,
}

impl Lender {
    /// None if the region is private to this process.
    pub(crate) fn new(region: Arc<Region>, geometry: Geometry) -> Option<Self> {
        let file = region.file()?.as_raw_fd();
        let loans = vec![Loan::Over; geometry.shape().lanes as usize];
        Some(Self {
            region,
            geometry,
            file,
            loans,
            lanes: HashMap::new(),
            suspended: HashSet::new(),
            next: 0,
            is_closed: false,
        })
    }

    /// Takes every lane as one client's, for an earlier node may have lent any.
    pub(crate) fn inherit(&mut self, client: ClientId) {
        self.lanes.insert(client, (0..self.loans.len() as u32).collect());
    }

    /// Revokes every lane. Says whether no batch is still under way.
    pub(crate) fn revoke_all(&mut self) -> bool {
        let clients: Vec<_> = self.lanes.keys().copied().collect();
        clients.into_iter().for_each(|client| _ = self.revoke(client));
        self.lanes.is_empty()
    }

    /// Lends no more, unless a lane is out. Says whether it is closed.
    #[cfg(feature = "rdma")]
    pub(crate) fn close_if_idle(&mut self) -> bool {
        self.is_closed |= self.lanes.is_empty();
        self.is_closed
    }

    /// Finds hazard pointers for one more lane. They are the client's until it closes the file.
    pub(crate) fn lend(&mut self, client: ClientId, access: Access) -> Answer<(u32, File)> {
        if self.is_closed {
            return Err("it now serves rdma in place of shm".into());
        }
        let count = |lender: &Self| check_lane_count(lender.lanes.get(&client).map_or(0, Vec::len));
        if count(self).is_err() {
            self.keep(client, Self::is_held);
            count(self)?;
        }
        let claim = self.reopen(access)?;
        let kind = if access == Access::Read { libc::F_RDLCK } else { libc::F_WRLCK };
        let total = self.loans.len() as u32;
        let all = (self.next..total).chain(0..self.next);
        let over = all.clone().filter(|&lane| self.loans[lane as usize] == Loan::Over);
        let live = all.filter(|&lane| matches!(self.loans[lane as usize], Loan::Live(_)));
        let found = (over.chain(live).take(MOST_PROBES))
            .filter(|&lane| !self.is_held(lane))
            .find(|&lane| self.lock(claim.as_raw_fd(), libc::F_OFD_SETLK, kind as _, lane).is_ok());
        let Some(lane) = found else {
            self.next = (self.next + MOST_PROBES as u32) % total;
            return Err(format!("all of its {total} shm lanes are in use; close some, or use tcp"));
        };
        if let Loan::Live(earlier) = self.loans[lane as usize] {
            self.keep(earlier, |_, other| other != lane);
        }
        self.hazards(lane).reset();
        if self.suspended.contains(&client) {
            self.hazards(lane).suspend();
        }
        self.loans[lane as usize] = Loan::Live(client);
        self.lanes.entry(client).or_default().push(lane);
        self.next = lane + 1;
        Ok((lane, claim))
    }

    /// Revokes a client's lanes, and returns in order what its stalled batches have published.
    pub(crate) fn revoke(&mut self, client: ClientId) -> Vec<SegmentId> {
        let mut pinned = Vec::new();
        self.suspended.remove(&client);
        self.keep(client, |lender, lane| {
            let published = lender.hazards(lane).revoke();
            let stalled = !published.is_empty() && lender.is_held(lane);
            if stalled {
                pinned.extend(published);
            }
            stalled
        });
        for &lane in self.lanes.get(&client).into_iter().flatten() {
            self.loans[lane as usize] = Loan::Stalled;
        }
        pinned.sort_unstable();
        pinned.dedup();
        pinned
    }

    /// Like [`Self::revoke`], but the client keeps its lanes, and those that it opens are suspended too.
    pub(crate) fn suspend(&mut self, client: ClientId) -> Vec<SegmentId> {
        self.suspended.insert(client);
        let mut pinned = Vec::from_iter(self.hazards_of(client).flat_map(|it| it.suspend()));
        pinned.sort_unstable();
        pinned.dedup();
        pinned
    }

    pub(crate) fn resume(&mut self, client: ClientId) {
        self.suspended.remove(&client);
        self.hazards_of(client).for_each(|it| it.resume());
    }

    fn hazards_of(&self, client: ClientId) -> impl Iterator<Item = HazardPointers> {
        self.lanes.get(&client).into_iter().flatten().map(|&lane| self.hazards(lane))
    }

    /// Whether all of a revoked client's stalled batches have ended.
    pub(crate) fn release(&mut self, client: ClientId) -> bool {
        self.keep(client, |lender, lane| !lender.hazards(lane).is_clear() && lender.is_held(lane));
        !self.lanes.contains_key(&client)
    }

    /// Ends those of a client's loans that are not `wanted`.
    fn keep(&mut self, client: ClientId, mut wanted: impl FnMut(&Self, u32) -> bool) {
        let lanes = self.lanes.remove(&client).unwrap_or_default();
        let (kept, over): (Vec<u32>, _) = lanes.into_iter().partition(|&lane| wanted(self, lane));
        for lane in over {
            self.loans[lane as usize] = Loan::Over;
        }
        if !kept.is_empty() {
            self.lanes.insert(client, kept);
        }
    }

    fn hazards(&self, lane: u32) -> HazardPointers {
        HazardPointers::new(self.region.clone(), self.geometry, lane)
            .expect("the geometry fits the region")
    }

    /// A new description of the region's file. A duplicate would share the node's locks.
    pub(crate) fn reopen(&self, access: Access) -> Answer<File> {
        let path = format!("/proc/self/fd/{}", self.file);
        let opened = File::options().read(true).write(access == Access::Write).open(path);
        opened.map_err(|why| format!("it cannot open its region through /proc: {why}"))
    }

    /// Whether a lane's holder may still run. In doubt, it may.
    fn is_held(&self, lane: u32) -> bool {
        let found = self.lock(self.file, libc::F_OFD_GETLK, libc::F_WRLCK as _, lane);
        !found.is_ok_and(|lock| libc::c_int::from(lock.l_type) == libc::F_UNLCK)
    }

    fn lock(
        &self,
        file: RawFd,
        command: libc::c_int,
        kind: libc::c_short,
        lane: u32,
    ) -> io::Result<libc::flock> {
        // SAFETY: it is a C struct of integers.
        let mut lock: libc::flock = unsafe { std::mem::zeroed() };
        lock.l_type = kind;
        lock.l_whence = libc::SEEK_SET as _;
        lock.l_start = self.geometry.hazard_pointers(lane).ok_or(io::ErrorKind::NotFound)?.0 as _;
        lock.l_len = HAZARD_BYTES as _;
        // SAFETY: both commands take a pointer to one `flock`.
        match unsafe { libc::fcntl(file, command, &raw mut lock) } {
            0 => Ok(lock),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

impl Drop for Lender {
    fn drop(&mut self) {
        self.revoke_all();
    }
}
