//! An epoch with its rings, built once by the control core and shared with every shard.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use ringkv_wire::{
    Cluster, KeyRef, Member, Name, NodeId, Replicas, Ring, Slice, Table, TableId, Tokens,
};

use crate::units::Units;

/// An index into the cluster's members.
pub(crate) type MemberIndex = u16;

#[derive(Debug)]
pub(crate) struct View {
    pub(crate) cluster: Cluster,
    pub(crate) ring: Ring,
    /// Set during a move.
    next_ring: Option<Ring>,
    pub(crate) has_datacenters: bool,
    /// Set while this node deletes what it does not hold in that epoch.
    pub(crate) releasing: Option<Arc<View>>,
    units: OnceLock<Units>,
}

impl View {
    pub(crate) fn new(cluster: Cluster) -> Self {
        let (ring, next_ring) =
            (Ring::new(&cluster), (!cluster.moving.is_empty()).then(|| Ring::next(&cluster)));
        let first = cluster.datacenter_of(0);
        let has_datacenters = cluster.members.iter().any(|it| it.placement.datacenter != *first);
        Self { cluster, ring, next_ring, has_datacenters, releasing: None, units: OnceLock::new() }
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

    #[inline]
    pub(crate) fn owners(&self, table: &Table, slice: Slice) -> Replicas {
        self.ring.replicas(slice, &table.spec.replicas)
    }

    /// Set during a move, even if they are the same.
    #[inline]
    pub(crate) fn next_owners(&self, table: &Table, slice: Slice) -> Option<Replicas> {
        Some(self.next_ring.as_ref()?.replicas(slice, self.cluster.next_replicas(table)))
    }

    /// The row's owners, and the nodes that it is moving to. `None` if its table is not known.
    pub(crate) fn holders(&self, key: KeyRef<'_>) -> Option<(Replicas, Replicas)> {
        let (table, slice) = (self.cluster.table(key.table())?, key.token().slice());
        let (owners, mut gainers) =
            (self.owners(table, slice), self.next_owners(table, slice).unwrap_or_default());
        gainers.retain(|member| !owners.contains(member));
        Some((owners, gainers))
    }

    pub(crate) fn by_datacenter(&self, members: &[MemberIndex]) -> BTreeMap<&Name, Replicas> {
        let mut groups = BTreeMap::<_, Replicas>::new();
        members
            .iter()
            .for_each(|&it| groups.entry(self.cluster.datacenter_of(it)).or_default().push(it));
        groups
    }

    pub(crate) fn units(&self) -> &Units {
        self.units.get_or_init(|| Units::new(&self.cluster, &self.ring, self.next_ring.as_ref()))
    }

    /// The tokens of which `node` holds rows in this epoch, and not in `later`.
    pub(crate) fn given_up(&self, node: NodeId, later: &Self) -> Vec<Tokens> {
        let (Some(was), Some(is)) = (self.place_of(node), later.place_of(node)) else {
            return Vec::new();
        };
        let lost = later.cluster.tables.iter().flat_map(|table| {
            // Of a table that is newer than this epoch it may have been sent any row.
            let held = self
                .cluster
                .table(table.id)
                .map_or(vec![Tokens::ALL], |_| self.units().held_by(was, table.id));
            Tokens::difference(&held, &later.units().held_by(is, table.id))
        });
        Tokens::ALL.within(&Vec::from_iter(lost))
    }
}
