//! What nodes say of themselves and of each other.

use std::fmt;
use std::net::SocketAddr;
use std::ops::AddAssign;

use rkyv::{Archive, Deserialize, Serialize};

use crate::{Cluster, Epoch, NodeId, Ownership};

#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Status {
    pub cluster: Cluster,
    /// In the order of the cluster's members.
    pub nodes: Vec<NodeStatus>,
    /// What an operator should know, as sentences.
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct NodeStatus {
    pub id: NodeId,
    pub address: SocketAddr,
    pub health: Health,
    pub ownership: Ownership,
    /// Whether every row that it holds has a quorum of other replicas that are up.
    pub can_stop: bool,
    /// The moves under way cannot end without it.
    pub is_awaited: bool,
    /// `None` if the node did not answer.
    pub report: Option<NodeReport>,
}

/// One node's opinion of another, best first. It steers routing and never changes ownership.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Archive,
    Serialize,
    Deserialize,
    serde::Serialize,
)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Health {
    Healthy,
    /// Back after being down or restarted, and still being sent what it missed.
    Rejoining,
    /// Its heartbeat is overdue.
    Suspected,
    Down,
}

/// What a node says of itself. Counts are summed over its shards, since it started.
#[derive(
    Clone, Debug, Default, PartialEq, Eq, Archive, Serialize, Deserialize, serde::Serialize,
)]
pub struct NodeReport {
    pub epoch: Epoch,
    pub shards: u16,
    pub disk_bytes: u64,
    pub memtable_bytes: u64,
    pub sstables: u64,
    pub log_syncs: u64,
    pub disk_reads: u64,
    pub disk_written_bytes: u64,
    /// Tombstones and expired rows that compaction has dropped.
    pub purged_rows: u64,
    /// What it keeps for other nodes.
    pub hint_bytes: u64,
    pub hints_delivered: u64,
    /// The repairs that it has led.
    pub repair: RepairTally,
    /// The slices that the repairs now running have been through, and their total.
    pub repair_slices_done: u64,
    pub repair_slices: u64,
    /// What it has taken in during moves.
    pub streamed_bytes: u64,
    /// Its part in the moves under way, if it has one.
    pub moving: Option<MoveProgress>,
    /// It is still deleting slices that it gave up.
    pub is_releasing: bool,
    pub warnings: Vec<String>,
}

#[derive(
    Clone, Debug, Default, PartialEq, Eq, Archive, Serialize, Deserialize, serde::Serialize,
)]
pub struct MoveProgress {
    pub slices_done: u64,
    pub slices: u64,
    pub seconds_left: Option<u64>,
    /// Why it is held up, if it is.
    pub waiting_for: Option<String>,
}

/// What repairs have done, as their leader counts it.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Archive, Serialize, Deserialize, serde::Serialize,
)]
pub struct RepairTally {
    /// Each copy of a row counts.
    pub rows_compared: u64,
    /// The copies that were given to a replica that lacked them.
    pub rows_sent: u64,
    /// All that crossed the network, trees included.
    pub bytes_sent: u64,
    /// Slices of which some replica could not be compared in full.
    pub slices_incomplete: u64,
}

impl AddAssign for RepairTally {
    fn add_assign(&mut self, other: Self) {
        self.rows_compared += other.rows_compared;
        self.rows_sent += other.rows_sent;
        self.bytes_sent += other.bytes_sent;
        self.slices_incomplete += other.slices_incomplete;
    }
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Healthy => "HEALTHY",
            Self::Rejoining => "REJOINING",
            Self::Suspected => "SUSPECTED",
            Self::Down => "DOWN",
        })
    }
}
