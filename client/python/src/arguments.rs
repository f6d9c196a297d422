//! Python's values as Rust's. Every error names the argument.

use std::fmt::Display;
use std::ops::Deref;
use std::str::FromStr;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};
use pyo3::types::{
    PyBool, PyByteArray, PyBytes, PyDelta, PyFloat, PyInt, PyList, PyMapping, PyMemoryView,
    PyString, PyTuple,
};

use crate::errors::{InvalidError, wrong_type};
use crate::tuple::Tuple;

pub(crate) type Value<'py> = Bound<'py, PyAny>;

/// The protocol counts time in microseconds, in 64 bits.
const DURATION_MIN: Duration = Duration::from_micros(1);
const DURATION_MAX: Duration = Duration::from_micros(u64::MAX);

/// A key, a value or the like. `bytes` and `str` are held, not copied.
pub(crate) enum Data {
    Bytes(PyBackedBytes),
    Text(PyBackedStr),
    Tuple(Py<Tuple>),
}

impl Deref for Data {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Text(text) => text.as_bytes(),
            Self::Tuple(tuple) => tuple.get().as_bytes(),
        }
    }
}

/// Pairs of an index's name and a term.
#[derive(Default)]
pub(crate) struct Terms(Vec<(PyBackedStr, Data)>);

impl Terms {
    pub(crate) fn borrowed(&self) -> Vec<(&str, &[u8])> {
        self.0.iter().map(|(name, term)| (&**name, &**term)).collect()
    }
}

pub(crate) struct BatchRow {
    pub(crate) sort: Data,
    pub(crate) value: Option<Data>,
    pub(crate) index: Terms,
}

pub(crate) fn bad_value(name: &str, cause: impl Display) -> PyErr {
    InvalidError::new_err(format!("{name}: {cause}"))
}

pub(crate) fn data(name: &str, value: &Value<'_>) -> PyResult<Data> {
    if let Ok(bytes) = value.cast::<PyBytes>() {
        Ok(Data::Bytes(bytes.clone().into()))
    } else if value.is_instance_of::<PyString>() {
        text(name, value).map(Data::Text)
    } else if let Ok(tuple) = value.cast::<Tuple>() {
        Ok(Data::Tuple(tuple.clone().unbind()))
    } else if value.is_instance_of::<PyByteArray>() || value.is_instance_of::<PyMemoryView>() {
        // Another thread could change them while the call waits.
        data(name, &value.py().get_type::<PyBytes>().call1((value,))?)
    } else {
        Err(wrong_type(name, "bytes or str", value))
    }
}

pub(crate) fn text(name: &str, value: &Value<'_>) -> PyResult<PyBackedStr> {
    let text = value.cast::<PyString>().map_err(|_| wrong_type(name, "a str", value))?;
    PyBackedStr::try_from(text.clone()).map_err(|error| bad_value(name, error.value(value.py())))
}

pub(crate) fn flag(name: &str, value: &Value<'_>) -> PyResult<bool> {
    value.extract().map_err(|_| wrong_type(name, "a bool", value))
}

/// `True` is an `int` to Python, but here it is always a slip.
fn is_integer(value: &Value<'_>) -> bool {
    value.is_instance_of::<PyInt>() && !value.is_instance_of::<PyBool>()
}

fn require_integer(name: &str, value: &Value<'_>) -> PyResult<()> {
    if is_integer(value) { Ok(()) } else { Err(wrong_type(name, "an int", value)) }
}

pub(crate) fn unsigned(name: &str, value: &Value<'_>) -> PyResult<u64> {
    require_integer(name, value)?;
    value.extract().map_err(|_| bad_value(name, "it must be from 0 to 2**64 - 1"))
}

pub(crate) fn signed(name: &str, value: &Value<'_>) -> PyResult<i64> {
    require_integer(name, value)?;
    value.extract().map_err(|_| bad_value(name, "it must be from -2**63 to 2**63 - 1"))
}

