//! CSV as people save it. The header is the first row that has the columns which were asked for, and
//! the separator is whichever shows them.

use std::collections::BTreeSet;
use std::io::{self, Read};

use csv::{ByteRecord, ReaderBuilder, Terminator};
use ringkv_client::json::Record;

use super::columns::{Columns, find};
use super::line::{Line, NOT_UTF8, ROW_BYTES_MAX, vetted};
use crate::output::note;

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

/// Keeps the text of the row that is being read, and fails if that grows too long.
struct Recorder<R> {
    input: R,
    kept: Vec<u8>,
    /// Offsets in the file: of `kept`, and of the row.
    kept_from: u64,
    row_from: u64,
}

impl<R> Recorder<R> {
    fn row(&self, until: u64) -> &[u8] {
        &self.kept[(self.row_from - self.kept_from) as usize..(until - self.kept_from) as usize]
    }
}

impl<R: Read> Read for Recorder<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.kept.drain(..(self.row_from - self.kept_from) as usize);
        self.kept_from = self.row_from;
        if self.kept.len() as u64 > ROW_BYTES_MAX {
            return Err(io::Error::other("it is over 32 MiB; look for a quote that is not closed"));
        }
        let length = self.input.read(buffer)?;
        self.kept.extend(&buffer[..length]);
        Ok(length)
    }
}

/// The `csv` crate accepts any quoting, so a stray quote would make one cell of many rows.
fn check_quotes(mut row: &[u8], separator: u8) -> Result<(), &'static str> {
    let find = |bytes: &[u8], wanted| bytes.iter().position(|&byte| byte == wanted);
    loop {
        while let Some(inside) = row.strip_prefix(b"\"") {
            let end = find(inside, b'"')
                .ok_or("a quote is not closed, so it runs to the end of the file")?;
            row = &inside[end + 1..];
            let tail = &row[..row
                .iter()
                .position(|&byte| byte == separator || byte == b'"')
                .unwrap_or(row.len())];
            if !tail.trim_ascii().is_empty() {
                return Err(
                    "text follows a closing quote; double each quote that is inside a cell",
                );
            }
        }
        let Some(end) = find(row, separator) else { return Ok(()) };
        row = &row[end + 1..];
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
            // With none found, the fullest row is the best to show.
            let filled = names.iter().filter(|name| found == 0 && !name.is_empty()).count();
            (found, filled, names.len() > 1, std::cmp::Reverse(*row), names.len())
        };
        let (separator, row, names) = rows.max_by_key(likeness).ok_or("it has no rows")?;
        let place = |(name, place): (&str, Option<usize>)| {
            place.ok_or_else(|| {
                let hint =
                    if name.contains(':') { ", and the types are :time and :int" } else { "" };
                format!(
                    "it has no column {name:?}; its header seems to be {:?}{hint}",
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
        if self.is_padded
            && cells(record)
                .any(|cell| cell.starts_with(b" ") && cell.trim_ascii().starts_with(b"\""))
        {
            return Err("a quote follows a space; remove the spaces after the separators".into());
        }
        let named = self.names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        if texts.len() < named || texts.iter().skip(self.names.len()).any(|text| !text.is_empty()) {
            return Err(format!("it has {} fields and the header has {named}", texts.len()));
        }
        let mut value = Vec::with_capacity(2 * record.as_slice().len() + 16 * texts.len());
        for ((name, quoted), text) in self.names.iter().zip(&self.quoted).zip(&texts) {
            if !name.is_empty() || !text.is_empty() {
                value.push(if value.is_empty() { b'{' } else { b',' });
                value.extend(quoted.bytes().chain(*b":"));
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
    let input = sample.chain(rest).chain(&end[..]);
    let recorder = Recorder { input, kept: Vec::new(), kept_from: 0, row_from: 0 };
    let (mut rows, mut record) = (reader(recorder, header.separator, end[0]), ByteRecord::new());
    for row in 0.. {
        let start = rows.position().clone();
        rows.get_mut().row_from = start.byte();
        let read = rows.read_byte_record(&mut record);
        if !read.map_err(|error| {
            io::Error::other(format!("the row at line {}: {error}", start.line()))
        })? {
            break;
        }
        let text = rows.get_ref().row(rows.position().byte());
        let empty_lines = text.iter().take_while(|&&byte| byte == end[0]).count();
        let text = &text[empty_lines..];
        let number = if end == *b"\n" { start.line() + empty_lines as u64 } else { row as u64 + 1 };
        if row <= header.row {
            if row == header.row && number > 1 {
                note(format_args!(
                    "the header is at line {number}, and what is above it is skipped"
                ));
            }
            continue;
        }
        let quotes =
            if text.contains(&b'"') { check_quotes(text, header.separator) } else { Ok(()) };
        let parsed = quotes.map_err(String::from).and_then(|()| header.record(&record, columns));
        let Some(parsed) = parsed.transpose() else { continue };
        let text = || String::from_utf8_lossy(text.trim_ascii_end()).into_owned();
        if !take(Line { number, record: parsed.map_err(|reason| (reason, text())) }) {
            break;
        }
    }
    Ok(())
}
