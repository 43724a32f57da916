//! A store in a file or device: whether it may be opened, and what its last node left to be done.

use std::{
    error::Error,
    io,
    path::Path,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytesize::ByteSize;
use fabric::{DeathMark, HazardPointers, Medium, Region, RegionFile, Transport};
use layouts::{
    Address, Geometry, Moment,
    region::{self, Header, HeaderError, Lineage, Status},
};

use super::{Opened, Origin, identity, lineage::Ending, salvage::salvage};
use crate::{Config, node::table};

type Refusal = Box<dyn Error + Send + Sync>;

/// A card can take this long to let go of a large region.
const EXIT_PATIENCE: Duration = Duration::from_secs(30);
/// The kernel sets the death mark before it frees the lock. So where the lock is free and the mark
/// is not set, the last node most likely runs on another file, and is not worth a long wait.
const COPY_PATIENCE: Duration = Duration::from_secs(2);

/// A file that is locked and has passed every check, and is still as it was.
pub struct LockedFile {
    file: RegionFile,
    cluster: u64,
    /// None if it holds no store yet.
    found: Option<Found>,
}

struct Found {
    header: Header,
    lineage: Lineage,
    ending: Ending,
}

#[derive(Debug)]
pub struct StoreFile {
    /// Before the file, so that the mark is set before the lock is free.
    death_mark: Option<DeathMark>,
    file: RegionFile,
    status: Status,
    lineage: Lineage,
}

impl LockedFile {
    pub fn lock(path: &Path, config: &Config, cluster: u64) -> Result<Self, Refusal> {
        let file = RegionFile::open(path)?;
        let is_dax = matches!(file.medium(), Medium::Dax(_));
        if config.flushes() && !(is_dax && Region::CAN_FLUSH) {
            return Err(
                "flushing needs a devdax device, such as /dev/dax0.0, and an x86-64 CPU".into()
            );
        }
        if file.medium() == Medium::Disk && config.network.transports.contains(&Transport::Rdma) {
            return Err(
                "a card cannot register a file on an ordinary disk; put the region on tmpfs, \
                hugetlbfs or devdax, serve shm,tcp, or keep the store in memory with a snapshot"
                    .into(),
            );
        }
        let header = file.header()?;
        let is_blank = header.is_empty()
            || header.starts_with(&Header::UNFINISHED)
            || is_dax && header.iter().all(|&it| it == 0);
        let found = match Header::parse(&header) {
            _ if is_blank => None,
            Ok(Header { status, .. }) if status.cluster != cluster => {
                return Err(match (status.cluster, cluster) {
                    (0, _) => "it is the store of a single node; join with a new region, and move its keys with `kv dump` and `kv restore`",
                    (_, 0) => "it is part of a cluster; give that with --etcd and --cluster",
                    _ => "it is part of a cluster of another name",
                }.into());
            }
            Ok(header) => {
                check(&file, config, header)?;
                Some(examine(&file, header)?)
            }
            Err(error) if is_dax => {
                return Err(format!("{error}; to start afresh, zero its first 4 KiB, as `daxio -z -l 4096 -o DEVICE` does").into());
            }
            Err(error) => return Err(error.into()),
        };
        Ok(Self { file, cluster, found })
    }

    #[cfg(feature = "cluster")]
    pub fn lineage(&self) -> Option<&Lineage> {
        self.found.as_ref().map(|it| &it.lineage)
    }

    /// `seed` is that of a new store, or the identity of one that turns out to have lost writes.
    pub fn open(self, config: &Config, seed: u64) -> Result<Opened, Refusal> {
        match self.found {
            None => create(self.file, config, seed, self.cluster),
            Some(found) => reopen(self.file, config, found, seed),
        }
    }
}

impl StoreFile {
    pub fn can_be_registered(&self) -> bool {
        self.file.medium() != Medium::Disk
    }

    /// Whether its last node ended in the middle of loading a snapshot.
    pub fn was_loading(&self) -> bool {
        self.status.is_loading
    }

    /// Whether its last node ended with the snapshot out of date.
    pub fn is_past_snapshot(&self) -> bool {
        self.status.is_past_snapshot
    }

    pub fn mark_past_snapshot(
        &mut self,
        region: &Region,
        is_past_snapshot: bool,
    ) -> io::Result<()> {
        self.store(region, Status { is_past_snapshot, ..self.status })
    }

    /// Before it is served or loaded.
    pub fn mark_in_use(&mut self, region: &Arc<Region>, is_loading: bool) -> io::Result<()> {
        let (boot, process, flushes) = (identity::boot(), identity::process(), region.flushes());
        // What an earlier node left in caches must not be taken as flushed.
        if self.status.is_in_use && flushes && !self.status.flushes {
            self.file.sync(region)?;
        }
        if self.death_mark.is_none() {
            let armed = DeathMark::arm(region.clone(), Lineage::DEATH_MARK_ADDRESS);
            let warn = |why: &io::Error| {
                tracing::warn!("a copy of the region will pass for that of a killed node: {why}")
            };
            self.death_mark = armed.inspect_err(warn).ok();
        }
        let has_death_mark = self.death_mark.is_some();
        self.store(
            region,
            Status {
                is_in_use: true,
                has_death_mark,
                flushes,
                is_loading,
                boot,
                process,
                ..self.status
            },
        )?;
        self.file.keep()
    }

    /// Saves all of it. If a stopped client may yet change it, it stays marked as in use.
    pub fn close(&mut self, region: &Region, is_quiet: bool) -> io::Result<()> {
        self.file.sync(region)?;
        self.store(region, Status { is_in_use: !is_quiet, process: (0, 0), ..self.status })
    }

    /// Saves the store's lineage. The identity is written before the successor, so that a node which
    /// dies between the two is still named by one of them.
    pub fn record(&mut self, region: &Region, lineage: &Lineage) -> io::Result<()> {
        // The partitions change with each map and only guard against waste, so no sync waits for them.
        let is_urgent =
            *lineage != Lineage { partitions: lineage.partitions.clone(), ..self.lineage.clone() };
        let Lineage { identity, is_proven, .. } = *lineage;
        self.status = Status { identity, is_proven, ..self.status };
        for (address, bytes) in
            [(Status::ADDRESS, self.status.encode())].into_iter().chain(lineage.encode())
        {
            region.write(address, &bytes).map_err(io::Error::other)?;
            region.write_back([(address, bytes.len() as u64)]);
        }
        if is_urgent {
            self.file.sync_header(region)?;
        }
        self.lineage = lineage.clone();
        Ok(())
    }

    fn store(&mut self, region: &Region, status: Status) -> io::Result<()> {
        self.status = status;
        region.write(Status::ADDRESS, &status.encode()).map_err(io::Error::other)?;
        self.file.sync_header(region)
    }

    fn opened(self, region: Arc<Region>, geometry: Geometry, origin: Origin) -> Opened {
        Opened { region, geometry, origin, lineage: self.lineage.clone(), file: Some(self) }
    }
}

fn create(file: RegionFile, config: &Config, seed: u64, cluster: u64) -> Result<Opened, Refusal> {
    let usual = if let Medium::Dax(bytes) = file.medium() { bytes } else { Config::DEFAULT_SIZE };
    let geometry = config.geometry(usual, seed)?;
    let region = file.create(geometry.shape().region_bytes, &Header::UNFINISHED)?;
    let region = Arc::new(region.flushing(config.flushes()));
    for range in region::ranges_to_zero(&geometry) {
        for start in range.clone().step_by(4096) {
            region.write(Address(start), &[0; 4096][..(range.end - start).min(4096) as usize])?;
        }
    }
    let mut writes = region::format(&geometry);
    let magic = writes.pop();
    for (address, bytes) in writes {
        region.write(address, &bytes)?;
    }
    let status = Status {
        has_huge_pages: region.huge_pages(),
        cluster,
        identity: seed,
        is_proven: true,
        ..Status::default()
    };
    region.write(Status::ADDRESS, &status.encode())?;
    file.sync(&region)?;
    magic.map(|(address, bytes)| region.write(address, &bytes)).transpose()?;
    let file = StoreFile { death_mark: None, file, status, lineage: Lineage::new(seed) };
    Ok(file.opened(region, geometry, Origin::New))
}

/// Fails unless the store suits the settings.
fn check(
    file: &RegionFile,
    config: &Config,
    Header { geometry, status }: Header,
) -> Result<(), Refusal> {
    let (bytes, needed) =
        (geometry.shape().region_bytes, file.bytes_for(geometry.shape().region_bytes));
    if file.bytes()? < needed {
        return Err(format!("it is cut short: it has {} bytes of {needed}", file.bytes()?).into());
    }
    if let Some(size) = config.size.filter(|&it| it != bytes) {
        return Err(format!(
            "its size is {} ({bytes} bytes), not {} ({size} bytes); leave the size out, or move \
             the keys to a new region with `kv dump` and `kv restore`",
            ByteSize(bytes),
            ByteSize(size)
        )
        .into());
    }
    if config.evicts().is_some_and(|it| it != geometry.shape().evicts) {
        let own = if geometry.shape().evicts { "evict" } else { "refuse" };
        return Err(format!(
            "it was made to {own} when full; leave that setting out, or move the keys to a new \
             region with `kv dump` and `kv restore`"
        )
        .into());
    }
    if config.format.is_some_and(|it| it != geometry.shape().format) {
        return Err(format!(
            "it has format {}; leave that setting out, or move the keys to a new region with \
             `kv dump` and `kv restore`",
            geometry.shape().format
        )
        .into());
    }
    if status.is_loading && config.snapshot.is_none() {
        return Err(
            "it holds only part of a snapshot; name that again, or remove the region".into()
        );
    }
    Ok(())
}

/// Waits until the store's last node has ended, and finds out how it did.
fn examine(file: &RegionFile, header: Header) -> Result<Found, Refusal> {
    let status = header.status;
    let read = || -> Result<_, Refusal> {
        let (lineage, word) =
            Lineage::parse(&file.header()?, status).ok_or(HeaderError::Damaged)?;
        Ok((lineage, status.has_death_mark.then(|| DeathMark::is_set(word))))
    };
    let is_same_boot = status.boot != 0 && status.boot == identity::boot();
    let patience = if read()?.1 == Some(false) { COPY_PATIENCE } else { EXIT_PATIENCE };
    if status.is_in_use && is_same_boot && !identity::outlive(status, patience) {
        return Err(format!(
            "its last node, process {}, has not ended; if this is a copy of that node's region, \
             take one while the node is stopped",
            status.process.0
        )
        .into());
    }
    let (lineage, has_died) = read()?;
    let ending = match has_died {
        _ if !status.is_in_use => Ending::Final,
        _ if !is_same_boot && !status.flushes => Ending::Incomplete,
        Some(true) => Ending::Final,
        Some(false) if is_same_boot => Ending::Incomplete,
        Some(false) | None => Ending::Unknown,
    };
    Ok(Found { header, lineage, ending })
}

fn reopen(
    file: RegionFile,
    config: &Config,
    Found { header: Header { geometry, status }, lineage, ending }: Found,
    unused_identity: u64,
) -> Result<Opened, Refusal> {
    let region = file.load(geometry.shape().region_bytes, status.has_huge_pages)?;
    let region = Arc::new(region.flushing(config.flushes()));
    let mut this = StoreFile { death_mark: None, file, status, lineage: lineage.clone() };
    if ending != Ending::Incomplete && table::entries(&region, geometry).all(|it| it.is_ok()) {
        let lineage = ending.apply(lineage, unused_identity);
        // An unproven store may be of release 0.1, and is then judged by when it was last served.
        // That time is recorded before this node overwrites it.
        if lineage != this.lineage || !lineage.is_proven {
            this.record(&region, &lineage)?;
        }
        return Ok(this.opened(region, geometry, Origin::Reopened));
    }
    tracing::warn!(
        "the region was not saved whole, or was copied while its node ran, so it is audited first"
    );
    let now = Moment(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64);
    // A node that dies in the audit leaves a region that is audited again.
    this.store(&region, Status { is_in_use: true, flushes: false, boot: 0, ..status })?;
    this.record(&region, &Ending::Incomplete.apply(lineage, unused_identity))?;
    let hazards = (0..geometry.shape().lanes)
        .filter_map(|it| HazardPointers::new(region.clone(), geometry, it));
    hazards.for_each(|it| _ = it.revoke());
    let audit = salvage(&region, geometry, now)?;
    tracing::warn!(
        "the audit kept {} keys, and lost {} keys and {} pages of the index; \
         any write since the last clean stop may be undone",
        audit.kept_keys,
        audit.lost_keys,
        audit.lost_pages
    );
    this.file.sync(&region)?;
    Ok(this.opened(region, geometry, Origin::Audited(audit)))
}
