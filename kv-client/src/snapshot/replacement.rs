//! Replaces a snapshot's file only with one that is whole and on the disk.
//!
//! A whole `FILE.partial` may be the only copy of its keys, so a failure leaves it, and the next
//! [`Replacement::create`] puts it in place or refuses.

use std::{
    fmt::Display,
    fs::{self, File, Permissions},
    io::{self, ErrorKind, Read, Seek, Write},
    os::{
        fd::AsRawFd,
        unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt},
    },
    path::{Path, PathBuf},
};

use layouts::snapshot::MAGIC;
use rustix::{
    fs::{FlockOperation, OFlags, flock, fstatvfs},
    io::Errno,
};

use super::{Error, verify};

/// A new snapshot, written beside the old as `FILE.partial`. Dropping it leaves the old one.
#[derive(Debug)]
pub struct Replacement {
    file: File,
    partial: PathBuf,
    path: PathBuf,
    /// Whether a drop removes the partial file.
    is_disposable: bool,
}

impl Replacement {
    /// Begins one, unless something would stop its [commit](Self::commit). It refuses to replace
    /// anything but a snapshot or an empty file.
    ///
    /// If an earlier one was written whole but not committed, it commits that first. It refuses if
    /// the old file has changed since.
    pub fn create(path: impl AsRef<Path>) -> io::Result<Self> {
        let mut this = Self::lock(path.as_ref())?;
        if this.is_whole()? {
            this.commit_earlier()?;
            this = Self::lock(path.as_ref())?;
        }
        this.empty()?;
        this.check()?;
        Ok(this)
    }

    /// For a node, whose store is newer than any partial file. It checks nothing that only the
    /// commit needs, so that a failure of that still leaves the keys on the disk.
    #[doc(hidden)]
    pub fn create_unchecked(path: impl AsRef<Path>) -> io::Result<Self> {
        let mut this = Self::lock(path.as_ref())?;
        this.empty().map(|()| this)
    }

    fn lock(path: &Path) -> io::Result<Self> {
        let mut path = std::path::absolute(path)?;
        // A link stays a link, even if its file is not there yet.
        for _ in 0..40 {
            let Ok(target) = fs::read_link(&path) else { break };
            path = path.with_file_name(target);
        }
        let mut partial = path.clone().into_os_string();
        partial.push(".partial");
        let mut options = File::options();
        options.read(true).write(true).create(true).mode(0o600);
        let file = options.custom_flags(OFlags::NOFOLLOW.bits() as i32).open(&partial);
        let file = file.map_err(|error| {
            let advice =
                "a snapshot is written there first, so its folder must exist and be writable";
            explained(&error, format_args!("cannot make {partial:?}: {error}; {advice}"))
        })?;
        // Another may have renamed the file between this open and this lock.
        let is_ours = flock(&file, FlockOperation::NonBlockingLockExclusive).is_ok()
            && fs::metadata(&partial).map(|it| it.ino()).ok() == Some(file.metadata()?.ino());
        is_ours.then_some(()).ok_or_else(|| io::Error::other("another process is writing it"))?;
        Ok(Self { file, partial: partial.into(), path, is_disposable: false })
    }

    fn is_whole(&self) -> io::Result<bool> {
        if !self.file.metadata()?.is_file() {
            return Err(io::Error::other(format!("{:?} is in the way; remove it", self.partial)));
        }
        match verify(&self.file) {
            Ok(_) => Ok(true),
            Err(Error::NotASnapshot | Error::Damaged { .. }) => Ok(false),
            Err(error) => {
                Err(io::Error::other(format!("cannot check {:?}: {error}", self.partial)))
            }
        }
    }

    fn commit_earlier(self) -> io::Result<()> {
        let (path, partial) = (self.path.clone(), self.partial.clone());
        let written = self.file.metadata().map(|it| (it.mtime(), it.mtime_nsec()))?;
        // The inode's change time, since a backup that is put back may keep its old modification time.
        if fs::metadata(&path).is_ok_and(|it| (it.ctime(), it.ctime_nsec()) > written) {
            return Err(io::Error::other(format!(
                "{partial:?} is a whole snapshot that a save did not put in place, and {path:?} has \
                 changed since; move the first over the second to use it, or else remove it"
            )));
        }
        self.commit()?;
        tracing::warn!("finished an earlier save: {partial:?} was whole, and is now {path:?}");
        Ok(())
    }

