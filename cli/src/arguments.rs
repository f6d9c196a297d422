//! The arguments of the commands on rows and tables, and those that all commands share.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};
use ringkv_client::blocking::Client;
use ringkv_client::{ConnectOptions, Context, Credentials, DEFAULT_TABLE, Error, Level, Name};

#[derive(Debug, Args)]
pub struct Connection {
    /// The client address of any node; several are separated by commas
    #[arg(long, env = "RINGKV_ADDR", default_value = "127.0.0.1:7400", display_order = 100)]
    addr: String,
    /// A file with the token for a secure cluster [default: the token in RINGKV_TOKEN]
    #[arg(long, value_name = "FILE", display_order = 100)]
    token_file: Option<PathBuf>,
    /// The CA of a secure cluster, such as a node's ca.pem [default: RINGKV_CA_FILE]
    #[arg(long, value_name = "FILE", display_order = 100)]
    ca_file: Option<PathBuf>,
    /// Give up after this long, such as 500ms [default: 5s, and no limit for long jobs]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, display_order = 101)]
    pub(crate) timeout: Option<Duration>,
    /// Prefer this datacenter's nodes, and meet local levels there [default: that of --addr]
    #[arg(long, value_name = "NAME", env = "RINGKV_DATACENTER", display_order = 101)]
    datacenter: Option<Name>,
    /// Print JSON
    #[arg(long, display_order = 102)]
    pub(crate) json: bool,
}

#[derive(Debug, Args)]
pub struct Key {
    /// The partition key: any bytes, up to 4 KiB
    #[arg(allow_negative_numbers = true)]
    pub(crate) key: OsString,
    /// The table that holds the key
    #[arg(long, default_value = DEFAULT_TABLE)]
    pub(crate) table: String,
    #[command(flatten)]
    pub(crate) connection: Connection,
}

#[derive(Debug, Args)]
pub(crate) struct Row {
    #[command(flatten)]
    pub(crate) key: Key,
    /// The sort key, which picks one row under the key
    #[arg(long, allow_negative_numbers = true)]
    sort: Option<OsString>,
    /// one, quorum, all, local-one, local-quorum, each-quorum, sloppy-quorum or a number of replicas [default: the table's level]
    #[arg(long, value_name = "LEVEL")]
    pub(crate) consistency: Option<Level>,
}

#[derive(Debug, Args)]
pub struct Get {
    #[command(flatten)]
    pub(crate) row: Row,
    /// Read this node's copy alone; name it by address or id
    #[arg(long, value_name = "NODE")]
    pub(crate) replica: Option<String>,
    /// Accept no version older than this, such as the timestamp of your own write
    #[arg(long, value_name = "MICROS", conflicts_with = "replica")]
    pub(crate) min_timestamp: Option<u64>,
}

#[derive(Debug, Args)]
pub struct Write {
    #[command(flatten)]
    pub(crate) row: Row,
    /// Your own timestamp, in microseconds since 1970; the highest wins
    #[arg(long, value_name = "MICROS")]
    pub(crate) timestamp: Option<u64>,
    /// What `get --json` gave; the write replaces what that get saw
    #[arg(long, conflicts_with = "timestamp")]
    pub(crate) context: Option<Context>,
}

#[derive(Debug, Args)]
pub struct Put {
    #[command(flatten)]
    pub(crate) write: Write,
    /// Any bytes, up to 4 MiB [default: standard input]
    #[arg(allow_negative_numbers = true)]
    pub(crate) value: Option<OsString>,
    /// Take the value from this file; - is standard input
    #[arg(long, conflicts_with = "value")]
    pub(crate) file: Option<PathBuf>,
    /// The value vanishes after this long, such as 60s
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub(crate) ttl: Option<Duration>,
    /// Lets `lookup NAME TERM` find the row; may be repeated
    #[arg(long, value_name = "NAME=TERM")]
    pub(crate) index: Vec<OsString>,
}

