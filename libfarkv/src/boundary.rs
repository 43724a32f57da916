//! The exported functions, and all that follows a pointer of the caller's.
//!
//! Each function's safety rests on the header's rule: a pointer is null, or points to as much as its length or
//! type says, and nothing else changes that memory during the call.

#![allow(unsafe_code, clippy::missing_safety_doc)]

use std::{
    ffi::{CStr, c_char, c_void},
    ptr::{self, null_mut},
    slice,
};

use kv_client::{Client, Registered, Replies, Reply, Transport};

use crate::{
    call::{FARKV_DELETE, FARKV_GET, FARKV_GET_INTO, FARKV_PUT, farkv_call, have_overlap},
    settings,
    status::{FARKV_INTERNAL, FARKV_OK, Failure, farkv_status, guard, last_error},
};

/// A connection to a node or a cluster. Any number of threads may use it at once.
pub struct farkv_client(Client);

/// Keeps some of the caller's memory pinned.
pub struct farkv_registration(#[expect(dead_code)] Registered);

struct Foreign(*mut [u8]);

// SAFETY: it is only bytes, which any thread may use.
unsafe impl Send for Foreign {}

impl AsMut<[u8]> for Foreign {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: the caller of `farkv_register` keeps the memory there. The client takes only its address.
        unsafe { &mut *self.0 }
    }
}

/// A slice may be made of what this returns, if the header's rule holds.
fn checked<T>(start: *const T, count: usize) -> Result<*mut [T], Failure> {
    match count {
        0 => Ok(ptr::slice_from_raw_parts_mut(ptr::dangling_mut(), 0)),
        _ if start.is_null() => Err(Failure::invalid("a pointer is null, and its length is not 0")),
        _ if count > isize::MAX as usize / size_of::<T>() => {
            Err(Failure::invalid("a length is negative"))
        }
        _ => Ok(ptr::slice_from_raw_parts_mut(start.cast_mut(), count)),
    }
}

fn required<T>(argument: Option<T>) -> Result<T, Failure> {
    argument.ok_or_else(|| Failure::invalid("a pointer that is needed is null"))
}

unsafe fn text<'a>(start: *const c_char) -> Result<&'a str, Failure> {
    // SAFETY: by the header's rule, it ends with a zero.
    unsafe { CStr::from_ptr(start) }.to_str().or(Err(Failure::invalid("a string is not UTF-8")))
}

/// The message of the last error on this thread. It is valid until the next error on this thread.
#[unsafe(no_mangle)]
pub extern "C" fn farkv_last_error() -> *const c_char {
    last_error()
}

/// The library's release, such as "1.2.3".
#[unsafe(no_mangle)]
pub extern "C" fn farkv_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Connects to HOST:PORT, the path of a node's socket, or etcd://HOST:PORT/NAME. With a null address it takes
/// $FARKV_SERVER, or else 127.0.0.1:7420. `settings` is null, or strings such as "timeout=2s" and then a null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farkv_connect(
    address: *const c_char,
    settings: *const *const c_char,
    client: Option<&mut *mut farkv_client>,
) -> farkv_status {
    guard(|| {
        let (client, mut all) = (required(client)?, Vec::new());
        *client = null_mut();
        // SAFETY: the list ends with a null, and nothing after that is read.
        let listed = (0..).map(|index| unsafe { *settings.add(index) });
        for setting in listed
            .take(if settings.is_null() { 0 } else { usize::MAX })
            .take_while(|it| !it.is_null())
        {
            // SAFETY: it is not null.
            all.push(unsafe { text(setting) }?);
        }
        // SAFETY: likewise.
        let address = (!address.is_null()).then(|| unsafe { text(address) }).transpose()?;
        *client = Box::into_raw(Box::new(farkv_client(settings::connect(address, &all)?)));
        Ok(FARKV_OK)
    })
}

fn release<T>(owned: Option<Box<T>>) {
    guard(|| {
        drop(owned);
        Ok(FARKV_OK)
    });
}

/// Gives the client's memory back to its store, and frees it. No call on it may be under way. It takes a null.
#[unsafe(no_mangle)]
pub extern "C" fn farkv_close(client: Option<Box<farkv_client>>) {
    release(client);
}

