//! `get`, `mget`, `scan`, `lookup` and `locate`.

use std::io::{self, IsTerminal};
use std::net::ToSocketAddrs;

use ringkv_client::blocking::Client;
use ringkv_client::{
    Entry, Error, GetOptions, Level, NodeId, PageOptions, Range, Rows, Timestamp, printable,
};
use serde_json::json;

use crate::arguments::{Get, Key, Listing, Lookup, Mget, Row, Scan};
use crate::output::{Failure, Outcome, note, print_bytes, print_line, print_more};

const PAGE_ROWS: u64 = 2000;

pub(crate) fn get(Get { row, replica, min_timestamp }: Get) -> Outcome {
    let client = row.key.connection.client()?;
    let options = GetOptions {
        table: &row.key.table,
        sort: row.sort(),
        level: row.consistency,
        replica: replica.map(|name| node_named(&client, &name)).transpose()?,
        min_timestamp: min_timestamp.map(Timestamp),
    };
    let Some(entry) = client.get_with(row.key.bytes(), options)? else {
        mention_sorted_rows(&client, &row);
        return Err(Failure::NotFound);
    };
    let siblings = entry.siblings().len();
    if siblings > 1 && !row.key.connection.json {
        note(format_args!("the row has {siblings} siblings; put their merge with this --context"));
    }
    if row.key.connection.json || siblings > 1 {
        return print_line(entry.to_json());
    }
    print_bytes(&entry.value)?;
    // Keeps the shell's prompt off the value. Pipes and files get the exact bytes.
    if io::stdout().is_terminal() && !entry.value.ends_with(b"\n") {
        print_line("")?;
    }
    Ok(())
}

/// A key alone names the row with an empty sort key, and is easily taken to name them all.
pub(crate) fn mention_sorted_rows(client: &Client, row: &Row) {
    if !row.sort().is_empty() || row.key.connection.json {
        return;
    }
    let range = Range { from: b"\0", ..Default::default() };
    let options =
        PageOptions { table: &row.key.table, level: Some(Level::One), limit: 1, cursor: None };
    let page = client.page(Rows::Partition { key: row.key.bytes(), range }, options);
    if page.is_ok_and(|page| !page.entries.is_empty()) {
        note(format_args!(
            "the key has rows with sort keys; list them with `scan`, and name one with --sort"
        ));
    }
}

/// By id, by address, or by a host name for that address.
fn node_named(client: &Client, name: &str) -> Result<NodeId, Error> {
    let cluster = client.cluster()?;
    let by_host = |message| {
        let mut addresses = name.to_socket_addrs().into_iter().flatten();
        let member = addresses.find_map(|at| cluster.members.iter().find(|m| m.address == at));
        member.ok_or_else(|| Error::invalid(message))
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

pub(crate) fn mget(Mget { keys, place }: Mget) -> Outcome {
    let keys: Vec<_> = keys.iter().map(|key| key.as_encoded_bytes()).collect();
    let options =
        GetOptions { table: &place.table, level: place.consistency, ..Default::default() };
    let entries = place.connection.client()?.get_many(&keys, options)?;
    let found =
        entries.iter().flatten().map(|entry| line(entry, place.connection.json, &[entry.key()]));
    print_bytes(String::from_iter(found).as_bytes())?;
    if entries.contains(&None) { Err(Failure::NotFound) } else { Ok(()) }
}

pub(crate) fn scan(Scan { key, from, to, reverse, listing }: Scan) -> Outcome {
    let [from, to] = [&from, &to].map(|bound| bound.as_ref().map(|it| it.as_encoded_bytes()));
    let range = Range { from: from.unwrap_or_default(), to, reverse };
    if to.is_some_and(|to| to < range.from) {
        note(format_args!(
            "--from is above --to, so no row matches; it is the lower bound with --reverse too"
        ));
    }
    list(Rows::Partition { key: key.as_encoded_bytes(), range }, &listing)
}

pub(crate) fn lookup(Lookup { name, term, listing }: Lookup) -> Outcome {
    list(Rows::Term { name: &name, term: term.as_encoded_bytes() }, &listing)
}

fn list(rows: Rows<'_>, Listing { limit, place }: &Listing) -> Outcome {
    let (client, mut left, mut cursor) =
        (place.connection.client()?, limit.unwrap_or(u64::MAX), None);
    loop {
        let (table, limit) = (&place.table, left.min(PAGE_ROWS) as u32);
        let page = client.page(
            rows,
            PageOptions { table, level: place.consistency, limit, cursor: cursor.as_ref() },
        )?;
        let skipped = usize::from(matches!(rows, Rows::Partition { .. }));
        let lines = page
            .entries
            .iter()
            .map(|it| line(it, place.connection.json, &[it.key(), it.sort()][skipped..]));
        let is_read = print_more(String::from_iter(lines).as_bytes())?;
        (left, cursor) = (left - page.entries.len() as u64, page.cursor);
        if !is_read || left == 0 || cursor.is_none() {
            return Ok(());
        }
    }
}

/// For people, `names` and the values with tabs between, and with nothing that drives a terminal.
fn line(entry: &Entry, is_json: bool, names: &[&[u8]]) -> String {
    let text = |bytes: &[u8]| {
        str::from_utf8(bytes).map_or_else(|_| bytes.escape_ascii().to_string(), printable)
    };
    let values = entry.siblings();
    let cells = names.iter().copied().chain(values.iter().map(|value| &value[..]));
    (if is_json { entry.to_json() } else { Vec::from_iter(cells.map(text)).join("\t") }) + "\n"
}
