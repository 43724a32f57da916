//! The devices that this process has open, each once, and the thread that follows their events.
//!
//! Nothing that a device has said of its ports stays true: links flap, and an address that is
//! removed and added comes back at another GID index. So nobody keeps a description of a port
//! without watching [`Devices::changes`].

use std::{
    fs,
    io::ErrorKind,
    mem,
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::DirEntryExt,
    },
    sync::{
        Arc, Mutex, OnceLock, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd};

use super::{
    Error,
    device::Device,
    verbs::{DeviceList, Event},
};
use crate::{
    fork::{self, CloseOnFork, Process},
    tickets::lock,
    wait,
};

/// No event announces a new device, or the removal of one whose driver waits for its users to
/// close it. So the kernel's list is read this often.
const LISTING_PAUSE: Duration = Duration::from_millis(500);

/// Called after each change, until it returns false.
type Listener = Box<dyn Fn() -> bool + Send>;

/// The process's devices. They stay open for as long as anyone has this.
pub struct Devices {
    shared: Arc<Shared>,
    process: Process,
    watcher: Option<JoinHandle<()>>,
}

// `Client` must stay unwind safe, and a `JoinHandle` is not. Only `drop` touches `watcher`, so no code can
// see it half changed after a panic.
impl std::panic::RefUnwindSafe for Devices {}

struct Shared {
    open: Mutex<Vec<Arc<Device>>>,
    changes: AtomicU64,
    listeners: Mutex<Vec<Listener>>,
    wakeup: CloseOnFork<OwnedFd>,
    is_closing: AtomicBool,
}

impl Devices {
    pub fn of_process() -> Result<Arc<Self>, Error> {
        static LATEST: Mutex<Option<(Process, Weak<Devices>)>> = Mutex::new(None);
        DeviceList::load_library()?;
        fork::postponed(|| {
            let mut latest = lock(&LATEST);
            let own = latest.as_ref().filter(|it| it.0.is_current());
            if let Some(devices) = own.and_then(|it| it.1.upgrade()) {
                return Ok(devices);
            }
            let failed = |cause| Error::Verb { call: "starting a thread", cause };
            let devices = Arc::new(Self::start().map_err(failed)?);
            *latest = Some((Process::current(), Arc::downgrade(&devices)));
            Ok(devices)
        })
    }

    fn start() -> std::io::Result<Self> {
        let shared = Arc::new(Shared {
            open: Mutex::default(),
            changes: AtomicU64::new(0),
            listeners: Mutex::default(),
            wakeup: CloseOnFork::open(|| {
                eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            })?,
            is_closing: AtomicBool::new(false),
        });
        let (theirs, listed) = (shared.clone(), kernels_list());
        let thread = thread::Builder::new().name("farkv-devices".into());
        let watcher = fork::spawn(thread, move || theirs.watch(listed))?;
        Ok(Self { shared, process: Process::current(), watcher: Some(watcher) })
    }

    /// Every device, or those that `names` lists with commas, or why each cannot be opened.
    pub fn open(&self, names: Option<&str>) -> Result<Vec<Result<Arc<Device>, Error>>, Error> {
        let is_wanted =
            |name: &str| names.is_none_or(|it| it.split(',').any(|it| it.trim() == name));
        let mut open = lock(&self.shared.open);
        // The library's list of devices is under a process-wide lock.
        fork::postponed(|| {
            let (list, mut found) = (DeviceList::new()?, Vec::new());
            for listed in list.iter().filter(|it| is_wanted(&it.name())) {
                found.push(match open.iter().find(|it| listed.is(it.context())) {
                    Some(known) => Ok(known.clone()),
                    None => listed.open().and_then(Device::new).inspect(|new| {
                        open.push(new.clone());
                        self.shared.wake();
                    }),
                });
            }
            let present = Vec::from_iter(list.iter().map(|it| it.name()));
            match names {
                _ if present.is_empty() => Err(Error::NoDevice),
                Some(name) if found.is_empty() => {
                    Err(Error::NoSuchDevice { name: name.into(), present: present.join(", ") })
                }
                _ => Ok(found),
            }
        })
    }

    /// Grows whenever a device has come or gone, or a port may have changed.
    pub fn changes(&self) -> u64 {
        self.shared.changes.load(SeqCst)
    }

