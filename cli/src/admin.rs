//! `table`, `flush` and `compact`.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use ringkv_client::blocking::Client;
use ringkv_client::{Conflicts, Error, ErrorKind, NodeOutcome, Table, TableSpec};
use serde_json::{Value, json};

use crate::arguments::{ConflictRule, Connection, TableCommand};
use crate::output::{self, Outcome, columns, invalid, print_line, print_receipt};

const SPINNER_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) fn table(command: TableCommand) -> Outcome {
    match command {
        TableCommand::Create { name, conflicts, replicas, consistency, connection } => {
            let conflicts = match conflicts {
                ConflictRule::Lww => Conflicts::Lww,
            };
            let spec = TableSpec { name, conflicts, replicas, consistency };
            let result = connection.client().and_then(|client| client.create_table(&spec));
            report_change(&connection, result, format!("created table {}", spec.name))
        }
        TableCommand::Drop { name, yes, connection } => {
            let result = connection.client().and_then(|client| {
                if !yes {
                    confirm_drop(&client, &name)?;
                }
                client.drop_table(&name)
            });
            report_change(&connection, result, format!("dropped table {name}"))
        }
        TableCommand::List(connection) => {
            let tables = connection.client()?.tables()?;
            if connection.json {
                return print_line(json!({ "tables": tables_json(&tables) }));
            }
            let rows = tables.into_iter().map(|Table { spec, .. }| {
                let TableSpec { name, conflicts, replicas, consistency } = spec;
                [name, conflicts.to_string(), replicas.to_string(), consistency.to_string()]
            });
            print_line(columns(["NAME", "CONFLICTS", "REPLICAS", "CONSISTENCY"], rows))
        }
    }
}

pub(crate) fn tables_json(tables: &[Table]) -> Value {
    let object = |Table { spec, .. }: &Table| {
        json!({
            "name": spec.name,
            "conflicts": spec.conflicts,
            "replicas": spec.replicas,
            "consistency": spec.consistency.to_string(),
        })
    };
    tables.iter().map(object).collect()
}

fn report_change(connection: &Connection, result: Result<(), Error>, done: String) -> Outcome {
    if connection.json {
        print_receipt(output::outcome_json(&result));
    } else if result.is_ok() {
        print_receipt(done);
    }
    Ok(result?)
}

fn confirm_drop(client: &Client, name: &str) -> Result<(), Error> {
    if !io::stdin().is_terminal() {
        return Err(invalid(format!(
            "dropping {name:?} deletes all its rows; add --yes to confirm"
        )));
    }
    client.cluster()?.table_named(name).map_err(invalid)?;
    let mut answer = String::new();
    write!(io::stderr(), "Drop table {name:?} and delete all its rows for good? [y/N] ")
        .and_then(|()| io::stdin().read_line(&mut answer))
        .map_err(|error| invalid(format!("cannot ask for confirmation ({error}); add --yes")))?;
    match answer.trim().to_ascii_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(invalid("not confirmed, so the table was kept")),
    }
}

pub(crate) fn flush(connection: &Connection) -> Outcome {
    on_every_node(connection, "flushing", "flushed", Client::flush)
}

pub(crate) fn compact(connection: &Connection) -> Outcome {
    on_every_node(connection, "compacting", "compacted", Client::compact)
}

/// Nodes that cannot be reached are skipped with a warning. A failure on any other is an error.
fn on_every_node(
    connection: &Connection,
    doing: &'static str,
    done: &str,
    work: fn(&Client) -> Result<Vec<NodeOutcome>, Error>,
) -> Outcome {
    let client = connection.client()?;
    // It draws on standard error, and only if that is a terminal.
    let style = ProgressStyle::with_template("{spinner} {msg} every node ({elapsed})");
    let spinner = ProgressBar::new_spinner().with_message(doing);
    spinner.set_style(style.expect("the template is valid"));
    spinner.enable_steady_tick(SPINNER_INTERVAL);
    let outcomes = work(&client);
    spinner.finish_and_clear();
    let outcomes = outcomes?;

    let mut objects = Vec::new();
    for NodeOutcome { node, result } in &outcomes {
        let mut object = output::outcome_json(result);
        object["id"] = node.id.to_string().into();
        object["address"] = node.address.to_string().into();
        objects.push(object);
        match result {
            Ok(()) if connection.json => {}
            Ok(()) => print_receipt(format_args!("{done} {}", node.address)),
            Err(error) => {
                output::note(format_args!("warning: {} was not {done}: {error}", node.address))
            }
        }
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
