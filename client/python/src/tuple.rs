//! The client's sort keys, so that both languages build the same bytes.

use std::time::{Duration, UNIX_EPOCH};

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDateTime, PyTzInfo};
use ringkv_client::tuple;

use crate::arguments::{Data, Value, bad_value, data, signed, text, unsigned};
use crate::errors::{InvalidError, wrong_type};

fn epoch(py: Python<'_>) -> PyResult<Bound<'_, PyDateTime>> {
    PyDateTime::new(py, 1970, 1, 1, 0, 0, 0, 0, Some(&PyTzInfo::utc(py)?.to_owned()))
}

/// A sort key made of parts, whose bytes sort as the parts do. Each method gives a longer one.
#[pyclass(frozen, eq, ord, module = "ringkv")]
#[derive(PartialEq, PartialOrd)]
pub(crate) struct Tuple(tuple::Tuple);

impl Tuple {
    pub(crate) fn as_bytes(&self) -> &[u8] {
        self.0.as_ref()
    }
}

#[pymethods]
impl Tuple {
    #[new]
    fn new() -> Self {
        Self(tuple::Tuple::new())
    }

    /// The parts of a sort key, to be taken in the order in which they were added.
    #[staticmethod]
    fn read(sort: &Value<'_>) -> PyResult<Parts> {
        Ok(Parts { sort: data("sort", sort)?, taken: 0, is_descending: false })
    }

    /// Makes the next part sort highest first.
    fn descending(&self) -> Self {
        Self(self.0.clone().descending())
    }

    fn uint(&self, number: &Value<'_>) -> PyResult<Self> {
        Ok(Self(self.0.clone().uint(unsigned("number", number)?)))
    }

    fn int(&self, number: &Value<'_>) -> PyResult<Self> {
        Ok(Self(self.0.clone().int(signed("number", number)?)))
    }

    /// Adds a datetime, which must have a time zone.
    fn time(&self, time: &Value<'_>) -> PyResult<Self> {
        if !time.is_instance_of::<PyDateTime>() {
            return Err(wrong_type("time", "a datetime", time));
        } else if time.call_method0("utcoffset")?.is_none() {
            return Err(bad_value("time", "it has no time zone; give it tzinfo=datetime.UTC"));
        }
        // pyo3's own conversion refuses times before 1970.
        let epoch = epoch(time.py())?;
        Ok(Self(self.0.clone().time(match time.lt(&epoch)? {
            true => UNIX_EPOCH - epoch.sub(time)?.extract::<Duration>()?,
            false => UNIX_EPOCH + time.sub(epoch)?.extract::<Duration>()?,
        })))
    }

    fn text(&self, text: &Value<'_>) -> PyResult<Self> {
        Ok(Self(self.0.clone().text(&self::text("text", text)?)))
    }

    fn bytes(&self, data: &Value<'_>) -> PyResult<Self> {
        Ok(Self(self.0.clone().bytes(&self::data("data", data)?)))
    }

    /// The `to` of a scan over all keys that start with these parts. `None` if no key is higher.
    fn end(&self) -> Option<Vec<u8>> {
        self.0.end()
    }

    fn __bytes__(&self) -> &[u8] {
        self.as_bytes()
    }

    fn __hash__(&self, py: Python<'_>) -> PyResult<isize> {
        PyBytes::new(py, self.as_bytes()).hash()
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        format!("<Tuple {:?}>", PyBytes::new(py, self.as_bytes()))
    }
}

/// Takes a sort key apart. Each method takes what the `Tuple` method of its name added.
#[pyclass(module = "ringkv")]
pub(crate) struct Parts {
    sort: Data,
    taken: usize,
    is_descending: bool,
}

impl Parts {
    fn take<T>(&mut self, kind: &str, take: fn(&mut tuple::Parts<'_>) -> Option<T>) -> PyResult<T> {
        let mut parts = tuple::Tuple::read(&self.sort[self.taken..]);
        if std::mem::take(&mut self.is_descending) {
            parts.descending();
        }
        let part = take(&mut parts).ok_or_else(|| {
            InvalidError::new_err(format!("the sort key has no {kind} at byte {}", self.taken))
        })?;
        self.taken = self.sort.len() - parts.rest().len();
        Ok(part)
    }
}

#[pymethods]
impl Parts {
    fn descending(mut this: PyRefMut<'_, Self>) -> PyRefMut<'_, Self> {
        this.is_descending = true;
        this
    }

    fn uint(&mut self) -> PyResult<u64> {
        self.take("uint", |parts| parts.uint())
    }

    fn int(&mut self) -> PyResult<i64> {
        self.take("int", |parts| parts.int())
    }

    /// In UTC.
    fn time<'py>(&mut self, py: Python<'py>) -> PyResult<Value<'py>> {
        let time = match self.take("time", |parts| parts.time())?.duration_since(UNIX_EPOCH) {
            Ok(after) => epoch(py)?.add(after),
            Err(before) => epoch(py)?.sub(before.duration()),
        };
        time.map_err(|_| bad_value("time", "the part is outside the years that a datetime holds"))
    }

    fn text(&mut self) -> PyResult<String> {
        self.take("text", |parts| parts.text())
    }

    fn bytes(&mut self) -> PyResult<Vec<u8>> {
        self.take("bytes", |parts| parts.bytes())
    }
}