    pub fn listen(&self, listener: Listener) {
        lock(&self.shared.listeners).push(listener);
    }

    /// Whether the kernel has a device, even one that cannot be opened yet.
    pub fn kernel_has_any() -> bool {
        kernels_list().is_some_and(|it| !it.is_empty())
    }
}

/// A client's hold on the process's devices, from their first use. A new session then opens none again.
#[derive(Clone, Debug, Default)]
pub struct HeldDevices(Arc<OnceLock<Arc<Devices>>>);

impl HeldDevices {
    pub(super) fn get(&self) -> Result<Arc<Devices>, Error> {
        Devices::of_process().map(|devices| self.0.get_or_init(|| devices).clone())
    }

    pub fn changes(&self) -> u64 {
        self.0.get().map_or(0, |it| it.changes())
    }
}

/// The inode of each device. One that is deleted and added under the same name has another.
/// None if the list cannot be read for now, as when the process is out of descriptors.
fn kernels_list() -> Option<Vec<u64>> {
    let entries = match fs::read_dir("/sys/class/infiniband_verbs") {
        Err(error) if error.kind() == ErrorKind::NotFound => return Some(Vec::new()),
        entries => entries.ok()?.collect::<Result<Vec<_>, _>>().ok()?,
    };
    let is_device = |it: &&fs::DirEntry| it.file_name().as_encoded_bytes().starts_with(b"uverbs");
    Some(entries.iter().filter(is_device).map(DirEntryExt::ino).collect())
}

impl Shared {
    fn wake(&self) {
        _ = rustix::io::write(&self.wakeup, &1u64.to_ne_bytes());
    }

    fn watch(&self, mut listed: Option<Vec<u64>>) {
        while !self.is_closing.load(SeqCst) {
            let devices = lock(&self.open).clone();
            let files = devices.iter().map(|it| it.context().as_fd()).chain([self.wakeup.as_fd()]);
            let mut files =
                Vec::from_iter(files.map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN)));
            _ = wait::for_any(&mut files, Some(LISTING_PAUSE));
            _ = rustix::io::read(&self.wakeup, &mut [0; 8]);
            let mut has_changed = false;
            for (device, _) in devices.iter().zip(&files).filter(|it| !it.1.revents().is_empty()) {
                while let Some(event) = device.context().take_event() {
                    tracing::debug!(device = device.context().name(), ?event, "a device's event");
                    has_changed |= event != Event::Other;
                    if event == Event::Fatal {
                        self.forget(device);
                        break;
                    }
                }
            }
            if let Some(now) = kernels_list().filter(|it| Some(it) != listed.as_ref())
                && self.forget_unlisted(now.is_empty())
            {
                (listed, has_changed) = (Some(now), true);
            }
            drop(files);
            drop(devices);
            if has_changed {
                self.changes.fetch_add(1, SeqCst);
                lock(&self.listeners).retain(|listener| listener());
            }
        }
    }

    /// False if the library cannot list the devices for now, though the kernel has some.
    fn forget_unlisted(&self, kernel_has_none: bool) -> bool {
        let open = lock(&self.open).clone();
        let is_listed =
            |list: &DeviceList, it: &Device| list.iter().any(|each| each.is(it.context()));
        let gone = fork::postponed(|| match DeviceList::new() {
            Ok(list) => Some(Vec::from_iter(open.iter().filter(|it| !is_listed(&list, it)))),
            Err(_) => kernel_has_none.then(|| open.iter().collect()),
        });
        gone.map(|gone| gone.into_iter().for_each(|device| self.forget(device))).is_some()
    }

    /// Its driver may be waiting for every user to close it.
    fn forget(&self, device: &Arc<Device>) {
        lock(&self.open).retain(|it| !Arc::ptr_eq(it, device));
        device.context().mark_gone();
        device.pinned.unpin_all(device);
    }
}

impl Drop for Devices {
    fn drop(&mut self) {
        if !self.process.is_current() {
            // The child of a fork has neither the thread nor the devices' files.
            return mem::forget((self.shared.clone(), self.watcher.take()));
        }
        self.shared.is_closing.store(true, SeqCst);
        self.shared.wake();
        // A thread that panicked has already said why.
        _ = self.watcher.take().map(JoinHandle::join);
    }
}

impl std::fmt::Debug for Devices {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Devices").field("changes", &self.changes()).finish_non_exhaustive()
    }
}
