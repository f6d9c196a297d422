//! `put`, `get`, `delete` and `locate`.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::net::ToSocketAddrs;
use std::path::Path;

use ringkv_client::blocking::Client;
use ringkv_client::limits::VALUE_BYTES_MAX;
use ringkv_client::{Error, GetOptions, NodeId, Receipt, Timestamp, WriteOptions};
use serde_json::json;

use crate::arguments::{Get, Key, Put, Write};
use crate::output::{self, Failure, Outcome, invalid, print_bytes, print_line};

pub(crate) fn put(Put { write, value, file }: Put) -> Outcome {
    run_write(&write, |client, key, options| {
        let value = match (value, file) {
            (Some(value), _) => value.into_encoded_bytes(),
            (None, Some(path)) if path != Path::new("-") => File::open(&path)
                .and_then(read_value)
                .map_err(|error| invalid(format!("cannot read {path:?}: {error}")))?,
            (None, None) if io::stdin().is_terminal() => {
                return Err(invalid("no value; give it after the key, by --file or in a pipe"));
            }
            (None, _) => read_value(io::stdin())
                .map_err(|error| invalid(format!("cannot read standard input: {error}")))?,
        };
        client.put_with(key, value, options)
    })
}

/// Stops one byte past the limit, which is enough for the client to refuse the value.
fn read_value(source: impl Read) -> io::Result<Vec<u8>> {
    let mut value = Vec::new();
    source.take(VALUE_BYTES_MAX as u64 + 1).read_to_end(&mut value)?;
    Ok(value)
}

pub(crate) fn delete(write: Write) -> Outcome {
    run_write(&write, |client, key, options| client.delete_with(key, options))
}

fn run_write(
    Write { row, timestamp }: &Write,
    write: impl FnOnce(&Client, &[u8], WriteOptions<'_>) -> Result<Receipt, Error>,
) -> Outcome {
    let options = WriteOptions {
        table: &row.key.table,
        sort: row.sort(),
        level: row.consistency,
        timestamp: timestamp.map(Timestamp),
    };
    let connection = &row.key.connection;
    let result = connection.client().and_then(|client| write(&client, row.key.bytes(), options));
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

pub(crate) fn get(Get { row, replica, min_timestamp }: Get) -> Outcome {
    let client = row.key.connection.client()?;
    let options = GetOptions {
        table: &row.key.table,
        sort: row.sort(),
        level: row.consistency,
        replica: replica.map(|name| node_named(&client, &name)).transpose()?,
        min_timestamp: min_timestamp.map(Timestamp),
    };
    let entry = client.get_with(row.key.bytes(), options)?.ok_or(Failure::NotFound)?;
    if row.key.connection.json {
        let mut object = json!({});
        output::set_bytes(&mut object, "key", row.key.bytes());
        output::set_bytes(&mut object, "sort", row.sort());
        output::set_bytes(&mut object, "value", &entry.value);
        object["timestamp"] = entry.timestamp.0.into();
        return print_line(object);
    }
    print_bytes(&entry.value)?;
    // Keeps the shell's prompt off the value. Pipes and files get the exact bytes.
    if io::stdout().is_terminal() && !entry.value.ends_with(b"\n") {
        print_line("")?;
    }
    Ok(())
}

/// By id, by address, or by a host name for that address.
fn node_named(client: &Client, name: &str) -> Result<NodeId, Error> {
    let cluster = client.cluster()?;
    let by_host = |message| {
        let mut addresses = name.to_socket_addrs().into_iter().flatten();
        let member = addresses.find_map(|at| cluster.members.iter().find(|m| m.address == at));
        member.ok_or_else(|| invalid(message))
    };
    Ok(cluster.member_named(name).or_else(by_host)?.id)
}

pub(crate) fn locate(key: Key) -> Outcome {
    let replicas = key.connection.client()?.locate(&key.table, key.bytes())?;
    let addresses: Vec<_> = replicas.iter().map(|member| member.address.to_string()).collect();
    match key.connection.json {
        true => print_line(json!({ "replicas": addresses })),
        false => print_line(addresses.join("\n")),
    }
}
