//! The units of repair: groups of slices that share their set of replicas.
//!
//! Tables with as many copies are repaired together. Units follow from the placement alone, so all
//! nodes agree on them.

use std::collections::{BTreeMap, BTreeSet};

use ringkv_wire::{Replicas, Ring, Slice, Token, Tokens, UnitId};

/// Bounds the work that an interrupted repair loses, and spreads a small cluster's over its nodes.
const SLICES_MAX: u32 = 4096;

#[derive(Debug)]
pub(crate) struct Unit {
    pub(crate) id: UnitId,
    /// The first that is up leads its routine repairs.
    pub(crate) replicas: Replicas,
    /// In order.
    pub(crate) tokens: Vec<Tokens>,
    pub(crate) slices: u32,
}

#[derive(Debug)]
pub(crate) struct Units {
    units: BTreeMap<UnitId, Unit>,
    /// The unit of each run of slices, by the number of copies and the run's first slice.
    runs: BTreeMap<(u8, Slice), UnitId>,
}

pub(crate) fn copies_in(unit: UnitId) -> u8 {
    (unit.0 >> 16) as u8
}

impl Units {
    pub(crate) fn new(ring: &Ring, copies: BTreeSet<u8>) -> Self {
        let mut all = Self { units: BTreeMap::new(), runs: BTreeMap::new() };
        copies.into_iter().for_each(|copies| all.add(ring, copies));
        all
    }

    fn add(&mut self, ring: &Ring, copies: u8) {
        let mut growing = BTreeMap::new();
        for arc in ring.arcs() {
            let (first, last) = (*arc.start(), *arc.end());
            let mut replicas = ring.replicas(first, copies);
            replicas.sort_unstable();
            let fresh = UnitId(u32::from(copies) << 16 | u32::from(first.0));
            let id = growing.entry(replicas.clone()).or_insert(fresh);
            let slices = u32::from(last.0 - first.0) + 1;
            if self.units.get(id).is_some_and(|unit| unit.slices + slices > SLICES_MAX) {
                *id = fresh;
            }
            let unit = self.units.entry(*id).or_insert_with(|| {
                let leader = Token::of(&fresh.0.to_le_bytes()).0 % u64::from(copies);
                replicas.rotate_left(leader as usize);
                Unit { id: fresh, replicas, tokens: Vec::new(), slices: 0 }
            });
            unit.slices += slices;
            match unit.tokens.last_mut() {
                Some(run) if run.last.slice().0 + 1 == first.0 => run.last = last.last_token(),
                _ => {
                    unit.tokens.push(arc.into());
                    self.runs.insert((copies, first), unit.id);
                }
            }
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Unit> {
        self.units.values()
    }

    pub(crate) fn get(&self, id: UnitId) -> Option<&Unit> {
        self.units.get(&id)
    }

    /// The last slice up to which the unit of `slice` goes on without a gap.
    pub(crate) fn end_of_run(&self, slice: Slice, copies: u8) -> Slice {
        let later = self
            .runs
            .range((copies, slice)..=(copies, Slice(u16::MAX)))
            .map(|(&(_, first), _)| first);
        Slice(later.into_iter().find(|&first| first > slice).map_or(u16::MAX, |first| first.0 - 1))
    }

    pub(crate) fn containing(&self, slice: Slice, copies: u8) -> Option<UnitId> {
        self.runs.range((copies, Slice(0))..=(copies, slice)).next_back().map(|(_, &id)| id)
    }
}

#[cfg(test)]
mod tests {
    use ringkv_wire::{Cluster, ClusterId, Member, NodeId, Ownership};

    use super::*;

    #[test]
    fn each_slice_is_in_one_unit_that_has_its_replicas() {
        let (address, ownership) = ("127.0.0.1:1".parse().unwrap(), Ownership::Member);
        let member = |id| Member {
            id: NodeId(id),
            address,
            peer_address: address,
            ownership,
            placement: Default::default(),
        };
        let mut cluster = Cluster::found(ClusterId(1), member(1));
        cluster.members.extend((2..=5).map(member));
        let ring = Ring::new(&cluster);
        let units = Units::new(&ring, [1, 3].into());
        assert_eq!(units.iter().map(|unit| unit.slices).sum::<u32>(), 2 * Slice::COUNT);
        for (slice, copies) in (0..=u16::MAX).flat_map(|at| [(Slice(at), 1), (Slice(at), 3)]) {
            let unit = units.get(units.containing(slice, copies).unwrap()).unwrap();
            assert!(unit.tokens.iter().any(|tokens| tokens.contains(slice.last_token())));
            assert_eq!(
                BTreeSet::from_iter(unit.replicas.clone()),
                BTreeSet::from_iter(ring.replicas(slice, copies))
            );
            assert!(copies_in(unit.id) == copies && unit.slices <= SLICES_MAX);
        }
    }
}
