//! Results go to standard output, and everything else to standard error.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use comfy_table::{Table, presets};
use ringkv_client::{Cluster, Error, ErrorKind, TableId, printable};
use serde_json::{Value, json};

/// Why a command does not exit with 0.
#[derive(Debug)]
pub(crate) enum Failure {
    NotFound,
    Error(Error),
}

pub(crate) type Outcome = Result<(), Failure>;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

impl Failure {
    pub(crate) fn report(self) -> ExitCode {
        let Self::Error(error) = self else {
            note("not found");
            return ExitCode::from(1);
        };
        let (name, status) = name_and_status(error.kind());
        note(format_args!("{name}: {error}"));
        ExitCode::from(status)
    }
}

fn name_and_status(kind: ErrorKind) -> (&'static str, u8) {
    match kind {
        ErrorKind::Invalid => ("invalid", 2),
        ErrorKind::Refused => ("refused", 3),
        ErrorKind::Unknown => ("unknown", 4),
        ErrorKind::Superseded => ("superseded", 5),
    }
}

/// One line for people. If even standard error is closed, there is nobody to tell.
pub(crate) fn note(text: impl Display) {
    _ = writeln!(io::stderr(), "{text}");
}

/// A reader that has gone, such as `head`, took all that it wanted.
pub(crate) fn print_bytes(bytes: &[u8]) -> Outcome {
    print_more(bytes).map(drop)
}

/// Says whether the reader is still there.
pub(crate) fn print_more(bytes: &[u8]) -> Result<bool, Failure> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            let message = format!("cannot write to standard output: {error}");
            Err(Error::new(ErrorKind::Refused, message).into())
        }
        written => Ok(written.is_ok()),
    }
}

pub(crate) fn print_line(text: impl Display) -> Outcome {
    print_bytes(format!("{text}\n").as_bytes())
}

/// Reports on a change. The exit status must tell the change's outcome, whatever becomes of this.
pub(crate) fn print_receipt(text: impl Display) {
    if let Err(Failure::Error(error)) = print_line(text) {
        note(format_args!("warning: {error}"));
    }
}

pub(crate) fn outcome_json<T>(result: &Result<T, Error>) -> Value {
    match result {
        Ok(_) => json!({ "outcome": "done" }),
        Err(error) => {
            json!({ "outcome": name_and_status(error.kind()).0, "message": error.to_string() })
        }
    }
}

/// Adds the fields of one JSON object to another.
pub(crate) fn extend(object: &mut Value, fields: Value) {
    if let (Value::Object(object), Value::Object(fields)) = (object, fields) {
        object.extend(fields);
    }
}

/// Aligned columns with no borders, so that `grep` and `awk` work on them.
pub(crate) fn columns<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    table.add_rows(rows.map(|row| row.map(|cell| printable(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

pub(crate) fn report_change(is_json: bool, result: Result<(), Error>, done: String) -> Outcome {
    if is_json {
        print_receipt(outcome_json(&result));
    } else if result.is_ok() {
        print_receipt(done);
    }
    Ok(result?)
}

pub(crate) fn table_name(cluster: &Cluster, id: TableId) -> &str {
    cluster.table(id).map_or("(dropped)", |table| &table.spec.name)
}

pub(crate) fn millis(time: Duration) -> f64 {
    time.as_micros() as f64 / 1000.0
}

/// A column for each of the objects' fields, in their order.
pub(crate) fn table_of<const N: usize>(header: [&str; N], objects: &[Value]) -> String {
    fn cell(value: &Value) -> String {
        match value {
            Value::Null => "-".into(),
            Value::String(text) => text.clone(),
            Value::Array(items) => Vec::from_iter(items.iter().map(cell)).join(", "),
            other => other.to_string(),
        }
    }
    let row = |object: &Value| {
        let mut values = object.as_object().into_iter().flat_map(|fields| fields.values());
        std::array::from_fn(|_| values.next().map(cell).unwrap_or_default())
    };
    columns(header, objects.iter().map(row))
}
