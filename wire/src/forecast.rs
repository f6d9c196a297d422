//! What moves would do to each node's share of the rows, and what they put at risk.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use crate::{Cluster, Level, Member, Move, NodeId, Ring, Slice, Table, TableId};

/// Parts of the ring, from 0 to 1, as the mean over some tables.
#[derive(Clone, Debug, PartialEq)]
pub struct Shift {
    pub node: Member,
    pub holds: f64,
    pub gains: f64,
    pub loses: f64,
}

fn share_of(arc: &RangeInclusive<Slice>) -> f64 {
    (f64::from(arc.end().0 - arc.start().0) + 1.0) / f64::from(Slice::COUNT)
}

fn settled(cluster: &Cluster) -> Cluster {
    let mut cluster = cluster.clone();
    cluster.moving.append(&mut cluster.queued);
    cluster.finish_moves();
    cluster
}

/// What each node gains and loses by the moves that `after` has and `before` has not, in one table
/// or in all of them.
pub fn shifts(before: &Cluster, after: &Cluster, table: Option<TableId>) -> Vec<Shift> {
    let clusters = [before, after].map(settled);
    let rings = clusters.each_ref().map(Ring::new);
    let idle =
        |node: &Member| (node.id, Shift { node: node.clone(), holds: 0.0, gains: 0.0, loses: 0.0 });
    let mut shifts = BTreeMap::from_iter(clusters.iter().flat_map(|it| &it.members).map(idle));
    let ids =
        before.tables.iter().map(|it| it.id).filter(|&id| table.is_none_or(|only| only == id));
    let (ids, arcs) = (Vec::from_iter(ids), Ring::arcs(&rings.each_ref()));
    for (&id, arc) in ids.iter().flat_map(|id| arcs.iter().map(move |arc| (id, arc))) {
        let [old, new] = [0, 1].map(|at| -> Vec<NodeId> {
            let replicas = clusters[at]
                .table(id)
                .map(|it| rings[at].replicas(*arc.start(), &it.spec.replicas));
            replicas
                .iter()
                .flatten()
                .map(|&member| clusters[at].members[usize::from(member)].id)
                .collect()
        });
        let share = share_of(arc) / ids.len() as f64;
        for node in &old {
            let shift = shifts.get_mut(node).expect("it is a member");
            shift.holds += share;
            shift.loses += if new.contains(node) { 0.0 } else { share };
        }
        for node in new.iter().filter(|node| !old.contains(node)) {
            shifts.get_mut(node).expect("it is a member").gains += share;
        }
    }
    let mut shifts = Vec::from_iter(shifts.into_values());
    shifts.sort_by_key(|shift| shift.node.address);
    shifts
}

/// For each table, the part of the ring where a quorum of some datacenter is being removed or
/// replaced. An acknowledged write there may be on no node that is left.
pub fn shares_at_risk(cluster: &Cluster) -> Vec<(&Table, f64)> {
    let dead = Vec::from_iter(cluster.moves().filter_map(Move::casualty));
    if dead.is_empty() {
        return cluster.tables.iter().map(|table| (table, 0.0)).collect();
    }
    let ring = Ring::new(cluster);
    let arcs = Ring::arcs(&[&ring]);
    let is_dead = |&&member: &&u16| dead.contains(&cluster.members[usize::from(member)].id);
    let is_at_risk = |table: &Table, slice| {
        let replicas = ring.replicas(slice, &table.spec.replicas);
        let mut datacenters = cluster.by_datacenter(&replicas);
        datacenters
            .any(|local| local.iter().filter(is_dead).count() >= Level::Quorum.needed(local.len()))
    };
    let share =
        |table| arcs.iter().filter(|arc| is_at_risk(table, *arc.start())).map(share_of).sum();
    cluster.tables.iter().map(|table| (table, share(table))).collect()
}
