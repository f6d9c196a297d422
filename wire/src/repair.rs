//! What the leader of a repair asks of the replicas.
//!
//! The Merkle tree is never stored, and its shape follows from the keys alone: a key whose hash
//! ends in `4 * n` zero bits ends a chunk at every level up to `n`. So replicas that hold the same
//! rows cut them alike, a chunk has sixteen children on average, and at level 0 it is one row.

use rkyv::{Archive, Deserialize, Serialize};

use crate::{Cut, Epoch, KeyRef, Span, Table, TableId, Timestamp, Tokens, UnitId};

/// The level at which a comparison starts, where a chunk is about 4,096 rows.
pub const TOP_LEVEL: u8 = 3;
/// Past so many rows an answer ends with its current chunk, where other replicas can end too.
pub const ROWS_MAX: u64 = 32 << 10;
/// Of rows that are fetched at once. They may have grown since the leader saw their sizes.
pub const FETCH_BYTES_MAX: usize = 2 << 20;

/// The highest level at which `key` ends a chunk.
#[inline]
pub fn level_of(key: KeyRef<'_>) -> u8 {
    (xxhash_rust::xxh3::xxh3_64(key.bytes()).trailing_zeros() / 4) as u8
}

/// All replicas of a unit, or of every unit, agreed, after every member had closed at this point.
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
pub struct SafePoint {
    pub at: Timestamp,
    /// Tables from this id on were not compared.
    pub tables_below: TableId,
}

/// What a request is about.
#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Scope {
    /// A replica in any other epoch refuses.
    pub epoch: Epoch,
    /// In order. Their indexes count too.
    pub tables: Vec<TableId>,
    /// Rows that may have been purged under it are left out of the trees.
    pub horizon: SafePoint,
}

#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub enum RepairRequest {
    /// Answered by `Summary`.
    Summarize { spans: Vec<Span>, level: u8 },
    /// Keys. Answered by `Rows`, with those that can be read.
    Fetch(Vec<Vec<u8>>),
    /// Rows. Answered by `Stored`.
    Store(Vec<Vec<u8>>),
}

#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub enum RepairReply {
    Summary(Summary),
    Rows(Vec<Vec<u8>>),
    Stored,
    /// The replica may have purged past the scope's horizon, so the leader must start again.
    Horizon(SafePoint),
}

/// One page of one level of a replica's tree.
#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Summary {
    /// A chunk also ends with its span, its shard and its page. Empty ones are left out.
    pub chunks: Vec<Chunk>,
    /// How far the page goes.
    pub reached: Cut,
    pub rows: u64,
    /// Where the replica may have lost rows to damage.
    pub lost: Vec<Tokens>,
}

#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Chunk {
    pub end: Cut,
    /// The wrapping sum of its rows' digest hashes, so that chunks can be joined.
    pub hash: u64,
    /// Of its last row.
    pub timestamp: Timestamp,
    pub row_bytes: u32,
}

/// Units whose replicas were all compared.
#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Finished {
    pub placement_epoch: Epoch,
    pub units: Vec<(UnitId, SafePoint)>,
}

impl SafePoint {
    /// Whichever of two repairs compared more tables also looked after the other had closed.
    pub fn join(self, other: Self) -> Self {
        Self { at: self.at.max(other.at), tables_below: self.tables_below.max(other.tables_below) }
    }

    /// What holds for two units together.
    pub fn meet(self, other: Self) -> Self {
        Self { at: self.at.min(other.at), tables_below: self.tables_below.min(other.tables_below) }
    }

    /// A row of `table` that has been dead since before this may be purged.
    pub fn floor(self, table: &Table) -> Timestamp {
        match table.id < self.tables_below {
            true => self.at.earlier_by(table.spec.grace),
            false => Timestamp::default(),
        }
    }
}
