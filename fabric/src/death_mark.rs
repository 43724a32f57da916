//! A robust futex in a region: the kernel marks the word when this process ends, even by SIGKILL.
//!
//! So the file of a node that has died has the mark, and a copy that was taken while the node ran
//! has not. Nothing else in their bytes tells the two apart.

use std::{
    ffi::c_long,
    io, ptr,
    sync::{
        Arc,
        mpsc::{self, Sender},
    },
    thread::{self, JoinHandle},
};

use layouts::Address;

use crate::Region;

/// `FUTEX_OWNER_DIED`, which the kernel puts in place of the owner's thread id.
const OWNER_DIED: u32 = 0x4000_0000;

/// Holds a robust futex until it is dropped or the process ends. Either sets the mark.
///
/// A `pthread_mutex_t` would keep pointers beside its word, where any client could change them.
/// Here the list is on the stack of a thread that does nothing else, and the region has the word alone.
#[derive(Debug)]
pub struct DeathMark(Option<(Sender<()>, JoinHandle<()>)>);

/// The kernel's `robust_list_head`, and then the only entry of its circular list.
#[repr(C)]
struct RobustList {
    first: usize,
    futex_offset: c_long,
    pending: usize,
    entry: usize,
}

impl DeathMark {
    /// Clears the mark in the word at an address. Fails where the kernel has no robust futexes.
    pub fn arm(region: Arc<Region>, address: Address) -> io::Result<Self> {
        let ((sender, dropped), (report, armed)) = (mpsc::channel::<()>(), mpsc::channel());
        let hold = move || {
            let store = |value: u32| region.write(address, &u64::from(value).to_le_bytes());
            let mut list = RobustList { first: 0, futex_offset: 0, pending: 0, entry: 0 };
            let (head, entry) = (&raw const list as usize, &raw const list.entry as usize);
            let word = (region.as_ptr() as usize).wrapping_add(address.0 as usize);
            let futex_offset = word.wrapping_sub(entry) as c_long;
            list = RobustList { first: entry, futex_offset, pending: 0, entry: head };
            // SAFETY: the call has no arguments, and cannot fail.
            let thread_id = unsafe { libc::syscall(libc::SYS_gettid) } as u32;
            let result = (region.read(address, &mut [0; 8]).map_err(io::Error::other))
                // SAFETY: the word is in `region`, and both that and `list` outlive the call below.
                .and_then(|()| unsafe { set_robust_list(&raw const list) })
                .and_then(|()| store(thread_id).map_err(io::Error::other));
            let is_armed = result.is_ok();
            _ = report.send(result);
            if is_armed {
                _ = dropped.recv();
                _ = store(OWNER_DIED);
            }
            // SAFETY: the kernel takes a null pointer as no list.
            _ = unsafe { set_robust_list(ptr::null()) };
        };
        let thread = crate::fork::spawn(thread::Builder::new().name("farkv-mark".into()), hold)?;
        let this = Self(Some((sender, thread)));
        armed.recv().map_err(io::Error::other)?.map(|()| this)
    }

    /// Whether a word says that the process which armed it has ended.
    pub fn is_set(word: u64) -> bool {
        word == OWNER_DIED.into()
    }
}

impl Drop for DeathMark {
    fn drop(&mut self) {
        self.0.take().map(|(_, thread)| thread).map(JoinHandle::join);
    }
}

/// Replaces the C library's list for this thread, which must lock no robust mutex.
///
/// # Safety
///
/// The list and the word that it names must stay valid until the next call on this thread.
unsafe fn set_robust_list(list: *const RobustList) -> io::Result<()> {
    let head_bytes = std::mem::offset_of!(RobustList, entry);
    // SAFETY: the kernel only keeps the pointer, which the caller vouches for.
    match unsafe { libc::syscall(libc::SYS_set_robust_list, list, head_bytes) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
