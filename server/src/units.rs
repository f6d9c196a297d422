//! The units of repair and of moves: groups of slices that share their set of replicas.
//!
//! Tables with the same copies form a class, and are dealt with together. Units follow from the
//! epoch alone, so all nodes agree on them.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use ringkv_wire::{Cluster, Replicas, Replication, Ring, Slice, TableId, Token, Tokens, UnitId};

/// Bounds the work that an interrupted repair loses, and spreads a small cluster's over its nodes.
const SLICES_MAX: u32 = 4096;

#[derive(Debug)]
pub(crate) struct Unit {
    pub(crate) id: UnitId,
    /// In order.
    pub(crate) tables: Vec<TableId>,
    /// The first that is up leads its routine repairs.
    pub(crate) replicas: Replicas,
    /// Its replicas once the moves under way have ended.
    pub(crate) next: Replicas,
    /// In order.
    pub(crate) tokens: Vec<Tokens>,
    pub(crate) slices: u32,
}

#[derive(Debug, Default)]
pub(crate) struct Units {
    units: BTreeMap<UnitId, Unit>,
    /// Each table's class, which goes by its first table.
    classes: BTreeMap<TableId, TableId>,
    /// For each class, the last slice of each run that lies in one unit.
    run_ends: BTreeMap<TableId, Vec<Slice>>,
}

impl Unit {
    pub(crate) fn is_gained_by(&self, member: u16) -> bool {
        self.next.contains(&member) && !self.replicas.contains(&member)
    }

    /// Those that bring its rows to the next replicas: each newcomer, or else one of those that stay.
    pub(crate) fn movers(&self) -> Replicas {
        let mut movers =
            Replicas::from_iter(self.next.iter().copied().filter(|&it| self.is_gained_by(it)));
        if movers.is_empty() && self.next.len() < self.replicas.len() {
            movers.extend(self.next.first().copied());
        }
        movers
    }
}

impl Units {
    pub(crate) fn new(cluster: &Cluster, ring: &Ring, next_ring: Option<&Ring>) -> Self {
        let mut classes = Vec::<([Replication; 2], Vec<TableId>)>::new();
        for table in &cluster.tables {
            let next = next_ring.unwrap_or(ring).copies(cluster.next_replicas(table));
            let copies = [ring.copies(&table.spec.replicas), next];
            match classes.iter_mut().find(|class| class.0 == copies) {
                Some(class) => class.1.push(table.id),
                None => classes.push((copies, vec![table.id])),
            }
        }
        let (mut all, arcs) =
            (Self::default(), Ring::arcs(&Vec::from_iter([ring].into_iter().chain(next_ring))));
        for ([copies, next_copies], tables) in classes {
            all.add(&tables, &arcs, |slice| {
                let replicas = sorted(ring.replicas(slice, &copies));
                let next = next_ring.map(|ring| sorted(ring.replicas(slice, &next_copies)));
                [replicas.clone(), next.unwrap_or(replicas)]
            });
        }
        all
    }

    fn add(
        &mut self,
        tables: &[TableId],
        arcs: &[RangeInclusive<Slice>],
        sets_of: impl Fn(Slice) -> [Replicas; 2],
    ) {
        let (class, mut growing, mut ends) = (tables[0], BTreeMap::new(), Vec::new());
        for arc in arcs {
            let (first, last, sets) = (*arc.start(), *arc.end(), sets_of(*arc.start()));
            let fresh = UnitId(u64::from(class.0) << 16 | u64::from(first.0));
            let id = growing.entry(sets.clone()).or_insert(fresh);
            let slices = u32::from(last.0 - first.0) + 1;
            if self.units.get(id).is_some_and(|unit| unit.slices + slices > SLICES_MAX) {
                *id = fresh;
            }
            let unit = self.units.entry(*id).or_insert_with(|| {
                let [replicas, next] = sets.map(|mut set| {
                    let leader = Token::of(&fresh.0.to_le_bytes()).0.checked_rem(set.len() as u64);
                    set.rotate_left(leader.unwrap_or_default() as usize);
                    set
                });
                Unit {
                    id: fresh,
                    tables: tables.into(),
                    replicas,
                    next,
                    tokens: Vec::new(),
                    slices: 0,
                }
            });
            unit.slices += slices;
            match unit.tokens.last_mut() {
                Some(run) if run.last.slice().0 + 1 == first.0 => {
                    run.last = last.last_token();
                    ends.pop();
                }
                _ => unit.tokens.push(arc.clone().into()),
            }
            ends.push(last);
        }
        self.classes.extend(tables.iter().map(|&table| (table, class)));
        self.run_ends.insert(class, ends);
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Unit> {
        self.units.values()
    }

    pub(crate) fn get(&self, id: UnitId) -> Option<&Unit> {
        self.units.get(&id)
    }

    /// The last slice up to which the unit of `slice` goes on without a gap.
    pub(crate) fn end_of_run(&self, slice: Slice, table: TableId) -> Slice {
        let ends = &self.run_ends[&self.classes[&table.base()]];
        ends[ends.partition_point(|&end| end < slice)]
    }

    /// Where `member` is or is becoming a replica of `table`, in order.
    pub(crate) fn held_by(&self, member: u16, table: TableId) -> Vec<Tokens> {
        let class = self.classes.get(&table);
        let held = self.iter().filter(|unit| {
            unit.tables.first() == class
                && (unit.replicas.contains(&member) || unit.next.contains(&member))
        });
        Tokens::ALL.within(&Vec::from_iter(held.flat_map(|unit| unit.tokens.iter().copied())))
    }
}

fn sorted(mut replicas: Replicas) -> Replicas {
    replicas.sort_unstable();
    replicas
}

#[cfg(test)]
mod tests {
    use ringkv_wire::{ClusterId, Member, Move, NodeId};

    use super::*;

    #[test]
    fn each_slice_is_in_one_unit_that_has_its_old_and_new_replicas() {
        let address = "127.0.0.1:1".parse().unwrap();
        let member = |id| Member::new(NodeId(id), address, address);
        let mut cluster = Cluster::found(ClusterId(1), member(1));
        cluster.members.extend((2..=5).map(member));
        cluster.moving.push(Move::Drain(NodeId(2)));
        let (ring, next, table) = (Ring::new(&cluster), Ring::next(&cluster), &cluster.tables[0]);
        let units = Units::new(&cluster, &ring, Some(&next));
        assert_eq!(units.iter().map(|unit| unit.slices).sum::<u32>(), Slice::COUNT);
        for (unit, run) in
            units.iter().flat_map(|unit| unit.tokens.iter().map(move |run| (unit, run)))
        {
            assert!(unit.slices <= SLICES_MAX);
            assert_eq!(unit.movers().len(), usize::from(unit.replicas.contains(&1)));
            for slice in (run.first.slice().0..=run.last.slice().0).map(Slice) {
                let sets =
                    [&ring, &next].map(|ring| sorted(ring.replicas(slice, &table.spec.replicas)));
                assert_eq!(sets, [&unit.replicas, &unit.next].map(|set| sorted(set.clone())));
                assert_eq!(units.end_of_run(slice, table.id.index()), run.last.slice());
            }
        }
    }
}
