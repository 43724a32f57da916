//! A file or device that keeps a region beyond the life of its node.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use layouts::{Address, region::HEADER_BYTES};
use rustix::{
    fs::{FlockOperation, flock, fstatfs, fstatvfs},
    io::Errno,
    mm::{MsyncFlags, msync},
};

use super::{Region, headroom, linux};
use crate::fork::CloseOnFork;

/// A node that was killed a moment ago holds its lock until its memory is unmapped.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);
const TMPFS_MAGIC: u32 = libc::TMPFS_MAGIC as u32;
const HUGETLBFS_MAGIC: u32 = libc::HUGETLBFS_MAGIC as u32;

/// What holds a region's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Medium {
    /// A file on tmpfs.
    Memory,
    /// A file on hugetlbfs.
    HugePages,
    /// A devdax device, of this many bytes.
    Dax(u64),
    /// Any other file. A card cannot register it.
    Disk,
}

impl Medium {
    /// The medium of a file or folder, and the unit in which it must be mapped.
    pub(super) fn of(file: &File) -> io::Result<(Self, u64)> {
        let metadata = file.metadata()?;
        let (medium, unit) = if metadata.is_file() || metadata.is_dir() {
            match fstatfs(file)?.f_type as u32 {
                TMPFS_MAGIC => (Self::Memory, 0),
                HUGETLBFS_MAGIC => (Self::HugePages, metadata.blksize()),
                _ => (Self::Disk, 0),
            }
        } else {
            let [major, minor] =
                [rustix::fs::major, rustix::fs::minor].map(|it| it(metadata.rdev()));
            let folder = PathBuf::from(format!("/sys/dev/char/{major}:{minor}"));
            let number = |name| fs::read_to_string(folder.join(name)).ok()?.trim().parse().ok();
            let is_dax = metadata.file_type().is_char_device()
                && fs::read_link(folder.join("subsystem")).is_ok_and(|it| it.ends_with("dax"));
            let other = || io::Error::other("it is neither a regular file nor a devdax device");
            (
                Self::Dax(number("size").filter(|_| is_dax).ok_or_else(other)?),
                number("align").unwrap_or(0),
            )
        };
        Ok((medium, unit.max(linux::HUGE_PAGE_BYTES)))
    }

    /// The medium of a region at this path, if there is room for one. It changes nothing.
    pub(super) fn with_room_at(path: &Path, bytes: u64) -> io::Result<Self> {
        let mut options = File::options();
        options.read(true).custom_flags(libc::O_PATH);
        let file = match options.open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                options.open(std::path::absolute(path)?.parent().ok_or(error)?)?
            }
            _ if path.is_dir() => return Err(ErrorKind::IsADirectory.into()),
            opened => opened?,
        };
        let (medium, unit) = Self::of(&file)?;
        let length = bytes.checked_next_multiple_of(unit).unwrap_or(u64::MAX);
        medium.check_room(&file, length).map(|()| medium)
    }

    fn bytes_lacking(self, file: &File, length: u64) -> io::Result<u64> {
        let has = if let Self::Dax(bytes) = self { bytes } else { file.metadata()?.blocks() * 512 };
        Ok(length.saturating_sub(has))
    }

    fn check_room(self, file: &File, length: u64) -> io::Result<()> {
        let (lacking, space) = (self.bytes_lacking(file, length)?, fstatvfs(file)?);
        let free = match self {
            Self::Dax(_) => 0,
            // It has no limit of its own.
            _ if space.f_blocks == 0 => u64::MAX,
            _ => space.f_bavail.saturating_mul(space.f_frsize),
        };
        if lacking > free {
            let why = format!(
                "there is no room for {} MiB: {} MiB more is needed; free some, or choose a smaller size",
                length >> 20,
                (lacking - free).div_ceil(1 << 20)
            );
            return Err(io::Error::new(ErrorKind::StorageFull, why));
        }
        headroom::check(length, if self == Self::Memory { lacking } else { 0 })
    }
}

/// A region's file, locked against any other node.
#[derive(Debug)]
pub struct RegionFile {
    /// Clients are given another description of it, or they would keep the lock.
    locked: CloseOnFork<File>,
    path: PathBuf,
    medium: Medium,
    unit: u64,
    /// What to put back if it is dropped before it holds a store.
    undo: Option<Undo>,
}

#[derive(Clone, Copy, Debug)]
enum Undo {
    Remove,
    Empty,
}

