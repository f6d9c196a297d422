//! What a node must remember of repairs across restarts.

use std::collections::{BTreeMap, BTreeSet};

use ringkv_wire::repair::SafePoint;
use ringkv_wire::{NodeId, Timestamp, UnitId};

use crate::floors::Floors;

#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub(super) struct Ledger {
    /// From when a unit with no record is timed.
    pub(super) since: Timestamp,
    pub(super) floors: Floors,
    /// For this node's units in the current placement.
    pub(super) units: BTreeMap<UnitId, Record>,
    /// It may lack writes that no hint will bring.
    pub(super) is_behind: bool,
    /// The nodes that are behind and have not been told.
    pub(super) untold: BTreeSet<NodeId>,
}

#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
pub(super) struct Record {
    pub(super) safe_point: SafePoint,
    /// By this node's clock. Some replicas may have been left out.
    pub(super) compared_at: Timestamp,
}

impl Ledger {
    /// For a new placement, whose units are as due as the most due of the node's `old` ones.
    pub(super) fn forget_units(&mut self, old: &[UnitId]) {
        let compared_at =
            |unit| self.units.get(unit).map_or(self.since, |record| record.compared_at);
        self.since = old.iter().map(compared_at).min().unwrap_or(self.since);
        self.units.clear();
    }
}
