//! Replaces a snapshot's file only with one that is whole and on the disk.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Read, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use layouts::snapshot::MAGIC;
use rustix::fs::{FlockOperation, OFlags, flock};

/// A new snapshot, written beside the old as `FILE.partial`. Dropping it leaves the old one.
#[derive(Debug)]
pub struct Replacement {
    file: File,
    /// None once it has been renamed.
    partial: Option<PathBuf>,
    path: PathBuf,
}

impl Replacement {
    /// Begins one. It refuses to replace anything but a snapshot or an empty file.
    pub fn create(path: impl AsRef<Path>) -> io::Result<Self> {
        let mut path = std::path::absolute(path)?;
        // A link stays a link, even if its file is not there yet.
        for _ in 0..40 {
            let Ok(target) = fs::read_link(&path) else { break };
            path = path.with_file_name(target);
        }
        let permissions = match fs::metadata(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            old => Some(old?)
                .filter(|it| it.is_file() && holds_snapshot(&path, it.len()))
                .map(|it| Some(it.permissions()))
                .ok_or_else(|| io::Error::other("it is not a FarKV snapshot, and would be lost"))?,
        };
        let mut partial = path.clone().into_os_string();
        partial.push(".partial");
        let mut options = File::options();
        options.write(true).create(true).mode(0o600).custom_flags(OFlags::NOFOLLOW.bits() as i32);
        let file = options.open(&partial)?;
        // Another may have renamed the file between this open and this lock.
        let is_ours = flock(&file, FlockOperation::NonBlockingLockExclusive).is_ok()
            && fs::metadata(&partial).map(|it| it.ino()).ok() == Some(file.metadata()?.ino());
        is_ours.then_some(()).ok_or_else(|| io::Error::other("another process is writing it"))?;
        let this = Self { file, partial: Some(partial.into()), path };
        this.file.set_len(0)?;
        permissions.map_or(Ok(()), |it| this.file.set_permissions(it)).map(|()| this)
    }

    /// Syncs it, and puts it in place of the old.
    pub fn commit(mut self) -> io::Result<()> {
        self.file.sync_all()?;
        self.partial.as_ref().map_or(Ok(()), |partial| fs::rename(partial, &self.path))?;
        self.partial = None;
        File::open(self.path.parent().unwrap_or("/".as_ref()))?.sync_all()
    }
}

fn holds_snapshot(path: &Path, bytes: u64) -> bool {
    let mut magic = [0; MAGIC.len()];
    bytes == 0
        || File::open(path).and_then(|mut it| it.read_exact(&mut magic)).is_ok() && magic == MAGIC
}

impl Write for Replacement {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Replacement {
    fn drop(&mut self) {
        _ = self.partial.take().map(fs::remove_file);
    }
}
