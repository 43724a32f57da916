//! Turns the keyword arguments of `Client` and `Node` into `Options` and `Config`.

use std::{
    fmt::Display,
    path::{self, PathBuf},
    str::FromStr,
    time::Duration,
};

use bytesize::ByteSize;
use fabric::{GidChoice, RdmaSettings, Setting};
use kv_client::{EtcdCredentials, Options, Token, Transport};
use kv_server::{Atomics, Config, Durability, WhenFull};
use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    prelude::*,
    types::{PyDict, PySequence, PyString},
};

pub fn options(settings: &Bound<'_, PyDict>) -> PyResult<Options> {
    let settings = Settings(settings.copy()?);
    let mut options = Options::default().etcd(settings.etcd_credentials()?);
    options = settings.apply(options, "transport", transport_or_auto, Options::transport)?;
    options = settings.apply(options, "timeout", time, Options::timeout)?;
    options = settings.apply(options, "fail_fast", plain, Options::fail_fast)?;
    options = settings.apply(options, "lanes", plain, Options::lanes)?;
    let bytes = |it: &Value| Ok(usize::try_from(size(it)?)?);
    options = settings.apply(options, "cache_bytes", bytes, Options::cache_bytes)?;
    options = settings.apply(options, "token", parsed::<Token>, Options::token)?;
    options = settings.apply(options, "token_file", file, Options::token_file)?;
    options = settings.apply(options, "tls_ca", file, Options::tls_ca)?;
    options = options.rdma(settings.rdma()?);
    options = settings.apply(options, "time_one_in", plain, Options::time_one_in)?;
    settings.finish(options)
}

pub fn config(settings: &Bound<'_, PyDict>) -> PyResult<Config> {
    let settings = Settings(settings.copy()?);
    let policy = one_of([("refuse", WhenFull::Refuse), ("evict", WhenFull::Evict)]);
    let durability = one_of([("none", Durability::None), ("flush", Durability::Flush)]);
    let atomics = one_of([("auto", Atomics::Auto), ("node", Atomics::Node)]);

    let mut config = settings.take("size", size)?.map_or_else(Config::default, Config::new);
    config = settings.apply(config, "when_full", policy, Config::when_full)?;
    let format = |it: &Value| plain::<i64>(it)?.to_string().parse().map_err(invalid);
    config = settings.apply(config, "format", format, Config::format)?;
    config = settings.apply(config, "lease", time, Config::lease)?;
    config = settings.apply(config, "region", file, Config::region)?;
    config = settings.apply(config, "durability", durability, Config::durability)?;
    config = settings.apply(config, "snapshot", file, Config::snapshot)?;
    config = settings.apply(config, "snapshot_every", time, Config::snapshot_every)?;

    config = settings.apply(config, "listen", plain::<String>, Config::listen)?;
    config = settings.apply(config, "advertise", plain::<String>, Config::advertise)?;
    config = settings.apply(config, "socket", plain::<PathBuf>, Config::socket)?;
    config = settings.apply(config, "metrics", plain::<String>, Config::metrics)?;
    config = settings.apply(config, "max_clients", plain, Config::max_clients)?;
    config = config.transports(&settings.take_all("transports", parsed::<Transport>)?);
    config = config.rdma(settings.rdma()?);
    config = settings.apply(config, "atomics", atomics, Config::atomics)?;

    config = settings.apply_all(config, "token", parsed::<Token>, Config::token)?;
    config = settings.apply_all(config, "read_token", parsed::<Token>, Config::read_token)?;
    config = settings.apply_all(config, "token_file", file, Config::token_file)?;
    config = settings.apply_all(config, "read_token_file", file, Config::read_token_file)?;
    config = settings.apply(config, "insecure", plain, Config::insecure)?;
    if let Some((certificates, key)) = settings.take_pair(["tls_cert", "tls_key"], file)? {
        config = config.tls(certificates, key);
    }

    if let Some((etcd, name)) = settings.take_pair(["etcd", "cluster"], plain::<String>)? {
        config = config.cluster(etcd, name);
    }
    config = settings.apply(config, "accept_stale", store_identity, Config::accept_stale)?;
    config = settings.apply(config, "tls_ca", file, Config::tls_ca)?;
    config = config.etcd(settings.etcd_credentials()?);
    settings.finish(config)
}

/// Seconds, or a `timedelta`.
pub fn duration(name: &str, value: &Value) -> PyResult<Duration> {
    time(value).map_err(|error| named(value.py(), name, &error))
}

/// The deadline of one call.
#[derive(Clone, Copy)]
pub struct Timeout(pub Duration);

impl FromPyObject<'_, '_> for Timeout {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        duration("timeout", &value).map(Self)
    }
}

type Value<'py> = Bound<'py, PyAny>;

/// The arguments that have not been read yet. None stands for the default.
struct Settings<'py>(Bound<'py, PyDict>);

