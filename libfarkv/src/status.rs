//! What a function comes to. No number ever changes its meaning.

use std::{
    cell::RefCell,
    ffi::{CStr, CString, c_char},
    panic::{AssertUnwindSafe, catch_unwind},
};

use kv_client::Error;

/// Zero or more for an answer, and less for an error. A later release may add errors.
pub type farkv_status = i32;

/// It was done, or the key was found.
pub const FARKV_OK: farkv_status = 0;
/// The key is absent.
pub const FARKV_MISSING: farkv_status = 1;
/// The write's condition did not hold, and nothing changed.
pub const FARKV_REJECTED: farkv_status = 2;
/// The store could not be reached in time. It is safe to try again.
pub const FARKV_NOT_APPLIED: farkv_status = -1;
/// The write may have been applied. Read the key to find out.
pub const FARKV_MAYBE_APPLIED: farkv_status = -2;
/// A node that the call needs is known to be down.
pub const FARKV_UNAVAILABLE: farkv_status = -3;
/// The store has no room, and does not evict.
pub const FARKV_FULL: farkv_status = -4;
/// The key has no bytes.
pub const FARKV_EMPTY_KEY: farkv_status = -5;
/// The key has over 4,096 bytes.
pub const FARKV_KEY_TOO_LARGE: farkv_status = -6;
/// The value is over the store's limit.
pub const FARKV_VALUE_TOO_LARGE: farkv_status = -7;
/// The value is longer than the buffer, and its length has been returned.
pub const FARKV_BUFFER_TOO_SMALL: farkv_status = -8;
/// What is stored fails its checksum. A put or a delete replaces it.
pub const FARKV_CORRUPT: farkv_status = -9;
/// A token or a certificate was refused, or the token only allows reading.
pub const FARKV_DENIED: farkv_status = -10;
/// A setting cannot be used.
pub const FARKV_SETTING: farkv_status = -11;
/// The peer speaks no version of the protocol that this library does.
pub const FARKV_INCOMPATIBLE: farkv_status = -12;
/// An increment found a value that is no decimal integer.
pub const FARKV_NOT_A_NUMBER: farkv_status = -13;
/// An increment would leave the range of `int64_t`.
pub const FARKV_OVERFLOW: farkv_status = -14;
/// The client was made before this process forked. Connect again.
pub const FARKV_INHERITED: farkv_status = -15;
/// A pointer is null, an operation is unknown, or buffers overlap. Nothing was done.
pub const FARKV_INVALID_ARGUMENT: farkv_status = -16;
/// The library has a fault, or the process is out of memory. A write may have been applied.
pub const FARKV_INTERNAL: farkv_status = -17;

/// An error's status, and its message.
#[derive(Debug)]
pub struct Failure(pub farkv_status, pub String);

impl Failure {
    pub fn invalid(why: &str) -> Self {
        Self(FARKV_INVALID_ARGUMENT, why.to_owned())
    }
}

impl From<&Error> for Failure {
    fn from(error: &Error) -> Self {
        let status = match error {
            Error::NotApplied(_) => FARKV_NOT_APPLIED,
            Error::MaybeApplied(_) => FARKV_MAYBE_APPLIED,
            Error::Unavailable(_) => FARKV_UNAVAILABLE,
            Error::Full => FARKV_FULL,
            Error::EmptyKey => FARKV_EMPTY_KEY,
            Error::KeyTooLarge { .. } => FARKV_KEY_TOO_LARGE,
            Error::ValueTooLarge { .. } => FARKV_VALUE_TOO_LARGE,
            Error::BufferTooSmall { .. } => FARKV_BUFFER_TOO_SMALL,
            Error::Corrupt(_) => FARKV_CORRUPT,
            Error::Denied(_) => FARKV_DENIED,
            Error::Setting(_) => FARKV_SETTING,
            Error::Incompatible(_) => FARKV_INCOMPATIBLE,
            Error::NotANumber => FARKV_NOT_A_NUMBER,
            Error::Overflow => FARKV_OVERFLOW,
            Error::Inherited => FARKV_INHERITED,
            _ => FARKV_INTERNAL,
        };
        Self(status, error.to_string())
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        (&error).into()
    }
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Runs the body of a function. It keeps the message of an error, and lets no panic reach the caller.
pub fn guard(body: impl FnOnce() -> Result<farkv_status, Failure>) -> farkv_status {
    let panicked =
        |_| Err(Failure(FARKV_INTERNAL, "the library panicked; see standard error".into()));
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(panicked).unwrap_or_else(
        |Failure(status, why)| {
            // A destructor of C++ may call in after this thread's own variables have gone.
            _ = LAST_ERROR.try_with(|it| {
                it.replace(CString::new(why.replace('\0', " ")).unwrap_or_default())
            });
            status
        },
    )
}

pub fn last_error() -> *const c_char {
    LAST_ERROR.try_with(|it| it.borrow().as_ptr()).unwrap_or(<&CStr>::default().as_ptr())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_status_and_a_message() {
        assert_eq!(guard(|| panic!("a fault")), FARKV_INTERNAL);
        assert!(LAST_ERROR.with_borrow(|it| it.to_string_lossy().contains("panicked")));
    }
}
