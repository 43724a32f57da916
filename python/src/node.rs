//! A memory node inside a Python process.

use std::sync::Mutex;

use bytesize::ByteSize;
use kv_server::{Config, Server, Transport, WhenFull};
use pyo3::{exceptions::PyValueError, prelude::*};

use crate::{
    errors::{duration, parse_token, raise},
    local::{Local, lock},
};

#[derive(FromPyObject)]
enum Size {
    Bytes(u64),
    Text(String),
}

/// A memory node in this process, on threads that never need the GIL. Its data ends with it.
///
/// `size` is bytes, or text such as "4GiB". `when_full` is "refuse" or "evict".
#[pyclass(frozen, module = "farkv")]
pub struct Node {
    server: Mutex<Option<Local<Server>>>,
    /// Where clients connect, as HOST:PORT.
    #[pyo3(get)]
    address: String,
    /// What it serves, the best first.
    #[pyo3(get)]
    transports: Vec<&'static str>,
}

#[pymethods]
impl Node {
    #[new]
    #[pyo3(signature = (size, *, listen="127.0.0.1:0", when_full="refuse", transports=None, lease=None,
        token=None, insecure=false))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's")]
    fn new(
        py: Python<'_>,
        size: Size,
        listen: &str,
        when_full: &str,
        transports: Option<Vec<String>>,
        lease: Option<&Bound<'_, PyAny>>,
        token: Option<&str>,
        insecure: bool,
    ) -> PyResult<Self> {
        let size = match size {
            Size::Bytes(bytes) => bytes,
            Size::Text(text) => {
                let bad = |why| PyValueError::new_err(format!("{text:?} is no size: {why}"));
                text.parse::<ByteSize>().map_err(bad)?.0
            }
        };
        let when_full = match when_full {
            "refuse" => WhenFull::Refuse,
            "evict" => WhenFull::Evict,
            other => {
                return Err(PyValueError::new_err(format!(
                    "when_full is \"refuse\" or \"evict\", not {other:?}"
                )));
            }
        };
        let transports: Result<Vec<Transport>, _> =
            transports.iter().flatten().map(|it| it.parse()).collect();
        let transports = transports.map_err(|error| PyValueError::new_err(error.to_string()))?;
        let lease = lease.map_or(Ok(Config::DEFAULT_LEASE), |it| duration("lease", it))?;
        let config = Config::new(size)
            .listen(listen)
            .when_full(when_full)
            .transports(&transports)
            .lease(lease)
            .insecure(insecure);
        let config = token.map(parse_token).transpose()?.into_iter().fold(config, Config::token);
        let server = py.detach(|| Server::start(config)).map_err(|error| match error {
            kv_server::Error::Setting(why) => PyValueError::new_err(why),
            other => raise(py, "NodeError", (other.to_string(),)),
        })?;
        let (address, transports) = (
            server.address().to_string(),
            server.transports().iter().map(|it| it.name()).collect(),
        );
        Ok(Self { server: Mutex::new(Some(Local::new(server))), address, transports })
    }

    /// Stops it.
    fn close(&self, py: Python<'_>) {
        let server = lock(&self.server).take();
        py.detach(|| drop(server));
    }

    fn __enter__(this: PyRef<'_, Self>) -> PyRef<'_, Self> {
        this
    }

    #[pyo3(signature = (*_details))]
    fn __exit__(&self, py: Python<'_>, _details: &Bound<'_, PyAny>) {
        self.close(py);
    }
}