impl Settings<'_> {
    fn take<T>(&self, name: &str, read: impl Fn(&Value) -> PyResult<T>) -> PyResult<Option<T>> {
        let value = self.0.call_method1("pop", (name,))?;
        let value = Some(value).filter(|it| !it.is_none());
        value.map(|it| read(&it)).transpose().map_err(|error| named(self.0.py(), name, &error))
    }

    /// One value, or a list of them.
    fn take_all<T>(&self, name: &str, read: impl Fn(&Value) -> PyResult<T>) -> PyResult<Vec<T>> {
        let all = self.take(name, |value| {
            if value.is_instance_of::<PyString>() || value.cast::<PySequence>().is_err() {
                return Ok(vec![read(value)?]);
            }
            value.try_iter()?.map(|it| read(&it?)).collect()
        });
        Ok(all?.unwrap_or_default())
    }

    fn take_pair<T>(
        &self,
        [first, second]: [&str; 2],
        read: impl Fn(&Value) -> PyResult<T>,
    ) -> PyResult<Option<(T, T)>> {
        match (self.take(first, &read)?, self.take(second, &read)?) {
            (Some(first), Some(second)) => Ok(Some((first, second))),
            (None, None) => Ok(None),
            _ => Err(PyValueError::new_err(format!("{first} and {second} go together; give both"))),
        }
    }

    fn apply<B, T>(
        &self,
        builder: B,
        name: &str,
        read: impl Fn(&Value) -> PyResult<T>,
        set: fn(B, T) -> B,
    ) -> PyResult<B> {
        Ok(self.take(name, read)?.into_iter().fold(builder, set))
    }

    fn apply_all<B, T>(
        &self,
        builder: B,
        name: &str,
        read: impl Fn(&Value) -> PyResult<T>,
        add: fn(B, T) -> B,
    ) -> PyResult<B> {
        Ok(self.take_all(name, read)?.into_iter().fold(builder, add))
    }

    fn rdma(&self) -> PyResult<RdmaSettings> {
        use RdmaSettings as Rdma;
        Ok(Rdma {
            device: self.take("rdma_device", plain)?,
            interface: self.take("rdma_interface", plain)?,
            gid: self.take("rdma_gid", gid)?,
            mtu: self.take("rdma_mtu", |it| number_of(&Rdma::MTU, it))?,
            partition_key: self
                .take("rdma_partition_key", |it| number_of(&Rdma::PARTITION_KEY, it))?,
            service_level: self
                .take("rdma_service_level", |it| number_of(&Rdma::SERVICE_LEVEL, it))?,
            traffic_class: self.take("rdma_traffic_class", plain)?,
            ..Rdma::default()
        })
    }

    fn etcd_credentials(&self) -> PyResult<EtcdCredentials> {
        let mut credentials = EtcdCredentials::default();
        credentials.ca = self.take("etcd_ca", file)?;
        credentials.certificate = self.take("etcd_cert", file)?;
        credentials.private_key = self.take("etcd_key", file)?;
        credentials.user = self.take("etcd_user", plain)?;
        credentials.password_file = self.take("etcd_password_file", file)?;
        Ok(credentials)
    }

    /// Fails if an argument was left unread, so that none is silently ignored.
    fn finish<B>(self, built: B) -> PyResult<B> {
        if self.0.is_empty() {
            return Ok(built);
        }
        Err(PyTypeError::new_err(format!("unknown settings: {}", self.0.keys())))
    }
}

/// The same error, with the argument's name in front. A number out of range is a `ValueError`.
fn named(py: Python<'_>, name: &str, error: &PyErr) -> PyErr {
    let message = format!("{name}: {}", error.value(py));
    if error.is_instance_of::<PyTypeError>(py) {
        PyTypeError::new_err(message)
    } else {
        PyValueError::new_err(message)
    }
}

fn invalid(why: impl Display) -> PyErr {
    PyValueError::new_err(why.to_string())
}

fn plain<T: for<'py> FromPyObjectOwned<'py>>(value: &Value) -> PyResult<T> {
    value.extract().map_err(Into::into)
}

fn parsed<T: FromStr<Err: Display>>(value: &Value) -> PyResult<T> {
    value.extract::<&str>()?.parse().map_err(invalid)
}

/// Files are opened again later, by when the program may have changed its directory.
fn file(value: &Value) -> PyResult<PathBuf> {
    path::absolute(value.extract::<PathBuf>()?).map_err(invalid)
}

fn time(value: &Value) -> PyResult<Duration> {
    let seconds: f64 = match value.getattr_opt("total_seconds")? {
        Some(method) => method.call0()?.extract()?,
        None => value.extract()?,
    };
    Duration::try_from_secs_f64(seconds)
        .map_err(|_| invalid(format!("must be a finite time from zero up, not {seconds} s")))
}

fn size(value: &Value) -> PyResult<u64> {
    let Ok(text) = value.extract::<&str>() else { return value.extract() };
    let size =
        text.parse::<ByteSize>().map_err(|why| invalid(format!("{text:?} is no size: {why}")));
    Ok(size?.0)
}

fn store_identity(value: &Value) -> PyResult<u64> {
    u64::from_str_radix(value.extract::<&str>()?.trim(), 16)
        .map_err(|_| invalid("must be the 16 hexadecimal digits of the store's identity"))
}

/// An index, or an address as text.
fn gid(value: &Value) -> PyResult<GidChoice> {
    let text = value.extract().or_else(|_| value.extract::<i64>().map(|it| it.to_string()))?;
    RdmaSettings::GID.parse(&text).map_err(invalid)
}

fn number_of<T: Display>(setting: &Setting<T>, value: &Value) -> PyResult<T> {
    setting.parse(&value.extract::<i64>()?.to_string()).map_err(invalid)
}

fn transport_or_auto(value: &Value) -> PyResult<Option<Transport>> {
    if value.eq("auto")? { Ok(None) } else { parsed(value).map(Some) }
}

fn one_of<T: Copy>(choices: [(&'static str, T); 2]) -> impl Fn(&Value) -> PyResult<T> {
    move |value| {
        let (text, [(first, _), (second, _)]) = (value.extract::<&str>()?, choices);
        let choice = choices.iter().find(|it| it.0 == text).map(|it| it.1);
        choice.ok_or_else(|| invalid(format!("must be {first:?} or {second:?}, not {text:?}")))
    }
}
