//! What callers ask for and what they get back.

use std::sync::Arc;

use bytes::Bytes;
use ringkv_wire::message::{RepairTally, Status};
use ringkv_wire::{Cluster, DEFAULT_TABLE, Level, Member, NodeId, TableSpec, Timestamp};

/// The choices of a get. The default reads the plain key from table `default` at its own level.
#[derive(Clone, Copy, Debug)]
pub struct GetOptions<'a> {
    pub table: &'a str,
    /// Picks a row under the key. Empty for a plain key.
    pub sort: &'a [u8],
    /// `None` is the table's own level.
    pub level: Option<Level>,
    /// Reads this node's copy alone, whatever the level, and repairs nothing.
    pub replica: Option<NodeId>,
    /// Accepts no older version, and asks more replicas if need be. With a write's timestamp it
    /// gives read-your-writes at any level.
    pub min_timestamp: Option<Timestamp>,
}

/// The choices of a put or delete. The default writes the plain key in table `default` at its own
/// level.
#[derive(Clone, Copy, Debug)]
pub struct WriteOptions<'a> {
    pub table: &'a str,
    /// Picks a row under the key. Empty for a plain key.
    pub sort: &'a [u8],
    /// `None` is the table's own level.
    pub level: Option<Level>,
    /// The caller's own timestamp. Writes are linearizable only if this is left to the library.
    pub timestamp: Option<Timestamp>,
}

impl Default for GetOptions<'_> {
    fn default() -> Self {
        Self { table: DEFAULT_TABLE, sort: &[], level: None, replica: None, min_timestamp: None }
    }
}

impl Default for WriteOptions<'_> {
    fn default() -> Self {
        Self { table: DEFAULT_TABLE, sort: &[], level: None, timestamp: None }
    }
}

/// What a get found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub value: Bytes,
    /// Of the write that stored it.
    pub timestamp: Timestamp,
}

/// A put or a delete that is done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receipt {
    /// What the row was stored under.
    pub timestamp: Timestamp,
    /// A stand-in counted toward `SloppyQuorum`, so reads may not see the write yet.
    pub sloppy: bool,
}

/// How a flush, a compaction or a repair ended on one node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeOutcome<T = ()> {
    pub node: Member,
    pub result: Result<T, crate::Error>,
}

/// One operation. The core copies what it needs.
#[derive(Clone, Copy, Debug)]
pub enum Request<'a> {
    /// Gives `Found` or `Absent`.
    Get {
        key: &'a [u8],
        options: GetOptions<'a>,
    },
    /// Gives `Written`.
    Put {
        key: &'a [u8],
        value: &'a [u8],
        options: WriteOptions<'a>,
    },
    /// Gives `Written`.
    Delete {
        key: &'a [u8],
        options: WriteOptions<'a>,
    },
    /// Gives `Replicas`.
    Locate {
        key: &'a [u8],
        table: &'a str,
    },
    /// Gives `Cluster`, after asking a node for it.
    Describe,
    /// Gives `Status`.
    Status,
    /// Gives `Repaired`.
    Repair(NodeId),
    /// Gives `Done`, as do all below.
    CreateTable(&'a TableSpec),
    DropTable(&'a str),
    Flush(NodeId),
    Compact(NodeId),
}

impl Request<'_> {
    /// The size of its keys and value.
    pub(crate) fn bytes(&self) -> usize {
        match self {
            Self::Get { key, options } => key.len() + options.sort.len(),
            Self::Put { key, value, options } => key.len() + options.sort.len() + value.len(),
            Self::Delete { key, options } => key.len() + options.sort.len(),
            _ => 0,
        }
    }
}

/// The result of a [`Request`] that ended as done.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Output {
    Found(Entry),
    Absent,
    Written(Receipt),
    /// First choice first.
    Replicas(Vec<Member>),
    Cluster(Arc<Cluster>),
    Status(Box<Status>),
    Repaired(Box<RepairTally>),
    Done,
}
