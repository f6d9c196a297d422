//! `token`.

use clap::Subcommand;
use ringkv_client::{Error, Grant, GrantId, Name, TokenOptions};
use serde_json::{Value, json};

use crate::arguments::Connection;
use crate::output::{Outcome, columns, print_line, report_change};

#[derive(Debug, Subcommand)]
pub enum TokenCommand {
    /// Make a client token and print it. It cannot be shown again
    Create {
        /// Allow no writes
        #[arg(long)]
        read_only: bool,
        /// Allow this table alone [default: all]
        #[arg(long)]
        table: Option<String>,
        /// Whose it is, for `token list`
        #[arg(long)]
        name: Option<Name>,
        #[command(flatten)]
        connection: Connection,
    },
    /// List the client tokens and what they allow
    List(Connection),
    /// End a client token, on open connections too
    Revoke {
        /// As `token list` shows it
        id: String,
        #[command(flatten)]
        connection: Connection,
    },
}

pub(crate) fn token(command: TokenCommand) -> Outcome {
    match command {
        TokenCommand::Create { read_only, table, name, connection } => {
            let options = TokenOptions { name, is_read_only: read_only, table: table.as_deref() };
            let (id, token) = connection.client()?.create_token(options)?;
            if !connection.credentials()?.uses_tls() {
                eprintln!(
                    "warning: this cluster checks no tokens until its nodes are started with --secure"
                );
            }
            match connection.json {
                true => print_line(json!({ "id": id.to_string(), "token": token.reveal() })),
                false => print_line(token.reveal()),
            }
        }
        TokenCommand::List(connection) => list(&connection),
        TokenCommand::Revoke { id, connection } => {
            // Not left to clap, which would repeat a whole token that was pasted by mistake.
            let id: GrantId = id.parse().map_err(Error::invalid)?;
            let result = connection.client().and_then(|client| client.revoke_token(id));
            report_change(connection.json, result, format!("revoked token {id}"))
        }
    }
}

fn list(connection: &Connection) -> Outcome {
    let cluster = connection.client()?.status()?.cluster;
    let table = |grant: &Grant| Some(cluster.table(grant.table?)?.spec.name.clone());
    if connection.json {
        let object = |grant: &Grant| json!({ "id": grant.id.to_string(), "name": grant.name, "read_only": grant.is_read_only, "table": table(grant) });
        return print_line(
            json!({ "tokens": cluster.grants.iter().map(object).collect::<Value>() }),
        );
    }
    let row = |grant: &Grant| {
        let name = grant.name.as_ref().map_or("-".into(), Name::to_string);
        let access = if grant.is_read_only { "read" } else { "read, write" };
        [grant.id.to_string(), name, access.into(), table(grant).unwrap_or("(all)".into())]
    };
    print_line(columns(["ID", "NAME", "ACCESS", "TABLE"], cluster.grants.iter().map(row)))
}