impl RegionFile {
    /// Opens a file, or makes an empty one that only its owner can read.
    pub fn open(path: &Path) -> io::Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).mode(0o600).custom_flags(libc::O_NOCTTY | libc::O_NONBLOCK);
        let (locked, is_new) = match CloseOnFork::open(|| options.open(path)) {
            // A file there would take memory, and pass for the device that was meant.
            Err(error)
                if error.kind() == ErrorKind::NotFound
                    && path.parent() != Some("/dev".as_ref()) =>
            {
                (CloseOnFork::open(|| options.create(true).open(path))?, true)
            }
            opened => (opened?, false),
        };
        let (medium, unit) = Medium::of(&locked)?;
        let began = Instant::now();
        while let Err(error) = flock(&locked, FlockOperation::NonBlockingLockExclusive) {
            if error != Errno::WOULDBLOCK {
                return Err(error.into());
            } else if began.elapsed() > LOCK_PATIENCE {
                return Err(io::Error::other("another node is using it; stop that one first"));
            }
            thread::sleep(Duration::from_millis(5));
        }
        let mut this = Self { locked, path: path.to_owned(), medium, unit, undo: None };
        this.reopen()?;
        if this.bytes()? == 0 {
            this.undo = Some(if is_new { Undo::Remove } else { Undo::Empty });
        }
        Ok(this)
    }

    fn reopen(&self) -> io::Result<CloseOnFork<File>> {
        let file = CloseOnFork::open(|| File::options().read(true).write(true).open(&self.path))?;
        let [ours, theirs] =
            [&self.locked, &file].map(|it| it.metadata().map(|it| (it.dev(), it.ino())));
        (ours? == theirs?)
            .then_some(file)
            .ok_or_else(|| io::Error::other("it was replaced meanwhile"))
    }

    /// What holds it.
    pub fn medium(&self) -> Medium {
        self.medium
    }

    /// Its length.
    pub fn bytes(&self) -> io::Result<u64> {
        if let Medium::Dax(bytes) = self.medium {
            Ok(bytes)
        } else {
            Ok(self.locked.metadata()?.len())
        }
    }

    /// How long it must be to hold a region of this size.
    pub fn bytes_for(&self, region_bytes: u64) -> u64 {
        region_bytes.checked_next_multiple_of(self.unit).unwrap_or(u64::MAX)
    }

    /// As much of a header as it has.
    pub fn header(&self) -> io::Result<Vec<u8>> {
        let mut header = vec![0; self.bytes()?.min(HEADER_BYTES) as usize];
        if let Medium::Dax(_) = self.medium {
            let first = Region::map(&self.locked, HEADER_BYTES)?;
            first.read(Address(0), &mut header).map_err(io::Error::other)?;
        } else {
            self.locked.read_exact_at(&mut header, 0)?;
        }
        Ok(header)
    }

    /// Makes room for a new region that starts with `marker`. Its other bytes need not be zero.
    pub fn create(&self, bytes: u64, marker: &[u8]) -> io::Result<Region> {
        let length = self.bytes_for(bytes);
        self.medium.check_room(&self.locked, length)?;
        if !matches!(self.medium, Medium::Dax(_)) {
            self.locked.set_len(length)?;
            linux::commit(&self.locked, marker.len() as u64)?;
        }
        let mut region = self.map(bytes)?;
        region.write(Address(0), marker).map_err(io::Error::other)?;
        if self.medium == Medium::Memory {
            region.huge_pages = linux::gather_huge_pages(&self.locked, &region)?;
        }
        self.fill_holes(length).map(|()| region)
    }

    /// Maps the region that it holds.
    pub fn load(&self, bytes: u64, has_huge_pages: bool) -> io::Result<Region> {
        self.medium.check_room(&self.locked, self.bytes_for(bytes))?;
        self.fill_holes(self.bytes_for(bytes))?;
        let mut region = self.map(bytes)?;
        region.huge_pages |= has_huge_pages && self.medium == Medium::Memory;
        Ok(region)
    }

    fn map(&self, bytes: u64) -> io::Result<Region> {
        let file = self.reopen()?;
        let huge_pages = matches!(self.medium, Medium::HugePages | Medium::Dax(_));
        let region = Region::map(&file, bytes).map_err(|error| match self.medium {
            Medium::HugePages => io::Error::other(format!("{error}; raise vm.nr_hugepages")),
            _ => error,
        })?;
        Ok(Region { huge_pages, file: Some(file), ..region })
    }

    /// A store into a hole that cannot be filled would end its process with SIGBUS.
    fn fill_holes(&self, length: u64) -> io::Result<()> {
        if self.medium.bytes_lacking(&self.locked, length)? > 0 {
            linux::commit(&self.locked, length)
        } else {
            Ok(())
        }
    }

    /// Makes all that has been stored outlast the host, where the medium can.
    pub fn sync(&self, region: &Region) -> io::Result<()> {
        match self.medium {
            Medium::Dax(_) => region.write_back([(Address(0), region.bytes())]),
            Medium::Disk => self.locked.sync_all()?,
            Medium::Memory | Medium::HugePages => {}
        }
        Ok(())
    }

    /// The same for the header alone.
    pub fn sync_header(&self, region: &Region) -> io::Result<()> {
        region.write_back([(Address(0), HEADER_BYTES)]);
        if self.medium == Medium::Disk {
            // SAFETY: the range is mapped.
            unsafe { msync(region.base.cast(), HEADER_BYTES as usize, MsyncFlags::SYNC) }?;
        }
        Ok(())
    }

    /// Says that it now holds a store, and must stay.
    pub fn keep(&mut self) -> io::Result<()> {
        if self.undo.take().is_some() && self.medium == Medium::Disk {
            File::open(fs::canonicalize(&self.path)?.parent().unwrap_or("/".as_ref()))?
                .sync_all()?;
        }
        Ok(())
    }
}

impl Drop for RegionFile {
    fn drop(&mut self) {
        _ = match self.undo {
            Some(Undo::Remove) => fs::canonicalize(&self.path).and_then(fs::remove_file),
            Some(Undo::Empty) => self.locked.set_len(0),
            None => Ok(()),
        };
    }
}
