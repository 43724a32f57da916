//! The bytes of a Python object, by the buffer protocol or DLPack, for use without the GIL.
//!
//! Python cannot lend memory exclusively. As with any extension, the caller must leave it alone
//! during a call; if not, a value comes out wrong, and no length or pointer depends on that.

#![allow(unsafe_code)]

use std::{
    ptr::{self, NonNull},
    slice,
};

use dlpark::{DlpackFlags, python::from_dlpack};
use pyo3::{
    buffer::PyUntypedBuffer,
    exceptions::{PyBufferError, PyTypeError},
    ffi,
    prelude::*,
    types::{PyBytes, PyList, PyTuple},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

pub struct Memory {
    start: NonNull<u8>,
    bytes: usize,
    access: Access,
    /// While this lasts, the exporter neither frees nor moves the bytes.
    _export: Box<dyn Send + Sync>,
}

// SAFETY: the export is `Send` and `Sync`, and the bytes belong to no thread.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    /// One object's bytes, or those of each in a list or tuple.
    pub fn all(object: &Bound<'_, PyAny>, access: Access) -> PyResult<Vec<Self>> {
        if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
            return object.try_iter()?.map(|part| Self::new(&part?, access)).collect();
        }
        Ok(vec![Self::new(object, access)?])
    }

    pub fn new(object: &Bound<'_, PyAny>, access: Access) -> PyResult<Self> {
        let (start, bytes, is_read_only, is_contiguous, export): (
            _,
            _,
            _,
            _,
            Box<dyn Send + Sync>,
        ) = match PyUntypedBuffer::get(object) {
            // Its bytes are pointers to objects.
            Ok(it) if it.format().to_bytes().ends_with(b"O") => {
                return Err(PyTypeError::new_err("an array of objects has no bytes to store"));
            }
            Ok(it) => {
                (it.buf_ptr(), it.len_bytes(), it.readonly(), it.is_c_contiguous(), Box::new(it))
            }
            Err(_) if object.hasattr("__dlpack__")? => {
                let it = from_dlpack(object.as_borrowed(), None, None)?;
                let invalid = |error| PyBufferError::new_err(format!("bad tensor: {error}"));
                let tensor = it.validate().map_err(invalid)?;
                // Plain memory, and memory that CUDA or ROCm has pinned.
                if ![1, 3, 11].contains(&tensor.device().device_type.0) {
                    return Err(PyBufferError::new_err("the tensor is not in the CPU's memory"));
                }
                let start =
                    tensor.data_ptr().cast_mut().wrapping_byte_add(tensor.byte_offset() as usize);
                let (bytes, is_compact) =
                    (tensor.num_bytes(), tensor.is_compact().map_err(invalid)?);
                let is_read_only =
                    it.flags().intersects(DlpackFlags::READ_ONLY | DlpackFlags::IS_COPIED);
                (start, bytes, is_read_only, is_compact, Box::new(it))
            }
            Err(error) if error.is_instance_of::<PyTypeError>(object.py()) => {
                let kind = object.get_type().name()?;
                return Err(PyTypeError::new_err(format!(
                    "expected a buffer or a DLPack tensor, not {kind}"
                )));
            }
            Err(error) => return Err(error),
        };
        if !is_contiguous {
            return Err(PyBufferError::new_err(
                "the buffer is not C-contiguous; copy it, or pass its parts as a list",
            ));
        }
        if is_read_only && access == Access::Write {
            return Err(PyBufferError::new_err("the buffer is read-only"));
        }
        let (start, bytes) =
            NonNull::new(start.cast()).map_or((NonNull::dangling(), 0), |it| (it, bytes));
        Ok(Self { start, bytes, access, _export: export })
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the export keeps that many bytes there.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.bytes) }
    }

    #[expect(clippy::mut_from_ref, reason = "see the module's comment")]
    pub fn bytes_mut(&self) -> &mut [u8] {
        assert!(self.access == Access::Write);
        // SAFETY: as above, and the exporter has said that they may be written.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.bytes) }
    }
}

impl AsMut<[u8]> for Memory {
    fn as_mut(&mut self) -> &mut [u8] {
        self.bytes_mut()
    }
}

/// A new `bytes` that `fill` writes. A long one asks for huge pages first, since faulting in small
/// ones takes several times as long as copying the value.
pub fn new_bytes<'py, T>(
    py: Python<'py>,
    length: usize,
    fill: impl FnOnce(&mut [u8]) -> T,
) -> PyResult<(Bound<'py, PyBytes>, T)> {
    // SAFETY: with no source, this makes a `bytes` whose contents are for its maker to set.
    let bytes = unsafe {
        Bound::from_owned_ptr_or_err(
            py,
            ffi::PyBytes_FromStringAndSize(ptr::null(), length as isize),
        )?
        .cast_into_unchecked::<PyBytes>()
    };
    // SAFETY: the object lives.
    let start = unsafe { ffi::PyBytes_AsString(bytes.as_ptr()) }.cast::<u8>();
    #[cfg(target_os = "linux")]
    if length >= 4 << 20 {
        let skip = start.align_offset(rustix::param::page_size());
        // SAFETY: the range lies in the object, and this advice changes no byte of it.
        _ = unsafe {
            rustix::mm::madvise(
                start.add(skip).cast(),
                length - skip,
                rustix::mm::Advice::LinuxHugepage,
            )
        };
    }
    // SAFETY: the object has that many bytes, nobody else has it yet, and they are set before use.
    let out = unsafe {
        start.write_bytes(0, length);
        slice::from_raw_parts_mut(start, length)
    };
    Ok((bytes, fill(out)))
}
