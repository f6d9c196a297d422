//! The list of commands.

use clap::Subcommand;

use crate::arguments::{
    Batch, Connection, Get, Incr, Key, Lookup, Mget, Put, Scan, SetCommand, Write,
};
use crate::doctor::Doctor;
use crate::moves::{MoveCommand, NodeCommand};
use crate::slow::Slow;
use crate::table::TableCommand;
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
