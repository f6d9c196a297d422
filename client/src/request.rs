//! What callers ask for and what they get back.

use std::sync::Arc;
use std::time::Duration;

use ringkv_wire::state::{Change, Context};
use ringkv_wire::status::{RepairTally, Status};
use ringkv_wire::vitals::Vitals;
use ringkv_wire::{
    Cluster, DEFAULT_TABLE, Level, Member, NodeId, Order, Row, TableSpec, Timestamp,
};

use crate::{Credential, Credentials, Cursor, Entry, Grant, GrantId, Name};

/// The choices of a new client. The default is plaintext, with a guessed datacenter.
#[derive(Clone, Debug, Default)]
pub struct ConnectOptions {
    /// Whose nodes are preferred, and meet the local levels.
    pub datacenter: Option<Name>,
    /// For a secure cluster.
    pub credentials: Credentials,
}

/// What a new client token allows. The default is to read and write every table.
#[derive(Clone, Debug, Default)]
pub struct TokenOptions<'a> {
    /// Shown in lists of tokens.
    pub name: Option<Name>,
    /// It allows no writes.
    pub is_read_only: bool,
    /// It allows this table alone.
    pub table: Option<&'a str>,
}

/// The choices of a get. The default reads the plain key from table `default` at its own level.
#[derive(Clone, Copy, Debug)]
pub struct GetOptions<'a> {
    /// The table's name.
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
    /// The table's name.
    pub table: &'a str,
    /// Picks a row under the key. Empty for a plain key.
    pub sort: &'a [u8],
    /// `None` is the table's own level.
    pub level: Option<Level>,
    /// The caller's own timestamp. Writes are linearizable only if this is left to the library.
    pub timestamp: Option<Timestamp>,
    /// The value vanishes this long after the write.
    pub ttl: Option<Duration>,
    /// Or at this time, if that is sooner.
    pub expires_at: Option<Timestamp>,
    /// Pairs of an index's name and a term under which lookups find the row.
    pub index: &'a [(&'a str, &'a [u8])],
    /// In a table other than `lww`: the [`Entry::context`] of what this write replaces.
    pub context: Option<&'a Context>,
}

impl Default for GetOptions<'_> {
    fn default() -> Self {
        Self { table: DEFAULT_TABLE, sort: &[], level: None, replica: None, min_timestamp: None }
    }
}

impl Default for WriteOptions<'_> {
    fn default() -> Self {
        let (sort, level, timestamp, ttl, expires_at, index, context) = Default::default();
        Self { table: DEFAULT_TABLE, sort, level, timestamp, ttl, expires_at, index, context }
    }
}

/// One row of a batch.
#[derive(Clone, Copy, Debug, Default)]
pub struct BatchRow<'a> {
    /// Picks a row under the batch's key.
    pub sort: &'a [u8],
    /// `None` deletes the row.
    pub value: Option<&'a [u8]>,
    /// As [`WriteOptions::index`].
    pub index: &'a [(&'a str, &'a [u8])],
}

/// The rows with `from <= sort < to`. The default is the whole partition, lowest first.
#[derive(Clone, Copy, Debug, Default)]
pub struct Range<'a> {
    /// The lowest sort key.
    pub from: &'a [u8],
    /// The first sort key past the range. `None` is the end of the partition.
    pub to: Option<&'a [u8]>,
    /// Highest first. The bounds stay as they are.
    pub reverse: bool,
}

/// The choices of a scan or a lookup. The default gives the first 1,000 rows from table `default`.
#[derive(Clone, Copy, Debug)]
pub struct PageOptions<'a> {
    /// The table's name.
    pub table: &'a str,
    /// `None` is the table's own level.
    pub level: Option<Level>,
    /// The most rows that the page may have.
    pub limit: u32,
    /// That of the last page.
    pub cursor: Option<&'a Cursor>,
}

impl Default for PageOptions<'_> {
    fn default() -> Self {
        Self { table: DEFAULT_TABLE, level: None, limit: 1000, cursor: None }
    }
}

/// Some rows of a scan or a lookup.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Page {
    /// In a scan's order.
    pub entries: Vec<Entry>,
    /// Where to go on, unless this page is known to be the last.
    pub cursor: Option<Cursor>,
}

