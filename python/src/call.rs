//! One call with its arguments, and what its reply is in Python.

use std::{ops::Range, sync::Arc, time::Duration};

use kv_client::{Client, Error, Replies, Reply, Version};
use pyo3::{
    IntoPyObjectExt,
    exceptions::PyTypeError,
    prelude::*,
    types::{PyByteArray, PyBytes, PyString},
};

use crate::{
    borrows::Borrow,
    errors::exception,
    memory::{Access, Memory, slices},
    parts::{Numbers, cut},
    settings::duration,
};

/// A value up to this size is copied at once, so that the caller's memory is not borrowed.
const COPIED_BYTES: usize = 16 << 10;

pub struct Key(pub Vec<u8>);

impl FromPyObject<'_, '_> for Key {
    type Error = PyErr;

    fn extract(key: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if let Ok(text) = key.cast::<PyString>() {
            Ok(Self(text.to_str()?.into()))
        } else if let Ok(bytes) = key.cast::<PyBytes>() {
            Ok(Self(bytes.as_bytes().into()))
        } else if let Ok(bytes) = key.cast::<PyByteArray>() {
            Ok(Self(bytes.to_vec()))
        } else {
            Err(PyTypeError::new_err(format!(
                "a key is bytes or str, not {}",
                key.get_type().name()?
            )))
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Get,
    GetVersioned,
    GetInto,
    GetRange(usize, usize),
    GetRangeInto(usize),
    Contains,
    Touch,
    Metadata,
    Put,
    PutIfAbsent,
    PutOrTouch,
    CompareAndSwap(Version),
    Delete(Option<Version>),
    Increment(i64),
    IncrementWithin(i64),
    Expire,
}

impl Kind {
    fn fills(self) -> bool {
        matches!(self, Self::GetInto | Self::GetRangeInto(_))
    }

    fn access(self) -> Access {
        if self.fills() { Access::Write } else { Access::Read }
    }
}

pub struct Arguments {
    pub kind: Kind,
    pub key: Vec<u8>,
    /// The parts of its value, or its buffers.
    pub memory: Vec<Memory>,
    ttl: Option<Duration>,
}

impl Arguments {
    /// Whether an async call must use the memory itself, and not a copy.
    pub fn borrows(&self) -> bool {
        self.kind.fills()
            || self.memory.iter().map(|it| it.addresses().len()).sum::<usize>() > COPIED_BYTES
    }

    /// Its kind and key, with no value or buffer.
    pub fn outline(&self) -> kv_client::Call<'_> {
        self.call(&[], 0..0)
    }

    fn call<'a>(&'a self, parts: &'a [&'a [u8]], buffers: Range<usize>) -> kv_client::Call<'a> {
        use kv_client::Call;
        let (key, whole) = (&self.key[..], if let [whole] = parts { whole } else { &[][..] });
        let call = match self.kind {
            Kind::Get | Kind::GetVersioned => Call::get(key),
            Kind::GetInto => Call::get_into(key, buffers),
            Kind::GetRange(start, end) => Call::get_range(key, start..end),
            Kind::GetRangeInto(start) => Call::get_range_into(key, start, buffers),
            Kind::Contains => Call::contains(key),
            Kind::Touch => Call::touch(key),
            Kind::Metadata => Call::metadata(key),
            Kind::Put => Call::put(key, whole),
            Kind::PutIfAbsent => Call::put_if_absent(key, whole),
            Kind::PutOrTouch => Call::put_or_touch(key, whole),
            Kind::CompareAndSwap(version) => Call::compare_and_swap(key, version, whole),
            Kind::Delete(None) => Call::delete(key),
            Kind::Delete(Some(version)) => Call::delete_version(key, version),
            Kind::Increment(by) => Call::increment(key, by),
            Kind::IncrementWithin(by) => Call::increment_within(key, by, Duration::MAX),
            Kind::Expire => Call::expire(key, None),
        };
        if parts.len() > 1 { call.parts(parts) } else { call }.ttl(self.ttl)
    }

    fn result<'py>(
        &self,
        py: Python<'py>,
        reply: Result<Reply<'_>, &Error>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let is_yes_or_no =
            matches!(self.kind, Kind::Contains | Kind::Touch | Kind::Delete(_) | Kind::Expire);
        match reply {
            Err(error) => exception(py, error).into_value(py).into_bound_py_any(py),
            Ok(reply) if is_yes_or_no => {
                matches!(reply, Reply::Present(_) | Reply::Deleted).into_bound_py_any(py)
            }
            Ok(Reply::Value { value, .. }) if self.kind != Kind::GetVersioned => {
                PyBytes::new(py, value).into_bound_py_any(py)
            }
            Ok(Reply::Value { value, version }) => {
                (PyBytes::new(py, value), u64::from(version)).into_bound_py_any(py)
            }
            Ok(Reply::Filled { bytes, .. }) => bytes.into_bound_py_any(py),
            Ok(Reply::Described(it)) => {
                let ttl = it.ttl().map(|ttl| ttl.as_secs_f64());
                Metadata { version: it.version().into(), length: it.value_len(), ttl }
                    .into_bound_py_any(py)
            }
            Ok(Reply::Written(version)) => u64::from(version).into_bound_py_any(py),
            Ok(Reply::Counted { value, .. }) => value.into_bound_py_any(py),
            Ok(_) => Ok(py.None().into_bound(py)),
        }
    }
}

