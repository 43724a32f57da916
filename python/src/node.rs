//! A memory node inside a Python process. `farkv.Node` wraps it.

use std::sync::Mutex;

use pyo3::{prelude::*, types::PyDict};

use crate::{
    errors::node_exception,
    local::{Local, lock},
    settings::config,
};

#[pyclass(frozen, module = "farkv._native")]
pub struct Server {
    server: Mutex<Option<Local<kv_server::Server>>>,
    #[pyo3(get)]
    address: String,
    #[pyo3(get)]
    advertised: String,
    #[pyo3(get)]
    metrics_address: Option<String>,
    #[pyo3(get)]
    transports: Vec<&'static str>,
}

#[pymethods]
impl Server {
    #[new]
    fn new(py: Python<'_>, settings: &Bound<'_, PyDict>) -> PyResult<Self> {
        let config = config(settings)?;
        let started = py.detach(|| kv_server::Server::start(config));
        py.check_signals()?;
        let server = started.map_err(|error| node_exception(py, error))?;
        Ok(Self {
            address: server.address().to_string(),
            advertised: server.advertised().to_owned(),
            metrics_address: server.metrics_address().map(|it| it.to_string()),
            transports: server.transports().iter().map(|it| it.name()).collect(),
            server: Mutex::new(Some(Local::new(server))),
        })
    }

    /// No signal cuts this short, since the last snapshot would be lost.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let server = lock(&self.server).take().and_then(Local::into_inner);
        let stopped = py.detach(|| server.map_or(Ok(()), kv_server::Server::stop));
        stopped.map_err(|error| node_exception(py, error))
    }
}
