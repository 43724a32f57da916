//! The values of many calls, given as arrays of offsets and sizes. That takes no Python object for each part.

use pyo3::{
    buffer::PyBuffer,
    exceptions::{PyBufferError, PyValueError},
    prelude::*,
};

use crate::memory::{Access, Memory};

/// An array of 64-bit integers, which is read at once, or any sequence of integers.
pub struct Numbers(Vec<u64>);

impl FromPyObject<'_, '_> for Numbers {
    type Error = PyErr;

    fn extract(all: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        // A negative number is then out of every buffer's range.
        let signed = |it: PyBuffer<i64>| {
            Ok(it.to_vec(all.py())?.into_iter().map(i64::cast_unsigned).collect())
        };
        let unsigned = |_| PyBuffer::<u64>::get(&all)?.to_vec(all.py());
        PyBuffer::get(&all).and_then(signed).or_else(unsigned).or_else(|_| all.extract()).map(Self)
    }
}

/// Cuts the parts of `count` values out of some buffers, whose offsets follow each other.
pub fn cut(
    buffers: &Bound<'_, PyAny>,
    access: Access,
    (Numbers(offsets), Numbers(sizes)): (Numbers, Numbers),
    count: usize,
) -> PyResult<Vec<Vec<Memory>>> {
    let each = offsets.len().checked_div(count).unwrap_or(0);
    if offsets.len() != sizes.len() || each * count != offsets.len() || each == 0 && count > 0 {
        return Err(PyValueError::new_err(format!(
            "each key needs the same number of offsets and sizes, but {count} keys have {} offsets and {} sizes",
            offsets.len(),
            sizes.len()
        )));
    }
    let mut starts = vec![0];
    let buffers = Memory::all(buffers, access)?;
    buffers
        .iter()
        .for_each(|it| starts.push(starts[starts.len() - 1] + it.addresses().len() as u64));
    let part = |offset: u64, size: u64| {
        let index = starts[..buffers.len()].partition_point(|&it| it <= offset).checked_sub(1)?;
        buffers[index].part((offset - starts[index]).try_into().ok()?, size.try_into().ok()?)
    };
    let mut values = Vec::with_capacity(count);
    for first in (0..count).map(|it| it * each) {
        let mut parts = Vec::with_capacity(each);
        for (&offset, &size) in offsets[first..first + each].iter().zip(&sizes[first..]) {
            parts.push(part(offset, size).ok_or_else(|| {
                let (offset, size) = (offset.cast_signed(), size.cast_signed());
                PyBufferError::new_err(format!(
                    "{size} bytes at offset {offset} do not lie within one buffer"
                ))
            })?);
        }
        values.push(parts);
    }
    Ok(values)
}
