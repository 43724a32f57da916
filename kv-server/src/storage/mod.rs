//! Where a node's store comes from, and where it stays.

#[cfg_attr(not(target_os = "linux"), path = "no_file.rs")]
mod file;
#[cfg(target_os = "linux")]
mod identity;
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
mod salvage;
mod snapshots;

use std::{io, sync::Arc};

use bytesize::ByteSize;
use fabric::Region;
use layouts::Geometry;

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
    /// It was in the region's file, but its host had stopped uncleanly.
    Audited(Audit),
    /// It was empty, and a snapshot was loaded into it.
    Snapshot,
}

pub struct Opened {
    pub region: Arc<Region>,
    pub geometry: Geometry,
    pub origin: Origin,
    pub file: Option<StoreFile>,
    /// What a cluster knows the store by.
    pub identity: u64,
}

/// `cluster` is the mark of the one that the node is to join, or zero.
pub fn open(config: &Config, cluster: u64) -> Result<Opened, Error> {
    let seed = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
    if let Some(path) = &config.region {
        return StoreFile::open(path, config, seed, cluster)
            .map_err(|why| Error::region(path, why));
    }
    let geometry = config.geometry(Config::DEFAULT_SIZE, seed)?;
    let bytes = geometry.shape().region_bytes;
    // This is slow for a large node, which would seem to hang.
    tracing::info!("taking {} of memory", ByteSize(bytes));
    let region = Arc::new(Region::create(bytes).map_err(Error::Memory)?);
    for (address, bytes) in layouts::region::format(&geometry) {
        region.write(address, &bytes).map_err(io::Error::other)?;
    }
    Ok(Opened { region, geometry, origin: Origin::New, file: None, identity: seed })
}
