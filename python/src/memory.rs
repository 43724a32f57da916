//! The bytes of a Python object, by the buffer protocol or DLPack, for use without the GIL.
//!
//! [`Borrow`] keeps FarKV's own calls from aliasing memory that one of them writes. Python cannot
//! lend memory exclusively, so other code must leave it alone during a call, as with any extension.
//! If it does not, a value comes out wrong, and no length or pointer depends on that.

#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_char, c_int},
    ops::Range,
    ptr::{self, NonNull},
    slice,
    sync::Arc,
};

use dlpark::{
    DlpackFlags,
    ffi::{DLDataTypeCode, DLDeviceType},
    python::from_dlpack,
};
use pyo3::{
    exceptions::{PyBufferError, PyTypeError},
    ffi, intern,
    prelude::*,
    sync::PyOnceLock,
    types::{PyBytes, PyList, PyString, PyTuple},
};

use crate::{borrows::Borrow, registration::Registration};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

#[derive(Clone)]
pub struct Memory {
    start: NonNull<u8>,
    bytes: usize,
    access: Access,
    /// While this lasts, the exporter neither frees nor moves the bytes.
    _export: Arc<dyn Send + Sync>,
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
        if let Ok(registration) = object.cast::<Registration>() {
            return Ok(Self { access, ..registration.get().memory()? });
        }
        let export = Export::new(object)?;
        if !export.is_contiguous {
            return Err(PyBufferError::new_err(
                "the buffer is not C-contiguous; copy it, or pass its parts as a list",
            ));
        }
        if export.is_read_only && access == Access::Write {
            return Err(PyBufferError::new_err("the buffer is read-only"));
        }
        let start = match NonNull::new(export.start) {
            Some(start) => start,
            None if export.bytes == 0 => NonNull::dangling(),
            None => return Err(PyBufferError::new_err("the buffer has a shape but no memory")),
        };
        Ok(Self { start, bytes: export.bytes, access, _export: export.owner.into() })
    }

    /// Some of its bytes, if it has them.
    pub fn part(&self, offset: usize, bytes: usize) -> Option<Self> {
        offset.checked_add(bytes).filter(|&end| end <= self.bytes)?;
        Some(Self {
            start: self.start.map_addr(|it| it.saturating_add(offset)),
            bytes,
            ..self.clone()
        })
    }

    pub fn addresses(&self) -> Range<usize> {
        self.start.addr().get()..self.start.addr().get() + self.bytes
    }

    pub fn access(&self) -> Access {
        self.access
    }

    fn raw(&self) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(self.start.as_ptr(), self.bytes)
    }
}

/// For registering, which takes the addresses and touches no byte.
impl AsMut<[u8]> for Memory {
    fn as_mut(&mut self) -> &mut [u8] {
        assert!(self.access == Access::Write);
        // SAFETY: the export keeps that many bytes there, and says that they may be written.
        unsafe { &mut *self.raw() }
    }
}

/// The bytes that a borrow reads, and those that it writes, each in the order of its calls.
pub fn slices(borrow: &mut Borrow) -> (Vec<&[u8]>, Vec<&mut [u8]>) {
    let (mut sources, mut destinations) = (Vec::new(), Vec::new());
    for memory in borrow.memory() {
        match memory.access {
            // SAFETY: the export keeps the bytes there, and no borrow writes them during this one.
            Access::Read => sources.push(unsafe { &*memory.raw() }),
            // SAFETY: likewise; they may be written, and overlap nothing else that is borrowed.
            Access::Write => destinations.push(unsafe { &mut *memory.raw() }),
        }
    }
    (sources, destinations)
}

/// What either protocol says of an object's memory.
struct Export {
    start: *mut u8,
    bytes: usize,
    is_read_only: bool,
    is_contiguous: bool,
    owner: Box<dyn Send + Sync>,
}

impl Export {
    fn new(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let is_tensor = || object.hasattr(intern!(object.py(), "__dlpack__"));
        // SAFETY: the object lives, and this thread has the GIL.
        let is_buffer = unsafe { ffi::PyObject_CheckBuffer(object.as_ptr()) } != 0;
        // NumPy's `str` is a buffer of UCS-4, which nobody means to store.
        if is_buffer && !object.is_instance_of::<PyString>() {
            return match View::of_any_type(object) {
                Ok(view) => Self::of_buffer(object, view),
                Err(_) if is_tensor()? => Self::of_tensor(object),
                Err(error) => Err(error),
            };
        }
        if is_tensor()? {
            return Self::of_tensor(object);
        }
        let kind = object.get_type().name()?;
        Err(PyTypeError::new_err(format!("expected a buffer or a DLPack tensor, not {kind}")))
    }

