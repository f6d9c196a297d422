//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand, ValueEnum};
use ringkv_client::blocking::Client;
use ringkv_client::{
    ConnectOptions, Context, Credentials, DEFAULT_TABLE, Error, Level, Name, Replication,
};

use crate::doctor::Doctor;
use crate::moves::{Alter, MoveCommand, NodeCommand};
use crate::slow::Slow;
use crate::tokens::TokenCommand;
use crate::top::Top;
use crate::transfer::{Backup, Export, Import, Restore};

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Store a value
    Put(Put),
    /// Print a value's bytes
    Get(Get),
    /// Delete a row
    Delete(Write),
    /// Print several keys' rows
    Mget(Mget),
    /// Write rows of one partition together, from JSON Lines on standard input
    Batch(Batch),
    /// Print the rows under a key, in the order of their sort keys
    Scan(Scan),
    /// Print the rows that carry an index term
    Lookup(Lookup),
    /// Add to a counter
    Incr(Incr),
    /// Add members to a set, or remove them
    #[command(subcommand)]
    Set(SetCommand),
    /// Store the rows of a CSV or JSON Lines file, or of an export
    Import(Import),
    /// Print all of a table's rows as JSON Lines
    Export(Export),
    /// Save every table to a directory while the cluster runs, or check a backup
    Backup(Backup),
    /// Load a backup into a cluster of any size
    Restore(Restore),
    /// List the nodes that hold a key
    Locate(Key),
    /// Create, list, alter or drop tables
    #[command(subcommand)]
    Table(TableCommand),
    /// Take a node out of the cluster
    #[command(subcommand)]
    Node(NodeCommand),
    /// Throttle or abort joins, drains and changes of a table's replicas
    #[command(subcommand)]
    Move(MoveCommand),
    /// Create, list or revoke client tokens
    #[command(subcommand)]
    Token(TokenCommand),
    /// Show each node's health, the moves under way, and any warnings
    Status(Connection),
    /// Watch the rates, latencies and hot keys of every shard
    Top(Top),
    /// Show the slowest requests of the last minute, and what they waited for
    Slow(Slow),
    /// Check that this machine suits a node, and say how to mend what does not
    Doctor(Doctor),
    /// Write the memtables of every reachable node to SSTables
    Flush(Connection),
    /// Compact the SSTables of every reachable node
    Compact(Connection),
    /// Compare all replicas now, and give each the rows that it lacks
    Repair {
        /// Instead, give up rows that damage has taken and no replica has. Deleted ones may return there
        #[arg(long)]
        accept_loss: bool,
        #[command(flatten)]
        connection: Connection,
    },
}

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
