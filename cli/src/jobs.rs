//! `flush`, `compact` and `repair`: long jobs that run on every node.

use bytesize::ByteSize;
use ringkv_client::blocking::Client;
use ringkv_client::{Error, ErrorKind, NodeOutcome, RepairTally};
use serde_json::{Value, json};

use crate::arguments::Connection;
use crate::output::{self, Outcome, print_receipt};
use crate::progress::with_progress;

pub(crate) fn flush(connection: &Connection) -> Outcome {
    let outcomes =
        with_progress(&connection.client()?, "flushing every node", Client::flush, |_| None)?;
    report(connection, "flushed", &outcomes, |()| (json!({}), String::new()))
}

pub(crate) fn compact(connection: &Connection) -> Outcome {
    let outcomes =
        with_progress(&connection.client()?, "compacting every node", Client::compact, |_| None)?;
    report(connection, "compacted", &outcomes, |()| (json!({}), String::new()))
}

pub(crate) fn accept_loss(connection: &Connection) -> Outcome {
    let outcomes =
        with_progress(&connection.client()?, "salvaging every node", Client::accept_loss, |_| {
            None
        })?;
    report(connection, "salvaged", &outcomes, |()| (json!({}), String::new()))
}

pub(crate) fn repair(connection: &Connection) -> Outcome {
    let outcomes = with_progress(
        &connection.client()?,
        "repairing every node",
        Client::repair,
        repair_progress,
    )?;
    report(connection, "repaired", &outcomes, |tally| {
        let RepairTally { rows_compared, rows_sent, bytes_sent, .. } = *tally;
        let traffic = ByteSize(bytes_sent);
        (
            json!(tally),
            format!(": {rows_compared} copies compared, {rows_sent} sent, {traffic} of traffic"),
        )
    })?;
    let tallies = outcomes.iter().filter_map(|outcome| outcome.result.as_ref().ok());
    let slices: u64 = tallies.map(|tally| tally.slices_incomplete).sum();
    let message = format!(
        "{slices} slices have a replica that was unreachable or is damaged; see `ringkv status`"
    );
    match slices {
        0 => {}
        _ if outcomes.iter().any(|outcome| outcome.result.is_err()) => {
            output::note(format_args!("warning: {message}"))
        }
        _ => return Err(Error::new(ErrorKind::Refused, message).into()),
    }
    Ok(())
}

fn repair_progress(client: &Client) -> Option<String> {
    let reports = client.status().ok()?.nodes.into_iter().filter_map(|node| node.report);
    let left: u64 = reports.map(|it| it.repair_slices.saturating_sub(it.repair_slices_done)).sum();
    Some(format!("{left} slices to go"))
}

/// Nodes that cannot be reached are skipped with a warning. A failure on any other is an error.
fn report<T>(
    connection: &Connection,
    done: &str,
    outcomes: &[NodeOutcome<T>],
    details: impl Fn(&T) -> (Value, String),
) -> Outcome {
    let mut objects = Vec::new();
    for NodeOutcome { node, result } in outcomes {
        let mut object = output::outcome_json(result);
        object["id"] = node.id.to_string().into();
        object["address"] = node.address.to_string().into();
        match result.as_ref().map(&details) {
            Ok((fields, _)) if connection.json => output::extend(&mut object, fields),
            Ok((_, text)) => print_receipt(format_args!("{done} {}{text}", node.address)),
            Err(error) => {
                output::note(format_args!("warning: {} was not {done}: {error}", node.address))
            }
        }
        objects.push(object);
    }
    if connection.json {
        print_receipt(json!({ "nodes": objects }));
    }

    let errors = || outcomes.iter().filter_map(|outcome| outcome.result.as_ref().err());
    if errors().count() < outcomes.len() && errors().all(Error::is_unreachable) {
        return Ok(());
    }
    let message = format!("{} of {} nodes were not {done}", errors().count(), outcomes.len());
    Err(Error::new(ErrorKind::Refused, message).into())
}
