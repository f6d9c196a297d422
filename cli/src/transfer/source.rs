//! Reads a file as a stream of rows, each with its line and either its record or its fault.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Cursor, Read};

use encoding_rs::UTF_8;
use encoding_rs_io::DecodeReaderBytesBuilder;
use ringkv_client::json::Record;
use serde_json::value::RawValue;

use super::columns::{Columns, find};
use super::delimited;
use super::line::{Line, NOT_UTF8, ROW_BYTES_MAX, vetted};

const SAMPLE_BYTES: u64 = 1 << 20;
const EXPORT_FIELDS: [&str; 8] =
    ["key", "sort", "value", "siblings", "index", "expiry", "timestamp", "context"];

/// Gives each row to `take`, until that says to stop.
pub(super) fn read(
    input: impl Read,
    columns: &Columns,
    mut take: impl FnMut(Line) -> bool,
) -> io::Result<()> {
    let (mut input, mut sample) = (
        DecodeReaderBytesBuilder::new()
            .encoding(columns.encoding.filter(|it| *it != UTF_8))
            .bom_override(true)
            .utf8_passthru(true)
            .strip_bom(true)
            .build(input),
        Vec::new(),
    );
    input.by_ref().take(SAMPLE_BYTES).read_to_end(&mut sample)?;
    let mut start = sample.iter().filter(|byte| !byte.is_ascii_whitespace());
    let refusal = match (start.next(), start.next()) {
        (None | Some(b'{'), _) => None,
        _ if sample.starts_with(b"PK\x03\x04") || sample.starts_with(b"\xd0\xcf\x11\xe0") => {
            Some("it is a workbook or an archive; save the sheet as CSV")
        }
        (Some(b'['), Some(b'{')) => {
            Some("it is a JSON array; give one object on each line (JSON Lines)")
        }
        _ if columns.key.is_none() => {
            Some("it is not an export; to import CSV, name the key's column with --key")
        }
        _ => return delimited::read(&sample, input, columns, take),
    };
    refusal.map_or(Ok(()), |refusal| Err(io::Error::other(refusal)))?;

    let (mut input, mut line) = (BufReader::new(Cursor::new(sample).chain(input)), Vec::new());
    for number in 1.. {
        line.clear();
        match input.by_ref().take(ROW_BYTES_MAX).read_until(b'\n', &mut line)? as u64 {
            0 => break,
            ROW_BYTES_MAX => return Err(io::Error::other(format!("line {number} is over 32 MiB"))),
            _ if line.trim_ascii().is_empty() => continue,
            _ => {}
        }
        let text = str::from_utf8(line.trim_ascii()).map_err(|_| NOT_UTF8.to_owned());
        let record = text.and_then(|text| vetted(from_json(text, columns)?));
        if !take(Line {
            number,
            record: record
                .map_err(|reason| (reason, String::from_utf8_lossy(line.trim_ascii()).into())),
        }) {
            break;
        }
    }
    Ok(())
}

/// With a key column the line is stored as it is, so that no number is rounded.
fn from_json(text: &str, columns: &Columns) -> Result<Record, String> {
    let not_json =
        |error: serde_json::Error| format!("it is not a JSON object on one line: {error}");
    if columns.key.is_none() {
        let record = Record::parse(serde_json::from_str(text).map_err(not_json)?, &EXPORT_FIELDS);
        return record.map_err(|cause| {
            format!("{cause}; unless the file is an export, name the key's field with --key")
        });
    }
    let object: BTreeMap<Cow<'_, str>, &RawValue> = serde_json::from_str(text).map_err(not_json)?;
    let cell = |name: &str| {
        let raw =
            find(name, object.keys().map(|name| &**name)).and_then(|at| object.values().nth(at));
        match raw.map_or("null", |raw| raw.get()) {
            "null" => Ok(None),
            raw if raw.starts_with(['{', '[']) => Err(format!("{name} must be text or a number")),
            raw => Ok(Some(serde_json::from_str(raw).map_or(Cow::Borrowed(raw), Cow::Owned))),
        }
    };
    let needed = columns.needed();
    let cells = columns.names().enumerate().map(|(at, name)| match cell(name)? {
        None if at < needed => Err(format!("it has no {name}")),
        cell => Ok(cell.unwrap_or_default()),
    });
    columns.record(&cells.collect::<Result<Vec<_>, _>>()?, text.into())
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use ringkv_client::Conflicts::{Counter, Lww, Set, Siblings};
    use ringkv_sim_world::fuzz;

    use super::*;
    use crate::transfer::store::Content;

    const BY_COLUMNS: &str = "import --key id --sort at:time,n:int --index city";

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        columns: Columns,
    }

    /// A file counts as accepted if it has rows, and some kind of table takes each.
    fn fuzz_file(command: &str, valid: &str) {
        let columns = Flags::parse_from(command.split(' ')).columns;
        fuzz(valid.as_bytes(), |file| {
            let (mut last, mut is_sound) = (0, true);
            let result = read(file, &columns, |Line { number, record }| {
                assert!(std::mem::replace(&mut last, number) < number);
                is_sound &= record.is_ok_and(|record| {
                    assert_eq!(record.validate(), Ok(()));
                    let fits = [Lww, Siblings, Counter, Set].map(|it| Content::of(&record, it));
                    fits.iter().any(Result::is_ok)
                });
                true
            });
            result.is_ok() && last > 0 && is_sound
        });
    }

    #[test]
    fn any_csv_is_refused_or_gives_valid_rows_in_order() {
        let rows = [
            "\u{feff}id,at,n,city",
            "a,2026-04-13T09:30:00Z,-7,\"Malmö, \"\"SE\"\"\n\"",
            "b,13.04.2026 09:30,7.0,",
        ];
        fuzz_file(BY_COLUMNS, &rows.join("\r\n"));
    }

    #[test]
    fn any_json_lines_are_refused_or_give_valid_rows_in_order() {
        let line = r#"{"id":"a\u00e9","at":"2026-04-13 09:30","n":7,"city":null,"more":[1]}"#;
        fuzz_file(BY_COLUMNS, &[line, line].join("\n"));
    }

    #[test]
    fn any_export_is_refused_or_gives_valid_rows_in_order() {
        let lines = [
            r#"{"key":"a","sort_base64":"/w==","value":"7","index":{"i":["t",{"base64":"/w=="}]}}"#,
            r#"{"key":"b","siblings":[{"value":"x","expiry":9},{"value":"y"}]}"#,
            r#"{"key":"c","value":"[\"m\",\"n\"]","timestamp":1}"#,
        ];
        fuzz_file("import", &lines.join("\n"));
    }
}
