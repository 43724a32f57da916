//! A region in a memory file: making one, and mapping one that a node has passed.

use std::{
    fs::File,
    io,
    mem::ManuallyDrop,
    os::unix::fs::{FileExt, MetadataExt},
};

use layouts::Address;
use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::{
    fs::{FallocateFlags, MemfdFlags, Mode, OFlags, SealFlags},
    mm::{MapFlags, ProtFlags},
};

use super::{Medium, Region, headroom, reserve};
use crate::fork::CloseOnFork;

pub(super) const HUGE_PAGE_BYTES: u64 = 2 << 20;
/// Since Linux 6.1. Not every C library names it.
const MADV_COLLAPSE: libc::c_int = 25;

pub(super) fn create(bytes: u64) -> io::Result<Region> {
    if !(1..=Address::LIMIT).contains(&bytes) {
        let why = format!("a region cannot have {bytes} bytes; the most is 16 TiB");
        return Err(io::Error::new(io::ErrorKind::InvalidInput, why));
    }
    on_reserved_pages(bytes).or_else(|_| on_ordinary_pages(bytes))
}

/// Mapping reserves all of the pages or none, so a pool that is too small is found at once.
fn map_reserved_pages(bytes: u64) -> io::Result<(CloseOnFork<File>, Region)> {
    let file = sealed_file(bytes, MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB)?;
    Region::map(&file, bytes).map(|region| (file, region))
}

/// Takes huge pages that the administrator has set aside.
fn on_reserved_pages(bytes: u64) -> io::Result<Region> {
    let (file, region) = map_reserved_pages(bytes)?;
    headroom::check(bytes, 0)?;
    commit(&file, bytes)?;
    Ok(Region { huge_pages: true, file: Some(file), ..region })
}

fn on_ordinary_pages(bytes: u64) -> io::Result<Region> {
    headroom::check(bytes, bytes)?;
    let file = sealed_file(bytes, MemfdFlags::empty())?;
    let region = Region::map(&file, bytes)?;
    let huge_pages = gather_huge_pages(&file, &region)?;
    commit(&file, bytes)?;
    Ok(Region { huge_pages, file: Some(file), ..region })
}

/// Whether a region could have huge pages that the administrator has set aside. It takes none.
pub(super) fn fits_reserved_pages(bytes: u64) -> bool {
    bytes <= Address::LIMIT && map_reserved_pages(bytes).is_ok()
}

/// Whether the kernel makes huge pages of ordinary ones.
pub(super) fn can_gather_huge_pages() -> io::Result<bool> {
    let file = sealed_file(HUGE_PAGE_BYTES, MemfdFlags::empty())?;
    gather_huge_page(&file, &Region::map(&file, HUGE_PAGE_BYTES)?, 0)
}

/// The offset of each huge page of a file that is being filled. Two nodes that start together
/// both see room at first, so a file in memory is checked again as it grows.
fn steps(file: &File, bytes: u64) -> impl Iterator<Item = io::Result<u64>> {
    (0..bytes).step_by(HUGE_PAGE_BYTES as usize).map(move |offset| {
        if offset.is_multiple_of(4 * HUGE_PAGE_BYTES) && Medium::of(file)?.0 == Medium::Memory {
            let lacking = bytes.saturating_sub(file.metadata()?.blocks() * 512);
            if lacking > 0 {
                headroom::check(bytes, lacking)?;
            }
        }
        Ok(offset)
    })
}

/// For a new file in memory. Says whether all of it is now on huge pages.
pub(super) fn gather_huge_pages(file: &File, region: &Region) -> io::Result<bool> {
    let mut is_all_huge = true;
    for offset in steps(file, region.bytes) {
        is_all_huge &= gather_huge_page(file, region, offset?)?;
    }
    Ok(is_all_huge)
}

fn gather_huge_page(file: &File, region: &Region, offset: u64) -> io::Result<bool> {
    // Collapsing needs one small page to be there, and copies all that are.
    file.write_all_at(&[0], offset + HUGE_PAGE_BYTES - 1)?;
    // The page then belongs to the file, so every aligned mapping of it is huge too.
    Ok(collapse(region.base.wrapping_add(offset as usize)))
}

