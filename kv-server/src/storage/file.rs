//! A store in a file or device: whether it may be opened, and what its last node left to be done.

use std::{error::Error, io, path::Path, sync::Arc, time::SystemTime};

use bytesize::ByteSize;
use fabric::{Marks, Medium, Region, RegionFile, Transport};
use layouts::{
    Address, Geometry, Moment,
    region::{self, Header, Status},
};

use super::{Opened, Origin, identity, salvage::salvage};
use crate::{Config, node::table};

type Refusal = Box<dyn Error + Send + Sync>;

#[derive(Debug)]
pub struct StoreFile {
    file: RegionFile,
    status: Status,
}

impl StoreFile {
    /// Changes nothing unless every check has passed.
    pub fn open(path: &Path, config: &Config, seed: u64, cluster: u64) -> Result<Opened, Refusal> {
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
        let (region, geometry, status, origin) = match Header::parse(&header) {
            _ if is_blank => create(&file, config, seed, cluster)?,
            Ok(Header { status, .. }) if status.cluster != cluster => {
                return Err(match (status.cluster, cluster) {
                    (0, _) => "it is the store of a single node; join with a new region, and move its keys with `kv dump` and `kv restore`",
                    (_, 0) => "it is part of a cluster; give that with --etcd and --cluster",
                    _ => "it is part of a cluster of another name",
                }.into());
            }
            Ok(header) => reopen(&file, config, header, seed)?,
            Err(error) if is_dax => {
                return Err(format!("{error}; to start afresh, zero its first 4 KiB, as `daxio -z -l 4096 -o DEVICE` does").into());
            }
            Err(error) => return Err(error.into()),
        };
        let file = Some(Self { file, status });
        Ok(Opened { region, geometry, origin, file, identity: status.identity })
    }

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
    pub fn mark_in_use(&mut self, region: &Region, is_loading: bool) -> io::Result<()> {
        let (boot, process, flushes) = (identity::boot(), identity::process(), region.flushes());
        // What an earlier node left in caches must not be taken as flushed.
        if self.status.is_in_use && flushes && !self.status.flushes {
            self.file.sync(region)?;
        }
        self.store(
            region,
            Status { is_in_use: true, flushes, is_loading, boot, process, ..self.status },
        )?;
        self.file.keep()
    }

    /// Saves all of it. If a stopped client may yet change it, it stays marked as in use.
    pub fn close(&mut self, region: &Region, is_quiet: bool) -> io::Result<()> {
        self.file.sync(region)?;
        self.store(region, Status { is_in_use: !is_quiet, process: (0, 0), ..self.status })
    }

    fn store(&mut self, region: &Region, status: Status) -> io::Result<()> {
        self.status = status;
        region.write(Status::ADDRESS, &status.encode()).map_err(io::Error::other)?;
        self.file.sync_header(region)
    }
}

type Parts = (Arc<Region>, Geometry, Status, Origin);

fn create(file: &RegionFile, config: &Config, seed: u64, cluster: u64) -> Result<Parts, Refusal> {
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
        ..Status::default()
    };
    region.write(Status::ADDRESS, &status.encode())?;
    file.sync(&region)?;
    magic.map(|(address, bytes)| region.write(address, &bytes)).transpose()?;
    Ok((region, geometry, status, Origin::New))
}

fn reopen(
    file: &RegionFile,
    config: &Config,
    Header { geometry, status }: Header,
    new_identity: u64,
) -> Result<Parts, Refusal> {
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
    if status.is_loading && config.snapshot.is_none() {
        return Err(
            "it holds only part of a snapshot; name that again, or remove the region".into()
        );
    }
    let is_same_boot = status.boot != 0 && status.boot == identity::boot();
    if status.is_in_use && is_same_boot && !identity::outlive(status) {
        return Err(format!("its last node, process {}, has not ended", status.process.0).into());
    }
    let region = Arc::new(file.load(bytes, status.has_huge_pages)?.flushing(config.flushes()));
    let is_whole = !status.is_in_use || is_same_boot || status.flushes;
    if is_whole && table::entries(&region, geometry).all(|it| it.is_ok()) {
        return Ok((region, geometry, status, Origin::Reopened));
    }
    tracing::warn!("the region was not saved whole, so it is audited first");
    let status = Status { identity: new_identity, ..status };
    let now = Moment(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64);
    region.write(
        Status::ADDRESS,
        &Status { is_in_use: true, flushes: false, boot: 0, ..status }.encode(),
    )?;
    file.sync_header(&region)?;
    let marks =
        (0..geometry.shape().lanes).filter_map(|it| Marks::new(region.clone(), geometry, it));
    marks.for_each(|it| _ = it.revoke());
    let audit = salvage(&region, geometry, now)?;
    tracing::warn!(
        "the audit kept {} keys, and lost {} keys and {} pages of the index; \
         any write since the last clean stop may be undone",
        audit.kept_keys,
        audit.lost_keys,
        audit.lost_pages
    );
    file.sync(&region)?;
    Ok((region, geometry, status, Origin::Audited(audit)))
}
