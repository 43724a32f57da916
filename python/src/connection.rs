//! A client for one process. Every wait is without the GIL.

use std::{
    cell::Cell,
    sync::{Arc, Mutex, OnceLock},
};

use kv_client::{
    AsyncClient, Client, Deletion, Error, Options, Scan,
    metrics::{Histogram, Metrics},
};
use pyo3::{
    IntoPyObjectExt,
    prelude::*,
    types::{PyBytes, PyDict},
};
use serde_json::json;

use crate::{
    borrows::{Borrow, Calls},
    call::{Call, Key, client_calls, perform, results},
    errors::{exception, raise},
    interrupt::{Cancellable, wait, wait_briefly},
    local::{Local, lock},
    memory::{Access, Memory, new_bytes, slices},
    prefix::Prefix,
    registration::Registration,
    settings::{Timeout, options},
    wakeup::{Finish, Pending},
};

/// A longer value is read straight into its `bytes`, once a first try has told its length.
const SCRATCH_BYTES: usize = 128 << 10;

thread_local! {
    static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

struct Handles {
    blocking: Client,
    /// Made at the first async call. A client without one closes before `close` returns.
    asynchronous: OnceLock<AsyncClient>,
}

enum State {
    Unconnected,
    Connected(Handles),
    Closed,
}

#[pyclass(frozen, module = "farkv._native")]
pub struct Connection {
    address: String,
    options: Options,
    state: Mutex<State>,
}

fn arguments(calls: Vec<PyRef<'_, Call>>) -> Calls {
    calls.iter().map(|call| call.0.clone()).collect()
}

fn count_deleted(py: Python<'_>, Deletion { keys, unreadable, .. }: Deletion) -> PyResult<u64> {
    if unreadable == 0 {
        return Ok(keys);
    }
    let why = format!(
        "{keys} keys are deleted, but {unreadable} damaged records are left, whose keys cannot be \
         read; `kv check` lists them"
    );
    Err(raise(py, "CorruptError", (why,)))
}

impl Connection {
    /// Connects if this process has not, as after a fork.
    fn handles<T>(&self, py: Python<'_>, pick: impl Fn(&Handles) -> T) -> PyResult<T> {
        loop {
            match &*lock(&self.state) {
                State::Connected(it) if !it.blocking.is_inherited() => return Ok(pick(it)),
                State::Connected(_) | State::Unconnected => {}
                State::Closed => break,
            }
            let client = wait(py, || Client::connect_with(&self.address, self.options.clone()))?;
            let client = client.map_err(|error| exception(py, &error))?;
            let is_wanted = !self.is_connected() && !matches!(*lock(&self.state), State::Closed);
            if is_wanted {
                *lock(&self.state) =
                    State::Connected(Handles { blocking: client, asynchronous: OnceLock::new() });
            } else {
                wait(py, || drop(client))?;
            }
        }
        Err(raise(py, "ClosedError", ("the client is closed",)))
    }

    fn mark_closed(&self) -> State {
        std::mem::replace(&mut *lock(&self.state), State::Closed)
    }

    fn blocking(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<Client> {
        self.handles(py, |it| match timeout {
            Some(Timeout(timeout)) => it.blocking.with_timeout(timeout),
            None => it.blocking.clone(),
        })
    }

    fn asynchronous(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<AsyncClient> {
        let client = self
            .handles(py, |it| it.asynchronous.get_or_init(|| it.blocking.clone().into()).clone())?;
        Ok(match timeout {
            Some(Timeout(timeout)) => client.with_timeout(timeout),
            None => client,
        })
    }

    fn run<T: Send>(
        &self,
        py: Python<'_>,
        timeout: Option<Timeout>,
        work: impl FnOnce(&Client) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        let client = self.blocking(py, timeout)?;
        wait(py, move || work(&client))?.map_err(|error| exception(py, &error))
    }
}

#[pymethods]
impl Connection {
    #[new]
    fn new(address: String, settings: &Bound<'_, PyDict>) -> PyResult<Self> {
        Ok(Self { address, options: options(settings)?, state: Mutex::new(State::Unconnected) })
    }

    fn is_connected(&self) -> bool {
        matches!(&*lock(&self.state), State::Connected(it) if !it.blocking.is_inherited())
    }

    /// Connects if need be, and names the transport.
    fn transport(&self, py: Python<'_>) -> PyResult<&'static str> {
        self.handles(py, |it| it.blocking.transport().name())
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let old = self.mark_closed();
        wait(py, || drop(old))
    }

    /// Closes without waiting for a node that does not answer at once.
    fn abandon(&self, py: Python<'_>) {
        let old = self.mark_closed();
        wait_briefly(py, || drop(old));
    }

    fn get<'py>(
        &self,
        py: Python<'py>,
        key: Key,
        timeout: Option<Timeout>,
    ) -> PyResult<Option<Bound<'py, PyBytes>>> {
        let client = self.blocking(py, timeout)?;
        let read = |out: &mut [u8]| wait(py, || client.get_into_slices(&key.0, &mut [out]));
        // It is taken, not borrowed, since a signal's handler may call `get` during the wait.
        let mut scratch = SCRATCH.take();
        scratch.resize(SCRATCH_BYTES, 0);
        let first = read(&mut scratch)?;
        let mut found = first.map(|it| it.map(|(bytes, _)| PyBytes::new(py, &scratch[..bytes])));
        SCRATCH.set(scratch);
        while let Err(Error::BufferTooSmall { needed, .. }) = found {
            let (whole, result) = new_bytes(py, needed, read)?;
            let cut = |bytes| {
                if bytes == needed { whole } else { PyBytes::new(py, &whole.as_bytes()[..bytes]) }
            };
            found = result?.map(|it| it.map(|it| it.0).map(cut));
        }
        found.map_err(|error| exception(py, &error))
    }

    fn perform<'py>(
        &self,
        py: Python<'py>,
        calls: Vec<PyRef<'py, Call>>,
        timeout: Option<Timeout>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let all = arguments(calls);
        let borrow = Borrow::new(py, all.clone())?;
        results(py, &all, &self.run(py, timeout, |client| Ok(perform(client, borrow)))?)
    }

    fn submit(
        &self,
        py: Python<'_>,
        calls: Vec<PyRef<'_, Call>>,
        timeout: Option<Timeout>,
    ) -> PyResult<Pending> {
        let client = self.asynchronous(py, timeout)?;
        let all = arguments(calls);
        let finish = |all: Calls, replies| -> Finish {
            Box::new(move |py| results(py, &all, &replies)?.into_py_any(py))
        };
        let mut borrow = Borrow::new(py, all.clone())?;
        if all.iter().any(|it| it.borrows()) {
            let batch = Arc::new(Cancellable::new(borrow));
            return Ok(Pending::new(Some(batch.clone()), async move {
                let outline = Vec::from_iter(all.iter().map(|it| it.outline()));
                let replies = client.run_calls(&outline, move |it| batch.perform(it)).await;
                finish(all, replies)
            }));
        }
        let copies: Vec<_> = slices(&mut borrow).0.into_iter().map(<[u8]>::to_vec).collect();
        Ok(Pending::new(None, async move {
            let sources: Vec<_> = copies.iter().map(Vec::as_slice).collect();
            let replies = client.batch(&client_calls(&all, &sources)).await;
            finish(all, replies)
        }))
    }

    fn count_leading(
        &self,
        py: Python<'_>,
        keys: Vec<Key>,
        touches: bool,
        timeout: Option<Timeout>,
    ) -> PyResult<usize> {
        self.run(py, timeout, |client| Prefix { keys, touches }.count(client))
    }

    fn submit_count_leading(
        &self,
        py: Python<'_>,
        keys: Vec<Key>,
        touches: bool,
        timeout: Option<Timeout>,
    ) -> PyResult<Pending> {
        let (client, prefix) =
            (self.asynchronous(py, timeout)?, Arc::new(Prefix { keys, touches }));
        Ok(Pending::new(None, async move {
            let own = prefix.clone();
            let count = client.run_calls(&prefix.calls(), move |it| own.count(it)).await;
            Box::new(move |py: Python<'_>| count.map_err(|it| exception(py, &it))?.into_py_any(py))
                as Finish
        }))
    }

    fn register(
        &self,
        py: Python<'_>,
        buffer: &Bound<'_, PyAny>,
        timeout: Option<Timeout>,
    ) -> PyResult<Registration> {
        let memory = Memory::new(buffer, Access::Write)?;
        let registered = self.run(py, timeout, |client| client.register(memory.clone()))?;
        Ok(Registration::new(registered, memory))
    }

    fn scan(&self, py: Python<'_>, prefix: Key, timeout: Option<Timeout>) -> PyResult<Keys> {
        Ok(Keys(Local::new(Mutex::new(self.blocking(py, timeout)?.scan(&prefix.0)))))
    }

    fn delete_prefix(
        &self,
        py: Python<'_>,
        prefix: Key,
        timeout: Option<Timeout>,
    ) -> PyResult<u64> {
        count_deleted(py, self.run(py, timeout, |client| client.delete_prefix(&prefix.0))?)
    }

    fn clear(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<u64> {
        count_deleted(py, self.run(py, timeout, Client::clear)?)
    }

    /// As JSON.
    fn metrics(&self, py: Python<'_>) -> PyResult<String> {
        let metrics = self.handles(py, |it| it.blocking.metrics())?;
        let seconds = |it: &Histogram| {
            let buckets =
                it.buckets().map(|(bound, count)| (bound.map(|it| it.as_secs_f64()), count));
            json!({"sum": it.sum().as_secs_f64(), "buckets": buckets.collect::<Vec<_>>()})
        };
        let series = metrics.series.iter().map(|(kv_client::metrics::Labels { operation, transport, outcome, .. }, it)| json!({
            "operation": operation, "transport": transport, "outcome": outcome, "calls": it.calls,
            "total": seconds(&it.total), "on_wire": seconds(&it.on_wire), "in_client": seconds(&it.in_client),
        }));
        let Metrics { reconnections, fallbacks, returns, .. } = metrics;
        let series: Vec<_> = series.collect();
        Ok(json!({"series": series, "reconnections": reconnections, "fallbacks": fallbacks, "returns": returns}).to_string())
    }

    /// As JSON.
    fn stats(&self, py: Python<'_>, timeout: Option<Timeout>) -> PyResult<String> {
        Ok(serde_json::to_string(&self.run(py, timeout, Client::stats)?)
            .expect("figures have a form in JSON"))
    }
}

/// A scan under way.
#[pyclass(frozen, module = "farkv._native")]
pub struct Keys(Local<Mutex<Scan>>);

#[pymethods]
impl Keys {
    /// The next keys, or an exception for each that cannot be read. It is empty at the end.
    fn more<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let scan = self
            .0
            .get()
            .ok_or_else(|| raise(py, "ClosedError", ("the scan is another process's",)))?;
        let keys: Vec<_> = wait(py, || lock(scan).by_ref().take(1024).collect())?;
        let convert = |key: Result<Vec<u8>, Error>| match key {
            Ok(key) => PyBytes::new(py, &key).into_bound_py_any(py),
            Err(error) => exception(py, &error).into_value(py).into_bound_py_any(py),
        };
        keys.into_iter().map(convert).collect()
    }
}
