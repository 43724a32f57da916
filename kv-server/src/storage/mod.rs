//! Where a node's store comes from, and where it stays.

#[cfg_attr(not(target_os = "linux"), path = "no_file.rs")]
mod file;
#[cfg(target_os = "linux")]
mod identity;
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
mod lineage;
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
mod salvage;
mod snapshots;

use std::{io, path::Path, sync::Arc};

use bytesize::ByteSize;
use fabric::Region;
use layouts::{Geometry, region::Lineage};

use self::file::LockedFile;
#[cfg(feature = "simulation")]
pub use self::lineage::Ending;
pub use self::{file::StoreFile, salvage::Audit, snapshots::Snapshots};
use crate::{Config, Error};

/// Where a node's store came from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// It was made empty.
    New,
    /// It was in the region's file, whole.
    Reopened,
    /// It was in the region's file, but its host had stopped uncleanly, or the file was copied from
    /// that of a node which was running.
    Audited(Audit),
    /// It was empty, and a snapshot was loaded into it.
    Snapshot,
}

pub struct Opened {
    pub region: Arc<Region>,
    pub geometry: Geometry,
    pub origin: Origin,
    pub file: Option<StoreFile>,
    #[cfg_attr(not(feature = "cluster"), expect(dead_code))]
    pub lineage: Lineage,
}

/// The right to a node's store. Getting it is quick, takes no memory and changes no store.
pub struct Claim<'a> {
    config: &'a Config,
    file: Option<(LockedFile, &'a Path)>,
}

impl<'a> Claim<'a> {
    /// Checks the region's file, if there is one, and waits until its last node has ended.
    /// `cluster` is the mark of the one that the node is to join, or zero.
    pub fn new(config: &'a Config, cluster: u64) -> Result<Self, Error> {
        let lock = |path| {
            let file = LockedFile::lock(path, config, cluster);
            file.map(|it| (it, path)).map_err(|why| Error::region(path, why))
        };
        Ok(Self { config, file: config.region.as_deref().map(lock).transpose()? })
    }

    /// Fails with what a check finds wrong in the lineage of a store that is there already.
    #[cfg(feature = "cluster")]
    pub fn check<E: std::fmt::Display>(
        &self,
        check: impl FnOnce(&Lineage) -> Result<(), E>,
    ) -> Result<(), Error> {
        let Some((file, path)) = &self.file else { return Ok(()) };
        file.lineage().map_or(Ok(()), check).map_err(|why| Error::region(path, why))
    }

    /// Takes the memory, and makes or opens the store.
    pub fn open(self) -> Result<Opened, Error> {
        let seed = random()?;
        match self.file {
            Some((file, path)) => {
                file.open(self.config, seed).map_err(|why| Error::region(path, why))
            }
            None => in_memory(self.config, seed),
        }
    }
}

/// A seed or an identity. It is never zero, which a header has in place of none.
pub fn random() -> io::Result<u64> {
    getrandom::u64().map(|it| it.max(1)).map_err(|error| io::Error::other(error.to_string()))
}

fn in_memory(config: &Config, seed: u64) -> Result<Opened, Error> {
    let geometry = config.geometry(Config::DEFAULT_SIZE, seed)?;
    let bytes = geometry.shape().region_bytes;
    // This is slow for a large node, which would seem to hang.
    tracing::info!("taking {} of memory", ByteSize(bytes));
    let region = Arc::new(Region::create(bytes).map_err(Error::Memory)?);
    for (address, bytes) in layouts::region::format(&geometry) {
        region.write(address, &bytes).map_err(io::Error::other)?;
    }
    Ok(Opened { region, geometry, origin: Origin::New, file: None, lineage: Lineage::new(seed) })
}
