//! The peers' `unsafe`: two mappings that nothing else can reach.

#![allow(unsafe_code)]

use std::{
    io,
    ops::{Deref, DerefMut},
    path::Path,
    slice,
};

use anyhow::Result;
use fabric::Region;
use heed::{Env, EnvFlags, EnvOpenOptions};

/// Memory made as a node's is, with the same pages, as plain bytes.
pub struct Memory(Region);

impl Memory {
    pub fn new(bytes: u64) -> io::Result<Self> {
        Region::create(bytes).map(Self)
    }
}

impl Deref for Memory {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the region is this long, starts as zeros, and is lent to no one else.
        unsafe { slice::from_raw_parts(self.0.as_ptr(), self.0.bytes() as usize) }
    }
}

impl DerefMut for Memory {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and this borrow is the only one.
        unsafe { slice::from_raw_parts_mut(self.0.as_ptr(), self.0.bytes() as usize) }
    }
}

/// A new LMDB environment that never syncs. Its files are in memory if the system has a place for
/// that, and have no name once this returns.
pub fn private_lmdb(bytes: usize, readers: u32) -> Result<Env> {
    let memory = Path::new("/dev/shm");
    let folder = if memory.is_dir() { tempfile::tempdir_in(memory) } else { tempfile::tempdir() }?;
    let mut options = EnvOpenOptions::new();
    options.map_size(bytes).max_readers(readers);
    // SAFETY: these flags risk the data only in a crash, which the data does not outlive.
    unsafe { options.flags(EnvFlags::NO_SYNC | EnvFlags::NO_META_SYNC | EnvFlags::WRITE_MAP) };
    // SAFETY: the folder is new and is removed at once, so nothing else changes the files.
    Ok(unsafe { options.open(folder.path()) }?)
}