/// Which rows a page is taken from.
#[derive(Clone, Copy, Debug)]
pub enum Rows<'a> {
    /// A scan.
    Partition {
        /// The key of the partition.
        key: &'a [u8],
        /// Which of its rows, and in what direction.
        range: Range<'a>,
    },
    /// A lookup.
    Term {
        /// The index's name.
        name: &'a str,
        /// What the rows carry in that index.
        term: &'a [u8],
    },
    /// One of `parts` equal parts of the table, counted from 0, in no useful order.
    Table {
        /// Below `parts`.
        part: u32,
        /// The same for all parts of one reading.
        parts: u32,
    },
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
    /// Where it ran.
    pub node: Member,
    /// That node's own outcome.
    pub result: Result<T, crate::Error>,
}

/// One operation, with the arguments of the [`Client`](crate::Client) method for it. The core copies
/// what it needs.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the fields are the arguments of the client's methods")]
pub enum Request<'a> {
    /// Gives `Found` or `Absent`.
    Get { key: &'a [u8], options: GetOptions<'a> },
    /// Gives `Written`.
    Put { key: &'a [u8], value: &'a [u8], options: WriteOptions<'a> },
    /// Gives `Written`.
    Delete { key: &'a [u8], options: WriteOptions<'a> },
    /// Gives `Written`. The options' `sort` and `index` must be empty.
    Batch { key: &'a [u8], rows: &'a [BatchRow<'a>], options: WriteOptions<'a> },
    /// Gives `Written`.
    Update { key: &'a [u8], change: &'a Change, options: WriteOptions<'a> },
    /// Gives `Page`, which may have fewer rows than the limit, or none, and yet have a cursor.
    Page { rows: Rows<'a>, options: PageOptions<'a> },
    /// Gives `Replicas`.
    Locate { key: &'a [u8], table: &'a str },
    /// Gives `Cluster`, after asking a node for it.
    Describe,
    /// Gives `Status`.
    Status,
    /// Gives `Repaired`.
    Repair(NodeId),
    /// Gives `Vitals`.
    Vitals(NodeId),
    /// Stores a row of a backup as it was, on every replica. It takes the admin token, and gives
    /// `Written`, or `Done` if a newer version or a delete was there and stays.
    Restore { table: &'a str, row: &'a Row },
    /// Gives `Done`.
    CreateTable(&'a TableSpec),
    /// Gives `Done`.
    DropTable(&'a str),
    /// Gives `Done`.
    Order(&'a Order),
    /// Gives `Token`.
    Grant(&'a Grant),
    /// Gives `Done`.
    Revoke(GrantId),
    /// Gives `Done`.
    Flush(NodeId),
    /// Gives `Done`.
    Compact(NodeId),
    /// Gives `Done`.
    AcceptLoss(NodeId),
}

impl Request<'_> {
    /// The size of its keys and value.
    pub(crate) fn bytes(&self) -> usize {
        match self {
            Self::Get { key, options } => key.len() + options.sort.len(),
            Self::Put { key, value, options } => key.len() + options.sort.len() + value.len(),
            Self::Delete { key, options } => key.len() + options.sort.len(),
            Self::Batch { rows, .. } => {
                rows.iter().map(|row| row.sort.len() + row.value.map_or(0, <[u8]>::len)).sum()
            }
            Self::Restore { row, .. } => row.view().bytes().len(),
            _ => 0,
        }
    }
}

/// The result of a [`Request`] that ended as done.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Output {
    /// The row of a get.
    Found(Entry),
    /// A get found that there is no such row.
    Absent,
    /// A write met its level.
    Written(Receipt),
    /// What one node gave of a scan or a lookup.
    Page(Page),
    /// First choice first.
    Replicas(Vec<Member>),
    /// The members and tables.
    Cluster(Arc<Cluster>),
    /// Each node's health and figures.
    Status(Box<Status>),
    /// What a repair compared and mended.
    Repaired(Box<RepairTally>),
    /// A new client token.
    Token(Box<Credential>),
    /// What a node has measured of itself.
    Vitals(Box<Vitals>),
    /// There is nothing more to say.
    Done,
}

impl Output {
    /// What a get found, if anything.
    pub fn into_entry(self) -> Option<Entry> {
        if let Self::Found(entry) = self { Some(entry) } else { None }
    }
}
