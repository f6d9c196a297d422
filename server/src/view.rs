//! An epoch with its ring, built once by the control core and shared with every shard.

use std::sync::OnceLock;

use ringkv_wire::{Cluster, Member, NodeId, Ring, Table, TableId};

use crate::units::Units;

/// An index into the cluster's members.
pub(crate) type MemberIndex = u16;

#[derive(Debug)]
pub(crate) struct View {
    pub(crate) cluster: Cluster,
    pub(crate) ring: Ring,
    pub(crate) has_joiner: bool,
    units: OnceLock<Units>,
}

impl View {
    pub(crate) fn new(cluster: Cluster) -> Self {
        let (ring, has_joiner) = (Ring::new(&cluster), cluster.joiner().is_some());
        Self { cluster, ring, has_joiner, units: OnceLock::new() }
    }

    pub(crate) fn is_dropped(&self, table: TableId) -> bool {
        table.base() < self.cluster.next_table_id && self.cluster.table(table).is_none()
    }

    pub(crate) fn member(&self, index: MemberIndex) -> &Member {
        &self.cluster.members[usize::from(index)]
    }

    pub(crate) fn place_of(&self, node: NodeId) -> Option<MemberIndex> {
        let index = self.cluster.members.iter().position(|member| member.id == node)?;
        Some(index as MemberIndex)
    }

    /// How many nodes hold each of the table's rows.
    pub(crate) fn copies(&self, table: &Table) -> u8 {
        self.ring.copies(table.spec.replicas)
    }

    pub(crate) fn units(&self) -> &Units {
        let copies = self.cluster.tables.iter().map(|table| self.copies(table));
        self.units.get_or_init(|| Units::new(&self.ring, copies.collect()))
    }
}