/// "rdma", "shm" or "tcp", or "" for a null.
#[unsafe(no_mangle)]
pub extern "C" fn farkv_transport(client: Option<&farkv_client>) -> *const c_char {
    let mut name = c"";
    guard(|| {
        name = match required(client)?.0.transport() {
            Transport::Rdma => c"rdma",
            Transport::Shm => c"shm",
            _ => c"tcp",
        };
        Ok(FARKV_OK)
    });
    name.as_ptr()
}

/// Carries out many calls in about the round trips of one, and sets the status of each. Returns the first that is
/// an error, or else `FARKV_OK`. It is not atomic, but calls on one key take effect in order.
///
/// A buffer that is read into must not overlap any other memory of the batch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farkv_batch(
    client: Option<&farkv_client>,
    calls: *mut farkv_call,
    count: usize,
) -> farkv_status {
    guard(|| {
        // SAFETY: the header's rule.
        let calls = unsafe { &mut *checked(calls, count)? };
        // These stay after a panic.
        for call in &mut *calls {
            call.status = FARKV_INTERNAL;
            call.buffer = if call.operation == FARKV_GET { null_mut() } else { call.buffer };
        }
        // SAFETY: likewise.
        let replies = unsafe { run(client, calls) };
        let replies =
            replies.inspect_err(|failure| calls.iter_mut().for_each(|it| it.status = failure.0))?;
        let mut first_failure = None;
        for (call, answer) in calls.iter_mut().zip(replies.iter()) {
            let status = call.take(answer).and_then(|status| {
                if let Ok(Reply::Value { value, .. }) = answer {
                    call.buffer = copy_for_caller(value)?;
                }
                Ok(status)
            });
            call.status = *status.as_ref().unwrap_or_else(|it| &it.0);
            first_failure = first_failure.or(status.err());
        }
        first_failure.map_or(Ok(FARKV_OK), Err)
    })
}

unsafe fn run(client: Option<&farkv_client>, calls: &[farkv_call]) -> Result<Replies, Failure> {
    if have_overlap(calls) {
        return Err(Failure::invalid(
            "a buffer that is read into overlaps other memory of the batch",
        ));
    }
    let (mut own, mut buffers, mut replies) =
        (Vec::with_capacity(calls.len()), Vec::new(), Replies::default());
    for it in calls {
        let (key, value) = (
            checked(it.key.cast::<u8>(), it.key_len)?,
            checked(it.value.cast::<u8>(), it.value_len)?,
        );
        // SAFETY: the header's rule, and no buffer of the batch overlaps them.
        own.push(unsafe { it.to_call(&*key, &*value, buffers.len()) }?);
        if it.fills_buffer() {
            // SAFETY: the header's rule, and nothing else of the batch overlaps it.
            buffers.push(unsafe { &mut *checked(it.buffer.cast::<u8>(), it.buffer_len)? });
        }
    }
    required(client)?.0.batch_into(&own, &mut buffers, &mut replies);
    Ok(replies)
}

fn copy_for_caller(value: &[u8]) -> Result<*mut c_void, Failure> {
    // SAFETY: it takes any size.
    let copy = unsafe { libc::calloc(value.len() + 1, 1) };
    if copy.is_null() {
        return Err(Failure(FARKV_INTERNAL, "there is no memory for the value".into()));
    }
    // SAFETY: it is new, and has that many bytes.
    unsafe { slice::from_raw_parts_mut(copy.cast(), value.len()) }.copy_from_slice(value);
    Ok(copy)
}

/// Frees a value that a get has returned. It takes a null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farkv_free(value: *mut c_void) {
    // SAFETY: it is null, or from `copy_for_caller`.
    unsafe { libc::free(value) }
}

/// Carries out one call, and returns its status.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farkv_run(
    client: Option<&farkv_client>,
    call: Option<&mut farkv_call>,
) -> farkv_status {
    let Some(call) = call else { return guard(|| required(None)) };
    // SAFETY: the header's rule.
    unsafe { farkv_batch(client, call, 1) };
    call.status
}

