//! What clients ask on the client port, and what nodes answer. Any shard of any node takes any
//! request. Rows and keys travel as frame bodies.

use rkyv::{Archive, Deserialize, Serialize};

use crate::frame::FrameError;
use crate::state::Update;
use crate::status::{RepairTally, Status};
use crate::vitals::Vitals;
use crate::{
    Cluster, Credential, Cut, Epoch, Grant, GrantId, Level, NodeId, Order, RowError, TableSpec,
    Timestamp, Tokens,
};

#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Request {
    /// The epoch that the client routed by. A node that has not reached it answers `Unavailable`.
    pub epoch: Epoch,
    /// How long the node may work on it.
    pub timeout_ms: u32,
    pub operation: Operation,
}

/// A level of `None` is the table's own.
#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub enum Operation {
    /// The body is a key. Answered by `Found` or `Absent`.
    Get {
        level: Option<Level>,
        /// More replicas are asked until one has a version at or above this.
        at_least: Timestamp,
    },
    /// As `Get`, from that replica's copy alone and with no repair.
    GetFrom {
        replica: NodeId,
    },
    /// The body is a row, a tombstone or a batch. Answered by `Done`, `Sloppy`, `Stale`, `ClockSkew` or
    /// `Superseded`.
    Write {
        level: Option<Level>,
        stamping: Stamping,
    },
    /// For tables other than `lww`. The body is a row with the library's timestamp. Answered by
    /// `Done`, `Sloppy` or `ClockSkew`. It must not be repeated once it may have been applied.
    Update {
        level: Option<Level>,
        update: Box<Update>,
    },
    /// The body is a key, which gives the table. Answered by `Page`.
    Query {
        level: Option<Level>,
        query: Box<Query>,
    },
    /// Answered by `Cluster`, at once and whatever the request's epoch, so it also serves as a ping.
    Describe,
    Admin(Box<Admin>),
}

/// One page of rows. It may have fewer than `limit`, or none, and still not be the last.
#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Query {
    pub target: Target,
    pub limit: u32,
    pub cursor: Option<Cut>,
}

#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub enum Target {
    /// The key's partition, from its sort key up to but not including `to`.
    Partition { to: Option<Vec<u8>>, reverse: bool },
    /// The rows that carry this index term.
    Term { name: String, term: Vec<u8> },
    /// All of the table's rows with these tokens.
    Tokens(Tokens),
}

/// Where a write's timestamp came from, which decides how the coordinator vets it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub enum Stamping {
    /// The library's clock, and no earlier attempt can have been sent to a replica.
    Fresh,
    /// The same row again, after an attempt that may have been sent. It is checked again, but may
    /// have aged past the skew tolerance.
    Repeated,
    /// Above the `highest` of a `Stale` answer. It needs no check and has no skew limit.
    Raised,
    /// The caller's own. It is checked only to tell if it loses, and is invalid too far ahead.
    Caller,
    /// A row of any table's kind from a backup, which may be of any age. It takes the admin token,
    /// and is stored on every replica whatever the level.
    Restored,
}

#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub enum Admin {
    /// Answered by `Status`. The others are answered by `Done`, unless they say otherwise.
    Status,
    CreateTable(TableSpec),
    DropTable {
        name: String,
    },
    /// Answered once it is agreed, which is before its move has ended.
    Order(Order),
    /// Answered by `Token`.
    Grant(Grant),
    Revoke(GrantId),
    /// On the node asked alone.
    Flush,
    /// On the node asked alone.
    Compact,
    /// On the node asked alone: gives up the rows that damage has taken and no replica can make up.
    AcceptLoss,
    /// Of the node asked. Answered by `Vitals`.
    Vitals,
    /// The share of the node asked. Answered by `Repaired`.
    Repair,
}

#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Reply {
    /// The node's epoch. A client that is behind it asks for `Describe`.
    pub epoch: Epoch,
    pub answer: Answer,
}

#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub enum Answer {
    /// The body is the live row.
    Found,
    Absent,
    /// The body is a list of live rows. There may be more after the cursor, if there is one.
    Page {
        cursor: Option<Box<Cut>>,
    },
    Done,
    /// As `Done`, but a stand-in was counted, so reads may not see the write yet.
    Sloppy,
    /// The check found another version at or above the timestamp. This attempt sent nothing.
    Stale {
        highest: Timestamp,
    },
    /// The library's timestamp is too far from the node's clock. This attempt sent nothing.
    ClockSkew {
        node_time: Timestamp,
    },
    /// The caller's own timestamp lost to a version that is synced on a quorum.
    Superseded,
    Cluster(Box<Cluster>),
    Status(Box<Status>),
    Repaired(Box<RepairTally>),
    Vitals(Box<Vitals>),
    Token(Box<Credential>),
    Failed(Box<Failure>),
}

#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Failure {
    pub kind: FailureKind,
    /// Names the cause and the fix, for people.
    pub message: String,
}

/// Every kind but `Unknown` promises that this attempt changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub enum FailureKind {
    /// The request itself is wrong.
    Invalid,
    /// The connection's token does not allow it.
    Forbidden,
    /// The table id was dropped. Its name may since belong to a new table.
    UnknownTable,
    /// Too few replicas could serve it. Another node, or a later attempt, may succeed.
    Unavailable,
    /// As `Unavailable`, because a move has just begun or ended and not every node knows yet.
    Misrouted,
    /// A queue is full. Back off before trying again.
    Overloaded,
    /// The change may have been made, or may yet appear.
    Unknown,
}

impl Failure {
    pub fn new(kind: FailureKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }
}

impl From<RowError> for Failure {
    fn from(error: RowError) -> Self {
        Self::new(FailureKind::Invalid, error.to_string())
    }
}

impl From<FrameError> for Failure {
    fn from(error: FrameError) -> Self {
        Self::new(FailureKind::Invalid, error.to_string())
    }
}

impl From<Failure> for Answer {
    fn from(failure: Failure) -> Self {
        Self::Failed(Box::new(failure))
    }
}