    fn empty(&mut self) -> io::Result<()> {
        self.is_disposable = true;
        self.file.set_len(0)?;
        self.file.rewind()
    }

    /// Finds what would stop the commit.
    fn check(&self) -> io::Result<()> {
        if let Some(old) = self.check_old()? {
            // Its owner must be able to open it again after a crash.
            self.file.set_permissions(Permissions::from_mode(old.mode() | 0o600))?;
        }
        check_removable(&self.partial)?;
        self.sync_folder()
    }

    /// The permissions of the old file, if there is one, unless it must not or cannot be replaced.
    fn check_old(&self) -> io::Result<Option<Permissions>> {
        let old = match fs::metadata(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            old => old?,
        };
        if old.is_dir() {
            return Err(io::Error::new(
                ErrorKind::IsADirectory,
                "it is a folder; name a file in it",
            ));
        }
        let foreign = || io::Error::other("it is not a FarKV snapshot, and would be lost");
        old.is_file().then_some(()).ok_or_else(foreign)?;
        let (file, mut magic) = (File::open(&self.path)?, Vec::new());
        (&file).take(MAGIC.len() as u64).read_to_end(&mut magic)?;
        (magic.is_empty() || magic == MAGIC).then_some(()).ok_or_else(foreign)?;
        if mount_of(&file) != mount_of(&self.file) {
            let why = "it is mounted as a single file, which a new snapshot cannot be renamed over; \
                       mount its folder instead";
            return Err(io::Error::new(ErrorKind::ResourceBusy, why));
        }
        check_removable(&self.path).map(|()| Some(old.permissions()))
    }

    fn sync_folder(&self) -> io::Result<()> {
        let folder = self.path.parent().unwrap_or("/".as_ref());
        let synced = File::open(folder).and_then(|it| it.sync_all());
        synced.map_err(|error| explained(&error, format_args!("cannot sync {folder:?}: {error}")))
    }

    /// How many more bytes its file system takes, if that has a limit.
    #[doc(hidden)]
    pub fn room(&self) -> io::Result<Option<u64>> {
        let space = fstatvfs(&self.file)?;
        Ok((space.f_blocks != 0).then(|| space.f_bavail.saturating_mul(space.f_frsize)))
    }

    /// Syncs it, and puts it in place of the old. If that fails it stays, and the error says where.
    pub fn commit(mut self) -> io::Result<()> {
        self.is_disposable = false;
        let put_in_place = || {
            self.file.sync_all()?;
            self.check_old()?.map_or(Ok(()), |it| self.file.set_permissions(it))?;
            fs::rename(&self.partial, &self.path)
        };
        if let Err(error) = put_in_place() {
            _ = self.sync_folder();
            let (partial, path) = (&self.partial, &self.path);
            return Err(match partial.try_exists() {
                Ok(false) => explained(&error, format_args!("{partial:?} was removed meanwhile")),
                _ => explained(
                    &error,
                    format_args!(
                        "{error}; the new snapshot is whole in {partial:?}: move it to {path:?}"
                    ),
                ),
            });
        }
        self.sync_folder()
    }
}

fn explained(error: &io::Error, text: impl Display) -> io::Error {
    io::Error::new(error.kind(), text.to_string())
}

/// Which mount a file is on. Unlike its device, this tells a bind mount from its folder.
fn mount_of(file: &File) -> Option<String> {
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", file.as_raw_fd())).ok()?;
    info.lines().find(|it| it.starts_with("mnt_id:")).map(str::to_owned)
}

/// Asks the kernel whether a file's name may be taken from it, as a rename does, and changes
/// nothing: `rmdir` makes the same checks before it notices that the file is no folder.
fn check_removable(file: &Path) -> io::Result<()> {
    if !cfg!(target_os = "linux") || rustix::fs::rmdir(file) != Err(Errno::PERM) {
        return Ok(());
    }
    let why = format!(
        "{file:?} may not be renamed or replaced: it is another user's in a sticky folder, or it or \
         its folder is immutable or append-only (see lsattr); change that, or choose another place"
    );
    Err(io::Error::new(ErrorKind::PermissionDenied, why))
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
        if self.is_disposable {
            _ = fs::remove_file(&self.partial);
        }
    }
}