/// From the text that the command line takes.
pub(crate) fn parsed<T: FromStr<Err: Display>>(name: &str, value: &Value<'_>) -> PyResult<T> {
    text(name, value)?.parse().map_err(|cause| bad_value(name, cause))
}

/// As [`parsed`], where that text may be a number.
pub(crate) fn parsed_or_count<T: FromStr<Err: Display>>(
    name: &str,
    value: &Value<'_>,
) -> PyResult<T> {
    match is_integer(value) {
        true => unsigned(name, value)?.to_string().parse().map_err(|cause| bad_value(name, cause)),
        false => parsed(name, value),
    }
}

pub(crate) fn duration(name: &str, value: &Value<'_>) -> PyResult<Duration> {
    let duration = if is_integer(value) || value.is_instance_of::<PyFloat>() {
        value.extract().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
    } else if value.is_instance_of::<PyString>() {
        Some(parsed::<humantime::Duration>(name, value)?.into())
    } else if value.is_instance_of::<PyDelta>() {
        value.extract().ok()
    } else {
        return Err(wrong_type(name, "seconds, a timedelta or text such as '90s'", value));
    };
    duration.filter(|duration| (DURATION_MIN..=DURATION_MAX).contains(duration)).ok_or_else(|| {
        bad_value(name, "it must be a positive time, from a microsecond to 500,000 years")
    })
}

/// Text and bytes can be iterated over too, but are never meant as a list of their letters.
pub(crate) fn each<T>(
    name: &str,
    values: &Value<'_>,
    convert: impl Fn(&Value<'_>) -> PyResult<T>,
) -> PyResult<Vec<T>> {
    let is_one = values.is_instance_of::<PyString>() || values.is_instance_of::<PyBytes>();
    let items = values.try_iter().ok().filter(|_| !is_one);
    let mut converted = Vec::new();
    // Not `collect`, which would allocate whatever length the iterable claims.
    for item in items.ok_or_else(|| wrong_type(name, "a list or other iterable", values))? {
        converted.push(convert(&item?)?);
    }
    Ok(converted)
}

fn fields<'py>(name: &str, shape: &str, value: &Value<'py>) -> PyResult<Vec<Value<'py>>> {
    match (value.cast::<PyTuple>(), value.cast::<PyList>()) {
        (Ok(tuple), _) => Ok(tuple.iter().collect()),
        (_, Ok(list)) => Ok(list.iter().collect()),
        _ => Err(wrong_type(name, shape, value)),
    }
}

/// From a mapping, or from pairs, in which a name may come more than once.
pub(crate) fn terms(name: &str, value: &Value<'_>) -> PyResult<Terms> {
    const SHAPE: &str = "(name, term)";
    let pairs = match value.cast::<PyMapping>() {
        Ok(mapping) => mapping.items()?.into_any(),
        Err(_) => value.clone(),
    };
    let pair = |pair: &Value<'_>| match &fields("an item of index", SHAPE, pair)?[..] {
        [name, term] => Ok((text("an index's name", name)?, data("an index's term", term)?)),
        _ => Err(bad_value(name, format_args!("each item must be {SHAPE}"))),
    };
    each(name, &pairs, pair).map(Terms)
}

pub(crate) fn batch_row(row: &Value<'_>) -> PyResult<BatchRow> {
    const SHAPE: &str = "(sort, value) or (sort, value, index)";
    let fields = fields("a row of a batch", SHAPE, row)?;
    let ([sort, value] | [sort, value, _]) = &fields[..] else {
        return Err(bad_value("rows", format_args!("each must be {SHAPE}")));
    };
    let index = fields.get(2).filter(|index| !index.is_none());
    Ok(BatchRow {
        sort: data("sort", sort)?,
        value: (!value.is_none()).then(|| data("value", value)).transpose()?,
        index: index.map(|index| terms("index", index)).transpose()?.unwrap_or_default(),
    })
}