/// A file of whole huge pages that no client can cut short.
fn sealed_file(bytes: u64, flags: MemfdFlags) -> io::Result<CloseOnFork<File>> {
    let flags = flags | MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = CloseOnFork::open(|| rustix::fs::memfd_create("farkv", flags).map(File::from))?;
    // Otherwise a client that may only read could open it again, through /proc, to write.
    rustix::fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
    file.set_len(bytes.next_multiple_of(HUGE_PAGE_BYTES))?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

pub(super) fn commit(file: &File, bytes: u64) -> io::Result<()> {
    // A signal undoes the call that it interrupts, so each is short.
    for offset in steps(file, bytes) {
        let offset = offset?;
        rustix::io::retry_on_intr(|| {
            rustix::fs::fallocate(file, FallocateFlags::empty(), offset, HUGE_PAGE_BYTES)
        })?;
    }
    Ok(())
}

/// Tries to put one aligned stretch on a huge page.
pub(super) fn collapse(start: *const u8) -> bool {
    let start = start.cast_mut().cast();
    for _ in 0..3 {
        // SAFETY: this advice leaves the contents of any range as they are.
        if unsafe { libc::madvise(start, HUGE_PAGE_BYTES as usize, MADV_COLLAPSE) } == 0 {
            return true;
        }
        if io::Error::last_os_error().raw_os_error() != Some(libc::EAGAIN) {
            break;
        }
    }
    false
}

/// Returns a mapping, and where in it the file starts.
fn map_aligned(file: &File, length: u64, is_writable: bool) -> io::Result<(MmapRaw, *mut u8)> {
    const ALIGN: usize = HUGE_PAGE_BYTES as usize;
    let bytes = usize::try_from(length).map_err(|_| io::ErrorKind::OutOfMemory)?;
    let map = if is_writable { MmapOptions::map_raw } else { MmapOptions::map_raw_read_only };
    let anywhere = map(MmapOptions::new().len(bytes), file)?;
    let base = anywhere.as_mut_ptr();
    if base.addr().is_multiple_of(ALIGN) {
        return Ok((anywhere, base));
    }
    drop(anywhere);

    // A fixed mapping that fails leaves a hole, which another thread may map at once. The
    // reservation must then never be unmapped.
    let room = ManuallyDrop::new(reserve(length + HUGE_PAGE_BYTES)?);
    let base = room.as_mut_ptr().map_addr(|at| at.next_multiple_of(ALIGN));
    let access = if is_writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
    let flags = MapFlags::SHARED | MapFlags::FIXED;
    // SAFETY: this replaces only part of `room`, which nothing uses, and is unmapped with it.
    unsafe { rustix::mm::mmap(base.cast(), bytes, access, flags, file, 0) }?;
    Ok((ManuallyDrop::into_inner(room), base))
}

impl Region {
    /// Maps a region's file at a multiple of the huge page size, as it was opened. No page is touched.
    pub(crate) fn map(file: &File, bytes: u64) -> io::Result<Self> {
        let (medium, unit) = Medium::of(file)?;
        let length = bytes.checked_next_multiple_of(unit).unwrap_or(u64::MAX);
        if length > if let Medium::Dax(size) = medium { size } else { file.metadata()?.len() } {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "the region's file is too short",
            ));
        }
        let is_writable = rustix::fs::fcntl_getfl(file)?.contains(OFlags::RDWR);
        // The child of a fork would keep the memory of a node that has ended.
        let (mapping, base) = crate::fork::postponed(|| {
            map_aligned(file, length, is_writable).inspect(|it| _ = it.0.advise(Advice::DontFork))
        })?;
        Ok(Self {
            base,
            bytes,
            huge_pages: false,
            flushes: false,
            is_writable,
            file: None,
            _mapping: mapping,
        })
    }

    /// The file to pass to clients, if this process made one.
    pub(crate) fn file(&self) -> Option<&File> {
        self.file.as_deref()
    }
}
