//! Fork safety. A child has a copy of every descriptor and lock, and only the thread that forked.
//!
//! | Hazard | Remedy |
//! |---|---|
//! | The child keeps a socket or a file's lock open, so its parent's end goes unnoticed. | [`CloseOnFork`] |
//! | The child inherits a process-wide lock that another thread held, and hangs on it. | [`postponed`], [`spawn`] |
//! | The child uses or drops an inherited object, which acts on its parent's session. | [`Process`] |
//!
//! The handlers allocate nothing: an allocator's own handler may already hold its locks.

mod descriptor;
mod network;
mod section;

use std::{
    cell::UnsafeCell,
    sync::{
        MutexGuard,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

pub use descriptor::CloseOnFork;
pub use network::socket_addresses;
#[cfg(all(feature = "rdma", target_os = "linux"))]
pub(crate) use network::{interface_index, interfaces};
pub use section::{postponed, postponed_briefly, spawn};

use self::{descriptor::Descriptors, section::Stopped};

/// How many forks lie between this process and the one that loaded the library.
static GENERATION: AtomicU32 = AtomicU32::new(0);

/// The process in which an object was made. Comparing it needs no system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Process(u32);

impl Process {
    /// This process.
    #[inline(always)]
    pub fn current() -> Self {
        Self(GENERATION.load(Relaxed))
    }

    /// False in the child of a fork.
    #[inline(always)]
    pub fn is_current(self) -> bool {
        self == Self::current()
    }
}

/// The locks that the forking thread holds from one handler to the next.
struct Held(UnsafeCell<Option<(MutexGuard<'static, Descriptors>, Stopped)>>);

// SAFETY: only the thread that holds those locks touches it.
unsafe impl Sync for Held {}

static HELD: Held = Held(UnsafeCell::new(None));

/// The handlers are installed when the library is loaded. A fork that was under way at a first use
/// would not run them, and its child would inherit the locks of that use.
#[used]
#[cfg_attr(target_vendor = "apple", unsafe(link_section = "__DATA,__mod_init_func"))]
#[cfg_attr(not(target_vendor = "apple"), unsafe(link_section = ".init_array"))]
static INSTALL: extern "C" fn() = install;

extern "C" fn install() {
    // Threads allocate while they hold the locks that `before_fork` waits for. An allocator such as
    // jemalloc takes its own locks in a handler that it installs at its first use, and handlers run
    // last to first. So it is used now, and locks only after `before_fork` has.
    drop(std::hint::black_box(Box::new(0u8)));
    // SAFETY: the handlers take nothing, and the C library forgets them if this one is unloaded.
    unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
}

extern "C" fn before_fork() {
    let stopped = section::stop_all();
    let locks = (descriptor::all(), stopped);
    // SAFETY: this thread has the locks.
    unsafe { *HELD.0.get() = Some(locks) };
}

extern "C" fn in_parent() {
    // SAFETY: this thread has had the locks since `before_fork`, and releases them only afterwards.
    drop(unsafe { (*HELD.0.get()).take() });
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    // SAFETY: there is no other thread.
    if let Some((mut descriptors, stopped)) = unsafe { (*HELD.0.get()).take() } {
        descriptors.replace_all();
        stopped.forget_sections();
    }
    #[cfg(all(feature = "rdma", target_os = "linux"))]
    crate::rdma::release_inherited_mappings();
}
