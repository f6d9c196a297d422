//! `put`, `delete`, `batch`, `incr` and `set`.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::Path;

use ringkv_client::blocking::Client;
use ringkv_client::json::Record;
use ringkv_client::limits::{BATCH_BYTES_MAX, VALUE_BYTES_MAX};
use ringkv_client::{BatchRow, Error, Receipt, Timestamp, WriteOptions};
use serde_json::json;

use crate::arguments::{Batch, Connection, Incr, Members, Put, Row, SetCommand, Write};
use crate::output::{self, Outcome};
use crate::reads::mention_sorted_rows;

impl Row {
    fn options(&self) -> WriteOptions<'_> {
        WriteOptions {
            table: &self.key.table,
            sort: self.sort(),
            level: self.consistency,
            ..Default::default()
        }
    }
}

impl Write {
    fn options(&self) -> WriteOptions<'_> {
        WriteOptions {
            timestamp: self.timestamp.map(Timestamp),
            context: self.context.as_ref(),
            ..self.row.options()
        }
    }
}

pub(crate) fn put(Put { write, value, file, ttl, index }: Put) -> Outcome {
    run_write(&write.row.key.connection, |client| {
        let index = &index.iter().map(name_and_term).collect::<Result<Vec<_>, _>>()?;
        let value = match (value, file) {
            (Some(value), _) => value.into_encoded_bytes(),
            (None, Some(path)) if path != Path::new("-") => File::open(&path)
                .and_then(|file| read_past(file, VALUE_BYTES_MAX))
                .map_err(|error| Error::invalid(format!("cannot read {path:?}: {error}")))?,
            (None, None) if io::stdin().is_terminal() => {
                return Err(Error::invalid(
                    "no value; give it after the key, by --file or in a pipe",
                ));
            }
            (None, _) => read_input(VALUE_BYTES_MAX)?,
        };
        client.put_with(
            write.row.key.bytes(),
            value,
            WriteOptions { ttl, index, ..write.options() },
        )
    })
}

fn name_and_term(flag: &OsString) -> Result<(&str, &[u8]), Error> {
    let mut parts = flag.as_encoded_bytes().splitn(2, |&byte| byte == b'=');
    let name = parts.next().and_then(|name| str::from_utf8(name).ok());
    name.zip(parts.next())
        .ok_or_else(|| Error::invalid(format!("--index is NAME=TERM, not {flag:?}")))
}

/// Stops one byte past the limit, which is enough to refuse it.
fn read_past(source: impl Read, limit: usize) -> io::Result<Vec<u8>> {
    let mut value = Vec::new();
    source.take(limit as u64 + 1).read_to_end(&mut value)?;
    Ok(value)
}

fn read_input(limit: usize) -> Result<Vec<u8>, Error> {
    read_past(io::stdin(), limit)
        .map_err(|error| Error::invalid(format!("cannot read standard input: {error}")))
}

pub(crate) fn delete(write: Write) -> Outcome {
    run_write(&write.row.key.connection, |client| {
        let deleted = client.delete_with(write.row.key.bytes(), write.options());
        deleted.inspect(|_| mention_sorted_rows(client, &write.row))
    })
}

pub(crate) fn batch(Batch { key, ttl, place }: Batch) -> Outcome {
    run_write(&place.connection, |client| {
        let input =
            Some(read_input(BATCH_BYTES_MAX)?).filter(|input| input.len() <= BATCH_BYTES_MAX);
        let (input, mut records) = (
            input.ok_or_else(|| Error::invalid("a batch is at most 16 MiB; split it"))?,
            Vec::new(),
        );
        for (number, value) in (1..).zip(serde_json::Deserializer::from_slice(&input).into_iter()) {
            let record = value
                .map_err(|error| error.to_string())
                .and_then(|value| Record::parse(value, Record::BATCH_FIELDS));
            records.push(record.map_err(|cause| Error::invalid(format!("row {number}: {cause}")))?);
        }
        let terms: Vec<_> = records.iter().map(terms_of).collect();
        let rows = records.iter().zip(&terms).map(|(record, index)| BatchRow {
            sort: &record.sort,
            value: record.values.first().map(|value| &value.0[..]),
            index,
        });
        let options = WriteOptions {
            table: &place.table,
            level: place.consistency,
            ttl,
            ..Default::default()
        };
        client.batch(key.as_encoded_bytes(), &Vec::from_iter(rows), options)
    })
}

pub(crate) fn terms_of(record: &Record) -> Vec<(&str, &[u8])> {
    record.terms.iter().map(|(name, term)| (&name[..], &term[..])).collect()
}

pub(crate) fn increment(Incr { row, delta }: Incr) -> Outcome {
    run_write(&row.key.connection, |client| client.increment(row.key.bytes(), delta, row.options()))
}

pub(crate) fn set(command: SetCommand) -> Outcome {
    let (SetCommand::Add(Members { row, members }) | SetCommand::Remove(Members { row, members })) =
        &command;
    let members: Vec<_> = members.iter().map(|member| member.as_encoded_bytes()).collect();
    run_write(&row.key.connection, |client| match command {
        SetCommand::Add(_) => client.add_members(row.key.bytes(), &members, row.options()),
        SetCommand::Remove(_) => client.remove_members(row.key.bytes(), &members, row.options()),
    })
}

fn run_write(
    connection: &Connection,
    write: impl FnOnce(&Client) -> Result<Receipt, Error>,
) -> Outcome {
    let result = connection.client().and_then(|client| write(&client));
    let is_sloppy = result.as_ref().is_ok_and(|done| done.sloppy);
    if connection.json {
        let mut receipt = output::outcome_json(&result);
        receipt["timestamp"] = json!(result.as_ref().ok().map(|done| done.timestamp));
        receipt["sloppy"] = is_sloppy.into();
        output::print_receipt(receipt);
    } else if is_sloppy {
        output::note(
            "a stand-in holds this write, so reads may not see it until its replicas are back",
        );
    }
    Ok(result.map(drop)?)
}
