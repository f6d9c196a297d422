//! The exception for each way in which a call can fail.

use pyo3::exceptions::PyTypeError;
use pyo3::import_exception;
use pyo3::prelude::*;
use ringkv_client::{Error, ErrorKind};

import_exception!(ringkv._errors, InvalidError);
import_exception!(ringkv._errors, RefusedError);
import_exception!(ringkv._errors, UnreachableError);
import_exception!(ringkv._errors, UnknownError);
import_exception!(ringkv._errors, SupersededError);

pub(crate) fn exception(error: Error) -> PyErr {
    let message = error.to_string();
    match error.kind() {
        ErrorKind::Invalid => InvalidError::new_err(message),
        ErrorKind::Refused if error.is_unreachable() => UnreachableError::new_err(message),
        ErrorKind::Refused => RefusedError::new_err(message),
        ErrorKind::Unknown => UnknownError::new_err(message),
        ErrorKind::Superseded => SupersededError::new_err(message),
    }
}

pub(crate) fn wrong_type(name: &str, expected: &str, value: &Bound<'_, PyAny>) -> PyErr {
    match value.get_type().name() {
        Ok(found) => PyTypeError::new_err(format!("{name} must be {expected}, not {found}")),
        Err(error) => error,
    }
}
