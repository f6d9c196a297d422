//! What a node must remember of repairs across restarts.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ringkv_wire::repair::SafePoint;
use ringkv_wire::{NodeId, Timestamp, UnitId};

use crate::floors::Floors;
use crate::view::View;

#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub(super) struct Ledger {
    /// When the node was made, from which its first routine repair is timed.
    pub(super) since: Timestamp,
    pub(super) closed: Timestamp,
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
    pub(super) fn floors(&self, view: Arc<View>) -> Arc<Floors> {
        let safe_points = self.units.iter().map(|(&unit, record)| (unit, record.safe_point));
        Arc::new(Floors { closed: self.closed, view, safe_points: safe_points.collect() })
    }
}