    fn of_buffer(object: &Bound<'_, PyAny>, view: Box<View>) -> PyResult<Self> {
        static CHECK: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        if !view.holds_numbers() {
            let check = CHECK.import(object.py(), "farkv._buffers", "check_no_pointers")?;
            check.call1((object, String::from_utf8_lossy(view.format())))?;
        }
        Ok(Self {
            start: view.0.buf.cast(),
            bytes: view.0.len as usize,
            is_read_only: view.0.readonly != 0,
            // SAFETY: the exporter has filled the view in.
            is_contiguous: unsafe { ffi::PyBuffer_IsContiguous(&view.0, b'C' as c_char) } != 0,
            owner: view,
        })
    }

    fn of_tensor(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        static CAPSULE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let capsule =
            CAPSULE.import(object.py(), "farkv._buffers", "dlpack_capsule")?.call1((object,))?;
        let owner = from_dlpack(capsule.as_borrowed(), None, None)?;
        let invalid = |error| PyBufferError::new_err(format!("bad tensor: {error}"));
        let (tensor, flags) = (owner.validate().map_err(invalid)?, owner.flags());
        let on_host = [DLDeviceType::CPU, DLDeviceType::CUDAHOST, DLDeviceType::ROCMHOST];
        if !on_host.contains(&tensor.device().device_type) {
            return Err(PyBufferError::new_err("the tensor is not in the CPU's memory"));
        }
        if tensor.dtype().code == DLDataTypeCode::OPAQUEHANDLE {
            return Err(PyTypeError::new_err("the tensor holds pointers, not plain bytes"));
        }
        let data = NonNull::new(tensor.data_ptr().cast::<u8>().cast_mut());
        let offset = tensor.byte_offset() as usize;
        let is_padded = flags.contains(DlpackFlags::IS_SUBBYTE_TYPE_PADDED);
        let padded_bytes = || tensor.num_elements() * tensor.dtype().element_size();
        Ok(Self {
            start: data.map_or(ptr::null_mut(), |it| it.as_ptr().wrapping_add(offset)),
            bytes: if is_padded { padded_bytes() } else { tensor.num_bytes() },
            is_read_only: flags.intersects(DlpackFlags::READ_ONLY | DlpackFlags::IS_COPIED),
            is_contiguous: tensor.strides().is_none_or(|it| is_row_major(tensor.shape(), it)),
            owner: Box::new(owner),
        })
    }
}

/// The stride of a dimension of 1 is never used, so producers leave any number there.
fn is_row_major(shape: &[i64], strides: &[i64]) -> bool {
    let mut dimensions = shape.iter().zip(strides).rev().filter(|&(&length, _)| length != 1);
    let next = |expected: i64, (&length, &stride): (&i64, &i64)| {
        expected.checked_mul(length).filter(|_| stride == expected)
    };
    shape.contains(&0) || dimensions.try_fold(1, next).is_some()
}

/// A `Py_buffer`. PyO3's wrapper refuses one with no shape or strides, as scalars and ctypes give.
/// It stays in its box, since an exporter may point its shape at its length.
struct View(ffi::Py_buffer);

// SAFETY: it is only read, and is released with the GIL.
unsafe impl Send for View {}
// SAFETY: as above.
unsafe impl Sync for View {}

impl View {
    fn new(object: &Bound<'_, PyAny>, flags: c_int) -> PyResult<Box<Self>> {
        let mut view = Box::new(Self(ffi::Py_buffer::new()));
        // SAFETY: both live. A failure leaves the view with no object, and releasing that is a no-op.
        match unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &mut view.0, flags) } {
            0 => Ok(view),
            _ => Err(PyErr::fetch(object.py())),
        }
    }

    /// NumPy exports a type that has no format code, such as bfloat16 or a date, only if no format
    /// is asked for. Its `dtype` then says whether it holds objects.
    fn of_any_type(object: &Bound<'_, PyAny>) -> PyResult<Box<Self>> {
        Self::new(object, ffi::PyBUF_FULL_RO).or_else(|error| {
            let has_dtype = object.getattr("dtype").and_then(|it| it.getattr("hasobject")).is_ok();
            if has_dtype { Self::new(object, ffi::PyBUF_INDIRECT) } else { Err(error) }
        })
    }

    /// Empty if none was asked for.
    fn format(&self) -> &[u8] {
        // SAFETY: a format is a C string that lives as long as the view.
        NonNull::new(self.0.format)
            .map_or(&[], |it| unsafe { CStr::from_ptr(it.as_ptr()) }.to_bytes())
    }

    /// Whether each item is plainly one number. ctypes gives a union the format of a byte.
    fn holds_numbers(&self) -> bool {
        match self.format() {
            [b'B'] => self.0.itemsize == 1,
            [code] | [b'<' | b'>' | b'=', code] => b"bBc?hHiIlLqQnNefdg".contains(code),
            _ => false,
        }
    }
}

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: this is its one release. With no interpreter left, there is nothing to release.
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&mut self.0) });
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
