//! What nodes ask each other on the peer port.
//!
//! The handshake is mutual. The body of the node's greeting is its own challenge (16) and its
//! proof (32). The dialler then sends a [`Proof`] frame, which the node answers with a [`Verdict`].

use rkyv::{Archive, Deserialize, Serialize};

use crate::message::Failure;
use crate::repair::{Finished, RepairReply, RepairRequest, SafePoint, Scope};
use crate::state::Update;
use crate::status::NodeReport;
use crate::{Cluster, Cut, Digest, Epoch, Kind, Member, NodeId, Row, Span, TableId, Timestamp};

#[derive(Clone, Debug, Default, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Proof {
    pub signature: [u8; 32],
    pub from: NodeId,
    /// The last that the dialler has heard from the node.
    pub your_mark: Mark,
}

/// The last mark that the node has heard from the dialler, or why it refuses.
#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Verdict(pub Result<Mark, String>);

/// A point in the life of a data directory, which a copy taken before it does not know.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Archive,
    Serialize,
    Deserialize,
    serde::Serialize,
    serde::Deserialize,
)]
pub struct Mark {
    /// Drawn at each start.
    pub run: u64,
    /// Rises through all runs.
    pub count: u64,
}

/// From a coordinating shard to the shard that holds a replica.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct ReplicaRequest {
    /// The coordinator's epoch, and the placement by which it chose the replicas.
    pub epoch: Epoch,
    pub placement_epoch: Epoch,
    pub operation: ReplicaOperation,
    pub relay: Relay,
}

/// How a row crosses to another datacenter only once: its first replica there passes it on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub enum Relay {
    None,
    /// So many requests with `To` follow on this connection.
    Keep(u8),
    /// The body is only the key. The request is for that node, with the row that was kept.
    To(NodeId),
}

impl ReplicaRequest {
    #[inline]
    pub fn new(cluster: &Cluster, operation: ReplicaOperation) -> Self {
        let Cluster { epoch, placement_epoch, .. } = *cluster;
        Self { epoch, placement_epoch, operation, relay: Relay::None }
    }
}

/// The body starts with a key. It is a whole row where one is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub enum ReplicaOperation {
    /// Answered by `Row` or `Nothing`.
    Read,
    /// Answered by `Digest` or `Nothing`.
    Digest,
    /// As `Digest`, but a row below this timestamp counts as `Nothing`.
    Check(Timestamp),
    /// The body is a batch. Answered as the `Check` of its highest rival would be.
    CheckBatch,
    /// Answered by a `Digest` whose timestamp is the row's purge floor.
    Floor,
    /// After the key comes a packed [`Scan`]. Answered by `Page`.
    Scan,
    /// After the key comes a packed [`Stream`]. Answered by a `Page` that always says how far it goes.
    Stream,
    /// After the key comes a packed [`Apply`] with the update's row. Answered by `Row`, once synced.
    Apply,
    /// Answered by `Stored`, as are those below. A row older than its table's grace is invalid.
    Write,
    /// A version that the cluster already holds, so only the purge floor limits its age.
    Mend,
    /// Asks a stand-in to keep the row for its replicas.
    Hold,
    /// An index entry or its tombstone, of any age. Entries are only candidates, so it harms nothing.
    Index,
}

#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Scan {
    pub table: TableId,
    pub span: Span,
    pub reverse: bool,
    /// Dead rows count too.
    pub rows_max: u32,
}

/// Asks for a page of rows that are moving to the asker.
#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Stream {
    /// In order. Their indexes count too.
    pub tables: Vec<TableId>,
    pub spans: Vec<Span>,
    /// The page ends with the row that takes it to this size.
    pub bytes: u32,
}

/// Rows in the order of their scan.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Page {
    pub rows: Vec<Row>,
    /// How far it goes, unless that is to the end.
    pub reached: Option<Cut>,
}

#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Apply {
    pub kind: Kind,
    pub update: Update,
    /// The row as the coordinator has read it, or nothing.
    pub read: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub enum ReplicaReply {
    /// The body is the row, which may be a tombstone.
    Row,
    Digest(Digest),
    Nothing,
    /// The body is a list of rows.
    Page {
        reached: Option<Box<Cut>>,
    },
    /// The row is synced.
    Stored,
    Failed(Box<Failure>),
}

/// Orders the attempts to decide one epoch. No two proposers share a ballot.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Archive,
    Serialize,
    Deserialize,
    serde::Serialize,
    serde::Deserialize,
)]
pub struct Ballot {
    pub round: u64,
    pub proposer: NodeId,
}

#[derive(
    Clone,
    Debug,
    PartialEq,
    Eq,
    Archive,
    Serialize,
    Deserialize,
    serde::Serialize,
    serde::Deserialize,
)]
pub struct Proposal {
    pub ballot: Ballot,
    pub next: Cluster,
}

/// From one control core to another.
#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub enum ControlRequest {
    /// The asker's epoch. Answered by `Decided` if the node is past it, and else by `At`.
    Compare(Epoch),
    /// A decided epoch. Answered by `At`, once it is stored and every shard routes by it.
    Learn(Cluster),
    /// The first phase of Paxos, for the epoch after `current`. Answered by `Promised`,
    /// `Outbid` or `Decided`.
    Prepare {
        current: Cluster,
        ballot: Ballot,
    },
    /// The second phase. Answered by `Accepted`, `Outbid` or `Decided`.
    Accept(Proposal),
    /// Asks to be let in, perhaps in place of a dead node. Answered by `Admitted`.
    Join {
        joiner: Member,
        replaces: Option<NodeId>,
    },
    /// Answered by `Share`.
    Share,
    Report,
    /// Answered by `Gossip`.
    Gossip(Rumours),
    /// The asker could keep no hint of some write that the node missed. Answered by `Noted`.
    Missed,
    /// From now on, refuse writes that are a grace older than this. Answered by `Closed`.
    Close(Timestamp),
    /// Answered by `Repair`.
    Repair(Scope, RepairRequest),
    /// Answered by `Noted`.
    Finished(Finished),
    /// How far all of the node's units have been repaired in this placement. Answered by `SafePoint`.
    SafePoint(Epoch),
    /// Every unit of the cluster has reached this. Answered by `Noted`.
    Floor(SafePoint),
}

/// How a node stands with its part in the moves of one placement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Share {
    pub placement_epoch: Epoch,
    pub is_done: bool,
    /// It holds nothing of the slices that it gave up earlier.
    pub is_clean: bool,
}

/// One side of a gossip exchange.
#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Rumours {
    pub from: NodeId,
    pub epoch: Epoch,
    /// The highest heartbeat heard from each member of that epoch, in their order.
    pub heartbeats: Vec<u32>,
    pub clock: Timestamp,
    pub mark: Mark,
    pub has_just_started: bool,
    /// The sender holds the receiver to be DOWN or REJOINING.
    pub you_are_behind: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub enum ControlReply {
    At(Epoch),
    Decided(Cluster),
    /// With how far the sponsor has closed.
    Admitted(Cluster, Timestamp),
    Share(Share),
    /// `None` if it holds nothing.
    SafePoint(Option<SafePoint>),
    /// With the proposal that this voter last accepted.
    Promised(Option<Proposal>),
    Accepted,
    Outbid(Ballot),
    Report(NodeReport),
    Gossip(Rumours),
    Noted,
    /// How far it has closed. No write below that is in progress or held for its replicas.
    Closed(Timestamp),
    Repair(RepairReply),
    Failed(Failure),
}