/// The client's form of some calls, given the parts of all their values in order.
pub fn client_calls<'a>(
    all: &'a [Arc<Arguments>],
    mut sources: &'a [&'a [u8]],
) -> Vec<kv_client::Call<'a>> {
    let mut buffers = 0..0;
    let calls = all.iter().map(|it| {
        if it.kind.fills() {
            buffers = buffers.end..buffers.end + it.memory.len();
            return it.call(&[], buffers.clone());
        }
        let parts;
        (parts, sources) = sources.split_at(it.memory.len());
        it.call(parts, 0..0)
    });
    calls.collect()
}

/// Carries out a batch, and ends its borrow. It needs no GIL.
pub fn perform(client: &Client, mut borrow: Borrow) -> Replies {
    let (all, mut replies) = (borrow.calls().clone(), Replies::default());
    let (sources, mut destinations) = slices(&mut borrow);
    client.batch_into(&client_calls(&all, &sources), &mut destinations, &mut replies);
    replies
}

/// What each call came to, with an exception for each that failed.
pub fn results<'py>(
    py: Python<'py>,
    all: &[Arc<Arguments>],
    replies: &Replies,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    all.iter().zip(replies.iter()).map(|(it, reply)| it.result(py, reply)).collect()
}

/// What is known of a key without reading its value. `ttl` is in seconds, or None.
#[pyclass(frozen, get_all, module = "farkv")]
pub struct Metadata {
    version: u64,
    length: usize,
    ttl: Option<f64>,
}

#[pymethods]
impl Metadata {
    fn __repr__(&self) -> String {
        let ttl = self.ttl.map_or("None".to_owned(), |it| it.to_string());
        format!("Metadata(version={}, length={}, ttl={ttl})", self.version, self.length)
    }
}

/// One call of a batch. Each does what the client's method of the same name does.
#[pyclass(frozen, generic, module = "farkv")]
pub struct Call(pub Arc<Arguments>);

type Any<'a, 'py> = &'a Bound<'py, PyAny>;

impl Call {
    fn new(kind: Kind, key: Key, memory: Option<Any>, ttl: Option<Any>) -> PyResult<Self> {
        let memory = memory.map_or(Ok(Vec::new()), |it| Memory::all(it, kind.access()))?;
        let ttl = ttl.map(|it| duration("ttl", it)).transpose()?;
        Ok(Self(Arc::new(Arguments { kind, key: key.0, memory, ttl })))
    }

    fn many(
        kind: Kind,
        keys: Vec<Key>,
        buffer: Any,
        arrays: (Numbers, Numbers),
        ttl: Option<Any>,
    ) -> PyResult<Vec<Self>> {
        let ttl = ttl.map(|it| duration("ttl", it)).transpose()?;
        let values = cut(buffer, kind.access(), arrays, keys.len())?;
        let call = |(Key(key), memory)| Self(Arc::new(Arguments { kind, key, memory, ttl }));
        Ok(keys.into_iter().zip(values).map(call).collect())
    }
}

#[pymethods]
impl Call {
    #[staticmethod]
    fn get(key: Key) -> PyResult<Self> {
        Self::new(Kind::Get, key, None, None)
    }

    #[staticmethod]
    fn get_versioned(key: Key) -> PyResult<Self> {
        Self::new(Kind::GetVersioned, key, None, None)
    }

