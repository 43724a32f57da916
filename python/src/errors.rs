//! Turns errors into the exceptions of `farkv.errors`.

use kv_client::Error;
use pyo3::{call::PyCallArgs, exceptions::PyValueError, prelude::*};

pub fn raise<'py>(py: Python<'py>, class: &str, arguments: impl PyCallArgs<'py>) -> PyErr {
    let made = py.import("farkv.errors").and_then(|it| it.getattr(class)?.call1(arguments));
    made.map_or_else(|error| error, PyErr::from_value)
}

pub fn exception(py: Python<'_>, error: &Error) -> PyErr {
    let class = match *error {
        Error::NotApplied(_) => "NotAppliedError",
        Error::Unavailable(_) => "UnavailableError",
        Error::MaybeApplied(_) => "MaybeAppliedError",
        Error::Full => "FullError",
        Error::EmptyKey | Error::KeyTooLarge { .. } | Error::ValueTooLarge { .. } => "SizeError",
        Error::BufferTooSmall { needed, .. } => {
            return raise(py, "BufferTooSmallError", (error.to_string(), needed));
        }
        Error::Corrupt(_) => "CorruptError",
        Error::Incompatible(_) => "IncompatibleError",
        Error::Inherited => "ClosedError",
        Error::Denied(_) => "DeniedError",
        Error::Setting(_) => return PyValueError::new_err(error.to_string()),
        Error::NotANumber | Error::Overflow => "NumberError",
        _ => "FarKVError",
    };
    raise(py, class, (error.to_string(),))
}

pub fn node_exception(py: Python<'_>, error: kv_server::Error) -> PyErr {
    match error {
        kv_server::Error::Setting(why) => PyValueError::new_err(why),
        other => raise(py, "NodeError", (other.to_string(),)),
    }
}
