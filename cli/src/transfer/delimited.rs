//! CSV as people save it. The header is the first row that has the columns which were asked for, and
//! the separator is whichever shows them.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::io::{self, Read};

use csv::{ByteRecord, ReaderBuilder, Terminator};
use ringkv_client::json::Record;

use super::columns::{Columns, find};
use super::source::{Line, NOT_UTF8, ROW_BYTES_MAX, vetted};

const SEPARATORS: [u8; 4] = *b",;\t|";
/// Titles and notes may come first.
const HEADER_ROW_MAX: usize = 50;

struct Header {
    separator: u8,
    /// How many rows come before it.
    row: usize,
    names: Vec<String>,
    /// Those names as JSON.
    quoted: Vec<String>,
    /// Where each of the wanted columns is.
    places: Vec<usize>,
    /// Its names have spaces around them, so those around cells are no data either.
    is_padded: bool,
}

/// Fails once one row has taken too much, as one with an open quote would.
struct Bounded<'a, R> {
    input: R,
    left: &'a Cell<u64>,
    has_ended: bool,
}

impl<R: Read> Read for Bounded<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.input.read(buffer)?;
        self.has_ended = length == 0;
        let left = self.left.get().checked_sub(length as u64);
        self.left.set(left.ok_or_else(|| {
            io::Error::other("it is over 32 MiB; look for a quote that is not closed")
        })?);
        Ok(length)
    }
}

/// Rows end at one byte alone, so that lines can be counted. A `\r` before it is taken off later.
fn reader<R: Read>(input: R, separator: u8, end: u8) -> csv::Reader<R> {
    ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(separator)
        .terminator(Terminator::Any(end))
        .from_reader(input)
}

fn cells(record: &ByteRecord) -> impl Iterator<Item = &[u8]> + Clone {
    let last = record.len().saturating_sub(1);
    record
        .iter()
        .enumerate()
        .map(move |(at, cell)| cell.strip_suffix(b"\r").filter(|_| at == last).unwrap_or(cell))
}

impl Header {
    fn find(sample: &[u8], end: u8, columns: &Columns) -> Result<Self, String> {
        let rows = SEPARATORS.into_iter().flat_map(|separator| {
            let records =
                reader(sample, separator, end).into_byte_records().take(HEADER_ROW_MAX).flatten();
            let texts = |record| {
                Vec::from_iter(
                    cells(&record).map(|cell| String::from_utf8_lossy(cell).into_owned()),
                )
            };
            records.map(texts).enumerate().map(move |(row, names)| (separator, row, names))
        });
        let places = |names: &[String]| {
            Vec::from_iter(columns.names().map(|name| find(name, names.iter().map(String::as_str))))
        };
        let likeness = |(_, row, names): &(u8, usize, Vec<String>)| {
            let found = places(names).iter().flatten().count();
            (found, names.len() > 1, std::cmp::Reverse(*row), names.len())
        };
        let (separator, row, names) = rows.max_by_key(likeness).ok_or("it has no rows")?;
        let place = |(name, place): (&str, Option<usize>)| {
            place.ok_or_else(|| {
                format!(
                    "it has no column {name:?}; its header seems to be {:?}",
                    &names[..names.len().min(30)]
                )
            })
        };
        let places = columns.names().zip(places(&names)).map(place).collect::<Result<_, _>>()?;
        let is_padded = names.iter().any(|name| name.trim() != name);
        let names: Vec<String> = names.iter().map(|name| name.trim().into()).collect();
        let mut seen = BTreeSet::new();
        if let Some(name) = names.iter().find(|name| !name.is_empty() && !seen.insert(*name)) {
            return Err(format!("it has two columns called {name:?}; rename one"));
        } else if names.iter().any(|name| name.contains(char::REPLACEMENT_CHARACTER)) {
            return Err(NOT_UTF8.into());
        }
        let quote = |(at, name): (usize, &String)| match name.is_empty() {
            true => format!("\"column {}\"", at + 1),
            false => serde_json::Value::from(&name[..]).to_string(),
        };
        Ok(Self {
            separator,
            row,
            quoted: names.iter().enumerate().map(quote).collect(),
            names,
            places,
            is_padded,
        })
    }

    /// `None` for an empty row, or the header again.
    fn record(&self, record: &ByteRecord, columns: &Columns) -> Result<Option<Record>, String> {
        let texts = cells(record).map(|cell| {
            str::from_utf8(cell).map(|text| if self.is_padded { text.trim() } else { text })
        });
        let texts = texts.collect::<Result<Vec<_>, _>>().map_err(|_| NOT_UTF8)?;
        if texts.iter().all(|text| text.trim().is_empty()) || texts == self.names {
            return Ok(None);
        }
        let named = self.names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        if texts.len() < named || texts.iter().skip(self.names.len()).any(|text| !text.is_empty()) {
            return Err(format!("it has {} fields and the header has {named}", texts.len()));
        }
        let mut value = Vec::with_capacity(2 * record.as_slice().len() + 16 * texts.len());
        for ((name, quoted), text) in self.names.iter().zip(&self.quoted).zip(&texts) {
            if !name.is_empty() || !text.is_empty() {
                value.push(if value.is_empty() { b'{' } else { b',' });
                value.extend(quoted.bytes().chain([b':']));
                serde_json::to_writer(&mut value, text).expect("text is always JSON");
            }
        }
        value.push(b'}');
        let wanted: Vec<_> = self
            .places
            .iter()
            .map(|&at| texts.get(at).copied().unwrap_or_default().into())
            .collect();
        vetted(columns.record(&wanted, value)?).map(Some)
    }
}

pub(super) fn read(
    sample: &[u8],
    rest: impl Read,
    columns: &Columns,
    mut take: impl FnMut(Line) -> bool,
) -> io::Result<()> {
    let end = [if sample.contains(&b'\n') || !sample.contains(&b'\r') { b'\n' } else { b'\r' }];
    let header = Header::find(sample, end[0], columns).map_err(io::Error::other)?;
    let left = &Cell::new(0);
    let mut rows = reader(
        Bounded { input: sample.chain(rest).chain(&end[..]), left, has_ended: false },
        header.separator,
        end[0],
    );
    let mut record = ByteRecord::new();
    for row in 0.. {
        left.set(ROW_BYTES_MAX);
        let start = rows.position().line();
        if !rows
            .read_byte_record(&mut record)
            .map_err(|error| io::Error::other(format!("the row at line {start}: {error}")))?
        {
            break;
        }
        // The input ends with a line's end, so a row that runs into the end is inside quotes.
        let is_open = rows.get_ref().has_ended;
        let parsed = match is_open {
            true => Err("a quote is not closed, so it runs to the end of the file".into()),
            false if row <= header.row => continue,
            false => header.record(&record, columns),
        };
        let Some(parsed) = parsed.transpose() else { continue };
        let lines_within = record.as_slice().iter().filter(|&&byte| byte == b'\n').count() as u64;
        let number = match end {
            [b'\n'] => rows.position().line() - lines_within - u64::from(!is_open),
            _ => row as u64 + 1,
        };
        let text = || {
            String::from_utf8_lossy(&Vec::from_iter(cells(&record)).join(&header.separator))
                .into_owned()
        };
        if !take(Line { number, record: parsed.map_err(|reason| (reason, text())) }) {
            break;
        }
    }
    Ok(())
}
