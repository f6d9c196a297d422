//! One call: its checked arguments, what it asks of the core, and what it makes of the answers.

use std::sync::Arc;
use std::time::Duration;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use ringkv_client::core::{Output, Request as Part};
use ringkv_client::{Change, Cursor, Entry, Error, NodeId, Page, PageOptions, Rows};

use crate::arguments::{BatchRow, Data, Value, bad_value, batch_row, data, each, signed, text};
use crate::errors::exception;
use crate::options::{Keywords, Options, allowed};
use crate::results::{Receipt, Row, Table, byte_strings};

const PAGE_ROWS: u64 = 1000;

enum Operation {
    Get(Data),
    GetMany(Vec<Data>),
    /// The read of a merge.
    Siblings(Data),
    Put(Data, Data),
    Delete(Data),
    Batch(Data, Vec<BatchRow>),
    Update(Data, Change),
    Scan(Data),
    Lookup(PyBackedStr, Data),
    Locate(Data),
    Tables,
    CreateTable(PyBackedStr),
    DropTable(PyBackedStr),
}

/// What a driver runs. Its result may be another request, which is then run in its place.
#[pyclass(frozen, generic, module = "ringkv._native")]
pub(crate) struct Request {
    call: Arc<(Operation, Options)>,
    /// The node that the `replica` option names, once the cluster has been asked.
    replica: Option<NodeId>,
    cursor: Option<Cursor>,
    rows_left: u64,
}

#[pymethods]
impl Request {
    #[staticmethod]
    fn get(key: &Value<'_>, options: &Keywords<'_>) -> PyResult<Self> {
        Self::new(Operation::Get(data("key", key)?), allowed::GET, options)
    }

    #[staticmethod]
    fn get_many(keys: &Value<'_>, options: &Keywords<'_>) -> PyResult<Self> {
        let keys = each("keys", keys, |key| data("a key", key))?;
        Self::new(Operation::GetMany(keys), allowed::GET, options)
    }

    #[staticmethod]
    fn siblings(key: &Value<'_>, options: &Keywords<'_>) -> PyResult<Self> {
        Self::new(Operation::Siblings(data("key", key)?), allowed::MERGE, options)
    }

    #[staticmethod]
    fn put(key: &Value<'_>, value: &Value<'_>, options: &Keywords<'_>) -> PyResult<Self> {
        Self::new(Operation::Put(data("key", key)?, data("value", value)?), allowed::PUT, options)
    }

    #[staticmethod]
    fn delete(key: &Value<'_>, options: &Keywords<'_>) -> PyResult<Self> {
        Self::new(Operation::Delete(data("key", key)?), allowed::DELETE, options)
    }

    #[staticmethod]
    fn batch(key: &Value<'_>, rows: &Value<'_>, options: &Keywords<'_>) -> PyResult<Self> {
        let batch = Operation::Batch(data("key", key)?, each("rows", rows, batch_row)?);
        Self::new(batch, allowed::BATCH, options)
    }

    #[staticmethod]
    fn incr(key: &Value<'_>, delta: &Value<'_>, options: &Keywords<'_>) -> PyResult<Self> {
        let change = Change::Increment(signed("delta", delta)?);
        Self::new(Operation::Update(data("key", key)?, change), allowed::INCR, options)
    }

    #[staticmethod]
    fn change_set(
        key: &Value<'_>,
        add: &Value<'_>,
        remove: &Value<'_>,
        options: &Keywords<'_>,
    ) -> PyResult<Self> {
        let members = |all| each("members", all, |one| Ok(data("a member", one)?.to_vec()));
        let change = Change::Members { add: members(add)?, remove: members(remove)? };
        Self::new(Operation::Update(data("key", key)?, change), allowed::SET, options)
    }

    #[staticmethod]
    fn scan(key: &Value<'_>, options: &Keywords<'_>) -> PyResult<Self> {
        Self::new(Operation::Scan(data("key", key)?), allowed::SCAN, options)
    }

    #[staticmethod]
    fn lookup(name: &Value<'_>, term: &Value<'_>, options: &Keywords<'_>) -> PyResult<Self> {
        let lookup = Operation::Lookup(text("name", name)?, data("term", term)?);
        Self::new(lookup, allowed::LOOKUP, options)
    }

    #[staticmethod]
    fn locate(key: &Value<'_>, options: &Keywords<'_>) -> PyResult<Self> {
        Self::new(Operation::Locate(data("key", key)?), allowed::LOCATE, options)
    }

    #[staticmethod]
    fn tables(options: &Keywords<'_>) -> PyResult<Self> {
        Self::new(Operation::Tables, &[], options)
    }

    #[staticmethod]
    fn create_table(name: &Value<'_>, options: &Keywords<'_>) -> PyResult<Self> {
        Self::new(Operation::CreateTable(text("name", name)?), allowed::CREATE_TABLE, options)
    }

    #[staticmethod]
    fn drop_table(name: &Value<'_>, options: &Keywords<'_>) -> PyResult<Self> {
        Self::new(Operation::DropTable(text("name", name)?), &[], options)
    }
}

impl Request {
    fn new(operation: Operation, allowed: &[&str], options: &Keywords<'_>) -> PyResult<Self> {
        let options = Options::parse(allowed, options)?;
        let rows_left = options.limit.unwrap_or(u64::MAX);
        Ok(Self { call: Arc::new((operation, options)), replica: None, cursor: None, rows_left })
    }

    pub(crate) fn timeout(&self) -> Option<Duration> {
        self.call.1.timeout
    }

