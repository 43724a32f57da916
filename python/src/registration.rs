//! Memory that a client has pinned for its card.

use std::sync::Mutex;

use kv_client::Registered;
use pyo3::{exceptions::PyBufferError, prelude::*};

use crate::{local::lock, memory::Memory};

/// Keeps memory registered until it is closed or collected. Until then, calls take it as a buffer.
#[pyclass(frozen, module = "farkv")]
pub struct Registration(Mutex<Option<(Registered, Memory)>>);

impl Registration {
    pub fn new(registered: Registered, memory: Memory) -> Self {
        Self(Mutex::new(Some((registered, memory))))
    }

    pub fn memory(&self) -> PyResult<Memory> {
        let memory = lock(&self.0).as_ref().map(|it| it.1.clone());
        memory.ok_or_else(|| PyBufferError::new_err("the registration is closed"))
    }
}

#[pymethods]
impl Registration {
    /// Unpins the memory. Calls on it go on working, with a copy.
    fn close(&self) {
        let taken = lock(&self.0).take();
        drop(taken);
    }

    fn __enter__(this: PyRef<'_, Self>) -> PyRef<'_, Self> {
        this
    }

    #[pyo3(signature = (*_details))]
    fn __exit__(&self, _details: &Bound<'_, PyAny>) {
        self.close();
    }
}
