//! The keyword arguments of all operations.

use std::time::Duration;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::types::PyDict;
use ringkv_client::{
    Conflicts, Context, DEFAULT_TABLE, GetOptions, Level, NodeId, Range, Replication, TableSpec,
    Timestamp, WriteOptions,
};

use crate::arguments::{
    Data, Terms, Value, bad_value, data, duration, flag, parsed, parsed_or_count, terms, text,
    unsigned,
};

pub(crate) type Keywords<'py> = Bound<'py, PyDict>;

/// What each operation takes, besides `timeout`.
pub(crate) mod allowed {
    type Names = &'static [&'static str];

    pub(crate) const GET: Names = &["table", "sort", "consistency", "replica", "min_timestamp"];
    pub(crate) const PUT: Names =
        &["table", "sort", "consistency", "ttl", "index", "context", "timestamp"];
    pub(crate) const DELETE: Names = &["table", "sort", "consistency", "context", "timestamp"];
    pub(crate) const MERGE: Names = &["table", "sort", "consistency", "ttl"];
    pub(crate) const BATCH: Names = &["table", "consistency", "ttl"];
    pub(crate) const INCR: Names = &["table", "sort", "consistency"];
    pub(crate) const SET: Names = &["table", "sort", "consistency", "context"];
    pub(crate) const SCAN: Names = &["table", "consistency", "limit", "from_", "to", "reverse"];
    pub(crate) const LOOKUP: Names = &["table", "consistency", "limit"];
    pub(crate) const LOCATE: Names = &["table"];
    pub(crate) const CREATE_TABLE: Names = &["conflicts", "replicas", "consistency", "grace"];
}

#[derive(Default)]
pub(crate) struct Options {
    pub(crate) timeout: Option<Duration>,
    pub(crate) level: Option<Level>,
    pub(crate) replica: Option<PyBackedStr>,
    pub(crate) limit: Option<u64>,
    table: Option<PyBackedStr>,
    sort: Option<Data>,
    min_timestamp: Option<Timestamp>,
    ttl: Option<Duration>,
    index: Terms,
    context: Option<Context>,
    timestamp: Option<Timestamp>,
    from: Option<Data>,
    to: Option<Data>,
    reverse: bool,
    conflicts: Conflicts,
    replicas: Option<Replication>,
    grace: Option<Duration>,
}

impl Options {
    /// `None` for any option is the same as leaving it out.
    pub(crate) fn parse(allowed: &[&str], keywords: &Keywords<'_>) -> PyResult<Self> {
        let mut options = Self::default();
        for (name, value) in keywords {
            let name = &*text("a keyword", &name)?;
            if name != "timeout" && !allowed.contains(&name) {
                let names = [allowed, &["timeout"]].concat().join(", ");
                let message = format!("unexpected keyword argument '{name}'; this takes {names}");
                return Err(PyTypeError::new_err(message));
            }
            if !value.is_none() {
                options.set(name, &value)?;
            }
        }
        if options.replica.is_some() && options.level.is_some() {
            return Err(bad_value("replica", "it reads one copy, so it takes no consistency"));
        }
        Ok(options)
    }

    fn set(&mut self, name: &str, value: &Value<'_>) -> PyResult<()> {
        match name {
            "timeout" => self.timeout = Some(duration(name, value)?),
            "consistency" => self.level = Some(parsed_or_count(name, value)?),
            "replica" => self.replica = Some(text(name, value)?),
            "limit" => self.limit = Some(unsigned(name, value)?),
            "table" => self.table = Some(text(name, value)?),
            "sort" => self.sort = Some(data(name, value)?),
            "min_timestamp" => self.min_timestamp = Some(Timestamp(unsigned(name, value)?)),
            "ttl" => self.ttl = Some(duration(name, value)?),
            "index" => self.index = terms(name, value)?,
            "context" => self.context = Some(parsed(name, value)?),
            "timestamp" => self.timestamp = Some(Timestamp(unsigned(name, value)?)),
            "from_" => self.from = Some(data(name, value)?),
            "to" => self.to = Some(data(name, value)?),
            "reverse" => self.reverse = flag(name, value)?,
            "conflicts" => self.conflicts = conflicts(name, value)?,
            "replicas" => self.replicas = Some(parsed_or_count(name, value)?),
            "grace" => self.grace = Some(duration(name, value)?),
            _ => unreachable!("{name} is allowed but has no field"),
        }
        Ok(())
    }

    pub(crate) fn table(&self) -> &str {
        self.table.as_deref().unwrap_or(DEFAULT_TABLE)
    }

    fn sort(&self) -> &[u8] {
        self.sort.as_deref().unwrap_or_default()
    }

    pub(crate) fn of_get(&self, replica: Option<NodeId>) -> GetOptions<'_> {
        let Self { level, min_timestamp, .. } = *self;
        GetOptions { table: self.table(), sort: self.sort(), level, replica, min_timestamp }
    }

    pub(crate) fn of_write<R>(&self, write: impl FnOnce(WriteOptions<'_>) -> R) -> R {
        write(WriteOptions {
            table: self.table(),
            sort: self.sort(),
            level: self.level,
            timestamp: self.timestamp,
            ttl: self.ttl,
            expires_at: None,
            index: &self.index.borrowed(),
            context: self.context.as_ref(),
        })
    }

    pub(crate) fn range(&self) -> Range<'_> {
        let from = self.from.as_deref().unwrap_or_default();
        Range { from, to: self.to.as_deref(), reverse: self.reverse }
    }

    pub(crate) fn table_spec(&self, name: &str) -> TableSpec {
        let default = TableSpec::new(name);
        TableSpec {
            conflicts: self.conflicts,
            replicas: self.replicas.clone().unwrap_or(default.replicas),
            consistency: self.level.unwrap_or(default.consistency),
            grace: self.grace.unwrap_or(default.grace),
            name: default.name,
        }
    }
}

fn conflicts(name: &str, value: &Value<'_>) -> PyResult<Conflicts> {
    let rules = [Conflicts::Lww, Conflicts::Siblings, Conflicts::Counter, Conflicts::Set];
    let given = text(name, value)?;
    rules.into_iter().find(|rule| rule.to_string() == *given).ok_or_else(|| {
        bad_value(name, format_args!("use one of {}", rules.map(|it| it.to_string()).join(", ")))
    })
}
