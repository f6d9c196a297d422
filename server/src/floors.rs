//! How old a write may be, and which deletes may be forgotten.
//!
//! 1. Every member *closes* at a time: from then on it refuses writes a grace older than that.
//! 2. A repair then makes all replicas of a unit agree, which makes that time its *safe point*.
//! 3. The lowest safe point of all units, taken while no slice is moving or being released, is the
//!    cluster's. Nothing older can turn up any more, so a row dead since a grace before it may be
//!    purged. Moves keep that true, since a new replica gets its rows from old ones.

use ringkv_wire::repair::SafePoint;
use ringkv_wire::{Cluster, TableId, Timestamp};

/// Shards are given only what the control core has synced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Floors {
    pub(crate) closed: Timestamp,
    pub(crate) safe_point: SafePoint,
}

impl Floors {
    /// Every replica has had each version of a row below the floor, or one that wins over it.
    pub(crate) fn purge_floor(self, cluster: &Cluster, table: TableId) -> Timestamp {
        cluster.table(table).map(|table| self.safe_point.floor(table)).unwrap_or_default()
    }
}