/// Where a command that names no single row works.
#[derive(Debug, Args)]
pub(crate) struct Place {
    /// The table
    #[arg(long, default_value = DEFAULT_TABLE)]
    pub(crate) table: String,
    /// one, quorum, all, local-one, local-quorum, each-quorum, sloppy-quorum or a number of replicas [default: the table's level]
    #[arg(long, value_name = "LEVEL")]
    pub(crate) consistency: Option<Level>,
    #[command(flatten)]
    pub(crate) connection: Connection,
}

#[derive(Debug, Args)]
pub struct Mget {
    #[arg(required = true, allow_negative_numbers = true)]
    pub(crate) keys: Vec<OsString>,
    #[command(flatten)]
    pub(crate) place: Place,
}

#[derive(Debug, Args)]
pub struct Batch {
    /// The partition key. A line is {"sort", "value", "index": {NAME: TERM}} or {"sort", "delete": true}
    #[arg(allow_negative_numbers = true)]
    pub(crate) key: OsString,
    /// The values vanish after this long
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub(crate) ttl: Option<Duration>,
    #[command(flatten)]
    pub(crate) place: Place,
}

#[derive(Debug, Args)]
pub struct Scan {
    /// The partition key
    #[arg(allow_negative_numbers = true)]
    pub(crate) key: OsString,
    /// The lowest sort key
    #[arg(long, value_name = "SORT", allow_negative_numbers = true)]
    pub(crate) from: Option<OsString>,
    /// Only sort keys below this
    #[arg(long, value_name = "SORT", allow_negative_numbers = true)]
    pub(crate) to: Option<OsString>,
    /// Highest first
    #[arg(long)]
    pub(crate) reverse: bool,
    #[command(flatten)]
    pub(crate) listing: Listing,
}

#[derive(Debug, Args)]
pub struct Lookup {
    /// The index
    pub(crate) name: String,
    #[arg(allow_negative_numbers = true)]
    pub(crate) term: OsString,
    #[command(flatten)]
    pub(crate) listing: Listing,
}

#[derive(Debug, Args)]
pub(crate) struct Listing {
    /// Print at most this many rows [default: all]
    #[arg(long, value_name = "N")]
    pub(crate) limit: Option<u64>,
    #[command(flatten)]
    pub(crate) place: Place,
}

#[derive(Debug, Args)]
pub struct Incr {
    #[command(flatten)]
    pub(crate) row: Row,
    /// May be negative
    #[arg(default_value_t = 1, allow_negative_numbers = true)]
    pub(crate) delta: i64,
}

#[derive(Debug, Subcommand)]
pub enum SetCommand {
    /// Add members
    Add(Members),
    /// Remove members
    Remove(Members),
}

#[derive(Debug, Args)]
pub struct Members {
    #[command(flatten)]
    pub(crate) row: Row,
    #[arg(required = true, allow_negative_numbers = true)]
    pub(crate) members: Vec<OsString>,
}

impl Connection {
    pub(crate) fn credentials(&self) -> Result<Credentials, Error> {
        Credentials::load(self.token_file.as_deref(), self.ca_file.as_deref())
    }

    pub(crate) fn client(&self) -> Result<Client, Error> {
        let client = Client::with_options(
            &self.addr,
            ConnectOptions {
                datacenter: self.datacenter.clone(),
                credentials: self.credentials()?,
            },
        )?;
        Ok(self.timeout.map(|timeout| client.with_timeout(timeout)).unwrap_or(client))
    }
}

impl Key {
    pub(crate) fn bytes(&self) -> &[u8] {
        self.key.as_encoded_bytes()
    }
}

impl Row {
    pub(crate) fn sort(&self) -> &[u8] {
        self.sort.as_deref().unwrap_or_default().as_encoded_bytes()
    }
}

pub(crate) fn parse_duration(text: &str) -> Result<Duration, String> {
    let timeout = humantime::parse_duration(text).ok().filter(|timeout| !timeout.is_zero());
    timeout.ok_or_else(|| "give a time above zero with its unit, such as 500ms or 10s".into())
}
