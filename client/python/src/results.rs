//! What calls return.

use std::time::Duration;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyFrozenSet, PyString};
use ringkv_client::{Entry, TableSpec};

pub(crate) fn byte_strings<'py>(
    py: Python<'py>,
    all: impl IntoIterator<Item: AsRef<[u8]>>,
) -> Vec<Bound<'py, PyBytes>> {
    all.into_iter().map(|one| PyBytes::new(py, one.as_ref())).collect()
}

/// What a get, a scan or a lookup found.
#[pyclass(frozen, module = "ringkv")]
pub(crate) struct Row {
    entry: Entry,
    /// Copied on first use, and only then, since it may be large.
    value: PyOnceLock<Py<PyBytes>>,
}

impl Row {
    pub(crate) fn new(entry: Entry) -> Self {
        Self { entry, value: PyOnceLock::new() }
    }
}

#[pymethods]
impl Row {
    /// The key of its partition.
    #[getter]
    fn key(&self) -> &[u8] {
        self.entry.key()
    }

    /// Its sort key, which is empty for a plain key.
    #[getter]
    fn sort(&self) -> &[u8] {
        self.entry.sort()
    }

    /// For a counter its decimal, and for a set a JSON array. Of several siblings it is just one.
    #[getter]
    fn value(&self, py: Python<'_>) -> &Py<PyBytes> {
        self.value.get_or_init(py, || PyBytes::new(py, &self.entry.value).unbind())
    }

    /// Of the write that stored it, in microseconds since 1970.
    #[getter]
    fn timestamp(&self) -> u64 {
        self.entry.timestamp.0
    }

    /// When it vanishes, in microseconds since 1970, if it has a TTL.
    #[getter]
    fn expires_at(&self) -> Option<u64> {
        self.entry.expires_at().map(|at| at.0)
    }

    /// Pairs of an index's name and a term.
    #[getter]
    fn index<'py>(&self, py: Python<'py>) -> Vec<(Bound<'py, PyString>, &[u8])> {
        let name = |name| PyString::new(py, &String::from_utf8_lossy(name));
        self.entry.index().map(|(bytes, term)| (name(bytes), term)).collect()
    }

    /// The values that were written concurrently. Outside `siblings` tables there is just one.
    #[getter]
    fn siblings<'py>(&self, py: Python<'py>) -> Vec<Bound<'py, PyBytes>> {
        byte_strings(py, self.entry.siblings())
    }

    /// What a write passes to replace exactly what was read. An `lww` row has none.
    #[getter]
    fn context(&self) -> Option<String> {
        self.entry.context().map(|context| context.to_string())
    }

    /// Of a counter.
    #[getter]
    fn count(&self) -> Option<i128> {
        self.entry.count()
    }

    /// Of a set.
    #[getter]
    fn members<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyFrozenSet>>> {
        self.entry.members().map(|all| PyFrozenSet::new(py, byte_strings(py, all))).transpose()
    }

    fn __eq__(&self, other: &Self) -> bool {
        self.entry == other.entry
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        let [key, sort, value] =
            [self.key(), self.sort(), &self.entry.value].map(|bytes| PyBytes::new(py, bytes));
        let timestamp = self.timestamp();
        format!("Row(key={key:?}, sort={sort:?}, value={value:?}, timestamp={timestamp})")
    }
}

/// A write that is done.
#[pyclass(frozen, eq, module = "ringkv")]
#[derive(PartialEq)]
pub(crate) struct Receipt(pub(crate) ringkv_client::Receipt);

#[pymethods]
impl Receipt {
    /// What the row was stored under, in microseconds since 1970.
    #[getter]
    fn timestamp(&self) -> u64 {
        self.0.timestamp.0
    }

    /// A stand-in counted toward `sloppy-quorum`, so reads may not see the write yet.
    #[getter]
    fn sloppy(&self) -> bool {
        self.0.sloppy
    }

    fn __repr__(&self) -> String {
        let sloppy = if self.sloppy() { "True" } else { "False" };
        format!("Receipt(timestamp={}, sloppy={sloppy})", self.timestamp())
    }
}

/// A table's settings, in the forms that `create_table` takes.
#[pyclass(frozen, eq, module = "ringkv")]
#[derive(PartialEq)]
pub(crate) struct Table(pub(crate) TableSpec);

#[pymethods]
impl Table {
    #[getter]
    fn name(&self) -> &str {
        &self.0.name
    }

    #[getter]
    fn conflicts(&self) -> String {
        self.0.conflicts.to_string()
    }

    /// For each datacenter, as in `dc1=3,dc2=2`.
    #[getter]
    fn replicas(&self) -> String {
        self.0.replicas.to_string()
    }

    #[getter]
    fn consistency(&self) -> String {
        self.0.consistency.to_string()
    }

    #[getter]
    fn grace(&self) -> Duration {
        self.0.grace
    }

    fn __repr__(&self) -> String {
        let TableSpec { name, conflicts, replicas, consistency, grace } = &self.0;
        let grace = humantime::format_duration(*grace);
        format!(
            "Table(name='{name}', conflicts='{conflicts}', replicas='{replicas}', \
             consistency='{consistency}', grace='{grace}')"
        )
    }
}