/// Sets `*value` to a copy of a key's value, or to null. A zero byte follows it, and `farkv_free` frees it.
/// `length` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farkv_get(
    client: Option<&farkv_client>,
    key: *const c_void,
    key_len: usize,
    value: Option<&mut *mut c_void>,
    length: Option<&mut usize>,
) -> farkv_status {
    let (Some(value), mut call) = (value, farkv_call::new(FARKV_GET, key, key_len)) else {
        return guard(|| required(None));
    };
    // SAFETY: the header's rule.
    unsafe { farkv_run(client, Some(&mut call)) };
    (*value, *length.unwrap_or(&mut 0)) = (call.buffer, call.length);
    call.status
}

/// Reads a key's value into a buffer. `length` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farkv_get_into(
    client: Option<&farkv_client>,
    key: *const c_void,
    key_len: usize,
    buffer: *mut c_void,
    buffer_len: usize,
    length: Option<&mut usize>,
) -> farkv_status {
    let mut call =
        farkv_call { buffer, buffer_len, ..farkv_call::new(FARKV_GET_INTO, key, key_len) };
    // SAFETY: the header's rule.
    unsafe { farkv_run(client, Some(&mut call)) };
    *length.unwrap_or(&mut 0) = call.length;
    call.status
}

/// Stores a value, with a time to live unless `ttl_ms` is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farkv_put(
    client: Option<&farkv_client>,
    key: *const c_void,
    key_len: usize,
    value: *const c_void,
    value_len: usize,
    ttl_ms: u64,
) -> farkv_status {
    let mut call =
        farkv_call { value, value_len, ttl_ms, ..farkv_call::new(FARKV_PUT, key, key_len) };
    // SAFETY: the header's rule.
    unsafe { farkv_run(client, Some(&mut call)) }
}

/// Deletes a key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farkv_delete(
    client: Option<&farkv_client>,
    key: *const c_void,
    key_len: usize,
) -> farkv_status {
    // SAFETY: the header's rule.
    unsafe { farkv_run(client, Some(&mut farkv_call::new(FARKV_DELETE, key, key_len))) }
}

/// Calls `visit` for each key with a prefix in one page of the index, and sets `*cursor` to the next page's. Start
/// with 0, and go on until it is 0 again. Each key that is present throughout comes at least once.
///
/// `visit` may make calls on the client. It must not throw or jump out. Unless `unreadable` is null, it is set to
/// the number of the page's records whose keys are too damaged to read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farkv_scan_page(
    client: Option<&farkv_client>,
    prefix: *const c_void,
    prefix_len: usize,
    cursor: Option<&mut u64>,
    visit: Option<extern "C" fn(context: *mut c_void, key: *const c_void, key_len: usize)>,
    context: *mut c_void,
    unreadable: Option<&mut u64>,
) -> farkv_status {
    guard(|| {
        let (cursor, visit) = (required(cursor)?, required(visit)?);
        // SAFETY: the header's rule.
        let page = required(client)?
            .0
            .scan_page(unsafe { &*checked(prefix.cast::<u8>(), prefix_len)? }, *cursor)?;
        page.keys.iter().for_each(|key| visit(context, key.as_ptr().cast(), key.len()));
        *cursor = page.next;
        if let Some(unreadable) = unreadable {
            *unreadable = page.unreadable;
        }
        Ok(FARKV_OK)
    })
}

/// Pins some memory for the card. On rdma, a value of 4 KiB or more is then read into any part of it, and put
/// from any, with no copy. The memory must stay until `farkv_unregister`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn farkv_register(
    client: Option<&farkv_client>,
    memory: *mut c_void,
    length: usize,
    registration: Option<&mut *mut farkv_registration>,
) -> farkv_status {
    guard(|| {
        let registration = required(registration)?;
        *registration = null_mut();
        let registered =
            required(client)?.0.register(Foreign(checked(memory.cast::<u8>(), length)?))?;
        *registration = Box::into_raw(Box::new(farkv_registration(registered)));
        Ok(FARKV_OK)
    })
}

/// Unpins that memory, before or after its client is closed. It takes a null.
#[unsafe(no_mangle)]
pub extern "C" fn farkv_unregister(registration: Option<Box<farkv_registration>>) {
    release(registration);
}
