//! `table`.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal, Write};

use clap::{Subcommand, ValueEnum};
use ringkv_client::blocking::Client;
use ringkv_client::{Conflicts, Error, Level, Replication, Table, TableSpec};
use serde_json::{Value, json};

use crate::arguments::Connection;
use crate::moves::{self, Alter};
use crate::output::{Outcome, columns, print_line, report_change};

#[derive(Debug, Subcommand)]
pub enum TableCommand {
    /// Create a table
    Create {
        /// Up to 64 ASCII letters, digits, '_', '-' or '.'
        name: String,
        /// How concurrent writes to a row are settled
        #[arg(long, value_name = "RULE", default_value = "lww", ignore_case = true)]
        conflicts: ConflictRule,
        /// How many nodes hold each row: so many in each datacenter, or as in dc1=3,dc2=2
        #[arg(long, value_name = "N", default_value = "3")]
        replicas: Replication,
        /// The level of requests that name none: one, quorum, all, local-one, local-quorum, each-quorum, sloppy-quorum or a number of replicas
        #[arg(long, value_name = "LEVEL", default_value_t)]
        consistency: Level,
        /// How old a write's timestamp may be, and so how long deletes are remembered
        #[arg(long, value_name = "DURATION", default_value = "10d")]
        grace: humantime::Duration,
        #[command(flatten)]
        connection: Connection,
    },
    /// Change a table's replicas or its default level
    Alter(Alter),
    /// List the tables
    List(Connection),
    /// Drop a table and all its rows
    Drop {
        /// The table to drop
        name: String,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
        #[command(flatten)]
        connection: Connection,
    },
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum ConflictRule {
    /// The last write wins
    Lww,
    /// Concurrent values are all kept, until a write with their context replaces them
    Siblings,
    /// Rows are counters
    Counter,
    /// Rows are sets
    Set,
}

pub(crate) fn table(command: TableCommand) -> Outcome {
    match command {
        TableCommand::Create { name, conflicts, replicas, consistency, grace, connection } => {
            let conflicts = match conflicts {
                ConflictRule::Lww => Conflicts::Lww,
                ConflictRule::Siblings => Conflicts::Siblings,
                ConflictRule::Counter => Conflicts::Counter,
                ConflictRule::Set => Conflicts::Set,
            };
            let spec = TableSpec { name, conflicts, replicas, consistency, grace: grace.into() };
            let result = connection.client().and_then(|client| client.create_table(&spec));
            report_change(connection.json, result, format!("created table {}", spec.name))
        }
        TableCommand::Drop { name, yes, connection } => {
            let result = connection.client().and_then(|client| {
                if !yes {
                    confirm_drop(&client, &name)?;
                }
                client.drop_table(&name)
            });
            report_change(connection.json, result, format!("dropped table {name}"))
        }
        TableCommand::Alter(arguments) => moves::alter(arguments),
        TableCommand::List(connection) => {
            let cluster = connection.client()?.cluster()?;
            let (tables, datacenters) = (cluster.tables.clone(), cluster.datacenters());
            if connection.json {
                return print_line(json!({ "tables": tables_json(&tables) }));
            }
            let rows = tables.into_iter().map(|Table { spec, .. }| {
                let TableSpec { name, conflicts, replicas, consistency, grace } = spec;
                let grace = humantime::format_duration(grace).to_string();
                let replicas = if !replicas.counts().iter().all(|it| datacenters == [&it.0]) {
                    replicas.to_string()
                } else {
                    replicas.total().to_string()
                };
                [name, conflicts.to_string(), replicas, consistency.to_string(), grace]
            });
            print_line(columns(["NAME", "CONFLICTS", "REPLICAS", "CONSISTENCY", "GRACE"], rows))
        }
    }
}

pub(crate) fn tables_json(tables: &[Table]) -> Value {
    let object = |Table { spec, .. }: &Table| {
        json!({
            "name": spec.name,
            "conflicts": spec.conflicts,
            "replicas": spec.replicas.total(),
            "datacenters": BTreeMap::from_iter(spec.replicas.counts().iter().cloned()),
            "consistency": spec.consistency.to_string(),
            "grace_seconds": spec.grace.as_secs(),
        })
    };
    tables.iter().map(object).collect()
}

fn confirm_drop(client: &Client, name: &str) -> Result<(), Error> {
    if !io::stdin().is_terminal() {
        return Err(Error::invalid(format!(
            "dropping {name:?} deletes all its rows; add --yes to confirm"
        )));
    }
    client.cluster()?.table_named(name).map_err(Error::invalid)?;
    let mut answer = String::new();
    write!(io::stderr(), "Drop table {name:?} and delete all its rows for good? [y/N] ")
        .and_then(|()| io::stdin().read_line(&mut answer))
        .map_err(|error| {
            Error::invalid(format!("cannot ask for confirmation ({error}); add --yes"))
        })?;
    match answer.trim().to_ascii_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Error::invalid("not confirmed, so the table was kept")),
    }
}
