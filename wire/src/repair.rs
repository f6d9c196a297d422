//! What the leader of a repair asks of the replicas.
//!
//! The Merkle tree is never stored, and its shape follows from the keys alone: a key whose hash
//! ends in `4 * n` zero bits ends a chunk at every level up to `n`. So replicas that hold the same
//! rows cut them alike, a chunk has sixteen children on average, and at level 0 it is one row.

use std::cmp::Ordering;

use rkyv::{Archive, Deserialize, Serialize};

use crate::{Epoch, KeyRef, Table, TableId, Timestamp, Token, Tokens, UnitId};

/// The level at which a comparison starts, where a chunk is about 4,096 rows.
pub const TOP_LEVEL: u8 = 3;

/// The highest level at which `key` ends a chunk.
#[inline]
pub fn level_of(key: KeyRef<'_>) -> u8 {
    (xxhash_rust::xxh3::xxh3_64(key.bytes()).trailing_zeros() / 4) as u8
}

/// A place in the order of keys: just after one key, or after every key of a token.
#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Cut {
    token: Token,
    key: Vec<u8>,
}

/// The keys between two cuts. Lists of spans are sorted, and do not overlap.
#[derive(Clone, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Span {
    /// `None` is the start of the ring.
    pub after: Option<Cut>,
    pub until: Cut,
}

/// All replicas of a unit agreed, after every member had closed at this point.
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

/// What a request is about: the rows of one unit, in the tables with its number of replicas.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Archive, Serialize, Deserialize)]
pub struct Scope {
    /// A replica in any other epoch refuses.
    pub epoch: Epoch,
    pub unit: UnitId,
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

impl Cut {
    pub fn after_key(key: KeyRef<'_>) -> Self {
        Self { token: key.token(), key: key.bytes().to_vec() }
    }

    pub fn after_token(token: Token) -> Self {
        Self { token, key: Vec::new() }
    }

    pub fn token(&self) -> Token {
        self.token
    }

    pub fn key(&self) -> Option<KeyRef<'_>> {
        KeyRef::parse_prefix(&self.key).ok()
    }

    /// The lowest token that a later key can have.
    pub fn next_token(&self) -> Token {
        Token(self.token.0.saturating_add(self.key.is_empty().into()))
    }

    #[inline]
    pub fn is_before(&self, key: KeyRef<'_>) -> bool {
        self.token < key.token() || self.token == key.token() && self.key().is_some_and(|k| k < key)
    }
}

impl Ord for Cut {
    fn cmp(&self, other: &Self) -> Ordering {
        let within_token =
            || (self.key.is_empty(), self.key()).cmp(&(other.key.is_empty(), other.key()));
        self.token.cmp(&other.token).then_with(within_token)
    }
}

impl PartialOrd for Cut {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Span {
    pub fn overlap(&self, other: &Self) -> Option<Self> {
        let after = self.after.as_ref().max(other.after.as_ref());
        let until = (&self.until).min(&other.until);
        (after < Some(until)).then(|| Self { after: after.cloned(), until: until.clone() })
    }
}

impl From<Tokens> for Span {
    fn from(tokens: Tokens) -> Self {
        let before = tokens.first.0.checked_sub(1).map(Token);
        Self { after: before.map(Cut::after_token), until: Cut::after_token(tokens.last) }
    }
}

impl SafePoint {
    /// Whichever of two repairs compared more tables also looked after the other had closed.
    pub fn join(self, other: Self) -> Self {
        Self { at: self.at.max(other.at), tables_below: self.tables_below.max(other.tables_below) }
    }

    /// A row of `table` that has been dead since before this may be purged.
    pub fn floor(self, table: &Table) -> Timestamp {
        match table.id < self.tables_below {
            true => self.at.earlier_by(table.spec.grace),
            false => Timestamp::default(),
        }
    }
}