    fn unresolved_replica(&self) -> Option<&str> {
        self.call.1.replica.as_deref().filter(|_| self.replica.is_none())
    }

    /// Lends the core's requests, which may run side by side.
    pub(crate) fn with_parts<R>(&self, run: impl FnOnce(&[Part<'_>]) -> R) -> R {
        self.with_parts_from(0, usize::MAX, run)
    }

    /// Likewise at most `count` of them. Only `get_many` has more than one.
    pub(crate) fn with_parts_from<R>(
        &self,
        first: usize,
        count: usize,
        run: impl FnOnce(&[Part<'_>]) -> R,
    ) -> R {
        let (operation, options) = &*self.call;
        let get = |key| Part::Get { key, options: options.of_get(self.replica) };
        let page = |rows| Part::Page { rows, options: self.page_options() };
        match operation {
            _ if self.unresolved_replica().is_some() => run(&[Part::Describe]),
            Operation::Get(key) | Operation::Siblings(key) => run(&[get(key)]),
            Operation::GetMany(keys) => {
                run(&Vec::from_iter(keys[first..].iter().take(count).map(|key| get(key))))
            }
            Operation::Put(key, value) => {
                options.of_write(|options| run(&[Part::Put { key, value, options }]))
            }
            Operation::Delete(key) => {
                options.of_write(|options| run(&[Part::Delete { key, options }]))
            }
            Operation::Update(key, change) => {
                options.of_write(|options| run(&[Part::Update { key, change, options }]))
            }
            Operation::Batch(key, rows) => {
                let terms = Vec::from_iter(rows.iter().map(|row| row.index.borrowed()));
                let rows = &Vec::from_iter(rows.iter().zip(&terms).map(|(row, index)| {
                    ringkv_client::BatchRow { sort: &row.sort, value: row.value.as_deref(), index }
                }));
                options.of_write(|options| run(&[Part::Batch { key, rows, options }]))
            }
            Operation::Scan(key) => run(&[page(Rows::Partition { key, range: options.range() })]),
            Operation::Lookup(name, term) => run(&[page(Rows::Term { name, term })]),
            Operation::Locate(key) => run(&[Part::Locate { key, table: options.table() }]),
            Operation::Tables => run(&[Part::Describe]),
            Operation::CreateTable(name) => run(&[Part::CreateTable(&options.table_spec(name))]),
            Operation::DropTable(name) => run(&[Part::DropTable(name)]),
        }
    }

    pub(crate) fn part_count(&self) -> usize {
        match &self.call.0 {
            Operation::GetMany(keys) if self.unresolved_replica().is_none() => keys.len(),
            _ => 1,
        }
    }

    fn page_options(&self) -> PageOptions<'_> {
        // A node takes no limit of zero. The one row that comes then is left out of the result.
        let (options, limit) = (&self.call.1, self.rows_left.clamp(1, PAGE_ROWS) as u32);
        let cursor = self.cursor.as_ref();
        PageOptions { table: options.table(), level: options.level, limit, cursor }
    }

    /// The call's result, from those of its parts in their order.
    pub(crate) fn conclude(
        &self,
        py: Python<'_>,
        results: Vec<Result<Output, Error>>,
    ) -> PyResult<Py<PyAny>> {
        let mut outputs = results.into_iter().map(|result| result.map_err(exception));
        let row = |output: Output| output.into_entry().map(Row::new);
        if let (Operation::GetMany(_), None) = (&self.call.0, self.unresolved_replica()) {
            let rows = outputs.map(|output| output.map(row)).collect::<PyResult<Vec<_>>>()?;
            return rows.into_py_any(py);
        }
        match (&self.call.0, outputs.next().expect("there is one part")?) {
            (_, Output::Cluster(cluster)) if let Some(name) = self.unresolved_replica() => {
                let member = cluster.member_named(name).map_err(|it| bad_value("replica", it))?;
                Self { replica: Some(member.id), ..self.again() }.into_py_any(py)
            }
            (_, Output::Cluster(cluster)) => {
                let tables = cluster.tables.iter().map(|table| Table(table.spec.clone()));
                Vec::from_iter(tables).into_py_any(py)
            }
            (Operation::Get(_), output) => row(output).into_py_any(py),
            (Operation::Siblings(_), output) => {
                let (siblings, context) =
                    Entry::to_merge(output.into_entry().as_ref()).map_err(exception)?;
                (byte_strings(py, siblings), context.map(|it| it.to_string())).into_py_any(py)
            }
            (_, Output::Written(receipt)) => Receipt(receipt).into_py_any(py),
            (_, Output::Page(page)) => self.turn_page(page).into_py_any(py),
            (_, Output::Replicas(members)) => {
                let addresses = members.iter().map(|member| member.address.to_string());
                Vec::from_iter(addresses).into_py_any(py)
            }
            (_, Output::Done) => Ok(py.None()),
            (_, other) => unreachable!("{other:?} is the output of another request"),
        }
    }

    /// The rows, and the request for the next page if there may be one.
    fn turn_page(&self, Page { entries, cursor }: Page) -> (Vec<Row>, Option<Self>) {
        let wanted = usize::try_from(self.rows_left).unwrap_or(usize::MAX);
        let rows = Vec::from_iter(entries.into_iter().take(wanted).map(Row::new));
        let rows_left = self.rows_left - rows.len() as u64;
        let goes_on = cursor.is_some() && rows_left > 0;
        (rows, goes_on.then(|| Self { cursor, rows_left, ..self.again() }))
    }

    fn again(&self) -> Self {
        Self { call: self.call.clone(), cursor: None, ..*self }
    }
}