    #[staticmethod]
    fn get_into(key: Key, buffer: Any) -> PyResult<Self> {
        Self::new(Kind::GetInto, key, Some(buffer), None)
    }

    #[staticmethod]
    #[pyo3(signature = (key, start, end=None))]
    fn get_range(key: Key, start: usize, end: Option<usize>) -> PyResult<Self> {
        Self::new(Kind::GetRange(start, end.unwrap_or(usize::MAX)), key, None, None)
    }

    #[staticmethod]
    fn get_range_into(key: Key, start: usize, buffer: Any) -> PyResult<Self> {
        Self::new(Kind::GetRangeInto(start), key, Some(buffer), None)
    }

    #[staticmethod]
    fn touch(key: Key) -> PyResult<Self> {
        Self::new(Kind::Touch, key, None, None)
    }

    #[staticmethod]
    fn contains(key: Key) -> PyResult<Self> {
        Self::new(Kind::Contains, key, None, None)
    }

    #[staticmethod]
    fn metadata(key: Key) -> PyResult<Self> {
        Self::new(Kind::Metadata, key, None, None)
    }

    #[staticmethod]
    #[pyo3(signature = (key, value, *, ttl=None))]
    fn put(key: Key, value: Any, ttl: Option<Any>) -> PyResult<Self> {
        Self::new(Kind::Put, key, Some(value), ttl)
    }

    #[staticmethod]
    #[pyo3(signature = (key, value, *, ttl=None, touch=false))]
    fn put_if_absent(key: Key, value: Any, ttl: Option<Any>, touch: bool) -> PyResult<Self> {
        Self::new(if touch { Kind::PutOrTouch } else { Kind::PutIfAbsent }, key, Some(value), ttl)
    }

    /// A `get_into` for each key. Each has the same number of parts, which lie at these offsets of the buffer.
    #[staticmethod]
    fn get_into_many(
        keys: Vec<Key>,
        buffer: Any,
        offsets: Numbers,
        sizes: Numbers,
    ) -> PyResult<Vec<Self>> {
        Self::many(Kind::GetInto, keys, buffer, (offsets, sizes), None)
    }

    /// Likewise a `put` for each key.
    #[staticmethod]
    #[pyo3(signature = (keys, buffer, offsets, sizes, *, ttl=None))]
    fn put_many(
        keys: Vec<Key>,
        buffer: Any,
        offsets: Numbers,
        sizes: Numbers,
        ttl: Option<Any>,
    ) -> PyResult<Vec<Self>> {
        Self::many(Kind::Put, keys, buffer, (offsets, sizes), ttl)
    }

    /// Likewise a `put_if_absent` for each key.
    #[staticmethod]
    #[pyo3(signature = (keys, buffer, offsets, sizes, *, ttl=None, touch=false))]
    fn put_if_absent_many(
        keys: Vec<Key>,
        buffer: Any,
        offsets: Numbers,
        sizes: Numbers,
        ttl: Option<Any>,
        touch: bool,
    ) -> PyResult<Vec<Self>> {
        let kind = if touch { Kind::PutOrTouch } else { Kind::PutIfAbsent };
        Self::many(kind, keys, buffer, (offsets, sizes), ttl)
    }

    #[staticmethod]
    #[pyo3(signature = (key, version, value, *, ttl=None))]
    fn compare_and_swap(key: Key, version: u64, value: Any, ttl: Option<Any>) -> PyResult<Self> {
        Self::new(Kind::CompareAndSwap(version.into()), key, Some(value), ttl)
    }

    #[staticmethod]
    #[pyo3(signature = (key, *, version=None))]
    fn delete(key: Key, version: Option<u64>) -> PyResult<Self> {
        Self::new(Kind::Delete(version.map(Version::from)), key, None, None)
    }

    #[staticmethod]
    #[pyo3(signature = (key, by=1, *, ttl=None))]
    fn increment(key: Key, by: i64, ttl: Option<Any>) -> PyResult<Self> {
        Self::new(Kind::Increment(by), key, None, ttl)
    }

    #[staticmethod]
    fn increment_within(key: Key, by: i64, window: Any) -> PyResult<Self> {
        Self::new(Kind::IncrementWithin(by), key, None, Some(window))
    }

    #[staticmethod]
    #[pyo3(signature = (key, ttl))]
    fn expire(key: Key, ttl: Option<Any>) -> PyResult<Self> {
        Self::new(Kind::Expire, key, None, ttl)
    }
}
