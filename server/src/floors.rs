//! How old a write may be, and which deletes may be forgotten.
//!
//! 1. Every member *closes* at a time: from then on it refuses writes a grace older than that.
//! 2. A repair then makes all replicas of a unit agree, which makes that time a *safe point*.
//! 3. Nothing older can turn up any more, so a row dead since a grace before it may be purged.

use std::collections::BTreeMap;
use std::sync::Arc;

use ringkv_wire::repair::SafePoint;
use ringkv_wire::{KeyRef, Timestamp, UnitId};

use crate::view::View;

/// Shards are given only what the control core has synced.
#[derive(Debug)]
pub(crate) struct Floors {
    pub(crate) closed: Timestamp,
    /// An epoch of the placement that the units belong to.
    pub(crate) view: Arc<View>,
    pub(crate) safe_points: BTreeMap<UnitId, SafePoint>,
}

impl Floors {
    pub(crate) fn safe_point(&self, unit: UnitId) -> SafePoint {
        self.safe_points.get(&unit).copied().unwrap_or_default()
    }

    /// Every replica has had each version of this row below the floor, or one that wins over it.
    pub(crate) fn purge_floor(&self, key: KeyRef<'_>) -> Timestamp {
        let floor = || {
            let table = self.view.cluster.table(key.table())?;
            let unit =
                self.view.units().containing(key.token().slice(), self.view.copies(table))?;
            Some(self.safe_point(unit).floor(table))
        };
        (!self.safe_points.is_empty()).then(floor).flatten().unwrap_or_default()
    }
}
