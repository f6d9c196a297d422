//! An epoch with its ring, built once by the control core and shared with every shard.

use ringkv_wire::{Cluster, Ring, TableId};

#[derive(Debug)]
pub(crate) struct View {
    pub(crate) cluster: Cluster,
    pub(crate) ring: Ring,
    pub(crate) has_joiner: bool,
}

impl View {
    pub(crate) fn new(cluster: Cluster) -> Self {
        Self { ring: Ring::new(&cluster), has_joiner: cluster.joiner().is_some(), cluster }
    }

    pub(crate) fn is_dropped(&self, table: TableId) -> bool {
        table < self.cluster.next_table_id && self.cluster.table(table).is_none()
    }
}
